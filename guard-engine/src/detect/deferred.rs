//! Matches that can be judged only whole: something may excuse them, or their mask depends on
//! their text. `al@example.org` is not whole while `.uk` may follow.

use std::sync::Arc;

use super::matcher::Match;
use super::rule::key_prefix;
use super::validate::Candidate;
use super::values::SentText;
use super::window::Window;
use super::{Action, Last4, Rule, Senders};

/// Each is the union of one rule's overlapping matches.
#[derive(Clone, Default)]
pub(super) struct Deferred(Vec<Match>);

impl Deferred {
    pub(super) fn add(&mut self, mut new: Match) {
        self.0.retain(|old| {
            let overlaps = old.rule == new.rule && old.start < new.end && new.start < old.end;
            if overlaps {
                new.start = new.start.min(old.start);
                new.end = new.end.max(old.end);
                new.known_at = new.known_at.min(old.known_at);
            }
            !overlaps
        });
        self.0.push(new);
    }

    /// Gives the matches that nothing from `open` on can overlap, unless they are excused.
    pub(super) fn judge(
        &mut self,
        rules: &[Arc<Rule>],
        window: &mut Window,
        sent: Option<&SentText>,
        mut open: usize,
        whole: &mut impl FnMut(Match, Last4, &[u8]),
    ) {
        // One that waits may overlap another's last digits, so that one waits too.
        self.0.sort_unstable_by_key(|waiting| std::cmp::Reverse(waiting.end));
        let read = window.end();
        self.0.retain(|&waiting| {
            if waiting.end - waiting.start > MAX_DEFERRED || waiting.start < window.start {
                whole(waiting, None, &[]);
            } else if waiting.end > open && read - waiting.start <= 2 * MAX_DEFERRED {
                open = open.min(waiting.start);
                return true;
            } else if waiting.end > open {
                whole(waiting, None, &[]);
            } else {
                let rule = &rules[waiting.rule];
                let range = waiting.start..waiting.end;
                let is_sent = |value: &[u8]| {
                    rule.pass_if_sent != Senders::default()
                        && sent.is_some_and(|sent| sent.holds(rule.pass_if_sent, value))
                };
                let is_sent_as_written = is_sent(window.raw(range.clone()));
                let start = range.start - hidden_prefix(rule, window.before(range.start));
                let Candidate { before, text, .. } = window.candidate(range);
                if !is_sent_as_written && !is_sent(text) && !rule.exceptions.excuse(before, text) {
                    whole(Match { start, ..waiting }, last_four(text), text);
                }
            }
            false
        });
    }

    pub(super) fn earliest(&self, counts: impl Fn(&Match) -> bool) -> Option<usize> {
        self.0.iter().filter(|waiting| counts(waiting)).map(|waiting| waiting.start).min()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }
}

/// A mask leaves a prefix such as `npm_` in view. Before a stand-in, it would make that look like a
/// key in the reply, so it becomes a part of the value.
fn hidden_prefix(rule: &Rule, before: &[u8]) -> usize {
    let has_prefix = rule.action == Action::Pseudonymize && matches!(before, [.., b'_' | b'-']);
    let prefix = key_prefix(before);
    if has_prefix && prefix.first().is_some_and(u8::is_ascii_alphabetic) { prefix.len() } else { 0 }
}

/// It never gives more than half of a value.
fn last_four(text: &[u8]) -> Last4 {
    let mut last = text.iter().rev().copied().filter(u8::is_ascii_alphanumeric);
    let [d, c, b, a] = [last.next()?, last.next()?, last.next()?, last.next()?];
    last.nth(3).map(|_| [a, b, c, d])
}

/// A longer match has no exception and shows no digits.
pub(super) const MAX_DEFERRED: usize = 4096;
