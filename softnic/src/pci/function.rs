//! The function's registers, and what a write to each sets off.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;

use bareverbs_mlx5::uar::{ARM_OFFSET, DOORBELL_OFFSET, UAR_BYTES};

use super::bursts::{Bursts, Listener, control_of};
use super::command_queue::{Delivery, LOG_SLOT_BYTES, LOG_SLOTS, Slot};
use super::ethernet::SendQueue;
use super::event_queue::{Entry, EventQueue, Vectors};
use super::memory::GuestMemory;
use super::numbers::{FIRST_UAR, Numbers, Pools};
use super::platform::{Log, Platform};
use super::stubs::Stubs;
use super::{Link, Summary};
use crate::engine::{Engine, Event, Host, Pending, Violation};
use crate::firmware::Firmware;

/// Offsets in the BAR's first two pages.
mod register {
    pub(super) const FIRMWARE_VERSION: u64 = 0x0;
    pub(super) const INTERFACE_REVISION: u64 = 0x4;
    pub(super) const COMMAND_QUEUE_HIGH: u64 = 0x10;
    pub(super) const COMMAND_QUEUE_LOW: u64 = 0x14;
    pub(super) const COMMAND_DOORBELL: u64 = 0x18;
    pub(super) const CLOCK_HIGH: u64 = 0x1000;
    pub(super) const CLOCK_LOW: u64 = 0x1004;
    pub(super) const HEALTH_COUNTER: u64 = 0x1010;
}

/// Offsets in a UAR.
const ARM_COMMAND: usize = ARM_OFFSET;
const ARM_NUMBER: usize = ARM_OFFSET + 4;
const EQ_ARM: usize = 0x40;
const EQ_UPDATE: usize = 0x48;

const FIRMWARE_VERSION: [u32; 3] = [16, 35, 1000];
const COMMAND_INTERFACE: u32 = 5;

pub(super) struct Function {
    pub(super) adapter: Adapter,
    bursts: Bursts,
    vectors: Vectors,
    command_queue: [u32; 2],
    /// The first half of the latest arm on each UAR.
    arm_commands: HashMap<u32, u32>,
}

/// Everything that commands create.
pub(super) struct Adapter {
    pub(super) link: Link,
    pub(super) engine: Engine<Platform>,
    pub(super) firmware: Firmware,
    pub(super) pools: Pools,
    pub(super) stubs: Stubs,
    pub(super) event_queues: BTreeMap<u32, EventQueue>,
    /// The event queue of each completion queue.
    pub(super) event_queue_of: HashMap<u32, u32>,
    /// Asynchronous events that the door raises itself.
    pub(super) notices: Vec<Entry>,
    pub(super) ethernet_queues: HashMap<u32, SendQueue>,
    pub(super) ethernet_numbers: Numbers,
}

impl Adapter {
    fn new(link: Link) -> io::Result<Self> {
        Ok(Self {
            link,
            engine: Engine::new(Platform::new(link))?,
            firmware: Firmware::new(link.identity()),
            pools: Pools::default(),
            stubs: Stubs::default(),
            event_queues: BTreeMap::new(),
            event_queue_of: HashMap::new(),
            notices: Vec::new(),
            ethernet_queues: HashMap::new(),
            // A doorbell does not say which kind of queue it names, so these lie above the queue pairs.
            ethernet_numbers: Numbers::new(0x80_0000..0x81_0000),
        })
    }
}

impl Listener for Adapter {
    fn doorbell(&mut self, uar: u32, bytes: &[u8]) -> Vec<u8> {
        let control = control_of(bytes);
        if let Some(queue) = self.ethernet_queues.get_mut(&control.qp_number()) {
            queue.ring(&mut self.engine, &control);
            return Vec::new();
        }
        let wqe = self.engine.peek_wqe(control.qp_number(), control.counter());
        self.engine.doorbell(uar, bytes);
        wqe
    }

    fn copied(&mut self) {
        self.engine.host_mut().outside.summary.blueflame_copies += 1;
    }

    fn violation(&mut self, violation: Violation) {
        self.engine.host_mut().violation(&violation);
    }
}

impl Function {
    pub(super) fn new(link: Link, log: Log) -> io::Result<Self> {
        let mut adapter = Adapter::new(link)?;
        adapter.engine.host_mut().outside.log = log;
        let (bursts, vectors, command_queue, arm_commands) = Default::default();
        Ok(Self { adapter, bursts, vectors, command_queue, arm_commands })
    }

    /// Forgets every object, as when the guest reboots.
    pub(super) fn reset(&mut self) -> io::Result<()> {
        let (mut fresh, summary) = (Adapter::new(self.adapter.link)?, self.summary());
        std::mem::swap(&mut fresh.engine.host_mut().outside, &mut self.adapter.engine.host_mut().outside);
        fresh.engine.host_mut().outside.summary = summary;
        (self.adapter, self.bursts) = (fresh, Bursts::default());
        Ok(())
    }

    pub(super) fn summary(&self) -> Summary {
        let engine = &self.adapter.engine;
        let summary = engine.host().outside.summary;
        Summary { stale_arms: summary.stale_arms + engine.stale_arms(), ..summary }
    }

    pub(super) fn memory(&mut self) -> &mut GuestMemory {
        &mut self.adapter.engine.host_mut().outside.memory
    }

