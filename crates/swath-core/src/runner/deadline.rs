//! When a run must end: at its budget, or soon after it is told to stop.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

/// After a request to stop, batches that have begun get this long.
const GRACE: Duration = Duration::from_secs(8);
const LONGEST_WRAP_UP: Duration = Duration::from_secs(3);

pub struct Deadline {
    /// The budget counts from here.
    pub started: Instant,
    pub budget: Option<Duration>,
    stopped: watch::Sender<Option<Instant>>,
}

impl Deadline {
    pub fn new(budget: Option<Duration>) -> Self {
        Self { started: Instant::now(), budget, stopped: watch::Sender::new(None) }
    }

    /// Lets no new work begin.
    pub fn stop(&self) {
        self.stopped.send_modify(|at| *at = at.or(Some(Instant::now())));
    }

    /// The time that is left for new work, if it is limited.
    pub fn left(&self) -> Option<Duration> {
        let end = self.stopped.borrow().or(self.end_of_work());
        end.map(|end| end.saturating_duration_since(Instant::now()))
    }

    pub fn has_passed(&self) -> bool {
        self.left() == Some(Duration::ZERO)
    }

    /// For waiting: `None` as soon as no new work may begin.
    pub async fn idle<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        self.race(self.end_of_work(), Duration::ZERO, future).await
    }

    /// For work: `None` if it has to be dropped.
    pub async fn work<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        self.race(self.end_of_work(), GRACE, future).await
    }

    /// For saving what the work learnt.
    pub async fn wrap_up<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        let end = self.budget.and_then(|budget| self.started.checked_add(budget - budget / 50));
        self.race(end, GRACE + LONGEST_WRAP_UP, future).await
    }

    fn end_of_work(&self) -> Option<Instant> {
        let budget = self.budget?;
        self.started.checked_add(budget - (budget / 10).min(LONGEST_WRAP_UP))
    }

    async fn race<T>(
        &self,
        end: Option<Instant>,
        grace: Duration,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        let stopped = async {
            let at = *self.stopped.subscribe().wait_for(Option::is_some).await.ok()?;
            sleep_until(at? + grace).await;
            None
        };
        tokio::select! {
            biased;
            () = sleep_until(end.unwrap_or(self.started)), if end.is_some() => None,
            none = stopped => none,
            result = future => Some(result),
        }
    }
}
