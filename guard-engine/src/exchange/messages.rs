//! An exchange that has become a WebSocket.
//!
//! Each message of the server is an event, and each of the client a request. The limits are for one
//! message, and each *turn*, which is a reply with the messages that led to it, has its own record.

use std::sync::Arc;
use std::time::Instant;

use super::delivery::Traffic;
use super::record::End;
use super::{Context, Ending, Exchange, ID_HEADER, Phase, ResponseHead};
use crate::dialect::Event;
use crate::error::{ClientFault, Interrupt, Stop};
use crate::gate::{Gate, GateReport, Media, ReplyContext};
use crate::policy::Limits;
use crate::request::{Draft, Screening};
use crate::wire::frames::Framing;
use crate::wire::websocket::{self, TEXT};

pub(super) struct Messaging {
    pub(super) gate: Gate,
    /// The client's message that is being judged.
    screening: Option<Screening>,
    /// The prompt is checked again once it has this many messages, or its reply begins.
    next_check: usize,
    /// The server has sent its close frame.
    pub(super) is_closing: bool,
}

/// What a WebSocket's front must send, besides an exchange's other outputs.
pub(crate) enum Message<'a> {
    /// This is the payload of the client's last message, as the server may have it.
    ToServer(&'a [u8]),
    /// This is an opcode, and then a payload.
    ToClient(&'a [u8]),
}

impl Messaging {
    pub(super) fn is_screening(&self) -> bool {
        self.screening.is_some()
    }
}

impl Exchange {
    /// The server has agreed to the WebSocket that the request has asked for.
    pub(crate) fn upgrade(&mut self, head: ResponseHead<'_>, now: Instant) {
        self.step(now, |exchange, now| {
            if let Phase::Reply(_) = exchange.phase
                && let Phase::Reply(reply) = std::mem::replace(&mut exchange.phase, Phase::Ended)
            {
                let mut gate = reply.gate;
                gate.begin(Media::Events(Framing::Message), false);
                let messaging =
                    Messaging { gate, screening: None, next_check: 0, is_closing: false };
                exchange.phase = Phase::Messaging(Box::new(messaging));
                let head = exchange.client_head(head, &[ID_HEADER]);
                exchange.delivery.withhold_head(head, now);
                exchange.delivery.traffic = FRESH_TURN;
            }
            Ok(())
        });
    }

    /// Takes a payload. The next may follow once the exchange is not [screening](Self::is_screening).
    pub(crate) fn handle_client_message(&mut self, payload: &[u8], now: Instant) {
        self.step(now, |exchange, now| {
            let Phase::Messaging(messaging) = &mut exchange.phase else { return Ok(()) };
            let Context { host, policy, waker, .. } = &exchange.context;
            // The message is judged alone, and only then joins the conversation.
            let mut info = exchange.request.clone();
            info.inspected.conversation = Arc::default();
            let screening =
                messaging.screening.insert(Screening::new(host, policy, waker, info, None, None));
            let pushed = screening.push(payload);
            screening.finish();
            match exchange
                .context
                .admit(&exchange.request.caller, now)
                .map_err(Stop::from)
                .and(pushed)
            {
                Ok(()) => return exchange.screen_message(now),
                Err(stop) => exchange.stop(&stop, now),
            }
            Ok(())
        });
    }

    /// Takes an opcode with its payload.
    pub(crate) fn handle_server_message(&mut self, message: &[u8], now: Instant) {
        self.step(now, |exchange, now| {
            let Phase::Messaging(messaging) = &mut exchange.phase else { return Ok(()) };
            if exchange.delivery.is_relayed {
                exchange.delivery.send_message(message);
            }
            messaging.gate.push(message, now, &mut |message| {
                exchange.delivery.release_message(&message, now)
            })?;
            exchange.end_turn_if_done(now)
        });
    }

    /// The server has sent its close frame, and no message may follow.
    pub(crate) fn handle_server_close(&mut self, now: Instant) {
        self.step(now, |exchange, now| {
            let Phase::Messaging(messaging) = &mut exchange.phase else { return Ok(()) };
            messaging.is_closing = true;
            messaging
                .gate
                .finish(true, now, &mut |message| exchange.delivery.release_message(&message, now))
        });
    }

    pub(crate) fn drain_messages(&mut self, mut each: impl FnMut(Message<'_>)) {
        if let Some(payload) = self.screened_message.take() {
            each(Message::ToServer(&payload));
        }
        self.delivery.drain_messages(|message| each(Message::ToClient(message)));
    }

    /// Whether the server has closed, and all that it sent before has left.
    pub(crate) fn has_delivered_all(&self) -> bool {
        matches!(&self.phase, Phase::Messaging(messaging) if messaging.is_closing && messaging.gate.is_done())
    }

    /// Whether a rule matches in a text that is no message, such as the reason in a close frame.
    pub(crate) fn would_mask(&self, text: &[u8]) -> bool {
        !self.delivery.is_relayed && self.request.inspected.profile.would_change(text)
    }

    pub(crate) fn limits(&self) -> Limits {
        self.request.limits
    }

    pub(super) fn advance_messages(&mut self, now: Instant) -> Result<(), Interrupt> {
        self.screen_message(now)?;
        let Phase::Messaging(messaging) = &mut self.phase else { return Ok(()) };
        messaging.gate.poll(now, &mut |message| self.delivery.release_message(&message, now))?;
        self.end_turn_if_done(now)
    }

    /// Whether this is a WebSocket on which nothing has happened since the last record.
    pub(super) fn is_between_turns(&self) -> bool {
        let Traffic { asked_at, released, .. } = self.delivery.traffic;
        let is_unused = |messaging: &Messaging| {
            asked_at.is_none() && released == 0 && messaging.gate.stuck_since().is_none()
        };
        matches!(&self.phase, Phase::Messaging(messaging) if is_unused(messaging))
    }

    /// Ends the WebSocket for a fault of its client.
    pub(super) fn refuse_socket(&mut self, fault: &ClientFault, now: Instant) {
        self.tell(fault);
        self.send_close(match fault {
            ClientFault::TooLarge(_) => TOO_BIG,
            ClientFault::Framing(_) => PROTOCOL_ERROR,
            _ => POLICY_VIOLATION,
        });
        self.outputs.push_back(super::Output::CancelRequest);
        self.finish(End::Refused(fault), Ending::Complete, now);
    }

    pub(super) fn close_socket<'a>(
        &mut self,
        events: impl Iterator<Item = &'a Event>,
        interrupt: &Interrupt,
    ) {
        for event in events {
            self.send_event(event);
        }
        self.send_close(if interrupt.is_refusal() { NORMAL } else { SERVER_ERROR });
    }

    fn screen_message(&mut self, now: Instant) -> Result<(), Interrupt> {
        let Phase::Messaging(messaging) = &mut self.phase else { return Ok(()) };
        let Some(screening) = &mut messaging.screening else { return Ok(()) };
        let result = screening.poll(&self.context.policy, now);
        if matches!(result, Ok(false)) {
            return Ok(());
        }
        let draft = messaging.screening.take().and_then(Screening::into_draft);
        if self.delivery.is_relayed {
            return self.relay_message(result.map(drop), draft, now);
        }
        // A reload, or a message that names another model, may have brought flows in.
        let has_flows =
            draft.as_ref().is_some_and(|draft| draft.info.inspected.profile.flows.is_some());
        match (result, draft) {
            (Err(Stop::Interrupted(interrupt)), _) => return Err(interrupt),
            _ if has_flows => self.refuse_socket(&ClientFault::FlowsOnSocket, now),
            (Err(Stop::Refused(fault)), draft) => self.refuse_message(&fault, draft, now),
            (Ok(_), Some(draft)) => self.accept_message(*draft, now)?,
            (Ok(_), None) => {}
        }
        Ok(())
    }

    /// Lets a message of a scope in monitor mode pass as it came.
    fn relay_message(
        &mut self,
        result: Result<(), Stop>,
        draft: Option<Box<Draft>>,
        now: Instant,
    ) -> Result<(), Interrupt> {
        match (result, draft.filter(|draft| draft.info.inspected.profile.is_monitored)) {
            (Err(stop), _) if !stop.is_of_scope() => self.stop(&stop, now),
            (_, None) => self.refuse_socket(&ClientFault::LeavesMonitorMode, now),
            (result, Some(mut draft)) => {
                if let (Err(stop), Some(watch)) = (result, &self.context.watch) {
                    watch.note(stop);
                }
                draft.undo_edits();
                self.accept_message(*draft, now)?;
            }
        }
        Ok(())
    }

    /// Only this message is refused, and the WebSocket goes on.
    fn refuse_message(&mut self, fault: &ClientFault, draft: Option<Box<Draft>>, now: Instant) {
        self.tell(fault);
        let before = self.request.inspected.clone();
        if let Some(draft) = draft {
            self.request.inspected = draft.info.inspected;
        }
        self.record((GateReport::default(), Traffic::default()), End::Refused(fault), now);
        self.request.inspected = before;
    }

    fn accept_message(
        &mut self,
        Draft { info, body, .. }: Draft,
        now: Instant,
    ) -> Result<(), Interrupt> {
        let Phase::Messaging(messaging) = &mut self.phase else { return Ok(()) };
        let earlier = std::mem::replace(&mut self.request.inspected, info.inspected);
        let inspected = &mut self.request.inspected;
        let more = std::mem::replace(&mut inspected.conversation, earlier.conversation);
        let is_new = more.adds_to(&inspected.conversation);
        let is_first = more.is_known && !inspected.conversation.is_known;
        if is_new || is_first || !Arc::ptr_eq(&inspected.profile, &earlier.profile) {
            let has_new_prompt = is_new || messaging.gate.context().has_new_prompt;
            messaging.gate.forget_conversation();
            Arc::make_mut(&mut inspected.conversation).extend(Arc::unwrap_or_clone(more));
            // A check reads the whole prompt, so asking at each of many items would be quadratic.
            let turns = inspected.conversation.turns.len();
            let defers_prompt = turns < messaging.next_check;
            if !defers_prompt {
                messaging.next_check = turns + turns / 8;
            }
            let context = self.context.for_reply(&self.request, has_new_prompt);
            messaging.gate.revise(ReplyContext { defers_prompt, ..context }, now)?;
            messaging
                .gate
                .poll(now, &mut |message| self.delivery.release_message(&message, now))?;
        }
        self.delivery.traffic.asked_at.get_or_insert(now);
        self.screened_message = Some(body);
        Ok(())
    }

    fn end_turn_if_done(&mut self, now: Instant) -> Result<(), Interrupt> {
        let is_done =
            |messaging: &Messaging| !messaging.is_closing && messaging.gate.is_between_replies();
        if !matches!(&self.phase, Phase::Messaging(messaging) if is_done(messaging)) {
            return Ok(());
        }
        self.record(self.report(), End::Complete, now);
        self.delivery.traffic = FRESH_TURN;
        self.request.began = now;
        self.context.watch = self.context.watch.take().map(|_| Arc::default());
        self.request.inspected.findings.clear();
        Arc::make_mut(&mut self.request.inspected.conversation).forget_prompt();
        let Phase::Messaging(messaging) = &mut self.phase else { return Ok(()) };
        messaging.next_check = 0;
        messaging.gate.renew(self.context.for_reply(&self.request, false), now)
    }

    fn tell(&mut self, fault: &ClientFault) {
        let message = fault.message(self.profile());
        if let Some(event) = self.gate().and_then(|gate| gate.error(&message)) {
            self.send_event(&event);
        }
    }

    fn send_event(&mut self, event: &Event) {
        self.delivery.send_message(&[&[TEXT], event.data.as_bytes()].concat());
    }

    fn send_close(&mut self, code: u16) {
        self.delivery.send_message(&[&[websocket::CLOSE], &code.to_be_bytes()[..]].concat());
    }
}

const FRESH_TURN: Traffic = Traffic {
    asked_at: None,
    first_byte_at: None,
    first_release_at: None,
    status: Some(101),
    released: 0,
};

const NORMAL: u16 = 1000;
const PROTOCOL_ERROR: u16 = 1002;
const POLICY_VIOLATION: u16 = 1008;
const TOO_BIG: u16 = 1009;
const SERVER_ERROR: u16 = 1011;