    pub(super) fn connect_vectors(&mut self, first: usize, count: usize, files: Vec<File>) {
        self.vectors.connect(first, count, files);
    }

    pub(super) fn has_pending_work(&self) -> bool {
        self.bursts.has_waiting() || self.adapter.engine.pending() != Pending::Nothing
    }

    /// Does work that no write sets off. Returns whether more can be done at once.
    pub(super) fn tick(&mut self) -> bool {
        self.bursts.release(false, &mut self.adapter);
        let worked = self.adapter.engine.progress();
        self.deliver_events();
        worked && self.adapter.engine.pending() == Pending::Now
    }

    pub(super) fn read(&self, offset: u64, data: &mut [u8]) {
        let ([major, minor, patch], now) = (FIRMWARE_VERSION, self.adapter.engine.host().clock());
        for (at, byte) in (offset..).zip(data) {
            let word = match at - at % 4 {
                register::FIRMWARE_VERSION => minor << 16 | major,
                register::INTERFACE_REVISION => COMMAND_INTERFACE << 16 | patch,
                register::COMMAND_QUEUE_LOW => LOG_SLOTS << 4 | LOG_SLOT_BYTES,
                register::CLOCK_HIGH => (now >> 32) as u32,
                register::CLOCK_LOW => now as u32,
                // The driver takes the firmware for dead if this stops moving.
                register::HEALTH_COUNTER => (now >> 20) as u32 & 0xff_ffff,
                _ => 0,
            };
            *byte = word.to_be_bytes()[at as usize % 4];
        }
    }

    pub(super) fn write(&mut self, offset: u64, data: &[u8]) {
        let (uar, within) = ((offset / UAR_BYTES as u64) as u32, offset as usize % UAR_BYTES);
        if uar >= FIRST_UAR && within >= DOORBELL_OFFSET {
            self.bursts.write(offset, data, &mut self.adapter);
        } else {
            for (index, word) in data.as_chunks().0.iter().enumerate() {
                match uar {
                    FIRST_UAR.. => self.write_uar(uar, within + 4 * index, u32::from_be_bytes(*word)),
                    _ => self.write_register(offset + 4 * index as u64, u32::from_be_bytes(*word)),
                }
            }
        }
        self.deliver_events();
    }

    fn write_register(&mut self, offset: u64, word: u32) {
        match offset {
            register::COMMAND_QUEUE_HIGH => self.command_queue[0] = word,
            register::COMMAND_QUEUE_LOW => self.command_queue[1] = word & !0xfff,
            register::COMMAND_DOORBELL => {
                self.bursts.release(true, &mut self.adapter);
                (0..1 << LOG_SLOTS)
                    .filter(|slot| word >> slot & 1 != 0)
                    .for_each(|slot| self.run_command(slot));
            }
            _ => {}
        }
    }

    fn write_uar(&mut self, uar: u32, offset: usize, word: u32) {
        let Adapter { engine, event_queues, .. } = &mut self.adapter;
        match offset {
            ARM_COMMAND => drop(self.arm_commands.insert(uar, word)),
            ARM_NUMBER => {
                if let Some(command) = self.arm_commands.remove(&uar) {
                    engine.arm(uar, (u64::from(command) << 32 | u64::from(word)).to_be_bytes());
                }
            }
            EQ_ARM | EQ_UPDATE => {
                let (object, number) = ("event queue", word >> 24);
                match event_queues.get_mut(&number) {
                    Some(queue) if queue.uar == uar => {
                        queue.update(word, offset == EQ_ARM, &engine.host().outside.memory, &self.vectors)
                    }
                    Some(queue) => engine.host_mut().violation(&Violation::WrongUar {
                        object,
                        number,
                        used: uar,
                        own: queue.uar,
                    }),
                    // The driver frees an event queue's interrupt only after it has destroyed the queue.
                    None => {}
                }
            }
            _ => {}
        }
    }

    fn run_command(&mut self, index: u32) {
        let queue = u64::from(self.command_queue[0]) << 32 | u64::from(self.command_queue[1]);
        let Some(slot) = Slot::read(self.memory(), queue, index) else { return };
        // The driver polls for the command that creates the queue of these events.
        let done = Entry::commands_done(1 << index);
        let is_awaited = self.adapter.event_queues.values().any(|queue| queue.subscribes_to(&done));
        let delivery = slot.command(self.memory()).and_then(|command| {
            let reply = self.adapter.execute(&command);
            slot.answer(self.memory(), &reply)
        });
        slot.release(self.memory(), delivery.err().unwrap_or(Delivery::Done));
        self.adapter.notices.extend(is_awaited.then_some(done));
        self.deliver_events();
    }

    fn deliver_events(&mut self) {
        let Adapter { engine, event_queues, event_queue_of, notices, .. } = &mut self.adapter;
        let Platform { events, outside, .. } = engine.host_mut();
        for event in events.drain(..) {
            let Event::Completion(cq) = event else {
                notices.push(event.into());
                continue;
            };
            if let Some(queue) = event_queue_of.get(&cq).and_then(|number| event_queues.get_mut(number)) {
                queue.post(event.into(), &outside.memory, &self.vectors);
            }
        }
        for entry in notices.drain(..) {
            if let Some(queue) = event_queues.values_mut().find(|queue| queue.subscribes_to(&entry)) {
                queue.post(entry, &outside.memory, &self.vectors);
            }
        }
    }
}
