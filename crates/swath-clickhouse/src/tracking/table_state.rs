//! A tracked table as it was last observed. This is durable state.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use swath_core::Result;
use swath_core::retention::RetentionPolicy;

use super::input::TrackedInput;
use super::state::{JobState, LAZY_PREFIX};
use crate::catalog::ddl::Ttl;
use crate::catalog::row_loss::PartitionState;

const TABLE_PREFIX: &str = "table ";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TableRecord {
    pub name: String,
    pub id: String,
    /// The Unix time of its last `ALTER`.
    pub altered: i64,
    pub ttls: Vec<Ttl>,
    /// The SQL that its partitions' times are of.
    pub time: Option<String>,
    /// Its declared retention and its `retain` period, so that a change of them is noticed.
    pub policy: String,
    /// The Unix time of the last observation that found a change.
    pub observed: i64,
}

#[derive(Debug, Clone, Default)]
pub struct TableState {
    /// Names its records. It is the table's name when it was first observed, and outlives a rename.
    pub slot: String,
    /// `None` until it is first observed.
    pub record: Option<TableRecord>,
    pub partitions: BTreeMap<String, PartitionState>,
}

pub fn describe_policy(policy: &RetentionPolicy) -> String {
    let retention = serde_json::json!(policy.get_retention(false));
    let [declared, kept] = [policy.get_declared_period(), policy.retain_period]
        .map(|period| period.map(|period| period.to_string()));
    serde_json::json!([retention, declared, policy.time_column, kept]).to_string()
}

impl TableState {
    /// One for each input, and then those of tables that the job no longer reads.
    pub fn load_all(state: &JobState, inputs: &[TrackedInput]) -> Result<(Vec<Self>, Vec<Self>)> {
        let mut stored = Vec::new();
        for (slot, record) in state.list_with_prefix::<TableRecord>(TABLE_PREFIX)? {
            let partitions = state.list_with_prefix(&build_partition_key(&slot, ""))?;
            stored.push(Self { slot, record: Some(record), partitions });
        }
        let mut slots = Vec::from_iter(stored.iter().map(|table| table.slot.clone()));
        let mut take = |is_match: &dyn Fn(&TableRecord) -> bool| {
            let index =
                stored.iter().position(|table| table.record.as_ref().is_some_and(is_match))?;
            Some(stored.remove(index))
        };
        // By name first: a table that took another's name has replaced its rows.
        let by_name = Vec::from_iter(
            inputs.iter().map(|input| take(&|record| record.name == input.get_name())),
        );
        let mut tables = Vec::new();
        for (input, found) in inputs.iter().zip(by_name) {
            tables.push(
                found.or_else(|| take(&|record| record.id == input.table.get_id())).unwrap_or_else(
                    || {
                        let mut slot = input.get_name();
                        while slots.contains(&slot) {
                            slot.push('+');
                        }
                        slots.push(slot.clone());
                        Self { slot, ..Self::default() }
                    },
                ),
            );
        }
        Ok((tables, stored))
    }

    pub fn get_cells_key(&self, partition_id: &str) -> String {
        format!("{LAZY_PREFIX}cells {:?} {partition_id}", self.slot)
    }

    pub fn set_record(&mut self, state: &mut JobState, record: TableRecord) -> Result<()> {
        state.put(&format!("{TABLE_PREFIX}{}", self.slot), self.record.insert(record))
    }

    /// A partition with no parts and no cells is removed.
    pub fn set_partition(
        &mut self,
        state: &mut JobState,
        id: &str,
        partition: PartitionState,
    ) -> Result<()> {
        let key = build_partition_key(&self.slot, id);
        let previous = self.partitions.remove(id);
        if previous.is_some_and(|previous| previous.cell_layout.is_some())
            && partition.cell_layout.is_none()
        {
            state.remove(&self.get_cells_key(id));
        }
        if partition.mark.parts.is_empty() && partition.cell_layout.is_none() {
            state.remove(&key);
            return Ok(());
        }
        state.put(&key, self.partitions.entry(id.to_owned()).or_insert(partition))
    }

    pub fn remove(mut self, state: &mut JobState) -> Result<()> {
        state.remove(&format!("{TABLE_PREFIX}{}", self.slot));
        Vec::from_iter(self.partitions.keys().cloned())
            .iter()
            .try_for_each(|id| self.set_partition(state, id, PartitionState::default()))
    }
}

fn build_partition_key(slot: &str, partition_id: &str) -> String {
    format!("partition {slot:?} {partition_id}")
}
