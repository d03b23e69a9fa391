//! What the supervisor and its workers tell each other: one JSON value a line, between copies of one binary.

use std::fmt;
use std::io::Write;
use std::net::SocketAddr;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::Sabotage;

/// A worker's number. One that replaces another gets a new number, and the first is 0.
pub type WorkerId = u32;

/// Where a worker listens.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Contact {
    pub id: WorkerId,
    pub verbs: SocketAddr,
    pub xio: String,
}

/// A worker's first order. Any later line tells it to stop sending, and the end of its input to leave.
#[derive(Debug, Serialize, Deserialize)]
pub struct Briefing {
    pub id: WorkerId,
    pub seed: u64,
    pub processes: u8,
    pub spin: bool,
    pub sabotage: Option<Sabotage>,
    /// Those that it connects to. Later workers connect to it.
    pub elders: Vec<Contact>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Listening(Contact),
    Progress {
        totals: Totals,
        flows: Vec<Flow>,
        is_draining: bool,
    },
    /// A connection has ended, which is in order only if the peer has been killed.
    Lost {
        peer: WorkerId,
        cause: String,
    },
    Failed(String),
}

/// What one worker has completed as the initiator.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct Totals {
    pub operations: u64,
    pub bytes: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Layer {
    Verbs,
    Xio,
}

impl Layer {
    pub const ALL: [Self; 2] = [Self::Verbs, Self::Xio];
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Verbs => "verbs",
            Self::Xio => "xio",
        })
    }
}

/// The counts at one end of a connection.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Flow {
    pub peer: WorkerId,
    pub layer: Layer,
    pub sent: u64,
    pub received: u64,
    pub in_flight: usize,
}

pub fn send(mut to: impl Write, value: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(to.write_all(&line)?)
}
