//! Guards: SELECTs that must return no rows before a job may write.

use crate::error::Context;
use crate::project::JobEntry;
use crate::text::{counted, grouped};
use crate::{Error, Result};

const MOST_OFFENDERS: usize = 10_000;

/// Runs every guard, so that one failure does not hide another.
pub async fn check(job: &JobEntry) -> Result<()> {
    let mut lines = Vec::new();
    for (name, select) in &job.guards {
        let found = job.database.rows(select, &job.settings, MOST_OFFENDERS + 1).await;
        let offenders = found.context(format_args!("guard `{name}`"))?;
        let count = match offenders.rows.len() {
            0 => continue,
            count @ ..=MOST_OFFENDERS => counted(count as u64, "row"),
            _ => format!("more than {} rows", grouped(MOST_OFFENDERS as u64)),
        };
        lines.push(format!("guard `{name}` returned {count}, so nothing was written:"));
        lines.extend(offenders.lines().take(MOST_OFFENDERS).map(|line| format!("  {line}")));
    }
    if lines.is_empty() { Ok(()) } else { Err(Error::failed(lines.join("\n"))) }
}
