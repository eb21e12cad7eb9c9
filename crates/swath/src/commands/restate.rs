//! `restate`.

use swath_core::Result;
use swath_core::inspect::restate::Restated;
use swath_core::project::Project;
use swath_core::range::Range;
use swath_core::text::counted;
use swath_core::workspace::Workspace;

use crate::output::{Answer, abridged, wary};

pub async fn restate(project: &Project, job: &str, range: &Range, force: bool) -> Result<Answer> {
    let workspace = Workspace::open_whole(project, &[job.to_owned()]).await?;
    let restated = swath_core::inspect::restate::restate(&workspace, range, force).await?;
    Ok(Answer::for_jobs(&restated, describe))
}

fn describe(
    Restated { slices_marked, slices_held, rows_affected }: &Restated,
) -> (String, Vec<String>) {
    let listed = |ids: &[String]| abridged(&ids.iter().map(String::as_str).collect::<Vec<_>>());
    let mut details = vec![listed(slices_marked)];
    if *rows_affected > 0 {
        details.push(wary(&format!(
            "the next run may replace or delete {}, which cannot be undone",
            counted(*rows_affected, "stored row")
        )));
    }
    if !slices_held.is_empty() {
        details.push(wary(&format!(
            "frozen values and conflicts stay (--force recomputes them too): {}",
            listed(slices_held)
        )));
    }
    (format!("{} marked for the next run", counted(slices_marked.len() as u64, "slice")), details)
}
