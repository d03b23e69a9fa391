//! The requester's first half: turning WQEs into packets.

use std::collections::VecDeque;
use std::time::Instant;

use bareverbs_mlx5::WqeCounter;
use bareverbs_mlx5::cqe::Syndrome;
use bareverbs_mlx5::wqe::{self, Control, Opcode, Piece, Wqe};
use bareverbs_uverbs::QpState;
use zerocopy::{FromBytes, IntoBytes};

use super::acknowledge::{Awaits, Sent};
use super::doorbell::WQE_ROOM;
use super::faults::Verdicts;
use super::keys::{Accessor, Keys, Lendable, Place};
use super::loan::{MAX_LOAN_BYTES, MIN_LOAN_BYTES};
use super::packet::{Header, Kind, MAX_PAYLOAD, flag};
use super::qp::Qp;
use super::{Core, Host, LinkId, MAX_MESSAGE_BYTES, Transport, Violation, right};

#[derive(Default)]
pub(super) struct Requester {
    /// The end of what doorbells have announced.
    pub(super) announced: WqeCounter,
    /// The WQE that is sent next, or is being sent.
    pub(super) next: WqeCounter,
    /// How many of its bytes have been sent, once its first packet has.
    pub(super) progress: Option<usize>,
    /// The requests that have been sent whole, and have not completed.
    pub(super) in_flight: VecDeque<Sent>,
    pub(super) reads_in_flight: u8,
    pub(super) link: Option<LinkId>,
    pub(super) attempt: u8,
    /// Whether the peer needs no [`Kind::Hello`] before the next message.
    pub(super) has_greeted: bool,
    /// Whether the peer has ever accepted a message.
    pub(super) is_established: bool,
    pub(super) retries_used: u8,
    pub(super) rnr_retries_used: u8,
    pub(super) pause: Option<Pause>,
    /// Whether it is in its link's list of blocked queue pairs.
    pub(super) is_blocked: bool,
    /// Whether the latest request went express, and its acknowledgement gives this queue pair no turn.
    pub(super) has_unawaited: bool,
    pub(super) signalled_nop: Option<WqeCounter>,
    pub(super) verdicts: Verdicts,
}

/// A wait before the next try.
#[derive(Clone, Copy)]
pub(super) struct Pause {
    /// `None` is for ever.
    pub(super) until: Option<Instant>,
    pub(super) for_receive: bool,
    /// That there is no next try.
    pub(super) then_fail: bool,
}

impl Requester {
    pub(super) fn restart(&mut self) {
        *self = Self { attempt: self.attempt.wrapping_add(1), ..Self::default() };
    }
}

/// Why a WQE has not been sent whole.
pub(super) enum Stop {
    /// Earlier requests must complete first.
    Wait,
    NoRoom(LinkId),
    Unreachable,
    Fail(Syndrome),
    Violate(Violation, Syndrome),
}

impl From<Syndrome> for Stop {
    fn from(syndrome: Syndrome) -> Self {
        Self::Fail(syndrome)
    }
}

impl Qp {
    /// Sends as many of the announced WQEs as can be sent now.
    #[inline(always)]
    pub(super) fn transmit_fresh(&mut self, core: &mut Core<impl Host>) {
        while self.requester.next != self.requester.announced {
            if self.send_express(core).is_none() {
                return self.transmit_in_general(core);
            }
        }
    }

    /// The same, where there is seldom anything to send.
    #[inline(always)]
    pub(super) fn transmit(&mut self, core: &mut Core<impl Host>) {
        #[inline(never)]
        fn out_of_line(qp: &mut Qp, core: &mut Core<impl Host>) {
            qp.transmit_fresh(core);
        }
        if self.requester.next != self.requester.announced {
            out_of_line(self, core);
        }
    }

