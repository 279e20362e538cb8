//! WebSocket frames as a peer writes and reads them, with none of the engine's code.

pub const REQUEST: &str = "GET /v1/realtime HTTP/1.1\r\nHost: test\r\nConnection: Upgrade\r\n\
    Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\
    Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n";

/// These constants are first bytes of frames.
pub const TEXT: u8 = 0x81;
pub const CLOSE: u8 = 0x88;
pub const PING: u8 = 0x89;

pub fn accept(key: &str) -> String {
    let accept = tungstenite::handshake::derive_accept_key(key.as_bytes());
    format!(
        "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Accept: {accept}\r\n\r\n"
    )
}

/// Builds a frame as a server sends it.
pub fn frame(first: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    [&header(first, payload.as_ref().len()), payload.as_ref()].concat()
}

/// Builds a frame as a client sends it.
pub fn masked_frame(first: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let mut frame = header(first, payload.as_ref().len());
    let mask = [1, 2, 3, 4];
    frame[1] |= 0x80;
    frame.extend(mask);
    frame.extend(payload.as_ref().iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask));
    frame
}

/// Builds a text message in two frames, with a ping between them.
pub fn fragmented(text: &str) -> Vec<u8> {
    let (first, second) = text.as_bytes().split_at(text.len() / 2);
    [frame(0x01, first), frame(PING, "p"), frame(0x80, second)].concat()
}

/// Returns the first byte and the payload of each frame after the HTTP head.
pub fn frames(wire: &[u8]) -> Vec<(u8, Vec<u8>)> {
    let mut rest = &wire[crate::http::Message::parse(wire).unwrap().length..];
    let mut frames = Vec::new();
    while let Some(&[first, second]) = rest.split_off(..2) {
        let mut take = |length| rest.split_off(..length).unwrap();
        let number = |bytes: &[u8]| bytes.iter().fold(0, |n, &byte| n << 8 | usize::from(byte));
        let length = match second & 0x7f {
            126 => number(take(2)),
            127 => number(take(8)),
            length => length.into(),
        };
        let mask = if second & 0x80 == 0 { &[0] } else { take(4) };
        let payload = take(length).iter().zip(mask.iter().cycle()).map(|(byte, mask)| byte ^ mask);
        frames.push((first, payload.collect()));
    }
    frames
}

pub fn texts(wire: &[u8]) -> Vec<String> {
    let texts = frames(wire).into_iter().filter(|(first, _)| *first == TEXT);
    texts.map(|(_, payload)| String::from_utf8(payload).unwrap()).collect()
}

fn header(first: u8, length: usize) -> Vec<u8> {
    match length {
        ..126 => vec![first, length as u8],
        126..65_536 => [&[first, 126], &(length as u16).to_be_bytes()[..]].concat(),
        _ => [&[first, 127], &(length as u64).to_be_bytes()[..]].concat(),
    }
}
