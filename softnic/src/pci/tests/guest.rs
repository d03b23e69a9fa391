//! The least of a driver, on the other end of a real vfio-user socket.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bareverbs_mlx5::devx::layout::{command, cq, eq, mkey, path, qp, reply};
use bareverbs_mlx5::devx::{Mailbox, Opcode, Status};
use bareverbs_mlx5::wqe;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::memfd::{MFdFlags, memfd_create};
use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_SET_ACTION_TRIGGER, VFIO_IRQ_SET_DATA_EVENTFD, VFIO_PCI_MSIX_IRQ_INDEX,
};
use vfio_user::Client;

use crate::pci::{Link, Record, Server, Summary};

pub const PATIENCE: Duration = Duration::from_secs(60);
pub const RAM_BYTES: u64 = 1 << 20;
const COMMAND_QUEUE: u64 = 0x1000;
const COMMAND_BLOCKS: u64 = 0x1_0000;
const REPLY_BLOCKS: u64 = 0x2_0000;

pub fn socket_path() -> PathBuf {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    std::env::temp_dir().join(format!(
        "bareverbs-pci-{}-{}",
        std::process::id(),
        COUNT.fetch_add(1, Ordering::Relaxed)
    ))
}

pub struct Guest {
    pub client: Client,
    ram: File,
    interrupt: EventFd,
    violations: Receiver<String>,
    server: JoinHandle<Summary>,
    next_page: u64,
}

/// A queue pair that is connected to itself, and all that it needs.
pub struct Queues {
    pub uar: u32,
    pub domain: u32,
    pub key: u32,
    pub eq: u32,
    pub eq_ring: u64,
    pub cq: u32,
    pub cq_ring: u64,
    pub qp: u32,
    pub send_ring: u64,
    pub record: u64,
}

pub fn with_pages(command: Mailbox, pages: &[u64]) -> Mailbox {
    let list = pages.iter().flat_map(|page| page.to_be_bytes());
    Mailbox::from_bytes(command.as_bytes().iter().copied().chain(list).collect::<Vec<_>>())
}

pub fn about(opcode: Opcode, number: u32) -> Mailbox {
    Mailbox::new(opcode).with(command::NUMBER, number)
}

