//! What is promised of the audit log.

use serde_json::Value;

use crate::simulation::client::spells_canary;
use crate::simulation::config::Change;
use crate::simulation::format::Format;
use crate::simulation::text::Kind;
use crate::simulation::violation::{Checked, Promise, require};
use crate::simulation::world::World;

const PROMISE: Promise = Promise::RecordTellsTheTruth;

impl World<'_> {
    pub(in crate::simulation) fn check_record(&self, record: &Value) -> Checked {
        require!(!spells_canary(record, false), Promise::NoSideDoor, "the log has {record}");
        Ok(())
    }

    pub(super) fn check_record_count(&self, index: usize) -> Checked {
        let count = self.records[index].len();
        // In monitor mode a request goes on after the stall for which it would have been refused.
        let may_be_unnamed =
            !self.is_calm && self.is_guarded(index) != Some(true) && self.unnamed_records > 0;
        let is_due =
            self.server.requests[index].is_some() && self.is_watched(index) && !may_be_unnamed;
        require!(count == 1 || (count == 0 && !is_due), PROMISE, "it has {count} records");
        Ok(())
    }

    /// For a calm exchange whose reply has arrived. In monitor mode, the record says what would
    /// have happened.
    pub(super) fn check_outcome(&self, index: usize, is_guarded: bool) -> Checked {
        let exchange = &self.story.exchanges[index];
        let expected = &self.expectations[index];
        if !self.is_watched(index) {
            return Ok(());
        }
        require!(!self.records[index].is_empty(), PROMISE, "it has no record");
        let record = &self.records[index][0];
        let mode = if is_guarded { "enforce" } else { "monitor" };
        require!(record["mode"] == mode, PROMISE, "it was in {mode} mode: {record}");
        let is_completed = record["outcome"] == "completed";
        if is_guarded {
            let has_finished = self.client.replies[index].has_good_ending;
            require!(
                is_completed == has_finished,
                PROMISE,
                "finished: {has_finished}, but {record}"
            );
        } else if self.may_lack_verdicts() {
            return Ok(());
        } else if let Some(objection) = expected.objection(exchange) {
            require!(
                !is_completed,
                PROMISE,
                "it would have been ended by: {objection}, but {record}"
            );
        } else if expected.must_finish(exchange) {
            let promise = self.blame_for_ending(index, PROMISE);
            require!(is_completed, promise, "it would have finished, but {record}");
        }
        if is_completed {
            let findings = record["findings"].as_array().map_or(&[][..], Vec::as_slice);
            let has_card = findings.iter().any(|finding| finding["rule"] == "card");
            let promise = if has_card && expected.reloads() > 0 {
                Promise::ReloadKeepsCleanText
            } else {
                PROMISE
            };
            require!(
                has_card == exchange.has(Kind::Card),
                promise,
                "it is wrong about a card, with the findings {}",
                record["findings"]
            );
        }
        Ok(())
    }

    /// Whether an exchange gets a record. In monitor mode, a WebSocket is not read further after a
    /// turn that would have closed it.
    fn is_watched(&self, index: usize) -> bool {
        match self.story.exchanges[index].format {
            Format::Handshake => false,
            Format::Realtime if self.is_guarded(0) == Some(false) => {
                // Turns do not wait for their verdicts, so with checks they can share a record.
                let mut earlier = self.records[1..index].iter().flatten();
                self.is_calm
                    && self.scorers.is_empty()
                    && earlier.all(|record| record["outcome"] == "completed")
            }
            _ => true,
        }
    }

    /// A monitored reply does not wait for its checks, so its watch may end before they answer.
    fn may_lack_verdicts(&self) -> bool {
        !self.scorers.is_empty() && (self.is_draining || self.changes.contains(&Change::Mode))
    }
}
