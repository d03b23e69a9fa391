//! The verbs for what queue pairs share: receive queues, address handles, windows and other devices' memory.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use crate::abi::ioctl::{create_srq, method, reg_dmabuf_mr};
use crate::abi::verbs::{self as abi, write_command};
use crate::{Command, Context, DriverData, Object, Region, Result};

/// The device-independent part of a request for a shared receive queue.
#[derive(Debug, Default, Clone, Copy)]
pub struct SrqRequest {
    /// How many receives it must hold.
    pub depth: u32,
    /// How many segments each can have.
    pub segments: u32,
    /// Names the queue in its events.
    pub user_handle: u64,
}

/// A part of a dma-buf, and where requests find it.
#[derive(Debug, Clone, Copy)]
pub struct DmaBufRange<'a> {
    /// The dma-buf.
    pub fd: BorrowedFd<'a>,
    /// Where the part begins, in bytes.
    pub offset: u64,
    /// Its length in bytes.
    pub len: u64,
    /// The address of its first byte in requests. It lies as far into its page as `offset` does.
    pub iova: u64,
}

impl Context {
    /// Creates a shared receive queue.
    ///
    /// # Safety
    /// The memory that `data` names stays valid until the queue has been destroyed.
    pub unsafe fn create_srq(
        self: &Arc<Self>,
        domain: &Object,
        request: &SrqRequest,
        data: DriverData<'_>,
    ) -> Result<Object> {
        let (mut depth, mut segments) = (0u32, 0u32);
        let command = Command::new(method::SRQ_CREATE)
            .creates(create_srq::HANDLE)
            .handle(create_srq::PD_HANDLE, self.handle_of(domain)?)
            .constant(create_srq::TYPE, abi::srq_type::BASIC)
            .input(create_srq::USER_HANDLE, &request.user_handle)
            .input(create_srq::MAX_WR, &request.depth)
            .input(create_srq::MAX_SGE, &request.segments)
            .input(create_srq::LIMIT, &0u32)
            .output(create_srq::RESP_MAX_WR, &mut depth)
            .output(create_srq::RESP_MAX_SGE, &mut segments)
            .driver_data(data);
        // SAFETY: the caller answers for the memory, and the handle is new.
        unsafe {
            Ok(Object::adopt(
                self,
                method::SRQ_DESTROY,
                self.execute("create a shared receive queue", command)?,
            ))
        }
    }

    /// Asks for one event when `srq` holds fewer than `limit` receives.
    pub fn set_srq_limit(&self, srq: &Object, limit: u32, data: DriverData<'_>) -> Result<()> {
        let request = abi::ModifySrq {
            srq_handle: self.handle_of(srq)?,
            attr_mask: abi::srq_mask::LIMIT,
            max_wr: 0,
            srq_limit: limit,
        };
        // SAFETY: drivers follow an address in this request only to resize the queue.
        unsafe {
            self.invoke_write("set a shared receive queue's limit", write_command::MODIFY_SRQ, &request, data)
        }
    }

    /// Creates an address handle. On RoCE the kernel resolves the next hop, which can take a second.
    pub fn create_ah(
        self: &Arc<Self>,
        domain: &Object,
        path: &abi::QpDestination,
        data: DriverData<'_>,
    ) -> Result<Object> {
        let abi::QpDestination { dgid, flow_label, sgid_index, hop_limit, traffic_class, .. } = *path;
        let abi::QpDestination { dlid, sl, src_path_bits, static_rate, is_global, port_num, .. } = *path;
        let grh = abi::GlobalRoute { dgid, flow_label, sgid_index, hop_limit, traffic_class, reserved: 0 };
        let attr =
            abi::AhAttributes { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num, reserved: 0 };
        let request = abi::CreateAh { pd_handle: self.handle_of(domain)?, attr, ..Default::default() };
        // SAFETY: the request holds no address, and the handle is new.
        unsafe {
            let response: abi::CreateAhResponse =
                self.invoke_write("create an address handle", write_command::CREATE_AH, &request, data)?;
            Ok(Object::adopt(self, method::AH_DESTROY, response.ah_handle))
        }
    }

    /// Allocates a type 2 memory window, and returns it with its key.
    pub fn alloc_window(self: &Arc<Self>, domain: &Object) -> Result<(Object, u32)> {
        const ACTION: &str = "allocate a memory window";
        let request = abi::AllocMw {
            pd_handle: self.handle_of(domain)?,
            mw_type: abi::mw_type::TYPE_2,
            ..Default::default()
        };
        // SAFETY: the request holds no address, and the handle is new.
        unsafe {
            let response: abi::AllocMwResponse =
                self.invoke_write(ACTION, write_command::ALLOC_MW, &request, DriverData::default())?;
            Ok((Object::adopt(self, method::MW_DESTROY, response.mw_handle), response.rkey))
        }
    }

    /// Registers a part of a dma-buf with the given [`abi::access`] flags. The kernel keeps the dma-buf.
    pub fn register_dma_buf(
        self: &Arc<Self>,
        domain: &Object,
        range: &DmaBufRange<'_>,
        access: u32,
    ) -> Result<Region> {
        // This method takes the descriptor as a plain number, and not as a handle.
        let (fd, mut lkey, mut rkey) = (range.fd.as_raw_fd(), 0u32, 0u32);
        let command = Command::new(method::REG_DMABUF_MR)
            .creates(reg_dmabuf_mr::HANDLE)
            .handle(reg_dmabuf_mr::PD_HANDLE, self.handle_of(domain)?)
            .input(reg_dmabuf_mr::OFFSET, &range.offset)
            .input(reg_dmabuf_mr::LENGTH, &range.len)
            .input(reg_dmabuf_mr::IOVA, &range.iova)
            .input(reg_dmabuf_mr::FD, &fd)
            .input(reg_dmabuf_mr::ACCESS_FLAGS, &access)
            .output(reg_dmabuf_mr::RESP_LKEY, &mut lkey)
            .output(reg_dmabuf_mr::RESP_RKEY, &mut rkey);
        // SAFETY: the request holds no address of this process, and the handle is new.
        let object =
            unsafe { Object::adopt(self, method::MR_DESTROY, self.execute("register a dma-buf", command)?) };
        Ok(Region { object, lkey, rkey })
    }
}
