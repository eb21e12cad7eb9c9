//! Computes a range's values afresh, and compares.

use swath_core::Result;
use swath_core::report::Verdict;
use swath_core::retention::day_records::DayRecord;

use super::statement::{self, Scope};
use super::tracking::FillState;
use super::{Fill, audit};
use crate::catalog::names;
use crate::sql::{identifier, list};

/// `audit` is awaited only if the range has rows that may be frozen, accepted or in conflict.
pub async fn verify<'a>(
    job: &Fill,
    scope: Scope<'_>,
    state: &'a FillState,
    audit: impl Future<Output = Result<&'a FillState>>,
) -> Result<Verdict> {
    let has_accepted = state.days.0.values().any(|record| record.state.is_accepted);
    let report = compare_rows(job, scope, state).await?;
    if job.is_tracked()
        && (has_accepted
            || report.rows_unverifiable > 0
            || report.rows_unresolved > 0 && !state.protection.get_frozen().is_empty())
    {
        return compare_rows(job, scope, audit.await?).await;
    }
    Ok(report)
}

async fn compare_rows(job: &Fill, scope: Scope<'_>, state: &FillState) -> Result<Verdict> {
    let formula = &job.formula;
    let rows =
        format!("({}) computed", statement::build_audited(formula, job.joins().await?, scope));
    let is_among = |filter: fn(&DayRecord) -> bool| {
        let days = state
            .days
            .0
            .iter()
            .filter(|(_, record)| filter(record))
            .map(|(day, _)| day.to_string());
        format!("swath_day = ANY ('{{{}}}'::int8[])", list(days))
    };
    let (in_conflict, is_accepted) =
        (is_among(|record| record.conflict.is_some()), is_among(|record| record.state.is_accepted));
    let is_disputed = format!("({} != 0 AND {in_conflict})", audit::build_class());
    let is_checkable = format!(
        "(swath_pending OR {is_disputed} OR swath_resolves AND {} AND NOT (swath_differs AND (swath_exposure != 0 OR {is_accepted})))",
        formula.unrepeatable.is_none()
    );
    let differs = format!("({is_checkable} AND swath_resolves AND swath_differs OR {is_disputed})");
    let conditions = [
        &is_checkable,
        &differs,
        &format!("NOT {is_checkable}"),
        "swath_pending AND NOT swath_resolves",
    ];
    let counts = list(conditions.map(|condition| format!("count(*) FILTER (WHERE {condition})")));
    let session = job.station.begin_long().await?;
    let [rows_checked, rows_differing, rows_unverifiable, rows_unresolved] =
        session.numbers(&format!("SELECT {counts} FROM {rows}")).await?;
    let mut verdict = Verdict {
        rows_checked,
        rows_differing,
        rows_unverifiable,
        rows_unresolved,
        ..Verdict::default()
    };
    if rows_differing > 0 {
        let pairs = formula.set.iter().enumerate().map(|(at, (column, _))| {
            format!(
                "swath_old_{at} AS {0}, {0} AS {1}",
                column.sql(),
                identifier(&format!("expected {}", column.name))
            )
        });
        let key = names("", &formula.key.columns);
        let sample = format!(
            "SELECT {key}, {} FROM {rows} WHERE {differs} LIMIT {}",
            list(pairs),
            Verdict::SAMPLE
        );
        verdict.differences = session.rows(&sample).await?;
    }
    session.rollback().await.map(|()| verdict)
}
