//! A job on a `Distributed` table is the same job on each shard's local table, over a connection to that shard.

mod job;
mod placement;

use std::ops::Range;
use std::sync::Arc;

use futures_util::future::join_all;
use serde::Deserialize;
use swath_core::job::Job;
use swath_core::{Error, ErrorKind, Result};

use self::job::{Member, Sharded};
use crate::catalog::{Distribution, Table};
use crate::connection::Server;
use crate::kind::{Spec, open_plain};
use crate::sql::literal;
use crate::station::{Posting, Station};

/// One shard of a `Distributed` table.
pub struct Shard<'a> {
    /// The station of the job as the user wrote it, on the server that the URL names.
    pub origin: &'a Station,
    pub table: &'a Table,
    pub distribution: &'a Distribution,
    /// The remainders of the sharding key that are this shard's, and the divisor.
    slots: Range<u64>,
    all_slots: u64,
}

#[derive(Deserialize)]
struct Host {
    number: u64,
    weight: u64,
    name: String,
    replicas: u64,
}

pub async fn open(
    posting: &Posting,
    spec: &impl Spec,
    origin: Station,
    table: &Table,
    distribution: &Distribution,
) -> Result<Box<dyn Job>> {
    let select = format!(
        "SELECT shard_num AS number, any(shard_weight) AS weight, argMin(host_name, replica_num) AS name, count() AS replicas \
         FROM system.clusters WHERE cluster = {} GROUP BY number ORDER BY number",
        literal(&distribution.cluster)
    );
    let hosts: Vec<Host> = origin.server.client.all(&select).await?;
    let ports = ports(&origin.server, &distribution.cluster).await?;
    let (all_slots, mut openings) = (hosts.iter().map(|host| host.weight).sum(), Vec::new());
    for (at, host) in hosts.iter().enumerate() {
        let first_slot = hosts[..at].iter().map(|host| host.weight).sum::<u64>();
        let shard = Shard {
            origin: &origin,
            table,
            distribution,
            slots: first_slot..first_slot + host.weight,
            all_slots,
        };
        let port = ports.as_ref().map(|ports| {
            ports.iter().find(|(number, _)| *number == host.number).map(|(_, port)| *port)
        });
        openings.push(async move {
            let local = spec.on_shard(&shard).await?;
            let port = port.map(|port| {
                port.ok_or_else(|| {
                    Error::new(ErrorKind::Interrupted, format!("{} does not answer", host.name))
                })
            });
            let address = shard
                .origin
                .server
                .plain_client
                .address()
                .moved_to(&host.name, port.transpose()?)?;
            let station =
                posting.on(Arc::new(crate::ClickHouse::at(address))).station(local.table()).await?;
            if host.replicas > 1 && !station.load_table().await?.engine.is_replicated() {
                return Err(Error::failed(format!(
                    "it has replicas, but {} is not Replicated, so only one would be written",
                    station.table
                )));
            }
            open_plain(&local, station).await
        });
    }
    let members =
        hosts.iter().zip(join_all(openings).await).map(|(host, job)| Member::new(host.number, job));
    Ok(Box::new(Sharded::new(
        Arc::clone(&origin.server),
        distribution.local.to_string(),
        members.collect(),
    )?))
}

/// Each shard's HTTP port. `None` if the URL's port is a proxy's, which every shard is then taken to have.
async fn ports(server: &Server, cluster: &str) -> Result<Option<Vec<(u64, u16)>>> {
    let origin = &server.client.address().origin;
    let port = format!("getServerPort('{}_port')", origin.scheme());
    let own = server.client.tuple::<(u16,)>(&format!("SELECT {port}")).await;
    if !own.is_ok_and(|(own,)| Some(own) == origin.port_or_known_default()) {
        return Ok(None);
    }
    let client =
        server.client.with("skip_unavailable_shards", 1).with("load_balancing", "in_order");
    client
        .tuples(&format!(
            "SELECT _shard_num, {port} FROM cluster({}, system.one)",
            literal(cluster)
        ))
        .await
        .map(Some)
}