    #[inline(never)]
    fn transmit_in_general(&mut self, core: &mut Core<impl Host>) {
        if std::mem::take(&mut self.requester.has_unawaited) {
            self.await_unsignalled(core);
        }
        let mut room = core.scratch.take().unwrap_or_else(|| Box::new([0; WQE_ROOM]));
        while self.state == QpState::ReadyToSend
            && self.requester.next != self.requester.announced
            && self.requester.pause.is_none()
            && !self.faults.stalled
        {
            match self.send_next(core, &mut room) {
                Ok(()) => continue,
                Err(Stop::NoRoom(link)) if !std::mem::replace(&mut self.requester.is_blocked, true) => {
                    core.links.get_mut(link).into_iter().for_each(|link| link.blocked.push_back(self.number));
                }
                Err(Stop::Wait | Stop::NoRoom(_)) => {}
                // Requests complete in order, so a failure waits its turn and is then found again.
                Err(_) if !self.requester.in_flight.is_empty() => {}
                Err(Stop::Unreachable) => self.go_back(core, Kind::NoAnswer, 0),
                Err(Stop::Fail(syndrome)) => self.fail_oldest(core, syndrome),
                Err(Stop::Violate(violation, syndrome)) => {
                    core.host.violation(&violation);
                    self.fail_oldest(core, syndrome);
                }
            }
            break;
        }
        core.scratch = Some(room);
        if self.state > QpState::SendQueueDrained {
            self.flush_sends(core);
        }
    }

    #[inline]
    fn send_next(&mut self, core: &mut Core<impl Host>, room: &mut [u8; WQE_ROOM]) -> Result<(), Stop> {
        let counter = self.requester.next;
        let wqe = self.decode(self.fetch(&core.host, counter, room).ok_or(Syndrome::LocalOperation)?)?;
        let (opcode, control) = (wqe.opcode(), wqe.control());
        let len = self.check(core, &wqe)?;
        if self.requester.progress.is_none() {
            let must_wait = match opcode {
                _ if !opcode.carries_data() || self.config.transport == Transport::DcInitiator => {
                    self.requester.in_flight.back().is_some_and(|sent| sent.awaits != Awaits::Nothing)
                }
                _ if control.flags & wqe::flag::FENCE != 0 => self.requester.reads_in_flight > 0,
                _ => {
                    has_response(opcode)
                        && self.requester.reads_in_flight >= self.attributes.read_depth.unwrap_or(0).max(1)
                }
            };
            if must_wait {
                return Err(Stop::Wait);
            }
            if self.faults.any() {
                self.screen_request()?;
            }
            core.host.wqe(self.number, &wqe);
        }
        let awaits = match opcode {
            Opcode::Nop => Awaits::Nothing,
            Opcode::Umr => core.update_key(self.accessor(), &wqe).map(|()| Awaits::Nothing)?,
            _ if self.config.transport.is_datagram() => {
                self.send_datagram(core, &wqe, len).map(|()| Awaits::Nothing)?
            }
            _ => match self.send_message(core, &wqe, len) {
                Err(Stop::Unreachable) if !self.config.transport.is_reliable() => Awaits::Nothing,
                sent => sent?,
            },
        };

        let signalled = control.flags & wqe::flag::COMPLETION != 0
            || self.requester.signalled_nop.take() == Some(counter);
        let (psn, is_done) = (self.attributes.send_psn, awaits == Awaits::Nothing);
        if opcode.carries_data() {
            self.attributes.send_psn = self.psn_after(psn, len as u32);
        }
        let requester = &mut self.requester;
        requester.reads_in_flight += u8::from(has_response(opcode));
        requester.in_flight.push_back(Sent {
            counter,
            opcode,
            signalled,
            len: len as u32,
            psn,
            awaits,
            data: None,
        });
        (requester.next, requester.progress) = (counter.plus(control.blocks()), None);
        if is_done {
            self.retire(core);
        }
        Ok(())
    }

