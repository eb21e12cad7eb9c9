//! Takes the partitions in format 1 checkpoints for the inputs' previous observation.

use swath_core::Result;
use swath_core::retention::Interval;
use swath_core::slice::Period;

use super::expiry::ExpiryRules;
use super::input::InputRole;
use super::recording::build_record;
use super::table_state::TableRecord;
use super::{InputTracker, Records};
use crate::catalog::TableName;
use crate::catalog::parts::Partitions;
use crate::catalog::row_loss::PartitionState;
use crate::store::format_1::{JobRecords, JoinedTables};
use crate::store::joined_tables;

impl InputTracker<'_> {
    /// A table that has been migrated already stays as it is.
    pub fn migrate_partitions(&mut self, table: &TableName, partitions: &Partitions) -> Result<()> {
        let Some(index) = self.find_index(table) else { return Ok(()) };
        let (input, policy) = (&self.config.inputs[index], &self.policies[index]);
        let rules = ExpiryRules::new(input, policy);
        let has_times =
            rules.time_column.is_some() && rules.time_column == input.table.time_column();
        let record =
            TableRecord { observed: 0, ..build_record(input, &rules, &self.catalog[index]) };
        let Records { state, tables, .. } = self.records.get_mut();
        if tables[index].record.is_some() {
            return Ok(());
        }
        for (id, partition) in partitions {
            let times = partition
                .period
                .filter(|_| has_times)
                .map(|period| vec![period.to_interval(); partition.mark.parts.len()]);
            let migrated = PartitionState {
                mark: partition.mark.clone(),
                part_times: times.unwrap_or_default(),
                ..Default::default()
            };
            tables[index].set_partition(state, id, migrated)?;
        }
        tables[index].set_record(state, record)
    }

    /// Migrates the joined tables of a rollup or a snapshot, and returns the times that they had lost.
    pub fn migrate_joined_tables(&mut self, records: &JobRecords) -> Result<Vec<Interval>> {
        let joined = records.get::<JoinedTables>(joined_tables::KEY)?.unwrap_or_default();
        for input in self.config.inputs.iter().filter(|input| input.role != InputRole::Target) {
            if let Some(partitions) = joined.tables.get(&input.table.name.sql()) {
                self.migrate_partitions(&input.table.name, partitions)?;
            }
        }
        Ok(joined.expired.into_iter().map(Period::to_interval).collect())
    }
}
