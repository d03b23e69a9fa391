//! DEVX: the kernel's part in it, between a program and the firmware interpreter.

use std::collections::BTreeMap;
use std::io;
use std::sync::Weak;

use bareverbs_mlx5::devx::abi::{self, object, other, query_eqn, register_umem};
use bareverbs_mlx5::devx::layout::{command, cq, create_mkey, qp, reply, umem, wq};
use bareverbs_mlx5::devx::{Field, Mailbox, Opcode};
use bareverbs_uverbs::abi::verbs::access;
use bareverbs_uverbs::{Call, page_size};

use super::context::{Context, Entry, Object};
use super::events::Listener;
use super::host::SoftHost;
use super::memory::fault_in;
use super::uar::Uar;
use super::{errno, require};
use crate::engine::Engine;
use crate::firmware::{Kind, Outcome, Registrar};

/// Each device file has a firmware of its own, and so needs only one user context.
const UID: u16 = 1;
const EVENT_QUEUE: u32 = 1;
const HEADER_BYTES: usize = 16;

/// The commands that the kernel passes on without an object, as far as the firmware has them.
#[rustfmt::skip]
const GENERAL: &[Opcode] = &[
    Opcode::NOP, Opcode::QUERY_HCA_CAP, Opcode::QUERY_ADAPTER, Opcode::QUERY_ISSI, Opcode::QUERY_VPORT_STATE,
    Opcode::QUERY_NIC_VPORT_CONTEXT, Opcode::QUERY_HCA_VPORT_CONTEXT, Opcode::QUERY_ROCE_ADDRESS,
];

/// The commands that change an object of this kind, and the one that reads it.
#[rustfmt::skip]
fn commands_of(kind: Kind) -> (&'static [Opcode], Option<Opcode>) {
    match kind {
        Kind::Key => (&[], Some(Opcode::QUERY_MKEY)),
        Kind::Cq => (&[Opcode::MODIFY_CQ], Some(Opcode::QUERY_CQ)),
        Kind::Srq => (&[Opcode::MODIFY_RMP], Some(Opcode::QUERY_RMP)),
        Kind::Dct => (&[Opcode::DRAIN_DCT], Some(Opcode::QUERY_DCT)),
        Kind::Qp => (&[
            Opcode::RST2INIT_QP, Opcode::INIT2INIT_QP, Opcode::INIT2RTR_QP, Opcode::RTR2RTS_QP, Opcode::RTS2RTS_QP,
            Opcode::SQERR2RTS_QP, Opcode::TO_ERR_QP, Opcode::TO_RST_QP,
        ], Some(Opcode::QUERY_QP)),
        Kind::Domain | Kind::Umem | Kind::Uar | Kind::Eq => (&[], None),
    }
}

/// The bits by which the kernel keeps a program from naming bus addresses.
fn forced_bits(kind: Kind) -> &'static [Field] {
    match kind {
        Kind::Key => &[create_mkey::UMEM_VALID],
        Kind::Cq => &[cq::UMEM_VALID, cq::DBR_UMEM_VALID],
        Kind::Srq => &[wq::UMEM_VALID, wq::DBR_UMEM_VALID],
        Kind::Qp => &[qp::UMEM_VALID, qp::DBR_UMEM_VALID],
        _ => &[],
    }
}

impl Context {
    pub(super) fn answer_devx(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        require(self.firmware.is_some())?;
        match call.method() {
            abi::OTHER => {
                let command = mailbox(call, other::CMD_IN, other::CMD_OUT)?;
                require(GENERAL.contains(&command.opcode()))?;
                let (outcome, _) = self.run_command(&command)?;
                deliver(call, other::CMD_OUT, &command, outcome).map(drop)
            }
            abi::QUERY_EQN => {
                require(call.input::<u32>(query_eqn::USER_VEC)? == 0)?;
                call.output(query_eqn::DEV_EQN, &EVENT_QUEUE)
            }
            abi::OBJECT_CREATE => self.create_firmware_object(call),
            abi::OBJECT_MODIFY | abi::OBJECT_QUERY => self.address_firmware_object(call),
            abi::UMEM_REGISTER => self.pin(call),
            _ => errno(libc::EPROTONOSUPPORT),
        }
    }

