//! The ways in which an exchange ends. Each writes its record.

use std::time::Instant;

use super::delivery::Traffic;
use super::record::{End, Record};
use super::{Ending, Exchange, Output, Phase};
use crate::error::{Breach, ClientFault, Interrupt, ServerFault, Stop};
use crate::gate::{Gate, GateReport};

impl Exchange {
    /// The client is gone. The server's request is cancelled, and no [`Output::End`] follows.
    pub fn handle_client_end(&mut self, now: Instant) {
        let end = match &self.phase {
            Phase::Ended => return,
            Phase::Messaging(_) if self.has_delivered_all() => End::Complete,
            // Clients hang up at a stream's last event, without waiting for the body's end.
            Phase::Reply(reply) if reply.gate.is_between_replies() => End::Complete,
            _ => End::ClientLeft,
        };
        self.cancel_request();
        self.close(end, now);
    }

    /// Ends it for something that its front has found wrong with the client.
    pub(crate) fn refuse(&mut self, fault: ClientFault, now: Instant) {
        self.stop(&fault.into(), now);
    }

    /// Ends it for something that its front has found wrong with the server.
    pub(crate) fn fail(&mut self, fault: ServerFault, now: Instant) {
        self.step(now, |_, _| Err(fault.into()));
    }

    /// Records that the server has hung up unasked, and leaves it to the front to tell the client.
    pub(crate) fn fail_silently(&mut self, now: Instant) {
        self.close(End::Interrupted(&ServerFault::Died.into()), now);
    }

    /// Ends it for a fault of either side.
    pub(crate) fn stop(&mut self, stop: &Stop, now: Instant) {
        match (&self.phase, stop) {
            (Phase::Ended, _) => {}
            (Phase::Messaging(_), Stop::Refused(fault)) => self.refuse_socket(fault, now),
            // The reply is under way, so a status can no longer be sent.
            (Phase::Reply(_), Stop::Refused(fault))
                if self.delivery.traffic.first_byte_at.is_some() && !self.request.is_grpc() =>
            {
                self.cancel_request();
                self.finish(End::Refused(fault), Ending::Reset, now);
            }
            (Phase::Reply(_) | Phase::Messaging(_), Stop::Interrupted(interrupt)) => {
                self.interrupt(interrupt, now)
            }
            _ => self.turn_away(stop, now),
        }
    }

    /// Answers a request that the server is not to have, or not all of.
    pub(super) fn turn_away(&mut self, stop: &Stop, now: Instant) {
        self.cancel_request();
        self.adopt_screened_info();
        self.answer(stop, now);
        self.finish(stop.into(), Ending::Complete, now);
    }

    /// Every interrupt goes this way: it cancels the request, tells the client as well as can still
    /// be done, and writes the record.
    #[cold]
    pub(super) fn interrupt(&mut self, interrupt: &Interrupt, now: Instant) {
        let Some(gate) = self.gate() else {
            return self.stop(&interrupt.clone().into(), now);
        };
        // Generation stops before time goes into the ending and the record.
        if let Some(canceller) = &self.context.canceller
            && matches!(self.phase, Phase::Reply(_))
            && !self.context.is_dry_run
        {
            canceller.wake_by_ref();
        }
        let resets = interrupt.resets(&gate.context().policy);
        // The server's bytes may have left up to the middle of an event.
        let is_mid_body = self.delivery.is_relayed && matches!(self.phase, Phase::Reply(_));
        let events = gate.ending(interrupt, self.request.wants_rollback).filter(|_| !is_mid_body);
        let framing = gate.framing();
        self.cancel_request();
        let ending = match &self.phase {
            _ if resets => Ending::Reset,
            _ if self.request.is_grpc() => {
                self.answer(&interrupt.clone().into(), now);
                Ending::Complete
            }
            Phase::Reply(reply) if !self.delivery.has_begun() => {
                match (reply.status.filter(|&status| status >= 400), interrupt.speech()) {
                    (Some(status), Some(words)) => self.reword_error(status, words, now),
                    _ => self.answer(&interrupt.clone().into(), now),
                }
                Ending::Complete
            }
            Phase::Reply(_) => {
                for event in events.iter().flatten() {
                    self.delivery.send(event.framed(framing).as_bytes(), now);
                }
                if events.is_some() && interrupt.is_refusal() {
                    Ending::Complete
                } else {
                    Ending::Truncated
                }
            }
            _ => {
                self.close_socket(events.iter().flatten(), interrupt);
                Ending::Complete
            }
        };
        self.finish(End::Interrupted(interrupt), ending, now);
    }

    pub(super) fn finish(&mut self, end: End<'_>, ending: Ending, now: Instant) {
        self.close(end, now);
        self.delivery.end(ending);
    }

    pub(super) fn report(&self) -> (GateReport, Traffic) {
        (self.gate().map(Gate::report).unwrap_or_default(), self.delivery.traffic)
    }

    /// Writes a record. A refusal for its content also counts against the caller.
    pub(super) fn record(&mut self, report: (GateReport, Traffic), end: End<'_>, now: Instant) {
        let is_offence = match end {
            End::Refused(fault) => matches!(fault, ClientFault::Filtered(_)),
            End::Interrupted(Interrupt::Decided(decision)) => decision.refuses,
            End::Interrupted(interrupt) => {
                matches!(
                    interrupt,
                    Interrupt::Rule(_)
                        | Interrupt::Check(_)
                        | Interrupt::Breach(Breach::PromptLeak)
                )
            }
            End::Complete | End::ClientLeft | End::Open => false,
        };
        let policy = &self.context.policy;
        if is_offence && self.context.watch.is_none() {
            // Any other refusal tells the SDK not to try again.
            let is_reset = matches!(end, End::Interrupted(interrupt) if interrupt.resets(policy));
            let attempt = self.request.attempt.filter(|_| is_reset);
            self.context.host.quarantine.note_offence(
                &policy.quarantine,
                &self.request.caller,
                attempt,
                now,
            );
        }
        let record = Record::new(&self.context, &self.request, report, end, now);
        self.outputs.push_back(Output::Record(Box::new(record)));
    }

    fn close(&mut self, end: End<'_>, now: Instant) {
        self.adopt_screened_info();
        // Each of a WebSocket's replies has had its record.
        let is_quiet = matches!(end, End::Complete | End::ClientLeft);
        let would_have_stopped = self.context.watch.as_ref().is_some_and(|it| it.stop().is_some());
        if !(is_quiet && self.is_between_turns()) || would_have_stopped {
            self.record(self.report(), end, now);
        }
        self.phase = Phase::Ended;
        self.memory.resize(self.delivery.memory());
    }

    fn cancel_request(&mut self) {
        if self.gate().is_some() {
            self.outputs.push_back(Output::CancelRequest);
        }
    }

    /// The record and the answer need what the screening has learnt, such as the model.
    fn adopt_screened_info(&mut self) {
        if let Phase::Intake(intake) = &self.phase
            && let Some(info) = intake.screening.info()
        {
            self.request = info.clone();
        }
    }
}
