//! HTTP/1.x heads. `httparse` reads them; how a body is framed is decided here.

use httparse::Header;

use super::body::BodyLength;

pub(crate) const MAX_HEAD: usize = 64 * 1024;
pub(crate) const MAX_HEADERS: usize = 256;

/// Collects a head that arrives in pieces.
#[derive(Default)]
pub(crate) struct HeadBuffer(Vec<u8>);

pub(crate) struct HeadTooLarge;

impl HeadBuffer {
    /// Takes bytes off `input` up to the end of the head, and returns whether that was reached.
    pub(crate) fn fill(&mut self, input: &mut &[u8]) -> Result<bool, HeadTooLarge> {
        if self.0.is_empty() {
            *input =
                &input[input.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count()..];
        }
        while !input.is_empty() {
            let line = memchr::memchr(b'\n', input).map_or(input.len(), |at| at + 1);
            if self.0.len() + line > MAX_HEAD {
                return Err(HeadTooLarge);
            }
            self.0.extend_from_slice(&input[..line]);
            *input = &input[line..];
            if self.0.ends_with(b"\n\r\n") || self.0.ends_with(b"\n\n") {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Headers<'a>(pub(crate) &'a [Header<'a>]);

impl<'a> Headers<'a> {
    pub(crate) fn values(self, name: &'a str) -> impl Iterator<Item = &'a [u8]> {
        let named = move |header: &&Header<'_>| header.name.eq_ignore_ascii_case(name);
        self.0.iter().filter(named).map(|header| header.value.trim_ascii())
    }

    pub(crate) fn first(self, name: &'a str) -> Option<&'a [u8]> {
        self.values(name).next()
    }

    /// Returns the items of a header that is a comma-separated list.
    pub(crate) fn items(self, name: &'a str) -> impl Iterator<Item = &'a [u8]> {
        self.values(name)
            .flat_map(|value| value.split(|&byte| byte == b','))
            .map(<[u8]>::trim_ascii)
    }

    pub(crate) fn lists(self, name: &'a str, item: &str) -> bool {
        self.items(name).any(|listed| listed.eq_ignore_ascii_case(item.as_bytes()))
    }

    /// Tells whether the connection may carry another message (RFC 9112, section 9.3).
    pub(crate) fn keeps_alive(self, is_http_11: bool) -> bool {
        !self.lists("connection", "close") && (is_http_11 || self.lists("connection", "keep-alive"))
    }

    /// Returns the framing that the head declares, or why two readers might take it differently
    /// (RFC 9112, section 6.3).
    pub(crate) fn body_length(self, is_http_11: bool) -> Result<Option<BodyLength>, &'static str> {
        let mut lengths = self.values("content-length");
        let mut codings = self.items("transfer-encoding");
        match (lengths.next(), codings.next()) {
            (None, None) => Ok(None),
            (Some(_), Some(_)) => Err("both Content-Length and Transfer-Encoding are set"),
            (Some(_), None) if lengths.next().is_some() => Err("Content-Length is repeated"),
            (Some(length), None) => {
                let digits = str::from_utf8(length).ok().filter(|text| !text.starts_with('+'));
                let length = digits.and_then(|digits| digits.parse().ok());
                length
                    .map(|length| Some(BodyLength::Exactly(length)))
                    .ok_or("Content-Length is not a number")
            }
            (None, Some(_)) if !is_http_11 => Err("HTTP/1.0 has no Transfer-Encoding"),
            (None, Some(coding))
                if coding.eq_ignore_ascii_case(b"chunked") && codings.next().is_none() =>
            {
                Ok(Some(BodyLength::Chunked))
            }
            (None, Some(_)) => Err("Transfer-Encoding is not just chunked"),
        }
    }

    /// Appends the headers, less those of one hop and those named in `dropped`.
    pub(crate) fn forward(self, dropped: &[&str], out: &mut Vec<u8>) {
        for header in self.0 {
            if !HOP_BY_HOP.iter().chain(dropped).any(|name| header.name.eq_ignore_ascii_case(name))
            {
                write_header(header.name, header.value, out);
            }
        }
    }
}

pub(crate) fn write_header(name: &str, value: impl AsRef<[u8]>, out: &mut Vec<u8>) {
    for part in [name.as_bytes(), b": ", value.as_ref(), b"\r\n"] {
        out.extend_from_slice(part);
    }
}

/// Appends a request's head as it is, but with `authority` in its `Host`.
pub(crate) fn readdress(head: &[u8], authority: &str, out: &mut Vec<u8>) {
    let is_host = |line: &&[u8]| line.get(..5).is_some_and(|it| it.eq_ignore_ascii_case(b"host:"));
    let mut lines = head.trim_ascii_start().split_inclusive(|&byte| byte == b'\n');
    out.extend(lines.next().into_iter().flatten());
    write_header("Host", authority, out);
    out.extend(lines.filter(|line| !is_host(line)).flatten());
}

/// Appends the header that declares this framing, if there is one.
pub(crate) fn write_body_length(length: BodyLength, out: &mut Vec<u8>) {
    match length {
        BodyLength::Exactly(length) => write_header("Content-Length", length.to_string(), out),
        BodyLength::Chunked => write_header("Transfer-Encoding", "chunked", out),
        BodyLength::UntilClose => {}
    }
}

const HOP_BY_HOP: &[&str] = &[
    "connection",
    "content-length",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
