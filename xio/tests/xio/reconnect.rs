use std::collections::{HashMap, HashSet};

use crate::support::*;

/// Breaks the link of a pair under load, at random points, and checks every message's fate.
struct Ordeal {
    pair: Pair,
    random: fastrand::Rng,
    /// For the client and the server: the numbers of its requests that await responses, by serial number.
    awaited: [HashMap<u64, u64>; 2],
    /// How many messages each has sent, and has been given.
    sent: [u64; 2],
    handled: [u64; 2],
    receipts: [HashSet<u64>; 2],
    unanswered: [Vec<(Responder, u64)>; 2],
}

fn contents(number: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(number);
    let len = match random.u8(..20) {
        0 => random.usize(8193..40_000),
        1 => random.usize(..8193),
        _ => random.usize(..64),
    };
    pattern(number, len)
}

impl Ordeal {
    fn turn(&mut self, side: usize, may_send: bool) {
        let Pair { client, server, to_server, to_client, .. } = &mut self.pair;
        let (end, id) = if side == 0 { (client, *to_server) } else { (server, *to_client) };
        for _ in 0..if may_send { self.random.u8(..4) } else { 0 } {
            let (number, is_request, wants_receipt) =
                (self.sent[side], self.random.u8(..4) > 0, self.random.u8(..8) == 0);
            let message = Message::from(contents(number)).with_header(number.to_be_bytes());
            let message = if wants_receipt { message.with_receipt() } else { message };
            match if is_request { end.context.request(id, message) } else { end.context.send(id, message) } {
                Ok(serial) => {
                    self.sent[side] += 1;
                    self.awaited[side].extend(is_request.then_some((serial, number)));
                    self.receipts[side].extend(wants_receipt.then_some(serial));
                }
                Err(error) => assert_eq!(error.kind(), ErrorKind::Full),
            }
        }
        end.step();
        for event in end.events.drain(..) {
            let mut handle = |incoming: &Incoming| {
                let number = self.handled[side];
                assert_eq!(incoming.header(), number.to_be_bytes(), "each arrives once, and in order");
                assert!(*incoming.data() == contents(number));
                self.handled[side] += 1;
                number
            };
            match event {
                Event::Message(message) => drop(handle(&message)),
                Event::Request(request) => {
                    let number = handle(&request);
                    self.unanswered[side].push((request.into(), number));
                }
                Event::Response(response) => {
                    let number = self.awaited[side].remove(&response.serial()).expect("one response each");
                    assert!(
                        *response.data() == contents(!number)
                            && response.request().to_vec() == contents(number)
                    );
                }
                Event::Receipt { serial, .. } => {
                    assert!(self.receipts[side].remove(&serial), "one receipt each")
                }
                Event::ListenerFailed(error) => assert_eq!(error.kind(), ErrorKind::Disconnected),
                other => {
                    matched!(other, Event::Writable(_) | Event::Reconnecting { .. } | Event::Reconnected(_))
                }
            }
        }
        while !self.unanswered[side].is_empty() && self.random.u8(..5) > 0 {
            let index = self.random.usize(..self.unanswered[side].len());
            let (responder, number) = self.unanswered[side].swap_remove(index);
            end.context.respond(responder, contents(!number)).unwrap();
        }
    }
}

