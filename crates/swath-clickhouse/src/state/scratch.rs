//! Tables that live for one batch. Their names say which table they serve, so that whoever holds
//! that table's lock can remove the ones that a dead runner left.

use swath_core::digest::digest;
use swath_core::{Error, ErrorKind, Result};

use crate::catalog::{Table, TableName};
use crate::connection::{Client, Server};
use crate::sql::literal;
use crate::station::Station;

pub const PREFIX: &str = "swath_scratch_";
pub const LOST: &str = "the server lost rows that were staged in memory";

fn prefix(owner: &TableName) -> String {
    format!("{PREFIX}{}_", digest(&owner.sql()))
}

pub fn name(server: &Server, owner: &TableName) -> TableName {
    TableName { database: server.database.clone(), name: prefix(owner) + &super::unique() }
}

/// Creates an empty table whose partitions can be moved into `table`.
pub fn copy_statement(name: &TableName, table: &Table) -> String {
    let engine = table.engine.unreplicated.as_ref().map(|engine| format!(" ENGINE = {engine}"));
    format!("CREATE TABLE {} AS {}{}", name.sql(), table.name.sql(), engine.unwrap_or_default())
}

/// One batch's tables.
pub struct Scratch<'a> {
    station: &'a Station,
    tables: Vec<TableName>,
}

impl<'a> Scratch<'a> {
    pub fn new(station: &'a Station) -> Self {
        Self { station, tables: Vec::new() }
    }

    pub fn name(&mut self) -> TableName {
        let name = name(&self.station.server, &self.station.table);
        self.tables.push(name.clone());
        name
    }

    pub async fn like(&mut self, table: &Table) -> Result<Table> {
        let name = self.name();
        self.station.client.execute(&copy_statement(&name, table)).await?;
        Ok(Table { name, ..table.clone() })
    }

    /// After a broken connection a statement may still be reading them; recovery removes them then.
    pub async fn clear_after<T>(self, result: Result<T>) -> Result<T> {
        if result.as_ref().err().is_none_or(|error| error.kind != ErrorKind::Interrupted) {
            remove(&self.station.server, &self.tables).await?;
        }
        result
    }
}

pub async fn leftovers(server: &Server, owner: &TableName) -> Result<Vec<TableName>> {
    let select = format!(
        "SELECT database, name FROM system.tables WHERE database = currentDatabase() AND startsWith(name, {})",
        literal(&prefix(owner))
    );
    server.client.all(&select).await
}

pub async fn remove(server: &Server, tables: &[TableName]) -> Result<()> {
    if !tables.is_empty() {
        // Without SYNC the server keeps a dropped table's memory for minutes.
        let drop = format!(
            "DROP TABLE IF EXISTS {} SYNC",
            crate::sql::list(tables.iter().map(TableName::sql))
        );
        server.client.with("max_table_size_to_drop", 0).execute(&drop).await?;
    }
    Ok(())
}

/// A restart empties a table in memory, and what reads it then succeeds without having done its work.
pub async fn ensure_kept(client: &Client, table: &TableName, rows: u64) -> Result<()> {
    let kept = client.column::<u64>(&format!("SELECT count() FROM {}", table.sql())).await?;
    if kept.iter().sum::<u64>() < rows {
        return Err(Error::new(ErrorKind::Interrupted, LOST));
    }
    Ok(())
}