    fn create_firmware_object(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        call.handle(object::HANDLE)?;
        let mut command = mailbox(call, object::CMD_IN, object::CMD_OUT)?;
        let known = Kind::COMMANDS
            .iter()
            .find(|(kind, create, _)| *create == command.opcode() && *kind != Kind::Umem);
        let Some(&(kind, create, _)) = known else { return errno(libc::EINVAL) };
        if command.as_bytes().len() >= create.command_bytes() {
            forced_bits(kind).iter().for_each(|&bit| command.set(bit, true));
        }
        let (outcome, parents) = self.run_command(&command)?;
        let number = deliver(call, object::CMD_OUT, &command, outcome)?.get(reply::NUMBER) as u32;
        if matches!(kind, Kind::Qp | Kind::Dct) {
            self.node.enter().set_faults(number, self.faults.clone())?;
        }
        call.created(object::HANDLE, self.add(Object::Firmware(kind, number), &parents))
    }

    fn address_firmware_object(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        let command = mailbox(call, object::CMD_IN, object::CMD_OUT)?;
        let Some(&Object::Firmware(kind, number)) = self.get(call.handle(object::HANDLE)?) else {
            return errno(libc::EINVAL);
        };
        let (changes, query) = commands_of(kind);
        let allowed = if call.method() == abi::OBJECT_MODIFY { changes } else { query.as_slice() };
        require(allowed.contains(&command.opcode()) && command.get(command::NUMBER) == u64::from(number))?;
        let (outcome, _) = self.run_command(&command)?;
        deliver(call, object::CMD_OUT, &command, outcome).map(drop)
    }

    /// A bus address is an address of this process, so the list of pages simply counts up.
    fn pin(&mut self, call: &mut Call<'_>) -> io::Result<()> {
        call.handle(register_umem::HANDLE)?;
        let (start, len): (u64, u64) = (call.input(register_umem::ADDR)?, call.input(register_umem::LEN)?);
        require(len != 0 && call.size(register_umem::OUT_ID)? == size_of::<u32>())?;
        // The firmware keeps no rights for pinned memory, so it has to be fit for all.
        if call.constant(register_umem::ACCESS)? & u64::from(access::LOCAL_WRITE) == 0 {
            return errno(libc::EOPNOTSUPP);
        }
        fault_in(start, len, true)?;
        let page = page_size() as u64;
        let pages = start / page..(start + len).div_ceil(page);
        let header = Mailbox::new(Opcode::CREATE_UMEM)
            .with(command::UID, UID)
            .with(umem::LOG_PAGE_SIZE, page.ilog2() - 12)
            .with(umem::PAGE_OFFSET, start % page)
            .with(umem::NUM_OF_MTT, pages.end - pages.start);
        let mut bytes = header.as_bytes().to_vec();
        bytes.extend(pages.flat_map(|index| (index * page).to_be_bytes()));
        let (outcome, _) = self.run_command(&Mailbox::from_bytes(bytes))?;
        let id = outcome.or(errno(libc::ENOMEM))?.get(reply::NUMBER) as u32;
        call.output(register_umem::OUT_ID, &id)?;
        call.created(register_umem::HANDLE, self.add(Object::Firmware(Kind::Umem, id), &[]))
    }

    pub(super) fn is_used_by_firmware(&self, object: &Object) -> bool {
        let &Object::Firmware(kind, number) = object else { return false };
        self.firmware.as_ref().is_some_and(|firmware| firmware.is_used(kind, number))
    }

    pub(super) fn destroy_firmware_object(&mut self, kind: Kind, number: u32) -> io::Result<()> {
        let destroy =
            Kind::COMMANDS.iter().filter(|(other, ..)| *other == kind).map(|&(.., destroy)| destroy);
        for opcode in (kind == Kind::Dct).then_some(Opcode::DRAIN_DCT).into_iter().chain(destroy) {
            let command = Mailbox::new(opcode).with(command::UID, UID).with(command::NUMBER, number);
            self.run_command(&command)?.0.or(errno(libc::EINVAL))?;
        }
        Ok(())
    }

