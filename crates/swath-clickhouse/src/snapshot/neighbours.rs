//! Which slices may give the same key, since their times meet.

use std::sync::{Mutex, MutexGuard};

use super::compare::Times;

#[derive(Clone, Copy)]
struct Seen {
    times: Option<Times>,
    is_in_hand: bool,
}

/// Each slice, as last seen.
pub struct Neighbourhood(Mutex<Vec<Seen>>);

/// A batch's slices, which are in a worker's hand until this is dropped.
pub struct Visit<'a> {
    neighbourhood: &'a Neighbourhood,
    slices: &'a [usize],
    /// Its own slices, and all that meet them.
    pub neighbours: Vec<usize>,
    /// Those of them whose rows the target may not show yet.
    pub in_hand: Vec<usize>,
}

impl Neighbourhood {
    pub fn new(times: impl Iterator<Item = Option<Times>>) -> Self {
        Self(Mutex::new(times.map(|times| Seen { times, is_in_hand: false }).collect()))
    }

    fn all(&self) -> MutexGuard<'_, Vec<Seen>> {
        self.0.lock().expect("nothing panics while it holds them")
    }

    pub fn visit<'a>(&'a self, slices: &'a [usize], times: Option<Times>) -> Visit<'a> {
        let mut all = self.all();
        slices.iter().for_each(|&at| all[at] = Seen { times, is_in_hand: true });
        let meets =
            |seen: Seen| seen.times.zip(times).is_some_and(|(a, b)| a.0 <= b.1 && b.0 <= a.1);
        let neighbours = Vec::from_iter((0..all.len()).filter(|&at| meets(all[at])));
        let in_hand = neighbours.iter().copied().filter(|&at| all[at].is_in_hand).collect();
        Visit { neighbourhood: self, slices, neighbours, in_hand }
    }
}

impl Drop for Visit<'_> {
    fn drop(&mut self) {
        let mut all = self.neighbourhood.all();
        self.slices.iter().for_each(|&at| all[at].is_in_hand = false);
    }
}
