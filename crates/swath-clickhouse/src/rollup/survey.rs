//! Finds a rollup's slices: the source partitions that feed each, and its partitions of the target.

use std::collections::BTreeMap;

use swath_core::Result;
use swath_core::slice::Period;

use super::Rollup;
use super::checkpoint::{Checkpoint, Feed, SliceState};
use super::layout::Spans;
use crate::catalog::change::Change;
use crate::catalog::parts::Partitions;
use crate::connection::Client;

/// Every slice that has input or output, by id. Only source partitions that differ from `known` are measured.
pub async fn find_slices(
    job: &Rollup,
    reading: &Client,
    known: Vec<(&String, &Checkpoint)>,
    source: &Partitions,
    output: &Partitions,
) -> Result<BTreeMap<String, SliceState>> {
    let mut spans = Spans::new();
    for (slice, checkpoint) in known {
        for (id, Feed { partition, span }) in &checkpoint.feeds {
            let current = source.get(id).filter(|current| current.ticks == partition.ticks);
            if current.is_some_and(|current| {
                Change::between(&partition.mark, &current.mark, job.source().into()).is_none()
            }) {
                spans.entry(id.clone()).or_default().insert(slice.clone(), span.clone());
            }
        }
    }
    spans.retain(|_, slices| slices.values().all(|span| span.siblings == slices.len()));
    let mut changed = source.clone();
    changed.retain(|id, _| !spans.contains_key(id));
    let client = &job.station.client;
    let (measured, grouped) = tokio::try_join!(
        job.layout.spans(client, reading, &changed),
        job.layout.group(client, output)
    )?;

    let mut slices = BTreeMap::<_, SliceState>::new();
    for (id, spans) in spans.into_iter().chain(measured) {
        for (slice, span) in spans {
            slices
                .entry(slice)
                .or_default()
                .feeds
                .insert(id.clone(), Feed { partition: source[&id].clone(), span });
        }
    }
    for (slice, ids) in grouped {
        slices.entry(slice).or_default().output =
            ids.into_iter().map(|id| (id.clone(), output[&id].clone())).collect();
    }
    for slice in slices.values_mut() {
        let stored = slice.output.values().filter_map(|partition| partition.period);
        slice.period =
            slice.list_spans().map(|span| span.period).chain(stored).reduce(Period::union);
    }
    Ok(slices)
}
