//! A device that does nothing: it grants every request, and remembers what it was asked.
//!
//! Its UARs are ordinary memory, so a test can read what the provider stored there, and whoever holds a
//! [`CqWriter`] plays the device's side of a completion queue.

use std::collections::HashMap;
use std::io;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use bareverbs::Driver;
use bareverbs::mlx5::cqe::Cqe;
use bareverbs::mlx5::{CqIndex, abi as mlx5};
use bareverbs::uverbs::abi::ioctl::{
    Method, alloc_async_event, create_cq, create_qp, driver, get_context, invoke_write, method,
    query_gid_table, query_port, reg_dmabuf_mr,
};
use bareverbs::uverbs::abi::verbs::{self as abi, write_command};
use bareverbs::uverbs::{Call, DeviceFile, Mapping};
use bareverbs::{CompletionQueue, Device, LinkLayer, Mtu, PortState};
use zerocopy::IntoBytes;

/// The number of the first queue pair, as in the vectors.
pub const FIRST_QP_NUMBER: u32 = 0x12345;
/// The number of every completion queue, as in the vectors.
pub const CQ_NUMBER: u32 = 1237;
/// The first key of every window, as if its number were reused at once.
pub const WINDOW_KEY: u32 = 0x70_8192;
/// The number of the first UAR, as in the vectors.
pub const FIRST_UAR: u32 = 0x140;

/// The device.
#[derive(Debug, Default)]
pub struct NullDevice(Mutex<Log>);

/// What the device has been asked, and how it answers.
#[derive(Debug, Default)]
pub struct Log {
    /// The latest driver-private request of each method, and the room offered for its response.
    private: HashMap<(u16, u16), (Vec<u8>, usize)>,
    /// The latest core inputs of write commands and of dma-buf registrations, by attribute.
    pub inputs: HashMap<u16, Vec<u8>>,
    /// The capacity that the latest completion queue asked for.
    pub cq_capacity: u32,
    /// The address of each UAR, in the order of their numbers.
    pub uars: Vec<usize>,
    /// Every change to a queue pair.
    pub changes: Vec<abi::ModifyQp>,
    /// Set this to refuse changes to queue pairs, as failed firmware does.
    pub refuses_changes: bool,
    /// Set this to offer a RoCE port with these GIDs, in place of an InfiniBand one.
    pub roce_gids: Vec<abi::GidEntry>,
    /// Set this to offer a port without GIDs, as an adapter does whose RoCE is turned off.
    pub lacks_gids: bool,
    /// The port's flags, such as that of a virtual function which needs global route headers.
    pub port_flags: u8,
    /// Set this to refuse queue pairs more reads in flight than this, though the device states 16.
    pub most_reads: Option<u8>,
    queue_pairs: u32,
    handles: u32,
    event_writers: Vec<UnixStream>,
}

impl Log {
    /// The latest driver-private request of `method`, and the room offered for its response.
    pub fn private(&self, method: Method) -> (Vec<u8>, usize) {
        self.private[&(method.object, method.id)].clone()
    }

    fn new_handle(&mut self) -> u32 {
        self.handles += 1;
        self.handles
    }

    fn new_event_fd(&mut self) -> io::Result<u32> {
        let (reader, writer) = UnixStream::pair()?;
        self.event_writers.push(writer);
        Ok(reader.into_raw_fd() as u32)
    }

