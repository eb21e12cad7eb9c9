//! Applies what an input, or the target itself, lost and gained to a [`Protection`].

use super::protection::Entry;
use super::{
    Disposition, LossCause, Protection, RangeSet, Retention, RowChanges, RowLoss, Status,
    classify_row_loss,
};

/// Bounds the stored size of each set of unprocessed changes.
const MAX_CHANGE_RANGES: usize = 2000;
/// Likewise for the ranges that one input has lost for good. The gaps that are closed lie before its horizon.
const MAX_EXPIRED_RANGES: usize = 500;

/// Which output times a row of an input can affect.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Those that its own time maps to.
    OwnTime,
    /// Those, and possibly others: an as-of join or a window function.
    Nearby,
    /// Any. The input is not joined by time.
    AnyTime,
}

/// One input's changes, in the output's time.
#[derive(Debug, Clone)]
pub struct InputChanges<'a> {
    pub input: &'a str,
    /// Its rows are the ones that the output aggregates or copies.
    pub is_source: bool,
    pub reach: Reach,
    pub retention: Retention,
    pub rows: RowChanges,
}

impl Protection {
    pub fn record_changes(&mut self, changes: &InputChanges) {
        let InputChanges { input, is_source, reach, retention, ref rows } = *changes;
        let located = rows.losses.iter().filter(|loss| loss.is_located);
        let located = RangeSet::from_iter(located.flat_map(|loss| loss.ranges.iter()));
        let mut edited = rows.edited.clone();
        for RowLoss { cause, ranges, is_located, is_before_horizon } in &rows.losses {
            let reached = if reach == Reach::OwnTime { ranges } else { &RangeSet::all() };
            match classify_row_loss(*cause, retention, *is_before_horizon) {
                Disposition::Follow => edited.add(ranges),
                Disposition::Compare => {
                    self.protect(input, is_source, Status::Undecided(*cause), reached)
                }
                Disposition::Freeze if reach == Reach::AnyTime => {
                    self.protect(input, is_source, Status::Reachable, reached)
                }
                Disposition::Freeze if !is_located => {
                    self.protect(input, is_source, Status::Reachable, &reached.difference(&located))
                }
                Disposition::Freeze => {
                    // Rows that the job had yet to process may be among those lost.
                    edited.add(
                        &self
                            .unprocessed
                            .inserted
                            .intersection(ranges)
                            .difference(&self.get_frozen()),
                    );
                    let status = Status::Frozen { is_reversible: cause.is_reversible() };
                    self.protect(input, is_source, status, ranges);
                    self.protect(input, is_source, Status::Reachable, &reached.difference(ranges));
                }
            }
        }
        for entry in self
            .entries
            .iter_mut()
            .filter(|entry| entry.status == Status::Frozen { is_reversible: false })
        {
            entry.ranges = entry.ranges.coarsen(MAX_EXPIRED_RANGES);
        }
        let changed = edited.union(&rows.inserted);
        let (frozen, unprocessed) = (self.get_frozen(), &mut self.unprocessed);
        match (reach, changed.get_bounds()) {
            (_, None) => return,
            (Reach::AnyTime, _) => {
                unprocessed.indirect = RangeSet::all();
                // A new row could now get another key than its expired neighbors got.
                self.unmergeable = self.unmergeable.union(&frozen).coarsen(MAX_CHANGE_RANGES);
            }
            (_, Some((first, _))) => {
                unprocessed.indirect.extend((reach == Reach::Nearby).then_some((first, i64::MAX)));
                unprocessed.edited.add(if is_source { &edited } else { &changed });
                if is_source {
                    unprocessed.inserted.add(&rows.inserted);
                } else {
                    unprocessed.joined.add(&changed);
                }
                self.merging.remove(&changed);
            }
        }
        for ranges in self.unprocessed.list_range_sets() {
            *ranges = ranges.coarsen(MAX_CHANGE_RANGES);
        }
    }

