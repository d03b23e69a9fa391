//! Memory keys.

use bareverbs_mlx5::devx::layout::{create_mkey, mkey};
use bareverbs_mlx5::devx::{Field, Status};

use super::{Job, Kind, Outcome, Refusal, require};
use crate::engine::{Host, IndirectEntry, Key, MAX_INDIRECT_ENTRIES, Translation, right};

const RIGHTS: [(Field, u8); 5] = [
    (mkey::LR, right::LOCAL_READ),
    (mkey::LW, right::LOCAL_WRITE),
    (mkey::RR, right::REMOTE_READ),
    (mkey::RW, right::REMOTE_WRITE),
    (mkey::A, right::ATOMIC),
];
const ANY_QP: u32 = 0xff_ffff;

/// `MLX5_MKC_ACCESS_MODE_*`
mod mode {
    pub(super) const BUS_ADDRESSES: u64 = 0;
    pub(super) const PAGES: u64 = 1;
    pub(super) const KEYS: u64 = 2;
}

impl<H: Host> Job<'_, H> {
    /// `pg_access` has no effect. The driver sets it for pinned memory too, whenever the device has paging.
    pub(super) fn create_key(&mut self, index: u32) -> Outcome {
        let command = self.command;
        let domain = self.name(Kind::Domain, command.get(mkey::PD))?;
        if command.has(mkey::UMR_EN) {
            // A UMR may move the key to another domain, after which this one can go.
            self.named.clear();
        }
        let everything = command.has(mkey::LENGTH64);
        let (start, len) =
            if everything { (0, u64::MAX) } else { (command.get(mkey::START_ADDR), command.get(mkey::LEN)) };
        let key = Key {
            shared_offset: None,
            variant: command.get(mkey::MKEY_7_0) as u8,
            free: command.has(mkey::FREE),
            domain,
            rights: RIGHTS.iter().filter(|(field, _)| command.has(*field)).map(|(_, right)| right).sum(),
            start,
            len,
            bound_qp: Some(command.get(mkey::QPN) as u32).filter(|&qp| qp != ANY_QP),
            umr_enabled: command.has(mkey::UMR_EN),
            remote_invalidate: command.has(mkey::EN_RINVAL),
            translation: self.translation(start, len)?,
        };
        Ok(self.engine.create_key(index, key)?)
    }

    fn translation(&mut self, start: u64, len: u64) -> Outcome<Translation> {
        let command = self.command;
        let is_pinned = command.has(create_mkey::UMEM_VALID);
        match command.get(mkey::ACCESS_MODE_4_2) << 2 | command.get(mkey::ACCESS_MODE_1_0) {
            mode::BUS_ADDRESSES if !is_pinned => Ok(Translation::Identity),
            mode::BUS_ADDRESSES => {
                Err(Refusal::new(Status::BAD_PARAMETER, "only the kernel may name bus addresses"))
            }
            mode::PAGES if is_pinned => {
                let memory = self.pinned(mkey::UMEM_ID, mkey::UMEM_OFFSET, len)?;
                let agree = start % (1 << memory.shift) == memory.offset;
                require(
                    agree,
                    Status::BAD_PARAMETER,
                    "the key and its memory begin at different offsets in a page",
                )?;
                Ok(Translation::Pages { addresses: memory.addresses, shift: memory.shift })
            }
            mode::PAGES => Ok(Translation::Pages {
                addresses: command.pages().collect(),
                shift: command.get(mkey::LOG_PAGE_SIZE) as u8,
            }),
            mode::KEYS => {
                let fits = command.pages().len() / 2 <= MAX_INDIRECT_ENTRIES;
                require(fits, Status::BAD_PARAMETER, "the key has too many ranges")?;
                let words: Vec<u64> = command.pages().collect();
                let entry = |&[head, address]: &[u64; 2]| IndirectEntry {
                    len: (head >> 32) as u32,
                    key: head as u32,
                    address,
                };
                Ok(Translation::Indirect(words.as_chunks().0.iter().map(entry).collect()))
            }
            _ => Err(Refusal::new(Status::BAD_PARAMETER, "the model lacks this access mode")),
        }
    }

    /// UMRs change a key behind the firmware's back, so what they can change comes from the engine.
    pub(super) fn query_key(&mut self) -> Outcome {
        let index = self.recall(Kind::Key)?;
        let (key, reply) = (self.engine.key(index)?, &mut self.reply);
        RIGHTS.iter().for_each(|&(field, right)| reply.set(field, key.rights & right != 0));
        reply.set(mkey::FREE, key.free);
        reply.set(mkey::MKEY_7_0, key.variant);
        reply.set(mkey::PD, key.domain);
        reply.set(mkey::QPN, key.bound_qp.unwrap_or(ANY_QP));
        if !reply.has(mkey::LENGTH64) {
            reply.set(mkey::START_ADDR, key.start);
            reply.set(mkey::LEN, key.len);
        }
        Ok(())
    }
}
