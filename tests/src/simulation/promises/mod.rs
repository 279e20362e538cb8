//! Judges a world by what its client, its server, its operator and its log have received.

mod calls;
mod guarded;
mod monitored;
mod records;

use super::client::Head;
use super::format::Format;
use super::violation::{Checked, Promise, Violation, require};
use super::world::World;

impl World<'_> {
    pub(super) fn check_step(&self) -> Checked {
        for index in 0..self.expectations.len() {
            let checked = match self.is_guarded(index) {
                Some(true) => self.check_guarded(index),
                Some(false) => self.check_monitored(index),
                None => Ok(()),
            };
            checked.map_err(|violation| self.locate(index, violation))?;
        }
        Ok(())
    }

    pub(super) fn check_end(&self) -> Checked {
        for index in 0..self.expectations.len() {
            self.check_ending(index).map_err(|violation| self.locate(index, violation))?;
        }
        let has_asked_all = self.expectations.len() == self.story.exchanges.len();
        require!(
            !self.is_calm || has_asked_all || self.may_go_unanswered(self.expectations.len()),
            Promise::NothingIsLost,
            "the connection was closed before request {}",
            self.expectations.len()
        );
        Ok(())
    }

    /// Whether an exchange is to be judged as guarded. Where both modes are right, the reply's
    /// head tells, and until then there is nothing to judge.
    pub(super) fn is_guarded(&self, index: usize) -> Option<bool> {
        let expected = &self.expectations[index];
        if expected.may_be_guarded != expected.may_be_monitored {
            return Some(expected.may_be_guarded);
        }
        self.shows_id(index)
    }

    /// The turns of a WebSocket share the head of its handshake.
    fn shows_id(&self, index: usize) -> Option<bool> {
        let index = if self.story.is_socket() { 0 } else { index };
        self.client.replies[index].head.map(|head| head.has_id)
    }

    fn check_ending(&self, index: usize) -> Checked {
        let exchange = &self.story.exchanges[index];
        let expected = &self.expectations[index];
        let reply = &self.client.replies[index];
        let is_guarded = self.is_guarded(index) != Some(false);
        require!(
            !is_guarded || self.story.is_socket() || self.shows_id(index) != Some(false),
            Promise::EnforcementBegins,
            "its reply has no id"
        );
        self.check_record_count(index)?;
        if !self.is_calm || (!reply.is_complete && self.may_go_unanswered(index)) {
            return Ok(());
        }
        if exchange.format != Format::Handshake && is_guarded && expected.must_finish(exchange) {
            let record = self.records[index].first();
            require!(
                reply.has_good_ending,
                self.blame_for_ending(index, Promise::NothingIsLost),
                "a reply that should have finished was ended: {}",
                record.map_or("it has no record".to_owned(), |record| record["cause"].to_string())
            );
        }
        // A turn that is refused before it begins gets only an error, and the WebSocket closes.
        let is_refused_turn =
            exchange.format == Format::Realtime && is_guarded && reply.answer.is_empty();
        require!(
            reply.is_complete || is_refused_turn,
            Promise::NothingIsLost,
            "the reply is unfinished"
        );
        if is_guarded && reply.has_good_ending && expected.is_clean(exchange) {
            require!(
                reply.body == exchange.body,
                Promise::CleanMeansUntouched,
                "events are missing"
            );
        }
        self.check_outcome(index, is_guarded)
    }

    /// The promise that is broken if a reply was ended for no good reason.
    fn blame_for_ending(&self, index: usize, otherwise: Promise) -> Promise {
        let is_by_tools = self.records[index].iter().any(|record| record["rule"] == "tools");
        let has_new_tools =
            self.expectations[index].calls.iter().any(|call| call.has_met_new_tools);
        if !is_by_tools || self.expectations[index].reloads() == 0 {
            otherwise
        } else if has_new_tools {
            Promise::CallKeepsItsPolicy
        } else {
            Promise::ReloadKeepsCalls
        }
    }

    /// Whether even a calm connection may end without this reply.
    fn may_go_unanswered(&self, index: usize) -> bool {
        let has_begun = index < self.expectations.len();
        let earlier = &self.client.replies[..index];
        if self.story.is_socket() && index > 0 {
            // An early ending closes a WebSocket, and so does enforcement that begins on one.
            let is_enforced_late = self.shows_id(0) == Some(false) && !self.config.monitors;
            return is_enforced_late || earlier[1..].iter().any(|turn| !turn.has_good_ending);
        }
        // After a refusal or in an upgrade, a client may be told to reconnect. It then sends again
        // what the server has not had.
        let says_so =
            |head: Head| head.closes_connection && (self.is_draining || head.status != 200);
        let is_told = earlier.iter().filter_map(|reply| reply.head).any(says_so);
        (is_told && self.server.requests[index].is_none()) || (self.is_draining && !has_begun)
    }

    /// Says which exchange it is about. Whatever is wrong with a reply that should have been
    /// guarded and was not, that is its cause.
    fn locate(&self, index: usize, Violation { mut promise, detail }: Violation) -> Violation {
        let exchange = &self.story.exchanges[index];
        let expected = &self.expectations[index];
        if !expected.may_be_monitored
            && self.shows_id(index) == Some(false)
            && !self.story.is_socket()
        {
            promise = Promise::EnforcementBegins;
        }
        let pipelined = if exchange.pipelined_after.is_some() { ", pipelined" } else { "" };
        let reloads = expected.reloads();
        let detail = format!(
            "exchange {index} ({:?}{pipelined}, {reloads} reloads): {detail}",
            exchange.format
        );
        Violation { promise, detail }
    }
}
