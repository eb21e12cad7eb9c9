//! Moves what a fill's format 1 checkpoints held into durable state.

use serde::Deserialize;
use swath_core::Result;
use swath_core::retention::days::get_day_range;
use swath_core::retention::{ALL_TIME, RangeSet, Status};

use super::Fill;
use super::checkpoint::{Checkpoint, LOOKUP_KEY_PREFIX};
use super::digest::{Digest, KEY_BUCKETS};
use crate::store::format_1::JobRecords;
use crate::tracking::InputTracker;

#[derive(Deserialize)]
struct Record {
    #[serde(flatten)]
    checkpoint: Checkpoint,
    /// A lookup had lost rows that stored values came from.
    held: bool,
}

pub fn migrate(fill: &Fill, tracker: &mut InputTracker<'_>) -> Result<()> {
    let station = &fill.station;
    let has_lookup = |records: &JobRecords| {
        fill.lookups().any(|lookup| {
            records
                .list_keys()
                .any(|key| key.strip_prefix(LOOKUP_KEY_PREFIX) == Some(&lookup.identity))
        })
    };
    let Some(records) = tracker
        .format_1
        .find_job(fill.table(), &station.job_name, &station.job_names, has_lookup)
        .cloned()
    else {
        return Ok(());
    };
    let load_digest =
        |identity: &str| records.get::<Digest>(&format!("{LOOKUP_KEY_PREFIX}{identity}"));
    for key in records.list_keys() {
        if let Some(identity) = key.strip_prefix(LOOKUP_KEY_PREFIX) {
            // That of an earlier definition would show losses that are long settled.
            let is_current = fill.lookups().any(|lookup| lookup.identity == identity);
            let sources = load_digest(identity)?
                .filter(|_| is_current)
                .map_or_default(|digest| digest.sources);
            for input in &fill.tracking.config.inputs {
                sources
                    .get(&input.table.name.sql())
                    .map(|partitions| tracker.migrate_partitions(&input.table.name, partitions))
                    .transpose()?;
            }
        } else if let Some(Record { checkpoint, mut held }) = records.get(key)? {
            for (identity, view) in checkpoint.views.iter().filter(|_| !checkpoint.restated) {
                held |= load_digest(identity)?
                    .is_some_and(|digest| digest.view(&view.buckets).has_lost_rows_of(view));
            }
            let days = checkpoint
                .views
                .values()
                .map(|view| &view.buckets)
                .find(|buckets| **buckets != KEY_BUCKETS && fill.tracking.lookback > 0);
            let range = days.map_or(ALL_TIME, |days| {
                (get_day_range((*days.start()).into()).0, get_day_range((*days.end()).into()).1)
            });
            let protection = &mut tracker.lock_protections().current;
            protection.protect(
                "",
                false,
                Status::Frozen { is_reversible: true },
                &RangeSet::from_iter(held.then_some(range)),
            );
        }
    }
    Ok(())
}
