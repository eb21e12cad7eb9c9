//! What a running process knows of its jobs, for the status page and the metrics. It hears the runner,
//! so that being watched costs the database nothing.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use indexmap::IndexMap;
use jiff::Timestamp;
use serde::Serialize;

use crate::inspect::status::{Backlog, trouble};
use crate::project::Project;
use crate::report::{History, JobReport, Outcome, Rows, Work};
use crate::retention::Conflict;
use crate::runner::Progress;
use crate::slice::{Slice, State};
use crate::workspace::Workspace;

const ERRORS_KEPT: usize = 20;
/// Throughput is kept for this many seconds.
const PULSE: usize = 120;

pub struct Monitor(Mutex<Picture>);

#[derive(Clone, Serialize)]
pub struct Picture {
    pub now: i64,
    pub jobs: IndexMap<String, JobPicture>,
    /// Newest first.
    pub errors: VecDeque<PastError>,
}

#[derive(Clone, Serialize)]
pub struct PastError {
    pub job: String,
    pub at: i64,
    pub message: String,
    pub times: u64,
}

#[derive(Clone, Default, Serialize)]
pub struct JobPicture {
    pub kind: String,
    pub table: Option<String>,
    pub after: Vec<String>,
    /// The longest that it should rest between runs.
    pub every_seconds: f64,
    pub outcome: Option<Outcome>,
    pub trouble: Option<String>,
    pub waiting: Option<String>,
    pub conflicts: Vec<Conflict>,
    /// Unix times, by this machine's clock.
    pub last_success: Option<i64>,
    surveyed: i64,
    pub rows_read: u64,
    pub rows_written: u64,
    pub rows_deleted: u64,
    pub tiers: IndexMap<String, u64>,
    pub budget_stops: u64,
    pub failures: u64,
    /// Of the sweep that is under way: the rows done, those planned, and when it began.
    pub sweep: Option<(u64, u64, i64)>,
    /// Rows covered in each second up to `now`.
    pub pulse: VecDeque<u64>,
    #[serde(flatten)]
    pub backlog: Backlog,
    pub tables: IndexMap<&'static str, Rows>,
    /// Oldest first.
    #[serde(serialize_with = "cells")]
    pub slices: IndexMap<String, Slice>,
    #[serde(skip)]
    every: Option<Duration>,
}

/// Only what the heat map draws, since thousands are sent each second.
fn cells<S: serde::Serializer>(
    slices: &IndexMap<String, Slice>,
    output: S,
) -> Result<S::Ok, S::Error> {
    output.collect_seq(slices.values().map(|slice| {
        let why =
            slice.waiting.as_deref().or(slice.held.as_deref()).or(slice.due.map(|due| due.words()));
        (&slice.id, slice.state(), slice.rows, slice.rows_unresolved, why)
    }))
}

impl JobPicture {
    pub fn count(&self, state: State) -> usize {
        self.slices.values().filter(|slice| slice.state() == state).count()
    }

    /// How many slices, from the oldest on, need no work.
    pub fn frontier(&self) -> usize {
        self.slices.values().take_while(|slice| !slice.is_owed()).count()
    }
}

impl Picture {
    fn advance_to(&mut self, now: i64) {
        let seconds = (now - self.now).clamp(0, PULSE as i64) as usize;
        for job in self.jobs.values_mut() {
            job.pulse.extend(std::iter::repeat_n(0, seconds));
            job.pulse.drain(..seconds);
        }
        self.now = now;
    }

    fn add_error(&mut self, job: &str, at: i64, message: &str) {
        let known =
            self.errors.iter().position(|error| error.job == job && error.message == message);
        let times = known.and_then(|at| self.errors.remove(at)).map_or(0, |error| error.times) + 1;
        self.errors.push_front(PastError {
            job: job.to_owned(),
            at,
            message: message.to_owned(),
            times,
        });
        self.errors.truncate(ERRORS_KEPT);
    }
}

impl Monitor {
    pub fn new(project: &Project, names: &[String]) -> Self {
        let chosen =
            project.jobs.iter().filter(|job| names.is_empty() || names.contains(&job.name));
        let jobs = chosen.map(|job| {
            let every_seconds = job.every.unwrap_or(job.definition.usual_pause()).as_secs_f64();
            let pulse = vec![0; PULSE].into();
            (
                job.name.clone(),
                JobPicture {
                    kind: job.kind.clone(),
                    every: job.every,
                    every_seconds,
                    pulse,
                    ..JobPicture::default()
                },
            )
        });
        Self(Mutex::new(Picture {
            now: Timestamp::now().as_second(),
            jobs: jobs.collect(),
            errors: VecDeque::new(),
        }))
    }

