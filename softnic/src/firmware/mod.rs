//! The command interpreter: it reads firmware commands and turns them into the engine's objects.
//!
//! The PCI door gives it what the guest's kernel sends, and `soft0` gives it DEVX commands.

mod capabilities;
mod completion_queue;
mod key;
mod memory;
mod objects;
mod port;
mod queue_pair;
mod receive_pool;
mod refusal;
mod target;
mod transition;

use std::collections::HashMap;

use bareverbs_mlx5::devx::layout::{command, reply};
use bareverbs_mlx5::devx::{Mailbox, Opcode, Status};

#[cfg(feature = "pci")]
pub(crate) use self::capabilities::{GID_TABLE_LEN, LOG_BLUEFLAME_REGISTER_BYTES, within};
use self::memory::Umem;
#[cfg(feature = "pci")]
pub(crate) use self::memory::listed_pages;
use self::objects::Objects;
pub(crate) use self::objects::{Kind, Registrar};
pub(crate) use self::port::Identity;
pub(crate) use self::refusal::{Outcome, Refusal, require};
use crate::engine::{Engine, Host};

/// The local key with which the kernel names bus addresses.
const RESERVED_LKEY: u32 = 0x200;

/// What the firmware remembers beside the engine.
pub(crate) struct Firmware {
    identity: Identity,
    objects: Objects,
    umems: HashMap<u32, Umem>,
}

/// One command while it runs.
struct Job<'a, H> {
    firmware: &'a mut Firmware,
    engine: &'a mut Engine<H>,
    registrar: &'a mut dyn Registrar<H>,
    command: &'a Mailbox,
    reply: Mailbox,
    /// The objects that the command has named, which what it creates will depend on.
    named: Vec<(Kind, u32)>,
}

impl Firmware {
    pub(crate) fn new(identity: Identity) -> Self {
        Self { identity, objects: Objects::default(), umems: HashMap::new() }
    }

    /// Whether another of the firmware's objects depends on this one.
    pub(crate) fn is_used(&self, kind: Kind, number: u32) -> bool {
        self.objects.is_used(kind, number)
    }

    /// Runs a command, and returns its reply. One that is refused changes nothing.
    pub(crate) fn execute<H: Host>(
        &mut self,
        engine: &mut Engine<H>,
        registrar: &mut dyn Registrar<H>,
        command: &Mailbox,
    ) -> Outcome<Mailbox> {
        let mut job = Job {
            firmware: self,
            engine,
            registrar,
            command,
            reply: command.blank_reply(),
            named: Vec::new(),
        };
        job.run().map(|()| job.reply)
    }
}

