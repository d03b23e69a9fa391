//! `bareverbs bench`
//!
//! A [`catalog::Test`] is a function for the client and one for the server. Each is given a [`side::Side`]:
//! the device, the [`plan::Plan`], and a [`control::Lane`] to the other. The client times its work with
//! [`meter`], every polling loop waits with [`patience::Patience`], and `--verify` uses [`pattern::Pattern`].

mod catalog;
mod control;
mod meet;
mod meter;
mod patience;
mod pattern;
mod plan;
mod record;
mod report;
mod session;
mod side;
mod table;
mod units;
mod verbs;

use std::os::fd::OwnedFd;

use anyhow::{Result, ensure};
use clap::Args;

use self::catalog::Test;
use self::control::Control;
use self::meet::OwnPeer;
use self::plan::Plan;
use self::report::{Output, Report};
use self::session::{Agenda, Session};
use self::side::Local;
use crate::{Common, Usage};

#[derive(Args)]
#[command(after_help = catalog::help())]
pub struct Arguments {
    /// The test [default: a tour of about ten seconds]
    test: Option<String>,
    /// The server to connect to [default: a peer process of its own]
    host: Option<String>,
    /// Serve one client, on this address [default: 127.0.0.1]
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "127.0.0.1")]
    #[arg(conflicts_with = "host", value_name = "ADDRESS")]
    listen: Option<String>,
    /// The TCP port on which the two sides meet
    #[arg(short, long, default_value_t = 18515)]
    port: u16,
    #[arg(long, hide = true)]
    serve_stdin: bool,
    /// perftest's switches for what is always so here: no frequency warning, Gb/s, and a warm-up.
    #[arg(short = 'F', long = "CPU-freq", aliases = ["report_gbits", "perform_warm_up"], hide = true)]
    #[arg(action = clap::ArgAction::Count)]
    _always: u8,
    #[command(flatten)]
    plan: Plan,
    #[command(flatten)]
    local: Local,
    #[command(flatten)]
    output: Output,
}

pub fn run(common: &Common, mut arguments: Arguments) -> Result<()> {
    let test = arguments.check(common).map_err(Usage)?;
    arguments.local.peer_is_here = arguments.host.is_none() && arguments.listen.is_none();
    if arguments.serve_stdin {
        serve(common, &arguments, test, OwnPeer::connection()?, None)
    } else if let Some(address) = &arguments.listen {
        let client = meet::accept(address, arguments.port, &common.open_device()?)?;
        let peer = format!("as measured by the client at {}", client.peer_addr()?.ip());
        serve(common, &arguments, test, client.into(), Some(&peer))
    } else {
        lead(common, &arguments, test)
    }
}

impl Arguments {
    /// Checks what concerns both roles, and finds the test.
    fn check(&self, common: &Common) -> Result<Option<&'static Test>> {
        ensure!(!(common.json && self.output.csv), "--json and --csv exclude each other");
        self.local.check()?;
        self.test.as_deref().filter(|&name| name != "tour").map(catalog::find).transpose()
    }
}

fn lead(common: &Common, arguments: &Arguments, test: Option<&Test>) -> Result<()> {
    let Arguments { plan, local, output, .. } = arguments;
    let agenda = test.map_or_else(|| Agenda::tour(plan), |test| Agenda::of(test, plan)).map_err(Usage)?;
    let device = common.open_device()?;
    let (_own_peer, socket, peer) = match &arguments.host {
        Some(host) => {
            (None, meet::connect(host, arguments.port, local.timeout)?.into(), format!("to {host}"))
        }
        None => {
            let (own_peer, socket) = OwnPeer::start(&device, local, plan.threads())?;
            (Some(own_peer), socket, "between two processes".to_owned())
        }
    };
    let control = Control::open(socket, "the server", local.timeout)?;
    let report = Report::new(output, common.json, &device, &peer, agenda.is_tour);
    Session { device: &device, local, control: &control }
        .lead(&agenda, report)
        .map_err(|error| control.abort(error))
}

/// Serves the client on `socket`, and prints its figures if it is a `peer` with a name.
fn serve(
    common: &Common,
    arguments: &Arguments,
    test: Option<&Test>,
    socket: OwnedFd,
    peer: Option<&str>,
) -> Result<()> {
    let Arguments { plan, local, output, .. } = arguments;
    let control = Control::open(socket, "the client", local.timeout)?;
    let follow = || {
        let agenda = Agenda::receive(&control, test, plan)?;
        let device = common.open_device()?;
        let report = peer.map(|peer| Report::new(output, common.json, &device, peer, agenda.is_tour));
        Session { device: &device, local, control: &control }.follow(&agenda, report)
    };
    follow().map_err(|error| control.abort(error))
}
