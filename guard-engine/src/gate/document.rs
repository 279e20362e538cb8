//! A body that is one JSON value, perhaps with binary tensors after it.

use super::Finding;
use super::inspector::{Inspector, Pass};
use super::outlet::{Contexts, Outlet};
use super::part::EventPart;
use crate::dialect::{DOCUMENT, TEXTLESS, Table, Tensors, Walker};
use crate::error::Interrupt;
use crate::task::{self, Lent};
use crate::wire::buffer::recycle;
use crate::wire::json::JsonError;

/// It is held whole, so that an abort is a real 422. A large one leaves in instalments, unless a
/// check needs it whole, or it has logprobs or ids, which text further on may yet condemn.
pub(super) struct Document {
    table: &'static Table,
    /// A worker has it while a large instalment is masked.
    reader: Lent<DocumentReader, Interrupt>,
    /// What has come while an instalment was being masked or waited to leave.
    arrived: Vec<u8>,
    has_ended: bool,
    /// A reload has come that the reader does not know of.
    is_revised: bool,
    /// How many instalments have left.
    released: u64,
    /// The reader's memory and findings, as they were when it was last here.
    memory: usize,
    pub(super) findings: Vec<Finding>,
    /// How much of what has left is binary data.
    pub(super) binary_length: usize,
}

pub(super) enum DocumentError {
    /// Nothing has left; these are all the bytes so far.
    NotJson(JsonError, Vec<u8>),
    Interrupt(Interrupt),
}

struct DocumentReader {
    inspector: Inspector,
    walker: Walker,
    held: Vec<u8>,
    /// Known once the whole value has been walked.
    tensors: Option<Tensors>,
    instalment: Option<Instalment>,
    is_finished: bool,
}

/// The start of `held`, masked and ready to leave.
struct Instalment {
    length: usize,
    /// It is `None` if masking has changed nothing.
    masked: Option<Vec<u8>>,
    binary_length: usize,
}

impl Document {
    /// The value starts at `offset`.
    pub(super) fn new(contexts: &Contexts, offset: usize) -> Self {
        let mut walker = Walker::default();
        walker.begin(offset);
        let reader = DocumentReader {
            inspector: Inspector::new(contexts),
            walker,
            held: Vec::new(),
            tensors: None,
            instalment: None,
            is_finished: false,
        };
        Self {
            table: if contexts.first.may_have_text { &DOCUMENT } else { &TEXTLESS },
            reader: Lent::new(reader),
            arrived: Vec::new(),
            has_ended: false,
            is_revised: false,
            released: 0,
            memory: 0,
            findings: Vec::new(),
            binary_length: 0,
        }
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.arrived.extend_from_slice(bytes);
    }

    pub(super) fn finish(&mut self) {
        self.has_ended = true;
    }

    pub(super) fn revise(&mut self) {
        self.is_revised = true;
    }

    /// Takes each step that is possible now: it walks, masks and sends.
    pub(super) fn poll(&mut self, outlet: &mut Outlet<'_>) -> Result<(), DocumentError> {
        let result = self.advance(outlet);
        if let Some(reader) = self.reader.get() {
            self.memory = reader.memory();
            self.findings = reader.inspector.findings("response").collect();
        }
        result
    }

    /// Whether a part that is complete waits for a worker or a check.
    pub(super) fn is_holding(&self) -> bool {
        self.reader.get().is_none_or(|reader| reader.instalment.is_some())
    }

    pub(super) fn awaits_worker(&self) -> bool {
        self.reader.get().is_none()
    }

    pub(super) fn memory(&self) -> usize {
        self.memory + self.arrived.len()
    }

