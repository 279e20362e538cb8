//! The tensors of the KServe protocol, which a table alone cannot read.
//!
//! A tensor's name and datatype tell what its data is. The data lies in the JSON or, as binary,
//! after it. Its shape and its size must follow every change to it.

mod data;

use std::ops::Range;

pub(super) use self::data::is_vector;
use super::field::{Encoding, Field, FieldKind, number};
use super::role::Member;
use super::table::Table;
use super::{DOCUMENT, REQUEST, Walker};
use crate::wire::edits::Edits;
use crate::wire::json::JsonError;

/// Tells a client where the JSON ends and the binary data begins.
pub(crate) const JSON_LENGTH_HEADER: &str = "Inference-Header-Content-Length";

#[derive(Default)]
pub(crate) struct Tensors(Vec<Tensor>);

#[derive(Default)]
struct Tensor {
    name: Range<usize>,
    datatype: Range<usize>,
    shape: Option<Range<usize>>,
    data: Option<Range<usize>>,
    binary_size: Option<Range<usize>>,
    /// The tensor's binary data lies in this range.
    binary: Range<usize>,
    /// These are the strings of its binary data. Each follows its length.
    elements: Vec<Range<usize>>,
    /// These are the texts of its data that have a number for each byte.
    byte_lists: Vec<Range<usize>>,
}

impl Tensors {
    /// Rewrites the fields of a walked reply by what its tensors are. `walked` may have failed
    /// for the binary data alone.
    pub(crate) fn of_reply(
        body: &[u8],
        walker: &mut Walker,
        walked: Result<(), JsonError>,
    ) -> Result<Self, JsonError> {
        Self::read(&DOCUMENT, body, walker, walked)
    }

    pub(crate) fn of_request(
        body: &[u8],
        walker: &mut Walker,
        walked: Result<(), JsonError>,
    ) -> Result<Self, JsonError> {
        Self::read(&REQUEST, body, walker, walked)
    }

    /// Adds the edits that keep shapes and sizes true, and gives the new length of the binary
    /// data.
    pub(crate) fn resize(&self, body: &[u8], edits: &mut Edits) -> usize {
        let mut more = Vec::new();
        let mut total = 0;
        for tensor in &self.0 {
            for element in &tensor.elements {
                let length = edits.length_of(element.clone()) as u32;
                if length as usize != element.len() {
                    more.push((element.start - 4..element.start, length.to_le_bytes().to_vec()));
                }
            }
            let size = edits.length_of(tensor.binary.clone());
            total += size;
            if let Some(span) = tensor.binary_size.clone().filter(|_| size != tensor.binary.len()) {
                more.push((span, size.to_string().into_bytes()));
            }
            let is_emptied = size == 0 && !tensor.binary.is_empty();
            let shape = if is_emptied { Some("[0]".into()) } else { tensor.new_shape(body, edits) };
            more.extend(tensor.shape.clone().zip(shape.map(String::into_bytes)));
        }
        for (span, with) in more {
            edits.push(span, with);
        }
        edits.settle();
        total
    }

    /// Returns the texts that are no strings of the JSON, after the edits, a line each.
    pub(crate) fn packed_text(&self, body: &[u8], edits: &Edits) -> String {
        let mut lines = Vec::new();
        for tensor in &self.0 {
            let elements = tensor.elements.iter().map(|span| (span, Encoding::Raw));
            for (span, encoding) in
                elements.chain(tensor.byte_lists.iter().map(|span| (span, Encoding::Bytes)))
            {
                let mut edited = Vec::new();
                let mut decoded = Vec::new();
                edits.apply(body, span.clone(), &mut edited);
                lines.push(
                    String::from_utf8_lossy(encoding.decode(&edited, &mut decoded)).into_owned(),
                );
            }
        }
        lines.join("\n")
    }

    fn read(
        table: &Table,
        body: &[u8],
        walker: &mut Walker,
        walked: Result<(), JsonError>,
    ) -> Result<Self, JsonError> {
        if !walker.has_tensors || walked.is_err_and(|error| error != JsonError::Trailing) {
            return walked.map(|()| Self::default());
        }
        let mut all = list(&walker.fields);
        if locate_binary(&mut all, body, walker.end)?.is_none() {
            walked?;
        }
        let mut old = std::mem::take(&mut walker.fields).into_iter();
        for tensor in &mut all {
            let mut fields =
                Vec::from_iter(old.by_ref().take_while(|field| field.meaning != FieldKind::Tensor));
            tensor.reread(table, body, &mut fields)?;
            walker.fields.append(&mut fields);
        }
        walker.fields.extend(old);
        Ok(Self(all))
    }
}

impl Tensor {
    /// Returns the tensor's new shape, if its data in the JSON has lost or gained elements.
    fn new_shape(&self, body: &[u8], edits: &Edits) -> Option<String> {
        let data = self.data.clone()?;
        let mut edited = Vec::new();
        edits.apply(body, data.clone(), &mut edited);
        let count = |list: &[u8]| 1 + memchr::memchr_iter(b',', list).count();
        if edited == b"[]" {
            return Some("[0]".to_owned()).filter(|_| edited != body[data]);
        }
        let mut dimensions: Vec<_> = self.dimensions(body).collect();
        let length = dimensions.iter_mut().rfind(|length| **length == count(&body[data.clone()]));
        *length.filter(|length| !self.byte_lists.is_empty() && **length != count(&edited))? =
            count(&edited);
        serde_json::to_string(&dimensions).ok()
    }

    fn dimensions(&self, body: &[u8]) -> impl Iterator<Item = usize> {
        let shape = &body[self.shape.clone().unwrap_or_default()];
        serde_json::from_slice::<Vec<usize>>(shape).unwrap_or_default().into_iter()
    }
}

fn list(fields: &[Field]) -> Vec<Tensor> {
    let mut all = Vec::new();
    let mut tensor = Tensor::default();
    for field in fields {
        let span = field.span.clone();
        match field.meaning {
            FieldKind::Member(Member::TensorName) => tensor.name = span,
            FieldKind::Member(Member::Datatype) => tensor.datatype = span,
            FieldKind::Member(Member::Shape) => tensor.shape = Some(span),
            FieldKind::Member(Member::Data) if field.encoding == Encoding::Raw => {
                tensor.data = Some(span)
            }
            FieldKind::Member(Member::BinarySize) => tensor.binary_size = Some(span),
            FieldKind::Tensor => all.push(std::mem::take(&mut tensor)),
            _ => {}
        }
    }
    all
}

/// The sizes must add up to what follows the JSON. Gives where that starts.
fn locate_binary(
    tensors: &mut [Tensor],
    body: &[u8],
    json_end: usize,
) -> Result<Option<usize>, JsonError> {
    let mut start = None;
    for tensor in tensors.iter_mut().rev() {
        let Some(span) = tensor.binary_size.clone() else { continue };
        let size = number(&body[span]).and_then(|size| usize::try_from(size).ok());
        let end = start.unwrap_or(body.len());
        let at = size.and_then(|size| end.checked_sub(size)).ok_or(JsonError::TensorSizes)?;
        tensor.binary = at..end;
        start = Some(at);
    }
    match start.map(|start| body.get(json_end..start)) {
        Some(gap) if !gap.is_some_and(|gap| gap.trim_ascii().is_empty()) => {
            Err(JsonError::TensorSizes)
        }
        _ => Ok(start),
    }
}
