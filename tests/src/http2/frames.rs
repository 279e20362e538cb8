//! HTTP/2's frames by hand, for a peer that no library would be.

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RST_STREAM: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const PING: u8 = 6;
pub const GOAWAY: u8 = 7;
pub const CONTINUATION: u8 = 9;

pub const END_STREAM: u8 = 1;
pub const END_HEADERS: u8 = 4;

/// Gives a client's preface, with its settings.
pub fn preface() -> Vec<u8> {
    [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(SETTINGS, 0, 0, &[])].concat()
}

pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Writes headers with no compression. Each name and value must be shorter than 127 bytes.
pub fn headers(headers: &[(&str, &str)]) -> Vec<u8> {
    let string = |text: &str| [&[text.len() as u8], text.as_bytes()].concat();
    headers
        .iter()
        .flat_map(|(name, value)| [vec![0], string(name), string(value)].concat())
        .collect()
}

/// Gives the head of a request.
pub fn request(stream: u32, method: &str, flags: u8) -> Vec<u8> {
    let head = [(":method", method), (":scheme", "http"), (":path", "/"), (":authority", "a")];
    frame(HEADERS, flags, stream, &headers(&head))
}

/// Gives the kind, the stream and the payload of each whole frame.
pub fn split(mut wire: &[u8]) -> Vec<(u8, u32, &[u8])> {
    let mut frames = Vec::new();
    while let Some((&[high, middle, low, kind, _, ref stream @ ..], rest)) =
        wire.split_first_chunk::<9>()
        && let Some((payload, rest)) =
            rest.split_at_checked(u32::from_be_bytes([0, high, middle, low]) as usize)
    {
        frames.push((kind, u32::from_be_bytes(*stream), payload));
        wire = rest;
    }
    frames
}

/// Gives the error code of the last GOAWAY.
pub fn goaway_code(wire: &[u8]) -> Option<u8> {
    split(wire).iter().rfind(|(kind, ..)| *kind == GOAWAY).map(|(.., payload)| payload[7])
}
