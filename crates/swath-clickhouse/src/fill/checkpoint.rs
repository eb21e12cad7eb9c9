//! A slice's checkpoint.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use swath_core::report::Leftover;
use swath_core::retention::day_records::{DayFindings, SliceHistory};

use super::digest::View;
use crate::catalog::key_ranges::Boundary;
use crate::catalog::parts::Mark;
use crate::store::slice_checkpoints::SliceCheckpoint;

/// Begins the key of a lookup's digest.
pub const LOOKUP_KEY_PREFIX: &str = "lookup ";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The table's UUID: it says nothing about another table of the same name.
    pub table: String,
    pub definition: String,
    /// Taken before the read that confirmed the slice. `None` while a write is under way.
    pub mark: Option<Mark>,
    /// When, by the server's clock.
    pub confirmed: Option<u64>,
    /// The lookups that its values came from, by their identity.
    pub views: BTreeMap<String, View>,
    pub counts: Counts,
    /// Before the write that is under way, no value was foreign but those recorded as such.
    #[serde(rename = "owed")]
    pub owns_values: bool,
    pub restated: bool,
    pub sweep: Option<Sweep>,
    /// For a slice with a conflict: a hash of the undecided losses, which a retention can settle. Format 1 had none.
    pub undecided: Option<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub owned: u64,
    pub unresolved: u64,
    /// Filled rows that the definition would give other values.
    pub differing: u64,
    /// Filled rows that no tier matches.
    pub orphaned: u64,
}

/// How far a slice that is worked in ranges has come.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Sweep {
    pub from: Option<Boundary>,
    /// Taken before the first range was read.
    pub mark: Mark,
    pub counts: Counts,
    pub wrote: bool,
    /// Attempts at the next range that ran out of time. Each one halves it.
    pub stalls: u32,
    /// As it was before the first range was written, with what the ranges have found. Format 1 had none.
    pub audit: Option<(SliceHistory, DayFindings)>,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.owned += other.owned;
        self.unresolved += other.unresolved;
        self.differing += other.differing;
        self.orphaned += other.orphaned;
    }
}

impl From<Counts> for Leftover {
    fn from(Counts { owned, unresolved, differing, .. }: Counts) -> Self {
        Self { owned, unresolved, differing }
    }
}

impl SliceCheckpoint for Checkpoint {
    fn get_definition(&self) -> &str {
        &self.definition
    }

    fn is_restated(&self) -> bool {
        self.restated
    }

    fn is_unfinished(&self) -> bool {
        self.mark.is_none() || self.sweep.is_some()
    }

    fn into_restated(self) -> Self {
        Self { restated: true, sweep: None, ..self }
    }

    fn into_unfinished(self) -> Self {
        Self { mark: None, ..self }
    }
}
