//! Matches that can be judged only whole: an exception may excuse them, or their mask shows their
//! last four digits. `al@example.org` is not whole while `.uk` may follow.

use std::sync::Arc;

use super::matcher::Match;
use super::validate::Candidate;
use super::window::Window;
use super::{Last4, Rule};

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
        mut open: usize,
        whole: &mut impl FnMut(Match, Last4),
    ) {
        // One that waits may overlap another's last digits, so that one waits too.
        self.0.sort_unstable_by_key(|waiting| std::cmp::Reverse(waiting.end));
        let read = window.end();
        self.0.retain(|&waiting| {
            if waiting.end - waiting.start > MAX_DEFERRED || waiting.start < window.start {
                whole(waiting, None);
            } else if waiting.end > open && read - waiting.start <= 2 * MAX_DEFERRED {
                open = open.min(waiting.start);
                return true;
            } else if waiting.end > open {
                whole(waiting, None);
            } else {
                let Candidate { before, text, .. } = window.candidate(waiting.start..waiting.end);
                if !rules[waiting.rule].exceptions.excuse(before, text) {
                    whole(waiting, last_four(text));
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

/// It never gives more than half of a value.
fn last_four(text: &[u8]) -> Last4 {
    let mut last = text.iter().rev().copied().filter(u8::is_ascii_alphanumeric);
    let [d, c, b, a] = [last.next()?, last.next()?, last.next()?, last.next()?];
    last.nth(3).map(|_| [a, b, c, d])
}

/// A longer match has no exception and shows no digits.
pub(super) const MAX_DEFERRED: usize = 4096;
