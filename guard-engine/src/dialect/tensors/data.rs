//! Tells what a tensor's data is: text, token ids, or numbers that are safe.

use std::ops::Range;

use super::Tensor;
use crate::detect::Syntax;
use crate::dialect::DOCUMENT;
use crate::dialect::field::{Encoding, Field, FieldKind, Source, byte_values, hash};
use crate::dialect::packed::Packed;
use crate::dialect::role::{Kind, PathRole};
use crate::dialect::table::Table;
use crate::wire::json::JsonError;

/// What a tensor says of its data.
struct Declared {
    /// The tensor's name would have this role as a key at the top of a document.
    role: Option<PathRole>,
    datatype: Vec<u8>,
    is_reply: bool,
}

impl Tensor {
    /// Replaces the fields that the walk has found in its data.
    pub(super) fn reread(
        &mut self,
        table: &Table,
        body: &[u8],
        fields: &mut Vec<Field>,
    ) -> Result<(), JsonError> {
        let declared = Declared {
            role: role_of(table, &body[self.name.clone()]),
            datatype: body[self.datatype.clone()].to_ascii_uppercase(),
            is_reply: table.distrusts_unlisted,
        };
        let data = self.data.clone().unwrap_or_default();
        let is_inside = |field: &mut Field| data.contains(&field.span.start);
        let mut found: Vec<_> = fields.extract_if(.., is_inside).collect();
        // Strings are text whatever the name and the datatype claim.
        let mut texts: Vec<_> = found
            .extract_if(.., |field| matches!(field.meaning, FieldKind::Whole(..)))
            .map(|field| (field.span, field.encoding))
            .collect();
        let has_strings = !texts.is_empty() || body[data.clone()].contains(&b'"');

        let is_file = |span: &Range<usize>| {
            declared.role == Some(PathRole::Payload) && str::from_utf8(&body[span.clone()]).is_err()
        };
        if declared.datatype == b"BYTES" {
            self.elements = elements(body, self.binary.clone())?;
            self.elements.retain(|span| declared.is_reply || !is_file(span));
            texts.extend(self.elements.iter().map(|span| (span.clone(), Encoding::Raw)));
        } else if !self.binary.is_empty() {
            fields.extend(self.numbers(body, &declared, self.binary.clone(), Encoding::Binary));
        }
        if declared.role != Some(PathRole::Tokens) {
            self.byte_lists =
                byte_lists(body, data.clone(), &declared.datatype).unwrap_or_default();
            texts.extend(self.byte_lists.iter().map(|span| (span.clone(), Encoding::Bytes)));
        }
        if has_strings {
            fields.append(&mut found);
        } else if self.byte_lists.is_empty() && data.len() > "[]".len() {
            fields.extend(self.numbers(body, &declared, data, Encoding::Raw));
        }
        self.read_texts(body, &declared, texts, fields);
        Ok(())
    }

    /// Returns the field for data that is all numbers, unless those are safe.
    fn numbers(
        &self,
        body: &[u8],
        declared: &Declared,
        span: Range<usize>,
        encoding: Encoding,
    ) -> Option<Field> {
        let is_integer = !declared.datatype.starts_with(b"FP") && declared.datatype != b"BF16";
        let source = match declared.role {
            Some(PathRole::Ids | PathRole::Embeds) => {
                return Some(Field::raw(span, FieldKind::TokenPrompt));
            }
            Some(PathRole::Payload | PathRole::Count | PathRole::Label) => return None,
            _ if !declared.is_reply || declared.datatype == b"BOOL" => return None,
            Some(PathRole::Shadow) => Source::Prompt,
            _ if !is_integer => Source::Fractions,
            Some(PathRole::Tokens) => Source::Reply,
            _ => Source::Integers,
        };
        let tokens = match encoding {
            Encoding::Binary => {
                self.dimensions(body).fold(1, usize::saturating_mul).min(span.len())
            }
            _ => 1 + memchr::memchr_iter(b',', &body[span.clone()]).count(),
        };
        Some(Field { encoding, ..Field::raw(span, FieldKind::TokenEcho { tokens, source }) })
    }

    fn read_texts(
        &self,
        body: &[u8],
        declared: &Declared,
        texts: Vec<(Range<usize>, Encoding)>,
        fields: &mut Vec<Field>,
    ) {
        let list = hash(&body[self.name.clone()]) | 1;
        let mut scratch = Vec::new();
        for (span, encoding) in texts {
            let token_echo = |tokens, source| {
                let meaning = FieldKind::TokenEcho { tokens, source };
                match encoding {
                    Encoding::Raw => {
                        Field { encoding: Encoding::Binary, ..Field::raw(span.clone(), meaning) }
                    }
                    _ => Field::raw(span.start - 1..span.end + 1, meaning),
                }
            };
            let meaning = match declared.role {
                _ if !declared.is_reply => FieldKind::Whole(Syntax::Plain, Kind::Echo),
                Some(PathRole::Label | PathRole::Echo) => {
                    FieldKind::Whole(Syntax::Plain, Kind::Echo)
                }
                Some(PathRole::Tokens) => {
                    fields.push(token_echo(2, Source::Reply));
                    FieldKind::Whole(Syntax::Plain, Kind::Unlisted)
                }
                Some(PathRole::Text(kind)) => FieldKind::Whole(Syntax::Plain, kind),
                _ if encoding == Encoding::Bytes => FieldKind::Whole(Syntax::Plain, Kind::Answer),
                // A model's author may call its answer anything, and its ids too.
                _ => {
                    let packed = Packed::find(encoding.decode(&body[span.clone()], &mut scratch));
                    fields.extend(packed.map(|packed| token_echo(packed.tokens, Source::Packed)));
                    FieldKind::Whole(Syntax::Plain, Kind::Answer)
                }
            };
            fields.push(Field { encoding, list, ..Field::raw(span, meaning) });
        }
    }
}

/// Whether a reply's tensor of this name is a vector or a file, whose numbers are safe.
pub(in crate::dialect) fn is_vector(name: &str) -> bool {
    role_of(&DOCUMENT, name.as_bytes()) == Some(PathRole::Payload)
}

fn role_of(table: &Table, name: &[u8]) -> Option<PathRole> {
    let node = table.member(Table::ROOT, name);
    let listed =
        node.and_then(|node| table.role(node).or_else(|| table.role(table.elements(node)?)));
    // Model authors choose the names, and these words are their custom.
    let files: &[&str] = if table.distrusts_unlisted { &["embed"] } else { &["image", "audio"] };
    let name = String::from_utf8_lossy(name).to_lowercase();
    listed.or(files.iter().any(|word| name.contains(word)).then_some(PathRole::Payload))
}

fn elements(body: &[u8], binary: Range<usize>) -> Result<Vec<Range<usize>>, JsonError> {
    let mut all = Vec::new();
    let mut at = binary.start;
    while at < binary.end {
        let length = body[at..binary.end].first_chunk().ok_or(JsonError::TensorSizes)?;
        let end = (at + 4).saturating_add(u32::from_le_bytes(*length) as usize);
        if end > binary.end {
            return Err(JsonError::TensorSizes);
        }
        if end > at + 4 {
            all.push(at + 4..end);
        }
        at = end;
    }
    Ok(all)
}

/// Returns what stands inside each innermost list, if all of those spell text in bytes.
fn byte_lists(body: &[u8], data: Range<usize>, datatype: &[u8]) -> Option<Vec<Range<usize>>> {
    if !matches!(datatype, b"BYTES" | b"UINT8") || body[data.clone()].contains(&b'"') {
        return None;
    }
    let mut lists = Vec::new();
    let mut start = None;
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
