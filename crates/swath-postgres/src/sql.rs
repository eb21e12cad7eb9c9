//! The only place where names and values become SQL.

use swath_core::retention::RangeSet;
pub use swath_core::text::list;
use swath_core::{Error, Result};

pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Means the same whatever `standard_conforming_strings` is.
pub fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

pub fn text_array(items: impl IntoIterator<Item: AsRef<str>>) -> String {
    let quoted = |item: &str| format!("\"{}\"", item.replace('\\', "\\\\").replace('"', "\\\""));
    format!(
        "{}::text[]",
        literal(&format!("{{{}}}", list(items.into_iter().map(|item| quoted(item.as_ref())))))
    )
}

/// For a date or a timestamp. See [`RangeSet`] for the unit. An infinite time counts as a very distant one.
pub fn build_civil_seconds(time: &str) -> String {
    format!(
        "CASE WHEN {time} IS NOT NULL THEN floor(least(greatest(extract(epoch FROM {time}::timestamp), -1e13), 1e13))::int8 END"
    )
}

pub fn build_multirange(ranges: &RangeSet) -> String {
    let build_end = |last: i64| last.checked_add(1).map_or_default(|end| end.to_string());
    format!(
        "'{{{}}}'::int8multirange",
        list(ranges.iter().map(|(first, last)| format!("[{first},{})", build_end(last))))
    )
}

/// A whole number modulo 2^64, so that sums wrap as they do in Rust.
pub fn build_unsigned(number: &str) -> String {
    const MODULUS: u128 = 1 << 64;
    format!("(({number})::numeric % {MODULUS} + {MODULUS}) % {MODULUS}")
}

/// The user's SQL without its closing semicolon, ended so that a last comment cannot swallow what follows.
pub fn tidy(sql: &str) -> Result<String> {
    let sql = sql.trim_start_matches('\u{feff}');
    let is_blank = |rest: &str| {
        rest.lines().map(str::trim).all(|line| line.is_empty() || line.starts_with("--"))
    };
    let end = sql.match_indices(';').map(|(at, _)| at).find(|at| is_blank(&sql[at + 1..]));
    let statement = sql[..end.unwrap_or(sql.len())].trim();
    if is_blank(statement) {
        Err(Error::usage("this SQL is empty"))
    } else {
        Ok(format!("{statement}\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_stay_text() {
        assert_eq!(text_array([&r#"a'"\"#.to_owned()]), r#"E'{"a''\\"\\\\"}'::text[]"#);
    }

    #[test]
    fn only_the_closing_semicolon_goes() {
        assert_eq!(tidy("SELECT ';' -- a\r\n; -- b; c\n").unwrap(), "SELECT ';' -- a\n");
    }
}
