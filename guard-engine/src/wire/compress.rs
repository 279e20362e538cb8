//! Undoes a `Content-Encoding`, a block at a time, so that the caller can stop at its limit.

use std::io::Write;

use flate2::write::MultiGzDecoder;
use flate2::{Decompress, FlushDecompress, Status};
use zstd::stream::raw::{DParameter, Decoder, Operation};

use super::http::Headers;

pub(crate) struct Decompressor {
    format: Format,
    block: Vec<u8>,
    /// The data so far is a whole number of streams or frames.
    is_complete: bool,
}

enum Format {
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    /// Senders disagree on whether `deflate` has zlib's header, so the first byte decides.
    Deflate(Option<Decompress>),
    Zstd(Decoder<'static>),
}

/// The coding is unknown, or its data is damaged.
pub(crate) struct BadEncoding;

impl Decompressor {
    /// Makes the decompressor that the headers ask for, or `None` for a body that is not encoded.
    pub(crate) fn new(headers: Headers<'_>) -> Result<Option<Self>, BadEncoding> {
        let codings = headers.items("content-encoding").map(<[u8]>::to_ascii_lowercase);
        let mut codings = codings.filter(|coding| !matches!(&coding[..], b"" | b"identity"));
        let format = match (codings.next().as_deref(), codings.next()) {
            (None, _) => return Ok(None),
            (Some(b"gzip" | b"x-gzip"), None) => {
                Format::Gzip(Box::new(MultiGzDecoder::new(Vec::new())))
            }
            (Some(b"deflate"), None) => Format::Deflate(None),
            (Some(b"zstd"), None) => {
                let mut decoder = Decoder::new().map_err(|_| BadEncoding)?;
                decoder
                    .set_parameter(DParameter::WindowLogMax(ZSTD_WINDOW_LOG))
                    .map_err(|_| BadEncoding)?;
                Format::Zstd(decoder)
            }
            _ => return Err(BadEncoding),
        };
        Ok(Some(Self { format, block: Vec::new(), is_complete: true }))
    }

    /// Takes bytes off `input` and gives the next block; `None` once more input is needed.
    pub(crate) fn next(&mut self, input: &mut &[u8]) -> Result<Option<&[u8]>, BadEncoding> {
        loop {
            let read = self.step(input).ok_or(BadEncoding)?;
            *input = &input[read..];
            match (self.block.is_empty(), input.is_empty()) {
                (false, _) => return Ok(Some(&self.block)),
                (true, true) => return Ok(None),
                (true, false) if read == 0 => return Err(BadEncoding),
                (true, false) => {}
            }
        }
    }

    /// Fails if the data was cut short.
    pub(crate) fn finish(&mut self) -> Result<(), BadEncoding> {
        if let (Format::Gzip(decoder), false) = (&mut self.format, self.is_complete) {
            self.is_complete = decoder.try_finish().is_ok();
        }
        self.is_complete.then_some(()).ok_or(BadEncoding)
    }

    /// Fills the block anew, and returns how much input that took.
    fn step(&mut self, input: &[u8]) -> Option<usize> {
        self.block.clear();
        match &mut self.format {
            Format::Gzip(_) | Format::Deflate(None) if input.is_empty() => Some(0),
            Format::Gzip(decoder) => {
                self.is_complete = false;
                // Deflate expands by a thousand at most.
                let read = decoder.write(&input[..input.len().min(1024)]).ok()?;
                decoder.flush().ok()?;
                std::mem::swap(&mut self.block, decoder.get_mut());
                Some(read)
            }
            Format::Deflate(decoder) => {
                let decoder = decoder.get_or_insert_with(|| Decompress::new(input[0] & 0x0f == 8));
                let before = decoder.total_in();
                self.block.reserve(BLOCK_BYTES);
                let status =
                    decoder.decompress_vec(input, &mut self.block, FlushDecompress::None).ok()?;
                self.is_complete = status == Status::StreamEnd;
                Some((decoder.total_in() - before) as usize)
            }
            Format::Zstd(decoder) => {
                self.block.resize(BLOCK_BYTES, 0);
                let status = decoder.run_on_buffers(input, &mut self.block).ok()?;
                self.block.truncate(status.bytes_written);
                if status.bytes_read + status.bytes_written > 0 {
                    self.is_complete = status.remaining == 0;
                }
                Some(status.bytes_read)
            }
        }
    }
}

const BLOCK_BYTES: usize = 32 * 1024;
/// The window is 8 MiB, the most that RFC 9659 lets an HTTP sender use.
const ZSTD_WINDOW_LOG: u32 = 23;
