//! `verify`.

use swath_core::Result;
use swath_core::project::Project;
use swath_core::range::Range;
use swath_core::report::Verdict;
use swath_core::text::{counted, grouped};
use swath_core::workspace::Workspace;

use crate::output::{Answer, bad, describe_conflicts, good};
use crate::progress::JobBars;

pub async fn verify(project: &Project, names: &[String], range: &Range) -> Result<Answer> {
    let workspace = Workspace::open(project, names).await?;
    let verdicts =
        swath_core::inspect::verify::verify(&workspace, range, &JobBars::default()).await?;
    let all_equal = verdicts
        .iter()
        .flat_map(|job| &job.found)
        .all(|job| job.rows_differing == 0 && job.conflicts.is_empty());
    Ok(Answer::for_jobs(&verdicts, describe).succeeded_if(all_equal))
}

fn describe(verdict: &Verdict) -> (String, Vec<String>) {
    let checked = counted(verdict.rows_checked, "row");
    let mut summary = match verdict.rows_differing {
        0 => good(&format!("no difference in {checked}")),
        differing => bad(&format!("{} in {checked}", counted(differing, "difference"))),
    };
    if !verdict.conflicts.is_empty() {
        summary += &format!("; {}", bad(&counted(verdict.conflicts.len() as u64, "conflict")));
    }
    if verdict.rows_unresolved > 0 {
        summary += &format!("; {} unresolved", grouped(verdict.rows_unresolved));
    }
    if verdict.rows_unverifiable > 0 {
        summary +=
            &format!("; {} that cannot be computed again", grouped(verdict.rows_unverifiable));
    }
    (summary, [verdict.differences.table(), describe_conflicts(&verdict.conflicts)].concat())
}
