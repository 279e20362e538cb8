//! Compares the verdict ring with a `VecDeque`, and then lets a peer corrupt it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use guard_common::ring::{HEADER_WORDS, Reader, Writer, split_message};

/// Each nine bytes are an operation and a word.
pub fn ring(data: &[u8]) {
    const CAPACITY: usize = 5;
    let ring = [const { AtomicU64::new(0) }; HEADER_WORDS + CAPACITY];
    let mut writer = Writer::default();
    let mut reader = Reader::default();
    let mut model = VecDeque::<[u8; 8]>::new();
    let mut inbox = Vec::new();
    let mut is_garbled = false;
    let mut reader_sleeps = false;
    let mut writer_sleeps = false;
    for &[operation, ref word @ ..] in data.as_chunks::<9>().0 {
        match operation {
            0..128 => {
                let words = vec![*word; usize::from(operation % 8)];
                let moved = writer.write(&ring, &words);
                let room = CAPACITY - model.len();
                if !is_garbled {
                    let moved = moved.unwrap();
                    assert_eq!(moved.words, words.len().min(room));
                    assert_eq!(moved.wakes_peer, reader_sleeps && moved.words > 0);
                    model.extend(&words[..moved.words]);
                    reader_sleeps &= !moved.wakes_peer;
                    writer_sleeps |= moved.words < words.len();
                }
            }
            128..192 => {
                let mut words = Vec::new();
                let moved = reader.read(&ring, |word| words.push(word));
                assert!(words.len() <= CAPACITY);
                if !is_garbled {
                    assert_eq!(words, Vec::from_iter(model.drain(..)));
                    assert_eq!(moved.unwrap().wakes_peer, writer_sleeps && !words.is_empty());
                    (reader_sleeps, writer_sleeps) = (true, writer_sleeps && words.is_empty());
                }
                inbox.extend(words.concat());
            }
            _ => {
                ring[usize::from(operation) % ring.len()]
                    .store(u64::from_le_bytes(*word), Ordering::Relaxed);
                is_garbled = true;
            }
        }
    }
    let mut rest = &inbox[..];
    while let Ok(Some((message, after))) = split_message(rest, 100) {
        assert!(message.len() <= 100 && after.len() + message.len() < rest.len());
        assert!(after.len().is_multiple_of(8));
        rest = after;
    }
}
