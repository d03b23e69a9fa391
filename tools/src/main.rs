//! The `bareverbs` command.

mod bench;
mod counters;
mod decode;
mod devices;
mod doctor;
mod rdmo_worker;
mod selftest;
mod soak;
#[cfg(feature = "soft")]
mod softnic;
mod text;
mod trace;
mod units;

use std::io::Write;
use std::process::ExitCode;
use std::{fmt, io};

use bareverbs::Device;
use clap::{Args, CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

/// RDMA with nothing underneath but the kernel.
#[derive(Parser)]
#[command(name = "bareverbs", version)]
struct Cli {
    #[command(flatten)]
    common: Common,
    #[command(subcommand)]
    command: Command,
}

/// The options that every command takes.
#[derive(Args, Clone)]
struct Common {
    /// The device [default: the first adapter with an active port, or soft0 on a host with no adapter]
    #[arg(short, long, global = true, env = "BAREVERBS_DEVICE", value_name = "NAME")]
    device: Option<String>,
    /// Print one JSON object a line
    #[arg(long, global = true)]
    json: bool,
}

impl Common {
    fn open_device(&self) -> bareverbs::Result<Device> {
        self.device
            .as_deref()
            .filter(|name| !name.is_empty())
            .map_or_else(Device::open_default_or_soft, Device::open)
    }
}

/// A device's name, marked if it is software.
fn device_label(device: &Device) -> String {
    format!("{}{}", device.name(), if device.info().is_software() { " (a software device)" } else { "" })
}

#[derive(Subcommand)]
enum Command {
    /// List devices, ports and GIDs, and mark the defaults
    Devices {
        /// Also print each adapter's firmware capabilities by name
        #[arg(long)]
        caps: bool,
    },
    /// Measure latency, message rate and bandwidth
    Bench(Box<bench::Arguments>),
    /// Run the conformance cases on a device
    Selftest(selftest::Args),
    /// Run checked traffic between several processes, and kill or stop some at random
    Soak(soak::Arguments),
    /// Run the RDMO worker, which appends and scatters to the memory of targets
    RdmoWorker(rdmo_worker::Args),
    /// Run the software ConnectX
    #[cfg(feature = "soft")]
    #[command(subcommand)]
    Softnic(softnic::Command),
    /// Check the host's set-up, and say how to mend it
    Doctor,
    /// Print a port's counters, or how they change
    Counters(counters::Arguments),
    /// Print every field of a WQE or a CQE
    #[command(subcommand)]
    Decode(decode::Arguments),
    /// Print what a program recorded under BAREVERBS_TRACE, or export a timeline
    Trace(trace::Arguments),
    /// Print the script that completes this command's arguments in a shell
    ///
    /// For bash: source <(bareverbs completions bash)
    Completions {
        /// The shell
        shell: Shell,
    },
}

/// A mistake on the command line that the parser cannot see. The status is 2.
#[derive(Debug)]
struct Usage(anyhow::Error);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl std::error::Error for Usage {}

fn main() -> ExitCode {
    let Cli { common, command } = Cli::parse();
    let outcome = match command {
        Command::Devices { caps } => devices::run(&common, caps),
        Command::Bench(arguments) => bench::run(&common, *arguments),
        Command::Selftest(args) => selftest::run(&common, &args),
        Command::Soak(arguments) => soak::run(&common, &arguments),
        Command::RdmoWorker(args) => rdmo_worker::run(&common, &args),
        #[cfg(feature = "soft")]
        Command::Softnic(command) => softnic::run(command),
        Command::Trace(arguments) => trace::run(&common, &arguments),
        Command::Completions { shell } => print_completions(shell),
        Command::Doctor => doctor::run(&common),
        Command::Counters(arguments) => counters::run(&common, &arguments),
        Command::Decode(arguments) => decode::run(&common, &arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // Whoever reads the output has seen enough.
        Err(error) if error.chain().count() == 1 && is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            if error.is::<Usage>() { ExitCode::from(2) } else { ExitCode::FAILURE }
        }
    }
}

fn print_completions(shell: Shell) -> anyhow::Result<()> {
    // The generator panics if it cannot write, as into a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "bareverbs", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
