//! What happened, as data. The command turns it into text or JSON.

use indexmap::IndexMap;
use serde::Serialize;

use crate::retention::Conflict;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Done,
    /// Stopped by `--budget` or `--max-slices` with work left.
    OutOfBudget,
    Paused,
    /// The server was under strain, or `pause_when` held, for as long as the run could wait.
    Throttled,
    /// Input disagrees with stored values that may not be overwritten. The rest of the job is done,
    /// as far as time allowed.
    Conflict,
    /// Another runner holds the job.
    LockedOut,
    /// A job that it depends on did not succeed.
    Blocked,
    Failed,
}

impl Outcome {
    pub fn is_success(self) -> bool {
        matches!(self, Self::Done | Self::OutOfBudget | Self::Paused | Self::Throttled)
    }

    /// Whether the job stopped early, so that the jobs after it may not work.
    pub fn is_failure(self) -> bool {
        !self.is_success() && self != Self::Conflict
    }

    pub fn words(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::OutOfBudget => "out of budget",
            Self::Paused => "paused",
            Self::Throttled => "throttled",
            Self::Conflict => "conflict",
            Self::LockedOut => "locked out",
            Self::Blocked => "blocked",
            Self::Failed => "failed",
        }
    }
}

/// What a survey or a batch did.
#[derive(Debug, Clone, Default)]
pub struct Work {
    pub rows_read: u64,
    pub rows_written: u64,
    pub rows_deleted: u64,
    /// Rows written, for each tier.
    pub tiers: IndexMap<String, u64>,
    /// Counts that are particular to the kind, by their names in JSON.
    pub counts: IndexMap<&'static str, u64>,
    /// Tables that are particular to the kind, likewise. A later one replaces an earlier.
    pub tables: IndexMap<&'static str, Rows>,
    pub notes: Vec<String>,
    /// How long its rows took, if the batch also did other things.
    pub took: Option<std::time::Duration>,
    /// A slice of the batch that is left out has failed, and the run does not try it again.
    pub slices: Vec<Worked>,
    /// Its unfinished slices must wait for something, so the others go first.
    pub is_deferred: bool,
    /// Slices that were worked as far as they could be, and have rows that cannot.
    pub errors: Vec<crate::Error>,
}

impl Work {
    pub fn add(&mut self, other: Self) {
        self.add_totals(&other);
        self.slices.extend(other.slices);
        self.errors.extend(other.errors);
    }

    /// Adds what a report shows.
    pub fn add_totals(&mut self, other: &Self) {
        self.rows_read += other.rows_read;
        self.rows_written += other.rows_written;
        self.rows_deleted += other.rows_deleted;
        for (name, rows) in &other.tiers {
            *self.tiers.entry(name.clone()).or_default() += rows;
        }
        for (name, count) in &other.counts {
            *self.counts.entry(name).or_default() += count;
        }
        self.tables.extend(other.tables.clone());
        for note in &other.notes {
            if !self.notes.contains(note) {
                self.notes.push(note.clone());
            }
        }
    }
}

