//! A queue pair's attributes, and its moves from state to state.

use bareverbs_mlx5::WqeCounter;
use bareverbs_mlx5::cqe::Syndrome;
use bareverbs_uverbs::{Mtu, QpState};

use super::qp::Qp;
use super::responder::Responder;
use super::{Core, Event, Host, Path, QpEvent, Transport, Violation};

macro_rules! attributes {
    ($($(#[$doc:meta])* $field:ident: $type:ty,)*) => {
        /// The attributes of a queue pair that bear on the engine. A change leaves those that are `None` alone.
        #[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
        pub struct QpAttributes {
            $($(#[$doc])* pub $field: Option<$type>,)*
        }

        impl QpAttributes {
            fn update(&mut self, change: &Self) {
                $(self.$field = change.$field.or(self.$field);)*
            }
        }
    };
}

attributes! {
    /// The port.
    port: u8,
    /// The slot of the partition key.
    pkey_index: u16,
    /// The remote [`right`](super::right)s that it grants.
    rights: u8,
    /// The key that datagrams to it must carry.
    qkey: u32,
    /// The way to the peer.
    path: Path,
    /// The largest packet.
    mtu: Mtu,
    /// The peer's number.
    peer: u32,
    /// The PSN that it expects next.
    receive_psn: u32,
    /// How many reads and atomics it serves at once.
    responder_depth: u8,
    /// The code of the delay that it asks for when it has no receive.
    rnr_timer: u8,
    /// The PSN that it sends next.
    send_psn: u32,
    /// The code of the time after which it sends again.
    ack_timeout: u8,
    /// How often it sends again.
    retries: u8,
    /// How often it repeats a message that found no receive. 7 means for ever.
    rnr_retries: u8,
    /// How many reads and atomics it has in flight at most.
    read_depth: u8,
}

impl QpAttributes {
    /// The first attribute that a move forward to `state` needs, and that this change lacks.
    fn missing_for(&self, state: QpState, transport: Transport) -> Option<&'static str> {
        use QpState::{Init, ReadyToReceive as Rtr, ReadyToSend as Rts};
        use Transport::{DcInitiator, DcTarget, Rc, Uc, Ud};
        let needs: [(_, &[Transport], _, _); 15] = [
            (Init, &[Rc, Uc, Ud, DcInitiator, DcTarget], self.port.is_some(), "port"),
            (Init, &[Rc, Uc, Ud, DcInitiator, DcTarget], self.pkey_index.is_some(), "P_Key index"),
            (Init, &[Rc, Uc, DcTarget], self.rights.is_some(), "access flags"),
            (Init, &[Ud], self.qkey.is_some(), "Q_Key"),
            (Rtr, &[Rc, Uc], self.path.is_some(), "path"),
            (Rtr, &[Rc, Uc, DcInitiator, DcTarget], self.mtu.is_some(), "path MTU"),
            (Rtr, &[Rc, Uc], self.peer.is_some(), "destination"),
            (Rtr, &[Rc, Uc], self.receive_psn.is_some(), "receive PSN"),
            (Rtr, &[Rc], self.responder_depth.is_some(), "responder depth"),
            (Rtr, &[Rc, DcTarget], self.rnr_timer.is_some(), "RNR timer"),
            (Rts, &[Rc, Uc, Ud, DcInitiator], self.send_psn.is_some(), "send PSN"),
            (Rts, &[Rc, DcInitiator], self.ack_timeout.is_some(), "timeout"),
            (Rts, &[Rc, DcInitiator], self.retries.is_some(), "retry count"),
            (Rts, &[Rc, DcInitiator], self.rnr_retries.is_some(), "RNR retry count"),
            (Rts, &[Rc, DcInitiator], self.read_depth.is_some(), "read depth"),
        ];
        let missing = needs
            .iter()
            .find(|(at, transports, given, _)| *at == state && transports.contains(&transport) && !given);
        missing.map(|&(.., name)| name)
    }
}

impl Qp {
    pub(super) fn modify(
        &mut self,
        core: &mut Core<impl Host>,
        to: QpState,
        change: &QpAttributes,
    ) -> Result<(), Violation> {
        use QpState::*;
        let (qp, from, transport) = (self.number, self.state, self.config.transport);
        let illegal = Violation::IllegalTransition { qp, from, to };
        match (from, to) {
            (_, Reset) => self.reset(core),
            (Reset, Error) => return Err(illegal),
            (_, Error) => self.fail(core),
            (_, ReadyToSend) if transport == Transport::DcTarget => return Err(illegal),
            (Reset, Init) | (Init, ReadyToReceive) | (ReadyToReceive, ReadyToSend) => {
                if let Some(attribute) = change.missing_for(to, transport) {
                    return Err(Violation::MissingAttribute { qp, to, attribute });
                }
            }
            (Init, Init) | (ReadyToSend | SendQueueError, ReadyToSend) => {}
            _ => return Err(illegal),
        }
        if !matches!(to, Reset | Error) {
            self.attributes.update(change);
            self.state = to;
            // An unreliable peer greets only once, perhaps too early, and a card would still take its later messages.
            if (transport, to) == (Transport::Uc, ReadyToReceive) {
                self.responder.connection.longest_message = u32::MAX;
            }
        }
        Ok(())
    }

    /// Forgets every request without completing it.
    pub(super) fn reset(&mut self, core: &mut Core<impl Host>) {
        [false, true].into_iter().for_each(|responses| core.links.recall_qp(self.number, responses));
        self.requester.restart();
        self.abandon_arrivals(core, false);
        (self.responder, self.received) = (Responder::default(), WqeCounter::default());
        (self.state, self.attributes, self.life) =
            (QpState::Reset, QpAttributes::default(), self.life.wrapping_add(1));
    }

    /// Enters the error state, in which every request is flushed.
    pub(super) fn fail(&mut self, core: &mut Core<impl Host>) {
        if std::mem::replace(&mut self.state, QpState::Error) == QpState::Error {
            return;
        }
        self.flush_sends(core);
        self.abandon_arrivals(core, true);
        self.flush_receives(core);
        if self.config.srq().is_some() {
            core.host.event(Event::Qp(self.number, QpEvent::LastWqeReached));
        }
        core.keep_time_for(self);
    }

    /// Gives up the messages that have begun to arrive. A shared queue's receives are always given back,
    /// since they outlive the queue pair.
    fn abandon_arrivals(&mut self, core: &mut Core<impl Host>, flush: bool) {
        for receive in self.responder.take_held_receives() {
            if flush || self.config.srq().is_some() {
                self.fail_receive(core, receive, Syndrome::Flushed);
            }
        }
    }
}
