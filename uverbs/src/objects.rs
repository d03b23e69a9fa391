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
    /// See [`abi::cq_create_flag`].
    pub flags: u32,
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
    /// Where it takes its receives from, if it has no ring for them.
    pub shared_receives: Option<&'a Object>,
    /// One of [`abi::qp_type`].
    pub transport: u8,
    /// The sizes of its rings.
    pub capacities: abi::QpCapacities,
    /// Whether every send yields a completion.
    pub signal_all: bool,
    /// The cross-channel and managed bits of [`abi::qp_create_flag`].
    pub flags: u32,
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
            pd_handle: self.handle_of(domain)?,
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
        if request.flags != 0 {
            command = command.constant(create_cq::FLAGS, request.flags);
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
        if request.flags != 0 {
            // SAFETY: passed on to the caller.
            return unsafe { self.create_qp_with_flags(request, data) };
        }
        let (mut granted, mut number) = (abi::QpCapacities::default(), 0u32);
        let mut command = Command::new(method::QP_CREATE)
            .creates(create_qp::HANDLE)
            .handle(create_qp::PD_HANDLE, self.handle_of(request.domain)?)
            .handle(create_qp::SEND_CQ_HANDLE, self.handle_of(request.send_cq)?)
            .handle(create_qp::RECV_CQ_HANDLE, self.handle_of(request.receive_cq)?)
            .input(create_qp::USER_HANDLE, &request.user_handle)
            .input(create_qp::CAP, &request.capacities)
            .constant(create_qp::TYPE, request.transport)
            .output(create_qp::RESP_CAP, &mut granted)
            .output(create_qp::RESP_QP_NUM, &mut number)
            .driver_data(data);
        if let Some(srq) = request.shared_receives {
            command = command.handle(create_qp::SRQ_HANDLE, self.handle_of(srq)?);
        }
        if request.signal_all {
            command = command.constant(create_qp::FLAGS, abi::qp_create_flag::SQ_SIG_ALL);
        }
        // SAFETY: the caller answers for the memory, and the handle is new.
        let object =
            unsafe { Object::adopt(self, method::QP_DESTROY, self.execute("create a queue pair", command)?) };
        Ok((object, number))
    }

    /// Linux 6.1 takes these flags only through the write command.
    ///
    /// # Safety
    /// As for [`create_qp`](Self::create_qp).
    unsafe fn create_qp_with_flags(
        self: &Arc<Self>,
        request: &QpRequest<'_>,
        data: DriverData<'_>,
    ) -> Result<(Object, u32)> {
        let abi::QpCapacities { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } =
            request.capacities;
        let write = abi::ExCreateQp {
            user_handle: request.user_handle,
            pd_handle: self.handle_of(request.domain)?,
            send_cq_handle: self.handle_of(request.send_cq)?,
            recv_cq_handle: self.handle_of(request.receive_cq)?,
            srq_handle: request.shared_receives.map_or(Ok(0), |srq| self.handle_of(srq))?,
            max_send_wr,
            max_recv_wr,
            max_send_sge,
            max_recv_sge,
            max_inline_data,
            sq_sig_all: request.signal_all.into(),
            qp_type: request.transport,
            is_srq: request.shared_receives.is_some().into(),
            create_flags: request.flags,
            ..Default::default()
        };
        // SAFETY: the caller answers for the memory, and the handle is new.
        unsafe {
            let abi::ExCreateQpResponse { base, .. } = self.invoke_write(
                "create a cross-channel queue pair",
                write_command::EX_CREATE_QP,
                &write,
                data,
            )?;
            Ok((Object::adopt(self, method::QP_DESTROY, base.qp_handle), base.qpn))
        }
    }

    /// As [`modify_qp`](Self::modify_qp), with a provider's own request and response.
    pub fn modify_qp_with(&self, qp: &Object, change: &abi::ModifyQp, data: DriverData<'_>) -> Result<()> {
        let base = abi::ModifyQp { qp_handle: self.handle_of(qp)?, ..*change };
        let (command, request) =
            (write_command::EX_MODIFY_QP, abi::ExModifyQp { base, ..Default::default() });
        // SAFETY: the request holds no address.
        unsafe {
            self.invoke_write::<abi::ExModifyQpResponse>("modify a queue pair", command, &request, data)
        }
        .map(drop)
    }

    /// Makes `cq` hold its event back until it has gathered so many entries, or waited so long.
    pub fn moderate_cq(&self, cq: &Object, attr: abi::CqModeration) -> Result<()> {
        let request = abi::ExModifyCq {
            cq_handle: self.handle_of(cq)?,
            attr_mask: abi::cq_mask::MODERATE,
            attr,
            reserved: 0,
        };
        let command = write_command::EX_MODIFY_CQ;
        // SAFETY: the request holds no address.
        unsafe { self.invoke_write("moderate a completion queue", command, &request, DriverData::default()) }
    }

    /// Changes the attributes of `qp` that `change.attr_mask` names.
    pub fn modify_qp(&self, qp: &Object, change: &abi::ModifyQp) -> Result<()> {
        let request = abi::ModifyQp { qp_handle: self.handle_of(qp)?, ..*change };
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

    /// Stops `qp`, so that the device touches none of its requests' memory again.
    ///
    /// That is a move to RESET. A removed device takes none, and its queue pair is destroyed instead: the kernel is
    /// about to do so itself and to unpin the memory, but may not have got to it yet.
    pub fn reset_qp(&self, qp: &Object) -> Result<()> {
        match self.move_qp(qp, QpState::Reset) {
            Err(error) if error.is_removal() => qp.destroy_in_place(),
            moved => moved,
        }
    }

    /// Reads all attributes of `qp`.
    pub fn query_qp(&self, qp: &Object) -> Result<abi::QueryQpResponse> {
        let every_attribute = (qp_mask::DEST_QPN << 1) - 1;
        let request =
            abi::QueryQp { response: 0, qp_handle: self.handle_of(qp)?, attr_mask: every_attribute };
        // SAFETY: a query holds no address and changes nothing.
        unsafe {
            self.invoke_write("query a queue pair", write_command::QUERY_QP, &request, DriverData::default())
        }
    }

    /// Arms `cq` through the kernel.
    pub fn request_notification(&self, cq: &Object, solicited_only: bool) -> Result<()> {
        let request =
            abi::ReqNotifyCq { cq_handle: self.handle_of(cq)?, solicited_only: solicited_only.into() };
        let command = write_command::REQ_NOTIFY_CQ;
        // SAFETY: the request holds no address.
        unsafe { self.invoke_write("arm a completion queue", command, &request, DriverData::default()) }
    }
}
