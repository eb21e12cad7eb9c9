//! Input that disagrees with stored values which swath may not overwrite.

use jiff::civil::DateTime;
use serde::{Deserialize, Serialize};

use super::{Interval, LossCause, to_civil, to_seconds};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConflictCause {
    /// The loss may be a deletion or an expiry.
    UnexplainedLoss {
        input: String,
        cause: LossCause,
    },
    /// The stored rows are older than swath's state, and the input may not cover them.
    IncompleteInput {
        input: String,
    },
    ChangedAfterExpiry {
        input: String,
    },
    ChangedDefinition,
    /// Rows that swath did not write would be deleted.
    ForeignRows,
    /// Stale values of a fill cannot be told from values that someone else wrote.
    ForeignValues,
    /// Filled rows were known to differ, and then their lookup rows expired.
    DifferedBeforeExpiry,
    /// No tier matches a filled row.
    NoMatch,
}

/// How the user settles conflicts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resolution {
    /// `swath accept`.
    KeepStored,
    /// `swath restate --force`.
    Recompute,
}

/// A conflict as reports show it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Conflict {
    /// As `--from` and `--to` take them, so `to` is exclusive. `None` is unbounded.
    pub from: Option<DateTime>,
    pub to: Option<DateTime>,
    pub cause: String,
    /// The command that keeps the stored values.
    pub accept: String,
    /// The command that recomputes them from the rows that are left.
    pub restate: String,
}

impl Conflict {
    pub fn new(job: &str, cause: &ConflictCause, (first, last): Interval) -> Self {
        let (from, to) = (to_civil(first), to_civil(last.saturating_add(1)));
        let bounds = [("from", from), ("to", to)].into_iter();
        let bounds = String::from_iter(
            bounds.filter_map(|(name, time)| Some(format!(" --{name} {}", time?))),
        );
        let job = quote_shell_word(job);
        Self {
            from,
            to,
            cause: cause.to_string(),
            accept: format!("swath accept {job}{bounds}"),
            restate: format!("swath restate {job} --force{bounds}"),
        }
    }

    pub fn to_interval(&self) -> Interval {
        (self.from.map_or(i64::MIN, to_seconds), self.to.map_or(i64::MAX, |to| to_seconds(to) - 1))
    }
}

fn quote_shell_word(word: &str) -> String {
    match word.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c)) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

impl std::fmt::Display for Conflict {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (first, last) = self.to_interval();
        let range = match (to_civil(first), to_civil(last)) {
            (Some(first), Some(last)) if first == last => format!(" at {first}"),
            (Some(first), Some(last)) => format!(" from {first} to {last}"),
            (Some(first), None) => format!(" from {first}"),
            (None, Some(last)) => format!(" up to {last}"),
            (None, None) => String::new(),
        };
        let Self { cause, accept, restate, .. } = self;
        write!(
            f,
            "conflict{range}: {cause}\n  to keep the stored values: {accept}\n  \
             to recompute from the rows that are left: {restate}"
        )
    }
}

impl std::fmt::Display for ConflictCause {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let name_input =
            |input: &str| if input.is_empty() { "the input".to_owned() } else { input.to_owned() };
        match self {
            Self::UnexplainedLoss { input, cause } => {
                let input = name_input(input);
                write!(
                    f,
                    "{input} lost rows {}, and swath cannot tell whether they were deleted or have \
                     expired. Its `retention` in [tables] settles that: \"forever\" for deleted, or a \
                     period that the rows are older than for expired",
                    cause.describe()
                )
            }
            Self::IncompleteInput { input } => write!(
                f,
                "the stored rows differ from the definition, and {} may have lost rows for that time \
                 before swath first read it",
                name_input(input)
            ),
            Self::ChangedAfterExpiry { input } => write!(
                f,
                "rows were inserted, changed or deleted for a time for which rows of {} have expired, \
                 so the exact result cannot be computed",
                name_input(input)
            ),
            Self::ChangedDefinition => f.write_str(
                "the definition changed, and cannot be applied to stored values whose input has expired",
            ),
            Self::ForeignRows => {
                f.write_str("rebuilding would delete rows of the target that swath did not write")
            }
            Self::ForeignValues => f.write_str(
                "filled rows differ from the definition, and some of their values were written by someone else",
            ),
            Self::DifferedBeforeExpiry => f.write_str("filled rows differed from the definition before their lookup rows expired"),
            Self::NoMatch => f.write_str("no tier matches some filled rows any more; their values stay under either command"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_bound_the_range_and_quote_the_job() {
        let conflict = Conflict::new("it's", &ConflictCause::NoMatch, (0, 86_399));
        let bounds = "--from 1970-01-01T00:00:00 --to 1970-01-02T00:00:00";
        assert_eq!(conflict.accept, format!(r"swath accept 'it'\''s' {bounds}"));
        assert_eq!(conflict.to_interval(), (0, 86_399));
    }
}
