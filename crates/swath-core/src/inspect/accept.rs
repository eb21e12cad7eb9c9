//! Settles a job's conflicts in favour of the stored values.

use serde::Serialize;

use super::{Finding, each_job};
use crate::job::{Pass, Trust};
use crate::range::Range;
use crate::retention::{ALL_TIME, Conflict, Resolution};
use crate::runner::{Deadline, lock};
use crate::workspace::Workspace;
use crate::{Error, Result};

#[derive(Debug, Serialize)]
pub struct Accepted {
    /// The stored rows that now stay as they are.
    pub rows_accepted: u64,
    /// Those that are left.
    pub conflicts: Vec<Conflict>,
}

pub async fn accept(workspace: &Workspace<'_>, range: &Range) -> Result<Vec<Finding<Accepted>>> {
    each_job(workspace, &workspace.chosen, async |index, node| {
        let job = node.job()?;
        workspace.check_writable(index).await?;
        let _lock = lock(&*job, &Deadline::new(None), || {}).await?;
        job.recover().await?;
        let pass = workspace.survey(index, &*job, Trust::Frontier).await?;
        let rows_accepted = settle_range(&*pass, Resolution::KeepStored, range).await?;
        Ok(Accepted { rows_accepted, conflicts: pass.list_conflicts() })
    })
    .await
}

/// Refuses a bound that the job cannot apply, since ignoring it would settle too much.
pub(super) async fn settle_range(
    pass: &dyn Pass,
    resolution: Resolution,
    range: &Range,
) -> Result<u64> {
    let slices = range.select(&pass.survey().slices)?;
    if range.get_times() != ALL_TIME && !pass.has_time_column() {
        return Err(Error::usage(
            "this job's rows have no time, so --from and --to must be slice ids or be left out",
        ));
    }
    let slices = range.has_slice_bound().then_some(&slices[..]);
    pass.settle_conflicts(resolution, slices, &range.get_times().into()).await
}
