//! A body that is one JSON value, perhaps with binary tensors after it.

use super::ReplyContext;
use super::body::{Emit, Masked};
use super::inspector::Inspector;
use super::part::EventPart;
use crate::dialect::{DOCUMENT, TEXTLESS, Table, Tensors, Walker};
use crate::error::Interrupt;
use crate::wire::json::JsonError;

/// Held whole, so that an abort is a real 422. A large one leaves in instalments, unless a check
/// needs it whole, or it has logprobs or ids, which text further on may yet condemn.
pub(super) struct Document {
    table: &'static Table,
    inspector: Inspector,
    walker: Walker,
    held: Vec<u8>,
    is_checked: bool,
    has_released: bool,
    /// How much of what has left is binary data.
    pub(super) binary_length: usize,
}

pub(super) enum DocumentError {
    /// Nothing has left; these are all the bytes so far.
    NotJson(JsonError, Vec<u8>),
    Interrupt(Interrupt),
}

impl Document {
    /// The value starts at `offset`.
    pub(super) fn new(context: &ReplyContext, offset: usize) -> Self {
        let mut walker = Walker::default();
        walker.begin(offset);
        Self {
            table: if context.may_have_text { &DOCUMENT } else { &TEXTLESS },
            inspector: Inspector::new(context),
            walker,
            held: Vec::new(),
            is_checked: context.has_release(),
            has_released: false,
            binary_length: 0,
        }
    }

    pub(super) fn push(
        &mut self,
        bytes: &[u8],
        is_last: bool,
        emit: Emit<'_>,
    ) -> Result<(), DocumentError> {
        self.held.extend_from_slice(bytes);
        let walked = self.walker.walk(self.table, &self.held, is_last);
        let tensors = match walked {
            _ if is_last => Tensors::of_reply(&self.held, &mut self.walker, walked),
            Err(JsonError::Trailing) if self.walker.has_binary_data => return Ok(()),
            _ => walked.map(|()| Tensors::default()),
        };
        let tensors = match tensors {
            Ok(tensors) => tensors,
            Err(error) if self.has_released || self.walker.has_binary_data => {
                return Err(DocumentError::Interrupt(error.into()));
            }
            Err(error) => {
                return Err(DocumentError::NotJson(error, std::mem::take(&mut self.held)));
            }
        };
        let is_small = !self.has_released && self.held.len() < HELD_WHOLE;
        if !is_last && (is_small || self.is_checked || self.walker.must_stay_whole) {
            return Ok(());
        }
        self.release(&tensors, is_last, emit).map_err(DocumentError::Interrupt)
    }

    pub(super) fn memory(&self) -> usize {
        self.held.len() + size_of_val(&self.walker.fields[..])
    }

    pub(super) fn matched(&self) -> &[usize] {
        self.inspector.matched()
    }

    fn release(
        &mut self,
        tensors: &Tensors,
        is_last: bool,
        emit: Emit<'_>,
    ) -> Result<(), Interrupt> {
        let mut parts: Vec<EventPart> = Vec::new();
        self.inspector.inspect_document(&self.held, &self.walker.fields, &mut parts)?;
        if is_last {
            self.inspector.settle()?;
        }
        let walked = self.walker.rebase();
        let length = if is_last { self.held.len() } else { walked };
        let body = &self.held[..length];
        self.inspector.edit(body, &parts)?;
        self.binary_length = tensors.resize(body, &mut self.inspector.edits);
        self.inspector.read(body, &parts, false, 0);
        let (bytes, pieces) = self.inspector.render(body);
        if !bytes.is_empty() {
            emit(Masked::Document(bytes, pieces))?;
        }
        self.held.drain(..length);
        self.has_released = true;
        Ok(())
    }
}

const HELD_WHOLE: usize = 4 << 20;