    fn answer(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        if let Ok(request) = call.bytes(driver::UHW_IN) {
            let key = (call.method().object, call.method().id);
            self.private.insert(key, (request.to_vec(), call.size(driver::UHW_OUT).unwrap_or(0)));
        }
        match call.method() {
            method::GET_CONTEXT => {
                call.output(get_context::NUM_COMP_VECTORS, &1u32)?;
                call.output(driver::UHW_OUT, &terms())
            }
            method::ASYNC_EVENT_ALLOC => call.created(alloc_async_event::FD_HANDLE, self.new_event_fd()?),
            method::QUERY_PORT => {
                let (state, active_mtu) = (PortState::Active.code(), Mtu::Bytes4096.code());
                let link_layer =
                    if self.roce_gids.is_empty() { LinkLayer::InfiniBand } else { LinkLayer::Ethernet }
                        .code();
                call.output(
                    query_port::RESP,
                    &abi::PortAttributes {
                        state,
                        active_mtu,
                        link_layer,
                        lid: 1,
                        flags: self.port_flags,
                        ..Default::default()
                    },
                )
            }
            method::QUERY_GID_TABLE => {
                let infiniband = [abi::GidEntry { gid: [0xfe; 16], port_num: 1, ..Default::default() }];
                let entries = if self.roce_gids.is_empty() { &infiniband[..] } else { &self.roce_gids };
                call.output(query_gid_table::RESP_ENTRIES, entries)?;
                call.output(
                    query_gid_table::RESP_NUM_ENTRIES,
                    &if self.lacks_gids { 0 } else { entries.len() as u64 },
                )
            }
            mlx5::UAR_ALLOC => {
                call.output(mlx5::alloc_uar::MMAP_LENGTH, &4096u32)?;
                call.output(mlx5::alloc_uar::PAGE_ID, &(FIRST_UAR + self.uars.len() as u32))?;
                call.created(mlx5::alloc_uar::HANDLE, self.new_handle())
            }
            method::CQ_CREATE => {
                self.cq_capacity = call.input(create_cq::CQE)?;
                call.output(driver::UHW_OUT, &CQ_NUMBER)?;
                call.created(create_cq::HANDLE, self.new_handle())
            }
            method::QP_CREATE => {
                call.output(create_qp::RESP_QP_NUM, &(FIRST_QP_NUMBER + self.queue_pairs))?;
                self.queue_pairs += 1;
                call.created(create_qp::HANDLE, self.new_handle())
            }
            method::REG_DMABUF_MR => {
                (reg_dmabuf_mr::OFFSET..=reg_dmabuf_mr::ACCESS_FLAGS).try_for_each(|id| self.note(call, id))
            }
            method::INVOKE_WRITE => self.answer_write(call),
            _ => Ok(()),
        }
    }

    fn note(&mut self, call: &Call<'_>, id: u16) -> io::Result<()> {
        self.inputs.insert(id, call.bytes(id)?.to_vec());
        Ok(())
    }

    fn answer_write(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        self.note(call, invoke_write::CORE_IN)?;
        match call.constant(invoke_write::WRITE_CMD)? as u32 {
            write_command::EX_QUERY_DEVICE => {
                let odp_caps = [abi::odp_capability::SUPPORT, 0, u32::MAX, 0, 0, 0];
                call.output(
                    invoke_write::CORE_OUT,
                    &abi::ExDeviceAttributes { base: attributes(), odp_caps, ..Default::default() },
                )
            }
            write_command::ALLOC_MW => call.output(invoke_write::CORE_OUT, &[self.new_handle(), WINDOW_KEY]),
            write_command::ALLOC_PD => call.output(invoke_write::CORE_OUT, &self.new_handle()),
            write_command::REG_MR => call.output(invoke_write::CORE_OUT, &[self.new_handle(); 3]),
            write_command::CREATE_COMP_CHANNEL => call.output(invoke_write::CORE_OUT, &self.new_event_fd()?),
            write_command::MODIFY_QP if self.refuses_changes => Err(io::Error::from_raw_os_error(libc::EIO)),
            write_command::MODIFY_QP => {
                let change: abi::ModifyQp = call.input(invoke_write::CORE_IN)?;
                if self.most_reads.is_some_and(|most| change.max_rd_atomic > most) {
                    return Err(io::Error::from_raw_os_error(libc::EINVAL));
                }
                self.changes.push(change);
                Ok(())
            }
            _ => Ok(()),
        }
    }
}

fn terms() -> mlx5::AllocContextResponse {
    mlx5::AllocContextResponse {
        bf_reg_size: 512,
        cache_line_size: 64,
        max_sq_desc_sz: 1024,
        max_rq_desc_sz: 512,
        max_send_wqebb: 1 << 15,
        max_recv_wr: 1 << 15,
        max_srq_recv_wr: 1 << 15,
        cqe_version: 1,
        num_uars_per_page: 1,
        ..Default::default()
    }
}

