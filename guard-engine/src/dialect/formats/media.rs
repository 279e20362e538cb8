//! OpenAI's streams of transcription, speech and images.

use super::responses::TYPED;
use crate::dialect::Dialect;

pub(super) static DIALECT: Dialect = Dialect {
    recognises: |shape| {
        shape.kind_starts_with(&["transcript.", "speech.", "image_generation.", "image_edit."])
    },
    ..TYPED
};
