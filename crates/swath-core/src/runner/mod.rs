//! Runs every chosen job, each after those that it depends on, and unrelated ones side by side.
//!
//! A job works in turns. After each it posts on the [`board`] what it has left, so that the jobs
//! after it can take the slices that are ready, and so that other runners can have its lock.

mod board;
mod deadline;
mod guards;
mod job_run;
mod ledger;
mod pace;
mod sweep;
mod turn;

use std::collections::HashMap;

use futures_util::future::join_all;
use tokio::sync::{Mutex, Semaphore};

use self::board::Board;
pub use self::deadline::Deadline;
pub(crate) use self::pace::take_batch;
pub(crate) use self::turn::lock;
use crate::project::Project;
use crate::report::{JobReport, Outcome, RunReport, Work};
use crate::slice::Slice;
use crate::workspace::Workspace;
use crate::{Error, Result};

/// Each job holds a connection for its lock during a turn.
const TURNS_AT_ONCE: usize = 8;

pub struct Options {
    pub deadline: Deadline,
    /// For each database.
    pub workers: usize,
    pub batch_rows: Option<u64>,
    pub max_slices: Option<usize>,
}

/// Hears how a run is going.
pub trait Progress: Sync {
    fn waiting(&self, job: &str, why: &str);
    /// The job is about to go through this many more rows.
    fn planned(&self, job: &str, rows: u64);
    fn advanced(&self, job: &str, rows: u64);
    fn finished(&self, job: &str);
    fn reported(&self, _report: &JobReport) {}
    /// What a survey or a batch did, and how its slices stand now. A survey has all, oldest first.
    fn observed(&self, _job: &str, _work: &Work, _slices: &[&Slice], _is_survey: bool) {}
}

impl Progress for Vec<&dyn Progress> {
    fn waiting(&self, job: &str, why: &str) {
        self.iter().for_each(|each| each.waiting(job, why));
    }

    fn planned(&self, job: &str, rows: u64) {
        self.iter().for_each(|each| each.planned(job, rows));
    }

    fn advanced(&self, job: &str, rows: u64) {
        self.iter().for_each(|each| each.advanced(job, rows));
    }

    fn finished(&self, job: &str) {
        self.iter().for_each(|each| each.finished(job));
    }

    fn reported(&self, report: &JobReport) {
        self.iter().for_each(|each| each.reported(report));
    }

    fn observed(&self, job: &str, work: &Work, slices: &[&Slice], is_survey: bool) {
        self.iter().for_each(|each| each.observed(job, work, slices, is_survey));
    }
}

/// What the jobs of one run share.
struct Run<'a> {
    workspace: &'a Workspace<'a>,
    options: &'a Options,
    progress: &'a dyn Progress,
    board: Board,
    shares: HashMap<&'a str, Share>,
    /// Two jobs that write one table take turns.
    tables: HashMap<String, Mutex<()>>,
}

/// One database's. First come, first served, so that no job's appetite starves another.
struct Share {
    workers: Semaphore,
    turns: Semaphore,
}

impl<'a> Run<'a> {
    fn new(workspace: &'a Workspace, options: &'a Options, progress: &'a dyn Progress) -> Self {
        let nodes = || workspace.nodes.iter();
        let share = || Share {
            workers: Semaphore::new(options.workers),
            turns: Semaphore::new(TURNS_AT_ONCE),
        };
        Self {
            workspace,
            options,
            progress,
            board: Board::new(workspace.nodes.len()),
            shares: nodes().map(|node| (node.entry.database_name.as_str(), share())).collect(),
            tables: nodes().filter_map(|node| Some((node.table()?, Mutex::new(())))).collect(),
        }
    }
}

pub async fn open<'p>(
    project: &'p Project,
    names: &[String],
    deadline: &Deadline,
) -> Result<Workspace<'p>> {
    let late = || Error::failed("time ran out before the server had described the jobs' tables");
    deadline.idle(Workspace::open(project, names)).await.ok_or_else(late)?
}

/// Works until everything is up to date, or the deadline.
pub async fn run(
    workspace: &Workspace<'_>,
    options: &Options,
    progress: &dyn Progress,
) -> RunReport {
    let run = Run::new(workspace, options, progress);
    let jobs = join_all(workspace.chosen.iter().map(|&at| job_run::once(&run, at))).await;
    RunReport {
        complete: jobs.iter().all(|job| job.outcome == Outcome::Done),
        seconds: options.deadline.started.elapsed().as_secs_f64(),
        jobs,
    }
}

/// Runs each job again and again, until the deadline.
pub async fn watch(workspace: &Workspace<'_>, options: &Options, progress: &dyn Progress) {
    let run = Run::new(workspace, options, progress);
    join_all(workspace.chosen.iter().map(|&at| job_run::repeatedly(&run, at))).await;
}
