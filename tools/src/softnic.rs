//! `bareverbs softnic`

use std::io::{self, Write};
use std::path::PathBuf;
use std::thread;

use anyhow::{Context, ensure};
use bareverbs_softnic::pci::{self, Record, Server};
use clap::{Args, Subcommand, ValueEnum};
use nix::sys::signal::{SigSet, Signal};

#[derive(Subcommand)]
pub enum Command {
    /// Serve the software ConnectX to QEMU over vfio-user, until it disconnects
    ///
    /// The log goes to standard error. The status is 1 if the guest has caused a violation.
    Serve(Serve),
}

#[derive(Args)]
pub struct Serve {
    /// The Unix socket to create
    socket: PathBuf,
    /// The port's link layer
    #[arg(long, value_enum, default_value_t = Link::Roce)]
    link: Link,
    /// What to log besides violations
    #[arg(long, value_enum, value_delimiter = ',', default_value = "commands", value_name = "WHAT")]
    log: Vec<Topic>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Link {
    /// InfiniBand, without rdma_cm
    Ib,
    /// RoCE, with a network interface that drops its frames
    Roce,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Topic {
    /// Every firmware command and its reply, field by field
    Commands,
    /// Every send WQE, field by field
    Wqes,
    /// Every CQE, field by field
    Cqes,
    /// Nothing
    None,
}

pub fn run(Command::Serve(Serve { socket, link, log }): Command) -> anyhow::Result<()> {
    let link = match link {
        Link::Ib => pci::Link::InfiniBand,
        Link::Roce => pci::Link::Roce,
    };
    let endings: SigSet = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP].into_iter().collect();
    endings.thread_block()?;
    let server =
        Server::bind(&socket, link).with_context(|| format!("cannot listen on {}", socket.display()))?;
    say(format_args!("listening on {}", socket.display()));
    thread::spawn(move || remove_on_signal(endings, socket));

    let summary = server
        .serve(move |record| match record {
            Record::Command { .. } if !log.contains(&Topic::Commands) => {}
            Record::Wqe { .. } if !log.contains(&Topic::Wqes) => {}
            Record::Cqe { .. } if !log.contains(&Topic::Cqes) => {}
            _ => say(record),
        })
        .context("the vfio-user connection has failed")?;
    say(summary);
    ensure!(summary.violations == 0, "the guest caused {} violations", summary.violations);
    Ok(())
}

/// Writes a whole line at once, for those who follow the log. A guest outlives its log's reader.
fn say(line: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Dies of the first of `endings`, without leaving a socket in the way of the next run.
fn remove_on_signal(endings: SigSet, socket: PathBuf) -> nix::Result<()> {
    let signal = endings.wait()?;
    let _ = std::fs::remove_file(socket);
    endings.thread_unblock()?;
    nix::sys::signal::raise(signal)
}
