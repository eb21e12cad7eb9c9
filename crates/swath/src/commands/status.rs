//! `status`, and its strip of slices.

use std::time::Duration;

use console::Style;
use swath_core::Result;
use swath_core::duration::brief;
use swath_core::inspect::status::{SliceStatus, Status};
use swath_core::project::Project;
use swath_core::slice::State;
use swath_core::text::{counted, grouped};
use swath_core::workspace::Workspace;

use crate::output::{
    Answer, bad, by_cause, describe_conflicts, faint, first_rows, good, notes, wary,
};

const STRIP_WIDTH: usize = 72;

/// Each state has its own shape, so that the strip reads without colour too.
const STATES: [(State, &str, char, Style); 6] = [
    (State::Done, "done", '█', Style::new().green()),
    (State::Exhausted, "exhausted", '▄', Style::new().cyan()),
    (State::Held, "held", '▒', Style::new().blue()),
    (State::Waiting, "waiting", '~', Style::new().magenta()),
    (State::Pending, "pending", '·', Style::new().yellow()),
    (State::Conflict, "in conflict", '!', Style::new().red()),
];
/// An exhausted slice is as tall as the share of its rows that could be resolved.
const HEIGHTS: [char; 7] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇'];

pub async fn status(
    project: &Project,
    names: &[String],
    check: bool,
    resolved: bool,
) -> Result<Answer> {
    let workspace = Workspace::open(project, names).await?;
    let statuses = swath_core::inspect::status::status(&workspace).await?;
    let is_well = statuses
        .iter()
        .flat_map(|job| &job.found)
        .all(|job| job.trouble.is_none() && !(resolved && job.backlog.rows_unresolved > 0));
    let strays = if names.is_empty() { strays(project).await } else { Vec::new() };
    Ok(Answer::for_jobs(&statuses, describe).noting(strays).succeeded_if(is_well || !check))
}

/// A job that was renamed or removed leaves its triggers, whose logs then grow without end.
async fn strays(project: &Project) -> Vec<String> {
    let mut notes = Vec::new();
    for database in project.databases.values() {
        // A database that cannot be read has failed its jobs above.
        let installed = database.installed_jobs().await.unwrap_or_default();
        let is_stray = |name: &&String| project.jobs.iter().all(|job| job.name != **name);
        notes.extend(installed.iter().filter(is_stray).map(|name| {
            format!(
                "`{name}` is no job of this project, but has its queue and any triggers in place; \
                 unless another project runs it, `swath teardown {name}` removes them"
            )
        }));
    }
    notes
}

fn describe(status: &Status) -> (String, Vec<String>) {
    let ago = |seconds| match seconds {
        0..60 => format!("{seconds}s ago"),
        _ => format!("{} ago", brief(Duration::from_secs(seconds))),
    };
    let history = &status.history;
    let state = match &status.trouble {
        Some(trouble) if history.failing || !status.conflicts.is_empty() => bad(trouble),
        Some(trouble) => wary(trouble),
        None if status.backlog.slices_pending > 0 => good("on schedule"),
        None => good("up to date"),
    };
    let success = history.last_success_ago.map_or("never".to_owned(), ago);
    let mut lines = strip(&status.slices);
    let mut figures = vec![legend(&status.slices)];
    let rows = [
        (status.backlog.backlog_rows, "in the backlog"),
        (status.backlog.rows_unresolved, "unresolved"),
        (status.backlog.rows_differing, "differing"),
    ];
    let rows = rows.into_iter().filter(|(count, _)| *count > 0);
    figures.extend(rows.map(|(count, what)| format!("{} {what}", counted(count, "row"))));
    figures
        .extend(status.backlog.lag_seconds.map(|lag| format!("behind since at most {}", ago(lag))));
    lines.push(figures.join("; "));
    lines.extend(status.waiting.iter().map(|why| wary(&format!("waiting: {why}"))));
    let slices = status.slices.iter().map(|status| &status.slice);
    lines
        .extend(by_cause(slices.filter_map(|slice| {
            Some((&slice.id, slice.waiting.as_ref().or(slice.held.as_ref())?))
        })));
    lines.extend(describe_conflicts(&status.conflicts));
    lines.extend(status.tables.values().flat_map(first_rows));
    if let Some((error, at)) = history.last_error.as_ref().zip(history.last_error_ago) {
        lines.push(format!("last error, {}: {error}", ago(at)));
    }
    lines.extend(notes(&status.notes));
    (format!("{state}{}", faint(&format!(", last success {success}"))), lines)
}

fn strip(slices: &[SliceStatus]) -> Vec<String> {
    let width = slices.iter().step_by(STRIP_WIDTH).map(|first| first.slice.id.len()).max();
    let line = |chunk: &[SliceStatus]| {
        let (first, last) = (&chunk[0].slice.id, &chunk[chunk.len() - 1].slice.id);
        let first = faint(&format!("{first:>0$}", width.unwrap_or(0)));
        let last = faint(if chunk.len() > 1 { last } else { "" });
        format!("{first} {} {last}", chunk.iter().map(glyph).collect::<String>())
    };
    slices.chunks(STRIP_WIDTH).map(line).collect()
}

fn glyph(SliceStatus { state, slice }: &SliceStatus) -> String {
    let (_, _, shape, style) =
        STATES.iter().find(|known| known.0 == *state).expect("all are listed");
    let resolved = slice.rows_owned.saturating_sub(slice.rows_unresolved);
    let height = (resolved * (HEIGHTS.len() as u64 - 1)).div_ceil(slice.rows_owned.max(1));
    style
        .apply_to(if *state == State::Exhausted { HEIGHTS[height as usize] } else { *shape })
        .to_string()
}

fn legend(slices: &[SliceStatus]) -> String {
    let entries = STATES.iter().filter_map(|(state, word, shape, style)| {
        let count = slices.iter().filter(|slice| slice.state == *state).count() as u64;
        (count > 0).then(|| format!("{} {} {word}", style.apply_to(shape), grouped(count)))
    });
    if slices.is_empty() { "no slices".to_owned() } else { entries.collect::<Vec<_>>().join("  ") }
}
