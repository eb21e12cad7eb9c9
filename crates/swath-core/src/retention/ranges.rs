//! Sets of time ranges.
//!
//! Times are civil seconds: a wall-clock time in its column's zone, counted from 1970 as if it were
//! UTC. A date and a timestamp are then comparable, and printable, without a time zone database.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use serde::{Deserialize, Serialize};

use crate::slice::Period;

/// The first and last second, both inclusive.
pub type Interval = (i64, i64);

pub const ALL_TIME: Interval = (i64::MIN, i64::MAX);
pub const SECONDS_PER_DAY: i64 = 86_400;
/// 1971. Earlier rows are taken for ones with a missing time, and date arithmetic can wrap on them.
pub const FIRST_PLAUSIBLE_TIME: i64 = 365 * SECONDS_PER_DAY;

pub fn to_seconds(time: DateTime) -> i64 {
    time.duration_since(Offset::UTC.to_datetime(Timestamp::UNIX_EPOCH)).as_secs()
}

/// `None` for the unbounded end of a range.
pub fn to_civil(seconds: i64) -> Option<DateTime> {
    Timestamp::from_second(seconds).ok().map(|time| Offset::UTC.to_datetime(time))
}

impl Period {
    pub fn to_interval(self) -> Interval {
        (to_seconds(self.first), to_seconds(self.last))
    }
}

/// Sorted intervals that neither overlap nor touch.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RangeSet(Vec<Interval>);

impl RangeSet {
    pub fn all() -> Self {
        ALL_TIME.into()
    }

    /// Every time before `end`, exclusive.
    pub fn before(end: i64) -> Self {
        end.checked_sub(1).map(|last| (i64::MIN, last)).into_iter().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = Interval> + Clone {
        self.0.iter().copied()
    }

    /// The smallest interval that contains the set.
    pub fn get_bounds(&self) -> Option<Interval> {
        Some((self.0.first()?.0, self.0.last()?.1))
    }

    pub fn overlaps(&self, (first, last): Interval) -> bool {
        let index = self.0.partition_point(|range| range.1 < first);
        self.0.get(index).is_some_and(|range| range.0 <= last)
    }

    pub fn covers(&self, (first, last): Interval) -> bool {
        let index = self.0.partition_point(|range| range.1 < last);
        self.0.get(index).is_some_and(|range| range.0 <= first)
    }

    pub fn add(&mut self, other: &Self) {
        self.extend(other.iter());
    }

    pub fn remove(&mut self, other: &Self) {
        *self = self.difference(other);
    }

    pub fn union(&self, other: &Self) -> Self {
        self.iter().chain(other.iter()).collect()
    }

    pub fn intersection(&self, other: &Self) -> Self {
        let clip = |(first, last): Interval| {
            let start = other.0.partition_point(|range| range.1 < first);
            let overlapping = other.0[start..].iter().take_while(move |range| range.0 <= last);
            overlapping.map(move |range| (range.0.max(first), range.1.min(last)))
        };
        Self(self.iter().flat_map(clip).collect())
    }

    pub fn difference(&self, other: &Self) -> Self {
        let firsts = [Some(i64::MIN)].into_iter().chain(other.iter().map(|r| r.1.checked_add(1)));
        let lasts = other.iter().map(|range| range.0.checked_sub(1)).chain([Some(i64::MAX)]);
        self.intersection(&firsts.zip(lasts).filter_map(|(first, last)| first.zip(last)).collect())
    }

    /// Moves the end of each interval `seconds` later.
    pub fn extend_ends(&self, seconds: i64) -> Self {
        self.iter().map(|(first, last)| (first, last.saturating_add(seconds))).collect()
    }

    /// Moves the start of each interval `seconds` earlier.
    pub fn extend_starts(&self, seconds: i64) -> Self {
        self.iter().map(|(first, last)| (first.saturating_sub(seconds), last)).collect()
    }

    /// A superset with at most `max_count` intervals, made by closing the smallest gaps.
    pub fn coarsen(&self, max_count: usize) -> Self {
        let mut gaps = Vec::from_iter(self.0.array_windows().map(|[a, b]| (a.1, b.0)));
        gaps.sort_by_key(|(first, last)| last.abs_diff(*first));
        gaps.truncate(self.0.len().saturating_sub(max_count));
        self.iter().chain(gaps).collect()
    }
}

impl From<Interval> for RangeSet {
    fn from(interval: Interval) -> Self {
        [interval].into_iter().collect()
    }
}

impl Extend<Interval> for RangeSet {
    fn extend<T: IntoIterator<Item = Interval>>(&mut self, intervals: T) {
        self.0.extend(intervals.into_iter().filter(|(first, last)| first <= last));
        self.0.sort();
        self.0.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1.saturating_add(1);
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
    }
}

impl FromIterator<Interval> for RangeSet {
    fn from_iter<T: IntoIterator<Item = Interval>>(intervals: T) -> Self {
        let mut set = Self::default();
        set.extend(intervals);
        set
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn to_bits(set: &RangeSet) -> u32 {
        (0..32).filter(|&time| set.overlaps((time, time))).map(|time| 1 << time).sum()
    }

    #[test]
    fn set_operations_equal_those_on_bits() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut generate_set = || {
            let bits = random.u32(..) & random.u32(..);
            let times = (0..32).filter(|time| bits >> time & 1 == 1);
            (bits, RangeSet::from_iter(times.map(|time| (time, time))))
        };
        for _ in 0..1000 {
            let ((a_bits, a), (b_bits, b)) = (generate_set(), generate_set());
            assert_eq!(to_bits(&a.union(&b)), a_bits | b_bits);
            assert_eq!(to_bits(&a.intersection(&b)), a_bits & b_bits);
            assert_eq!(to_bits(&a.difference(&b)), a_bits & !b_bits);
            assert_eq!(a.covers((3, 4)), a_bits & 0b11000 == 0b11000);
            let coarse = a.coarsen(2);
            assert!(coarse.iter().count() <= 2 && to_bits(&coarse) & a_bits == a_bits);
        }
    }

    #[test]
    fn unbounded_ends_do_not_overflow() {
        assert!(RangeSet::all().difference(&RangeSet::all()).is_empty());
        assert_eq!(RangeSet::all().difference(&RangeSet::before(5)), (5, i64::MAX).into());
        assert!(RangeSet::before(i64::MIN).is_empty());
    }

    #[test]
    fn civil_seconds_round_trip_before_1970() {
        let time = jiff::civil::date(1960, 2, 29).at(1, 2, 3, 0);
        assert_eq!(to_civil(to_seconds(time)), Some(time));
        assert_eq!(to_civil(i64::MAX), None);
    }
}