    /// Classifies the undecided losses of `input` again, after its retention became known. `expired`
    /// is the output times before its horizon, or `None` unless its reach is [`Reach::OwnTime`].
    pub fn reclassify(&mut self, input: &str, retention: Retention, expired: Option<&RangeSet>) {
        let is_open = |entry: &Entry| entry.input == input && !entry.status.is_frozen();
        let mut changes = RowChanges::default();
        for Entry { is_source, status, ranges, .. } in self.take_entries(&RangeSet::all(), is_open)
        {
            let cause = match status {
                Status::Undecided(cause) => cause,
                Status::Incomplete => LossCause::Unknown,
                Status::Reachable | Status::Uncovered if retention == Retention::Forever => {
                    LossCause::Unknown
                }
                _ => {
                    self.protect(input, is_source, status, &ranges);
                    continue;
                }
            };
            changes.losses = vec![RowLoss::new(cause, ranges)];
            changes.split_at_horizon(expired.unwrap_or(&RangeSet::all()));
            for RowLoss { ranges, is_before_horizon, .. } in &changes.losses {
                let disposition = classify_row_loss(cause, retention, *is_before_horizon);
                match disposition {
                    Disposition::Compare => self.protect(input, is_source, status, ranges),
                    // It was never located, so the next comparison finds what to freeze.
                    Disposition::Freeze if expired.is_none() => {
                        self.protect(input, is_source, Status::Reachable, ranges)
                    }
                    Disposition::Freeze => self.protect(
                        input,
                        is_source,
                        Status::Frozen { is_reversible: true },
                        ranges,
                    ),
                    Disposition::Follow if expired.is_none() => {
                        self.unprocessed.indirect.add(ranges)
                    }
                    Disposition::Follow => self.unprocessed.edited.add(ranges),
                }
                if disposition != Disposition::Compare {
                    self.clear_conflicts(ranges);
                }
            }
        }
    }

    /// Records what someone else did to the rows of a target that the job owns.
    pub fn record_target_changes(&mut self, rows: &RowChanges) {
        let frozen = self.get_frozen();
        let mut changed = rows.inserted.union(&rows.edited);
        self.protect(
            "",
            false,
            Status::Foreign { protects_keys: false },
            &rows.inserted.difference(&frozen),
        );
        self.unprocessed.edited.add(&changed.intersection(&frozen));
        for RowLoss { cause, ranges, is_before_horizon, .. } in &rows.losses {
            let has_expired = *is_before_horizon || !cause.is_reversible();
            let lost = if has_expired { ranges.clone() } else { ranges.intersection(&frozen) };
            self.unmergeable = self.unmergeable.union(&lost).coarsen(MAX_CHANGE_RANGES);
            if !has_expired {
                // Whatever the input still gives for these buckets is now missing from them.
                self.unprocessed.inserted.add(&lost);
                changed.add(ranges);
            }
        }
        self.unprocessed.indirect.add(&changed);
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::retention::{DeletePredicate, Resolution};

    pub fn record(protection: &mut Protection, reach: Reach, rows: RowChanges) {
        let retention = Retention::Unknown;
        protection.record_changes(&InputChanges {
            input: "t",
            is_source: true,
            reach,
            retention,
            rows,
        });
    }

    pub fn create_after_loss(cause: LossCause, reach: Reach) -> Protection {
        let mut protection = Protection::default();
        let losses = vec![RowLoss::new(cause, (10, 19).into())];
        record(&mut protection, reach, RowChanges { losses, ..RowChanges::default() });
        protection
    }

    #[test]
    fn a_frozen_range_outlives_the_pass_and_needs_no_comparison() {
        let mut protection = create_after_loss(LossCause::Ttl, Reach::OwnTime);
        assert!(protection.get_unresolved(0).is_empty());
        protection.mark_processed(&RangeSet::default(), &RangeSet::default());
        assert_eq!(protection.get_frozen(), (10, 19).into());
    }

    #[test]
    fn a_loss_in_an_input_without_a_time_may_reach_anything() {
        let protection = create_after_loss(LossCause::Ttl, Reach::AnyTime);
        assert_eq!(
            (protection.get_frozen(), protection.get_unresolved(0)),
            (RangeSet::default(), RangeSet::all())
        );
    }

    #[test]
    fn a_declared_retention_settles_an_undecided_loss_and_thaws_nothing() {
        let mut protection =
            create_after_loss(LossCause::Delete(DeletePredicate::TimeOnly), Reach::OwnTime);
        assert_eq!(protection.get_unresolved(0), (10, 19).into());
        protection.reclassify("t", Retention::Limited, Some(&RangeSet::before(15)));
        protection.reclassify("t", Retention::Forever, Some(&RangeSet::default()));
        assert_eq!(protection.get_frozen(), (10, 14).into());
        assert_eq!(protection.unprocessed.edited, (15, 19).into());
    }

    #[test]
    fn rows_that_expire_before_they_are_processed_count_as_an_edit() {
        let mut protection = Protection::default();
        let inserted = RowChanges { inserted: (12, 12).into(), ..RowChanges::default() };
        let losses = vec![RowLoss::new(LossCause::Ttl, (10, 19).into())];
        record(&mut protection, Reach::OwnTime, inserted);
        record(&mut protection, Reach::OwnTime, RowChanges { losses, ..RowChanges::default() });
        assert_eq!(protection.unprocessed.edited, (12, 12).into());
    }

    #[test]
    fn only_the_given_range_is_thawed() {
        let mut protection = create_after_loss(LossCause::Drop, Reach::OwnTime);
        protection.settle(Resolution::Recompute, &(0, 14).into());
        assert_eq!(protection.get_frozen(), (15, 19).into());
    }
}