fn attributes() -> abi::DeviceAttributes {
    abi::DeviceAttributes {
        max_mr_size: u64::MAX,
        max_qp: 1 << 18,
        max_qp_wr: 1 << 15,
        max_sge: 30,
        max_srq_wr: (1 << 15) - 1,
        max_srq_sge: 31,
        max_cqe: (1 << 22) - 1,
        max_qp_rd_atom: 16,
        max_qp_init_rd_atom: 16,
        atomic_cap: 1,
        phys_port_cnt: 1,
        ..Default::default()
    }
}

impl NullDevice {
    /// A new device, and the same opened through the safe API.
    pub fn open() -> (Arc<Self>, Device) {
        let null = Arc::<Self>::default();
        let device =
            Device::from_file("null0", Driver::MLX5, Arc::clone(&null) as _).expect("it grants everything");
        (null, device)
    }

    /// What it has been asked so far.
    pub fn log(&self) -> MutexGuard<'_, Log> {
        self.0.lock().expect("no test panics while it holds the log")
    }
}

// SAFETY: it touches only the request itself, and completes nothing.
unsafe impl DeviceFile for NullDevice {
    unsafe fn ioctl(&self, request: &mut [u8]) -> io::Result<()> {
        // SAFETY: passed on to the caller.
        self.log().answer(&mut unsafe { Call::new(request, Driver::MLX5) }?)
    }

    fn mmap(&self, _offset: u64, len: usize) -> io::Result<Mapping> {
        let uar = Mapping::anonymous(len)?;
        self.log().uars.push(uar.address() as usize);
        Ok(uar)
    }
}

/// The device's side of a ring of 64-byte CQEs.
#[derive(Debug)]
pub struct CqWriter {
    ring: NonNull<[u8]>,
    next: CqIndex,
    _keep: bareverbs::mlx5::CqHandle,
}

// SAFETY: the ring belongs to no thread, and `_keep` keeps it mapped.
unsafe impl Send for CqWriter {}

impl CqWriter {
    /// Takes over a provider's queue that nothing has been written to.
    pub fn for_ring(cq: &bareverbs::mlx5::CompletionQueue) -> Self {
        Self { ring: cq.ring_memory(), next: CqIndex::default(), _keep: cq.handle().clone() }
    }

    /// Takes over a queue of a [`NullDevice`] that nothing has been written to.
    pub fn new(cq: &mut CompletionQueue) -> Self {
        // SAFETY: nothing is consumed.
        Self::for_ring(unsafe { cq.raw() }.expect("the null device is an mlx5 one"))
    }

    /// Writes the entry that completes the WQE at `counter`.
    #[inline]
    pub fn complete(&mut self, opcode: bareverbs::mlx5::cqe::Opcode, user_index: u32, counter: u16) {
        let op_own = opcode.code() << 4;
        self.write(&Cqe {
            user_index: user_index.into(),
            wqe_counter: counter.into(),
            op_own,
            ..Cqe::default()
        });
    }

    /// Writes an entry's body and then, with the owner bit of this lap, its last byte.
    #[inline]
    pub fn write(&mut self, cqe: &Cqe) {
        const BODY: usize = size_of::<Cqe>() - 1;
        let entries = (self.ring.len() / size_of::<Cqe>()) as u32;
        // SAFETY: the slot is inside the ring, and the tests never write more than it has room for.
        unsafe {
            let slot = self.ring.cast::<Cqe>().add(self.next.slot(entries)).cast::<u8>().as_ptr();
            slot.copy_from_nonoverlapping(cqe.as_bytes().as_ptr(), BODY);
            AtomicU8::from_ptr(slot.add(BODY))
                .store(cqe.op_own | self.next.owner_bit(entries), Ordering::Release);
        }
        self.next = self.next.plus(1);
    }
}