impl<H: Host> Job<'_, H> {
    fn run(&mut self) -> Outcome {
        let opcode = self.command.opcode();
        let is_whole = self.command.as_bytes().len() >= opcode.command_bytes();
        require(is_whole, Status::BAD_INPUT_LENGTH, "the mailbox is shorter than this command")?;
        if let Some(kind) = Kind::destroyed_by(opcode) {
            return self.destroy(kind);
        }
        match opcode {
            Opcode::NOP => Ok(()),
            Opcode::QUERY_HCA_CAP => {
                capabilities::query(self.firmware.identity.link, self.command, &mut self.reply)
            }
            Opcode::ALLOC_PD => self.create(Kind::Domain, |_, _| Ok(())),
            Opcode::CREATE_UMEM => self.create(Kind::Umem, Self::create_umem),
            Opcode::CREATE_MKEY => self.create(Kind::Key, Self::create_key),
            Opcode::QUERY_MKEY => self.query_key(),
            Opcode::CREATE_CQ => self.create(Kind::Cq, Self::create_cq),
            Opcode::MODIFY_CQ => self.modify_cq(),
            Opcode::QUERY_CQ => self.recall(Kind::Cq).map(drop),
            Opcode::CREATE_RMP => self.create(Kind::Srq, Self::create_rmp),
            Opcode::MODIFY_RMP => self.modify_rmp(),
            Opcode::QUERY_RMP => self.query_rmp(),
            Opcode::CREATE_QP => self.create(Kind::Qp, Self::create_qp),
            Opcode::QUERY_QP => self.query_qp(),
            Opcode::CREATE_DCT => self.create(Kind::Dct, Self::create_dct),
            Opcode::DRAIN_DCT => self.drain_dct(),
            Opcode::QUERY_DCT => self.recall(Kind::Dct).map(drop),
            _ => match transition::started_by(opcode) {
                Some(transition) => self.modify_qp(transition),
                None => self.firmware.identity.query(self.engine.host(), self.command, &mut self.reply),
            },
        }
    }

    fn uid(&self) -> u16 {
        self.command.get(command::UID) as u16
    }

    /// Gives `build` a fresh number, and keeps the command as the object's context.
    fn create(&mut self, kind: Kind, build: impl FnOnce(&mut Self, u32) -> Outcome) -> Outcome {
        let number = self.registrar.allocate(self.engine, kind).ok_or(Refusal::EXHAUSTED)?;
        build(self, number).inspect_err(|_| self.registrar.release(self.engine, kind, number))?;
        self.firmware.objects.add(kind, number, self.command, std::mem::take(&mut self.named));
        self.reply.set(reply::NUMBER, number);
        Ok(())
    }

    fn destroy(&mut self, kind: Kind) -> Outcome {
        let number = self.subject(kind)?;
        let is_unused = !self.firmware.is_used(kind, number);
        require(is_unused, Status::BAD_RESOURCE_STATE, "another object still uses this one")?;
        match kind {
            Kind::Key => self.engine.destroy_key(number)?,
            Kind::Cq => self.engine.destroy_cq(number)?,
            Kind::Srq => self.engine.destroy_srq(number)?,
            Kind::Qp => self.engine.destroy_qp(number)?,
            Kind::Dct => self.destroy_dct(number)?,
            Kind::Umem => drop(self.firmware.umems.remove(&number)),
            Kind::Domain | Kind::Uar | Kind::Eq => {}
        }
        self.firmware.objects.remove(kind, number);
        self.registrar.release(self.engine, kind, number);
        Ok(())
    }

    /// The number of the object that the command acts on, which the firmware has made for this user.
    fn subject(&mut self, kind: Kind) -> Outcome<u32> {
        let number = self.command.get(command::NUMBER) as u32;
        self.firmware.objects.context(kind, number).ok_or(kind.missing())?;
        self.name(kind, number.into())
    }

    /// Checks a number in the command that refers to another object.
    fn name(&mut self, kind: Kind, number: u64) -> Outcome<u32> {
        let number = u32::try_from(number).map_err(|_| kind.missing())?;
        if self.firmware.objects.context(kind, number).is_none() && !self.registrar.lends(kind, number) {
            return Err(kind.missing());
        }
        let is_own = self.firmware.objects.is_open_to(kind, number, self.uid());
        require(is_own, Status::BAD_RESOURCE, "the command names an object of another user context")?;
        self.named.push((kind, number));
        Ok(number)
    }

    /// The stored context of the command's object.
    fn context(&mut self, kind: Kind, number: u32) -> Outcome<&mut Mailbox> {
        self.firmware.objects.context(kind, number).ok_or(kind.missing())
    }

    /// Answers a query with the stored context, which has the same place in a reply as in a command.
    fn recall(&mut self, kind: Kind) -> Outcome<u32> {
        let number = self.subject(kind)?;
        let context = self.firmware.objects.context(kind, number).ok_or(kind.missing())?;
        let header = Opcode::NOP.command_bytes();
        let places = self.reply.as_mut_bytes().iter_mut().zip(context.as_bytes());
        places.skip(header).for_each(|(place, byte)| *place = *byte);
        Ok(number)
    }
}
