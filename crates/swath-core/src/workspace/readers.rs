//! What the jobs that read a table still need of it.

use std::collections::BTreeSet;

use async_trait::async_trait;
use futures_util::future::join_all;

use super::Workspace;
use crate::job::{Needs, Readers, Role, Trust};
use crate::{Result, brakes};

pub struct ReadersOf<'a> {
    pub workspace: &'a Workspace<'a>,
    pub at: usize,
}

#[async_trait]
impl Readers for ReadersOf<'_> {
    async fn needs(&self) -> Vec<(String, Needs)> {
        let nodes = &self.workspace.nodes;
        let (owner, table) = (&nodes[self.at], &nodes[self.at].table().unwrap_or_default());
        let mut requests = Vec::new();
        for (index, node) in nodes.iter().enumerate() {
            if node.may_be_peer_of(owner) && node.role() != Role::Removes {
                requests.push(async move {
                    // Nobody knows what a job that cannot be opened would read.
                    let needs = self.fetch_needs(index, table).await;
                    (
                        node.entry.name.clone(),
                        needs.unwrap_or_else(|_| Needs::everything("cannot be checked")),
                    )
                });
            }
        }
        join_all(requests).await
    }

    fn columns_filled(&self) -> BTreeSet<String> {
        let nodes = &self.workspace.nodes;
        let peers = nodes.iter().filter(|node| node.shares_table_with(&nodes[self.at]));
        peers.filter_map(|node| node.job().ok()?.columns_written()).flatten().collect()
    }
}

impl ReadersOf<'_> {
    async fn fetch_needs(&self, index: usize, table: &str) -> Result<Needs> {
        let node = &self.workspace.nodes[index];
        let job = node.job()?;
        if job.may_read_untracked(table).await? {
            return Ok(Needs::everything("may read it in a way whose progress swath cannot see"));
        }
        if !node.reads_output_of(&self.workspace.nodes[self.at]) {
            return Ok(Needs::default());
        }
        if brakes::paused(node).await?.is_some() {
            return Ok(Needs::everything("is paused"));
        }
        if node.entry.database.history(&node.entry.name).await?.failing {
            return Ok(Needs::everything("is failing"));
        }
        self.workspace.survey(index, &*job, Trust::Frontier).await?.needs(table).await
    }
}
