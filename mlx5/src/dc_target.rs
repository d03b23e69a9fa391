//! The receiving end of the dynamically connected transport.

use std::sync::Arc;

use bareverbs_uverbs::abi::verbs::{ModifyQp, QpCapacities};
use bareverbs_uverbs::{self as uverbs, DriverData, Object};

use crate::abi::{self, qp_flag};
use crate::{Context, CqHandle, QpOptions, Result, SrqHandle, Transport};

/// What any number of DC initiators send to. It has no rings, and takes its receives from a shared queue.
#[derive(Debug)]
pub struct DcTarget {
    object: Object,
    _parents: (Arc<Object>, CqHandle, SrqHandle),
}

impl DcTarget {
    /// Creates a target in the RESET state, which admits the initiators that know `key`. Of the options, the
    /// user index, the user handle and the scattering of receives apply.
    pub fn new(
        context: &Context,
        domain: &Arc<Object>,
        cq: &CqHandle,
        receives: &SrqHandle,
        key: u64,
        options: &QpOptions,
    ) -> Result<Self> {
        let options =
            QpOptions { transport: Transport::Dc, capacities: QpCapacities::default(), ..options.clone() };
        let common = options.private_request(context)?;
        let private = abi::CreateQp { flags: common.flags | qp_flag::TYPE_DCT, access_key: key, ..common };
        let request = options.request(domain, [cq.object(); 2], Some(receives.object()));
        let mut response = abi::CreateQpResponse::default();
        // SAFETY: the request names no memory.
        let (object, _) =
            unsafe { context.uverbs().create_qp(&request, DriverData::new(&private, &mut response)) }?;
        Ok(Self { object, _parents: (Arc::clone(domain), cq.clone(), receives.clone()) })
    }

    /// The kernel's object, for moving it to INIT.
    pub fn object(&self) -> &Object {
        &self.object
    }

    /// Makes the move from INIT to RTR, its last. Only now does the device create it, and give it the number that
    /// this returns.
    pub fn open(&self, change: &ModifyQp) -> Result<u32> {
        let mut response = abi::ModifyQpResponse::default();
        self.object.context().modify_qp_with(&self.object, change, DriverData::new(&(), &mut response))?;
        Ok(response.dctn)
    }

    /// Drains and destroys it. Once this has succeeded, every receive that it took has its CQE.
    pub fn destroy(&mut self) -> uverbs::Result<()> {
        self.object.destroy()
    }
}
