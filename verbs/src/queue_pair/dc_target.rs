//! The receiving end of the dynamically connected transport.

use std::fmt;
use std::sync::Arc;

use bareverbs_uverbs::abi::verbs::{ModifyQp, qp_mask};

use super::connect::LocalEnd;
use super::timers;
use crate::completion::Reservation;
use crate::provider::CqObject;
use crate::work::{Lease, Owner, Tracker};
use crate::{
    ConnectOptions, Destination, Device, Error, ErrorKind, QpOptions, QpState, Result, SrqHandle, Transport,
    mlx5,
};

/// What any number of [DC initiators](crate::DcInitiator) send to, read and write, with no state for each.
///
/// It takes its receives from a shared receive queue. Those that it has taken complete even after it is dropped.
pub struct DcTarget {
    target: mlx5::DcTarget,
    destination: Destination,
    room: Reservation,
    lease: Arc<Lease>,
    device: Device,
}

impl Device {
    /// Creates a DC target. Of the options, its key, rights, port, GID, MTU, tag and scattering apply. Only mlx5
    /// devices have them.
    pub fn dc_target(&self, receives: &impl AsRef<SrqHandle>, options: &QpOptions) -> Result<DcTarget> {
        self.dc_target_with(receives, options, &ConnectOptions::new())
    }

    /// As [`dc_target`](Self::dc_target), with another path for its responses, or another RNR delay.
    pub fn dc_target_with(
        &self,
        receives: &impl AsRef<SrqHandle>,
        options: &QpOptions,
        path: &ConnectOptions,
    ) -> Result<DcTarget> {
        DcTarget::new(self, receives.as_ref(), &options.clone().transport(Transport::Dc), path)
            .map_err(|error| error.context("cannot create a DC target").context(self.name()))
    }
}

impl DcTarget {
    fn new(
        device: &Device,
        receives: &SrqHandle,
        options: &QpOptions,
        path: &ConnectOptions,
    ) -> Result<Self> {
        device.uverbs().check_process("create a queue pair")?;
        receives.check_fits(device, options.scatter_to_cqe)?;
        let (Some(context), CqObject::Mlx5(cq), Some(srq)) =
            (device.mlx5(), &receives.0.cq.0.object, receives.0.object.mlx5())
        else {
            return Err(Error::new(ErrorKind::Unsupported, "Soft-RoCE has no DC transport"));
        };
        let (local, room) = (LocalEnd::choose(device, options)?, receives.0.cq.reserve(0)?);
        let mut lease = Lease::new(&device.adapter)?;
        let target = mlx5::DcTarget::new(
            context,
            &device.domain,
            cq,
            srq,
            local.key,
            &options.for_provider(lease.index),
        )?;
        device.uverbs().modify_qp(target.object(), &local.initial_attributes(device, true))?;
        let number = target.open(&ModifyQp {
            attr_mask: qp_mask::STATE | qp_mask::AV | qp_mask::PATH_MTU | qp_mask::MIN_RNR_TIMER,
            qp_state: QpState::ReadyToReceive.code(),
            // Of this path the device takes the source address and the packets' classes.
            dest: local.path_to(&local.endpoint(0), path)?,
            path_mtu: local.mtu.code(),
            min_rnr_timer: timers::code_for(path.rnr_delay, timers::rnr_delay),
            ..Default::default()
        })?;

        let owner = Owner::new(device, number, options.tag, Transport::Dc, None);
        lease.publish(
            [None, Some(Arc::clone(&receives.0.slots))].map(|slots| Tracker::new(0, &owner, slots).0),
        );
        let destination = Destination::new(Transport::Dc, local.endpoint(number), local.key);
        Ok(Self { target, destination, room, lease: Arc::new(lease), device: device.clone() })
    }

    /// What an initiator must know to reach it.
    pub fn destination(&self) -> Destination {
        self.destination
    }

    /// Its number, which its completions carry.
    pub fn number(&self) -> u32 {
        self.destination.endpoint.qp_number
    }

    /// The device and domain that it belongs to.
    pub fn device(&self) -> &Device {
        &self.device
    }
}

impl Drop for DcTarget {
    fn drop(&mut self) {
        // Unlike a queue pair's, a target's destroy drains it, and reports a refusal.
        match self.target.destroy() {
            Ok(()) => self.room.retire(&self.lease),
            Err(_) => std::mem::forget(Arc::clone(&self.lease)),
        }
    }
}

impl fmt::Debug for DcTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DcTarget({:#x} on {})", self.number(), self.device.name())
    }
}
