//! Works through one survey's queue in batches, on several workers, and deals with what goes wrong.

use std::collections::VecDeque;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};

use super::Run;
use super::ledger::Ledger;
use super::pace::{Pace, take_batch};
use crate::brakes::{self, Brake};
use crate::job::{Batch, Pass};
use crate::report::{Outcome, Work};
use crate::schedule;
use crate::slice::Reason;
use crate::workspace::Node;
use crate::{Error, ErrorKind, Result};

/// Broken connections and overloads that one sweep puts up with in a row.
const MOST_RETRIES: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// After this many slices with bad rows, the cause is likely to be in all of them.
const MOST_BAD_SLICES: usize = 10;
/// How long an answer from the brakes is good for.
const BRAKE_POLL: Duration = Duration::from_secs(1);

pub struct Sweep<'a, 'l> {
    run: &'a Run<'a>,
    node: &'a Node<'a>,
    pass: &'a dyn Pass,
    ledger: &'a mut Ledger<'l>,
    queue: VecDeque<(usize, Reason)>,
    /// Halves of a batch that met bad rows, to find the slice that has them.
    suspects: Vec<Batch>,
    pace: Pace,
    abreast: u64,
    live: Vec<usize>,
    turn_ends: Instant,
    /// Every turn does some history, however long the live slices take.
    has_begun_history: bool,
    workers: usize,
    retries: u32,
    /// A statement's outcome is unknown, so nothing may start until the job has recovered.
    in_doubt: bool,
    errors: Vec<Error>,
    halted: bool,
    is_braked: bool,
}

enum Step {
    Worked(Duration, Box<Work>),
    Braked(Brake),
}

/// Waits out a throttle, to the end of the turn. Returns the brake that is still on then.
async fn clearance(
    run: &Run<'_>,
    node: &Node<'_>,
    checked: &Mutex<Option<Instant>>,
    turn_ends: Instant,
) -> Result<Option<Brake>> {
    let mut checked = checked.lock().await;
    while checked.is_none_or(|at| at.elapsed() > BRAKE_POLL) {
        let Some(brake) = brakes::any(node).await? else {
            *checked = Some(Instant::now());
            break;
        };
        run.progress.waiting(&node.entry.name, &brake.why);
        let has_time = run.options.deadline.left().is_none_or(|left| left > BRAKE_POLL * 2);
        if brake.outcome == Outcome::Paused || Instant::now() >= turn_ends || !has_time {
            return Ok(Some(brake));
        }
        sleep(BRAKE_POLL).await;
    }
    Ok(None)
}

impl<'a, 'l> Sweep<'a, 'l> {
    pub fn new(
        run: &'a Run<'a>,
        node: &'a Node<'a>,
        pass: &'a dyn Pass,
        queue: Vec<(usize, Reason)>,
        turn_ends: Instant,
        ledger: &'a mut Ledger<'l>,
    ) -> Self {
        let workers = if pass.survey().policy.in_order { 1 } else { run.options.workers };
        let copies = if pass.survey().policy.shared_slices { workers } else { 1 };
        let sizes: Vec<_> =
            queue.iter().map(|(slice, _)| pass.survey().slices[*slice].rows).collect();
        let mut pace = Pace::new(pass.survey().policy, run.options.batch_rows);
        if !queue.is_empty() {
            run.progress.planned(&node.entry.name, sizes.iter().sum());
        }
        Self {
            run,
            node,
            pass,
            ledger,
            queue: queue.into_iter().flat_map(|slice| vec![slice; copies]).collect(),
            live: schedule::live(pass.survey()),
            turn_ends,
            has_begun_history: false,
            suspects: Vec::new(),
            abreast: pace.spread(&sizes, workers as u64),
            pace,
            workers,
            retries: 0,
            in_doubt: false,
            errors: Vec::new(),
            halted: false,
            is_braked: false,
        }
    }

    pub async fn run(mut self) -> Result<()> {
        let mut cleared = Mutex::new(None);
        self.run.options.deadline.work(self.drain(&cleared)).await;
        if cleared.get_mut().is_some() && !self.is_braked {
            self.ledger.brake(None);
        }
        Error::all(&self.errors).map_or(Ok(()), Err)
    }

    async fn drain(&mut self, brakes_checked: &Mutex<Option<Instant>>) {
        let (run, node, pass, turn_ends) = (self.run, self.node, self.pass, self.turn_ends);
        let mut running = FuturesUnordered::new();
        loop {
            if self.in_doubt && running.is_empty() && !self.halted {
                self.recover().await;
                continue;
            }
            while running.len() < self.workers
                && let Some(batch) = self.next_batch()
            {
                running.push(async move {
                    let step = async {
                        if let Some(brake) = clearance(run, node, brakes_checked, turn_ends).await?
                        {
                            return Ok(Step::Braked(brake));
                        }
                        let _worker =
                            run.shares[&*node.entry.database_name].workers.acquire().await;
                        let started = Instant::now();
                        pass.work(&batch)
                            .await
                            .map(|work| Step::Worked(started.elapsed(), Box::new(work)))
                    };
                    (step.await, batch)
                });
            }
            match running.next().await {
                Some((Ok(Step::Worked(took, work)), batch)) => self.succeeded(&batch, took, &work),
                Some((Ok(Step::Braked(brake)), _)) => {
                    self.ledger.has_yielded = brake.outcome == Outcome::Throttled;
                    self.ledger.brake(Some(brake));
                    (self.halted, self.is_braked) = (true, true);
                }
                Some((Err(error), batch)) => self.failed(batch, error),
                None => return,
            }
        }
    }

