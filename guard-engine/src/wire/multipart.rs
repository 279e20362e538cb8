//! Finds the files and the text fields of a `multipart/form-data` body (RFC 7578).

use std::ops::Range;

use memchr::memmem;

pub(crate) struct FormPart {
    pub(crate) name: String,
    pub(crate) is_file: bool,
    pub(crate) content: Range<usize>,
}

/// Returns the boundary that a `Content-Type` names, if it is that of a form.
pub(crate) fn boundary(content_type: &[u8]) -> Option<String> {
    // Nearly every request is JSON, and need not pay for the parse.
    let content_type = Some(content_type).filter(|value| value.contains(&b';'))?;
    let media: mime::Mime = str::from_utf8(content_type).ok()?.parse().ok()?;
    let is_form = media.essence_str() == mime::MULTIPART_FORM_DATA.essence_str();
    Some(media.get_param(mime::BOUNDARY).filter(|_| is_form)?.to_string())
}

/// Splits a form, or returns `None` if it is malformed, so that servers might split it differently.
pub(crate) fn parts(body: &[u8], boundary: &str) -> Option<Vec<FormPart>> {
    let delimiter = format!("--{boundary}");
    let mut starts = memmem::find_iter(body, &delimiter);
    let mut parts = Vec::new();
    let mut at = starts.next()? + delimiter.len();
    while !body[at..].starts_with(b"--") {
        let next = starts.next()?;
        let part = body[at..next].strip_prefix(b"\r\n")?.strip_suffix(b"\r\n")?;
        let mut slots = [httparse::EMPTY_HEADER; MAX_PART_HEADERS];
        let httparse::Status::Complete((length, headers)) =
            httparse::parse_headers(part, &mut slots).ok()?
        else {
            return None;
        };
        let mut dispositions = super::http::Headers(headers).values("content-disposition");
        let (Some(disposition), None) = (dispositions.next(), dispositions.next()) else {
            return None;
        };
        let name = parameter(disposition, "name").unwrap_or_default();
        let has_value = |key| parameter(disposition, key).is_some_and(|value| !value.is_empty());
        parts.push(FormPart {
            name: String::from_utf8_lossy(name).into_owned(),
            is_file: ["filename", "filename*"].into_iter().any(has_value),
            content: at + 2 + length..next - 2,
        });
        at = next + delimiter.len();
    }
    Some(parts)
}

/// A semicolon between quotes does not end a value, so a field cannot pose as a file by its name.
fn parameter<'a>(disposition: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let mut is_quoted = false;
    let mut is_escaped = false;
    let ends_parameter = move |&byte: &u8| {
        is_quoted ^= byte == b'"' && !is_escaped;
        is_escaped = is_quoted && byte == b'\\' && !is_escaped;
        byte == b';' && !is_quoted
    };
    disposition.split(ends_parameter).find_map(|parameter| {
        let (key, value) = parameter.split_at(memchr::memchr(b'=', parameter)?);
        let value = value[1..].trim_ascii();
        let unquoted = value.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
        key.trim_ascii().eq_ignore_ascii_case(name.as_bytes()).then_some(unquoted.unwrap_or(value))
    })
}

const MAX_PART_HEADERS: usize = 16;
