//! Scans a request's prose while the rest of it is still on its way.
//!
//! It only learns which strings are clean. The others are scanned again once the body is whole, so
//! masks do not depend on how the body was cut.

use std::ops::Range;
use std::sync::Arc;

use crate::detect::{Detector, Scanner, Syntax};
use crate::dialect::{Encoding, Field, FieldKind, Kind, Walker};
use crate::gate::may_be_json;

#[derive(Default)]
pub(super) struct Prescan {
    /// The body may yet name a model whose scope has other rules.
    detector: Option<Arc<Detector>>,
    /// The strings in which no rule matches, in order.
    clean: Vec<Range<usize>>,
    /// How many of the walker's fields have been looked at.
    fields: usize,
    current: Option<Box<StringScan>>,
}

/// The scan of one string, which may not be whole yet.
struct StringScan {
    /// The part of the body that has been scanned.
    span: Range<usize>,
    scanner: Scanner,
    has_match: bool,
    decoded: Vec<u8>,
}

impl Prescan {
    pub(super) fn advance(&mut self, detector: &Arc<Detector>, body: &[u8], walker: &Walker) {
        if !self.is_for(detector) {
            *self = Self { detector: Some(detector.clone()), ..Self::default() };
        }
        self.scan_fields(detector, body, &walker.fields);
        let position = walker.position();
        if body.get(position) == Some(&b'"') {
            let scan = self.scan_from(position + 1);
            // No escape has a space in it.
            if let Some(space) = memchr::memrchr(b' ', &body[scan.span.end..]) {
                scan.push(detector, &body[..scan.span.end + space]);
            }
        }
    }

    /// Takes the fields that need no further scan out of those of the whole body.
    pub(super) fn drop_clean(
        &mut self,
        detector: &Arc<Detector>,
        body: &[u8],
        fields: &mut Vec<Field>,
    ) {
        if self.is_for(detector) {
            self.scan_fields(detector, body, fields);
            let is_clean = |span: &Range<usize>| {
                self.clean
                    .binary_search_by_key(&(span.start, span.end), |clean| (clean.start, clean.end))
                    .is_ok()
            };
            fields.retain(|field| !(is_prose(field) && is_clean(&field.span)));
        }
    }

    fn is_for(&self, detector: &Arc<Detector>) -> bool {
        self.detector.as_ref().is_some_and(|known| Arc::ptr_eq(known, detector))
    }

    fn scan_fields(&mut self, detector: &Detector, body: &[u8], fields: &[Field]) {
        let seen = std::mem::replace(&mut self.fields, fields.len());
        for field in fields.iter().skip(seen).filter(|field| is_prose(field)) {
            // JSON inside a string is read in a way of its own.
            if may_be_json(&body[field.span.clone()]) {
                continue;
            }
            let scan = self.scan_from(field.span.start);
            scan.push(detector, &body[..field.span.end]);
            scan.scanner.settle(detector, &mut |_| scan.has_match = true);
            if !scan.has_match {
                self.clean.push(field.span.clone());
            }
        }
    }

    fn scan_from(&mut self, start: usize) -> &mut StringScan {
        self.current.take_if(|scan| scan.span.start != start);
        self.current.get_or_insert_with(|| {
            Box::new(StringScan {
                span: start..start,
                scanner: Scanner::default(),
                has_match: false,
                decoded: Vec::new(),
            })
        })
    }
}

impl StringScan {
    /// Scans on to the end of `body`, which does not lie inside an escape.
    fn push(&mut self, detector: &Detector, body: &[u8]) {
        while !self.has_match && self.span.end < body.len() {
            let rest = &body[self.span.end..];
            let space = rest.get(PIECE..).and_then(|later| memchr::memchr(b' ', later));
            let piece = &rest[..space.map_or(rest.len(), |at| PIECE + at)];
            let text = Encoding::Escaped.decode(piece, &mut self.decoded);
            self.scanner.push(detector, text, &mut |_| self.has_match = true);
            self.span.end += piece.len();
        }
    }
}

/// Whether it is a string that is read alone, and long enough to be worth a note.
fn is_prose(field: &Field) -> bool {
    field.meaning == FieldKind::Whole(Syntax::Plain, Kind::Echo)
        && matches!(field.encoding, Encoding::Quoted | Encoding::Escaped)
        && field.span.len() >= 64
}

/// A piece of this size stays in the cache while it is decoded and scanned.
const PIECE: usize = 4000;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Policy;
    use crate::dialect::REQUEST;

    #[test]
    fn only_the_string_with_a_match_is_left_wherever_the_body_is_cut() {
        let policy =
            Policy::parse("[[rule]]\nliterals = 'top secret'\non = 'request'", |_| unreachable!());
        let detector = &policy.unwrap().base.requests.clone();
        let prose = "some words\\n".repeat(10);
        let body = format!(
            r#"{{"messages":[{{"content":"{prose}"}},{{"content":"{prose}top\u0020secret {prose}"}}]}}"#
        );
        for cut in 0..body.len() {
            let mut walker = Walker::for_request(100);
            let mut prescan = Prescan::default();
            walker.walk(&REQUEST, &body.as_bytes()[..cut], false).unwrap();
            prescan.advance(detector, &body.as_bytes()[..cut], &walker);
            walker.walk(&REQUEST, body.as_bytes(), true).unwrap();
            assert_eq!(walker.fields.len(), 2);
            prescan.drop_clean(detector, body.as_bytes(), &mut walker.fields);
            let left: Vec<_> =
                walker.fields.iter().map(|field| &body[field.span.clone()]).collect();
            assert!(matches!(left[..], [text] if text.contains("secret")), "{cut}: {left:?}");
        }
    }
}
