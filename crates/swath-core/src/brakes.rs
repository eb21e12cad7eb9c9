//! Why a job that has work may not do it now.

use crate::Result;
use crate::error::Context;
use crate::report::Outcome;
use crate::workspace::Node;

#[derive(Debug, Clone)]
pub struct Brake {
    pub outcome: Outcome,
    pub why: String,
}

pub async fn paused(node: &Node<'_>) -> Result<Option<Brake>> {
    let why = || "it is paused; `swath resume` lets it go on".to_owned();
    let is_paused = node.entry.database.is_paused(&node.entry.name).await?;
    Ok(is_paused.then(|| Brake { outcome: Outcome::Paused, why: why() }))
}

pub async fn any(node: &Node<'_>) -> Result<Option<Brake>> {
    let job = node.job()?;
    let (paused, own_test, strain) = tokio::try_join!(paused(node), own_test(node), job.strain())?;
    Ok(paused.or(own_test.or(strain).map(|why| Brake { outcome: Outcome::Throttled, why })))
}

/// A lone false, 0 or NULL counts as no row, so that `SELECT lag > 10` reads as it looks.
async fn own_test(node: &Node<'_>) -> Result<Option<String>> {
    let entry = node.entry;
    let Some(select) = &entry.pause_when else { return Ok(None) };
    let found = entry.database.rows(select, &entry.settings, 1).await.context("`pause_when`")?;
    let is_no = |row: &Vec<Option<String>>| matches!(&row[..], [cell] if matches!(cell.as_deref(), None | Some("0" | "f" | "false")));
    let line = found.lines().next().filter(|_| !found.rows.iter().all(is_no));
    Ok(line.map(|line| format!("`pause_when` gives {line}")))
}
