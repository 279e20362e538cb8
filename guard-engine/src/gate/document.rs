//! A body that is one JSON value.

use super::Terms;
use super::inspector::Inspector;
use super::part::Part;
use crate::dialect::{DOCUMENT, Meaning, Walker};
use crate::error::Interrupt;
use crate::wire::json::JsonError;

/// Held whole, so that an abort is a real 422. A large one leaves in instalments, unless it has
/// logprobs or ids, which text further on may yet condemn.
pub(super) struct Document {
    inspector: Inspector,
    walker: Walker,
    held: Vec<u8>,
    has_released: bool,
    has_mirror: bool,
}

pub(super) enum DocumentError {
    /// Nothing has left; these are all the bytes so far.
    NotJson(JsonError, Vec<u8>),
    Interrupt(Interrupt),
}

impl Document {
    /// The value starts at `offset`.
    pub(super) fn new(terms: &Terms, offset: usize) -> Self {
        let mut walker = Walker::default();
        walker.begin(offset);
        let inspector = Inspector::new(terms);
        Self { inspector, walker, held: Vec::new(), has_released: false, has_mirror: false }
    }

    pub(super) fn push(
        &mut self,
        bytes: &[u8],
        is_last: bool,
        out: &mut Vec<u8>,
    ) -> Result<(), DocumentError> {
        self.held.extend_from_slice(bytes);
        let known = self.walker.fields.len();
        match self.walker.walk(&DOCUMENT, &self.held, is_last) {
            Err(error) if self.has_released => return Err(DocumentError::Interrupt(error.into())),
            Err(error) => {
                return Err(DocumentError::NotJson(error, std::mem::take(&mut self.held)));
            }
            Ok(()) => {}
        }
        let new = &self.walker.fields[known..];
        self.has_mirror |= new.iter().any(|field| matches!(field.meaning, Meaning::Mirror { .. }));
        if !is_last && (self.has_mirror || (!self.has_released && self.held.len() < HELD_WHOLE)) {
            return Ok(());
        }

        let mut parts: Vec<Part> = Vec::new();
        let inspected =
            self.inspector.inspect_document(&self.held, &self.walker.fields, &mut parts);
        inspected.map_err(DocumentError::Interrupt)?;
        let length = self.walker.rebase();
        out.extend_from_slice(
            self.inspector
                .render(&self.held[..length], &parts)
                .map_err(DocumentError::Interrupt)?,
        );
        self.held.drain(..length);
        self.has_released = true;
        Ok(())
    }

    pub(super) fn memory(&self) -> usize {
        self.held.len() + size_of_val(&self.walker.fields[..])
    }

    pub(super) fn matched(&self) -> &[usize] {
        self.inspector.matched()
    }
}

const HELD_WHOLE: usize = 4 << 20;
