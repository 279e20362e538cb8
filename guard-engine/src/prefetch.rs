//! Asks the CPU for a stream's state before a token needs it.
//!
//! A stream gets a token every few milliseconds, and by then its state has left the cache. The
//! token's path would wait for about fifty cache lines, one after the other. Asked for together,
//! they arrive together. It is only a hint, so a part that is forgotten here costs time alone.

use std::collections::VecDeque;
use std::task::Waker;

/// A part of a stream's state that points to more of it.
pub(crate) trait Prefetch {
    /// Asks for what it points to and the next token will touch. Its owner asks for its own bytes.
    fn prefetch(&self);
}

impl<T: Prefetch + ?Sized> Prefetch for Box<T> {
    #[inline(always)]
    fn prefetch(&self) {
        whole(&**self);
        T::prefetch(self);
    }
}

impl<T: Prefetch> Prefetch for Option<T> {
    #[inline(always)]
    fn prefetch(&self) {
        if let Some(part) = self {
            part.prefetch();
        }
    }
}

impl Prefetch for Waker {
    #[inline(always)]
    fn prefetch(&self) {
        lines(self.data().cast(), 0);
    }
}

/// Asks for a value's own bytes.
#[inline(always)]
pub(crate) fn whole<T: ?Sized>(value: &T) {
    lines(std::ptr::from_ref(value).cast(), size_of_val(value));
}

/// Asks for the first item of a list, which most streams never go beyond, and what it points to.
#[inline(always)]
pub(crate) fn first<T: Prefetch>(list: &[T]) {
    if let Some(item) = list.first() {
        whole(item);
        item.prefetch();
    }
}

/// Asks for the start of a buffer that each event fills anew.
#[inline(always)]
pub(crate) fn start<T>(buffer: &Vec<T>) {
    if buffer.capacity() > 0 {
        lines(buffer.as_ptr().cast(), (buffer.capacity() * size_of::<T>()).min(USUAL_EVENT));
    }
}

/// Asks for the end of a text that each token adds to.
#[inline(always)]
pub(crate) fn end(text: &[u8]) {
    if let Some(last) = text.last() {
        lines(last, LINE);
    }
}

/// Asks for the oldest item of a queue, or for the place of the next if it is empty.
#[inline(always)]
pub(crate) fn front<T>(queue: &VecDeque<T>) {
    if queue.capacity() > 0 {
        lines(queue.as_slices().0.as_ptr().cast(), size_of::<T>());
    }
}

#[inline(always)]
fn lines(start: *const u8, length: usize) {
    // The start need not be aligned, so the bytes may reach into one more line.
    for line in 0..=length.div_ceil(LINE) {
        branches::prefetch_read_data::<u8, FIRST_LEVEL>(start.wrapping_add(line * LINE));
    }
}

const LINE: usize = 64;
const USUAL_EVENT: usize = 256;
const FIRST_LEVEL: i32 = 0;
