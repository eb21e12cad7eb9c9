//! Past runs, kept in the database so that `status` works from any machine.

use serde_json::json;
use swath_core::Result;
use swath_core::report::{History, JobReport};

use crate::connection::Server;
use crate::connection::errors::ignore_missing_or_denied;
use crate::sql::literal;

pub const TABLE: &str = "swath_runs";
pub const SHAPE: &str = "(
    job String,
    finished DateTime64(6, 'UTC') DEFAULT now64(6),
    outcome LowCardinality(String),
    error String,
    format UInt8,
    report String CODEC(ZSTD)
) ENGINE = MergeTree ORDER BY (job, finished) TTL toDateTime(finished) + INTERVAL 90 DAY";

const FORMAT: u8 = 1;

pub async fn remember(server: &Server, report: &JobReport) -> Result<()> {
    let row = json!({
        "job": report.name,
        "outcome": report.outcome,
        "error": report.error.as_deref().unwrap_or_default(),
        "format": FORMAT,
        "report": serde_json::to_string(report)?,
    });
    ignore_missing_or_denied(server.client.insert(TABLE, &[row]).await).map(drop)
}

pub async fn recall(server: &Server, job: &str) -> Result<History> {
    let ago = |condition| {
        format!("toUInt64(greatest(0, now() - toDateTime(maxIf(finished, {condition}))))")
    };
    let unless_none = |condition, value| format!("if(countIf({condition}) > 0, {value}, NULL)");
    let (succeeded, failed) = ("outcome = 'done'", "error != ''");
    let select = format!(
        "SELECT {}, {}, {}, toBool(argMax({failed}, finished)) FROM {TABLE} WHERE job = {}",
        unless_none(succeeded, ago(succeeded)),
        unless_none(failed, ago(failed)),
        unless_none(failed, format!("argMaxIf(error, finished, {failed})")),
        literal(job)
    );
    let row = ignore_missing_or_denied(server.client.tuples(&select).await)?
        .and_then(|mut rows| rows.pop());
    let (last_success_ago, last_error_ago, last_error, failing) = row.unwrap_or_default();
    Ok(History { last_success_ago, last_error_ago, last_error, failing })
}