    /// Learns the graph, and what earlier processes left in the history.
    pub async fn recall(&self, workspace: &Workspace<'_>) {
        for (rank, &at) in workspace.chosen.iter().enumerate() {
            let entry = workspace.nodes[at].entry;
            let history = entry.database.history(&entry.name).await.unwrap_or_default();
            let mut picture = self.lock();
            let [success, error] = [history.last_success_ago, history.last_error_ago]
                .map(|ago| Some(picture.now - ago? as i64));
            if let Some((at, message)) = error.zip(history.last_error) {
                picture.add_error(&entry.name, at, &message);
            }
            let (place, _, job) = picture.jobs.get_full_mut(&entry.name).expect("it was chosen");
            job.after = workspace
                .upstream(at)
                .into_iter()
                .map(|job| workspace.nodes[job].entry.name.clone())
                .collect();
            (job.table, job.last_success) =
                (workspace.nodes[at].table(), job.last_success.or(success));
            picture.jobs.move_index(place, rank);
        }
    }

    pub fn picture(&self) -> Picture {
        let mut picture = self.lock().clone();
        for job in picture.jobs.values_mut() {
            job.backlog = Backlog::of(job.slices.values());
            job.backlog.lag_seconds =
                job.backlog.lag_seconds.map(|lag| lag + (picture.now - job.surveyed).max(0) as u64);
            let last_success_ago = job.last_success.map(|at| (picture.now - at).max(0) as u64);
            let history = History {
                failing: job.outcome.is_some_and(Outcome::is_failure),
                last_success_ago,
                ..History::default()
            };
            // A job in its first run is not late.
            job.trouble = job.outcome.and_then(|_| trouble(job.every, &history, &job.conflicts, 0));
        }
        picture
    }

    fn lock(&self) -> MutexGuard<'_, Picture> {
        let mut picture = self.0.lock().expect("nothing panics while it holds the picture");
        picture.advance_to(Timestamp::now().as_second());
        picture
    }

    fn update(&self, job: &str, change: impl FnOnce(&mut JobPicture, i64)) {
        let mut picture = self.lock();
        let now = picture.now;
        if let Some(job) = picture.jobs.get_mut(job) {
            change(job, now);
        }
    }
}

impl Progress for Monitor {
    fn waiting(&self, job: &str, why: &str) {
        self.update(job, |job, _| job.waiting = Some(why.to_owned()));
    }

    fn planned(&self, job: &str, rows: u64) {
        self.update(job, |job, now| {
            let (done, _, began) = job.sweep.unwrap_or((0, 0, now));
            job.sweep = Some((done, done + rows, began));
        });
    }

    fn advanced(&self, job: &str, rows: u64) {
        self.update(job, |job, _| {
            job.waiting = None;
            job.sweep.iter_mut().for_each(|sweep| sweep.0 += rows);
            job.pulse[PULSE - 1] += rows;
        });
    }

    fn finished(&self, job: &str) {
        self.update(job, |job, _| job.sweep = None);
    }

    fn observed(&self, job: &str, work: &Work, slices: &[&Slice], is_survey: bool) {
        self.update(job, |job, now| {
            job.rows_read += work.rows_read;
            job.rows_written += work.rows_written;
            job.rows_deleted += work.rows_deleted;
            work.tiers
                .iter()
                .for_each(|(tier, rows)| *job.tiers.entry(tier.clone()).or_default() += rows);
            job.tables.extend(work.tables.clone());
            if is_survey {
                (job.slices, job.surveyed) = (IndexMap::new(), now);
            }
            job.slices.extend(slices.iter().map(|&slice| (slice.id.clone(), slice.clone())));
        });
    }

    fn reported(&self, report: &JobReport) {
        self.update(&report.name, |job, now| {
            (job.outcome, job.waiting) = (Some(report.outcome), report.waiting.clone());
            job.last_success =
                (report.outcome == Outcome::Done).then_some(now).or(job.last_success);
            job.budget_stops += u64::from(report.outcome == Outcome::OutOfBudget);
            job.failures += u64::from(report.outcome.is_failure());
            // A run that failed early has not looked at them.
            if !report.outcome.is_failure() || !report.conflicts.is_empty() {
                job.conflicts.clone_from(&report.conflicts);
            }
        });
        if let Some(error) = &report.error {
            let mut picture = self.lock();
            let now = picture.now;
            picture.add_error(&report.name, now, error);
        }
    }
}
