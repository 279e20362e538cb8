//! Most events differ from the one before only in their text. Two comparisons then replace the
//! parse.

use std::ops::Range;

use crate::dialect::{Encoding, Field, FieldKind};
use crate::prefetch::{self, Prefetch};

/// The last event that was parsed, less its one delta.
#[derive(Default)]
pub(super) struct Envelope {
    /// What stood before the delta, and then what stood after it. Empty if there is none.
    around: Vec<u8>,
    text_start: usize,
}

impl Envelope {
    /// Keeps `event` if it has one delta and nothing else that needs judging again; only what
    /// does is left in `fields`. No rule may have matched in its other fields.
    pub(super) fn keep(&mut self, event: &[u8], fields: &mut Vec<Field>) {
        self.forget();
        fields
            .retain(|field| !matches!(field.meaning, FieldKind::Whole(..) | FieldKind::EventType));
        let mut others = fields.iter().filter(|field| !is_unchanging(field));
        if let (Some(delta), None) = (others.next(), others.next())
            && matches!(delta.meaning, FieldKind::Delta(..))
            && delta.encoding != Encoding::Raw
            && event.len() <= MAX_LENGTH
        {
            self.around.extend_from_slice(&event[..delta.span.start]);
            self.around.extend_from_slice(&event[delta.span.end..]);
            self.text_start = delta.span.start;
            // What stands behind the text moves with each event, so no span of it may be kept.
            let choices = fields.iter_mut().filter(|field| field.meaning == FieldKind::Choice);
            for choice in choices {
                choice.span = 0..0;
            }
        }
    }

    pub(super) fn forget(&mut self) {
        self.around.clear();
    }

    /// If `event` is the kept one with another text, makes the kept `fields` describe it.
    #[inline]
    pub(super) fn fits(&self, event: &[u8], fields: &mut [Field]) -> bool {
        let Some((span, encoding)) = self.text_of(event) else { return false };
        let delta = fields.iter_mut().find(|field| !is_unchanging(field));
        delta.map(|delta| (delta.span, delta.encoding) = (span, encoding)).is_some()
    }

    #[inline]
    fn text_of(&self, event: &[u8]) -> Option<(Range<usize>, Encoding)> {
        let (before, after) = self.around.split_at_checked(self.text_start)?;
        let text = event.strip_prefix(before)?.strip_suffix(after)?;
        let mut bytes = text.iter();
        let mut encoding = Encoding::Quoted;
        while let Some(byte) = bytes.next() {
            match byte {
                b'"' | ..b' ' => return None,
                b'\\' => {
                    encoding =
                        bytes.next().filter(|&&next| next >= b' ').map(|_| Encoding::Escaped)?
                }
                _ => {}
            }
        }
        (!after.is_empty() && !text.is_empty())
            .then_some((before.len()..before.len() + text.len(), encoding))
    }
}

impl Prefetch for Envelope {
    #[inline]
    fn prefetch(&self) {
        prefetch::start(&self.around);
    }
}

/// Whether a field means the same in each event that fits.
#[inline]
fn is_unchanging(field: &Field) -> bool {
    matches!(field.meaning, FieldKind::Choice | FieldKind::Call { is_whole: false, .. })
}

const MAX_LENGTH: usize = 1024;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::detect::Syntax;
    use crate::dialect::Kind;

    #[test]
    fn only_an_event_with_another_text_fits() {
        let delta = Field::raw(6..7, FieldKind::Delta(Syntax::Plain, Kind::Answer));
        let delta = Field { encoding: Encoding::Quoted, ..delta };
        let others = [FieldKind::Choice, FieldKind::EventType].map(|kind| Field::raw(0..0, kind));
        let mut envelope = Envelope::default();
        let mut fields = Vec::from(others);
        fields.push(delta);
        envelope.keep(br#"{"a":"x"}"#, &mut fields);
        assert!(envelope.fits(br#"{"a":"y\"z"}"#, &mut fields));
        assert!(fields[1].span == (6..10) && fields[1].encoding == Encoding::Escaped);
        for other in [r#"{"a":"y","b":"z"}"#, r#"{"a":"y\"}"#, r#"{"a":""}"#, "{\"a\":\"\\\n\"}"] {
            assert!(!envelope.fits(other.as_bytes(), &mut fields), "{other}");
        }
        envelope.forget();
        assert!(!envelope.fits(br#"{"a":"y"}"#, &mut fields));
    }
}
