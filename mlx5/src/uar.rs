//! User access regions: the 4 KiB pages of registers through which software rings the device.
//!
//! The device silently drops a doorbell that arrives on a UAR other than the queue's own. A BlueFlame
//! register has two halves that must be used in turn, so it is given to one queue pair only. Queue pairs
//! beyond those share a non-cached register, to which a doorbell is one indivisible store and needs no lock.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use bareverbs_uverbs::{self as uverbs, Command, Mapping, Object};

use crate::abi::{self, alloc_uar, uar_type};
use crate::{Error, Result};

/// The size of a UAR, whatever the system's page size.
pub const UAR_BYTES: usize = 4096;
/// Where in a UAR completion queues are armed.
pub const ARM_OFFSET: usize = 0x20;
/// Where in a UAR the first send doorbell is.
pub const DOORBELL_OFFSET: usize = 0x800;
/// How many of a UAR's registers take BlueFlame writes.
pub const BLUEFLAME_REGISTERS_PER_UAR: usize = 2;
/// UARs are carved from the adapter's BAR, which all processes share, so a context stops at this many
/// BlueFlame registers.
pub const MAX_BLUEFLAME_REGISTERS: usize = 32;

/// How a queue pair rings its doorbell.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum DoorbellMode {
    /// BlueFlame while the context has a register to spare, and otherwise the shared doorbell.
    #[default]
    Automatic,
    /// A plain doorbell on the context's shared, non-cached register.
    Shared,
    /// BlueFlame on a register of its own. Creation fails where there is none to be had.
    BlueFlame,
    /// A plain doorbell on a write-combining register of its own: the device always fetches the WQE.
    Plain,
    /// A plain doorbell on a non-cached UAR of its own.
    NonCached,
}

/// One mapped system page of UARs.
#[derive(Debug)]
pub(crate) struct Page {
    // Unmapped before the object is destroyed.
    pub(crate) mapping: Mapping,
    pub(crate) object: Object,
    pub(crate) first_id: u32,
}

impl Page {
    pub(crate) fn allocate(context: &Arc<uverbs::Context>, kind: u8) -> uverbs::Result<Arc<Self>> {
        let (mut offset, mut len, mut first_id) = (0u64, 0u32, 0u32);
        let command = Command::new(abi::UAR_ALLOC)
            .creates(alloc_uar::HANDLE)
            .constant(alloc_uar::TYPE, kind)
            .output(alloc_uar::MMAP_OFFSET, &mut offset)
            .output(alloc_uar::MMAP_LENGTH, &mut len)
            .output(alloc_uar::PAGE_ID, &mut first_id);
        // SAFETY: the request holds no address, and the handle is new.
        let object =
            unsafe { Object::adopt(context, abi::UAR_DESTROY, context.execute("allocate a UAR", command)?) };
        let mapping = context
            .file()
            .mmap(offset, len as usize)
            .map_err(|cause| uverbs::Error::new("map a UAR", cause))?;
        Ok(Arc::new(Self { mapping, object, first_id }))
    }
}

/// A place in a mapped UAR.
#[derive(Debug, Clone)]
pub(crate) struct Location {
    page: Arc<Page>,
    offset: usize,
}

impl Location {
    pub(crate) fn uar_id(&self) -> u32 {
        self.page.first_id + (self.offset / UAR_BYTES) as u32
    }

    pub(crate) fn pointer(&self) -> NonNull<u8> {
        self.page.mapping.at(self.offset)
    }
}

/// The UARs of one context.
#[derive(Debug)]
pub(crate) struct UarPool {
    context: Arc<uverbs::Context>,
    shared: Arc<Page>,
    /// Both halves together; 0 where the CPU cannot combine writes.
    register_bytes: usize,
    uars_per_page: usize,
    blueflame: Mutex<BlueFlameRegisters>,
}

#[derive(Debug, Default)]
struct BlueFlameRegisters {
    free: Vec<Location>,
    allocated: usize,
}

impl UarPool {
    pub(crate) fn new(
        context: &Arc<uverbs::Context>,
        terms: &abi::AllocContextResponse,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            context: Arc::clone(context),
            shared: Page::allocate(context, uar_type::NON_CACHED)?,
            register_bytes: terms.bf_reg_size as usize,
            uars_per_page: terms.num_uars_per_page.max(1) as usize,
            blueflame: Mutex::default(),
        }))
    }

    pub(crate) fn arm_register(&self) -> Location {
        Location { page: Arc::clone(&self.shared), offset: ARM_OFFSET }
    }

    pub(crate) fn doorbell(self: &Arc<Self>, mode: DoorbellMode) -> Result<Register> {
        const NONE_LEFT: Error = Error::Unsupported(
            "no write-combining doorbell register is to be had: the platform has none, or all are in use",
        );
        let first_of = |page| Location { page, offset: DOORBELL_OFFSET };
        let combining = match mode {
            DoorbellMode::Automatic => self.take_blueflame(),
            DoorbellMode::BlueFlame | DoorbellMode::Plain => Some(self.take_blueflame().ok_or(NONE_LEFT)?),
            DoorbellMode::Shared | DoorbellMode::NonCached => None,
        };
        let (location, half_bytes) = match (combining, mode) {
            (Some(location), _) => (location, self.register_bytes / 2),
            (None, DoorbellMode::NonCached) => {
                (first_of(Page::allocate(&self.context, uar_type::NON_CACHED)?), 0)
            }
            (None, _) => (first_of(Arc::clone(&self.shared)), 0),
        };
        let blueflame = half_bytes != 0 && mode != DoorbellMode::Plain;
        Ok(Register { location, half_bytes, blueflame, turn: AtomicUsize::new(0), pool: Arc::clone(self) })
    }

    fn take_blueflame(&self) -> Option<Location> {
        let mut registers = self.blueflame.lock().unwrap_or_else(PoisonError::into_inner);
        if registers.free.is_empty()
            && self.register_bytes != 0
            && registers.allocated < MAX_BLUEFLAME_REGISTERS
        {
            let page = Page::allocate(&self.context, uar_type::BLUEFLAME).ok()?;
            let count = self.uars_per_page * BLUEFLAME_REGISTERS_PER_UAR;
            registers.free.extend((0..count).rev().map(|index| {
                let (uar, register) =
                    (index / BLUEFLAME_REGISTERS_PER_UAR, index % BLUEFLAME_REGISTERS_PER_UAR);
                let offset = uar * UAR_BYTES + DOORBELL_OFFSET + register * self.register_bytes;
                Location { page: Arc::clone(&page), offset }
            }));
            registers.allocated += count;
        }
        registers.free.pop()
    }
}

/// A queue pair's doorbell register. A dedicated one returns to its pool on drop.
#[derive(Debug)]
pub(crate) struct Register {
    pub(crate) location: Location,
    /// The size of each half of a write-combining register, or 0 for a non-cached one.
    pub(crate) half_bytes: usize,
    /// Whether WQEs are copied to it.
    pub(crate) blueflame: bool,
    /// `half_bytes` if the queue pair left the register on the other half, where its next owner must go on.
    pub(crate) turn: AtomicUsize,
    pool: Arc<UarPool>,
}

impl Drop for Register {
    fn drop(&mut self) {
        if self.half_bytes != 0 && self.pool.context.process().is_current() {
            self.location.offset ^= self.turn.load(Ordering::Relaxed);
            self.pool
                .blueflame
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .free
                .push(self.location.clone());
        }
    }
}
