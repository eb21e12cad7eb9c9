//! A run that must read a lookup whole keeps its rows in the server's memory for the rest of the
//! pass, so that a dear query is worked out once.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use swath_core::{Error, ErrorKind, Result};

use super::Fill;
use super::digest::Sources;
use super::lookup::Lookup;
use crate::catalog::{TableName, planned_reads};
use crate::connection::Client;
use crate::connection::errors::{THROWN, UNKNOWN_TABLE};
use crate::sql::{identifier, list, literal};
use crate::state::scratch;

/// That a lookup reads. Fewer are as quickly read again, and more might not fit.
const FEWEST_ROWS: u64 = 50_000;
const MOST_ROWS: u64 = 16_000_000;
const MOST_BYTES: u64 = 1 << 30;

#[derive(Default)]
pub struct Copied {
    /// An attempt that failed may have left it behind.
    table: Option<TableName>,
    select: Option<String>,
}

impl Copied {
    /// Nothing is copied where it would not pay.
    pub async fn of(tier: &Lookup, fill: &Fill, client: &Client, sources: &Sources) -> Self {
        let may_copy = fill.writer.updates() && !fill.feeds_itself();
        if !(may_copy && is_worth_copying(client, tier, sources).await) {
            return Self::default();
        }
        let name = scratch::name(&fill.station.server, &fill.table().name);
        Self { select: copy(fill, client, tier, &name).await, table: Some(name) }
    }

    /// A SELECT of the lookup's rows, from the copy if there is one.
    pub fn select<'a>(&'a self, lookup: &'a Lookup) -> &'a str {
        self.select.as_ref().unwrap_or(&lookup.select)
    }
}

pub struct Copies<'a> {
    fill: &'a Fill,
    /// For each of the job's lookups.
    copies: Vec<Copied>,
    is_abandoned: AtomicBool,
}

impl<'a> Copies<'a> {
    pub fn new(fill: &'a Fill, copies: Vec<Copied>) -> Self {
        Self { fill, copies, is_abandoned: AtomicBool::new(false) }
    }

    /// For each of the job's lookups: a SELECT of its rows.
    pub fn selects(&self) -> Vec<&str> {
        let lookups = self.fill.lookups();
        match self.is_abandoned.load(Relaxed) {
            true => lookups.map(|lookup| &*lookup.select).collect(),
            false => lookups.zip(&self.copies).map(|(lookup, copy)| copy.select(lookup)).collect(),
        }
    }

    /// A restart empties the copies and recovery drops them, so after any failure the lookups are
    /// read instead. An error that such a loss may have caused becomes one that is tried again.
    pub async fn during<T>(&self, batch: impl Future<Output = Result<T>>) -> Result<T> {
        let has_copy = self.copies.iter().any(|copy| copy.select.is_some());
        let in_use = has_copy && !self.is_abandoned.load(Relaxed);
        batch.await.map_err(|error| {
            self.is_abandoned.store(true, Relaxed);
            let may_be_loss = in_use && (error.has_code(THROWN) || error.has_code(UNKNOWN_TABLE));
            if may_be_loss { Error { kind: ErrorKind::Interrupted, ..error } } else { error }
        })
    }

    pub async fn remove(&self) -> Result<()> {
        let tables = Vec::from_iter(self.copies.iter().filter_map(|copy| copy.table.clone()));
        scratch::remove(&self.fill.station.server, &tables).await
    }
}

async fn is_worth_copying(client: &Client, tier: &Lookup, sources: &Sources) -> bool {
    let partitions = tier.inputs.tables.keys().filter_map(|name| sources.get(name)).flatten();
    match partitions.map(|(_, found)| found.mark.rows()).sum() {
        _ if tier.inputs.unwatchable().is_some() => false,
        ..FEWEST_ROWS => false,
        FEWEST_ROWS..=MOST_ROWS => true,
        _ => planned_reads(client, &tier.select)
            .await
            .is_ok_and(|reads| reads.iter().map(|read| read.rows).sum::<u64>() <= MOST_ROWS),
    }
}

/// `None` if the server will not keep the rows. A fault of the lookup's own shows when it is read.
async fn copy(fill: &Fill, client: &Client, tier: &Lookup, name: &TableName) -> Option<String> {
    let columns = tier.matched_columns().chain(fill.values.iter().map(|value| &value.name));
    let (columns, name) = (list(columns.map(|column| identifier(column))), name.sql());
    let create =
        format!("CREATE TABLE {name} ENGINE = Memory AS SELECT {columns} FROM ({})", tier.select);
    let rows = client.preferring("max_memory_usage", MOST_BYTES).execute(&create).await.ok()?;
    // The reading statement itself must fail, or it would write the next tier's values. Outside
    // a subquery, `throwIf` would never run for an empty table.
    let check = format!(
        "SELECT throwIf(count() = 0, {}) FROM (SELECT 1 FROM {name} LIMIT 1)",
        literal(scratch::LOST)
    );
    (rows > 0).then(|| format!("SELECT * FROM {name} WHERE ({check}) = 0"))
}
