//! Takes the framing off an HTTP/1.1 body (RFC 9112, sections 6 and 7).

/// How the end of a body is told.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum BodyLength {
    Exactly(u64),
    Chunked,
    UntilClose,
}

pub(crate) struct BodyReader {
    state: State,
    /// This counts the bytes of the current chunk header, or of the trailers.
    overhead: usize,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum State {
    Plain(u64),
    UntilClose,
    Size(Option<u64>),
    Extension(u64),
    SizeLf(u64),
    Chunk(u64),
    ChunkCr,
    ChunkLf,
    Trailer { is_empty: bool },
    TrailerLf { is_last: bool },
}

#[derive(Debug, Eq, PartialEq)]
pub(crate) struct BadChunk;

impl BodyReader {
    pub(crate) fn new(length: BodyLength) -> Self {
        let state = match length {
            BodyLength::Exactly(length) => State::Plain(length),
            BodyLength::Chunked => State::Size(None),
            BodyLength::UntilClose => State::UntilClose,
        };
        Self { state, overhead: 0 }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.state == State::Plain(0)
    }

    pub(crate) fn ends_at_close(&self) -> bool {
        self.state == State::UntilClose
    }

    /// Takes the next piece of content off `input`; `None` once the input or the body has ended.
    /// Chunk extensions and trailers are dropped.
    #[inline]
    pub(crate) fn next<'a>(&mut self, input: &mut &'a [u8]) -> Result<Option<&'a [u8]>, BadChunk> {
        if self.state == State::Size(None)
            && let Some(content) = small_chunk(input)
        {
            self.overhead = "\r\n".len();
            return Ok(Some(content));
        }
        while let (Some((&byte, rest)), false) = (input.split_first(), self.is_done()) {
            let left = match self.state {
                State::Plain(left) | State::Chunk(left) => left,
                State::UntilClose => u64::MAX,
                _ => {
                    self.state = self.after(byte)?;
                    *input = rest;
                    continue;
                }
            };
            let (content, rest) = input.split_at(left.min(input.len() as u64) as usize);
            *input = rest;
            self.overhead = 0;
            self.state = match (self.state, left - content.len() as u64) {
                (State::Plain(_), left) => State::Plain(left),
                (State::Chunk(_), 0) => State::ChunkCr,
                (State::Chunk(_), left) => State::Chunk(left),
                (state, _) => state,
            };
            return Ok(Some(content));
        }
        Ok(None)
    }

    /// Returns the state after a byte. Line ends are strict, since requests can be smuggled where
    /// two parsers disagree.
    fn after(&mut self, byte: u8) -> Result<State, BadChunk> {
        self.overhead += 1;
        Ok(match (self.state, byte) {
            _ if self.overhead > MAX_OVERHEAD => return Err(BadChunk),
            (State::Size(Some(size)) | State::Extension(size), b'\r') => State::SizeLf(size),
            (State::Size(Some(size)), b';' | b' ' | b'\t') => State::Extension(size),
            (State::Size(size), _) => {
                let digit = char::from(byte).to_digit(16).ok_or(BadChunk)?;
                let shifted = size.unwrap_or(0).checked_mul(16).ok_or(BadChunk)?;
                State::Size(Some(shifted + u64::from(digit)))
            }
            (State::SizeLf(0), b'\n') => State::Trailer { is_empty: true },
            (State::SizeLf(size), b'\n') => State::Chunk(size),
            (State::ChunkCr, b'\r') => State::ChunkLf,
            (State::ChunkLf, b'\n') => State::Size(None),
            (State::TrailerLf { is_last: true }, b'\n') => State::Plain(0),
            (State::TrailerLf { is_last: false }, b'\n') => State::Trailer { is_empty: true },
            (_, b'\n') => return Err(BadChunk),
            (State::Extension(size), _) => State::Extension(size),
            (State::Trailer { is_empty }, b'\r') => State::TrailerLf { is_last: is_empty },
            (State::Trailer { .. }, _) => State::Trailer { is_empty: false },
            _ => return Err(BadChunk),
        })
    }
}

