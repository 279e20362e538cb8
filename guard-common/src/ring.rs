//! A stream of 64-bit words from one process to another, through shared memory.
//!
//! Neither end trusts the other. Each keeps its own position privately and checks the peer's, and
//! all access is atomic, so a peer can garble the words but do no other harm.

use core::sync::atomic::{AtomicU64, Ordering, fence};

/// The peer's position is impossible.
#[derive(Debug, Eq, PartialEq)]
pub struct Corrupt;

#[derive(Default)]
pub struct Writer {
    position: u64,
}

#[derive(Default)]
pub struct Reader {
    position: u64,
}

/// The outcome of one read or write.
#[derive(Debug, Eq, PartialEq)]
pub struct Moved {
    pub words: usize,
    /// The peer has gone to sleep, and must be woken.
    pub wakes_peer: bool,
}

impl Writer {
    /// Writes as many words as fit. If some are left, the reader wakes this end once there is room.
    pub fn write(&mut self, ring: &[AtomicU64], mut words: &[[u8; 8]]) -> Result<Moved, Corrupt> {
        let data = &ring[HEADER_WORDS..];
        let mut written = 0;
        for is_last_try in [false, true] {
            let used = self.position.wrapping_sub(ring[READ].load(Ordering::Acquire));
            let room = (data.len() as u64).checked_sub(used).ok_or(Corrupt)? as usize;
            for word in words.split_off(..room.min(words.len())).unwrap_or_default() {
                data[self.position as usize % data.len()]
                    .store(u64::from_ne_bytes(*word), Ordering::Relaxed);
                self.position += 1;
                written += 1;
            }
            ring[WRITTEN].store(self.position, Ordering::Release);
            if words.is_empty() || is_last_try {
                break;
            }
            ask_to_be_woken(&ring[WRITER_SLEEPS]);
        }
        Ok(Moved { words: written, wakes_peer: written > 0 && was_asleep(&ring[READER_SLEEPS]) })
    }
}

impl Reader {
    /// Takes every word in the ring. The writer will wake this end when there are more.
    pub fn read(
        &mut self,
        ring: &[AtomicU64],
        mut take: impl FnMut([u8; 8]),
    ) -> Result<Moved, Corrupt> {
        let data = &ring[HEADER_WORDS..];
        // This comes first, so that a word written from now on is seen below or brings a wake-up.
        ask_to_be_woken(&ring[READER_SLEEPS]);
        let words = ring[WRITTEN].load(Ordering::Acquire).wrapping_sub(self.position);
        if words > data.len() as u64 {
            return Err(Corrupt);
        }
        for _ in 0..words {
            take(data[self.position as usize % data.len()].load(Ordering::Relaxed).to_ne_bytes());
            self.position += 1;
        }
        ring[READ].store(self.position, Ordering::Release);
        Ok(Moved {
            words: words as usize,
            wakes_peer: words > 0 && was_asleep(&ring[WRITER_SLEEPS]),
        })
    }
}

/// Splits the first message from the bytes after it, once all of it has arrived. A message is its
/// length in one word, followed by its bytes in whole words.
pub fn split_message(bytes: &[u8], max_length: usize) -> Result<Option<Split<'_>>, Corrupt> {
    let Some((length, body)) = bytes.split_first_chunk() else { return Ok(None) };
    let length = usize::try_from(u64::from_le_bytes(*length)).ok();
    let length = length.filter(|&length| length <= max_length).ok_or(Corrupt)?;
    let split = body.split_at_checked(length.next_multiple_of(8));
    Ok(split.map(|(padded, rest)| (&padded[..length], rest)))
}

type Split<'a> = (&'a [u8], &'a [u8]);

// Of one end's flag and the other's position, the two fences let at least one be seen.
fn ask_to_be_woken(flag: &AtomicU64) {
    flag.store(1, Ordering::Relaxed);
    fence(Ordering::SeqCst);
}

fn was_asleep(flag: &AtomicU64) -> bool {
    fence(Ordering::SeqCst);
    flag.swap(0, Ordering::Relaxed) != 0
}

// Each of these words has a cache line to itself.
const WRITTEN: usize = 0;
const READ: usize = 8;
const READER_SLEEPS: usize = 16;
const WRITER_SLEEPS: usize = 24;
/// A ring is this many words, and then its data.
pub const HEADER_WORDS: usize = 32;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wraps_round_and_wakes_whoever_waits() {
        let ring = [const { AtomicU64::new(0) }; HEADER_WORDS + 3];
        let mut writer = Writer::default();
        let mut reader = Reader::default();
        let mut next = 0;
        let words: [_; 5] = core::array::from_fn(|index| [index as u8; 8]);
        let mut read = || {
            reader.read(&ring, |word| {
                assert_eq!(word, words[next]);
                next += 1;
            })
        };
        assert_eq!(read(), Ok(Moved { words: 0, wakes_peer: false }));
        assert_eq!(writer.write(&ring, &words), Ok(Moved { words: 3, wakes_peer: true }));
        assert_eq!(read(), Ok(Moved { words: 3, wakes_peer: true }));
        assert_eq!(writer.write(&ring, &words[3..4]), Ok(Moved { words: 1, wakes_peer: true }));
        assert_eq!(writer.write(&ring, &words[4..]), Ok(Moved { words: 1, wakes_peer: false }));
        assert_eq!(read(), Ok(Moved { words: 2, wakes_peer: false }));
    }

    #[test]
    fn refuses_an_impossible_position() {
        for position in [4, u64::MAX - 3] {
            let ring = [const { AtomicU64::new(0) }; HEADER_WORDS + 3];
            ring[WRITTEN].store(position, Ordering::Relaxed);
            ring[READ].store(position, Ordering::Relaxed);
            assert_eq!(Reader::default().read(&ring, drop), Err(Corrupt));
            assert_eq!(Writer::default().write(&ring, &[[0; 8]]), Err(Corrupt));
        }
    }
}
