//! `plan`.

use std::collections::BTreeMap;

use swath_core::Result;
use swath_core::inspect::Finding;
use swath_core::inspect::plan::{Plan, Step};
use swath_core::project::Project;
use swath_core::text::{counted, grouped};
use swath_core::workspace::Workspace;

use crate::output::{Answer, abridged, by_cause, describe_conflicts, faint, good, notes, wary};

pub async fn plan(project: &Project, names: &[String], with_sql: bool) -> Result<Answer> {
    let workspace = Workspace::open(project, names).await?;
    let plans = swath_core::inspect::plan::plan(&workspace, with_sql).await?;
    Ok(Answer::for_jobs(&plans, describe).preceded_by(graph(&plans)))
}

/// Each job under the last of the jobs that it comes after.
fn graph(plans: &[Finding<Plan>]) -> Vec<String> {
    let mut lines = Vec::new();
    if plans.iter().any(|plan| !plan.after.is_empty()) {
        draw(plans, None, "", &mut lines);
        lines.push(String::new());
    }
    lines
}

fn draw(plans: &[Finding<Plan>], parent: Option<&String>, margin: &str, lines: &mut Vec<String>) {
    let is_shown = |name: &&String| plans.iter().any(|plan| plan.name == **name);
    let children: Vec<_> =
        plans.iter().filter(|plan| plan.after.iter().rfind(is_shown) == parent).collect();
    for (at, plan) in children.iter().enumerate() {
        let (branch, below) = match parent {
            None => ("", ""),
            Some(_) if at + 1 == children.len() => ("└─ ", "   "),
            Some(_) => ("├─ ", "│  "),
        };
        let others: Vec<_> =
            plan.after.iter().filter(|name| Some(*name) != parent).map(String::as_str).collect();
        let also = if others.is_empty() {
            String::new()
        } else {
            format!(", also after {}", others.join(", "))
        };
        lines.push(format!(
            "{margin}{branch}{} {}",
            plan.name,
            faint(&format!("{}{also}", plan.kind))
        ));
        draw(plans, Some(&plan.name), &format!("{margin}{below}"), lines);
    }
}

fn describe(plan: &Plan) -> (String, Vec<String>) {
    let total = counted(plan.slices_total as u64, "slice");
    let summary = match (plan.slices.len(), plan.rows_pending) {
        (0, _) => good(&format!("nothing to do in {total}")),
        (due, None) => wary(&format!("{} of {total} to work", grouped(due as u64))),
        (due, Some(rows)) => wary(&format!(
            "{} of {total} to work, {} pending",
            grouped(due as u64),
            counted(rows, "row")
        )),
    };
    let mut groups: BTreeMap<_, Vec<&Step>> = BTreeMap::new();
    for step in &plan.slices {
        groups.entry((!step.live, step.reason, &step.held)).or_default().push(step);
    }
    let causes = groups.into_iter().map(|((is_history, reason, held), steps)| {
        let ids: Vec<_> = steps.iter().map(|step| step.id.as_str()).collect();
        let rows = counted(steps.iter().map(|step| step.rows).sum(), "row");
        let live = if is_history { "" } else { ", live" };
        let held = held.as_ref().map_or_default(|why| format!("; held, because {why}"));
        format!("{}{live}: {} ({rows}){held}", reason.words(), abridged(&ids))
    });
    let facts = plan.facts.iter().map(|(name, fact)| faint(&format!("{name}: {fact}")));
    let sql = plan.sql.iter().map(|statement| format!("{statement};"));
    (
        summary,
        facts
            .chain(causes)
            .chain(by_cause(plan.held.iter()))
            .chain(describe_conflicts(&plan.conflicts))
            .chain(notes(&plan.notes))
            .chain(sql)
            .collect(),
    )
}
