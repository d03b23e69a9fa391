//! Creating, modifying and querying queue pairs.

use std::io;
use std::sync::Arc;

use bareverbs_mlx5::abi::{self as mlx5, qp_flag};
use bareverbs_mlx5::wqe::BLOCK_BYTES;
use bareverbs_uverbs::abi::ioctl::{create_qp, driver, invoke_write};
use bareverbs_uverbs::abi::verbs::{self as abi, access, qp_create_flag, qp_mask, qp_type};
use bareverbs_uverbs::{Call, Gid, Mtu, QpState};

use super::context::{Context, Object, core_request};
use super::identity::{GIDS, MAX_READS, MAX_RECEIVE_STRIDE, MAX_RING_ENTRIES, PORT};
use super::memory::{fault_in, rights};
use super::uar::Uar;
use super::{errno, require};
use crate::engine::{Area, Path, QpAttributes, QpConfig, Receives, Transport, right};

/// What the driver keeps of a queue pair beside the engine's state.
pub(super) struct QueuePair {
    pub(super) number: u32,
    pub(super) uar: Arc<Uar>,
    capacities: abi::QpCapacities,
    /// The whole path, of which the engine needs only a part.
    destination: abi::QpDestination,
}

/// A request for a queue pair, from the ioctl method or from the write command.
pub(super) struct Creation {
    pub(super) private: mlx5::CreateQp,
    /// The handles of its domain, its two completion queues, and its shared receive queue if it has one.
    pub(super) parents: Vec<u32>,
    pub(super) user_handle: u64,
    capacities: abi::QpCapacities,
    kind: u64,
    signal_all: bool,
    managed_sends: bool,
}

impl Context {
    pub(super) fn create_qp(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        let flags = call.constant(create_qp::FLAGS).unwrap_or(0);
        require(flags & !u64::from(qp_create_flag::SQ_SIG_ALL) == 0)?;
        let parents = [create_qp::PD_HANDLE, create_qp::SEND_CQ_HANDLE, create_qp::RECV_CQ_HANDLE]
            .map(|id| call.handle(id).unwrap_or(u32::MAX));
        let capacities = call.input(create_qp::CAP)?;
        let (handle, number) = self.create_any_qp(&Creation {
            private: call.input(driver::UHW_IN)?,
            parents: parents.into_iter().chain(call.handle(create_qp::SRQ_HANDLE).ok()).collect(),
            user_handle: call.input(create_qp::USER_HANDLE)?,
            capacities,
            kind: call.constant(create_qp::TYPE)?,
            signal_all: flags != 0,
            managed_sends: false,
        })?;
        call.output(create_qp::RESP_CAP, &capacities)?;
        call.output(create_qp::RESP_QP_NUM, &number)?;
        call.created(create_qp::HANDLE, handle)
    }

    /// A cross-channel queue pair works as any other until a WQE waits or enables, which the engine refuses by
    /// name.
    pub(super) fn create_qp_by_write(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        use qp_create_flag::{CROSS_CHANNEL, MANAGED_RECV, MANAGED_SEND};
        let request: abi::ExCreateQp = core_request(call)?;
        require(request.comp_mask == 0 && request.reserved == 0)?;
        if request.create_flags & !(CROSS_CHANNEL | MANAGED_SEND | MANAGED_RECV) != 0 {
            return errno(libc::EOPNOTSUPP);
        }
        let abi::ExCreateQp { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data, .. } =
            request;
        let parents = [request.pd_handle, request.send_cq_handle, request.recv_cq_handle];
        let (qp_handle, qpn) = self.create_any_qp(&Creation {
            private: call.input(driver::UHW_IN)?,
            parents: parents.into_iter().chain((request.is_srq != 0).then_some(request.srq_handle)).collect(),
            user_handle: request.user_handle,
            capacities: abi::QpCapacities {
                max_send_wr,
                max_recv_wr,
                max_send_sge,
                max_recv_sge,
                max_inline_data,
            },
            kind: request.qp_type.into(),
            signal_all: request.sq_sig_all != 0,
            managed_sends: request.create_flags & MANAGED_SEND != 0,
        })?;
        let base = abi::CreateQpResponse {
            qp_handle,
            qpn,
            max_send_wr,
            max_recv_wr,
            max_send_sge,
            max_recv_sge,
            max_inline_data,
            reserved: 0,
        };
        let response_length = size_of::<abi::ExCreateQpResponse>() as u32;
        call.output(invoke_write::CORE_OUT, &abi::ExCreateQpResponse { base, comp_mask: 0, response_length })
    }

