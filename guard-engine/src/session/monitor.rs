//! Finds out what would happen on a connection whose bytes pass untouched.
//!
//! Each request and its reply are copied to a session of their own, whose output goes nowhere.
//! So a would-be refusal does not end the watch on the requests after it.

use std::collections::VecDeque;
use std::time::Instant;

use super::context::Context;
use super::{Record, ServerEnd, Session};
use crate::wire::body::{BodyLength, BodyReader};
use crate::wire::http::{HeadBuffer, Headers, MAX_HEADERS};

#[derive(Default)]
pub(super) struct Monitor {
    requests: Cutter,
    replies: Cutter,
    /// Whose replies have not ended, each with whether it asked for a head alone.
    asking: VecDeque<(Session, bool)>,
    /// Whose replies have ended, and whose checks have not.
    finishing: Vec<Session>,
    in_request: bool,
    /// Messages can no longer be told apart, so all goes to the last session.
    is_raw: bool,
}

/// Finds where one message ends.
#[derive(Default)]
struct Cutter {
    head: HeadBuffer,
    body: Option<BodyReader>,
}

enum Cut {
    Partial,
    Whole,
    Lost,
}

impl Monitor {
    pub(super) fn push_client(&mut self, context: &Context, mut input: &[u8], now: Instant) {
        while !input.is_empty() {
            if !self.is_raw && !std::mem::replace(&mut self.in_request, true) {
                let mut context = context.clone();
                context.is_dry_run = true;
                self.asking.push_back((Session::of(context, now), false));
                self.is_raw = self.asking.len() > MAX_PIPELINED;
            }
            let (all, mut is_head) = (input, false);
            match self
                .requests
                .cut(&mut input, self.is_raw, |head| request_length(head, &mut is_head))
            {
                Cut::Partial => {}
                Cut::Whole => self.in_request = false,
                Cut::Lost => self.is_raw = true,
            }
            if let Some((shadow, asks_for_head)) = self.asking.back_mut() {
                *asks_for_head |= is_head;
                shadow.handle_client(&all[..all.len() - input.len()], now);
            }
        }
    }

    pub(super) fn push_server(&mut self, mut input: &[u8], now: Instant) {
        while let Some((shadow, is_head)) = self.asking.front_mut().filter(|_| !input.is_empty()) {
            let (all, mut status) = (input, 200);
            let cut = self
                .replies
                .cut(&mut input, self.is_raw, |head| reply_length(head, *is_head, &mut status));
            shadow.handle_server(&all[..all.len() - input.len()], now);
            match cut {
                Cut::Whole if status >= 200 => {
                    self.finishing.extend(self.asking.pop_front().map(|(shadow, _)| shadow))
                }
                Cut::Whole => self.is_raw = status == 101,
                Cut::Lost => self.is_raw = true,
                Cut::Partial => {}
            }
        }
    }

    pub(super) fn server_ended(&mut self, end: ServerEnd, now: Instant) {
        self.shadows().for_each(|shadow| shadow.handle_server_end(end, now));
    }

    pub(super) fn client_ended(&mut self, now: Instant) {
        self.shadows().for_each(|shadow| shadow.handle_client_end(now));
    }

    pub(super) fn poll(&mut self, now: Instant) {
        self.shadows().for_each(|shadow| shadow.handle_wake(now));
    }

    /// Keeps the sessions' records, and throws the rest of their output away.
    pub(super) fn drain(&mut self, records: &mut VecDeque<Record>, now: Instant) {
        for shadow in self.shadows() {
            shadow.poll_client(&mut Vec::new(), now);
            shadow.poll_server(&mut Vec::new());
            shadow.commands.clear();
            records.append(&mut shadow.records);
        }
        self.finishing.retain(Session::is_exchanging);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.asking
            .iter()
            .map(|(shadow, _)| shadow)
            .chain(&self.finishing)
            .filter_map(Session::deadline)
            .min()
    }

    /// Whether the client's next byte begins a request, and the server owes no reply.
    pub(super) fn is_between_exchanges(&self) -> bool {
        self.asking.is_empty() && !self.in_request && !self.is_raw
    }

    pub(super) fn is_raw(&self) -> bool {
        self.is_raw
    }

    pub(super) fn oldest(&self) -> Option<&Session> {
        self.asking.front().map(|(shadow, _)| shadow)
    }

    fn shadows(&mut self) -> impl Iterator<Item = &mut Session> {
        self.asking.iter_mut().map(|(shadow, _)| shadow).chain(&mut self.finishing)
    }
}

impl Cutter {
    /// Takes what belongs to the current message off `input`.
    fn cut(
        &mut self,
        input: &mut &[u8],
        is_raw: bool,
        length: impl FnOnce(&[u8]) -> Option<BodyLength>,
    ) -> Cut {
        let cut = if is_raw { None } else { self.read(input, length) };
        cut.unwrap_or_else(|| {
            *input = &[];
            Cut::Lost
        })
    }

    fn read(
        &mut self,
        input: &mut &[u8],
        length: impl FnOnce(&[u8]) -> Option<BodyLength>,
    ) -> Option<Cut> {
        if self.body.is_none() && self.head.fill(input).ok()? {
            self.body = Some(BodyReader::new(length(&self.head.take())?));
        }
        let Some(body) = &mut self.body else { return Some(Cut::Partial) };
        while body.next(input).ok()?.is_some() {}
        Some(self.body.take_if(|body| body.is_done()).map_or(Cut::Partial, |_| Cut::Whole))
    }
}

fn request_length(head: &[u8], is_head: &mut bool) -> Option<BodyLength> {
    let mut slots = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut parsed = httparse::Request::new(&mut slots);
    parsed.parse(head).ok()?;
    *is_head = parsed.method? == "HEAD";
    Some(
        Headers(parsed.headers)
            .body_length(parsed.version? == 1)
            .ok()?
            .unwrap_or(BodyLength::Exactly(0)),
    )
}

fn reply_length(head: &[u8], is_head: bool, status: &mut u16) -> Option<BodyLength> {
    let mut slots = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut parsed = httparse::Response::new(&mut slots);
    parsed.parse(head).ok()?;
    *status = parsed.code?;
    if is_head || matches!(status, ..200 | 204 | 304) {
        return Some(BodyLength::Exactly(0));
    }
    Some(
        Headers(parsed.headers)
            .body_length(parsed.version? == 1)
            .ok()?
            .unwrap_or(BodyLength::UntilClose),
    )
}

const MAX_PIPELINED: usize = 64;
