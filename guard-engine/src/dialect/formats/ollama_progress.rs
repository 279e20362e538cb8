//! The lines that Ollama's `pull`, `push` and `create` stream.

use crate::dialect::ending::{error_string, filtered_string};
use crate::dialect::role::PathRole::*;
use crate::dialect::{BASE, Dialect, End};

pub(super) static DIALECT: Dialect = Dialect {
    recognises: |shape| {
        let known = |key: &[u8]| matches!(key, b"status" | b"digest" | b"total" | b"completed");
        shape.has("status") && shape.keys().all(known)
    },
    fields: &[("status", Complete), ("digest", Label), ("{total,completed}", Count)],
    end: End::Body,
    filtered: filtered_string,
    error: error_string,
    ..BASE
};
