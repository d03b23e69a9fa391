//! `--verify` passes good data and fails on one wrong bit, in each of the eight tests.

use std::time::Duration;

use anyhow::Result;
use bareverbs::{Device, Request};
use clap::Parser;

use super::link::Link;
use super::ping::Player;
use super::pipe::Queue;
use super::stream::Stream;
use super::{Goal, Verb};
use crate::bench::meter::Schedule;
use crate::bench::patience::Patience;
use crate::bench::plan::Plan;
use crate::bench::side::{Local, Run};

/// Too long to travel inline, and no whole number of words.
const SIZE: usize = 301;
/// The last byte of a ping-pong's write is its stamp.
const DAMAGED: usize = SIZE - 2;

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    plan: Plan,
    #[command(flatten)]
    local: Local,
}

/// Moves one message between a client and a server, with `damage` flipped in one of its bytes.
fn move_one(verb: Verb, goal: Goal, damage: u8) -> Result<()> {
    let Options { plan, local } = Options::parse_from(["", "--verify", "-n1"]);
    let (size, at) = if verb == Verb::Atomic { (8, 0) } else { (SIZE, DAMAGED) };
    let device = Device::open("soft0")?;
    let run = |is_client| Run { device: &device, plan: &plan, local: &local, size, is_client };
    let mut client = Link::new(&run(true), 0, (verb, goal), 0)?;
    let mut server = Link::new(&run(false), 0, (verb, goal), 0)?;
    let offers = [server.offer(0)?, client.offer(0)?];
    for (link, (endpoint, memory)) in [&mut client, &mut server].into_iter().zip(offers) {
        link.aim(0, memory)?;
        link.connect(&run(true), 0, &endpoint)?;
    }
    let spoil = |link: &Link, offset| {
        let mut byte = [0];
        link.messages.memory.read(offset + at, &mut byte)?;
        link.messages.memory.write(offset + at, &[byte[0] ^ damage])
    };
    let (patience, route) = (&mut Patience::new(Duration::from_secs(60), true, None), client.flows[0].route);

    if matches!(verb, Verb::Read | Verb::Atomic) {
        spoil(&server, server.flows[0].route.target)?;
        return match goal {
            Goal::Latency => Player::new(&mut client).serve(&Schedule::new(&plan), patience).map(drop),
            Goal::Bandwidth => Stream::new(&mut client).send(&Schedule::new(&plan), patience).map(drop),
        };
    }
    client.messages.prepare(&route, 0, 0)?;
    spoil(&client, route.own)?;
    if (verb, goal) == (Verb::Write, Goal::Latency) {
        client.messages.memory.write(route.own + SIZE - 1, &[1])?;
    }
    client.messages.post(&mut client.flows[0].qp, &route, (0, 0), true)?;
    if (verb, goal) == (Verb::Write, Goal::Bandwidth) {
        client.flows[0].qp.put(Request::send_with_immediate((), 1))?;
    }
    match goal {
        Goal::Latency => Player::new(&mut server).answer(patience, |answered| answered == 1),
        Goal::Bandwidth => Stream::new(&mut server).settle(&[1], patience),
    }
}

#[test]
fn one_wrong_bit_fails_each_test() {
    for verb in [Verb::Write, Verb::Send, Verb::Read, Verb::Atomic] {
        for goal in [Goal::Latency, Goal::Bandwidth] {
            move_one(verb, goal, 0).unwrap();
            let error = move_one(verb, goal, 0x10).expect_err("the damage went unnoticed").to_string();
            let place = if verb == Verb::Atomic { "atomic 0".to_owned() } else { format!("byte {DAMAGED} ") };
            assert!(
                error.starts_with(&format!("verification failed: {place}")),
                "{verb:?} {goal:?}: {error}"
            );
        }
    }
}
