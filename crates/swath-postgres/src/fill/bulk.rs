//! A plain `UPDATE` for the bulk of a dense slice, which takes two thirds of the full statement's time.
//!
//! With no lookups, the server itself computes a row again if it changes under the update. This counts
//! only what it writes. If that falls short of the pending rows, a last walk finds the rest.

use swath_core::Result;

use super::Fill;
use super::formula::Formula;
use super::key::Position;
use super::statement::{self, Scope};
use super::write::{self, BRIEF_WAIT};
use crate::catalog::names;
use crate::connection::{Session, errors};
use crate::sql::list;

/// The rows between two marks.
pub const STRIDE: u64 = 2000;

pub fn suits(formula: &Formula) -> bool {
    formula.tiers.is_empty() && formula.unrepeatable.is_none()
}

pub struct Survey {
    /// For batches to end at: one for each stride of rows, and the last row.
    pub marks: Vec<Position>,
    pub pending: u64,
    /// Filled rows that differ.
    pub differing: u64,
}

/// Finds no marks if the pending rows are fewer than a stride.
pub async fn survey(job: &Fill, session: &Session, scope: Scope<'_>) -> Result<Survey> {
    let (formula, key) = (&job.formula, &job.formula.key);
    let (columns, is_filled) =
        (names("", &key.columns), format!("{} IS NOT TRUE", formula.pending));
    let whole = |wanted| Scope { wanted, limit: i64::MAX as u64, ..scope };
    let outputs = format!("{columns}, {} IS TRUE AS swath_pending", formula.pending);
    let select = format!(
        "SELECT json_build_array(json_agg({position}) FILTER (WHERE swath_n % {STRIDE} = 0), \
         count(*) FILTER (WHERE swath_pending), (SELECT {position} FROM {} WHERE {} ORDER BY {} LIMIT 1), \
         CASE WHEN bool_and(swath_pending) THEN 0 ELSE (SELECT count(*) FROM ({}) filled WHERE swath_resolves AND swath_differs AND swath_exposure = 0) END) \
         FROM (SELECT *, row_number() OVER () AS swath_n FROM ({}) owned) numbered",
        formula.from(),
        key.between(scope.after, scope.last),
        key.order("DESC"),
        statement::computed(formula, &[], whole(&is_filled)),
        statement::rows(formula, whole("true"), &outputs),
        position = key.position(),
    );
    let (marks, pending, last, differing): (Option<Vec<Position>>, _, Option<Position>, _) =
        write::guarded(job, session, BRIEF_WAIT, session.json(&select)).await?;
    let marks = marks.filter(|_| pending >= STRIDE);
    let mut marks: Vec<_> = marks.map_or_default(|marks| marks.into_iter().chain(last).collect());
    marks.dedup();
    Ok(Survey { marks, pending, differing })
}

/// The rows written, or `None` if the application holds one, so that none were.
pub async fn update(job: &Fill, session: &Session, scope: Scope<'_>) -> Result<Option<u64>> {
    let formula @ Formula { row, key, owned, pending, set, carried, .. } = &job.formula;
    let values = |pair: &dyn Fn(String, String) -> String| {
        list(set.iter().map(|(column, sql)| pair(column.sql(), column.stored(sql))))
    };
    let stays_pending = match formula.is_pending_when_null {
        // A subquery for each row costs a twentieth of the whole update.
        true => format!("num_nulls({}) > 0", values(&|_, value| value)),
        false => format!(
            "SELECT {pending} FROM (SELECT {}, {}) {row}",
            names("", carried),
            values(&|name, value| format!("{value} AS {name}"))
        ),
    };
    // A bitmap scan takes each page's rows together. The user's own queries must keep their plans.
    let by_pages = match formula.runs_no_queries {
        true => "SET LOCAL enable_indexscan = off; SET LOCAL enable_seqscan = off; ",
        false => "",
    };
    let update = format!(
        "{by_pages}UPDATE {} SET {} WHERE {} AND CASE WHEN {} AND {owned} THEN ({stays_pending}) IS NOT TRUE END",
        formula.from(),
        values(&|name, value| format!("{name} = {value}")),
        key.between(scope.after, scope.last),
        scope.wanted,
    );
    match write::guarded(job, session, BRIEF_WAIT, session.execute(&update)).await {
        Err(error) if error.has_code(errors::LOCK_NOT_AVAILABLE) => Ok(None),
        rows => rows.map(Some),
    }
}
