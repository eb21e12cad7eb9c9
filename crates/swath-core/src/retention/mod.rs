//! What happens to stored values when the input that they were computed from loses rows.
//!
//! A database crate reports what each input lost and gained. [`classify_row_loss`] decides for each
//! loss whether the output follows it, and [`Protection`] records the ranges that do not. A job then
//! compares those ranges with its input: by bucket for `rollup` and `snapshot` ([`buckets`]), and by
//! day for `fill` ([`days`]). Nothing here does I/O.

pub mod buckets;
pub mod cells;
mod claim;
mod conflict;
pub mod day_records;
pub mod days;
mod input_changes;
mod policy;
mod protection;
mod ranges;
mod row_loss;

pub use self::claim::Claim;
pub use self::conflict::{Conflict, ConflictCause, Resolution};
pub use self::input_changes::{InputChanges, Reach};
pub use self::policy::{DeclaredRetention, RetentionPolicies, RetentionPolicy, parse_period};
pub use self::protection::{Protection, Status, Unprocessed};
pub use self::ranges::{
    ALL_TIME, FIRST_PLAUSIBLE_TIME, Interval, RangeSet, SECONDS_PER_DAY, to_civil, to_seconds,
};
pub use self::row_loss::{
    DeletePredicate, Disposition, LossCause, Retention, RowChanges, RowLoss, classify_row_loss,
};
