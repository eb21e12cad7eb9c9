//! A slice's checkpoint.

use serde::{Deserialize, Serialize};
use swath_core::retention::RangeSet;

use super::compare::Times;
use crate::catalog::parts::Mark;
use crate::store::slice_checkpoints::SliceCheckpoint;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub definition: String,
    /// Taken before the read that confirmed the slice. `None` while a write is under way.
    pub mark: Option<Mark>,
    pub epoch: String,
    pub confirmed: Option<u64>,
    pub restated: bool,
    pub valid: u64,
    pub invalid: u64,
    /// Of the whole batch that it was in.
    pub times: Option<Times>,
    /// The times that were not copied because of a conflict. Format 1 had none.
    #[serde(default)]
    pub conflicts: RangeSet,
}

impl SliceCheckpoint for Checkpoint {
    fn get_definition(&self) -> &str {
        &self.definition
    }

    fn is_restated(&self) -> bool {
        self.restated
    }

    fn is_unfinished(&self) -> bool {
        self.mark.is_none()
    }

    fn into_restated(self) -> Self {
        Self { restated: true, ..self }
    }

    fn into_unfinished(self) -> Self {
        Self { mark: None, ..self }
    }
}
