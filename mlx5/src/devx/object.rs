//! Objects that firmware commands create.

use std::fmt::Debug;
use std::sync::Arc;

use bareverbs_uverbs::abi::ioctl::Method;
use bareverbs_uverbs::{self as uverbs, Command};

use super::layout::reply;
use super::{Devx, Mailbox, Result, abi, exchange};
use crate::backing::Backing;

pub(super) type Share = Arc<dyn Debug + Send + Sync>;

pub(super) mod sealed {
    pub trait Sealed {
        fn share(&self) -> super::Share;
    }
}

/// What a firmware object can name, and so must keep alive: a [`Umem`](super::Umem), a [`Uar`](super::Uar) or
/// another [`Object`].
pub trait Resource: sealed::Sealed {}

/// A firmware object. It is destroyed when it has been dropped, and so has every object that uses it.
#[derive(Debug)]
pub struct Object {
    backing: Arc<Backing<Vec<Share>>>,
    reply: Mailbox,
}

impl Devx {
    /// Runs a command that creates an object. What it `uses` lives at least as long as it does, so handles can
    /// be dropped in any order.
    ///
    /// # Safety
    /// For as long as it exists, the object does not make the device touch memory that Rust code is using.
    /// A queue pair can reach all memory that is registered in its protection domain.
    pub unsafe fn create(&self, command: &Mailbox, uses: &[&dyn Resource]) -> Result<Object> {
        let call = Command::new(abi::OBJECT_CREATE).creates(abi::object::HANDLE);
        // SAFETY: passed on to the caller.
        let (handle, reply) = unsafe { exchange(&self.context, call, abi::object::CMD_IN, command) }?;
        // SAFETY: the handle is new.
        let object = unsafe { uverbs::Object::adopt(&self.context, abi::OBJECT_DESTROY, handle) };
        let uses = uses.iter().map(|resource| resource.share()).collect();
        // Unlike the verbs, DEVX reports a refusal to destroy, so success is proof enough.
        Ok(Object { backing: Arc::new(Backing::new(object, uses, |_| Ok(()))), reply })
    }
}

impl Object {
    /// The firmware's number for it. A memory key is this number, shifted left by 8, plus `mkey.mkey_7_0`.
    pub fn number(&self) -> u32 {
        self.reply.get(reply::NUMBER) as u32
    }

    /// The reply to the command that created it.
    pub fn reply(&self) -> &Mailbox {
        &self.reply
    }

    /// Runs a command that changes it. The command must hold the object's [`number`](Self::number).
    ///
    /// # Safety
    /// As for [`Devx::create`], of the object as the command leaves it.
    pub unsafe fn modify(&self, command: &Mailbox) -> Result<Mailbox> {
        // SAFETY: passed on to the caller.
        unsafe { self.run(abi::OBJECT_MODIFY, command) }
    }

    /// Runs a command that reads it. The command must hold the object's [`number`](Self::number).
    pub fn query(&self, command: &Mailbox) -> Result<Mailbox> {
        // SAFETY: the kernel takes only queries through this method.
        unsafe { self.run(abi::OBJECT_QUERY, command) }
    }

    unsafe fn run(&self, method: Method, command: &Mailbox) -> Result<Mailbox> {
        let object = &self.backing.object;
        let call = Command::new(method).handle(abi::object::HANDLE, object.handle());
        // SAFETY: passed on to the caller.
        unsafe { exchange(object.context(), call, abi::object::CMD_IN, command) }.map(|(_, reply)| reply)
    }
}

impl Resource for Object {}

impl sealed::Sealed for Object {
    fn share(&self) -> Share {
        self.backing.clone()
    }
}
