//! Recomputes from the sources, batch by batch, and compares.

use std::collections::HashSet;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Finding, each_job};
use crate::job::{Limit, Role, Trust};
use crate::range::Range;
use crate::report::Verdict;
use crate::retention::Conflict;
use crate::runner::{Progress, take_batch};
use crate::slice::Reason;
use crate::workspace::Workspace;
use crate::{Result, schedule};

const AT_ONCE: usize = 2;

pub async fn verify(
    workspace: &Workspace<'_>,
    range: &Range,
    progress: &dyn Progress,
) -> Result<Vec<Finding<Verdict>>> {
    let checked =
        workspace.chosen.iter().filter(|&&at| workspace.nodes[at].role() != Role::Removes);
    each_job(workspace, &checked.copied().collect::<Vec<_>>(), async |at, node| {
        let job = node.job()?;
        let pass = workspace.survey(at, &*job, Trust::DataOnly).await?;
        let survey = pass.survey();
        let rows_of = |slices: &[usize]| slices.iter().map(|&at| survey.slices[at].rows).sum();
        let selected = range.select(&survey.slices)?;
        progress.planned(&node.entry.name, rows_of(&selected));

        let is_whole = !range.has_slice_bound();
        let is_selected: HashSet<_> = selected.iter().collect();
        let oldest_first =
            schedule::by_age(survey).into_iter().filter(|at| is_selected.contains(at));
        let mut queue = oldest_first.map(|at| (at, Reason::Recheck)).collect();
        let size = (survey.policy.batch_rows, Limit::Preferred);
        let batches = std::iter::repeat_with(|| {
            take_batch(&mut queue, &survey.slices, size, survey.policy.batch_slices).positions()
        });
        let check = async |slices: Vec<usize>| {
            pass.verify(&slices)
                .await
                .inspect(|_| progress.advanced(&node.entry.name, rows_of(&slices)))
        };
        let mut checks = stream::iter(batches.take_while(|slices| !slices.is_empty()))
            .map(check)
            .buffered(AT_ONCE);
        let mut verdict = Verdict::default();
        while let Some(found) = checks.try_next().await? {
            verdict.add(found);
        }
        let (first, last) = range.get_times();
        let is_selected = |conflict: &Conflict| {
            let (range, conflicts) = (conflict.to_interval(), std::slice::from_ref(conflict));
            range.0 <= last
                && first <= range.1
                && (is_whole
                    || selected
                        .iter()
                        .any(|&index| survey.slices[index].overlaps_conflict(conflicts)))
        };
        verdict.conflicts = pass.list_conflicts().into_iter().filter(is_selected).collect();
        progress.finished(&node.entry.name);
        Ok(verdict)
    })
    .await
}
