//! The commands that only a PCI function gets. All others go to the firmware that `soft0` has too.

use bareverbs_mlx5::devx::layout::{command, cq, reply};
use bareverbs_mlx5::devx::{Mailbox, Opcode, Status};

use super::ethernet::SendQueue;
use super::event_queue::{Entry, EventQueue};
use super::function::Adapter;
use super::{Link, Record};
use crate::firmware::{Kind, Outcome, Refusal, require};

impl Adapter {
    /// Runs a command, logs it, and returns its reply.
    pub(super) fn execute(&mut self, command: &Mailbox) -> Mailbox {
        let (reply, reason) =
            match self.stubs.execute(self.link, command).unwrap_or_else(|| self.interpret(command)) {
                Ok(reply) => (reply, None),
                Err(refusal) => (refusal.reply_to(command), Some(refusal.reason)),
            };
        self.engine.host_mut().record(Record::Command { command, reply: &reply, reason });
        reply
    }

    fn interpret(&mut self, command: &Mailbox) -> Outcome<Mailbox> {
        let (host, named) = (self.engine.host_mut(), command.get(command::NUMBER) as u32);
        let mut created = None;
        match command.opcode() {
            Opcode::SET_ROCE_ADDRESS if self.link == Link::Roce => host.set_address(command)?,
            Opcode::QUERY_VPORT_COUNTER => return Ok(host.counters.of_port(command)),
            Opcode::QUERY_Q_COUNTER => return Ok(host.counters.of_queues(command)),
            Opcode::ALLOC_UAR => created = Some(self.pools.take(Kind::Uar)?),
            Opcode::DEALLOC_UAR => self.pools.give_back(Kind::Uar, named)?,
            Opcode::CREATE_EQ => {
                let queue = EventQueue::new(command)?;
                let number = *created.insert(self.pools.take(Kind::Eq)?);
                self.event_queues.insert(number, queue);
            }
            Opcode::DESTROY_EQ => {
                self.pools.give_back(Kind::Eq, named)?;
                self.event_queues.remove(&named);
            }
            Opcode::CREATE_SQ => {
                let queue = SendQueue::new(command)?;
                let number = *created.insert(self.ethernet_numbers.take().ok_or(Refusal::EXHAUSTED)?);
                self.ethernet_queues.insert(number, queue);
            }
            Opcode::DESTROY_SQ => {
                require(
                    self.ethernet_numbers.release(named),
                    Status::BAD_RESOURCE,
                    "there is no such send queue",
                )?;
                self.ethernet_queues.remove(&named);
            }
            _ => return self.pass_to_firmware(command, named),
        }
        Ok(command.blank_reply().with(reply::NUMBER, created.unwrap_or(0)))
    }

    /// The firmware knows no event queues, so their part in a command is added here.
    fn pass_to_firmware(&mut self, command: &Mailbox, named: u32) -> Outcome<Mailbox> {
        let reply = self.firmware.execute(&mut self.engine, &mut self.pools, command)?;
        match command.opcode() {
            Opcode::CREATE_CQ => {
                self.event_queue_of.insert(reply.get(reply::NUMBER) as u32, command.get(cq::C_EQN) as u32);
            }
            Opcode::DESTROY_CQ => drop(self.event_queue_of.remove(&named)),
            Opcode::DRAIN_DCT => self.notices.push(Entry::dct_drained(named)),
            _ => {}
        }
        Ok(reply)
    }
}
