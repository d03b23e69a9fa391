//! DC targets, which the driver treats apart from all other queue pairs.

use std::io;

use bareverbs_mlx5::abi::{self as mlx5, qp_flag};
use bareverbs_uverbs::abi::ioctl::driver;
use bareverbs_uverbs::abi::verbs::{ModifyQp, qp_mask};
use bareverbs_uverbs::{Call, QpState};

use super::context::{Context, Object};
use super::queue_pair::Creation;
use super::{errno, require};
use crate::engine::{QpAttributes, QpConfig, Receives, Transport};

impl Context {
    /// Returns the handle, and 0 for the number that a card would not have yet.
    pub(super) fn create_dc_target(&mut self, creation: &Creation) -> io::Result<(u32, u32)> {
        let &[domain, _, cq, srq] = creation.parents.as_slice() else { return errno(libc::EINVAL) };
        let config = QpConfig {
            domain: Some(self.domain(domain)?),
            user_index: creation.private.uidx,
            receives: Receives::Shared(self.srq(srq)?),
            receive_cq: self.cq(cq)?,
            scatter_receives: creation.private.flags & qp_flag::SCATTER_CQE != 0,
            dc_key: creation.private.access_key,
            ..QpConfig::new(Transport::DcTarget)
        };
        let number = self.start_qp(config, creation.user_handle)?;
        Ok((self.add(Object::DcTarget(number), &creation.parents), 0))
    }

    /// A target makes two moves, each with exactly its own attributes. It can be neither reset nor failed.
    pub(super) fn modify_dc_target(
        &self,
        call: &mut Call<'_>,
        number: u32,
        request: &ModifyQp,
        change: &QpAttributes,
    ) -> io::Result<()> {
        let mut engine = self.node.enter();
        let (next, attributes) = match engine.query_qp(number)?.0 {
            QpState::Reset => (QpState::Init, qp_mask::ACCESS_FLAGS | qp_mask::PKEY_INDEX | qp_mask::PORT),
            QpState::Init => {
                (QpState::ReadyToReceive, qp_mask::MIN_RNR_TIMER | qp_mask::AV | qp_mask::PATH_MTU)
            }
            _ => return errno(libc::EINVAL),
        };
        require(request.qp_state == next.code() && request.attr_mask == qp_mask::STATE | attributes)?;
        if next == QpState::ReadyToReceive {
            let response_length = size_of::<mlx5::ModifyQpResponse>() as u32;
            call.output(
                driver::UHW_OUT,
                &mlx5::ModifyQpResponse { response_length, dctn: number, ..Default::default() },
            )?;
        }
        Ok(engine.modify_qp(number, next, change)?)
    }
}
