//! Connecting a queue pair with the attributes that the connection manager has negotiated.

use bareverbs_uverbs::abi::verbs::{ModifyQp, QpDestination, qp_mask};
use bareverbs_uverbs::cm::{Id, abi};

use super::FOR_EVER;
use crate::cm::CmOptions;
use crate::queue_pair::{MAX_24_BITS, timers};
use crate::{Endpoint, Error, Gid, LinkLayer, Mtu, QpState, QueuePair, Result, Transport, lock};

impl QueuePair {
    /// The [tag](crate::QpOptions::tag) that its completions and events carry.
    pub fn tag(&self) -> u64 {
        self.owner().tag
    }

    /// What this side tells the other, or why it cannot be connected.
    pub(crate) fn offer(&self, data: &[u8], options: &CmOptions) -> Result<abi::ConnParam> {
        if self.transport() != Transport::Rc {
            return Err(self.named(Error::invalid("only RC queue pairs connect by address")));
        }
        if self.state > QpState::Init {
            let problem = format!("it is in state {}; reset it first", self.state);
            return Err(self.named(Error::invalid(problem)));
        }
        Ok(abi::ConnParam {
            qp_num: self.number(),
            private_data: abi::Bytes::padded(data),
            private_data_len: data.len() as u8,
            responder_resources: self.local.responder_depth,
            initiator_depth: self.device.limits().read_depth,
            srq: self.receives.tracker().shared.is_some().into(),
            flow_control: 1,
            retry_count: options.retries,
            rnr_retry_count: options.rnr_retries.unwrap_or(FOR_EVER),
            ..Default::default()
        })
    }

    /// Moves to RTS along the path of `id`, and lowers the depths of `offer` to what both sides can do.
    pub(crate) fn follow(&mut self, id: &Id, offer: &mut abi::ConnParam, options: &CmOptions) -> Result<()> {
        let start = id.qp_attributes(QpState::Init)?;
        let receiving = id.qp_attributes(QpState::ReadyToReceive)?;
        let sending = id.qp_attributes(QpState::ReadyToSend)?;
        offer.responder_resources = offer.responder_resources.min(receiving.max_dest_rd_atomic);
        offer.initiator_depth = offer.initiator_depth.min(sending.max_rd_atomic);

        let (path, port) = (receiving.ah_attr, self.device.port(start.port_num)?);
        let mtu = u8::try_from(receiving.path_mtu).ok().and_then(Mtu::from_code);
        let mtu = mtu.ok_or_else(|| Error::invalid("the peer asks for an impossible MTU"))?;
        Error::check_limit("the path's MTU", mtu.bytes(), port.mtu.bytes())?;
        let has_moved = (self.local.port, self.local.pkey_index) != (port.number, start.pkey_index);
        let is_infiniband = port.link_layer == LinkLayer::InfiniBand;
        let local = &mut self.local;
        (local.port, local.pkey_index) = (port.number, start.pkey_index);
        (local.link_layer, local.needs_global_route) = (port.link_layer, port.needs_global_route);
        (local.psn, local.lid) = (sending.sq_psn & MAX_24_BITS, if is_infiniband { port.lid } else { 0 });
        local.gid = *port.gids.iter().find(|entry| entry.index == path.grh.sgid_index).unwrap_or(&local.gid);
        if has_moved || self.state == QpState::Reset {
            self.initialise()?;
        }

        let peer = Endpoint {
            gid_kind: Some(self.local.gid.kind),
            needs_global_route: is_infiniband && path.is_global != 0,
            mtu,
            responder_depth: offer.initiator_depth,
            ..Endpoint::new(
                receiving.dest_qp_num,
                receiving.rq_psn & MAX_24_BITS,
                if is_infiniband { path.dlid } else { 0 },
                Gid::new(path.grh.dgid),
            )
        };
        let receiving = ModifyQp {
            attr_mask: qp_mask::AV
                | qp_mask::PATH_MTU
                | qp_mask::DEST_QPN
                | qp_mask::RQ_PSN
                | qp_mask::MAX_DEST_RD_ATOMIC
                | qp_mask::MIN_RNR_TIMER,
            dest: destination(&path),
            path_mtu: mtu.code(),
            dest_qp_num: peer.qp_number,
            rq_psn: peer.psn,
            max_dest_rd_atomic: offer.responder_resources,
            min_rnr_timer: timers::code_for(options.rnr_delay, timers::rnr_delay),
            ..Default::default()
        };
        self.enter(QpState::ReadyToReceive, receiving)?;
        *lock(&self.owner().peer) = Some(peer);
        let sending = ModifyQp {
            attr_mask: qp_mask::SQ_PSN
                | qp_mask::TIMEOUT
                | qp_mask::RETRY_CNT
                | qp_mask::RNR_RETRY
                | qp_mask::MAX_QP_RD_ATOMIC,
            sq_psn: self.local.psn,
            timeout: timers::code_for(options.ack_timeout, timers::ack_timeout),
            retry_cnt: offer.retry_count,
            rnr_retry: offer.rnr_retry_count,
            max_rd_atomic: offer.initiator_depth,
            ..Default::default()
        };
        self.enter(QpState::ReadyToSend, sending)
    }
}

fn destination(path: &abi::AhAttr) -> QpDestination {
    QpDestination {
        dgid: path.grh.dgid,
        flow_label: path.grh.flow_label,
        dlid: path.dlid,
        reserved: 0,
        sgid_index: path.grh.sgid_index,
        hop_limit: path.grh.hop_limit,
        traffic_class: path.grh.traffic_class,
        sl: path.sl,
        src_path_bits: path.src_path_bits,
        static_rate: path.static_rate,
        is_global: path.is_global,
        port_num: path.port_num,
    }
}
