//! The command line that the seven pairs share.

use std::path::PathBuf;
use std::time::Duration;

use bareverbs::{Device, Result};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, ValueEnum, value_parser};

use super::MESSAGE_BYTES;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Role {
    /// The active side: it sends, writes or reads
    #[value(alias = "sender")]
    Requester,
    /// The passive side: it receives, or owns the memory
    #[value(alias = "receiver")]
    Responder,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum TransportType {
    Rc,
    Dc,
}

/// Run it twice, once in each role. The two find each other through descriptor files in the current folder, or
/// with --use-rdma-cm by address.
#[derive(Parser)]
pub struct Options {
    pub role: Role,
    /// The device, such as mlx5_0 or soft0 [default: the first adapter, or soft0 on a host with none]
    #[arg(short, long)]
    pub device: Option<String>,
    /// The source GID, with descriptor files [default: the best one]
    #[arg(short, long, conflicts_with = "use_rdma_cm")]
    pub gid_index: Option<u8>,
    #[arg(short, long, ignore_case = true, default_value = "rc")]
    pub transport_type: TransportType,
    /// Where this side writes its descriptor [default: requester.desc or responder.desc]
    #[arg(long, value_name = "FILE")]
    pub local_descriptor_path: Option<PathBuf>,
    /// Where the peer's descriptor will appear [default: responder.desc or requester.desc]
    #[arg(long, value_name = "FILE")]
    pub remote_descriptor_path: Option<PathBuf>,
    /// The descriptor of the responder's memory or sync event
    #[arg(short = 'm', long, value_name = "FILE", default_value = "resource.desc")]
    pub remote_resource_descriptor_path: PathBuf,
    /// Connect by address. Either role may be the server
    #[arg(short = 'c', long)]
    pub use_rdma_cm: bool,
    /// Be the client of this IPv4 or IPv6 address, GID or host name
    #[arg(short = 'a', long, value_name = "HOST", requires = "use_rdma_cm")]
    pub server_addr: Option<String>,
    /// The address at which the server listens
    #[arg(
        long,
        value_name = "HOST",
        default_value = "127.0.0.1",
        requires = "use_rdma_cm",
        conflicts_with = "server_addr"
    )]
    pub listen_addr: String,
    /// The server's port, on both sides. With 0 the server picks one
    #[arg(short = 'p', long, value_name = "PORT", default_value_t = 13579)]
    pub listen_port: u16,
    /// The text to send, write or be read
    #[arg(short = 's', long, short_aliases = ['w', 'r'], aliases = ["send-string", "write-string", "read-string"])]
    #[arg(default_value = "Hi bareverbs!", value_parser = fitting)]
    pub string: String,
    /// How many connections this side of many_connections makes
    #[arg(short, long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1024))]
    pub num_connections: u32,
    /// How long to wait for any one step of the peer
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    pub timeout: Duration,
}

impl Options {
    /// The options of a pair with one connection.
    pub fn for_one_connection() -> Self {
        let options = Self::for_many_connections();
        if options.num_connections > 1 {
            refuse("only many_connections takes --num-connections");
        }
        options
    }

    pub fn for_many_connections() -> Self {
        let options = Self::parse();
        if options.transport_type == TransportType::Dc && (options.use_rdma_cm || options.num_connections > 1)
        {
            refuse("DC goes with descriptor files and one connection");
        }
        options
    }

    pub fn open_device(&self) -> Result<Device> {
        super::open_device(self.device.as_deref())
    }

    /// This side's file and the peer's. With several connections each name ends in a number.
    pub fn descriptor_paths(&self, connection: u32) -> [PathBuf; 2] {
        let (ours, theirs) = match self.role {
            Role::Requester => ("requester.desc", "responder.desc"),
            Role::Responder => ("responder.desc", "requester.desc"),
        };
        [(&self.local_descriptor_path, ours), (&self.remote_descriptor_path, theirs)].map(
            |(given, default)| {
                let mut path = given.clone().unwrap_or_else(|| default.into());
                if self.num_connections > 1 {
                    path.as_mut_os_string().push(format!("-{connection:04}"));
                }
                path
            },
        )
    }
}

fn refuse(problem: &str) -> ! {
    Options::command().error(ErrorKind::ArgumentConflict, problem).exit()
}

fn fitting(text: &str) -> Result<String, String> {
    match text.len() {
        ..=MESSAGE_BYTES => Ok(text.to_owned()),
        len => Err(format!("it has {len} bytes, and a message holds {MESSAGE_BYTES}")),
    }
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().map_err(|error| format!("{error}"))?;
    Duration::try_from_secs_f64(seconds).map_err(|error| error.to_string())
}
