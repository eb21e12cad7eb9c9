//! Wording shared by every message.

use console::{Alignment, measure_text_width, pad_str, style};

/// `1234567` as `1,234,567`.
pub fn grouped(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// `1 row`, `2,000 rows`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

pub fn list(items: impl IntoIterator<Item = String>) -> String {
    items.into_iter().collect::<Vec<_>>().join(", ")
}

/// Aligned columns under a heading. A column of numbers leans right.
pub fn table<S: AsRef<str>>(heading: &[S], rows: &[Vec<String>]) -> Vec<String> {
    let heading: Vec<_> =
        heading.iter().map(|title| style(title.as_ref()).dim().to_string()).collect();
    let is_number = |cell: &String| {
        cell.is_empty() || cell.trim_start_matches('-').starts_with(|c: char| c.is_ascii_digit())
    };
    let layout: Vec<_> = (0..heading.len())
        .map(|at| {
            let cells = || rows.iter().map(|row| &row[at]);
            let width = cells().chain([&heading[at]]).map(|cell| measure_text_width(cell)).max();
            let side = if cells().all(is_number) { Alignment::Right } else { Alignment::Left };
            (width.unwrap_or(0), side)
        })
        .collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&layout);
        let padded = cells.map(|(cell, &(width, side))| pad_str(cell, width, side, None));
        padded.collect::<Vec<_>>().join("  ")
    };
    [&heading].into_iter().chain(rows).map(line).collect()
}

/// A sentence ending that offers the nearest known name, or nothing when none is near.
pub fn suggestion<S: AsRef<str>>(wrong: &str, known: impl IntoIterator<Item = S>) -> String {
    let likeness = |name: &str| strsim::jaro(&wrong.to_lowercase(), &name.to_lowercase());
    known
        .into_iter()
        .map(|name| (likeness(name.as_ref()), name))
        .filter(|(likeness, _)| *likeness > 0.75)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map_or_default(|(_, name)| format!("; did you mean `{}`?", name.as_ref()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_grouped_in_threes() {
        assert_eq!([0, 999, 1000, 1234567].map(grouped), ["0", "999", "1,000", "1,234,567"]);
    }

    #[test]
    fn only_a_near_name_is_offered() {
        assert_eq!(suggestion("tabel", ["where", "table"]), "; did you mean `table`?");
        assert_eq!(suggestion("zzz", ["where", "table"]), "");
    }
}
