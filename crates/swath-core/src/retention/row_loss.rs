//! Whether an output follows a loss of rows in its input.

use serde::{Deserialize, Serialize};

use super::RangeSet;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Retention {
    Unknown,
    /// Known from a `retain` job, a TTL or a declared period.
    Limited,
    Forever,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LossCause {
    Retain,
    /// Of the table or of a column.
    Ttl,
    Delete(DeletePredicate),
    /// Another job swapped the partition.
    Rebuild,
    /// `REPLACE PARTITION`, `EXCHANGE`, or detach and attach.
    Replacement,
    /// Of a part, a partition or all rows.
    Drop,
    Unknown,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeletePredicate {
    TimeOnly,
    /// It reads a column that is not a time.
    OtherColumns,
    /// The server does not show the statement.
    NotVisible,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Disposition {
    /// The output is recomputed.
    Follow,
    /// The output keeps its values.
    Freeze,
    /// The output keeps its values, and it is a conflict if the input now gives others.
    Compare,
}

/// The first arm that applies wins.
pub fn classify_row_loss(
    cause: LossCause,
    retention: Retention,
    is_before_horizon: bool,
) -> Disposition {
    match cause {
        _ if retention == Retention::Forever => Disposition::Follow,
        LossCause::Retain | LossCause::Ttl => Disposition::Freeze,
        _ if cause.is_correction() => Disposition::Follow,
        _ if is_before_horizon => Disposition::Freeze,
        LossCause::Delete(_) | LossCause::Replacement if retention == Retention::Limited => {
            Disposition::Follow
        }
        LossCause::Drop => Disposition::Freeze,
        _ => Disposition::Compare,
    }
}

impl LossCause {
    /// Whether the rows were certainly removed for being wrong, and not for being old.
    pub fn is_correction(self) -> bool {
        matches!(self, Self::Rebuild | Self::Delete(DeletePredicate::OtherColumns))
    }

    /// Whether the same rows can come back, as a detached partition does.
    pub fn is_reversible(self) -> bool {
        !matches!(self, Self::Retain | Self::Ttl)
    }

    /// Completes "lost rows …".
    pub fn describe(self) -> &'static str {
        match self {
            Self::Retain => "to `retain`",
            Self::Ttl => "to a TTL",
            Self::Delete(DeletePredicate::TimeOnly) => "to a DELETE that selects by time alone",
            Self::Delete(DeletePredicate::OtherColumns) => "to a DELETE",
            Self::Delete(DeletePredicate::NotVisible) => "to a statement that swath cannot see",
            Self::Rebuild => "to another job's rebuild",
            Self::Replacement => "when they were replaced",
            Self::Drop => "to a drop or truncation",
            Self::Unknown => "for an unknown reason",
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct RowLoss {
    pub cause: LossCause,
    pub ranges: RangeSet,
    /// False if the lost rows lay somewhere in `ranges`, and only a comparison can tell where.
    pub is_located: bool,
    pub is_before_horizon: bool,
}

impl RowLoss {
    pub fn new(cause: LossCause, ranges: RangeSet) -> Self {
        Self { cause, ranges, is_located: true, is_before_horizon: false }
    }

    pub fn new_unlocated(cause: LossCause, ranges: RangeSet) -> Self {
        Self { is_located: false, ..Self::new(cause, ranges) }
    }
}

/// What happened to a table's rows between two observations. Each range is a superset.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RowChanges {
    pub losses: Vec<RowLoss>,
    pub inserted: RangeSet,
    pub edited: RangeSet,
    /// The times of the rows that replaced a partition's, whether or not they differ.
    pub refilled: RangeSet,
}

impl RowChanges {
    pub fn is_empty(&self) -> bool {
        self.losses.is_empty() && self.inserted.is_empty() && self.edited.is_empty()
    }

    pub fn add_loss(&mut self, loss: RowLoss) {
        let key = |loss: &RowLoss| (loss.cause, loss.is_located, loss.is_before_horizon);
        match self.losses.iter_mut().find(|known| key(known) == key(&loss)) {
            Some(known) => known.ranges.add(&loss.ranges),
            None => self.losses.extend((!loss.ranges.is_empty()).then_some(loss)),
        }
    }

    pub fn add(&mut self, other: Self) {
        other.losses.into_iter().for_each(|loss| self.add_loss(loss));
        self.inserted.add(&other.inserted);
        self.edited.add(&other.edited);
        self.refilled.add(&other.refilled);
    }

    /// Rows that a refilled bucket lacks were replaced, and not dropped. The times must be those of buckets.
    pub fn attribute_to_replacement(&mut self) {
        let is_drop = |loss: &mut RowLoss| loss.cause == LossCause::Drop && !loss.is_located;
        for loss in Vec::from_iter(self.losses.extract_if(.., is_drop)) {
            let (replaced, dropped) =
                (loss.ranges.intersection(&self.refilled), loss.ranges.difference(&self.refilled));
            self.add_loss(RowLoss {
                is_before_horizon: loss.is_before_horizon,
                ..RowLoss::new(LossCause::Replacement, replaced)
            });
            self.add_loss(RowLoss { ranges: dropped, ..loss });
        }
    }

    /// Splits each loss into the part within `expired` and the rest.
    pub fn split_at_horizon(&mut self, expired: &RangeSet) {
        for loss in std::mem::take(&mut self.losses) {
            let (before, after) =
                (loss.ranges.intersection(expired), loss.ranges.difference(expired));
            self.add_loss(RowLoss { ranges: before, is_before_horizon: true, ..loss });
            self.add_loss(RowLoss { ranges: after, ..loss });
        }
    }

    pub fn list_range_sets(&mut self) -> impl Iterator<Item = &mut RangeSet> {
        let losses = self.losses.iter_mut().map(|loss| &mut loss.ranges);
        losses.chain([&mut self.inserted, &mut self.edited, &mut self.refilled])
    }
}

#[cfg(test)]
mod tests {
    use super::DeletePredicate::*;
    use super::Disposition::*;
    use super::*;

    #[test]
    fn each_cause_is_classified_by_retention_and_horizon() {
        // Unknown retention; limited, after the horizon; limited, before the horizon.
        let table = [
            (LossCause::Retain, [Freeze, Freeze, Freeze]),
            (LossCause::Ttl, [Freeze, Freeze, Freeze]),
            (LossCause::Delete(OtherColumns), [Follow, Follow, Follow]),
            (LossCause::Delete(TimeOnly), [Compare, Follow, Freeze]),
            (LossCause::Delete(NotVisible), [Compare, Follow, Freeze]),
            (LossCause::Rebuild, [Follow, Follow, Follow]),
            (LossCause::Replacement, [Compare, Follow, Freeze]),
            (LossCause::Drop, [Freeze, Freeze, Freeze]),
            (LossCause::Unknown, [Compare, Compare, Freeze]),
        ];
        let situations =
            [(Retention::Unknown, false), (Retention::Limited, false), (Retention::Limited, true)];
        for (cause, expected) in table {
            let found =
                situations.map(|(retention, is_old)| classify_row_loss(cause, retention, is_old));
            assert_eq!(found, expected, "{cause:?}");
            assert_eq!(classify_row_loss(cause, Retention::Forever, true), Follow, "{cause:?}");
        }
    }

    #[test]
    fn a_loss_is_split_at_the_horizon() {
        let mut changes = RowChanges::default();
        changes.add_loss(RowLoss::new(LossCause::Drop, (0, 9).into()));
        changes.split_at_horizon(&RangeSet::before(4));
        let parts =
            changes.losses.iter().map(|loss| (loss.ranges.get_bounds(), loss.is_before_horizon));
        assert_eq!(Vec::from_iter(parts), [(Some((0, 3)), true), (Some((4, 9)), false)]);
    }
}
