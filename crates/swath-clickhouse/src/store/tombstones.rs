//! The parts that swath itself removed from a table. To the table's readers, a rebuilt partition and
//! a dropped one look alike; a tombstone tells them apart. It is saved before the parts go.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use swath_core::Result;

use super::durable::{
    DurableStore, RecordBatch, RecordGroup, SHARED_OWNER, build_key_condition,
    build_table_condition,
};
use crate::catalog::Table;
use crate::catalog::parts::Mark;
use crate::catalog::row_loss::Removals;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RemovalKind {
    /// By `retain`.
    Expired,
    /// By a rollup, which put other rows in their place.
    Replaced,
    /// By a rollup, which had no rows for the partition.
    Emptied,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tombstone {
    pub kind: RemovalKind,
    pub table_uuid: String,
    /// It covers the parts up to this insert number.
    pub last_block: u64,
}

fn get_key(is_expiry: bool, partition_id: &str) -> String {
    format!("{} {partition_id}", if is_expiry { "dropped" } else { "rebuilt" })
}

impl Tombstone {
    pub fn new(kind: RemovalKind, removed: &Mark) -> Self {
        Self {
            kind,
            table_uuid: removed.table.clone(),
            last_block: removed.newest_insert().unwrap_or(0),
        }
    }

    pub fn record(&self, batch: &mut RecordBatch, table: &Table, partition_id: &str) -> Result<()> {
        let key = get_key(self.kind == RemovalKind::Expired, partition_id);
        batch.put(&RecordGroup::new(table, SHARED_OWNER), &key, self)
    }

    pub fn add_to(&self, removals: &mut Removals) {
        let last_block = Some(self.last_block);
        match self.kind {
            RemovalKind::Expired => removals.expired_up_to = removals.expired_up_to.max(last_block),
            kind if last_block >= removals.rebuilt_up_to => {
                removals.rebuilt_up_to = last_block;
                removals.has_replacement = kind == RemovalKind::Replaced;
            }
            _ => {}
        }
    }
}

/// By partition id.
pub async fn load_removals(
    store: &DurableStore,
    table: &Table,
    partition_ids: &[&str],
) -> Result<HashMap<String, Removals>> {
    if partition_ids.is_empty() {
        return Ok(HashMap::new());
    }
    let keys =
        partition_ids.iter().flat_map(|id| [true, false].map(|is_expiry| get_key(is_expiry, id)));
    let condition = format!(
        "{} AND owner = '' AND {}",
        build_table_condition(table),
        build_key_condition(keys)
    );
    let mut removals = HashMap::<_, Removals>::new();
    for record in store.load(&condition).await?.unwrap_or_default() {
        let tombstone: Tombstone = record.decode()?;
        if let Some((_, id)) =
            record.key.split_once(' ').filter(|_| tombstone.table_uuid == table.uuid)
        {
            tombstone.add_to(removals.entry(id.to_owned()).or_default());
        }
    }
    Ok(removals)
}
