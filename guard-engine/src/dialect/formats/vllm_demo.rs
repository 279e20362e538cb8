//! vLLM's demo server: `{"text": [...]}`, cumulative, with the prompt.

use crate::dialect::role::PathRole::*;
use crate::dialect::{BASE, Dialect, End};

pub(super) static DIALECT: Dialect = Dialect {
    recognises: |shape| shape.keys().eq([b"text"]) && shape.string("text").is_none(),
    fields: &[("text", Growing)],
    end: End::Body,
    ..BASE
};
