//! How each job stands.

use std::time::Duration;

use indexmap::IndexMap;
use serde::Serialize;

use super::{Finding, Ripple, side_by_side};
use crate::job::Trust;
use crate::report::{History, Rows};
use crate::retention::Conflict;
use crate::slice::{Slice, State};
use crate::text::counted;
use crate::workspace::{Node, Workspace};
use crate::{Result, brakes, duration, schedule};

/// A job with `every` is stale once it has missed this many turns.
const MISSED_TURNS: u32 = 3;

#[derive(Debug, Serialize)]
pub struct Status {
    /// Why the job counts as stale or failing, if it does.
    pub trouble: Option<String>,
    /// Why it may not work now, if it may not.
    pub waiting: Option<String>,
    pub conflicts: Vec<Conflict>,
    #[serde(flatten)]
    pub backlog: Backlog,
    #[serde(flatten)]
    pub history: History,
    #[serde(flatten)]
    pub tables: IndexMap<&'static str, Rows>,
    pub notes: Vec<String>,
    /// Oldest first.
    pub slices: Vec<SliceStatus>,
}

#[derive(Debug, Serialize)]
pub struct SliceStatus {
    pub state: State,
    #[serde(flatten)]
    pub slice: Slice,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Backlog {
    pub slices_pending: u64,
    /// The rows that the pending slices hold.
    pub backlog_rows: u64,
    /// The longest that a change can have waited.
    pub lag_seconds: Option<u64>,
    pub rows_unresolved: u64,
    pub rows_differing: u64,
}

impl Backlog {
    pub fn of<'a>(slices: impl Iterator<Item = &'a Slice> + Clone) -> Self {
        let pending = || slices.clone().filter(|slice| slice.is_owed());
        Self {
            slices_pending: pending().count() as u64,
            backlog_rows: pending().map(|slice| slice.rows).sum(),
            lag_seconds: pending().filter_map(|slice| slice.waited.or(slice.confirmed_ago)).max(),
            rows_unresolved: slices.clone().map(|slice| slice.rows_unresolved).sum(),
            rows_differing: slices.clone().map(|slice| slice.rows_differing).sum(),
        }
    }
}

/// Why a job counts as stale or failing, if it does.
pub fn trouble(
    every: Option<Duration>,
    history: &History,
    conflicts: &[Conflict],
    slices_pending: u64,
) -> Option<String> {
    let allowed =
        |every: Duration| every.saturating_mul(MISSED_TURNS).saturating_add(History::GRAIN);
    match (every, history.last_success_ago) {
        _ if history.failing => Some("its last run did not succeed".to_owned()),
        _ if !conflicts.is_empty() => Some(counted(conflicts.len() as u64, "conflict")),
        (Some(_), None) => Some("it has never finished a run".to_owned()),
        (Some(every), Some(ago)) if ago > allowed(every).as_secs() => {
            Some(format!("it should finish a run every {}", duration::brief(every)))
        }
        (None, _) if slices_pending > 0 => {
            Some(format!("{} pending", counted(slices_pending, "slice")))
        }
        _ => None,
    }
}

pub async fn status(workspace: &Workspace<'_>) -> Result<Vec<Finding<Status>>> {
    let ask = async |at, node: &Node| {
        let job = node.job()?;
        let (pass, history, brake) = tokio::try_join!(
            workspace.survey(at, &*job, Trust::Frontier),
            node.entry.database.history(&node.entry.name),
            brakes::any(node),
        )?;
        Ok((pass.survey().clone(), pass.list_conflicts(), history, brake))
    };
    let mut ripple = Ripple::default();
    side_by_side(workspace, ask, |at, node, (mut survey, conflicts, history, brake)| {
        survey.slices.iter_mut().for_each(|slice| slice.mark_conflicts(&conflicts));
        let upstream = workspace.upstream(at);
        for slice in survey.slices.iter_mut().filter(|slice| slice.state() == State::Pending) {
            let awaited =
                ripple.source(&upstream, slice).map(|job| &workspace.nodes[job].entry.name);
            slice.waiting = awaited.map(|job| format!("waits for `{job}`"));
        }
        let survey = &survey;
        ripple.add(at, survey.slices.iter().filter(|slice| slice.is_owed()));
        let backlog = Backlog::of(survey.slices.iter());
        let slices = schedule::by_age(survey).into_iter().map(|at| survey.slices[at].clone());
        Status {
            trouble: trouble(node.entry.every, &history, &conflicts, backlog.slices_pending),
            conflicts,
            waiting: brake.map(|brake| brake.why),
            tables: survey.work.tables.clone(),
            backlog,
            history,
            notes: survey.work.notes.clone(),
            slices: slices.map(|slice| SliceStatus { state: slice.state(), slice }).collect(),
        }
    })
    .await
}
