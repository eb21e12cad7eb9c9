//! Marks slices for the next run.

use serde::Serialize;

use super::accept::settle_range;
use super::{Finding, Ripple, each_job};
use crate::Result;
use crate::job::{Role, Trust};
use crate::range::Range;
use crate::retention::Resolution;
use crate::runner::{Deadline, lock};
use crate::workspace::Workspace;

#[derive(Debug, Serialize)]
pub struct Restated {
    pub slices_marked: Vec<String>,
    /// Those of them with values that stay, because their input has expired or is in conflict.
    pub slices_held: Vec<String>,
    /// The stored rows that `force` lets the next run replace or delete.
    pub rows_affected: u64,
}

/// Marks the range in the chosen job, and the same times in every job after it. `force` also thaws
/// the chosen job's frozen values and settles its conflicts there, so those values can be lost.
pub async fn restate(
    workspace: &Workspace<'_>,
    range: &Range,
    force: bool,
) -> Result<Vec<Finding<Restated>>> {
    let mut jobs = workspace.chosen.clone();
    for &at in workspace.order.iter().filter(|&&at| workspace.nodes[at].role() != Role::Removes) {
        if workspace.upstream(at).iter().any(|job| jobs.contains(job)) {
            jobs.push(at);
        }
    }
    let mut ripple = Ripple::default();
    each_job(workspace, &jobs, async |at, node| {
        let job = node.job()?;
        let is_chosen = workspace.chosen.contains(&at);
        let is_forced = force && is_chosen;
        workspace.check_writable(at).await?;
        let _lock = lock(&*job, &Deadline::new(None), || {}).await?;
        let mut rows_affected = if is_forced { job.allow_first_deletes().await? } else { 0 };
        job.recover().await?;
        let pass = workspace.survey(at, &*job, Trust::Frontier).await?;
        let (slices, upstream) = (&pass.survey().slices, workspace.upstream(at));
        let reached =
            (0..slices.len()).filter(|&at| ripple.source(&upstream, &slices[at]).is_some());
        let marked = if is_chosen { range.select(slices)? } else { reached.collect() };
        if is_forced {
            rows_affected += settle_range(&*pass, Resolution::Recompute, range).await?;
        }
        pass.restate(&marked).await?;
        let conflicts = pass.list_conflicts();
        let mut marked = Vec::from_iter(marked.into_iter().map(|index| slices[index].clone()));
        marked.iter_mut().for_each(|slice| slice.mark_conflicts(&conflicts));
        ripple.add(at, &marked);
        let held = marked
            .iter()
            .filter(|slice| !is_forced && (slice.held.is_some() || slice.has_conflict));
        let slices_held = held.map(|slice| slice.id.clone()).collect();
        let slices_marked = marked.into_iter().map(|slice| slice.id).collect();
        Ok(Restated { slices_marked, slices_held, rows_affected })
    })
    .await
}
