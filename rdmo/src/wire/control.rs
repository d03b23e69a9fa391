//! Commands, notifications, and the envelope that gives them a context and a status.

use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::split;
use crate::error::error;
use crate::{ErrorKind, Result};

const CLIENT_INIT: u64 = 0;
const RQ_CREATE: u64 = 1;
const RQ_DESTROY: u64 = 2;
const MR_REG: u64 = 3;
const MR_DEREG: u64 = 4;

/// The envelope's first word. A DOCA service numbers its plugins, and our worker is the only one.
const PLUGIN: u64 = 0;

/// From the target to the worker: seven words, and blobs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Command<'a> {
    ClientInit { id: u64, address: &'a [u8] },
    RqCreate { address: &'a [u8] },
    RqDestroy { rq: u64 },
    MrRegister { address: u64, len: u64, key: &'a [u8], memory_handle: &'a [u8] },
    MrDeregister { handle: u64 },
}

/// The answer to a command: three words, and a blob.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Notification<'a> {
    ClientInit { address: &'a [u8] },
    RqCreate { rq: u64 },
    RqDestroy { rq: u64 },
    MrRegister { handle: u64 },
    MrDeregister { handle: u64 },
}

impl<'a> Command<'a> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let size = |blob: &[u8]| blob.len() as u64;
        match *self {
            Self::ClientInit { id, address } => {
                join([CLIENT_INIT, id, 0, size(address), 0, 0, 0], &[address])
            }
            Self::RqCreate { address } => join([RQ_CREATE, 0, size(address), 0, 0, 0, 0], &[address]),
            Self::RqDestroy { rq } => join([RQ_DESTROY, rq, 0, 0, 0, 0, 0], &[]),
            Self::MrRegister { address, len, key, memory_handle } => {
                join([MR_REG, address, len, 0, size(key), 0, size(memory_handle)], &[key, memory_handle])
            }
            Self::MrDeregister { handle } => join([MR_DEREG, handle, 0, 0, 0, 0, 0], &[]),
        }
    }

    pub(crate) fn decode(bytes: &'a [u8]) -> Result<Self> {
        let (words, trailer) = words::<7>(bytes, "the command")?;
        let (command, stated) = match words {
            [CLIENT_INIT, id, _, len, ..] => (Self::ClientInit { id, address: trailer }, len.into()),
            [RQ_CREATE, _, len, ..] => (Self::RqCreate { address: trailer }, len.into()),
            [RQ_DESTROY, rq, ..] => (Self::RqDestroy { rq }, 0),
            [MR_REG, address, len, _, key_len, _, handle_len] => {
                let (key, memory_handle) = trailer.split_at(key_len.min(trailer.len() as u64) as usize);
                let stated = u128::from(key_len) + u128::from(handle_len);
                (Self::MrRegister { address, len, key, memory_handle }, stated)
            }
            [MR_DEREG, handle, ..] => (Self::MrDeregister { handle }, 0),
            [kind, ..] => return Err(error!(InvalidInput, "there is no command of type {kind}")),
        };
        check_trailer("the command", trailer, stated).map(|()| command)
    }
}

impl<'a> Notification<'a> {
    pub(crate) fn encode(&self) -> Vec<u8> {
        match *self {
            Self::ClientInit { address } => join([CLIENT_INIT, 0, address.len() as u64], &[address]),
            Self::RqCreate { rq } => join([RQ_CREATE, rq, 0], &[]),
            Self::RqDestroy { rq } => join([RQ_DESTROY, rq, 0], &[]),
            Self::MrRegister { handle } => join([MR_REG, handle, 0], &[]),
            Self::MrDeregister { handle } => join([MR_DEREG, handle, 0], &[]),
        }
    }

    /// The notification of a failed `command`, however malformed: its type, and no result.
    pub(crate) fn encode_blank(command: &[u8]) -> Vec<u8> {
        join([command.first_chunk().map_or(u64::MAX, |kind| u64::from_le_bytes(*kind)), 0, 0], &[])
    }

    pub(crate) fn decode(bytes: &'a [u8]) -> Result<Self> {
        let (words, trailer) = words::<3>(bytes, "the notification")?;
        let (notification, stated) = match words {
            [CLIENT_INIT, _, len] => (Self::ClientInit { address: trailer }, len),
            [RQ_CREATE, rq, _] => (Self::RqCreate { rq }, 0),
            [RQ_DESTROY, rq, _] => (Self::RqDestroy { rq }, 0),
            [MR_REG, handle, _] => (Self::MrRegister { handle }, 0),
            [MR_DEREG, handle, _] => (Self::MrDeregister { handle }, 0),
            [kind, ..] => return Err(error!(InvalidInput, "there is no notification of type {kind}")),
        };
        check_trailer("the notification", trailer, stated.into()).map(|()| notification)
    }
}

pub(crate) fn seal_command(context: u64, command: &[u8]) -> Vec<u8> {
    join([PLUGIN, context, command.len() as u64], &[command])
}

/// Returns the context even of a bad envelope, as far as there is one, so that it can be answered.
pub(crate) fn open_command(bytes: &[u8]) -> (u64, Result<&[u8]>) {
    match words(bytes, "the command's envelope") {
        Ok(([PLUGIN, context, len], command)) => {
            (context, check_trailer("the command's envelope", command, len.into()).map(|()| command))
        }
        Ok(([plugin, context, _], _)) => (context, Err(error!(NotFound, "there is no plugin {plugin}"))),
        Err(error) => (0, Err(error)),
    }
}

pub(crate) fn seal_notification(context: u64, status: Option<ErrorKind>, notification: &[u8]) -> Vec<u8> {
    let status = status.map_or(0, ErrorKind::code);
    join([PLUGIN, context, notification.len() as u64, status.into()], &[notification])
}

/// Returns the context, the status and the notification.
pub(crate) fn open_notification(bytes: &[u8]) -> Result<(u64, u32, &[u8])> {
    let ([_, context, len, status], notification) = words(bytes, "the notification's envelope")?;
    check_trailer("the notification's envelope", notification, len.into())?;
    Ok((context, status as u32, notification))
}

fn join<const N: usize>(words: [u64; N], blobs: &[&[u8]]) -> Vec<u8> {
    [words.map(U64::new).as_bytes(), &blobs.concat()].concat()
}

fn words<'a, const N: usize>(bytes: &'a [u8], what: &str) -> Result<([u64; N], &'a [u8])> {
    split::<[U64; N]>(bytes, what).map(|(words, rest)| (words.map(U64::get), rest))
}

fn check_trailer(what: &str, trailer: &[u8], stated: u128) -> Result<()> {
    if trailer.len() as u128 == stated {
        return Ok(());
    }
    Err(error!(InvalidInput, "{what} states {stated} bytes behind its fields, and has {}", trailer.len()))
}