#[derive(Debug, Clone)]
pub struct Worked {
    pub slice: usize,
    /// The part of the slice's rows that this batch covered.
    pub rows_covered: u64,
    pub wrote: bool,
    /// `None` while the slice needs another batch.
    pub left: Option<Leftover>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Leftover {
    pub owned: u64,
    pub unresolved: u64,
    pub differing: u64,
}

#[derive(Debug, Clone, Serialize)]
pub struct RunReport {
    /// Every job is up to date.
    pub complete: bool,
    pub seconds: f64,
    pub jobs: Vec<JobReport>,
}

#[derive(Debug, Clone, Serialize)]
pub struct JobReport {
    pub name: String,
    pub kind: String,
    pub outcome: Outcome,
    pub slices_worked: u64,
    /// Slices that were only looked at again, and were right.
    pub slices_rechecked: u64,
    pub slices_pending: u64,
    pub slices_exhausted: u64,
    pub slices_held: u64,
    pub rows_read: u64,
    pub rows_written: u64,
    pub rows_deleted: u64,
    /// In the whole table, not only in the slices worked.
    pub rows_unresolved: u64,
    pub rows_differing: u64,
    /// Only counted by `--max-slices 0`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rows_pending: Option<u64>,
    pub tiers: Vec<TierCount>,
    pub conflicts: Vec<Conflict>,
    #[serde(flatten)]
    pub counts: IndexMap<&'static str, u64>,
    #[serde(flatten)]
    pub tables: IndexMap<&'static str, Rows>,
    /// Why it could not go on, if something other than time stopped it.
    pub waiting: Option<String>,
    pub seconds: f64,
    pub notes: Vec<String>,
    pub error: Option<String>,
}

#[derive(Debug, Clone, Serialize)]
pub struct TierCount {
    pub name: String,
    pub rows_written: u64,
}

impl JobReport {
    pub fn new(name: &str, kind: &str) -> Self {
        Self {
            name: name.to_owned(),
            kind: kind.to_owned(),
            outcome: Outcome::Done,
            slices_worked: 0,
            slices_rechecked: 0,
            slices_pending: 0,
            slices_exhausted: 0,
            slices_held: 0,
            rows_read: 0,
            rows_written: 0,
            rows_deleted: 0,
            rows_unresolved: 0,
            rows_differing: 0,
            rows_pending: None,
            tiers: Vec::new(),
            conflicts: Vec::new(),
            counts: IndexMap::new(),
            tables: IndexMap::new(),
            waiting: None,
            seconds: 0.0,
            notes: Vec::new(),
            error: None,
        }
    }
}

/// A job's past runs, as the database remembers them. Ages are seconds by the server's clock.
#[derive(Debug, Clone, Default, Serialize, serde::Deserialize)]
pub struct History {
    pub last_success_ago: Option<u64>,
    pub last_error_ago: Option<u64>,
    pub last_error: Option<String>,
    /// The newest run did not succeed.
    pub failing: bool,
}

impl History {
    /// A watching runner adds to the history this often at most, unless the outcome changes.
    pub const GRAIN: std::time::Duration = std::time::Duration::from_secs(10);
}

/// Rows as text, for showing.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Rows {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Option<String>>>,
}

impl Rows {
    pub fn table(&self) -> Vec<String> {
        let cell = |value: &Option<String>| match value {
            Some(text) => text.replace(char::is_control, "\u{fffd}"),
            None => "NULL".to_owned(),
        };
        let cells: Vec<_> = self.rows.iter().map(|row| row.iter().map(cell).collect()).collect();
        if cells.is_empty() { Vec::new() } else { crate::text::table(&self.columns, &cells) }
    }

    /// Each row as `a = 1, b = x`.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.rows.iter().map(|row| {
            let cells = self.columns.iter().zip(row);
            let cells =
                cells.map(|(name, v)| format!("{name} = {}", v.as_deref().unwrap_or("NULL")));
            cells.collect::<Vec<_>>().join(", ")
        })
    }
}

/// The result of recomputing slices from their sources.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Verdict {
    pub rows_checked: u64,
    pub rows_differing: u64,
    /// Rows whose input has expired, so that nothing can be said of them.
    pub rows_unverifiable: u64,
    pub rows_unresolved: u64,
    /// The first few rows that differ.
    pub differences: Rows,
    pub conflicts: Vec<Conflict>,
}

impl Verdict {
    pub const SAMPLE: usize = 20;

    pub fn add(&mut self, other: Self) {
        self.rows_checked += other.rows_checked;
        self.rows_differing += other.rows_differing;
        self.rows_unverifiable += other.rows_unverifiable;
        self.rows_unresolved += other.rows_unresolved;
        if self.differences.rows.is_empty() {
            self.differences.columns = other.differences.columns;
        }
        self.differences.rows.extend(other.differences.rows);
        self.differences.rows.truncate(Self::SAMPLE);
    }
}