    #[inline]
    fn decode<'a>(&self, bytes: &'a [u8]) -> Result<Wqe<'a>, Stop> {
        let (qp, Requester { next, announced, .. }) = (self.number, &self.requester);
        let (control, _) = Control::ref_from_prefix(bytes).map_err(|_| Syndrome::LocalOperation)?;
        if control.counter() != *next
            || control.qp_number() != qp
            || control.blocks() > announced.since(*next)
        {
            let violation = Violation::WqeIndex {
                qp,
                position: next.get(),
                counter: control.counter().get(),
                stated_qp: control.qp_number(),
                units: control.units(),
                announced: announced.get(),
            };
            return Err(Stop::Violate(violation, Syndrome::LocalOperation));
        }
        Wqe::parse(bytes, self.config.transport.addressing()).map_err(|cause| {
            Stop::Violate(
                Violation::MalformedWqe { qp, counter: next.get(), cause },
                Syndrome::LocalOperation,
            )
        })
    }

    /// Checks that this queue pair can execute the WQE, and returns the length of its data.
    #[inline]
    fn check(&self, core: &Core<impl Host>, wqe: &Wqe<'_>) -> Result<usize, Stop> {
        let (qp, counter, opcode, transport) =
            (self.number, self.requester.next.get(), wqe.opcode(), self.config.transport);
        let unsupported = |reason| {
            Err(Stop::Violate(
                Violation::UnsupportedWqe { qp, counter, opcode, reason },
                Syndrome::LocalOperation,
            ))
        };
        let allowed = match opcode {
            Opcode::Nop => true,
            Opcode::Umr => !transport.is_datagram(),
            Opcode::Send | Opcode::SendWithImmediate => transport != Transport::Local,
            _ if !opcode.carries_data() => return unsupported("the software device does not execute"),
            _ => transport.is_reliable() || transport == Transport::Uc && !has_response(opcode),
        };
        if !allowed {
            return unsupported("its transport does not have");
        }
        let mut len = 0;
        for piece in wqe.pieces() {
            len += match piece {
                Piece::Segment(segment) if segment.is_empty() => {
                    return Err(Stop::Violate(
                        Violation::ZeroLengthSegment { qp, counter },
                        Syndrome::LocalProtection,
                    ));
                }
                Piece::Segment(segment) => segment.len.get() as usize,
                Piece::Inline(_) if has_response(opcode) => return unsupported("cannot have inline data"),
                Piece::Inline(bytes) => bytes.len(),
            };
        }
        if len > MAX_MESSAGE_BYTES as usize || opcode.is_atomic() && len != size_of::<u64>() {
            return Err(Syndrome::LocalLength.into());
        }
        if opcode.is_atomic() && wqe.pieces().count() > 1 {
            return unsupported("takes one data segment");
        }
        if has_response(opcode)
            && self.config.scatter_responses
            && wqe.control().flags & wqe::flag::COMPLETION == 0
            && core.cqs.get(self.config.send_cq).is_some_and(|cq| (1..=cq.data_room()).contains(&len))
        {
            return unsupported("must be signalled, since its response arrives in its CQE");
        }
        // A message of several packets must not begin if it cannot end.
        if len > MAX_PAYLOAD / 2 && self.requester.progress.is_none() && !has_response(opcode) {
            for piece in wqe.pieces() {
                if let Piece::Segment(segment) = piece {
                    let len = segment.len.get() as usize;
                    core.keys
                        .visit(&core.host, self.accessor(), right::LOCAL_READ, segment.into(), len, drop)
                        .ok_or(Syndrome::LocalProtection)?;
                }
            }
        }
        Ok(len)
    }

    /// What every packet of the next WQE says, whatever the transport.
    #[inline(always)]
    pub(super) fn header(&self, kind: Kind, destination: u32, control: &Control, len: usize) -> Header {
        Header {
            destination,
            source: self.number,
            total: len as u32,
            value: control.immediate.get(),
            counter: self.requester.next.get(),
            attempt: self.requester.attempt,
            kind: kind.code(),
            opcode: control.opcode(),
            flags: if control.flags & wqe::flag::SOLICITED != 0 { flag::SOLICITED } else { 0 },
            len: 0,
        }
    }

    /// Sends the rest of a message on a connection.
    #[inline]
    fn send_message(
        &mut self,
        core: &mut Core<impl Host>,
        wqe: &Wqe<'_>,
        len: usize,
    ) -> Result<Awaits, Stop> {
        let (is_dynamic, is_new) =
            (self.config.transport == Transport::DcInitiator, self.requester.progress.is_none());
        let destination =
            wqe.address_vector().map(|vector| vector.qp_number()).or(self.attributes.peer).unwrap_or(0);
        if self.faults.unplugged && is_new {
            return Err(Stop::Unreachable);
        }
        if self.requester.link.is_none() || is_dynamic && !self.requester.has_greeted {
            self.requester.link = core.host.route(destination, &mut core.links);
        }
        let mut header = self.header(Kind::Request, destination, wqe.control(), len);
        header.flags |= match self.config.transport {
            Transport::DcInitiator => flag::DYNAMIC,
            transport if !transport.is_reliable() => flag::UNRELIABLE,
            _ => 0,
        };
        let hello = if self.requester.has_greeted {
            None
        } else {
            Some(self.hello(&core.host, wqe).ok_or(Stop::Unreachable)?)
        };
        let Core { host, keys, links, .. } = core;
        let link = self.requester.link.and_then(|id| links.get_mut(id)).ok_or(Stop::Unreachable)?;
        let no_room = Stop::NoRoom(link.id);
        if let Some(hello) = hello {
            if !link.send_bytes(Header { kind: Kind::Hello.code(), ..header }, hello.as_bytes()) {
                return Err(no_room);
            }
            self.requester.has_greeted = true;
        }

        let remote = wqe.remote().map_or(&[][..], IntoBytes::as_bytes);
        let operands = wqe.atomic().map_or(&[][..], IntoBytes::as_bytes);
        let (carried, by) = (if has_response(wqe.opcode()) { 0 } else { len }, self.accessor());
        while self.requester.progress != Some(carried) {
            let (sent, is_first) = (self.requester.progress.unwrap_or(0), self.requester.progress.is_none());
            let prefix = if is_first { remote.len() + operands.len() } else { 0 };
            header.flags = header.flags & !flag::FIRST | if is_first { flag::FIRST } else { 0 };
            // An unreliable request completes as it leaves, so its memory cannot stay on loan.
            if carried - sent >= MIN_LOAN_BYTES
                && self.config.transport.is_reliable()
                && link.outgoing.accepts_loans()
                && let Some((memory, step)) = lendable(keys, by, wqe, sent)
            {
                if !link.lend(header, &remote[..prefix], memory, step) {
                    return Err(no_room);
                }
                self.requester.progress = Some(sent + step);
                continue;
            }
            let step = (carried - sent).min(MAX_PAYLOAD - prefix);
            let fill = |room: &mut [u8]| {
                if prefix > 0 {
                    room[..remote.len()].copy_from_slice(remote);
                    room[remote.len()..prefix].copy_from_slice(operands);
                }
                gather(keys, host, by, wqe, sent, &mut room[prefix..])
            };
            let Some(filled) = link.send(header, prefix + step, fill) else { return Err(no_room) };
            filled?;
            self.requester.progress = Some(sent + step);
        }

        self.requester.has_greeted = !is_dynamic;
        Ok(if has_response(wqe.opcode()) {
            Awaits::Response { received: 0 }
        } else if self.config.transport.is_reliable() {
            link.await_acknowledgement(self.number);
            Awaits::Acknowledgement { packets: link.packets_sent() }
        } else {
            Awaits::Nothing
        })
    }
}

