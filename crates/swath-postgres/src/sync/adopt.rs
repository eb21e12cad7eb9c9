//! Drains the application's own queue in place, beside the application's own drain.

use serde::Deserialize;
use swath_core::project::{JobSource, Text};
use swath_core::{Error, ErrorKind, Result};
use tokio::sync::Mutex;

use super::queue::Lane;
use super::recompute::{Recomputed, Recomputer};
use super::{SyncJob, changed_columns};
use crate::catalog::{Column, Table};
use crate::connection::{Session, errors};
use crate::database::Station;
use crate::sql::{literal, text_array, tidy};

pub const LOCKED_OUT: &str = "the application's own drain holds the queue's lock";
const START: &str = "(0,0)";
/// One queue row can stand for any number of keys, so they are fetched this many at a time.
const KEYS_AT_ONCE: u64 = 10_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdoptedKeys {
    queue: Text,
    version: String,
    keys: Text,
    lock: Option<serde_json::Value>,
}

pub struct AdoptedSpec {
    queue: String,
    version: String,
    keys: String,
    lock: Option<String>,
}

pub struct Adopted {
    pub table: Table,
    version: Column,
    pub keys: String,
    /// SQL for the advisory lock's arguments.
    lock: Option<String>,
    /// Where the last claim ended. Claims lock nothing, so this keeps one process's workers apart.
    cursor: Mutex<String>,
}

impl AdoptedKeys {
    pub fn read(self, source: &JobSource) -> Result<AdoptedSpec> {
        use serde_json::Value;
        let lock = self.lock.map(|lock| match lock {
            Value::Number(number) if number.is_i64() => Ok(number.to_string()),
            Value::String(sql) if sql.contains(['(', ',']) || sql.parse::<i64>().is_ok() => {
                tidy(&sql)
            }
            Value::String(name) => Ok(format!("hashtext({})", literal(&name))),
            _ => Err(source.error(
                &self.queue,
                "`lock` is a whole number, a name, or SQL such as hashtext('name')",
            )),
        });
        let keys = source.fragment(&self.keys, tidy)?;
        Ok(AdoptedSpec {
            lock: lock.transpose()?,
            queue: self.queue.into_inner(),
            version: self.version,
            keys,
        })
    }
}

impl AdoptedSpec {
    pub async fn open(&self, session: &Session, key: &[Column], target: &Table) -> Result<Adopted> {
        let table = Table::named(session, &self.queue).await?;
        if table.kind != 'r' || table.has_side_doors {
            return Err(Error::failed(format!(
                "{} must be a plain table, with no partitions",
                table.name
            )));
        }
        changed_columns(session, &table, &self.keys, key, target).await?;
        let (version, cursor) =
            (table.column(&self.version)?.clone(), Mutex::new(START.to_owned()));
        Ok(Adopted { table, version, keys: self.keys.clone(), lock: self.lock.clone(), cursor })
    }
}

impl Adopted {
    pub async fn is_unlocked(&self, station: &Station) -> Result<bool> {
        let Some(lock) = &self.lock else { return Ok(true) };
        Ok(station
            .pool
            .execute(&format!("SELECT WHERE pg_try_advisory_xact_lock_shared({lock})"))
            .await?
            == 1)
    }

    pub async fn lock(&self, session: &Session) -> Result<()> {
        let Some(lock) = &self.lock else { return Ok(()) };
        match session.execute(&format!("SELECT pg_advisory_xact_lock_shared({lock})")).await {
            Err(error) if error.has_code(errors::LOCK_NOT_AVAILABLE) => {
                Err(Error::new(ErrorKind::LockedOut, LOCKED_OUT))
            }
            result => result.map(drop),
        }
    }

    /// Claims, recomputes and releases up to `limit` rows, and returns how many. Fewer means that the
    /// end of the table was reached.
    pub async fn drain(
        &self,
        job: &SyncJob,
        session: &Session,
        recomputer: &Recomputer,
        limit: u64,
        done: &mut Recomputed,
    ) -> Result<u64> {
        let (table, version) = (&self.table.name, self.version.sql());
        let mut cursor = self.cursor.lock().await;
        let claim = format!(
            "SET LOCAL synchronize_seqscans = off; SET LOCAL max_parallel_workers_per_gather = 0; \
             SELECT ctid, coalesce({version}::text, '') FROM {table} WHERE ctid > {}::tid LIMIT {limit}",
            literal(&cursor)
        );
        let claimed = session.texts(&claim).await?;
        *cursor = claimed
            .last()
            .filter(|_| claimed.len() as u64 == limit)
            .map_or(START.to_owned(), |row| row[0].clone());
        drop(cursor);
        if claimed.is_empty() {
            return Ok(0);
        }
        let [places, versions] = [0, 1].map(|at| text_array(claimed.iter().map(|row| &row[at])));
        let unchanged = format!(
            "{table} q WHERE ctid = ANY ({places}::tid[]) AND (ctid::text, coalesce({version}::text, '')) IN (SELECT * FROM unnest({places}, {versions}))"
        );
        let enqueue = job.queue.enqueue(&format!("({}) keys", self.keys), "now()", Lane::Own);
        session
            .execute(&format!(
                "WITH changed AS MATERIALIZED (SELECT q.* FROM {unchanged}) {enqueue}"
            ))
            .await?;
        loop {
            let keys = job.queue.claim(session, Lane::Own, None, KEYS_AT_ONCE).await?;
            recomputer.recompute(job, session, &keys, done).await?;
            if (keys.len() as u64) < KEYS_AT_ONCE {
                break;
            }
        }
        // A row that a writer holds is about to get a new version, so it stays, and nobody waits.
        let release = format!(
            "DELETE FROM {table} WHERE ctid = ANY (ARRAY(SELECT ctid FROM {unchanged} FOR UPDATE SKIP LOCKED))"
        );
        session.execute(&release).await.map(|_| claimed.len() as u64)
    }
}