fn undergo(breaks: u64, seed: u64, options: ContextOptions) {
    let narrow =
        |options: SessionOptions| options.send_messages(48).receive_messages(24).receive_bytes(100_000);
    let mut ordeal = Ordeal {
        pair: Pair::with(options.receive_depth(8), narrow(reconnecting()), narrow(patient())),
        random: fastrand::Rng::with_seed(seed),
        awaited: Default::default(),
        sent: [0; 2],
        handled: [0; 2],
        receipts: Default::default(),
        unanswered: Default::default(),
    };
    for done in 0..breaks {
        // One break in eight is followed by another, during the recovery.
        for _ in 0..if ordeal.random.u8(..8) == 0 { 2 } else { 1 } {
            for _ in 0..ordeal.random.u8(..40) {
                let side = ordeal.random.usize(..2);
                ordeal.turn(side, true);
            }
            let victim = if ordeal.random.bool() { &ordeal.pair.client } else { &ordeal.pair.server };
            victim.soft.fail_queue_pairs();
        }
        until(|| {
            (0..2).for_each(|side| ordeal.turn(side, true));
            ordeal.pair.client.context.counters().reconnects > done
                && ordeal.pair.client_info().state == ConnectionState::Connected
        });
    }
    until(|| {
        (0..2).for_each(|side| ordeal.turn(side, false));
        let infos = [ordeal.pair.client_info(), ordeal.pair.server_info()];
        infos.iter().all(|info| info.unfinished_messages + info.replies_owed == 0)
    });
    assert_eq!(ordeal.handled, [ordeal.sent[1], ordeal.sent[0]]);
    assert!(ordeal.awaited.iter().all(HashMap::is_empty) && ordeal.receipts.iter().all(HashSet::is_empty));
    for end in [&ordeal.pair.client, &ordeal.pair.server] {
        let counters = end.context.counters();
        assert!(counters.reconnects >= breaks && counters.messages_replayed > breaks / 2, "{counters:?}");
        assert!(counters.rendezvous_sent > breaks / 4, "{counters:?}");
    }
}

#[test]
fn a_thousand_breaks_under_load_lose_and_repeat_nothing() {
    let seed = std::env::var("BAREVERBS_TEST_SEED").map_or(2061, |seed| seed.parse().unwrap());
    undergo(1000, seed, few());
}

#[test]
fn nor_do_breaks_without_windows() {
    undergo(60, 7, few().windows(false));
}

#[test]
fn a_lost_response_is_replayed_and_serial_zero_comes_once() {
    let mut pair = Pair::with(few(), reconnecting(), patient());
    assert_eq!(pair.request("once"), 0);
    let request = pair.next_request();
    pair.client.soft.fail_queue_pairs();
    pair.server.context.respond(request, "kept").unwrap();
    matched!(pair.at_client(), Event::Reconnecting { .. });
    matched!(pair.at_client(), Event::Reconnected(_));
    assert_eq!(*pair.next_response().data(), *b"kept");
    pair.settle();
    matched!(pair.server.events.make_contiguous(), [Event::Reconnecting { .. }, Event::Reconnected(_)]);
    assert_eq!(pair.server.context.counters().messages_replayed, 1);
}

#[test]
fn calls_to_a_restarted_server_fail_and_say_so() {
    let mut pair = Pair::with(few(), reconnecting(), patient());
    pair.request("in flight");
    let Pair { mut client, server, listener, .. } = pair;
    drop(server);
    matched!(client.next(&mut []), Event::Reconnecting { .. });
    matched!(client.context.next_event(Duration::from_millis(30)), Ok(None));
    let mut server = End::new(few());
    server.context.bind_with(&listener.uri(), &Server::new(&patient())).unwrap();
    let error = matched!(client.next(&mut [&mut server]), Event::Failed { error, .. } => error);
    assert!(error.kind() == ErrorKind::PeerRestarted && error.to_string().contains("restarted"), "{error}");
    matched!(client.next(&mut []), Event::Closed { error: Some(_), .. });
    assert!(server.events.is_empty(), "the new server is given nothing");
}

#[test]
fn each_side_gives_up_when_the_shorter_patience_has_run_out() {
    let mut pair = Pair::with(few(), reconnecting(), patient().resume_timeout(Duration::from_millis(30)));
    pair.server.context.unbind(&pair.listener);
    pair.server.soft.fail_queue_pairs();
    for at in [Pair::at_client, Pair::at_server] {
        matched!(at(&mut pair), Event::Reconnecting { .. });
        let error = matched!(at(&mut pair), Event::Closed { error: Some(error), .. } => error);
        assert!(error.to_string().contains("no new link within 30ms"), "{error}");
    }
}

#[test]
fn a_request_that_expired_during_the_break_is_not_sent_again() {
    let mut pair = Pair::with(few(), reconnecting(), patient());
    pair.server.soft.fail_queue_pairs();
    pair.request(Message::from("stale").with_timeout(Duration::from_millis(1)));
    until(|| matches!(pair.client.next(&mut []), Event::Failed { .. }));
    pair.request("fresh");
    until(|| match pair.at_server() {
        Event::Request(request) => matched!(&*request.data(), b"fresh" => true),
        _ => false,
    });
    assert_eq!(pair.client_info().unfinished_messages, 1);
}