#[inline]
pub(super) fn has_response(opcode: Opcode) -> bool {
    opcode == Opcode::Read || opcode.is_atomic()
}

/// What can be lent from `offset` within the WQE's data, and its length.
fn lendable(keys: &Keys, by: Accessor, wqe: &Wqe<'_>, mut offset: usize) -> Option<(Lendable, usize)> {
    for piece in wqe.pieces() {
        match (offset.checked_sub(data_len(piece)), piece) {
            (Some(rest), _) => offset = rest,
            (None, Piece::Inline(_)) => break,
            (None, Piece::Segment(segment)) => {
                let (place, len) =
                    (Place::from(segment).plus(offset), (data_len(piece) - offset).min(MAX_LOAN_BYTES));
                return Some((keys.lendable(by, right::LOCAL_READ, place, len)?, len));
            }
        }
    }
    None
}

#[inline]
fn data_len(piece: Piece<'_>) -> usize {
    match piece {
        Piece::Segment(segment) => segment.len.get() as usize,
        Piece::Inline(bytes) => bytes.len(),
    }
}

/// Fills `into` from `offset` within the WQE's data.
#[inline]
pub(super) fn gather(
    keys: &Keys,
    host: &impl Host,
    by: Accessor,
    wqe: &Wqe<'_>,
    mut offset: usize,
    mut into: &mut [u8],
) -> Result<(), Syndrome> {
    for piece in wqe.pieces() {
        let len = data_len(piece);
        let skipped = offset.min(len);
        let (now, later) = into.split_at_mut(into.len().min(len - skipped));
        match piece {
            Piece::Segment(segment) => {
                let place = Place::from(segment).plus(skipped);
                keys.load(host, by, right::LOCAL_READ, place, now).ok_or(Syndrome::LocalProtection)?;
            }
            Piece::Inline(bytes) => now.copy_from_slice(&bytes[skipped..][..now.len()]),
        }
        (offset, into) = (offset - skipped, later);
    }
    Ok(())
}
