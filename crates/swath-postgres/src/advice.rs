//! What would make a job slow: a missing index, or a transaction that holds back vacuum.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::try_join_all;
use serde_json::Value;
use swath_core::Result;

use crate::catalog::{Column, Table, names};
use crate::connection::{Pool, Session};
use crate::database::Station;
use crate::query::plan_of;
use crate::sql::{identifier, list, literal};
use crate::state::Named;

/// Scanning a smaller table costs no more than a few lookups.
const BIG_TABLE_BYTES: u64 = 1 << 20;
const CONDITIONS: [&str; 6] =
    ["Filter", "Recheck Cond", "Index Cond", "Join Filter", "Hash Cond", "Merge Cond"];

/// A `WITH` clause for one row whose values the planner cannot see.
pub fn one_row(name: &str, columns: &[Column]) -> String {
    let blanks =
        columns.iter().map(|column| format!("NULL::{} AS {}", column.r#type, column.sql()));
    format!("WITH {name} AS MATERIALIZED (SELECT {})", list(blanks))
}

/// Each query starts from [`one_row`], and comes with words for what it does.
pub async fn missing_indexes(
    station: &Station,
    queries: Vec<(String, String)>,
) -> Result<Vec<String>> {
    let session = station.begin().await?;
    // Joins go in the order written, from the one row outwards, as they would with every index in place.
    let planning = [
        "max_parallel_workers_per_gather = 0",
        "join_collapse_limit = 1",
        "enable_hashjoin = off",
        "enable_mergejoin = off",
    ];
    planning.iter().for_each(|setting| session.later(&format!("SET LOCAL {setting}")));
    // Statements that are joined go out together, which saves round trips.
    let notes =
        try_join_all(queries.iter().map(|(doing, select)| notes_on(&session, doing, select)));
    let notes = BTreeSet::from_iter(notes.await?.into_iter().flatten());
    session.rollback().await.map(|()| notes.into_iter().collect())
}

async fn notes_on(session: &Session, doing: &str, select: &str) -> Result<Vec<String>> {
    let (plan, mut scans) = (plan_of(session, select).await?, Vec::new());
    find_scans(&plan, "", &mut scans);
    let missing = scans.iter().map(|(scan, conditions)| missing_index(session, scan, conditions));
    let missing = try_join_all(missing).await?.into_iter().flatten();
    Ok(missing.map(|what| format!("{doing} would scan {what}")).collect())
}

/// Each scan of a table, with its own conditions and those of the nearest join above it.
fn find_scans<'a>(node: &'a Value, above: &str, scans: &mut Vec<(&'a Value, String)>) {
    let above = if node["Join Type"].is_string() { "" } else { above };
    let conditions = CONDITIONS
        .iter()
        .filter_map(|name| node[name].as_str())
        .fold(above.to_owned(), |all, own| format!("{own} {all}"));
    if node["Relation Name"].is_string() {
        scans.push((node, conditions.clone()));
    }
    node["Plans"]
        .as_array()
        .into_iter()
        .flatten()
        .for_each(|child| find_scans(child, &conditions, scans));
}

async fn missing_index(
    session: &Session,
    scan: &Value,
    conditions: &str,
) -> Result<Option<String>> {
    let text = |field: &str| scan[field].as_str().unwrap_or_default();
    let table = Table::named(
        session,
        &format!("{}.{}", identifier(text("Schema")), identifier(text("Relation Name"))),
    )
    .await?;
    let [bytes] = session.numbers(&format!("SELECT pg_relation_size({})", table.oid)).await?;
    // A scan costs about one for each page, and reading a whole index a fraction of that.
    if bytes < BIG_TABLE_BYTES
        || scan["Total Cost"].as_f64()
            < Some(bytes as f64 / 8192.0 / 8.0).map(|cost| cost.max(100.0))
    {
        return Ok(None);
    }
    let is_matched = |column: &&Column| {
        [column.name.clone(), column.sql()].iter().any(|name| {
            let own = format!("{}.{name}", text("Alias"));
            let equals_other = conditions
                .match_indices(&format!("({own} = "))
                .any(|(at, found)| conditions[at + found.len()..].starts_with(char::is_alphabetic));
            equals_other || conditions.contains(&format!("= {own})"))
        })
    };
    let matched: Vec<_> = table.columns.iter().filter(is_matched).collect();
    if matched.is_empty() {
        return Ok(Some(format!(
            "all of {}, since the key does not reach it; a LATERAL subquery would let it",
            table.name
        )));
    }
    let wanted = list(matched.iter().map(|column| literal(&column.name)));
    let served = format!(
        "SELECT FROM pg_index WHERE indrelid = {0} AND indisvalid AND (SELECT count(*) FROM pg_attribute WHERE attrelid = {0} \
         AND attname IN ({wanted}) AND attnum = ANY ((indkey::int2[])[0:{1} - 1])) = {1}",
        table.oid,
        matched.len()
    );
    let create = format!(
        "{0}; run: CREATE INDEX CONCURRENTLY ON {0} ({1});",
        table.name,
        names("", matched)
    );
    Ok((session.execute(&served).await? == 0).then_some(create))
}

/// Dead rows cannot be removed while an older transaction is open. Another role's start
/// time is hidden, but how many transactions ago it began is not.
pub async fn vacuum_blocker(pool: &Arc<Pool>) -> Result<Option<String>> {
    let select = "SELECT format('backend %s (%s) has been in one transaction for %s, which holds back vacuum', pid,
            concat_ws(', ', usename, nullif(application_name, ''), state), coalesce(date_trunc('second', now() - xact_start)::text, 'long')) AS name
        FROM pg_stat_activity, LATERAL (SELECT greatest(age(backend_xmin), age(backend_xid)) AS behind) lag
        WHERE datname = current_database() AND application_name != current_setting('application_name') AND usename IS NOT NULL
            AND (behind > 100 OR behind > 0 AND xact_start < now() - interval '1 minute') AND coalesce(xact_start < now() - interval '1s', true)
        ORDER BY behind DESC LIMIT 1";
    Ok(pool.all::<Named>(select).await?.pop().map(|blocker| blocker.name))
}
