//! What a run would do, and why.

use std::collections::HashSet;

use indexmap::IndexMap;
use serde::Serialize;

use super::{Finding, Ripple, side_by_side};
use crate::job::{Role, Survey, Trust};
use crate::retention::Conflict;
use crate::slice::Reason;
use crate::workspace::{Node, Workspace};
use crate::{Result, schedule};

#[derive(Debug, Serialize)]
pub struct Plan {
    #[serde(flatten)]
    pub facts: IndexMap<&'static str, String>,
    pub slices_total: usize,
    /// In the order that they would be served.
    pub slices: Vec<Step>,
    /// Slices that would be left alone, each with the reason.
    pub held: IndexMap<String, String>,
    /// Those that a run has found.
    pub conflicts: Vec<Conflict>,
    pub rows_pending: Option<u64>,
    pub notes: Vec<String>,
    /// The statements for the first slice.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sql: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Step {
    pub id: String,
    pub rows: u64,
    pub reason: Reason,
    pub live: bool,
    pub held: Option<String>,
}

pub async fn plan(workspace: &Workspace<'_>, with_sql: bool) -> Result<Vec<Finding<Plan>>> {
    let mut ripple = Ripple::default();
    let ask = async |at, node: &Node| plan_alone(workspace, at, node, with_sql).await;
    side_by_side(workspace, ask, |at, node, (mut plan, survey, mut queue)| {
        let upstream = workspace.upstream(at);
        let is_due: HashSet<_> = queue.iter().map(|(slice, _)| *slice).collect();
        for at in schedule::by_age(&survey).into_iter().filter(|at| !is_due.contains(at)) {
            let slice = &survey.slices[at];
            if let Some(why) = slice.waiting.as_ref().or(slice.held.as_ref()) {
                plan.held.insert(slice.id.clone(), why.clone());
            } else if node.role() != Role::Removes && ripple.source(&upstream, slice).is_some() {
                queue.push((at, Reason::ChangingInput));
            }
        }
        let changing = queue.iter().filter(|(_, reason)| reason.is_known_work());
        ripple.add(at, changing.map(|(at, _)| &survey.slices[*at]));
        let live = schedule::live(&survey);
        let step = |&(at, reason): &(usize, Reason)| {
            let slice = &survey.slices[at];
            let (id, held) = (slice.id.clone(), slice.held.clone());
            Step { id, rows: slice.rows, reason, live: live.contains(&at), held }
        };
        Plan { slices: queue.iter().map(step).collect(), ..plan }
    })
    .await
}

/// All but the plan's slices, which also depend on the jobs before it; and those that are due anyway.
async fn plan_alone(
    workspace: &Workspace<'_>,
    at: usize,
    node: &Node<'_>,
    with_sql: bool,
) -> Result<(Plan, Survey, Vec<(usize, Reason)>)> {
    let job = node.job()?;
    let pass = workspace.survey(at, &*job, Trust::Frontier).await?;
    let survey = pass.survey();
    let queue = schedule::queue(survey, node.entry.recheck);
    let due: Vec<_> = queue.iter().map(|(slice, _)| *slice).collect();
    let (rows_pending, advice) = tokio::try_join!(pass.count(&due), pass.advice())?;
    let plan = Plan {
        facts: job.facts().into_iter().collect(),
        slices_total: survey.slices.len(),
        slices: Vec::new(),
        held: IndexMap::new(),
        conflicts: pass.list_conflicts(),
        rows_pending,
        notes: [survey.work.notes.clone(), advice].concat(),
        sql: match due.first().copied().or(schedule::by_age(survey).pop()) {
            Some(slice) if with_sql => pass.statements(slice).await?,
            _ => Vec::new(),
        },
    };
    Ok((plan, survey.clone(), queue))
}
