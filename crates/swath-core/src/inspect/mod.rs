//! The commands that look at jobs without running them.

pub mod accept;
pub mod plan;
pub mod restate;
pub mod status;
pub mod verify;

use std::collections::HashMap;

use futures_util::{StreamExt, stream};
use serde::Serialize;

use crate::slice::{Period, Slice};
use crate::workspace::{AT_ONCE, Node, Workspace};
use crate::{ErrorKind, Result};

/// What was learnt about one job, or why nothing was.
#[derive(Debug, Serialize)]
pub struct Finding<T> {
    pub name: String,
    pub kind: String,
    /// The jobs that it comes directly after.
    pub after: Vec<String>,
    pub error: Option<String>,
    #[serde(flatten)]
    pub found: Option<T>,
}

/// The times that each job is about to change, for the jobs after it.
#[derive(Default)]
struct Ripple(HashMap<usize, Vec<Option<Period>>>);

impl Ripple {
    fn add<'a>(&mut self, job: usize, slices: impl IntoIterator<Item = &'a Slice>) {
        self.0.insert(job, slices.into_iter().map(|slice| slice.period).collect());
    }

    /// The first of the jobs whose changes reach the slice.
    fn source(&self, jobs: &[usize], slice: &Slice) -> Option<usize> {
        jobs.iter().copied().find(|job| self.0.get(job).is_some_and(|times| slice.meets_any(times)))
    }
}

/// Asks about each job in turn. One job's failure is its own finding; a wrong call stops them all.
async fn each_job<T>(
    workspace: &Workspace<'_>,
    jobs: &[usize],
    mut ask: impl AsyncFnMut(usize, &Node) -> Result<T>,
) -> Result<Vec<Finding<T>>> {
    let mut findings = Vec::new();
    for &at in jobs {
        let node = &workspace.nodes[at];
        let (found, error) = match ask(at, node).await {
            Ok(found) => (Some(found), None),
            Err(error) if error.kind == ErrorKind::Usage => return Err(error),
            Err(error) => (None, Some(error.message)),
        };
        let (name, kind) = (node.entry.name.clone(), node.entry.kind.clone());
        let after = workspace.upstream(at).into_iter();
        let after = after.map(|job| workspace.nodes[job].entry.name.clone()).collect();
        findings.push(Finding { name, kind, after, error, found });
    }
    Ok(findings)
}

/// Like [`each_job`] for the chosen jobs, but asks about several at once, and then concludes in their order.
async fn side_by_side<S, T>(
    workspace: &Workspace<'_>,
    ask: impl AsyncFn(usize, &Node) -> Result<S>,
    mut conclude: impl FnMut(usize, &Node, S) -> T,
) -> Result<Vec<Finding<T>>> {
    let asked = stream::iter(&workspace.chosen).map(|&at| ask(at, &workspace.nodes[at]));
    let mut answers = asked.buffered(AT_ONCE);
    each_job(workspace, &workspace.chosen, async |at, node| {
        let answer = answers.next().await.expect("each job is asked");
        answer.map(|answer| conclude(at, node, answer))
    })
    .await
}
