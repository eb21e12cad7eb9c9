//! A slice's checkpoint, and what has changed since it was saved.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use swath_core::retention::{ALL_TIME, Interval, RangeSet};
use swath_core::slice::{Period, Reason};

use super::Rollup;
use super::layout::Span;
use crate::catalog::change::Change;
use crate::catalog::parts::{Mark, Partition, Partitions};
use crate::store::slice_checkpoints::SliceCheckpoint;

pub const KEY_PREFIX: &str = "slice ";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    /// The target's UUID: it says nothing about another table of the same name.
    pub table: String,
    pub definition: String,
    pub layout: String,
    /// By source partition, as they were before the slice was built.
    pub feeds: BTreeMap<String, Feed>,
    /// By target partition. `None` while a swap is under way.
    pub output: Option<BTreeMap<String, Mark>>,
    /// Of the joined tables.
    pub epoch: String,
    /// The buckets that were not rebuilt because of a conflict. Format 1 had none.
    #[serde(default)]
    pub conflicts: RangeSet,
    /// The bucket at which a rebuild in windows goes on.
    pub resume: Option<i64>,
    pub restated: bool,
    pub confirmed: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Feed {
    pub partition: Partition,
    pub span: Span,
}

impl SliceCheckpoint for Checkpoint {
    fn get_definition(&self) -> &str {
        &self.definition
    }

    fn is_restated(&self) -> bool {
        self.restated
    }

    fn is_unfinished(&self) -> bool {
        self.output.is_none() || self.resume.is_some()
    }

    fn into_restated(self) -> Self {
        Self { restated: true, resume: None, ..self }
    }

    fn into_unfinished(self) -> Self {
        Self { output: None, ..self }
    }
}

/// One slice, as it is now.
#[derive(Debug, Clone, Default)]
pub struct SliceState {
    pub feeds: BTreeMap<String, Feed>,
    pub output: Partitions,
    pub period: Option<Period>,
    /// Its partitions were dropped by retention, and stay dropped unless their input changes.
    pub is_retired: bool,
}

impl SliceState {
    pub fn list_spans(&self) -> impl Iterator<Item = &Span> {
        self.feeds.values().map(|feed| &feed.span)
    }

    pub fn get_output_marks(&self) -> BTreeMap<String, Mark> {
        self.output.iter().map(|(id, partition)| (id.clone(), partition.mark.clone())).collect()
    }

    /// Its first and last bucket, in civil seconds.
    pub fn get_bucket_range(&self, job: &Rollup) -> Interval {
        let stored = self
            .output
            .values()
            .map(|partition| partition.period.map_or(ALL_TIME, Period::to_interval));
        let buckets =
            RangeSet::from_iter(self.list_spans().map(Span::get_bucket_range).chain(stored));
        buckets.get_bounds().filter(|_| !job.layout.key.is_empty()).unwrap_or(ALL_TIME)
    }

    /// A feed that is gone is no change if its buckets pass `has_only_expired`.
    pub fn find_feed_change(
        &self,
        job: &Rollup,
        checkpoint: &Checkpoint,
        source: &Partitions,
        has_only_expired: impl Fn(Interval) -> bool,
    ) -> Option<Reason> {
        let absent = Mark::default();
        let has_new_feed = self.feeds.keys().any(|id| !checkpoint.feeds.contains_key(id));
        let reasons = checkpoint.feeds.iter().filter_map(|(id, Feed { partition, span })| {
            let mark = source.get(id).map_or(&absent, |current| &current.mark);
            let change = Change::between(&partition.mark, mark, job.source().into());
            let Some(Feed { span: current, .. }) = self.feeds.get(id) else {
                return (!has_only_expired(span.get_bucket_range())).then_some(Reason::ChangedRows);
            };
            let has_same_count = current.rows == span.rows;
            match current.hash.zip(span.hash) {
                Some((current, previous)) if has_same_count && current == previous => None,
                None if has_same_count
                    && change.is_only_inserts()
                    && !job.source().engine.folds_rows() =>
                {
                    None
                }
                // Of several slices that a partition feeds, one with as many rows as before may be untouched.
                None if has_same_count && current.siblings > 1 => {
                    change.reason().map(|_| Reason::Unclear)
                }
                _ => change.reason(),
            }
        });
        reasons.chain(has_new_feed.then_some(Reason::NewRows)).min()
    }

    /// Also sets `is_retired`. `has_expired` tells whether `retain` dropped a target partition.
    pub fn find_output_change(
        &mut self,
        job: &Rollup,
        checkpoint: &Checkpoint,
        has_expired: impl Fn(&str, &Mark) -> bool,
    ) -> Option<Reason> {
        let (previous, target) = (checkpoint.output.as_ref()?, job.target());
        let has_ttl = !target.ttls.is_empty();
        let mut reason =
            self.output.keys().any(|id| !previous.contains_key(id)).then_some(Reason::Unclear);
        for (id, mark) in previous {
            match self
                .output
                .get(id)
                .map(|current| Change::between(mark, &current.mark, target.into()))
            {
                None if has_ttl || has_expired(id, mark) => self.is_retired = true,
                None => reason = Some(Reason::ChangedRows),
                Some(change)
                    if change.is_none() || has_ttl && change.expired && !change.inserted => {}
                // Another job may have filled columns that the SELECT does not give.
                Some(_) => reason = reason.or(Some(Reason::Unclear)),
            }
        }
        reason
    }
}
