//! Address vectors, which software builds for every UD and DC request.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use bareverbs_uverbs::abi::verbs::QpDestination;
use bareverbs_uverbs::{DriverData, GidKind, Object};

use crate::wqe::AddressVector;
use crate::{Context, Result, abi};

const FULL_LENGTH: u32 = 1 << 31;
const HAS_GRH: u32 = 1 << 30;
const FLOW_LABEL_MASK: u32 = 0xf_ffff;
const FIRST_UDP_PORT: u16 = 0xc000;

impl Context {
    /// Builds the vector of `path`, whose source GID is of this `kind`. It has yet to be
    /// [aimed](AddressVector::to_queue_pair).
    ///
    /// On RoCE the kernel finds the next hop, and the object that it returns must outlive the vector's use: it
    /// keeps the source GID in its slot.
    #[doc(hidden)]
    pub fn address_vector(
        &self,
        domain: &Arc<Object>,
        path: &QpDestination,
        kind: GidKind,
    ) -> Result<(AddressVector, Option<Object>)> {
        if kind == GidKind::InfiniBand {
            return Ok((AddressVector::new(path, kind, [0; 6]), None));
        }
        let mut response = abi::CreateAhResponse::default();
        let object = self.uverbs().create_ah(domain, path, DriverData::new(&(), &mut response))?;
        Ok((AddressVector::new(path, kind, response.dmac), Some(object)))
    }
}

impl AddressVector {
    /// The vector of `path`, whose source GID is of this `kind`. `mac` is the next hop on RoCE.
    #[doc(hidden)]
    pub fn new(path: &QpDestination, kind: GidKind, mac: [u8; 6]) -> Self {
        let (rate, label) = (rate_code(path.static_rate) << 4, path.flow_label & FLOW_LABEL_MASK);
        let mut vector = Self::default();
        if path.is_global != 0 {
            // Every RoCE packet has a GRH, and the bit is reserved there.
            let grh = if kind == GidKind::InfiniBand { HAS_GRH } else { 0 };
            vector.route = (grh | u32::from(path.sgid_index) << 20 | label).into();
            (vector.traffic_class, vector.hop_limit, vector.gid) =
                (path.traffic_class, path.hop_limit, path.dgid);
        }
        if kind == GidKind::InfiniBand {
            let (rate_and_service_level, path_bits) = (rate | path.sl & 0xf, path.src_path_bits & 0x7f);
            return Self { rate_and_service_level, path_bits, lid_or_udp_port: path.dlid.into(), ..vector };
        }
        let port = if kind == GidKind::RoceV2 { udp_port(label) } else { 0 };
        Self {
            rate_and_service_level: rate | (path.sl & 7) << 1,
            lid_or_udp_port: port.into(),
            mac,
            ..vector
        }
    }

    /// The same path, to the UD queue pair with this number and Q_Key.
    #[must_use]
    pub fn to_queue_pair(self, number: u32, qkey: u32) -> Self {
        self.to_dc_target(number, u64::from(qkey) << 32)
    }

    /// The same path, to the DC target with this number and key.
    #[must_use]
    pub fn to_dc_target(self, number: u32, key: u64) -> Self {
        Self { key: key.into(), destination: (FULL_LENGTH | number).into(), ..self }
    }
}

/// The source port by which switches spread flows over paths: the label folded to 14 bits, or a random one.
fn udp_port(label: u32) -> u16 {
    let entropy = if label == 0 { RandomState::new().hash_one(()) as u32 } else { label ^ label >> 14 };
    FIRST_UDP_PORT | entropy as u16
}

/// The device's code for an `enum ib_rate`. 0 is the port's own rate.
fn rate_code(rate: u8) -> u8 {
    match rate {
        // 2.5 to 120 Gb/s, for which the device has codes of its own.
        2..=10 => rate + 5,
        // Later rates round up to one of those: 14 to 20, 25 and 28 to 30, 50 and 56 to 60, 100 and 112 to 120.
        11 => 11,
        15 | 19 => 9,
        12 | 20 => 13,
        13 | 16 => 15,
        _ => 0,
    }
}
