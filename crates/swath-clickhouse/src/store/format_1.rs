//! Format 1 kept frozen ranges, holds and tombstones in the checkpoints. This reads them, for the
//! first pass that finds no durable state.

use std::collections::{BTreeMap, HashMap};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use swath_core::slice::Period;
use swath_core::{Error, Result};

use super::tombstones::{RemovalKind, Tombstone};
use super::{checkpoints, durable};
use crate::catalog::Table;
use crate::catalog::parts::Partitions;
use crate::catalog::row_loss::Removals;
use crate::connection::Server;
use crate::connection::errors::ignore_missing_or_denied;
use crate::sql::{literal, literals};

const OWNER_PREFIX: &str = "format 1 ";

/// Copies the format 1 checkpoints to the durable table, before `teardown` drops them.
pub fn build_preserve_statement() -> String {
    format!(
        "INSERT INTO {} (table_id, table_name, owner, key, format, record, saved) \
         SELECT '', target, concat('{OWNER_PREFIX}', job), slice, 1, record, saved FROM {} FINAL WHERE format = 1",
        durable::TABLE,
        checkpoints::TABLE
    )
}

/// The record of the tables that a rollup or a snapshot joined.
#[derive(Default, Deserialize)]
pub struct JoinedTables {
    /// The times of the partitions that they had lost.
    pub expired: Vec<Period>,
    pub tables: BTreeMap<String, Partitions>,
}

/// One job's records, by key.
#[derive(Debug, Clone, Default)]
pub struct JobRecords(BTreeMap<String, String>);

impl JobRecords {
    pub fn list_keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.0.get(key).map(|text| serde_json::from_str(text)).transpose().map_err(|error| {
            Error::failed(format!(
                "cannot decode the format 1 record `{key}`, which may say what is frozen: {error}. Restore \
                 {} from a backup, or remove all state with `swath teardown --force`",
                checkpoints::TABLE
            ))
        })
    }
}

/// By table name, then by job. A table's tombstones are under the empty job name.
#[derive(Default)]
pub struct Format1Records {
    /// Each table's jobs are oldest first.
    tables: HashMap<String, Vec<(String, JobRecords)>>,
}

impl Format1Records {
    pub async fn load(server: &Server, tables: &[&Table]) -> Result<Self> {
        let names = literals(tables.iter().map(|table| table.name.to_string()));
        let current = format!(
            "SELECT toUnixTimestamp64Nano(saved), target, job, slice, record FROM {} FINAL WHERE format = 1 AND target IN {names}",
            checkpoints::TABLE
        );
        let preserved = format!(
            "SELECT toUnixTimestamp64Nano(saved), table_name, substring(owner, {}), key, record FROM {} \
             WHERE table_id = '' AND table_name IN {names} AND startsWith(owner, {})",
            OWNER_PREFIX.len() + 1,
            durable::TABLE,
            literal(OWNER_PREFIX)
        );
        let fetch = async |select: &str| {
            let rows = server.client.tuples::<(i64, String, String, String, String)>(select).await;
            ignore_missing_or_denied(rows).map(Option::unwrap_or_default)
        };
        let (mut rows, preserved) = tokio::try_join!(fetch(&current), fetch(&preserved))?;
        rows.extend(preserved);
        rows.sort();
        let mut records = Self::default();
        for (_, table, job, key, text) in rows {
            let jobs = records.tables.entry(table).or_default();
            let index = jobs.iter().position(|(name, _)| *name == job);
            let mut entry =
                index.map_or_else(|| (job, JobRecords::default()), |index| jobs.remove(index));
            entry.1.0.insert(key, text);
            jobs.push(entry);
        }
        Ok(records)
    }

    /// The records of `job`, or else the newest of a job that has left the project and passes `is_alike`.
    pub fn find_job(
        &self,
        table: &Table,
        job: &str,
        job_names: &[String],
        is_alike: impl Fn(&JobRecords) -> bool,
    ) -> Option<&JobRecords> {
        let jobs = self.tables.get(&table.name.to_string())?;
        let is_renamed = |(name, records): &&(String, JobRecords)| {
            !name.is_empty() && !job_names.contains(name) && is_alike(records)
        };
        let own = jobs.iter().find(|(name, _)| name == job);
        own.or_else(|| jobs.iter().rfind(is_renamed)).map(|(_, records)| records)
    }

    /// Adds the table's tombstones, by partition id.
    pub fn add_removals(
        &self,
        table: &Table,
        removals: &mut HashMap<String, Removals>,
    ) -> Result<()> {
        let jobs = self.tables.get(&table.name.to_string()).into_iter().flatten();
        for (_, records) in jobs.filter(|(job, _)| job.is_empty()) {
            for key in records.list_keys() {
                let (table_uuid, last_block): (String, Option<u64>) =
                    records.get(key)?.unwrap_or_default();
                // Format 1 does not say whether a replacement had rows.
                let (kind, id) = match key.split_once(' ') {
                    Some(("Dropped", id)) => (RemovalKind::Expired, id),
                    Some((_, id)) => (RemovalKind::Emptied, id),
                    None => continue,
                };
                if let Some(last_block) = last_block.filter(|_| table_uuid == table.uuid) {
                    Tombstone { kind, table_uuid, last_block }
                        .add_to(removals.entry(id.to_owned()).or_default());
                }
            }
        }
        Ok(())
    }
}