/// Takes a chunk of the kind that a token comes in, if all of it is there.
#[inline]
fn small_chunk<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let digit = |byte: u8| char::from(byte).to_digit(16).map(|value| value as usize);
    let (size, rest) = match **input {
        [a, b, b'\r', b'\n', ref rest @ ..] => (digit(a)? << 4 | digit(b)?, rest),
        [a, b, c, b'\r', b'\n', ref rest @ ..] => {
            (digit(a)? << 8 | digit(b)? << 4 | digit(c)?, rest)
        }
        _ => return None,
    };
    let (content, rest) = rest.split_at_checked(size).filter(|_| size > 0)?;
    *input = rest.strip_prefix(b"\r\n")?;
    Some(content)
}

/// Appends one chunk. An empty one ends the body.
pub(crate) fn write_chunk(content: &[u8], out: &mut Vec<u8>) {
    // The size is formatted by hand: `fmt` is cold in the cache, and this runs for each token.
    for place in (0..=content.len().max(1).ilog2() / 4).rev() {
        out.push(b"0123456789abcdef"[content.len() >> (4 * place) & 0xf]);
    }
    out.extend_from_slice(b"\r\n");
    out.extend_from_slice(content);
    out.extend_from_slice(b"\r\n");
}

pub(crate) const MAX_OVERHEAD: usize = 16 * 1024;

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the content, and what follows the body.
    fn read(wire: &[u8], step: usize) -> Result<(Vec<u8>, Vec<u8>), BadChunk> {
        let mut reader = BodyReader::new(BodyLength::Chunked);
        let mut content = Vec::new();
        let mut after = Vec::new();
        for mut piece in wire.chunks(step) {
            while let Some(bytes) = reader.next(&mut piece)? {
                content.extend_from_slice(bytes);
            }
            after.extend_from_slice(piece);
        }
        assert!(reader.is_done());
        Ok((content, after))
    }

    #[test]
    fn reads_chunks_at_any_cut() {
        let wire = b"3\r\nabc\r\n0A;x=\"y\"\r\n0123456789\r\n0\r\nTrailer: 1\r\n\r\nNEXT";
        for step in 1..=wire.len() {
            assert_eq!(read(wire, step), Ok((b"abc0123456789".to_vec(), b"NEXT".to_vec())));
        }
    }

    #[test]
    fn reads_sizes_as_httparse_does() {
        for size in ["1", "f", "00ff", "1F ", "10;name"] {
            let header = format!("{size}\r\n");
            let (_, length) = httparse::parse_chunk_size(header.as_bytes()).unwrap().unwrap();
            let wire = format!("{header}{}\r\n0\r\n\r\n", "x".repeat(length as usize));
            assert_eq!(read(wire.as_bytes(), 3).unwrap().0.len() as u64, length);
        }
    }

    #[test]
    fn writes_sizes_as_the_standard_library_does() {
        for length in [0, 1, 15, 16, 255, 256, 4096, 70_000] {
            let content = "x".repeat(length);
            let mut wire = Vec::new();
            write_chunk(content.as_bytes(), &mut wire);
            assert_eq!(wire, format!("{length:x}\r\n{content}\r\n").as_bytes());
        }
    }

    #[test]
    fn refuses_loose_framing() {
        let endless = format!("1;{}", "x".repeat(MAX_OVERHEAD));
        for wire in [
            "\r\n",
            "x\r\n",
            "-1\r\n",
            "0x1\r\n",
            "1\na",
            "1;\nb\r\n",
            "1\r\nab\r\n",
            "10000000000000000\r\n",
            &endless,
        ] {
            assert_eq!(read(wire.as_bytes(), 1), Err(BadChunk), "{wire:?}");
        }
    }
}
