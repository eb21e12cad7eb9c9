//! A table's horizon: the time before which it may be incomplete.
//!
//! Each writer has a record of its own, saved under its lock, and the horizon is the latest of them.
//! So it only moves forward, without a lock that all writers share.

use serde::{Deserialize, Serialize};
use swath_core::Result;

use super::durable::{RecordBatch, RecordGroup, SHARED_OWNER, StoredRecord, build_table_condition};
use crate::catalog::Table;

const KEY_PREFIX: &str = "horizon ";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Horizon {
    pub column: String,
    /// In civil seconds, exclusive.
    pub time: i64,
}

pub fn build_condition(table: &Table) -> String {
    format!("({} AND owner = '' AND startsWith(key, '{KEY_PREFIX}'))", build_table_condition(table))
}

/// The table's horizon on `column`, and whether it is stored under the table's present name and UUID.
pub fn find_horizon(
    records: &[StoredRecord],
    table: &Table,
    column: &str,
) -> Result<Option<(i64, bool)>> {
    let group = RecordGroup::new(table, SHARED_OWNER);
    let mut latest = None;
    for record in records {
        if record.group.owner == SHARED_OWNER
            && record.key.starts_with(KEY_PREFIX)
            && record.is_about(table)
        {
            let horizon: Horizon = record.decode()?;
            latest = latest
                .max((horizon.column == column).then_some((horizon.time, record.group == group)));
        }
    }
    Ok(latest)
}

impl Horizon {
    pub fn record(&self, batch: &mut RecordBatch, table: &Table, writer: &str) -> Result<()> {
        batch.put(&RecordGroup::new(table, SHARED_OWNER), &format!("{KEY_PREFIX}{writer}"), self)
    }
}
