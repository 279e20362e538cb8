//! Tables for people, and JSON for scripts.

use std::io::{self, Write};

use anyhow::Result;
use serde::Serialize;

use super::Format;
use crate::plain;

impl Format {
    /// Prints an object a line, or else a table.
    pub(super) fn list<T: Serialize, const N: usize>(
        self,
        items: &[T],
        titles: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> Result<()> {
        let mut out = io::stdout().lock();
        if self.json {
            for item in items {
                writeln!(out, "{}", plain::json(&serde_json::to_string(item)?))?;
            }
            return Ok(());
        }
        let cells = items.iter().map(|item| row(item).map(|cell| plain::text(&cell)));
        let rows: Vec<_> = [titles.map(str::to_owned)].into_iter().chain(cells).collect();
        let widths: [_; N] = std::array::from_fn(|column| {
            rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
        });
        for row in &rows {
            writeln!(out, "{}", line(row, widths))?;
        }
        Ok(())
    }
}

pub(super) fn line<const N: usize>(cells: &[String; N], widths: [usize; N]) -> String {
    let padded = cells.iter().zip(widths).map(|(cell, width)| format!("{cell:0$}", width.min(80)));
    padded.collect::<Vec<_>>().join("  ").trim_end().to_owned()
}

/// Parses a time such as `90`, `90s`, `15m`, `2h` or `7d`.
pub(super) fn seconds(text: &str) -> Result<u64, &'static str> {
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = [("", 1), ("s", 1), ("m", 60), ("h", 3600), ("d", 86_400)]
        .into_iter()
        .find(|(suffix, _)| *suffix == unit.trim());
    number
        .parse::<u32>()
        .ok()
        .zip(unit)
        .map(|(number, (_, unit))| u64::from(number) * unit)
        .ok_or("expected a time such as 90s, 15m, 2h or 7d")
}
