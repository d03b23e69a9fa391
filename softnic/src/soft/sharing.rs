//! What queue pairs share: receive queues and address handles.

use std::io;

use bareverbs_mlx5::abi as mlx5;
use bareverbs_mlx5::wqe::UNIT_BYTES;
use bareverbs_uverbs::Call;
use bareverbs_uverbs::abi::ioctl::{create_srq, driver, invoke_write};
use bareverbs_uverbs::abi::verbs::{self as abi, srq_mask, srq_type};

use super::context::{Context, Object, core_request};
use super::identity::{MAX_RECEIVE_STRIDE, MAX_RING_ENTRIES};
use super::memory::fault_in;
use super::queue_pair::check_path;
use super::{errno, require};
use crate::engine::{Area, SrqConfig};

/// The port's address, which is every peer's too.
const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];

impl Context {
    pub(super) fn create_srq(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        let (depth, segments): (u32, u32) =
            (call.input(create_srq::MAX_WR)?, call.input(create_srq::MAX_SGE)?);
        let (private, pd_handle): (mlx5::CreateSrq, _) =
            (call.input(driver::UHW_IN)?, call.handle(create_srq::PD_HANDLE)?);
        if call.constant(create_srq::TYPE)? != u64::from(srq_type::BASIC) || private.flags != 0 {
            return errno(libc::EOPNOTSUPP);
        }
        require(
            depth < MAX_RING_ENTRIES && (segments as usize) < usize::from(MAX_RECEIVE_STRIDE) / UNIT_BYTES,
        )?;
        require(
            private.reserved0 | private.reserved1 == 0
                && private.buf_addr.is_multiple_of(64)
                && private.db_addr.is_multiple_of(4),
        )?;
        // As in the kernel, the sizes follow from the core's request alone.
        let (entries, stride) = (
            (depth + 1).next_power_of_two(),
            (segments.max(1) as usize + 1).next_power_of_two() * UNIT_BYTES,
        );
        fault_in(private.buf_addr, u64::from(entries) * stride as u64, false)?;
        fault_in(private.db_addr, 4, false)?;
        let (ring, domain) = (Area::Contiguous(private.buf_addr), self.domain(pd_handle)?);
        let listener = self.listener(call.input(create_srq::USER_HANDLE)?);

        let mut engine = self.node.enter();
        let number = engine.unused_number(|engine, number| engine.host().srqs.contains_key(&number));
        call.output(create_srq::RESP_MAX_WR, &(entries - 1))?;
        call.output(create_srq::RESP_MAX_SGE, &segments)?;
        call.output(driver::UHW_OUT, &number)?;
        engine.create_srq(number, SrqConfig { ring, entries, stride, record: private.db_addr, domain })?;
        engine.host_mut().srqs.insert(number, listener);
        drop(engine);
        call.created(create_srq::HANDLE, self.add(Object::Srq(number), &[pd_handle]))
    }

    /// The engine's number for a shared receive queue.
    pub(super) fn srq(&self, handle: u32) -> io::Result<u32> {
        if let Some(Object::Srq(number)) = self.get(handle) { Ok(*number) } else { errno(libc::EINVAL) }
    }

    /// An mlx5 queue cannot be resized.
    pub(super) fn modify_srq(&self, call: &Call<'_>) -> io::Result<()> {
        let request: abi::ModifySrq = core_request(call)?;
        require(request.attr_mask == srq_mask::LIMIT && request.srq_limit < MAX_RING_ENTRIES)?;
        Ok(self.node.enter().arm_srq(self.srq(request.srq_handle)?, request.srq_limit as u16)?)
    }

    pub(super) fn create_address(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        let abi::CreateAh { pd_handle, attr, .. } = core_request(call)?;
        let abi::AhAttributes { grh: abi::GlobalRoute { dgid, sgid_index, .. }, is_global, port_num, .. } =
            attr;
        self.domain(pd_handle)?;
        check_path(&abi::QpDestination { dgid, sgid_index, is_global, port_num, ..Default::default() })?;
        let response_length = std::mem::offset_of!(mlx5::CreateAhResponse, reserved) as u32;
        call.output(
            driver::UHW_OUT,
            &mlx5::CreateAhResponse { response_length, dmac: MAC, ..Default::default() },
        )?;
        call.output(invoke_write::CORE_OUT, &self.add(Object::Address, &[pd_handle]))
    }
}