impl Guest {
    pub fn boot(link: Link) -> Self {
        let (path, (sender, violations)) = (socket_path(), mpsc::channel());
        let server = Server::bind(&path, link).unwrap();
        let log = move |record: &Record<'_>| {
            // Every record is printed, since printing must not panic either.
            let line = record.to_string();
            if matches!(record, Record::Violation(_)) {
                let _ = sender.send(line);
            }
        };
        let server = thread::spawn(move || server.serve(log).unwrap());
        let mut client = Client::new(&path).unwrap();
        let ram = File::from(memfd_create("ram", MFdFlags::MFD_CLOEXEC).unwrap());
        ram.set_len(RAM_BYTES).unwrap();
        client.dma_map(0, 0, RAM_BYTES, ram.as_raw_fd()).unwrap();
        let interrupt = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC).unwrap();
        let trigger = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER;
        client.set_irqs(VFIO_PCI_MSIX_IRQ_INDEX, trigger, 0, 1, &[interrupt.as_raw_fd()]).unwrap();
        let mut guest = Self { client, ram, interrupt, violations, server, next_page: 0x4_0000 };
        guest.store(0x10, &COMMAND_QUEUE.to_be_bytes());
        guest
    }

    pub fn shut_down(self) -> Summary {
        drop(self.client);
        self.server.join().unwrap()
    }

    /// Writes to the BAR, and returns when the device has acted on it.
    pub fn store(&mut self, offset: u64, bytes: &[u8]) {
        self.client.region_write(0, offset, bytes).unwrap();
    }

    pub fn store_in_pieces(&mut self, uar: u32, offset: u64, bytes: &[u8], piece: usize) {
        for (at, piece) in (u64::from(uar) * 4096 + offset..).step_by(piece).zip(bytes.chunks(piece)) {
            self.store(at, piece);
        }
    }

    pub fn read(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.ram.read_exact_at(&mut bytes, address).unwrap();
        bytes
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        self.ram.write_all_at(bytes, address).unwrap();
    }

    /// A page of entries that software does not own yet.
    pub fn page(&mut self) -> u64 {
        self.next_page += 4096;
        self.write(self.next_page, &[0xf1; 4096]);
        self.next_page
    }

    pub fn violations(&self) -> Vec<String> {
        self.violations.try_iter().collect()
    }

    pub fn was_interrupted(&self, patience: Duration) -> bool {
        bareverbs_uverbs::wait_readable(self.interrupt.as_fd(), patience).unwrap()
            && self.interrupt.read().is_ok()
    }

    /// The 64-byte entry `index` of a ring, once it has been written for the first time.
    pub fn await_entry(&self, ring: u64, index: u64) -> Vec<u8> {
        let start = Instant::now();
        while !self.has_entry(ring, index) {
            assert!(start.elapsed() < PATIENCE, "entry {index} has not been written");
            thread::sleep(Duration::from_millis(1));
        }
        self.read(ring + index * 64, 64)
    }

    pub fn has_entry(&self, ring: u64, index: u64) -> bool {
        self.read(ring + index * 64 + 63, 1)[0] & 1 == 0
    }

    /// Rings for a slot with these lengths and chains, and returns it as the device leaves it.
    pub fn submit(&mut self, head: &[u8], command: (u32, u64), reply: (u32, u64)) -> Vec<u8> {
        let parts: [&[u8]; 8] = [
            &[7, 0, 0, 0],
            &command.0.to_be_bytes(),
            &command.1.to_be_bytes(),
            &head[..16],
            &[0; 16],
            &reply.1.to_be_bytes(),
            &reply.0.to_be_bytes(),
            &[0, 0, 0, 1],
        ];
        self.write(COMMAND_QUEUE, &parts.concat());
        self.store(0x18, &1u32.to_be_bytes());
        self.read(COMMAND_QUEUE, 64)
    }

    pub fn run(&mut self, command: &Mailbox) -> Mailbox {
        let (bytes, mut reply) = (command.as_bytes(), command.blank_reply());
        let reply_len = reply.as_bytes().len();
        let blocks = |first: u64| (first..).step_by(1024);
        for (first, data) in [(COMMAND_BLOCKS, bytes), (REPLY_BLOCKS, reply.as_bytes())] {
            for (block, part) in blocks(first).zip(data[16..].chunks(512)) {
                self.write(block, part);
                self.write(block + 560, &(block + 1024).to_be_bytes());
            }
        }
        let slot = self.submit(bytes, (bytes.len() as u32, COMMAND_BLOCKS), (reply_len as u32, REPLY_BLOCKS));
        assert_eq!(slot[63], 0, "{command} was not delivered");
        let (head, rest) = reply.as_mut_bytes().split_at_mut(16);
        head.copy_from_slice(&slot[32..48]);
        blocks(REPLY_BLOCKS)
            .zip(rest.chunks_mut(512))
            .for_each(|(block, part)| self.ram.read_exact_at(part, block).unwrap());
        reply
    }

    pub fn status(&mut self, command: &Mailbox) -> Status {
        Status::new(self.run(command).get(reply::STATUS) as u8)
    }

    /// Runs a command that must succeed, and returns the number in its reply.
    pub fn make(&mut self, command: Mailbox) -> u32 {
        let reply = self.run(&command);
        assert!(!reply.has(reply::STATUS), "{command} -> {reply}");
        reply.get(reply::NUMBER) as u32
    }

    /// The event queue has four entries, and takes every event but those of commands.
    pub fn queues(&mut self) -> Queues {
        let [eq_ring, cq_ring, send_ring, record] = [(); 4].map(|()| self.page());
        self.write(record, &[0; 16]);
        let (uar, domain) =
            (self.make(Mailbox::new(Opcode::ALLOC_UAR)), self.make(Mailbox::new(Opcode::ALLOC_PD)));
        let eq = Mailbox::new(Opcode::CREATE_EQ).with(eq::LOG_EQ_SIZE, 2u8).with(eq::UAR_PAGE, uar);
        let eq = self.make(with_pages(eq.with(eq::EVENT_BITMASK, !(1u64 << 0xa)), &[eq_ring]));
        let cq = Mailbox::new(Opcode::CREATE_CQ).with(cq::LOG_CQ_SIZE, 6u8).with(cq::UAR_PAGE, uar);
        let cq = self.make(with_pages(cq.with(cq::C_EQN, eq).with(cq::DBR_ADDR, record + 8), &[cq_ring]));
        let key = Mailbox::new(Opcode::CREATE_MKEY).with(mkey::PD, domain).with(mkey::QPN, mkey::QPN.max());
        let key = self.make(key.with(mkey::LENGTH64, true).with(mkey::RW, true)) << 8;
        let create = Mailbox::new(Opcode::CREATE_QP)
            .with(qp::PD, domain)
            .with(qp::UAR_PAGE, uar)
            .with(qp::LOG_SQ_SIZE, 4u8)
            .with(qp::RQ_TYPE, 3u8)
            .with(qp::CQN_SND, cq)
            .with(qp::DBR_ADDR, record);
        let qp = self.make(with_pages(create, &[send_ring]));
        self.make(about(Opcode::RST2INIT_QP, qp).with(path::VHCA_PORT_NUM, 1u8).with(qp::RWE, true));
        self.make(
            about(Opcode::INIT2RTR_QP, qp).with(qp::MTU, 5u8).with(qp::REMOTE_QPN, qp).with(path::RLID, 1u8),
        );
        self.make(about(Opcode::RTR2RTS_QP, qp));
        Queues { uar, domain, key, eq, eq_ring, cq, cq_ring, qp, send_ring, record }
    }

    /// Puts a WQE of one block in the ring and the record, and returns it.
    pub fn post(
        &self,
        queues: &Queues,
        counter: u16,
        opcode: wqe::Opcode,
        flags: u8,
        body: &[u8],
    ) -> Vec<u8> {
        let first = u32::from(counter) << 8 | u32::from(opcode.code());
        let second = queues.qp << 8 | (1 + body.len().div_ceil(16) as u32);
        let mut block =
            [&first.to_be_bytes()[..], &second.to_be_bytes(), &[0, 0, 0, flags, 0, 0, 0, 0], body].concat();
        block.resize(64, 0);
        self.write(queues.send_ring + u64::from(counter % 16) * 64, &block);
        self.write(queues.record + 4, &u32::from(counter + 1).to_be_bytes());
        block
    }

    /// Posts a signalled write of eight inline bytes.
    pub fn post_write(&self, queues: &Queues, counter: u16, target: u64, data: &[u8; 8]) -> Vec<u8> {
        let body =
            [&target.to_be_bytes()[..], &queues.key.to_be_bytes(), &[0; 4], &[0x80, 0, 0, 8], data].concat();
        self.post(queues, counter, wqe::Opcode::Write, wqe::flag::COMPLETION, &body)
    }
}
