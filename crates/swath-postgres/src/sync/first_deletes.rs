//! A `sync` deletes the target's rows that its SELECT does not give. Until it has once owned a
//! target, it must not do that to one that looks like the application's.

use swath_core::{Error, Result};

use super::SyncJob;
use super::recompute::same_key;
use crate::connection::Session;
use crate::sql::list;
use crate::state::{self, Named};

/// Its record is the OID of the target that the job owns.
const KEY: &str = "target";

/// Why the target looks like the application's, and how many of its rows a rebuild would delete.
async fn inspect_target(job: &SyncJob, session: &Session) -> Result<Option<(String, u64)>> {
    let target = &job.target;
    let others = list(
        target
            .columns
            .iter()
            .filter(|column| !column.is_generated && !job.columns.contains(column))
            .map(|column| format!("`{}`", column.name)),
    );
    let select = format!(
        "SELECT DISTINCT conrelid::regclass::text AS name FROM pg_constraint WHERE contype = 'f' AND confrelid = {} ORDER BY 1",
        target.oid
    );
    let referring = list(session.all(&select).await?.into_iter().map(|Named { name }| name));
    let reason = match (referring.is_empty(), others.is_empty()) {
        (true, true) => return Ok(None),
        (false, _) => format!("foreign keys of {referring} refer to it"),
        _ => format!("it has columns that `select` does not give ({others})"),
    };
    let select = format!(
        "SELECT count(*) FROM {} t WHERE NOT EXISTS (SELECT FROM ({}) s WHERE {})",
        target.name,
        job.select,
        same_key(job, "s.", "t.")
    );
    let [row_count] = session.numbers(&select).await?;
    Ok((row_count > 0).then_some((reason, row_count)))
}

/// `is_installed` says that the job, with this definition, was already writing the target.
pub async fn check_first_deletes(job: &SyncJob, is_installed: bool) -> Result<()> {
    let session = job.station.begin_long().await?;
    if state::read(&session, &job.station.job, KEY).await? == Some(job.target.oid) {
        return session.rollback().await;
    }
    if !is_installed && let Some((reason, row_count)) = inspect_target(job, &session).await? {
        return session.rollback().await.and(Err(Error::failed(format!(
            "the first run would delete {} of {} that `select` does not give, and {reason}, so it may be the \
             application's table. To maintain some columns of such a table, make `select` give a row for each of \
             its rows. To delete them, run: swath restate {} --force",
            swath_core::text::counted(row_count, "row"),
            job.target.name,
            job.station.job
        ))));
    }
    state::save(&session, &job.station.job, KEY, &job.target.oid)?;
    session.commit().await
}

pub async fn allow_first_deletes(job: &SyncJob) -> Result<u64> {
    state::setup(&job.station.pool).await?;
    let session = job.station.begin_long().await?;
    let found = inspect_target(job, &session).await?;
    state::save(&session, &job.station.job, KEY, &job.target.oid)?;
    session.commit().await.map(|()| found.map_or(0, |(_, row_count)| row_count))
}
