//! A responder's answers, which leave in the order of their requests.

use bareverbs_mlx5::cqe::Syndrome;

use super::keys::Place;
use super::loan::{MAX_LOAN_BYTES, MIN_LOAN_BYTES};
use super::packet::{Header, Kind, MAX_PAYLOAD, flag};
use super::{Core, Engine, Host, LinkId, right};

/// More unsent answers than any honest peer can cause.
const MAX_REPLIES: usize = 1 << 21;

pub(super) enum Reply {
    /// A refusal, or a [`Kind::Resume`].
    Notice(Header),
    Atomic {
        header: Header,
        old: u64,
    },
    /// The memory is read as the fragments leave or arrive, so a later write can overtake it, as on a card.
    Read {
        header: Header,
        life: u32,
        from: Place,
        left: usize,
    },
}

impl<H: Host> Core<H> {
    pub(super) fn queue_reply(&mut self, link: LinkId, reply: Reply) {
        if let Some(link) = self.links.get_mut(link) {
            link.unsent_refusals += usize::from(matches!(reply, Reply::Notice(_)));
            link.is_corrupt |= link.replies.len() >= MAX_REPLIES;
            link.replies.push_back(reply);
        }
    }

    /// Tells a reliable requester that a packet has not been executed.
    pub(super) fn refuse_packet(&mut self, link: LinkId, header: &Header, kind: Kind, value: u8) {
        if !header.has(flag::UNRELIABLE) {
            self.queue_reply(link, Reply::Notice(header.answer(kind, value)));
        }
    }
}

impl<H: Host> Engine<H> {
    /// Sends the answers of the link at `index`, as far as there is room. Returns whether any packet left.
    #[inline(never)]
    pub(super) fn send_replies(&mut self, index: usize) -> bool {
        let Core { host, keys, links, .. } = &mut self.core;
        let link = &mut links.all[index];
        let before = link.packets_sent();
        while let Some(mut reply) = link.replies.pop_front() {
            let (has_left, is_finished) = match &mut reply {
                Reply::Notice(header) => (link.send_bytes(*header, &[]), true),
                Reply::Atomic { header, old } => (link.send_bytes(*header, &old.to_ne_bytes()), true),
                Reply::Read { header, life, from, left } => {
                    let qp = self.qps.get(header.source).filter(|qp| qp.life == *life);
                    let loan = qp
                        .filter(|_| *left >= MIN_LOAN_BYTES && link.outgoing.accepts_loans())
                        .and_then(|qp| keys.lendable(qp.accessor(), right::REMOTE_READ, *from, *left));
                    let step = (*left).min(if loan.is_some() { MAX_LOAN_BYTES } else { MAX_PAYLOAD });
                    let fill = |room: &mut [u8]| {
                        let by = qp.ok_or((Kind::NoAnswer, 0))?.accessor();
                        keys.load(host, by, right::REMOTE_READ, *from, room)
                            .ok_or((Kind::Failed, Syndrome::RemoteAccess.code()))
                    };
                    let sent = match loan {
                        Some(memory) => link.lend(*header, &[], memory, step).then_some(Ok(())),
                        None => link.send(*header, step, fill),
                    };
                    match sent {
                        None => (false, false),
                        Some(Ok(())) => {
                            (*from, *left) = (from.plus(step), *left - step);
                            (true, *left == 0)
                        }
                        Some(Err((kind, value))) => {
                            reply =
                                Reply::Notice(Header { kind: kind.code(), value: value.into(), ..*header });
                            link.unsent_refusals += 1;
                            (true, false)
                        }
                    }
                }
            };
            if !has_left || !is_finished {
                link.replies.push_front(reply);
            } else if matches!(reply, Reply::Notice(_)) {
                link.unsent_refusals -= 1;
                link.publish_progress();
            }
            if !has_left {
                break;
            }
        }
        link.packets_sent() != before
    }
}
