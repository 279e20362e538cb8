//! Finds out what would happen on a stream whose bytes pass untouched.

use std::collections::VecDeque;
use std::time::Instant;

use super::guard::Guard;
use super::messages::{Outputs, Part};

/// The server does not wait for a dry run. What it sends while its request is still being judged
/// waits here.
#[derive(Default)]
pub(super) struct Monitor {
    early_reply: VecDeque<Part>,
    pub(super) memory: usize,
}

impl Monitor {
    pub(super) fn read_reply(&mut self, part: Part) {
        self.memory += size_of_part(&part);
        self.early_reply.push_back(part);
    }

    /// Gives the guard what has waited, keeps its records, and throws the rest of its output away.
    pub(super) fn advance(&mut self, guard: &mut dyn Guard, outputs: &mut Outputs, now: Instant) {
        loop {
            let mut unsent = Outputs::default();
            guard.write(&mut unsent, now);
            outputs.records.append(&mut unsent.records);
            if self.early_reply.is_empty() || guard.status().is_screening {
                return;
            }
            if let Some(part) = self.early_reply.pop_front() {
                self.memory -= size_of_part(&part);
                guard.handle_reply(part, now);
            }
        }
    }
}

fn size_of_part(part: &Part) -> usize {
    size_of::<Part>() + if let Part::Body(bytes) = part { bytes.len() } else { 0 }
}
