//! Reads a `literals_file`: one literal a line, or one column of a spreadsheet that was saved as CSV.

use std::cmp::Reverse;

use csv::{ReaderBuilder, StringRecord};

/// Gives each literal with the number of its line.
pub(super) fn lines(text: &str) -> Vec<(u32, String)> {
    let lines = text.lines().flat_map(|line| line.split('\r'));
    let lines = (1..).zip(lines.map(|line| line.trim_start_matches('\u{feff}').trim()));
    lines
        .filter(|(_, line)| !line.is_empty())
        .map(|(number, line)| (number, line.to_owned()))
        .collect()
}

/// Gives the cells under the heading `name`, or else what is wrong with the file.
pub(super) fn column(text: &str, name: &str) -> Result<Vec<(u32, String)>, String> {
    let Some(header) = Header::find(text, name) else {
        // Any other cell may be an entry, which no message should repeat.
        let rows =
            SEPARATORS.iter().flat_map(|&separator| rows(text, separator).take(MAX_TITLE_ROWS));
        let is_similar =
            |cell: &&str| strsim::jaro_winkler(&cell.to_lowercase(), &name.to_lowercase()) > 0.85;
        let similar = rows
            .filter_map(|row| filled(&row).find(is_similar).map(str::to_owned))
            .min_by_key(String::len);
        let hint =
            similar.map(|heading| format!("; did you mean {heading:.40?}?")).unwrap_or_default();
        return Err(format!("has no column {name:?} in its first {MAX_TITLE_ROWS} rows{hint}"));
    };
    let mut places = header.cells.iter().enumerate().filter(|(_, cell)| is_same(cell, name));
    let (Some((place, _)), None) = (places.next(), places.next()) else {
        return Err(format!("has two columns called {name:?}"));
    };

    let mut cells = Vec::new();
    let line_end = if text.contains('\n') { '\n' } else { '\r' };
    let mut line = 1;
    let mut counted = 0;
    let mut rows = rows(text, header.separator).skip(header.row + 1).peekable();
    while let Some(row) = rows.next() {
        let start = |row: &StringRecord| row.position().map_or(0, |place| place.byte() as usize);
        let source = &text[start(&row)..rows.peek().map_or(text.len(), start)];
        let first = start(&row) + source.len() - source.trim_start_matches(['\r', '\n']).len();
        line +=
            text[std::mem::replace(&mut counted, first)..first].matches(line_end).count() as u32;
        if row.iter().any(|cell| cell.contains(['\n', '\r']))
            && !has_closed_quotes(source, header.separator)
        {
            return Err(format!("has a quote in line {line} that is never closed"));
        }
        if row.iter().skip(header.cells.len()).any(|cell| !cell.trim().is_empty()) {
            return Err(format!(
                "has more cells in line {line} than in its header; put a cell with {:?} in it in quotes",
                char::from(header.separator),
            ));
        }
        // Files that were joined repeat their header.
        if row != header.cells {
            // After a space, `csv` takes quotes for part of the cell.
            let cell = row.get(place).unwrap_or_default();
            let unquoted =
                cell.strip_prefix(" \"").and_then(|cell| cell.trim_end().strip_suffix('"'));
            let lines = Vec::from_iter(lines(unquoted.unwrap_or(cell)).into_iter().map(|it| it.1));
            cells.extend((!lines.is_empty()).then(|| (line, lines.join(" "))));
        }
    }
    Ok(cells)
}

/// Tells whether most of the first rows have the same number of cells, and more than one.
pub(super) fn looks_like_a_table(text: &str) -> bool {
    SEPARATORS.iter().any(|&separator| {
        let rows =
            Vec::from_iter(rows(text, separator).filter(|row| filled(row).count() > 0).take(50));
        // Lists have entries such as `Doe, Jane`.
        let is_prose =
            |row: &StringRecord| separator == b',' && row.len() == 2 && row[1].starts_with(' ');
        rows.iter().any(|row| {
            let alike =
                rows.iter().filter(|other| other.len() == row.len() && !is_prose(other)).count();
            row.len() > 1 && alike >= 2 && 2 * alike >= rows.len()
        })
    })
}

struct Header {
    separator: u8,
    row: usize,
    cells: StringRecord,
}

impl Header {
    /// A title may be the column's name too, so the row with the most headings is preferred.
    fn find(text: &str, name: &str) -> Option<Self> {
        let headers = |separator: u8| {
            let rows = rows(text, separator).take(MAX_TITLE_ROWS).enumerate();
            rows.filter(|(_, cells)| cells.iter().any(|cell| is_same(cell, name)))
                .map(move |(row, cells)| Self { separator, row, cells })
        };
        let headers = [NO_SEPARATOR].into_iter().chain(SEPARATORS).flat_map(headers);
        headers.min_by_key(|header| (Reverse(filled(&header.cells).count()), header.row))
    }
}

/// Text is valid UTF-8 and rows may differ in length, so no row can fail.
fn rows(text: &str, separator: u8) -> impl Iterator<Item = StringRecord> {
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(separator);
    builder.from_reader(text.as_bytes()).into_records().flatten()
}

/// A quote that was left open takes in the rows after it, up to the end or to another cell's quote.
fn has_closed_quotes(row: &str, separator: u8) -> bool {
    let mut parts = row.split('"');
    let goes_on =
        |outside: &str| outside.bytes().next().is_none_or(|byte| byte == separator || byte < b' ');
    parts.clone().count() % 2 == 1
        && parts.next().is_some()
        && parts.skip(1).step_by(2).all(goes_on)
}

fn filled(row: &StringRecord) -> impl Iterator<Item = &str> {
    row.iter().map(str::trim).filter(|cell| !cell.is_empty())
}

fn is_same(heading: &str, name: &str) -> bool {
    let words = |text: &str| {
        Vec::from_iter(text.trim().trim_matches('"').split_whitespace().map(str::to_lowercase))
    };
    words(heading) == words(name)
}

const SEPARATORS: [u8; 4] = *b",;\t|";
/// With this, a file of one column keeps the commas in its lines.
const NO_SEPARATOR: u8 = 0;
const MAX_TITLE_ROWS: usize = 20;
