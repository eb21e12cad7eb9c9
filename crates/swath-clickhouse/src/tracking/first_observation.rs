//! With no record of an input's past, the output's stored values may come from rows that it has lost.

use swath_core::Result;
use swath_core::retention::{FIRST_PLAUSIBLE_TIME, RangeSet, Reach, Retention, Status};

use super::input::InputRole;
use super::observer::{Observation, Observer};

/// The output times that the input does not demonstrably cover.
pub async fn classify_times(
    observer: &Observer<'_>,
    observation: &Observation,
    has_buckets: bool,
) -> Result<Vec<(Status, RangeSet)>> {
    let Observer { input, rules, .. } = observer;
    if input.role == InputRole::Target
        || rules.retention == Retention::Forever
        || !input.is_affected_by_expiry()
    {
        return Ok(Vec::new());
    }
    let is_empty = input.has_parts() && observation.partitions.is_empty();
    let may_have_expired = rules.retention == Retention::Limited || observation.horizon.is_some();
    if rules.time.is_none() || input.reach == Reach::AnyTime {
        let uncovered = match input.table.time_column() {
            _ if is_empty || may_have_expired => RangeSet::all(),
            Some(_) => find_start(observer, observation).await?.map_or_default(RangeSet::before),
            None => RangeSet::default(),
        };
        return Ok(vec![(Status::Incomplete, uncovered)]);
    }
    let Some(start) = find_start(observer, observation).await? else {
        return Ok(vec![(Status::Uncovered, RangeSet::all())]);
    };
    let mut uncovered = RangeSet::before(start);
    let mut incomplete = RangeSet::from((
        start,
        observation.horizon.map_or(start, |horizon| start.max(horizon - 1)),
    ));
    incomplete.extend(rules.build_unaligned_expiry().map(|_| (start, i64::MAX)));
    input.convert_ranges(&observer.station.server, vec![&mut uncovered, &mut incomplete]).await?;
    uncovered.remove(&incomplete);
    let is_incomplete = has_buckets
        || may_have_expired && observation.horizon.is_none_or(|horizon| horizon > start);
    Ok([(Status::Uncovered, uncovered)]
        .into_iter()
        .chain(is_incomplete.then_some((Status::Incomplete, incomplete)))
        .collect())
}

/// The time of the input's first row, not counting rows that are stamped 1970.
async fn find_start(observer: &Observer<'_>, observation: &Observation) -> Result<Option<i64>> {
    let Observer { input, rules, client, .. } = observer;
    let extents = observation
        .partitions
        .values()
        .map(|partition| partition.get_extent(&partition.mark.parts));
    let times = RangeSet::from_iter(extents.flat_map(|extent| Vec::from_iter(extent.iter())));
    let first =
        times.iter().find(|(_, last)| *last >= FIRST_PLAUSIBLE_TIME).map(|(first, _)| first);
    match &rules.time {
        Some(time)
            if !input.has_parts() || first.is_some_and(|first| first < FIRST_PLAUSIBLE_TIME) =>
        {
            let from =
                input.query.as_ref().map_or(input.table.name.sql(), |query| format!("({query})"));
            let select = format!(
                "SELECT minOrNullIf({} AS __sw_time, __sw_time >= {FIRST_PLAUSIBLE_TIME}) FROM {from}",
                time.build_civil_seconds()
            );
            Ok(client.tuple::<(Option<i64>,)>(&select).await?.0)
        }
        _ => Ok(first),
    }
}
