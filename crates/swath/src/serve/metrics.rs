//! The jobs in Prometheus's text format.

use swath_core::monitor::{JobPicture, Picture};
use swath_core::report::Outcome;
use swath_core::slice::State;

type Measure = fn(&JobPicture) -> f64;

/// A name that ends in `_total` is a counter, from the start of the process.
const METRICS: [(&str, &str, Measure); 18] = [
    (
        "last_success_timestamp_seconds",
        "When a run last left the job up to date; 0 if none has",
        |job| job.last_success.unwrap_or(0) as f64,
    ),
    ("interval_seconds", "The longest that the job should rest between runs", |job| {
        job.every_seconds
    }),
    ("failing", "1 if its last run failed, was blocked or was locked out", |job| {
        job.outcome.is_some_and(Outcome::is_failure).into()
    }),
    ("paused", "1 if it is paused", |job| (job.outcome == Some(Outcome::Paused)).into()),
    ("rows_read_total", "Rows read", |job| job.rows_read as f64),
    ("rows_written_total", "Rows written", |job| job.rows_written as f64),
    ("rows_deleted_total", "Rows deleted", |job| job.rows_deleted as f64),
    (
        "conflicts",
        "Ranges in which the input disagrees with values that may not be overwritten",
        |job| job.conflicts.len() as f64,
    ),
    ("rows_unresolved", "Rows that no tier matches, or keys in quarantine", |job| {
        job.backlog.rows_unresolved as f64
    }),
    ("slices", "Slices in all", |job| job.slices.len() as f64),
    ("slices_pending", "Slices that need work", |job| job.backlog.slices_pending as f64),
    ("slices_exhausted", "Slices whose remaining rows are all unresolved", |job| {
        job.count(State::Exhausted) as f64
    }),
    ("slices_held", "Slices that must not be recomputed or removed", |job| {
        job.count(State::Held) as f64
    }),
    ("frontier_position", "Slices, from the oldest on, that need no work", |job| {
        job.frontier() as f64
    }),
    ("backlog_rows", "Rows in the slices that need work", |job| job.backlog.backlog_rows as f64),
    ("backlog_age_seconds", "The longest that a change can have waited", |job| {
        job.backlog.lag_seconds.unwrap_or(0) as f64
    }),
    ("budget_stops_total", "Runs that ended with work left", |job| job.budget_stops as f64),
    ("failures_total", "Runs that failed, were blocked or were locked out", |job| {
        job.failures as f64
    }),
];

/// The label is not `job`, which Prometheus gives every series itself.
pub fn text(picture: &Picture) -> String {
    let jobs = || {
        picture.jobs.iter().map(|(name, job)| {
            (format!("swath_job={},kind={}", quoted(name), quoted(&job.kind)), job)
        })
    };
    let mut text = String::new();
    for (name, help, measure) in METRICS {
        text += &family(name, help, jobs().map(|(labels, job)| (labels, measure(job))));
    }
    let tiers = jobs().flat_map(|(labels, job)| {
        job.tiers
            .iter()
            .map(move |(tier, rows)| (format!("{labels},tier={}", quoted(tier)), *rows as f64))
    });
    text + &family("tier_rows_written_total", "Rows written from each tier's lookup", tiers)
}

fn family(name: &str, help: &str, series: impl Iterator<Item = (String, f64)>) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let lines: String =
        series.map(|(labels, value)| format!("swath_{name}{{{labels}}} {value}\n")).collect();
    format!("# HELP swath_{name} {help}.\n# TYPE swath_{name} {kind}\n{lines}")
}

fn quoted(value: &str) -> String {
    format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}