    /// Also returns the handles of the verbs objects that the command has named.
    fn run_command(&mut self, command: &Mailbox) -> io::Result<(Outcome<Mailbox>, Vec<u32>)> {
        let Some(firmware) = &mut self.firmware else { return errno(libc::EINVAL) };
        let mut verbs = VerbsObjects { objects: &self.objects, uars: &self.uars, named: Vec::new() };
        let outcome = firmware.execute(&mut self.node.enter(), &mut verbs, command);
        Ok((outcome, verbs.named))
    }
}

fn mailbox(call: &Call<'_>, input: u16, output: u16) -> io::Result<Mailbox> {
    let (bytes, room) = (call.bytes(input)?, call.size(output)?);
    require(bytes.len().min(room) >= HEADER_BYTES)?;
    Ok(Mailbox::from_bytes(bytes).with_reply_bytes(room).with(command::UID, UID))
}

/// Writes as much of the reply as there is room for. A refusal is a reply too, and then fails the call.
fn deliver(
    call: &mut Call<'_>,
    output: u16,
    command: &Mailbox,
    outcome: Outcome<Mailbox>,
) -> io::Result<Mailbox> {
    let reply = outcome.as_ref().map_or_else(|refusal| refusal.reply_to(command), Mailbox::clone);
    call.output(output, &reply.as_bytes()[..call.size(output)?])?;
    outcome.or(errno(libc::EREMOTEIO))
}

/// What a device file has made without the firmware, and which commands may name all the same.
struct VerbsObjects<'a> {
    objects: &'a BTreeMap<u32, Entry>,
    uars: &'a BTreeMap<u32, Weak<Uar>>,
    named: Vec<u32>,
}

impl Registrar<SoftHost> for VerbsObjects<'_> {
    fn allocate(&mut self, engine: &mut Engine<SoftHost>, kind: Kind) -> Option<u32> {
        if matches!(kind, Kind::Qp | Kind::Dct) {
            let number = engine.host_mut().unused_qp_number().ok()?;
            engine.host_mut().qps.insert(number, Listener::deaf());
            return Some(number);
        }
        loop {
            let number = engine.host_mut().next_number();
            let has_key = engine.key(number).is_ok();
            let host = engine.host_mut();
            if has_key || host.cqs.contains_key(&number) || host.srqs.contains_key(&number) {
                continue;
            }
            match kind {
                Kind::Cq => drop(host.cqs.insert(number, (Listener::deaf(), None))),
                Kind::Srq => drop(host.srqs.insert(number, Listener::deaf())),
                _ => {}
            }
            return Some(number);
        }
    }

    fn release(&mut self, engine: &mut Engine<SoftHost>, kind: Kind, number: u32) {
        let host = engine.host_mut();
        match kind {
            Kind::Qp | Kind::Dct => drop(host.qps.remove(&number)),
            Kind::Cq => drop(host.cqs.remove(&number)),
            Kind::Srq => drop(host.srqs.remove(&number)),
            _ => {}
        }
    }

    fn lends(&mut self, kind: Kind, wanted: u32) -> bool {
        let is_it = |object: &Object| match (kind, object) {
            (Kind::Domain, Object::Domain(number))
            | (Kind::Cq, Object::Cq { number, .. })
            | (Kind::Srq, Object::Srq(number)) => *number == wanted,
            _ => false,
        };
        match kind {
            Kind::Eq => wanted == EVENT_QUEUE,
            Kind::Uar => self.uars.get(&wanted).is_some_and(|uar| uar.strong_count() > 0),
            _ => {
                let handle =
                    self.objects.iter().find(|(_, entry)| is_it(&entry.object)).map(|(&handle, _)| handle);
                self.named.extend(handle);
                handle.is_some()
            }
        }
    }
}