    /// Returns the handle and the number.
    fn create_any_qp(&mut self, creation: &Creation) -> io::Result<(u32, u32)> {
        const OPTIONAL: u32 = qp_flag::SCATTER_CQE | qp_flag::ALLOW_SCATTER_CQE;
        let Creation { private, capacities, ref parents, .. } = *creation;
        require(private.uidx < 0xff_ffff)?;
        let transport = match (creation.kind.try_into(), private.flags & !OPTIONAL ^ qp_flag::UAR_PAGE_INDEX)
        {
            (Ok(qp_type::RC), 0) => Transport::Rc,
            (Ok(qp_type::UC), 0) => Transport::Uc,
            (Ok(qp_type::UD), 0) => Transport::Ud,
            (Ok(qp_type::DRIVER), qp_flag::TYPE_DCI) => {
                require(capacities.max_recv_wr == 0 && capacities.max_recv_sge == 0)?;
                Transport::DcInitiator
            }
            (Ok(qp_type::DRIVER), _) if private.flags & !qp_flag::SCATTER_CQE == qp_flag::TYPE_DCT => {
                return self.create_dc_target(creation);
            }
            _ => return errno(libc::EOPNOTSUPP),
        };
        require(private.buf_addr.is_multiple_of(BLOCK_BYTES as u64) && private.db_addr.is_multiple_of(8))?;
        require(
            private.sq_wqe_count.max(private.rq_wqe_count).max(capacities.max_recv_wr) <= MAX_RING_ENTRIES,
        )?;
        require(private.rq_wqe_shift <= MAX_RECEIVE_STRIDE.ilog2())?;
        // The kernel goes by the core's request here, whatever the private one says.
        let (receives, receive_bytes) = match (parents.get(3), capacities.max_recv_wr) {
            (Some(&srq), _) => (Receives::Shared(self.srq(srq)?), 0),
            (None, 0) => (Receives::None, 0),
            _ => {
                let own = Receives::Own { entries: private.rq_wqe_count, stride: 1 << private.rq_wqe_shift };
                (own, u64::from(private.rq_wqe_count) << private.rq_wqe_shift)
            }
        };
        fault_in(
            private.buf_addr,
            receive_bytes + u64::from(private.sq_wqe_count) * BLOCK_BYTES as u64,
            true,
        )?;
        fault_in(private.db_addr, 8, true)?;
        let uar = self.uar(private.bfreg_index)?;
        let scatters = private.flags & qp_flag::SCATTER_CQE != 0;
        let may_scatter_responses = creation.signal_all || private.flags & qp_flag::ALLOW_SCATTER_CQE != 0;
        let config = QpConfig {
            domain: Some(self.domain(parents[0])?),
            user_index: private.uidx,
            uar: uar.id,
            rings: Area::Contiguous(private.buf_addr),
            record: private.db_addr,
            send_blocks: private.sq_wqe_count,
            managed_sends: creation.managed_sends,
            receives,
            send_cq: self.cq(parents[1])?,
            receive_cq: self.cq(parents[2])?,
            scatter_receives: scatters && matches!(transport, Transport::Rc | Transport::Uc),
            scatter_responses: scatters
                && may_scatter_responses
                && matches!(transport, Transport::Rc | Transport::DcInitiator),
            ..QpConfig::new(transport)
        };
        let number = self.start_qp(config, creation.user_handle)?;
        let qp = QueuePair { number, uar, capacities, destination: abi::QpDestination::default() };
        Ok((self.add(Object::Qp(Box::new(qp)), parents), number))
    }

    /// Creates the engine's queue pair, and returns its number.
    pub(super) fn start_qp(&self, config: QpConfig, user_handle: u64) -> io::Result<u32> {
        let (listener, mut engine) = (self.listener(user_handle), self.node.enter());
        let number = engine.host_mut().unused_qp_number()?;
        engine.create_qp(number, config)?;
        engine.set_faults(number, self.faults.clone())?;
        engine.host_mut().qps.insert(number, listener);
        Ok(number)
    }

    pub(super) fn modify_qp_with_answer(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        require(core_request::<abi::ExModifyQp>(call)?.reserved == 0)?;
        self.modify_qp(call)?;
        let response_length = size_of::<abi::ExModifyQpResponse>() as u32;
        call.output(invoke_write::CORE_OUT, &abi::ExModifyQpResponse { comp_mask: 0, response_length })
    }

    pub(super) fn modify_qp(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        let request: abi::ModifyQp = core_request(call)?;
        let change = attributes(&request, self.settings.mtu)?;
        if let Some(&Object::DcTarget(number)) = self.get(request.qp_handle) {
            return self.modify_dc_target(call, number, &request, &change);
        }
        let Some(Object::Qp(qp)) = self.objects.get_mut(&request.qp_handle).map(|entry| &mut entry.object)
        else {
            return errno(libc::EINVAL);
        };
        let mut engine = self.node.enter();
        let state = match request.attr_mask & qp_mask::STATE {
            0 => engine.query_qp(qp.number)?.0,
            _ => QpState::from_code(request.qp_state).map_or(errno(libc::EINVAL), Ok)?,
        };
        engine.modify_qp(qp.number, state, &change)?;
        if change.path.is_some() || state == QpState::Reset {
            qp.destination = change.path.map(|_| request.dest).unwrap_or_default();
        }
        Ok(())
    }

