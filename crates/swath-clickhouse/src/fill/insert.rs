//! Writing by re-inserting whole rows into a ReplacingMergeTree.
//!
//! A row goes back with the version that it had. Among equal versions the last insert wins, so it
//! replaces the row that was read, and loses to any newer one that the application wrote meanwhile.
//! A higher version could tie with that newer row and undo it.

use swath_core::Result;

use super::resolve::{Scope, new_column};
use crate::catalog::change::only_added;
use crate::catalog::parts::Partitions;
use crate::connection::Client;
use crate::sql::list;

const MOST_THREADS: u64 = 8;
/// The server's million leaves threads idle at both ends, and takes memory that is slow to come by.
const BLOCK_ROWS: u64 = 400_000;

pub fn statement(scope: &Scope) -> String {
    let (fill, target) = (scope.fill, &scope.fill.target);
    let computed = || target.table.columns.iter().filter(|column| column.is_computed());
    // Stored columns that do not follow the set ones keep their values, even one that is `now()`.
    let (kept, left_out): (Vec<_>, Vec<_>) = computed()
        .partition(|column| column.is_materialized() && !target.written.contains(&column.name));
    let columns = list(["*".to_owned()].into_iter().chain(kept.iter().map(|column| column.sql())));
    let left_out = if left_out.is_empty() {
        String::new()
    } else {
        format!(" EXCEPT ({})", list(left_out.iter().map(|column| column.sql())))
    };

    let set = fill.formulas.iter().enumerate();
    let replaced =
        list(set.map(|(at, formula)| format!("{} AS {}", new_column(at), formula.column.sql())));
    let rows = scope.judged_rows(&scope.is_wanted("_partition_id", &target.pending));
    // Both `*` are expanded by the server, so a column added since the catalog was read is kept.
    format!(
        "INSERT INTO {} ({columns}) SELECT * EXCEPT '^__sw_'{left_out} REPLACE ({replaced}) FROM \
         (SELECT * FROM ({rows}) WHERE __sw_write)",
        target.table.name.sql(),
    )
}

/// Returns how many rows it wrote.
pub async fn write(client: &Client, scope: &Scope<'_>, id: &str) -> Result<u64> {
    let client = client
        .preferring("max_insert_threads", scope.fill.station.server.threads.min(MOST_THREADS))
        .preferring("min_insert_block_size_rows", BLOCK_ROWS)
        // The rows were read with FINAL, so there is nothing to merge on the way in.
        .with("optimize_on_insert", 0)
        .with("insert_allow_materialized_columns", 1)
        .with("query_id", id);
    client.execute(&statement(scope)).await
}

/// The names of the parts that an insert of that many `rows` made, if they are all that has happened
/// to the scope's partitions between the two looks.
pub fn own_parts(
    scope: &Scope,
    before: &Partitions,
    after: &Partitions,
    rows: u64,
) -> Option<Vec<String>> {
    let (mut names, mut found) = (Vec::new(), 0);
    for id in scope.extents.keys() {
        let (was, now) = (&before.get(id)?.mark, &after.get(id)?.mark);
        for part in only_added(was, now, scope.fill.table().into())? {
            names.push(part.name(id));
            found += part.rows;
        }
    }
    (found == rows && rows > 0).then_some(names)
}
