//! The tensors of the KServe protocol, which a table alone cannot read.
//!
//! A tensor's name and datatype tell what its data is. The data lies in the JSON or, as binary,
//! after it. Its shape and its size must follow every change to it.

use std::ops::Range;

use super::field::{Field, Meaning, Source, Spelling, byte_values, hash, number};
use super::role::{Kind, Member, Role};
use super::table::Table;
use super::{DOCUMENT, REQUEST, Walker};
use crate::detect::Syntax;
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
    /// Where its binary data lies.
    binary: Range<usize>,
    /// The strings of its binary data. Each follows its length.
    elements: Vec<Range<usize>>,
    /// The texts of its data that have a number for each byte.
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
        let (mut more, mut total) = (Vec::new(), 0);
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
        more.into_iter().for_each(|(span, with)| edits.push(span, with));
        edits.settle();
        total
    }

    /// The texts that are no strings of the JSON, after the edits, a line each.
    pub(crate) fn packed_text(&self, body: &[u8], edits: &Edits) -> String {
        let mut lines = Vec::new();
        for tensor in &self.0 {
            let elements = tensor.elements.iter().map(|span| (span, Spelling::Raw));
            for (span, spelling) in
                elements.chain(tensor.byte_lists.iter().map(|span| (span, Spelling::Bytes)))
            {
                let (mut edited, mut decoded) = (Vec::new(), Vec::new());
                edits.apply(body, span.clone(), &mut edited);
                lines.push(
                    String::from_utf8_lossy(spelling.decode(&edited, &mut decoded)).into_owned(),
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
                Vec::from_iter(old.by_ref().take_while(|field| field.meaning != Meaning::Tensor));
            tensor.reread(table, body, &mut fields)?;
            walker.fields.append(&mut fields);
        }
        walker.fields.extend(old);
        Ok(Self(all))
    }
}

impl Tensor {
    /// Its name has the role that the same key has at the top of a document.
    fn reread(
        &mut self,
        table: &Table,
        body: &[u8],
        fields: &mut Vec<Field>,
    ) -> Result<(), JsonError> {
        let (name, datatype) = (&body[self.name.clone()], &self.datatype(body)[..]);
        let role = role_of(table, name);
        let data = self.data.clone().unwrap_or_default();
        let is_inside = |field: &Field| data.contains(&field.span.start);
        let source = match role {
            Some(Role::Payload | Role::Count | Role::Label) if datatype != b"BYTES" => {
                fields.retain(|field| !(is_inside(field) && field.meaning.is_unlisted_mirror()));
                return Ok(());
            }
            Some(Role::Payload) if !table.distrusts_unlisted => return Ok(()),
            Some(Role::Ids | Role::Embeds) => {
                fields.push(Field::raw(data, Meaning::TokenPrompt));
                return Ok(());
            }
            Some(Role::Tokens) => Some(Source::Reply),
            Some(Role::Shadow) => Some(Source::Prompt),
            _ => None,
        };
        let kind = match role {
            _ if !table.distrusts_unlisted => Kind::Echo,
            Some(Role::Label | Role::Echo) => Kind::Echo,
            _ => Kind::Answer,
        };
        let text = |span, spelling| {
            let field = Field::raw(span, Meaning::Whole(Syntax::Plain, kind));
            Field { spelling, list: hash(name) | 1, ..field }
        };
        let byte_lists = byte_lists(body, data.clone(), datatype).filter(|_| source.is_none());
        if let Some(lists) = byte_lists {
            fields.retain(|field| !is_inside(field));
            fields.extend(lists.iter().map(|span| text(span.clone(), Spelling::Bytes)));
            self.byte_lists = lists;
        } else if source.is_none() && datatype == b"BYTES" {
            self.elements = elements(body, self.binary.clone())?;
            fields.extend(self.elements.iter().map(|span| text(span.clone(), Spelling::Raw)));
        } else if table.distrusts_unlisted {
            self.mirror(body, source, fields);
        }
        Ok(())
    }

    /// Makes all of its data one mirror.
    fn mirror(&self, body: &[u8], listed: Option<Source>, fields: &mut Vec<Field>) {
        let datatype = &self.datatype(body)[..];
        let is_integer = memchr::memmem::find(datatype, b"INT").is_some();
        let source =
            listed.unwrap_or(if is_integer { Source::Integers } else { Source::Fractions });
        let tokens = match datatype {
            // One string may hold any number of tokens.
            b"BYTES" => usize::MAX,
            _ => self.dimensions(body).fold(1, usize::saturating_mul),
        };
        let meaning = Meaning::Mirror { tokens: tokens.min(body.len()), source };
        if let Some(data) = self.data.clone() {
            let has_text = fields.iter().any(|field| {
                data.contains(&field.span.start) && matches!(field.meaning, Meaning::Whole(..))
            });
            // Strings are read as text whatever the datatype claims, unless the name is known.
            if listed.is_some() || (is_integer && !has_text) {
                fields.retain(|field| !data.contains(&field.span.start));
                fields.push(Field::raw(data, meaning));
            }
        }
        if !self.binary.is_empty() {
            let field = Field::raw(self.binary.clone(), meaning);
            fields.push(Field { spelling: Spelling::Binary, ..field });
        }
    }

    /// If its data in the JSON has lost or gained elements.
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

    fn datatype(&self, body: &[u8]) -> Vec<u8> {
        body[self.datatype.clone()].to_ascii_uppercase()
    }

    fn dimensions(&self, body: &[u8]) -> impl Iterator<Item = usize> {
        let shape = &body[self.shape.clone().unwrap_or_default()];
        serde_json::from_slice::<Vec<usize>>(shape).unwrap_or_default().into_iter()
    }
}

fn list(fields: &[Field]) -> Vec<Tensor> {
    let (mut all, mut tensor) = (Vec::new(), Tensor::default());
    for field in fields {
        let span = field.span.clone();
        match field.meaning {
            Meaning::Member(Member::TensorName) => tensor.name = span,
            Meaning::Member(Member::Datatype) => tensor.datatype = span,
            Meaning::Member(Member::Shape) => tensor.shape = Some(span),
            Meaning::Member(Member::Data) if field.spelling == Spelling::Raw => {
                tensor.data = Some(span)
            }
            Meaning::Member(Member::BinarySize) => tensor.binary_size = Some(span),
            Meaning::Tensor => all.push(std::mem::take(&mut tensor)),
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
        (tensor.binary, start) = (at..end, Some(at));
    }
    match start.map(|start| body.get(json_end..start)) {
        Some(gap) if !gap.is_some_and(|gap| gap.trim_ascii().is_empty()) => {
            Err(JsonError::TensorSizes)
        }
        _ => Ok(start),
    }
}

fn elements(body: &[u8], binary: Range<usize>) -> Result<Vec<Range<usize>>, JsonError> {
    let (mut all, mut at) = (Vec::new(), binary.start);
    while at < binary.end {
        let length = body[at..binary.end].first_chunk().ok_or(JsonError::TensorSizes)?;
        let end = (at + 4).saturating_add(u32::from_le_bytes(*length) as usize);
        if end > binary.end {
            return Err(JsonError::TensorSizes);
        }
        all.extend((end > at + 4).then_some(at + 4..end));
        at = end;
    }
    Ok(all)
}

/// What stands inside each innermost list, if all of those spell text in bytes.
fn byte_lists(body: &[u8], data: Range<usize>, datatype: &[u8]) -> Option<Vec<Range<usize>>> {
    if !matches!(datatype, b"BYTES" | b"UINT8") || body[data.clone()].contains(&b'"') {
        return None;
    }
    let (mut lists, mut start) = (Vec::new(), None);
    for at in memchr::memchr2_iter(b'[', b']', &body[data.clone()]).map(|at| data.start + at) {
        if body[at] == b'[' {
            start = Some(at + 1);
        } else if let Some(start) = start.take().filter(|&start| start < at) {
            let bytes: Vec<u8> = byte_values(&body[start..at]).collect::<Option<_>>()?;
            // Pixels are bytes too.
            if datatype != b"BYTES" && str::from_utf8(&bytes).is_err() {
                return None;
            }
            lists.push(start..at);
        }
    }
    let digits = |span: &Range<usize>| {
        body[span.clone()].iter().filter(|byte| byte.is_ascii_digit()).count()
    };
    // A number beside the lists would go unread.
    let is_all = lists.iter().map(digits).sum::<usize>() == digits(&data);
    (is_all && !lists.is_empty()).then_some(lists)
}

fn role_of(table: &Table, name: &[u8]) -> Option<Role> {
    let node = table.member(Table::ROOT, name);
    let listed =
        node.and_then(|node| table.role(node).or_else(|| table.role(table.elements(node)?)));
    // Model authors choose the names, and these words are their custom.
    let files: &[&str] = if table.distrusts_unlisted { &["embed"] } else { &["image", "audio"] };
    let name = String::from_utf8_lossy(name).to_lowercase();
    listed.or(files.iter().any(|word| name.contains(word)).then_some(Role::Payload))
}