    fn advance(&mut self, outlet: &mut Outlet<'_>) -> Result<(), DocumentError> {
        while let Some(reader) = self.reader.poll()? {
            if std::mem::take(&mut self.is_revised) {
                reader.inspector.revise(outlet.contexts);
                reader.instalment = None;
            }
            if reader.instalment.is_some() && reader.inspector.awaits_entities() {
                break;
            }
            if reader.instalment.is_some() && reader.inspector.learn_entities() {
                reader.instalment = None;
            }
            if reader.instalment.is_some() || reader.is_finished {
                if !reader.is_finished {
                    outlet.preview(self.released, None, reader.inspector.pieces())?;
                }
                // It leaves only once its end has been judged too.
                if reader.tensors.is_some() {
                    outlet.end()?;
                }
                if outlet.barrier()? <= self.released || reader.is_finished {
                    return Ok(());
                }
                self.binary_length = reader.send(self.released, outlet)?;
                self.released += 1;
                outlet.note_released(self.released);
                continue;
            }
            reader.held.extend_from_slice(&self.arrived);
            recycle(&mut self.arrived);
            reader.walk(self.table, self.has_ended, self.released > 0)?;
            let is_small = self.released == 0 && reader.held.len() < MAX_HELD_WHOLE;
            let stays_whole = is_small || outlet.has_release() || reader.walker.must_stay_whole;
            if !self.has_ended && (stays_whole || reader.walker.position() == 0) {
                outlet.barrier()?;
                return Ok(());
            }
            self.memory = reader.memory();
            let prompt = if reader.walker.must_stay_whole {
                outlet.contexts.first.sent_prompt.memory()
            } else {
                0
            };
            let cost =
                task::cost(reader.scanned_length() + prompt, Inspector::NANOSECONDS_PER_BYTE);
            self.reader.start(&outlet.contexts.first.spawner(), cost, DocumentReader::mask);
        }
        outlet.barrier()?;
        Ok(())
    }
}

impl DocumentReader {
    fn walk(
        &mut self,
        table: &Table,
        is_last: bool,
        has_released: bool,
    ) -> Result<(), DocumentError> {
        if self.tensors.is_some() {
            return Ok(());
        }
        let walked = self.walker.walk(table, &self.held, is_last);
        let tensors = match walked {
            _ if is_last => Tensors::of_reply(&self.held, &mut self.walker, walked).map(Some),
            Err(JsonError::Trailing) if self.walker.has_binary_data => Ok(None),
            _ => walked.map(|()| None),
        };
        match tensors {
            Ok(tensors) => self.tensors = tensors,
            Err(error) if has_released || self.walker.has_binary_data => {
                return Err(Interrupt::from(error).into());
            }
            Err(error) => {
                return Err(DocumentError::NotJson(error, std::mem::take(&mut self.held)));
            }
        }
        Ok(())
    }

    fn mask(&mut self) -> Result<(), Interrupt> {
        let mut parts: Vec<EventPart> = Vec::new();
        self.inspector.inspect_document(&self.held, &self.walker.fields, &mut parts)?;
        if self.tensors.is_some() {
            self.inspector.end_document()?;
        }
        self.inspector.scan_prompt();
        let length = if self.tensors.is_some() { self.held.len() } else { self.walker.position() };
        let body = &self.held[..length];
        if self.inspector.pieces().is_some() {
            self.inspector.edit(body, &parts, Pass::Preview)?;
            self.inspector.read(body, &parts, false, 0);
        }
        self.inspector.edit(body, &parts, Pass::Render)?;
        let edits = &mut self.inspector.edits;
        let binary_length = self.tensors.as_ref().map_or(0, |tensors| tensors.resize(body, edits));
        let masked = (!edits.is_empty()).then(|| edits.applied(body).into_owned());
        self.inspector.free_scratch();
        self.instalment = Some(Instalment { length, masked, binary_length });
        Ok(())
    }

    /// Gives the length of the binary data in what it has sent.
    fn send(&mut self, number: u64, outlet: &mut Outlet<'_>) -> Result<usize, Interrupt> {
        let Some(Instalment { length, masked, binary_length }) = self.instalment.take() else {
            return Ok(0);
        };
        let rest = self.held.split_off(length);
        let unmasked = std::mem::replace(&mut self.held, rest);
        outlet.send_document(number, masked.unwrap_or(unmasked))?;
        self.walker.rebase();
        self.is_finished = self.tensors.is_some();
        Ok(binary_length)
    }

    /// The bytes that masking has to read. An embedding's numbers, for one, are no field.
    fn scanned_length(&self) -> usize {
        self.walker.fields.iter().map(|field| 4 + field.span.len()).sum()
    }

    fn memory(&self) -> usize {
        let masked = self.instalment.as_ref().and_then(|instalment| instalment.masked.as_ref());
        let pieces = self.inspector.pieces().map_or(0, |pieces| pieces.text.len());
        self.held.len() + size_of_val(&self.walker.fields[..]) + masked.map_or(0, Vec::len) + pieces
    }
}

impl From<Interrupt> for DocumentError {
    fn from(interrupt: Interrupt) -> Self {
        Self::Interrupt(interrupt)
    }
}

const MAX_HELD_WHOLE: usize = 4 << 20;
