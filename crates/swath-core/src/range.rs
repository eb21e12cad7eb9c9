//! `--from` and `--to`: which slices a command is about.

use std::cmp::Ordering;

use jiff::ToSpan;
use jiff::civil::{Date, DateTime};

use crate::retention::{Interval, to_seconds};
use crate::slice::Slice;
use crate::{Error, Result};

#[derive(Debug, Clone, Default)]
pub struct Range {
    from: Option<Bound>,
    to: Option<Bound>,
}

#[derive(Debug, Clone)]
enum Bound {
    Time(DateTime),
    Slice(String),
    /// A value of a key of whole numbers, written `key=1000`.
    Key(i64),
}

impl Range {
    /// A bound is a time or a slice's id. `to` leaves out a time and takes in a slice; the same
    /// month or day on both sides means that month or day.
    pub fn new(from: Option<&str>, to: Option<&str>) -> Result<Self> {
        let bound = |text: &str, end: bool| match period(text) {
            Some((start, after)) => Bound::Time(if end { after } else { start }),
            None if let Some(Ok(key)) = text.strip_prefix("key=").map(str::parse) => {
                Bound::Key(key)
            }
            None => Bound::Slice(text.to_owned()),
        };
        let range = Self {
            from: from.map(|text| bound(text, false)),
            to: to.map(|t| bound(t, to == from)),
        };
        match (&range.from, &range.to) {
            (Some(Bound::Time(from)), Some(Bound::Time(to))) if from >= to => {
                Err(Error::usage("--from must be earlier than --to"))
            }
            _ => Ok(range),
        }
    }

    /// The positions of the slices in range. A slice with no time may hold any time.
    pub fn select(&self, slices: &[Slice]) -> Result<Vec<usize>> {
        for bound in self.from.iter().chain(&self.to) {
            if let Bound::Slice(id) = bound
                && !slices.iter().any(|slice| slice.id == *id)
            {
                return Err(Error::usage(format!(
                    "`{id}` is neither a time, such as 2024-01-31, nor the id of a slice"
                )));
            }
        }
        let has_key_bound =
            self.from.iter().chain(&self.to).any(|bound| matches!(bound, Bound::Key(_)));
        if has_key_bound && slices.iter().any(|slice| slice.keys.is_none()) {
            return Err(Error::usage(
                "`key=` needs a fill on PostgreSQL whose key starts with a whole number; give a time or a slice's id",
            ));
        }
        Ok((0..slices.len()).filter(|&at| self.holds(&slices[at])).collect())
    }

    /// The times that its time bounds allow.
    pub fn get_times(&self) -> Interval {
        let get_seconds = |bound: &Option<Bound>| match bound {
            Some(Bound::Time(time)) => Some(to_seconds(*time)),
            _ => None,
        };
        (
            get_seconds(&self.from).unwrap_or(i64::MIN),
            get_seconds(&self.to).map_or(i64::MAX, |to| to - 1),
        )
    }

    /// Whether a bound is a slice's id or a key.
    pub fn has_slice_bound(&self) -> bool {
        self.from.iter().chain(&self.to).any(|bound| !matches!(bound, Bound::Time(_)))
    }

    fn holds(&self, slice: &Slice) -> bool {
        let after_from = self.from.as_ref().is_none_or(|from| match from {
            Bound::Time(time) => slice.period.is_none_or(|period| period.last >= *time),
            Bound::Slice(id) => compare_ids(&slice.id, id).is_ge(),
            Bound::Key(key) => slice.keys.is_none_or(|(_, last)| last >= *key),
        });
        let before_to = self.to.as_ref().is_none_or(|to| match to {
            Bound::Time(time) => slice.period.is_none_or(|period| period.first < *time),
            Bound::Slice(id) => compare_ids(&slice.id, id).is_le(),
            Bound::Key(key) => slice.keys.is_none_or(|(first, _)| first <= *key),
        });
        after_from && before_to
    }
}

/// Orders ids as numbers where they are numbers, so that 9 comes before 10.
pub fn compare_ids(a: &str, b: &str) -> Ordering {
    (a.parse::<i128>().ok(), a).cmp(&(b.parse::<i128>().ok(), b))
}

/// The start of the month, day or second that `text` names, and the start of the next.
fn period(text: &str) -> Option<(DateTime, DateTime)> {
    if text.as_bytes().get(4) != Some(&b'-') {
        return None;
    }
    let (start, length): (DateTime, _) = match text.len() {
        7 => (format!("{text}-01").parse::<Date>().ok()?.into(), 1.month()),
        10 => (text.parse::<Date>().ok()?.into(), 1.day()),
        _ => (text.parse().ok()?, 1.second()),
    };
    Some((start, start.checked_add(length).ok()?))
}

#[cfg(test)]
mod tests {
    use jiff::civil::date;

    use super::*;
    use crate::slice::Period;

    fn selected(from: Option<&str>, to: Option<&str>) -> Result<Vec<usize>> {
        let months = [1, 2, 3].map(|month| Slice {
            id: format!("20240{month}"),
            period: Some(Period {
                first: date(2024, month, 1).into(),
                last: date(2024, month, 28).into(),
            }),
            ..Slice::default()
        });
        Range::new(from, to)?.select(&months)
    }

    #[test]
    fn times_and_ids_select_slices() {
        assert_eq!(selected(Some("2024-02-01"), Some("2024-03-01")).unwrap(), [1]);
        assert_eq!(selected(Some("2024-02"), Some("2024-02")).unwrap(), [1]);
        assert_eq!(selected(Some("2024-01-28 00:00:01"), None).unwrap(), [1, 2]);
        assert_eq!(selected(None, Some("202402")).unwrap(), [0, 1]);
    }

    #[test]
    fn a_bound_that_means_nothing_is_an_error() {
        assert!(selected(Some("03/04/2024"), None).is_err());
        assert!(selected(Some("2024-03"), Some("2024-02")).is_err());
        assert!(selected(Some("key=5000"), None).is_err());
    }
}
