//! `bareverbs bench`
//!
//! A [`catalog::Test`] is a function for the client and one for the server. Each is given a [`side::Side`]:
//! the device, the [`plan::Plan`], and a [`control::Lane`] to the other. The client times its work with
//! [`meter`], every polling loop waits with [`patience::Patience`], and `--verify` uses [`pattern::Pattern`].

mod catalog;
mod compare;
mod control;
pub mod meet;
mod meter;
mod patience;
mod pattern;
mod peer;
mod perftest;
mod plan;
mod plot;
mod rdmo;
mod record;
mod report;
mod rpc;
mod session;
mod side;
mod table;
mod verbs;

use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};

use self::catalog::Test;
use self::control::Control;
use self::meet::OwnPeer;
use self::plan::Plan;
use self::report::{Output, Report};
use self::session::{Agenda, Session};
use self::side::Local;
use crate::{Common, Usage};

#[derive(Args)]
#[command(after_help = catalog::help(), args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// The test, or `tour` [default: the tour, of about ten seconds]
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
    /// The other side is stock ib_write_bw, or one of its kin, with the same options
    #[arg(long)]
    perftest: bool,
    /// Only a perftest server cares: it prints the client's number under its own heading.
    #[arg(long = "report_gbits", hide = true)]
    report_gbits: bool,
    /// perftest's switches for what is always so here: no warning about the frequency, and a warm-up.
    #[arg(short = 'F', long = "CPU-freq", alias = "perform_warm_up", hide = true)]
    #[arg(action = clap::ArgAction::Count)]
    _always: u8,
    #[arg(long, hide = true)]
    serve_stdin: bool,
    #[command(flatten)]
    plan: Plan,
    #[command(flatten)]
    local: Local,
    #[command(flatten)]
    output: Output,
}

#[derive(Subcommand)]
enum Command {
    /// Set two runs side by side, each saved from --json
    Compare {
        /// The baseline
        a: PathBuf,
        /// What is compared with it
        b: PathBuf,
    },
}

pub fn run(common: &Common, mut arguments: Arguments) -> Result<()> {
    if let Some(Command::Compare { a, b }) = &arguments.command {
        return compare::run([a, b], common.json);
    }
    let test = arguments.check(common).map_err(Usage)?;
    arguments.local.peer_is_here = arguments.host.is_none() && arguments.listen.is_none();
    if arguments.perftest {
        meet_perftest(common, arguments, test)
    } else if arguments.serve_stdin {
        serve(common, &arguments, test, OwnPeer::connection()?, None)
    } else if arguments.listen.is_some() {
        let client = arguments.meet(&common.open_device()?)?;
        let peer = format!("as measured by the client at {}", client.peer_addr()?.ip());
        serve(common, &arguments, test, client.into(), Some(&peer))
    } else {
        lead(common, arguments, test)
    }
}

impl Arguments {
    /// Checks what concerns both roles, and finds the test.
    fn check(&self, common: &Common) -> Result<Option<&'static Test>> {
        let Self { plan, local, output, .. } = self;
        let test = self.test.as_deref().filter(|&name| name != "tour").map(catalog::find).transpose()?;
        ensure!(!(common.json && output.csv), "--json and --csv exclude each other");
        ensure!(
            output.plot.is_none() || plan.is_sweep() && self.listen.is_none(),
            "--plot draws a client's sweep; add --all, or give --size several sizes"
        );
        ensure!(
            !self.perftest || self.host.is_some() || self.listen.is_some(),
            "--perftest needs a host, or --listen"
        );
        ensure!(!plan.rdma_cm || local.gid_index.is_none(), "--gid-index does not apply with --rdma-cm");
        local.check()?;
        output.check()?;
        Ok(test)
    }

    /// Connects to the host, or waits for a client.
    fn meet(&mut self, device: &bareverbs::Device) -> Result<TcpStream> {
        let stream = match &self.listen {
            Some(address) => meet::accept(address, self.port, device)?,
            None => meet::connect(self.host.as_deref().unwrap_or_default(), self.port, self.local.timeout)?,
        };
        let server = if self.listen.is_some() { stream.local_addr()? } else { stream.peer_addr()? };
        self.local.server_address = Some(server.ip().to_canonical());
        Ok(stream)
    }
}

fn lead(common: &Common, mut arguments: Arguments, test: Option<&Test>) -> Result<()> {
    if arguments.plan.transport() == bareverbs::Transport::Ud && arguments.plan.mtu.is_none() {
        // It bounds the sizes.
        arguments.plan.mtu = Some(arguments.local.port(&common.open_device()?)?.mtu.bytes().into());
    }
    let plan = &arguments.plan;
    let agenda = test.map_or_else(|| Agenda::tour(plan), |test| Agenda::of(test, plan)).map_err(Usage)?;
    let device = common.open_device()?;
    let (_own_peer, socket, peer) = match arguments.host.clone() {
        Some(host) => (None, arguments.meet(&device)?.into(), format!("to {host}")),
        None => {
            let (own_peer, socket) = OwnPeer::start(&device, &arguments.local, plan.threads())?;
            (Some(own_peer), socket, "between two processes".to_owned())
        }
    };
    let Arguments { local, output, .. } = &arguments;
    let control = Control::open(socket, "the server", local.timeout)?;
    let report = Report::new(output, common.json, &device, &peer, agenda.is_tour);
    Session { device: &device, local, control: &control }
        .lead(&agenda, report)
        .map_err(|error| control.abort(error))
}

fn meet_perftest(common: &Common, mut arguments: Arguments, test: Option<&'static Test>) -> Result<()> {
    let game = perftest::Match::new(test, &arguments.plan).map_err(Usage)?;
    let device = common.open_device()?;
    let stream = arguments.meet(&device)?;
    let Arguments { local, output, listen, report_gbits, .. } = &arguments;
    let peer = format!("with perftest at {}", stream.peer_addr()?.ip());
    let report = Report::new(output, common.json, &device, &peer, false);
    game.play((&device, local), (stream, listen.is_none()), *report_gbits, report)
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
