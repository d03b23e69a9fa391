//! DEVX: firmware commands from user space.
//!
//! The kernel passes a [`Mailbox`] to the firmware after checking only its opcode, so a program can use
//! whatever the adapter has. It then supplies all that the kernel otherwise would: rings and doorbell records
//! in a [`Umem`], a [`Uar`], an event queue, and every field of every state transition.
//!
//! ```
//! use bareverbs_mlx5::devx::layout::cq;
//! use bareverbs_mlx5::devx::{Devx, Mailbox, Object, Opcode, Result, UarKind};
//!
//! fn completion_queue(devx: &Devx) -> Result<Object> {
//!     let (ring, record) = (devx.allocate(64 * 64)?, devx.allocate(8)?);
//!     (0..64).for_each(|entry| ring.write(entry * 64 + 63, &[0xf0]));
//!     let uar = devx.uar(UarKind::NonCached)?;
//!     let create = Mailbox::new(Opcode::CREATE_CQ)
//!         .with(cq::LOG_CQ_SIZE, 6u8)
//!         .with(cq::UMEM_ID, ring.id())
//!         .with(cq::DBR_UMEM_ID, record.id())
//!         .with(cq::UAR_PAGE, uar.id())
//!         .with(cq::C_EQN, devx.event_queue(0)?);
//!     // SAFETY: the queue writes only to its ring, which it keeps alive.
//!     unsafe { devx.create(&create, &[&ring, &record, &uar]) }
//! }
//! ```

#[doc(hidden)]
pub mod abi;
pub mod capability;
mod error;
mod field;
pub mod layout;
mod mailbox;
mod object;
mod opcode;
mod status;
mod uar;
mod umem;

use std::sync::Arc;

use bareverbs_uverbs::{self as uverbs, Command};

pub use error::{Error, Result};
pub use field::Field;
pub use mailbox::Mailbox;
pub use object::{Object, Resource};
pub use opcode::Opcode;
pub use status::Status;
pub use uar::{Uar, UarKind};
pub use umem::Umem;

use crate::Context;
use capability::Page;

/// The way to the firmware of one open device.
#[derive(Debug, Clone)]
pub struct Devx {
    context: Arc<uverbs::Context>,
    blueflame_register_bytes: usize,
}

impl Devx {
    /// Fails if the adapter's firmware or the kernel has no DEVX.
    pub fn new(context: &Context) -> Result<Self> {
        if !context.has_devx {
            return Err(Error::Unavailable);
        }
        let blueflame_register_bytes = context.terms().bf_reg_size as usize;
        Ok(Self { context: Arc::clone(context.uverbs()), blueflame_register_bytes })
    }

    /// Reads one page of capabilities. The fields of a page that the adapter lacks are all zero.
    pub fn capabilities(&self, page: Page) -> Result<Mailbox> {
        let query = page.query();
        match page.needs {
            Some(needed) if !self.capabilities(Page::GENERAL)?.has(needed) => Ok(query.blank_reply()),
            // SAFETY: a query changes nothing.
            _ => unsafe { self.execute(&query) },
        }
    }

    /// The number of the event queue behind an interrupt vector, which a completion queue must name.
    pub fn event_queue(&self, vector: u32) -> Result<u32> {
        let mut number = 0u32;
        let query = Command::new(abi::QUERY_EQN)
            .input(abi::query_eqn::USER_VEC, &vector)
            .output(abi::query_eqn::DEV_EQN, &mut number);
        // SAFETY: a query holds no address and changes nothing.
        unsafe { self.context.execute("find the event queue of an interrupt vector", query) }?;
        Ok(number)
    }

    /// Runs a command that concerns no object, and returns its reply.
    ///
    /// # Safety
    /// The command does not make the device touch memory that Rust code is using.
    pub unsafe fn execute(&self, command: &Mailbox) -> Result<Mailbox> {
        let call = Command::new(abi::OTHER);
        // SAFETY: passed on to the caller.
        let (_, reply) = unsafe { exchange(&self.context, call, abi::other::CMD_IN, command) }?;
        Ok(reply)
    }
}

/// Adds `command` and room for its reply to `call`, as attribute `input` and the next, and runs it. Returns
/// the handle that it created, if any, and the reply.
///
/// # Safety
/// As for [`Devx::execute`].
unsafe fn exchange(
    context: &uverbs::Context,
    call: Command<'_>,
    input: u16,
    command: &Mailbox,
) -> Result<(u32, Mailbox)> {
    let mut reply = command.blank_reply();
    let call = call.input(input, command.as_bytes()).output(input + 1, reply.as_mut_bytes());
    // SAFETY: passed on to the caller.
    match unsafe { context.execute("run a firmware command", call) } {
        Ok(handle) => Ok((handle, reply)),
        Err(cause) => Err(Error::of_command(&reply, cause)),
    }
}
