//! `accept`.

use swath_core::Result;
use swath_core::inspect::accept::Accepted;
use swath_core::project::Project;
use swath_core::range::Range;
use swath_core::text::counted;
use swath_core::workspace::Workspace;

use crate::output::{Answer, describe_conflicts};

pub async fn accept(project: &Project, job: &str, range: &Range) -> Result<Answer> {
    let workspace = Workspace::open(project, &[job.to_owned()]).await?;
    let accepted = swath_core::inspect::accept::accept(&workspace, range).await?;
    Ok(Answer::for_jobs(&accepted, describe))
}

fn describe(Accepted { rows_accepted, conflicts }: &Accepted) -> (String, Vec<String>) {
    let summary = format!(
        "{} accepted; {} left",
        counted(*rows_accepted, "stored row"),
        counted(conflicts.len() as u64, "conflict")
    );
    (summary, describe_conflicts(conflicts))
}
