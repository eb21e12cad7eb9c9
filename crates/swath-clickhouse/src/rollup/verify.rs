//! Compares the target with the SELECT. The SELECT sees the whole source here, and only its result is
//! filtered, so a `bucket` that misleads the rebuild does not mislead this.

use swath_core::Result;
use swath_core::report::Verdict;
use swath_core::retention::Protection;

use super::Rollup;
use super::checkpoint::SliceState;
use super::compare::RowComparison;
use crate::catalog::parts::in_partitions;
use crate::sql::civil_time::build_range_condition;

pub async fn verify(
    job: &Rollup,
    slices: &[&SliceState],
    protection: &Protection,
) -> Result<Verdict> {
    let Rollup { layout, derivation, station, .. } = job;
    let (client, time) = (&station.client, layout.time.sql());
    let spans = Vec::from_iter(slices.iter().flat_map(|slice| slice.list_spans()));
    let expected = match job.entanglement {
        Some(_) => layout.in_slices(&time, spans),
        None => layout.in_spans(&time, &spans),
    };
    let stored = format!(
        "{} WHERE {}",
        job.target().current_rows(),
        in_partitions(slices.iter().flat_map(|slice| slice.output.keys()))
    );
    let is_frozen = layout.build_bucket_condition(&protection.get_unverifiable());
    let RowComparison { rows, grouping, differs, shown_values } = RowComparison::new(
        job,
        &format!("({}) WHERE {expected} AND NOT {is_frozen}", derivation.rows()),
        &format!("{stored} AND NOT {is_frozen}"),
    );
    let is_excused = build_range_condition("__sw_bucket", &protection.get_freezable());
    let counts = format!(
        "SELECT sumIf(n, NOT differs OR NOT is_excused), countIf(differs AND NOT is_excused), \
         sumIf(stored, differs AND is_excused) + (SELECT count() FROM {stored} AND {is_frozen}) FROM \
         (SELECT countIf(__sw_side = -1) AS stored, greatest(countIf(__sw_side = 1), stored) AS n, {differs} AS differs, \
         {is_excused} AS is_excused FROM ({rows}) GROUP BY {grouping})"
    );
    let (rows_checked, rows_differing, rows_unverifiable) = client.tuple(&counts).await?;
    let mut report =
        Verdict { rows_checked, rows_differing, rows_unverifiable, ..Verdict::default() };
    if rows_differing > 0 {
        let sample = format!(
            "SELECT multiIf(sum(__sw_side) > 0, 'the SELECT', sum(__sw_side) < 0, 'the target', 'both, unequal'), {shown_values} \
             FROM ({rows}) WHERE NOT {is_excused} GROUP BY {grouping} HAVING {differs} ORDER BY {grouping} LIMIT {}",
            Verdict::SAMPLE
        );
        let names = derivation.columns.iter().map(|(column, _)| column.name.clone());
        report.differences.rows = client.rows(&sample).await?.rows;
        report.differences.columns = ["only in".to_owned()].into_iter().chain(names).collect();
    }
    Ok(report)
}
