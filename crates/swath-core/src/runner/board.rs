//! How each job stood after its last turn.

use tokio::sync::watch;

use crate::report::Outcome;
use crate::slice::{Period, Slice};

#[derive(Debug, Clone, Default)]
pub struct Standing {
    /// `None` before its first turn has ended.
    pub outcome: Option<Outcome>,
    /// It takes no further turn in this run.
    pub is_final: bool,
    /// The times of the slices that it has left; `None` for a slice that may hold any.
    pub pending: Vec<Option<Period>>,
    /// Rises with each turn that wrote or finished something.
    pub advances: u64,
}

pub struct Board(watch::Sender<Vec<Standing>>);

/// The standings of the jobs that one job comes after, by name.
#[derive(Debug, Clone, Default)]
pub struct Upstream(Vec<(String, Standing)>);

impl Board {
    pub fn new(jobs: usize) -> Self {
        Self(watch::Sender::new(vec![Standing::default(); jobs]))
    }

    pub fn post(&self, job: usize, change: impl FnOnce(&mut Standing)) {
        self.0.send_modify(|standings| change(&mut standings[job]));
    }

    /// Waits until each of the jobs has had a turn, and `is_ready` says yes.
    pub async fn wait(
        &self,
        jobs: &[(usize, &str)],
        is_ready: impl Fn(&Upstream) -> bool,
    ) -> Upstream {
        let mut board = self.0.subscribe();
        loop {
            let read = |all: &[Standing]| {
                Upstream(
                    jobs.iter().map(|&(at, name)| (name.to_owned(), all[at].clone())).collect(),
                )
            };
            let upstream = read(&board.borrow_and_update());
            if upstream.0.iter().all(|(_, job)| job.outcome.is_some()) && is_ready(&upstream) {
                return upstream;
            }
            board.changed().await.expect("the board outlives its readers");
        }
    }
}

impl Upstream {
    pub fn is_final(&self) -> bool {
        self.0.iter().all(|(_, job)| job.is_final)
    }

    pub fn advances(&self) -> u64 {
        self.0.iter().map(|(_, job)| job.advances).sum()
    }

    /// Why nothing may be done, if a job did not succeed.
    pub fn failure(&self) -> Option<String> {
        self.0.iter().find_map(|(name, job)| {
            let outcome = job.outcome.filter(|outcome| outcome.is_failure())?;
            Some(format!("depends on `{name}` ({})", outcome.words()))
        })
    }

    /// The job that has yet to finish the slice's input, if any.
    pub fn awaited_by(&self, slice: &Slice) -> Option<&str> {
        let awaited = self.0.iter().find(|(_, job)| slice.meets_any(&job.pending));
        awaited.map(|(name, _)| name.as_str())
    }
}
