//! Tells cumulative text from deltas. SGLang sends either, and nothing in the exchange says which.

use crate::error::ServerFault;

/// Until a text has grown a few times it is read both ways, and waits on both readings.
#[derive(Default)]
pub(super) struct CumulativeDetector {
    last: Vec<u8>,
    /// How often it has grown since it last failed to repeat itself.
    streak: Option<u32>,
    /// Counts those failures. Events from before one were deltas after all.
    pub(super) epoch: u32,
    /// The last event has only shortened a text that had grown. If it is the last of all, it has
    /// trimmed a stop string, and was no failure.
    was_trimmed: bool,
}

/// How to read one event's text.
pub(super) struct Reading {
    pub(super) as_delta: bool,
    /// How much of it the cumulative channel has seen already; 0 starts that channel afresh.
    pub(super) repeats: Option<usize>,
}

impl CumulativeDetector {
    pub(super) fn read(&mut self, text: &[u8]) -> Result<Reading, ServerFault> {
        let known = self.last.len();
        if self.is_certain() && self.last.starts_with(text) {
            // The last event may trim a stop string.
            return Ok(Reading {
                as_delta: false,
                repeats: Some(text.len()).filter(|&length| length > 0),
            });
        }
        if text.is_empty() {
            return Ok(Reading { as_delta: false, repeats: None });
        }
        self.was_trimmed = self.has_grown() && text.len() < known && self.last.starts_with(text);
        if known > 0 && text.starts_with(&self.last) {
            let repeats = Some(if self.streak.is_some() { known } else { 0 });
            self.streak =
                Some(self.streak.unwrap_or(0).saturating_add(u32::from(text.len() > known)));
            self.last.extend_from_slice(&text[known..]);
            return Ok(Reading { as_delta: !self.is_certain(), repeats });
        }
        if self.is_certain() {
            return Err(ServerFault::Rewritten);
        }
        self.epoch = self.epoch.wrapping_add(1);
        self.streak = None;
        self.last.clear();
        self.last.extend_from_slice(text);
        Ok(Reading { as_delta: true, repeats: None })
    }

    pub(super) fn len(&self) -> usize {
        self.last.len()
    }

    /// All of the text, if it is cumulative.
    pub(super) fn text(&self) -> &[u8] {
        &self.last
    }

    /// The epoch that an event of this one belongs to if the text ends here, unless it was a delta.
    pub(super) fn cumulative_epoch(&self, epoch: u32) -> Option<u32> {
        let before = self.epoch.wrapping_sub(1);
        if self.was_trimmed {
            return (epoch == before || epoch == self.epoch).then_some(before);
        }
        (epoch == self.epoch && self.is_repeating()).then_some(epoch)
    }

    /// Whether the last event repeated the one before it.
    pub(super) fn is_repeating(&self) -> bool {
        self.streak.is_some()
    }

    pub(super) fn has_grown(&self) -> bool {
        self.streak > Some(0)
    }

    /// Deltas can extend each other by chance, as in `1`, `11`, `111`, but not this often.
    pub(super) fn is_certain(&self) -> bool {
        self.streak >= Some(4)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_is_read_both_ways_until_it_has_grown_four_times() {
        let mut cumulative = CumulativeDetector::default();
        for (text, as_delta, repeats, has_grown) in [
            ("a", true, None, false),
            ("a", true, Some(0), false),
            ("ab", true, Some(1), true),
            ("abc", true, Some(2), true),
            ("abcd", true, Some(3), true),
            ("abcde", false, Some(4), true),
            ("ab", false, Some(2), true),
            ("", false, None, true),
        ] {
            let reading = cumulative.read(text.as_bytes()).unwrap();
            assert_eq!((reading.as_delta, reading.repeats), (as_delta, repeats), "{text}");
            assert_eq!(cumulative.has_grown(), has_grown, "{text}");
        }
        assert!(
            cumulative.len() == 5 && cumulative.is_repeating() && cumulative.read(b"x").is_err()
        );
    }
}
