//! How large the next batch should be.

use std::collections::VecDeque;
use std::time::Duration;

use crate::job::{Batch, Limit, Policy};
use crate::slice::{Reason, Slice};

/// A measured rate is trusted for a batch this many times larger.
const GROWTH: u64 = 4;
/// A smaller batch would be all overhead, unless batches are transactions.
const FEWEST_ROWS: u64 = 10_000;

pub struct Pace {
    policy: Policy,
    given: Option<u64>,
    /// After an overload. It rises again as batches succeed.
    ceiling: Option<u64>,
    last: Option<(u64, Duration)>,
}

impl Pace {
    pub fn new(policy: Policy, batch_rows: Option<u64>) -> Self {
        Self { policy, given: batch_rows, ceiling: None, last: None }
    }

    /// Evens the preferred size out, so that the workers end together. Returns how many will be busy.
    pub fn spread(&mut self, slices: &[u64], workers: u64) -> u64 {
        let (total, largest) =
            (slices.iter().sum::<u64>(), slices.iter().copied().max().unwrap_or(0));
        if total <= self.policy.batch_rows
            || largest > total / workers
            || self.policy.batch_time.is_some()
        {
            return 1;
        }
        let batches = total.div_ceil(self.policy.batch_rows).next_multiple_of(workers);
        // The smallest limit that leaves no straggler. A batch falls at most one slice short of it.
        let share = total.div_ceil(batches);
        let (mut low, mut high) = (share.max(largest), share + largest - 1);
        while low < high {
            let limit = low.midpoint(high);
            if batches_needed(slices, limit) <= batches {
                high = limit;
            } else {
                low = limit + 1;
            }
        }
        self.policy.batch_rows = low;
        workers
    }

    fn fewest_rows(&self) -> u64 {
        if self.policy.batch_time.is_some() { 1 } else { FEWEST_ROWS.min(self.policy.batch_rows) }
    }

    /// The rows for the next batch, or `None` when no useful one fits in the time left.
    pub fn next(&self, left: Option<Duration>) -> Option<(u64, Limit)> {
        if left.is_some_and(|left| left <= self.last.map_or(Duration::ZERO, |(_, took)| took / 2)) {
            return None;
        }
        let time =
            left.map(|left| left.mul_f64(0.7)).into_iter().chain(self.policy.batch_time).min();
        let (rows, limit) = match (self.given, time) {
            (Some(rows), _) => (rows, Limit::Strict),
            (None, Some(time)) => (self.fitting(time), Limit::Budget),
            (None, None) => (self.policy.batch_rows, Limit::Preferred),
        };
        Some(self.ceiling.map_or((rows, limit), |ceiling| (rows.min(ceiling), Limit::Strict)))
    }

    fn fitting(&self, time: Duration) -> u64 {
        let rows = match self.last {
            None => (self.policy.cautious_rate as f64 * time.as_secs_f64()) as u64,
            Some((rows, took)) => {
                let rows = rows.max(self.fewest_rows());
                ((rows as f64 * time.div_duration_f64(took)).round() as u64).min(rows * GROWTH)
            }
        };
        rows.clamp(self.fewest_rows(), self.policy.batch_rows)
    }

    /// A batch that found fewer rows than it asked for, and was quick, says little about the rate.
    pub fn measured(&mut self, asked: u64, rows: u64, took: Duration) {
        if rows >= asked / 2 || self.policy.batch_time.is_none_or(|time| took > time) {
            self.last = Some((rows, took));
        }
        self.ceiling = self.ceiling.map(|rows| rows.saturating_add(rows.div_ceil(20)));
    }

    pub fn shrink_from(&mut self, rows: u64) {
        self.ceiling = Some((rows / 2).max(self.fewest_rows()));
    }
}

/// For slices in the queue's order, of which none exceeds the limit.
fn batches_needed(slices: &[u64], limit: u64) -> u64 {
    let add = |(batches, filled), &rows| match filled + rows {
        filled if filled <= limit => (batches, filled),
        _ => (batches + 1, rows),
    };
    slices.iter().fold((1, 0), add).0
}

/// Takes slices from the front of the queue: at least one, and more while they fit.
pub fn take_batch(
    queue: &mut VecDeque<(usize, Reason)>,
    slices: &[Slice],
    (rows, limit): (u64, Limit),
    most_slices: usize,
) -> Batch {
    let mut total = 0;
    let fitting = queue.iter().take(most_slices).take_while(|(slice, _)| {
        total += slices[*slice].rows;
        total <= rows
    });
    let count = fitting.count().max(1).min(queue.len());
    Batch { slices: queue.drain(..count).collect(), rows, limit, abreast: 1 }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POLICY: Policy = Policy::new(8_000_000, 200_000);

    fn after(seconds: u64) -> Option<Duration> {
        Some(Duration::from_secs(seconds))
    }

    #[test]
    fn a_budget_starts_small_then_follows_the_measured_rate() {
        let mut pace = Pace::new(POLICY, None);
        assert_eq!(pace.next(None), Some((8_000_000, Limit::Preferred)));
        assert_eq!(pace.next(after(10)), Some((1_400_000, Limit::Budget)));
        pace.measured(1_400_000, 1_000_000, Duration::from_secs(4));
        assert_eq!(pace.next(after(100)), Some((4_000_000, Limit::Budget)));
        assert_eq!(pace.next(after(4)), Some((700_000, Limit::Budget)));
        assert_eq!(pace.next(after(1)), None);
    }

    #[test]
    fn workers_get_equal_shares_unless_one_slice_outweighs_the_rest() {
        let mut pace = Pace::new(POLICY, None);
        assert_eq!(pace.spread(&[9_000_000, 1_000_000], 2), 1);
        assert_eq!(pace.spread(&[1_000_000; 10], 2), 2);
        assert_eq!(pace.next(None), Some((5_000_000, Limit::Preferred)));
    }

    #[test]
    fn a_year_of_unequal_months_is_shared_six_and_six() {
        let months = [31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31].map(|days| days * 30_000);
        let mut pace = Pace::new(POLICY, None);
        pace.spread(&months, 2);
        assert_eq!(pace.next(None), Some((months[6..].iter().sum(), Limit::Preferred)));
    }

    #[test]
    fn an_overload_never_raises_a_given_batch_size() {
        let mut pace = Pace::new(POLICY, Some(100));
        pace.shrink_from(100);
        assert_eq!(pace.next(after(10)), Some((100, Limit::Strict)));
    }
}
