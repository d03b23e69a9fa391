//! Creating, modifying and querying queue pairs.

use std::io;
use std::sync::Arc;

use bareverbs_mlx5::abi::{self as mlx5, qp_flag};
use bareverbs_mlx5::wqe::BLOCK_BYTES;
use bareverbs_uverbs::abi::ioctl::{create_qp, driver, invoke_write};
use bareverbs_uverbs::abi::verbs::{self as abi, access, qp_mask, qp_type};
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

impl Context {
    pub(super) fn create_qp(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        let (capacities, private): (abi::QpCapacities, mlx5::CreateQp) =
            (call.input(create_qp::CAP)?, call.input(driver::UHW_IN)?);
        let parents = [create_qp::PD_HANDLE, create_qp::SEND_CQ_HANDLE, create_qp::RECV_CQ_HANDLE]
            .map(|id| call.handle(id).unwrap_or(u32::MAX));
        if call.constant(create_qp::TYPE)? != qp_type::RC.into() {
            return errno(libc::EOPNOTSUPP);
        }
        require(
            private.flags & !qp_flag::SCATTER_CQE == qp_flag::UAR_PAGE_INDEX && private.uidx < 0xff_ffff,
        )?;
        require(private.buf_addr.is_multiple_of(BLOCK_BYTES as u64) && private.db_addr.is_multiple_of(8))?;
        require(
            private.sq_wqe_count.max(private.rq_wqe_count).max(capacities.max_recv_wr) <= MAX_RING_ENTRIES,
        )?;
        require(private.rq_wqe_shift <= MAX_RECEIVE_STRIDE.ilog2())?;
        // The kernel goes by the core's request here, whatever the private one says.
        let (receives, receive_bytes) = match capacities.max_recv_wr {
            0 => (Receives::None, 0),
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
        let config = QpConfig {
            domain: Some(self.domain(parents[0])?),
            user_index: private.uidx,
            uar: uar.id,
            rings: Area::Contiguous(private.buf_addr),
            record: private.db_addr,
            send_blocks: private.sq_wqe_count,
            receives,
            send_cq: self.cq(parents[1])?,
            receive_cq: self.cq(parents[2])?,
            scatter_receives: private.flags & qp_flag::SCATTER_CQE != 0,
            ..QpConfig::new(Transport::Rc)
        };
        let listener = self.listener(call.input(create_qp::USER_HANDLE)?);

        let mut engine = self.node.enter();
        let number = engine.host_mut().unused_qp_number()?;
        call.output(create_qp::RESP_CAP, &capacities)?;
        call.output(create_qp::RESP_QP_NUM, &number)?;
        engine.create_qp(number, config)?;
        engine.set_faults(number, self.faults)?;
        engine.host_mut().qps.insert(number, listener);
        drop(engine);
        let qp = QueuePair { number, uar, capacities, destination: abi::QpDestination::default() };
        call.created(create_qp::HANDLE, self.add(Object::Qp(Box::new(qp)), &parents))
    }

    pub(super) fn modify_qp(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        let request: abi::ModifyQp = core_request(call)?;
        let change = attributes(&request, self.settings.mtu)?;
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
    if let Some(path) = change.path {
        require(dest.is_global != 0 && dest.port_num == PORT)?;
        if usize::from(path.gid_index) >= GIDS.len() {
            return errno(libc::ENODATA);
        }
        // The kernel would look for the neighbour with this address, and find none.
        if dest.dgid != [0; 16] && !GIDS.iter().any(|(gid, _)| gid.octets() == dest.dgid) {
            return errno(libc::ENETUNREACH);
        }
    }
    Ok(change)
}
