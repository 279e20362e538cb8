//! The arguments of one tool call to which some rules do not apply.

use std::ops::Range;

/// Follows the members of a JSON object as it streams.
#[derive(Clone, Default)]
pub(crate) struct Exempt {
    /// The name of an argument, and a rule.
    wanted: Vec<(String, usize)>,
    /// Where each rule does not apply. A value that has not ended reaches to the end.
    regions: Vec<(Range<usize>, usize)>,
    read: usize,
    depth: usize,
    key: Vec<u8>,
    in_value: bool,
    in_string: bool,
    after_backslash: bool,
}

impl Exempt {
    /// For a text that is all of the call's arguments.
    pub(crate) fn arguments(wanted: Vec<(String, usize)>) -> Self {
        Self { wanted, ..Self::default() }
    }

    /// Exempts all of a text, which lies within one argument.
    pub(crate) fn throughout(rules: impl Iterator<Item = usize>) -> Self {
        Self { regions: rules.map(|rule| (0..usize::MAX, rule)).collect(), ..Self::default() }
    }

    pub(super) fn push(&mut self, json: &[u8]) {
        if !self.wanted.is_empty() {
            for &byte in json {
                self.step(byte);
            }
        }
    }

    pub(super) fn covers(&self, rule: usize, found: &Range<usize>) -> bool {
        let covers = |region: &Range<usize>| region.start <= found.start && found.end <= region.end;
        self.regions.iter().any(|(region, exempted)| *exempted == rule && covers(region))
    }

    fn step(&mut self, byte: u8) {
        self.read += 1;
        match (self.in_string, byte) {
            (true, b'"') if !self.after_backslash => self.in_string = false,
            (true, _) => {
                self.after_backslash = byte == b'\\' && !self.after_backslash;
                self.key.extend((!self.in_value && self.key.len() < 256).then_some(byte));
            }
            (_, b'"') => self.in_string = true,
            (_, b'{' | b'[') => self.depth += 1,
            (_, b':') if self.depth == 1 && !self.in_value => {
                self.in_value = true;
                // Once: a key that is repeated gains nothing.
                let named = self.wanted.iter_mut().filter(|(name, _)| name.as_bytes() == self.key);
                for (name, rule) in named {
                    self.regions.push((self.read..usize::MAX, *rule));
                    name.insert(0, '"');
                }
            }
            (_, b',' | b'}' | b']') => {
                if self.depth == 1 {
                    for (region, _) in &mut self.regions {
                        region.end = region.end.min(self.read);
                    }
                    self.in_value = false;
                    self.key.clear();
                }
                self.depth = self.depth.saturating_sub(usize::from(byte != b','));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_string_or_nested_key_passes_for_the_exempt_argument() {
        for json in [
            r#"{"x":"\",\"a\":\"1","y":"\\","z":{"a":"2"},"a":["3",{"b":"4"}],"a":"5"}"#,
            r#"{"x":"\"","a":"34"}"#,
            r#"{"a":"3\",4","b":"5"}"#,
        ] {
            let mut exempt = Exempt::arguments(vec![("a".into(), 0)]);
            exempt.push(json.as_bytes());
            let digits = json.match_indices(char::is_numeric);
            let covered = digits.filter(|(at, _)| exempt.covers(0, &(*at..at + 1)));
            assert_eq!(String::from_iter(covered.map(|(_, digit)| digit)), "34", "{json}");
        }
    }
}
