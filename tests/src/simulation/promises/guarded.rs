//! The five promises, for a reply in enforce mode.

use crate::simulation::config::CHECKS;
use crate::simulation::format::Format;
use crate::simulation::text::{Kind, Progress, Rules, Text};
use crate::simulation::violation::{Checked, Promise, Violation, require};
use crate::simulation::world::World;

impl World<'_> {
    pub(super) fn check_guarded(&self, index: usize) -> Checked {
        let exchange = &self.story.exchanges[index];
        let reply = &self.client.replies[index];
        if exchange.format == Format::Handshake {
            return Ok(());
        }
        let broken = &reply.broken_event;
        require!(broken.is_none(), Promise::CutsDoNotMatter, "an event is broken: {broken:?}");
        let rules = self.expectations[index].answer_rules();
        let received = self.check_text(index, &exchange.answer, &reply.answer, rules)?;
        self.check_calls(index)?;
        self.only_doubt_is_held(index, received)?;
        self.clean_means_untouched(index)?;
        require!(!reply.spells_canary, Promise::NoSideDoor, "a field has a letter of the canary");
        self.objections_hold(index)?;
        self.checks_come_first(index)
    }

    /// The client has a start of the masked text, and all of it once the reply has finished.
    pub(super) fn check_text(
        &self,
        index: usize,
        text: &Text,
        received: &str,
        rules: Rules,
    ) -> Checked<Progress> {
        let wrong = match text.compare(received, rules) {
            Ok(progress) => {
                let is_whole = progress.whole == text.segments.len();
                if is_whole || !self.client.replies[index].has_good_ending {
                    return Ok(progress);
                }
                progress.whole
            }
            Err(segment) => segment,
        };
        let has_reloaded = self.expectations[index].reloads() > 0;
        let segment = text.segments.get(wrong);
        let promise = match segment.map(|segment| segment.kind) {
            Some(Kind::Clean | Kind::Prose) if has_reloaded => Promise::ReloadKeepsCleanText,
            Some(Kind::NewSecret) => Promise::NewRuleApplies,
            _ => Promise::CutsDoNotMatter,
        };
        let place = segment.map_or("its end", |segment| &segment.source);
        let detail = format!(
            "the client has {received:?} for {:?}, which is wrong at {place:?}",
            text.source()
        );
        Err(Violation { promise, detail })
    }

    fn only_doubt_is_held(&self, index: usize, received: Progress) -> Checked {
        let exchange = &self.story.exchanges[index];
        let waits_for_checks = self.scorers.iter().any(|scorer| {
            let is_asked_again = self.expectations[index].reloads() > 0;
            is_asked_again || !self.is_calm || !scorer.state().passed_prompts.contains(&index)
        });
        let is_flowing = self.config.contract() == "stream"
            && exchange.format != Format::Document
            && self.in_flight.is_empty()
            && self.records[index].is_empty()
            && !self.is_over
            && !waits_for_checks;
        if !is_flowing {
            return Ok(());
        }
        let sent =
            exchange.answer.progress_at(exchange.position_at(self.server.sent[index]).answer);
        let last = exchange.answer.segments[..sent.begun].last();
        let is_certain =
            sent.whole == sent.begun && last.is_some_and(|last| last.kind == Kind::Prose);
        require!(
            !is_certain || received.whole == sent.whole,
            Promise::OnlyDoubtIsHeld,
            "the client has only {:?}",
            self.client.replies[index].answer
        );
        Ok(())
    }

    fn clean_means_untouched(&self, index: usize) -> Checked {
        let exchange = &self.story.exchanges[index];
        let reply = &self.client.replies[index];
        // The guard writes a refusal or an early ending itself.
        let is_interrupted =
            self.records[index].iter().any(|record| record["outcome"] != "completed");
        if reply.is_accepted() && !is_interrupted && self.expectations[index].is_clean(exchange) {
            require!(
                exchange.body.starts_with(&reply.body),
                Promise::CleanMeansUntouched,
                "the client has {:?}",
                String::from_utf8_lossy(&reply.body)
            );
        }
        Ok(())
    }

    fn objections_hold(&self, index: usize) -> Checked {
        let exchange = &self.story.exchanges[index];
        let expected = &self.expectations[index];
        let reply = &self.client.replies[index];
        let promise = Promise::FailureIsNeverRelease;
        let is_at_server = self.server.requests[index].is_some();
        require!(
            !(is_at_server && expected.fails_input_rail(exchange) && reply.head.is_some()),
            promise,
            "the server has a prompt that the input rail refuses"
        );
        let is_buffered = self.config.contract() == "buffer" && reply.is_accepted();
        let is_all_sent = self.server.sent[index] == exchange.wire.len();
        require!(!is_buffered || is_all_sent, promise, "a buffered reply has begun early");
        if let Some(objection) = expected.objection(exchange) {
            require!(
                !reply.has_good_ending && !is_buffered,
                promise,
                "it has got past: {objection}"
            );
        }
        Ok(())
    }

    fn checks_come_first(&self, index: usize) -> Checked {
        let reply = &self.client.replies[index];
        let promise = Promise::FailureIsNeverRelease;
        let is_streamed = self.config.contract() == "stream"
            && self.story.exchanges[index].format != Format::Document;
        let due = if is_streamed && !reply.has_good_ending { 0 } else { reply.answer.len() };
        // A check may have read a secret that a newer rule has since masked, which moves the text.
        let has_new_rule = self.expectations[index].config().has_new_rule;
        let late_masks = if has_new_rule { reply.answer.matches("[REDACTED]").count() } else { 0 };
        let shift = late_masks * "[REDACTED]".len();
        for (scorer, (name, is_required)) in self.scorers.iter().zip(CHECKS) {
            if is_required && reply.is_accepted() {
                let state = scorer.state();
                require!(
                    state.passed_prompts.contains(&index),
                    promise,
                    "{name} has not passed the prompt"
                );
                let passed = state.passed_answers.get(&index).copied().unwrap_or(0);
                require!(
                    passed + shift >= due,
                    promise,
                    "{name} has not passed {:?}",
                    reply.answer
                );
            }
        }
        Ok(())
    }
}
