//! Puts values back in the place of their stand-ins, in a text that has been masked.
//!
//! A stand-in inside a link's destination stays, since a renderer would send its value away. That
//! is judged on the text as the client gets it, because masks and values can make links too.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use serde::Deserialize;

use super::decode::Decoder;
use super::{
    Action, Destinations, Detector, ExchangeValues, Masker, Pattern, Rule, Scanner, Syntax,
    ValueAccess,
};
use crate::wire::escape;

/// What kind of text a value lands in.
#[derive(Clone, Copy, Deserialize, Eq, Hash, PartialEq)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Landing {
    Text,
    Tools,
}

/// Takes the pieces of one text in order.
#[derive(Clone)]
pub(crate) struct Restorer {
    landing: Landing,
    written: Written,
    /// The stand-in that the last piece has ended in was replaced, so its rest is dropped.
    is_replacing: bool,
}

/// Follows what has been written. Each string of a JSON text is a text of its own, as it is where
/// a server sends the arguments of a call as an object.
#[derive(Clone, Default)]
struct Written {
    decoder: Decoder,
    after_backslash: bool,
    links: Scanner,
    /// Where the run of characters began that has no space in it.
    word_start: usize,
}

impl Restorer {
    pub(crate) fn new(syntax: Syntax, landing: Landing) -> Self {
        let mut written = Written::default();
        written.reset(syntax);
        Self { landing, written, is_replacing: false }
    }

    /// Compiles what every restorer needs, which would stall a relay thread.
    pub(crate) fn prepare() {
        LazyLock::force(&LINKS);
    }

    /// Returns a masked text as its client will get it.
    pub(crate) fn whole(
        values: &Arc<ExchangeValues>,
        (syntax, landing): (Syntax, Landing),
        text: &[u8],
    ) -> Vec<u8> {
        let mut scanner = Scanner::default();
        scanner.reset(syntax);
        scanner.attach(Some(ValueAccess::reading(values)));
        scanner.push(&NO_RULES, text, &mut |_| {});
        let mut restored = Vec::new();
        let masker = &mut Masker::default();
        Self::new(syntax, landing).write(masker, (&NO_RULES, &scanner), 0, text, &mut restored);
        restored
    }

    /// Does what [`Masker::write`] does, and restores the stand-ins that no mask touches.
    pub(crate) fn write(
        &mut self,
        masker: &mut Masker,
        (detector, scanner): (&Detector, &Scanner),
        offset: usize,
        text: &[u8],
        out: &mut Vec<u8>,
    ) {
        let end = offset + text.len();
        let mut mask = |range: Range<usize>, out: &mut Vec<u8>| {
            let piece = &text[range.start - offset..range.end - offset];
            masker.write(detector, scanner, range.start, piece, out);
        };
        let mut at = offset;
        for (vault, found) in scanner.stand_ins(offset..end).filter(|_| !text.is_empty()) {
            let piece = found.range.start.max(offset)..found.range.end.min(end);
            self.written.follow(out, |out| mask(at..piece.start, out));
            at = piece.end;
            if found.range.start >= offset {
                let is_free = !scanner.touches(found.range.clone()) && !self.written.is_in_link();
                let value = is_free.then(|| vault.restore(&found.entry, self.landing)).flatten();
                self.is_replacing = value.is_some();
                self.written.follow(out, |out| match scanner.syntax() {
                    Syntax::Json => escape::escape(value.unwrap_or_default(), out),
                    Syntax::Plain => out.extend_from_slice(value.unwrap_or_default()),
                });
            }
            match self.is_replacing {
                // The masker must still know where in a JSON text it is.
                true => mask(piece, &mut Vec::new()),
                false => self.written.follow(out, |out| mask(piece, out)),
            }
        }
        self.written.follow(out, |out| mask(at..end, out));
    }
}

impl Written {
    fn reset(&mut self, syntax: Syntax) {
        self.decoder.reset(syntax);
        if syntax == Syntax::Json {
            // It undoes escapes only inside a string.
            self.decoder.push(b"\"", &mut |_| {});
        }
        self.links.reset(Syntax::Plain);
        self.word_start = 0;
    }

    /// Reads what `write` appends to `out`.
    fn follow(&mut self, out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
        let mut start = out.len();
        write(out);
        if self.decoder.syntax == Syntax::Json {
            let mut string_start = None;
            for (at, &byte) in out.iter().enumerate().skip(start) {
                if byte == b'"' && !self.after_backslash {
                    string_start = Some(at + 1);
                }
                self.after_backslash = byte == b'\\' && !self.after_backslash;
            }
            if let Some(string_start) = string_start {
                self.reset(Syntax::Json);
                start = string_start;
            }
        }
        let Self { decoder, links, word_start, .. } = self;
        decoder.push(&out[start..], &mut |text| {
            let space = text.iter().rposition(u8::is_ascii_whitespace);
            *word_start = space.map_or(*word_start, |at| links.len() + at + 1);
            links.push(&LINKS, text, &mut |_| {});
        });
        decoder.forget_before(links.len());
        links.forget_before(links.len());
    }

    /// Whether a letter that came next would be a part of a destination. Renderers take a bare
    /// link to the next space, which is further than the rules for links look.
    fn is_in_link(&self) -> bool {
        let mut links = self.links.clone();
        links.push(&LINKS, b"X", &mut |_| {});
        links.settled() < links.len() || links.touches(self.word_start..links.len())
    }
}

static LINKS: LazyLock<Arc<Detector>> = LazyLock::new(|| {
    let pattern = Pattern::Links { allowed: Arc::new(Destinations::default()), images_only: false };
    let rule = Rule { is_exact: true, ..Rule::new("link", Action::Mask) };
    Detector::new(vec![(rule, vec![pattern])]).expect("the forms of links compile")
});

static NO_RULES: LazyLock<Arc<Detector>> =
    LazyLock::new(|| Detector::new(Vec::new()).expect("there is nothing to compile"));
