//! Signs that the server cannot keep up.

use swath_core::Result;

use crate::catalog::TableName;
use crate::connection::Server;

/// By default the server slows everyone's inserts down at 1,000 parts in a partition.
const MOST_PARTS: u64 = 300;

pub async fn of(server: &Server, table: &TableName) -> Result<Option<String>> {
    if !server.shows_parts {
        return Ok(None);
    }
    let select = format!(
        "SELECT partition_id, count() AS parts FROM system.parts WHERE active AND {} \
         GROUP BY partition_id HAVING parts > {MOST_PARTS} ORDER BY parts DESC LIMIT 1",
        table.filter("table")
    );
    let crowded = server.client.tuples::<(String, u64)>(&select).await?;
    Ok(crowded.into_iter().next().map(|(id, parts)| {
        format!("partition {id} of {table} has {parts} parts, so merges must catch up first")
    }))
}
