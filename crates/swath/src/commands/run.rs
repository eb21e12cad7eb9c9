//! `run`.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use swath_core::duration::brief;
use swath_core::monitor::Monitor;
use swath_core::project::Project;
use swath_core::report::{JobReport, Outcome, RunReport};
use swath_core::runner::{self, Deadline, Options, Progress};
use swath_core::text::{counted, grouped, table};
use swath_core::{Error, Result};
use tokio::signal::unix::{SignalKind, signal};

use crate::arguments::Run;
use crate::output::{
    Answer, NO_JOBS, bad, describe_conflicts, faint, first_rows, good, indented, notes, wary,
};
use crate::progress::JobBars;
use crate::serve;

pub async fn run(project: &Project, arguments: &Run) -> Result<Answer> {
    let options = Options {
        deadline: Deadline::new(arguments.budget),
        workers: arguments.workers.get(),
        batch_rows: arguments.batch.map(Into::into),
        max_slices: arguments.max_slices,
    };
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // The first signal lets the batches that have begun end. The second does not wait.
    let signals = async {
        for _ in 0..2 {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            options.deadline.stop();
        }
        Err(Error::failed("stopped at once; the next run finishes what was begun"))
    };
    tokio::select! {
        answer = work(project, arguments, &options) => answer,
        stopped = signals => stopped,
    }
}

async fn work(project: &Project, arguments: &Run, options: &Options) -> Result<Answer> {
    let (names, bars) =
        (&arguments.jobs.names, JobBars::new(arguments.log_format, arguments.watch));
    let mut progress: Vec<&dyn Progress> = vec![&bars];
    let monitor = Arc::new(Monitor::new(project, names));
    if let Some(address) = arguments.listen {
        let url = format!("http://{}/", serve::start(address, Arc::clone(&monitor)).await?);
        bars.log("listening", &format!("the status page is at {url}"), json!({ "url": url }));
        progress.push(&*monitor);
    }
    let workspace = runner::open(project, names, &options.deadline).await?;
    if arguments.listen.is_some() {
        options.deadline.idle(monitor.recall(&workspace)).await;
    }
    if arguments.watch {
        runner::watch(&workspace, options, &progress).await;
        return Ok(Answer::new(json!({ "stopped": true }), Vec::new()));
    }
    let report = runner::run(&workspace, options, &progress).await;
    let succeeded = report.jobs.iter().all(|job| job.outcome.is_success());
    Ok(Answer::new(&report, describe(&report)).succeeded_if(succeeded))
}

fn describe(report: &RunReport) -> Vec<String> {
    if report.jobs.is_empty() {
        return vec![NO_JOBS.to_owned()];
    }
    let heading =
        ["job", "outcome", "slices", "rows read", "written", "deleted", "unresolved", "time"];
    let mut lines = table(&heading, &report.jobs.iter().flat_map(rows).collect::<Vec<_>>());
    for job in &report.jobs {
        let remarks = remarks(job);
        if !remarks.is_empty() {
            lines.push(format!("{}:", job.name));
            lines.extend(indented(remarks));
        }
    }
    lines
}

/// The job's row, and one for each of its tiers.
fn rows(job: &JobReport) -> Vec<Vec<String>> {
    let paint = match job.outcome {
        Outcome::Done => good,
        outcome if outcome.is_success() => wary,
        _ => bad,
    };
    let counts =
        [job.slices_worked, job.rows_read, job.rows_written, job.rows_deleted, job.rows_unresolved];
    let mut own = vec![job.name.clone(), paint(job.outcome.words())];
    own.extend(counts.map(grouped));
    own.push(brief(Duration::from_secs_f64(job.seconds)));
    let tiers = job.tiers.iter().filter(|_| job.rows_written > 0).map(|tier| {
        let mut row = vec![String::new(); own.len()];
        (row[0], row[4]) = (faint(&format!("  {}", tier.name)), grouped(tier.rows_written));
        row
    });
    [own.clone()].into_iter().chain(tiers).collect()
}

fn remarks(job: &JobReport) -> Vec<String> {
    let mut lines = Vec::new();
    if job.outcome == Outcome::OutOfBudget && job.slices_pending > 0 {
        let rows = job.rows_pending.map(|rows| format!(", with {} pending", counted(rows, "row")));
        lines.push(format!(
            "{} left{}",
            counted(job.slices_pending, "slice"),
            rows.unwrap_or_default()
        ));
    }
    lines.extend(describe_conflicts(&job.conflicts));
    if job.rows_differing > 0 && job.conflicts.is_empty() {
        lines.push(format!(
            "{} left with other values than the definition gives; `swath verify` shows them, and \
             `swath restate {}` has them replaced",
            counted(job.rows_differing, "row"),
            job.name
        ));
    }
    let counts = job.counts.iter().filter(|(_, count)| **count > 0);
    let counts =
        counts.map(|(name, &count)| match name.split_once("s_").filter(|(noun, _)| *noun != "m") {
            Some((noun, what)) => format!("{} {}", counted(count, noun), what.replace('_', " ")),
            None => format!("{} {}", grouped(count), name.replace('_', " ")),
        });
    lines.push(counts.collect::<Vec<_>>().join(", "));
    lines.retain(|line| !line.is_empty());
    lines.extend(job.waiting.iter().cloned());
    lines.extend(job.tables.values().filter(|_| job.slices_worked > 0).flat_map(first_rows));
    lines.extend(notes(&job.notes));
    lines.extend(job.error.iter().cloned());
    lines
}
