//! What the catalog says about a job's inputs at one moment.

use futures_util::future::try_join_all;
use swath_core::{Error, ErrorKind, Result};

use super::input::TrackedInput;
use crate::catalog::parts::{self, Listing};
use crate::catalog::{Table, TableName, ddl};
use crate::station::Station;

#[derive(Clone, Default)]
pub struct CatalogEntry {
    pub listing: Listing,
    /// The Unix time of its last `ALTER`.
    pub altered: i64,
    pub unix_now: i64,
}

/// Fails if the job was opened against another table, or against other TTLs.
pub async fn fetch_catalog(
    station: &Station,
    output: &Table,
    inputs: &[&TrackedInput],
) -> Result<Vec<CatalogEntry>> {
    let server = &station.server;
    let tables = Vec::from_iter(
        inputs.iter().filter(|input| input.has_parts()).map(|input| &input.table).chain([output]),
    );
    let listings = Vec::from_iter(inputs.iter().map(async |input| match input.has_parts() {
        true => parts::fetch_listing(server, &input.table).await,
        false => Ok(Listing::default()),
    }));
    let select = format!(
        "SELECT database, name, toString(uuid), create_table_query, toInt64(metadata_modification_time), toInt64(now()) \
         FROM system.tables WHERE {}",
        TableName::filter_all(tables.iter().map(|table| &table.name))
    );
    // A TTL is in the catalog before it removes a row, so the parts are listed first.
    let listings = try_join_all(listings).await?;
    let rows = server.client.tuples::<(String, String, String, String, i64, i64)>(&select).await?;
    let find_row = |table: &Table| {
        rows.iter().find(|row| (&row.0, &row.1) == (&table.name.database, &table.name.name))
    };
    for table in tables {
        if find_row(table).is_none_or(|row| row.2 != table.uuid || ddl::ttls(&row.3) != table.ttls)
        {
            return Err(Error::new(
                ErrorKind::StaleCatalog,
                format!("{} was replaced or altered while the job ran", table.name),
            ));
        }
    }
    let build_entry = |(input, listing): (&&TrackedInput, Listing)| CatalogEntry {
        listing,
        altered: find_row(&input.table).map_or(0, |row| row.4),
        unix_now: rows[0].5,
    };
    Ok(inputs.iter().zip(listings).map(build_entry).collect())
}
