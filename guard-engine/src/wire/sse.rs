//! The lines of one server-sent event, by the WHATWG rules.

use std::ops::Range;

#[derive(Debug, Eq, PartialEq)]
pub(crate) enum Line {
    /// This spans the value of a `data` field.
    Data(Range<usize>),
    /// This spans the value of a comment or another standard field, or all of a line that is
    /// neither.
    Other(Range<usize>),
}

pub(crate) const BOM: &[u8] = b"\xef\xbb\xbf";

/// Returns the lines of `event` that are not blank. Only a stream's first event may have a BOM.
pub(crate) fn lines(event: &[u8], is_first: bool) -> impl Iterator<Item = Line> {
    let mut at = if is_first && event.starts_with(BOM) { BOM.len() } else { 0 };
    std::iter::from_fn(move || {
        at += event[at..].iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
        let start = at;
        at += memchr::memchr2(b'\r', b'\n', &event[at..]).unwrap_or(event.len() - at);
        let line = &event[start..at];
        let name = &line[..memchr::memchr(b':', line).unwrap_or(line.len())];
        let rest = &line[name.len()..];
        let value =
            at - rest.strip_prefix(b": ").or(rest.strip_prefix(b":")).unwrap_or(rest).len()..at;
        Some(match name {
            _ if line.is_empty() => return None,
            b"data" => Line::Data(value),
            b"" | b"event" | b"id" | b"retry" => Line::Other(value),
            _ => Line::Other(start..at),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::frames::{Framer, Framing};

    /// Each case has a stream, and the data of the events that a conforming client dispatches.
    const CASES: &[(&[u8], &[&[u8]])] = &[
        (b"data: a\n\n", &[b"a"]),
        (b"\xef\xbb\xbfdata: a\n\n", &[b"a"]),
        (b"\xef\xbb\xbf\xef\xbb\xbfdata: a\n\ndata: b\n\n", &[b"b"]),
        (b"data: a\n\n\xef\xbb\xbfdata: b\n\n", &[b"a"]),
        (b"data: a\r\r", &[b"a"]),
        (b"data: a\r\ndata: b\r\n\r\ndata: c\r\n\r\n", &[b"a\nb", b"c"]),
        (b"data: a\n\rdata: b\r\n\n", &[b"a", b"b"]),
        (b"data: a\xe2\x80\xa8b\n\n", &[b"a\xe2\x80\xa8b"]),
        (b"data: a\n: ping\ndata: b\n\n", &[b"a\nb"]),
        (b": ping\n\n", &[]),
        (b"data: a\ndata:\ndata: b\n\n", &[b"a\n\nb"]),
        (b"data:a\n\n", &[b"a"]),
        (b"data:  a \n\n", &[b" a "]),
        (b"data:\ta\n\n", &[b"\ta"]),
        (b"data: a: b\n\n", &[b"a: b"]),
        (b"data\n\n", &[b""]),
        (b"data: a\ndata\n\n", &[b"a\n"]),
        (b"Data: a\n data: b\ndata : c\nfoo: d\ndata: e\n\n", &[b"e"]),
        (b"event: x\n\nid: 7\nretry: 9\ndata: a\n\n", &[b"a"]),
        (b"data: a\0z\xff\n\n", &[b"a\0z\xff"]),
        (b"data: a\n\nid: 9\ndata: b\n", &[b"a"]),
        (b"data: a", &[]),
    ];

    #[test]
    fn follows_the_standard_at_every_cut_and_loses_no_byte() {
        for (stream, expected) in CASES {
            for cut in 0..=stream.len() {
                let mut framer = Framer::new(Framing::Sse);
                let mut seen = Vec::new();
                let mut events = Vec::new();
                for piece in [&stream[..cut], &stream[cut..]] {
                    let each = |event: &[u8]| {
                        let data: Vec<_> = lines(event, seen.is_empty())
                            .filter_map(|line| match line {
                                Line::Data(value) => Some(&event[value]),
                                Line::Other(_) => None,
                            })
                            .collect();
                        if !data.is_empty() {
                            events.push(data.join(&b'\n'));
                        }
                        seen.extend_from_slice(event);
                        Ok::<_, ()>(())
                    };
                    framer.push(piece, each).unwrap();
                }
                assert_eq!(events, *expected, "{} cut at {cut}", stream.escape_ascii());
                assert_eq!([&seen, framer.tail()].concat(), *stream);
            }
        }
    }
}