    fn next_batch(&mut self) -> Option<Batch> {
        if self.halted || self.in_doubt {
            return None;
        }
        let size = self.pace.next(self.run.options.deadline.left())?;
        if let Some(batch) = self.suspects.pop() {
            return Some(batch);
        }
        let is_live = |(slice, _): &(usize, Reason)| self.live.contains(slice);
        let starts_live = is_live(self.queue.front()?);
        // A new turn would begin the count of retries again, and so never give up.
        if !starts_live
            && self.has_begun_history
            && self.retries == 0
            && Instant::now() >= self.turn_ends
        {
            self.ledger.has_yielded = true;
            return None;
        }
        self.has_begun_history |= !starts_live;
        let survey = self.pass.survey();
        // Under a budget, live slices go alone, so that a batch that runs out of time is not theirs.
        let together = match self.queue.iter().position(|slice| !is_live(slice)) {
            _ if survey.policy.shared_slices || survey.policy.batch_time.is_some() => 1,
            Some(live) if starts_live && self.run.options.deadline.budget.is_some() => live,
            _ => usize::MAX,
        };
        Some(Batch {
            abreast: self.abreast,
            ..take_batch(
                &mut self.queue,
                &survey.slices,
                size,
                together.min(survey.policy.batch_slices),
            )
        })
    }

    fn succeeded(&mut self, batch: &Batch, took: Duration, work: &Work) {
        self.retries = 0;
        let covered = work.slices.iter().map(|worked| worked.rows_covered).sum();
        self.pace.measured(batch.rows, covered, work.took.unwrap_or(took));
        self.run.progress.advanced(&self.node.entry.name, covered);
        self.ledger.worked(self.pass.survey(), batch, work);
        self.errors.extend(work.errors.iter().cloned());
        self.halted |= self.errors.len() >= MOST_BAD_SLICES;
        let unfinished = |slice| work.slices.iter().any(|w| w.slice == slice && w.left.is_none());
        let unfinished = batch.slices.iter().filter(|(slice, _)| unfinished(*slice));
        if work.is_deferred {
            self.queue.extend(unfinished);
        } else {
            self.put_back(unfinished);
        }
    }

    fn failed(&mut self, mut batch: Batch, error: Error) {
        match error.kind {
            ErrorKind::Data if batch.slices.len() > 1 => {
                let later = batch.slices.split_off(batch.slices.len() / 2);
                self.suspects.extend([Batch { slices: later, ..batch.clone() }, batch]);
            }
            ErrorKind::Data => {
                let id = &self.pass.survey().slices[batch.slices[0].0].id;
                self.ledger.give_up(id);
                self.errors.push(Error::data(format!("slice {id}: {error}")));
                self.halted |= self.errors.len() >= MOST_BAD_SLICES;
            }
            kind => {
                if kind == ErrorKind::Overloaded || error.has_code(Error::TOO_SLOW) {
                    self.workers = (self.workers / 2).max(1);
                    self.pace.shrink_from(self.rows_of(&batch.slices).min(batch.rows));
                    let note = "the server was overloaded or too slow, so batches and workers were reduced";
                    self.ledger.note(note);
                }
                self.put_back(batch.slices.iter());
                self.retry_or_halt(error);
            }
        }
    }

    fn retry_or_halt(&mut self, error: Error) {
        let passing = matches!(error.kind, ErrorKind::Interrupted | ErrorKind::Overloaded);
        if passing && self.retries < MOST_RETRIES {
            self.run.progress.waiting(&self.node.entry.name, &format!("retrying: {error}"));
            self.retries += 1;
            self.in_doubt = true;
        } else {
            self.errors.push(error);
            self.halted = true;
        }
    }

    async fn recover(&mut self) {
        sleep(FIRST_PAUSE * 2u32.pow(self.retries.saturating_sub(1))).await;
        self.in_doubt = false;
        if let Err(error) = async { self.node.job()?.recover().await }.await {
            self.retry_or_halt(error);
        }
    }

    fn put_back<'s>(&mut self, slices: impl DoubleEndedIterator<Item = &'s (usize, Reason)>) {
        slices.rev().for_each(|slice| self.queue.push_front(*slice));
    }

    fn rows_of<'s>(&self, slices: impl IntoIterator<Item = &'s (usize, Reason)>) -> u64 {
        slices.into_iter().map(|(slice, _)| self.pass.survey().slices[*slice].rows).sum()
    }
}
