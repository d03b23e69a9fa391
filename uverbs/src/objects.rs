//! The verbs that create and change protection domains, regions and queues.

use std::os::fd::AsFd;
use std::sync::Arc;

use crate::abi::ioctl::{create_cq, create_qp, method};
use crate::abi::verbs::{self as abi, qp_mask, write_command};
use crate::{Command, CompletionChannel, Context, DriverData, Object, QpState, Result};

/// Registered memory.
#[derive(Debug)]
pub struct Region {
    /// The kernel's object.
    pub object: Object,
    /// The key for local access.
    pub lkey: u32,
    /// The key for remote access.
    pub rkey: u32,
}

/// The device-independent part of a request for a completion queue.
#[derive(Debug, Default, Clone, Copy)]
pub struct CqRequest<'a> {
    /// How many completions it must hold.
    pub capacity: u32,
    /// Names the queue in its events.
    pub user_handle: u64,
    /// Where its completion events go.
    pub channel: Option<&'a CompletionChannel>,
    /// Its interrupt vector.
    pub vector: u32,
}

/// The device-independent part of a request for a queue pair.
#[derive(Debug, Clone, Copy)]
pub struct QpRequest<'a> {
    /// Its protection domain.
    pub domain: &'a Object,
    /// Where sends complete.
    pub send_cq: &'a Object,
    /// Where receives complete.
    pub receive_cq: &'a Object,
    /// One of [`abi::qp_type`].
    pub transport: u8,
    /// The sizes of its rings.
    pub capacities: abi::QpCapacities,
    /// Whether every send yields a completion.
    pub signal_all: bool,
    /// Names the queue pair in its events.
    pub user_handle: u64,
}

impl Context {
    /// Allocates a protection domain.
    pub fn alloc_pd(self: &Arc<Self>, data: DriverData<'_>) -> Result<Object> {
        const ACTION: &str = "allocate a protection domain";
        // SAFETY: the request holds no address, and the handle is new.
        unsafe {
            let response: abi::AllocPdResponse =
                self.invoke_write(ACTION, write_command::ALLOC_PD, &abi::AllocPd::default(), data)?;
            Ok(Object::adopt(self, method::PD_DESTROY, response.pd_handle))
        }
    }

    /// Registers `len` bytes at `address` with the given [`abi::access`] flags.
    ///
    /// # Safety
    /// The memory stays mapped until the region has been destroyed, and may change at any time while a
    /// request or a remote right allows it.
    pub unsafe fn register(
        self: &Arc<Self>,
        domain: &Object,
        address: u64,
        len: u64,
        access: u32,
    ) -> Result<Region> {
        let request = abi::RegMr {
            response: 0,
            start: address,
            length: len,
            hca_va: address,
            pd_handle: domain.handle(),
            access_flags: access,
        };
        // SAFETY: passed on to the caller.
        let response: abi::RegMrResponse = unsafe {
            self.invoke_write("register memory", write_command::REG_MR, &request, DriverData::default())
        }?;
        // SAFETY: the handle is new.
        let object = unsafe { Object::adopt(self, method::MR_DESTROY, response.mr_handle) };
        Ok(Region { object, lkey: response.lkey, rkey: response.rkey })
    }

    /// Creates a completion queue.
    ///
    /// # Safety
    /// The memory that `data` names stays valid until the queue has been destroyed.
    pub unsafe fn create_cq(
        self: &Arc<Self>,
        request: &CqRequest<'_>,
        data: DriverData<'_>,
    ) -> Result<Object> {
        let mut granted = 0u32;
        let mut command = Command::new(method::CQ_CREATE)
            .creates(create_cq::HANDLE)
            .input(create_cq::CQE, &request.capacity)
            .input(create_cq::USER_HANDLE, &request.user_handle)
            .input(create_cq::COMP_VECTOR, &request.vector)
            .output(create_cq::RESP_CQE, &mut granted)
            .driver_data(data);
        if let Some(channel) = request.channel {
            command = command.fd(create_cq::COMP_CHANNEL, channel.as_fd());
        }
        // SAFETY: the caller answers for the memory, and the handle is new.
        unsafe {
            Ok(Object::adopt(self, method::CQ_DESTROY, self.execute("create a completion queue", command)?))
        }
    }

    /// Creates a queue pair, and returns it with its number.
    ///
    /// # Safety
    /// The memory that `data` names stays valid until the queue pair has been destroyed.
    pub unsafe fn create_qp(
        self: &Arc<Self>,
        request: &QpRequest<'_>,
        data: DriverData<'_>,
    ) -> Result<(Object, u32)> {
        let (mut granted, mut number) = (abi::QpCapacities::default(), 0u32);
        let mut command = Command::new(method::QP_CREATE)
            .creates(create_qp::HANDLE)
            .handle(create_qp::PD_HANDLE, request.domain.handle())
            .handle(create_qp::SEND_CQ_HANDLE, request.send_cq.handle())
            .handle(create_qp::RECV_CQ_HANDLE, request.receive_cq.handle())
            .input(create_qp::USER_HANDLE, &request.user_handle)
            .input(create_qp::CAP, &request.capacities)
            .constant(create_qp::TYPE, request.transport)
            .output(create_qp::RESP_CAP, &mut granted)
            .output(create_qp::RESP_QP_NUM, &mut number)
            .driver_data(data);
        if request.signal_all {
            command = command.constant(create_qp::FLAGS, abi::qp_create_flag::SQ_SIG_ALL);
        }
        // SAFETY: the caller answers for the memory, and the handle is new.
        let object =
            unsafe { Object::adopt(self, method::QP_DESTROY, self.execute("create a queue pair", command)?) };
        Ok((object, number))
    }

    /// Changes the attributes of `qp` that `change.attr_mask` names.
    pub fn modify_qp(&self, qp: &Object, change: &abi::ModifyQp) -> Result<()> {
        let request = abi::ModifyQp { qp_handle: qp.handle(), ..*change };
        // SAFETY: the request holds no address.
        unsafe {
            self.invoke_write(
                "modify a queue pair",
                write_command::MODIFY_QP,
                &request,
                DriverData::default(),
            )
        }
    }

    /// Moves `qp` to RESET or ERROR, which any state allows and which take no attributes.
    pub fn move_qp(&self, qp: &Object, state: QpState) -> Result<()> {
        self.modify_qp(
            qp,
            &abi::ModifyQp { attr_mask: qp_mask::STATE, qp_state: state.code(), ..Default::default() },
        )
    }

    /// Reads all attributes of `qp`.
    pub fn query_qp(&self, qp: &Object) -> Result<abi::QueryQpResponse> {
        let every_attribute = (qp_mask::DEST_QPN << 1) - 1;
        let request = abi::QueryQp { response: 0, qp_handle: qp.handle(), attr_mask: every_attribute };
        // SAFETY: a query holds no address and changes nothing.
        unsafe {
            self.invoke_write("query a queue pair", write_command::QUERY_QP, &request, DriverData::default())
        }
    }

    /// Arms `cq` through the kernel.
    pub fn request_notification(&self, cq: &Object, solicited_only: bool) -> Result<()> {
        let request = abi::ReqNotifyCq { cq_handle: cq.handle(), solicited_only: solicited_only.into() };
        let command = write_command::REQ_NOTIFY_CQ;
        // SAFETY: the request holds no address.
        unsafe { self.invoke_write("arm a completion queue", command, &request, DriverData::default()) }
    }
}