    pub(super) fn query_qp(&self, call: &mut Call<'_>) -> io::Result<()> {
        let Some(Object::Qp(qp)) = self.get(core_request::<abi::QueryQp>(call)?.qp_handle) else {
            return errno(libc::EINVAL);
        };
        let (state, set) = self.node.enter().query_qp(qp.number)?;
        let remote = [
            (right::REMOTE_READ, access::REMOTE_READ),
            (right::REMOTE_WRITE, access::REMOTE_WRITE),
            (right::ATOMIC, access::REMOTE_ATOMIC),
        ];
        let abi::QpCapacities { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } =
            qp.capacities;
        let response = abi::QueryQpResponse {
            dest: qp.destination,
            max_send_wr,
            max_recv_wr,
            max_send_sge,
            max_recv_sge,
            max_inline_data,
            qkey: set.qkey.unwrap_or(0),
            rq_psn: set.receive_psn.unwrap_or(0),
            sq_psn: set.send_psn.unwrap_or(0),
            dest_qp_num: set.peer.unwrap_or(0),
            qp_access_flags: remote
                .iter()
                .filter(|(right, _)| set.rights.unwrap_or(0) & right != 0)
                .map(|(_, flag)| flag)
                .sum(),
            pkey_index: set.pkey_index.unwrap_or(0),
            qp_state: state.code(),
            cur_qp_state: state.code(),
            path_mtu: set.mtu.map_or(0, Mtu::code),
            max_rd_atomic: set.read_depth.unwrap_or(0),
            max_dest_rd_atomic: set.responder_depth.unwrap_or(0),
            min_rnr_timer: set.rnr_timer.unwrap_or(0),
            port_num: set.port.unwrap_or(0),
            timeout: set.ack_timeout.unwrap_or(0),
            retry_cnt: set.retries.unwrap_or(0),
            rnr_retry: set.rnr_retries.unwrap_or(0),
            ..Default::default()
        };
        call.output(invoke_write::CORE_OUT, &response)
    }
}

/// The attributes that a request's mask names, once they have passed the kernel's checks.
fn attributes(request: &abi::ModifyQp, port_mtu: Mtu) -> io::Result<QpAttributes> {
    let has = |bit| request.attr_mask & bit != 0;
    let dest = &request.dest;
    let change = QpAttributes {
        port: has(qp_mask::PORT).then_some(request.port_num),
        pkey_index: has(qp_mask::PKEY_INDEX).then_some(request.pkey_index),
        rights: has(qp_mask::ACCESS_FLAGS).then(|| rights(request.qp_access_flags)),
        qkey: has(qp_mask::QKEY).then_some(request.qkey),
        path: has(qp_mask::AV).then(|| Path {
            lid: dest.dlid,
            gid: Some(Gid::new(dest.dgid)),
            gid_index: dest.sgid_index,
        }),
        mtu: Mtu::from_code(request.path_mtu).filter(|&mtu| has(qp_mask::PATH_MTU) && mtu <= port_mtu),
        peer: has(qp_mask::DEST_QPN).then_some(request.dest_qp_num & 0xff_ffff),
        receive_psn: has(qp_mask::RQ_PSN).then_some(request.rq_psn & 0xff_ffff),
        responder_depth: has(qp_mask::MAX_DEST_RD_ATOMIC).then_some(request.max_dest_rd_atomic),
        rnr_timer: has(qp_mask::MIN_RNR_TIMER).then_some(request.min_rnr_timer),
        send_psn: has(qp_mask::SQ_PSN).then_some(request.sq_psn & 0xff_ffff),
        ack_timeout: has(qp_mask::TIMEOUT).then_some(request.timeout),
        retries: has(qp_mask::RETRY_CNT).then_some(request.retry_cnt),
        rnr_retries: has(qp_mask::RNR_RETRY).then_some(request.rnr_retry),
        read_depth: has(qp_mask::MAX_QP_RD_ATOMIC).then_some(request.max_rd_atomic),
    };
    require(change.port.unwrap_or(PORT) == PORT && change.pkey_index.unwrap_or(0) == 0)?;
    require(has(qp_mask::PATH_MTU) == change.mtu.is_some())?;
    require(change.read_depth.max(change.responder_depth).unwrap_or(0) <= MAX_READS)?;
    if change.path.is_some() {
        check_path(dest)?;
    }
    Ok(change)
}

/// Fails as the kernel does for a path that it cannot resolve.
pub(super) fn check_path(path: &abi::QpDestination) -> io::Result<()> {
    require(path.is_global != 0 && path.port_num == PORT)?;
    if usize::from(path.sgid_index) >= GIDS.len() {
        return errno(libc::ENODATA);
    }
    // The kernel would look for the neighbour with this address, and find none.
    if path.dgid != [0; 16] && !GIDS.iter().any(|(gid, _)| gid.octets() == path.dgid) {
        return errno(libc::ENETUNREACH);
    }
    Ok(())
}
