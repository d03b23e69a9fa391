//! Which objects exist, whose they are, and what depends on them.

use std::collections::HashMap;

use bareverbs_mlx5::devx::layout::command;
use bareverbs_mlx5::devx::{Mailbox, Opcode, Status};

use super::Refusal;
use crate::engine::Engine;

/// The user context of the kernel's own objects, which anyone may name and which may name anything.
const KERNEL_UID: u16 = 0;
/// The user context under which the kernel makes what several processes share.
const SHARED_UID: u16 = 0xffff;

/// A kind of object that commands name by number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Domain,
    Uar,
    Eq,
    Umem,
    Key,
    Cq,
    Srq,
    Qp,
    /// Its numbers are those of queue pairs.
    Dct,
}

impl Kind {
    /// Each kind that the firmware makes, with the commands that create and destroy one.
    pub(crate) const COMMANDS: [(Self, Opcode, Opcode); 7] = [
        (Self::Domain, Opcode::ALLOC_PD, Opcode::DEALLOC_PD),
        (Self::Umem, Opcode::CREATE_UMEM, Opcode::DESTROY_UMEM),
        (Self::Key, Opcode::CREATE_MKEY, Opcode::DESTROY_MKEY),
        (Self::Cq, Opcode::CREATE_CQ, Opcode::DESTROY_CQ),
        (Self::Srq, Opcode::CREATE_RMP, Opcode::DESTROY_RMP),
        (Self::Qp, Opcode::CREATE_QP, Opcode::DESTROY_QP),
        (Self::Dct, Opcode::CREATE_DCT, Opcode::DESTROY_DCT),
    ];

    pub(super) fn destroyed_by(opcode: Opcode) -> Option<Self> {
        Self::COMMANDS.iter().find(|(.., destroy)| *destroy == opcode).map(|&(kind, ..)| kind)
    }

    pub(crate) fn missing(self) -> Refusal {
        let reason = match self {
            Self::Domain => "there is no such protection domain",
            Self::Uar => "there is no such UAR",
            Self::Eq => "there is no such event queue",
            Self::Umem => "there is no such pinned memory",
            Self::Key => "there is no such memory key",
            Self::Cq => "there is no such completion queue",
            Self::Srq => "there is no such shared receive queue",
            Self::Qp => "there is no such queue pair",
            Self::Dct => "there is no such DC target",
        };
        Refusal::new(Status::BAD_RESOURCE, reason)
    }
}

/// The door hands out numbers, since it may make objects of the same kinds without the firmware.
pub(crate) trait Registrar<H> {
    fn allocate(&mut self, engine: &mut Engine<H>, kind: Kind) -> Option<u32>;
    fn release(&mut self, engine: &mut Engine<H>, kind: Kind, number: u32);
    /// Whether the door has made such an object itself, and a command may name it.
    fn lends(&mut self, kind: Kind, number: u32) -> bool;
}

type Name = (Kind, u32);

struct Object {
    /// The command that created it, as later ones have changed it.
    context: Mailbox,
    uses: Vec<Name>,
}

#[derive(Default)]
pub(super) struct Objects {
    made: HashMap<Name, Object>,
    users: HashMap<Name, usize>,
}

impl Objects {
    pub(super) fn add(&mut self, kind: Kind, number: u32, create: &Mailbox, uses: Vec<Name>) {
        uses.iter().for_each(|&used| *self.users.entry(used).or_default() += 1);
        let context = Mailbox::from_bytes(&create.as_bytes()[..create.opcode().command_bytes()]);
        self.made.insert((kind, number), Object { context, uses });
    }

    pub(super) fn remove(&mut self, kind: Kind, number: u32) {
        for used in self.made.remove(&(kind, number)).into_iter().flat_map(|object| object.uses) {
            if let Some(users @ 2..) = self.users.remove(&used) {
                self.users.insert(used, users - 1);
            }
        }
    }

    pub(super) fn context(&mut self, kind: Kind, number: u32) -> Option<&mut Mailbox> {
        self.made.get_mut(&(kind, number)).map(|object| &mut object.context)
    }

    pub(super) fn is_used(&self, kind: Kind, number: u32) -> bool {
        self.users.contains_key(&(kind, number))
    }

    pub(super) fn is_open_to(&self, kind: Kind, number: u32, uid: u16) -> bool {
        let owner = self
            .made
            .get(&(kind, number))
            .map_or(KERNEL_UID, |object| object.context.get(command::UID) as u16);
        owner == uid || [owner, uid].iter().any(|side| [KERNEL_UID, SHARED_UID].contains(side))
    }
}
