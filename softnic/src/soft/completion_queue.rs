//! Creating completion queues.

use std::io;
use std::time::Duration;

use bareverbs_mlx5::abi::{self as mlx5, cq_flag};
use bareverbs_uverbs::Call;
use bareverbs_uverbs::abi::ioctl::{create_cq, driver};
use bareverbs_uverbs::abi::verbs::cq_create_flag::{IGNORE_OVERRUN, TIMESTAMP_COMPLETION};
use bareverbs_uverbs::abi::verbs::{ExModifyCq, cq_mask};

use super::context::{Context, Object, core_request};
use super::identity::MAX_CQ_ENTRIES;
use super::memory::fault_in;
use super::{errno, require};
use crate::engine::{Area, CqConfig};

impl Context {
    pub(super) fn create_cq(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        let (capacity, private): (u32, mlx5::CreateCq) =
            (call.input(create_cq::CQE)?, call.input(driver::UHW_IN)?);
        let flags = call
            .constant(create_cq::FLAGS)
            .or_else(|_| call.input::<u32>(create_cq::FLAGS).map(u64::from))
            .unwrap_or(0);
        let flags = u32::try_from(flags).or(errno(libc::EINVAL))?;
        require(capacity < MAX_CQ_ENTRIES && call.input::<u32>(create_cq::COMP_VECTOR)? == 0)?;
        require(
            flags & !(TIMESTAMP_COMPLETION | IGNORE_OVERRUN) == 0 && private.flags == cq_flag::UAR_PAGE_INDEX,
        )?;
        require(private.reserved0 == 0 && private.reserved1 == 0 && matches!(private.cqe_size, 64 | 128))?;
        require(private.buf_addr.is_multiple_of(4096) && private.db_addr.is_multiple_of(8))?;
        if private.cqe_comp_en != 0 {
            return errno(libc::EOPNOTSUPP);
        }
        let (entries, uar) = ((capacity + 1).next_power_of_two(), self.uar(private.uar_page_index.into())?);
        fault_in(private.buf_addr, u64::from(entries) * u64::from(private.cqe_size), true)?;
        fault_in(private.db_addr, 8, true)?;
        let channel = call.handle(create_cq::COMP_CHANNEL).ok().map(|fd| self.channel(fd)).transpose()?;
        let listener = self.listener(call.input(create_cq::USER_HANDLE)?);
        let config = CqConfig {
            ring: Area::Contiguous(private.buf_addr),
            entries,
            entry_bytes: private.cqe_size as usize,
            record: private.db_addr,
            uar: uar.id,
            ignore_overrun: flags & IGNORE_OVERRUN != 0,
            timestamps: flags & TIMESTAMP_COMPLETION != 0,
        };

        let mut engine = self.node.enter();
        let number = engine.unused_number(|engine, number| engine.host().cqs.contains_key(&number));
        call.output(create_cq::RESP_CQE, &(entries - 1))?;
        call.output(driver::UHW_OUT, &number)?;
        engine.create_cq(number, config)?;
        engine.host_mut().cqs.insert(number, (listener, channel));
        drop(engine);
        call.created(create_cq::HANDLE, self.add(Object::Cq { number, uar }, &[]))
    }

    pub(super) fn moderate_cq(&self, call: &Call<'_>) -> io::Result<()> {
        let request: ExModifyCq = core_request(call)?;
        let number = self.cq(request.cq_handle)?;
        require(
            request.attr_mask == cq_mask::MODERATE
                && request.reserved == 0
                && request.attr.cq_period <= 0xfff,
        )?;
        let period = Duration::from_micros(request.attr.cq_period.into());
        Ok(self.node.enter().moderate_cq(number, request.attr.cq_count, period)?)
    }

    /// The engine's number for a completion queue.
    pub(super) fn cq(&self, handle: u32) -> io::Result<u32> {
        if let Some(Object::Cq { number, .. }) = self.get(handle) { Ok(*number) } else { errno(libc::EINVAL) }
    }
}
