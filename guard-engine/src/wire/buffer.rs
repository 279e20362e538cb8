//! Keeps buffers as large as a stream needs them, and no larger.

/// Empties a buffer. It keeps its memory for the next event, unless one large event grew it.
pub(crate) fn recycle(buffer: &mut Vec<u8>) {
    if buffer.capacity() > MAX_KEPT {
        *buffer = Vec::new();
    }
    buffer.clear();
}

const MAX_KEPT: usize = 128 * 1024;
