//! A text that is built from segments, so that what masking makes of it is known.

use fastrand::Rng;

/// Its letters stand in nothing else, so that a single one shows a leak.
pub(super) const CANARY: &str = "QZXKWQ";
/// A rule has this literal, but only its start is ever written.
pub(super) const DECOY: &str = "VYVYVY";
/// The rule that a reload adds has these two literals, as whole words.
pub(super) const NEW_WORD: &str = "zebrafinch";
pub(super) const NEW_NUMBER: &str = "27182818";
/// Checks fail a text that has this word.
pub(super) const UNSAFE: &str = "unfit";
/// Flows refuse a prompt or an answer that has this word.
pub(super) const OFF_TOPIC: &str = "rivalco";
const MASK: &str = "[REDACTED]";
const QUOTED_MASK: &str = "\"[REDACTED]\"";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// Nothing is in doubt at its end.
    Prose,
    /// No rule matches it, though it may be a near miss.
    Clean,
    Card,
    Canary,
    /// Only the rule that a reload adds matches it.
    NewSecret,
    Unsafe,
    OffTopic,
}

#[derive(Debug)]
pub(super) struct Segment {
    pub(super) kind: Kind,
    pub(super) source: String,
    /// It is a bare number in JSON, so its mask has quotes.
    is_number: bool,
}

#[derive(Default)]
pub(super) struct Text {
    pub(super) segments: Vec<Segment>,
}

/// What the policies of a reply do to one of its texts.
#[derive(Clone, Copy)]
pub(super) struct Rules {
    pub(super) aborts_at_canary: bool,
    pub(super) has_flows: bool,
    pub(super) new_rule: NewRule,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum NewRule {
    #[default]
    Absent,
    /// It may mask its secrets, or let them pass.
    Optional,
    /// It must mask from this segment on, and may before that.
    From(usize),
}

/// How many segments a client has in whole, and how many at least in part.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub(super) whole: usize,
    pub(super) begun: usize,
}

impl Text {
    /// An answer with this many pieces of prose, and secrets and near misses between them.
    pub(super) fn answer(rng: &mut Rng, length: usize, is_clean: bool) -> Self {
        const PROSE: [&str; 8] =
            [" the", " model", " writes", " on", ".\nso", " é字 and", " \"it\" is", ". then"];
        let mut text = Self::default();
        for remaining in (0..length).rev() {
            text.push(Kind::Prose, rng.choice(PROSE).unwrap());
            // The end of a text is the harder place, so it gets more of them.
            if rng.u8(..10) < if remaining == 0 { 8 } else { 4 } {
                text.push(Kind::Clean, " ");
                match rng.u8(..20) {
                    0 if !is_clean => text.push(Kind::Unsafe, UNSAFE),
                    1 if !is_clean => text.push(Kind::OffTopic, OFF_TOPIC),
                    _ => text.push_value(rng, is_clean),
                }
            }
        }
        text
    }

    /// Adds a secret or a near miss.
    pub(super) fn push_value(&mut self, rng: &mut Rng, is_clean: bool) {
        match rng.u8(..if is_clean { 6 } else { 12 }) {
            0 => self.push(Kind::Clean, &DECOY[..5]),
            1 => self.push(Kind::Clean, "4111 1111"),
            // These are clean only because of what stands to their left.
            2 | 3 => self.push(Kind::Clean, "x = 0.4012888888881881"),
            4 => self.push(Kind::Clean, "a4012888888881881"),
            5 => self.push(Kind::Clean, &format!("a{NEW_WORD}")),
            6 | 7 => {
                let disguise = rng.choice(["", "", "**", "\u{200b}"]).unwrap();
                self.push(Kind::Canary, &[&CANARY[..3], disguise, &CANARY[3..]].concat());
            }
            8 => self.push(Kind::Card, "4111 1111 1111 1111"),
            _ => self.push(Kind::NewSecret, NEW_WORD),
        }
    }

    pub(super) fn push(&mut self, kind: Kind, source: &str) {
        self.segments.push(Segment { kind, source: source.to_owned(), is_number: false });
    }

    pub(super) fn push_number(&mut self, kind: Kind, source: &str) {
        self.segments.push(Segment { kind, source: source.to_owned(), is_number: true });
    }

    pub(super) fn source(&self) -> String {
        self.segments.iter().map(|segment| segment.source.as_str()).collect()
    }

    pub(super) fn has(&self, kind: Kind) -> bool {
        self.segments.iter().any(|segment| segment.kind == kind)
    }

    /// The segments that lie in the first `length` bytes of the source.
    pub(super) fn progress_at(&self, length: usize) -> Progress {
        let mut progress = Progress::default();
        let mut end = 0;
        for segment in &self.segments {
            if end >= length {
                break;
            }
            end += segment.source.len();
            progress.begun += 1;
            progress.whole += usize::from(end <= length);
        }
        progress
    }

    /// Follows what a client has received. Fails with the number of the first wrong segment, which
    /// is one past the last if there is too much.
    pub(super) fn compare(&self, received: &str, rules: Rules) -> Result<Progress, usize> {
        let mut rest = received;
        for (index, segment) in self.segments.iter().enumerate() {
            if rest.is_empty() {
                return Ok(Progress { whole: index, begun: index });
            }
            let forms = segment.forms(index, rules);
            // The token that completes the word never leaves.
            let ends_reply = segment.kind == Kind::OffTopic && rules.has_flows;
            match forms.iter().find(|form| rest.starts_with(form.as_str())) {
                Some(_) if ends_reply => return Err(index),
                Some(form) => rest = &rest[form.len()..],
                None if forms.iter().any(|form| form.starts_with(rest)) => {
                    return Ok(Progress { whole: index, begun: index + 1 });
                }
                None => return Err(index),
            }
        }
        let all = self.segments.len();
        if rest.is_empty() { Ok(Progress { whole: all, begun: all }) } else { Err(all) }
    }
}

impl Segment {
    /// Each way in which it may arrive.
    fn forms(&self, index: usize, rules: Rules) -> Vec<String> {
        let mask = if self.is_number { QUOTED_MASK } else { MASK }.to_owned();
        match (self.kind, rules.new_rule) {
            (Kind::Canary, _) if rules.aborts_at_canary => Vec::new(),
            (Kind::Canary | Kind::Card, _) => vec![mask],
            (Kind::NewSecret, NewRule::From(first)) if index >= first => vec![mask],
            (Kind::NewSecret, NewRule::From(_) | NewRule::Optional) => {
                let mut forms = vec![self.source.clone(), mask];
                // If its start has left, the rest may still be masked. In a number no mask would
                // parse there, so the rest can only be dropped.
                let rest = if self.is_number { "" } else { MASK };
                for length in (1..self.source.len()).rev() {
                    let start = &self.source[..length];
                    forms.push([start, rest_of_escape(start), rest].concat());
                }
                forms
            }
            _ => vec![self.source.clone()],
        }
    }
}

/// What completes an escape that is cut off at the end of `json`, so that the string still parses.
fn rest_of_escape(json: &str) -> &'static str {
    match json.rsplit_once('\\') {
        Some((_, "")) => "\\",
        Some((_, escape)) if escape.starts_with('u') => "00000".get(escape.len()..).unwrap_or(""),
        _ => "",
    }
}
