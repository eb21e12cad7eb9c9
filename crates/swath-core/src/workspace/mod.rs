//! A project's jobs, opened against their databases and linked into a graph.

mod node;
mod policies;
mod readers;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use futures_util::{StreamExt, stream};

pub use self::node::Node;
use self::readers::ReadersOf;
use crate::job::{Inquiry, Job, Pass, Trust};
use crate::project::Project;
use crate::retention::RetentionPolicies;
use crate::{Error, Result, graph};

/// Jobs that are opened or looked at together.
pub(crate) const AT_ONCE: usize = 8;

pub struct Workspace<'p> {
    project: &'p Project,
    pub nodes: Vec<Node<'p>>,
    /// Every job, each after those that it depends on.
    pub order: Vec<usize>,
    /// The jobs that the command named, or all, in that order.
    pub chosen: Vec<usize>,
    validation: Mutex<Validation>,
    /// Held while the project is validated again, so that results are stored in order.
    revalidation: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Validation {
    /// What makes the project wrong as a whole.
    error: Option<Error>,
    /// By server id.
    policies: HashMap<String, Arc<RetentionPolicies>>,
    /// Every database answered.
    is_complete: bool,
}

impl<'p> Workspace<'p> {
    /// Opens the named jobs, or all, and those that bear on them.
    pub async fn open(project: &'p Project, names: &[String]) -> Result<Self> {
        Self::open_from(project, names, names).await
    }

    /// Also opens the jobs that come after the named ones.
    pub async fn open_whole(project: &'p Project, names: &[String]) -> Result<Self> {
        Self::open_from(project, names, &[]).await
    }

    async fn open_from(project: &'p Project, names: &[String], first: &[String]) -> Result<Self> {
        project.check_names(names)?;
        let nodes = stream::iter(&project.jobs).map(|entry| {
            Node::open(project, entry, first.is_empty() || first.contains(&entry.name))
        });
        let mut workspace = Self {
            project,
            nodes: nodes.buffered(AT_ONCE).collect().await,
            order: Vec::new(),
            chosen: Vec::new(),
            validation: Mutex::default(),
            revalidation: Default::default(),
        };
        workspace.order = workspace.validate().await?;
        let is_named =
            |index: &usize| names.is_empty() || names.contains(&project.jobs[*index].name);
        workspace.chosen = workspace.order.iter().copied().filter(is_named).collect();
        Ok(workspace)
    }

    /// Opens the jobs that bear on the open ones, checks the project as a whole, and returns its order.
    async fn validate(&self) -> Result<Vec<usize>> {
        let nodes = &self.nodes;
        let (mut opened, mut unopened): (Vec<_>, Vec<_>) =
            nodes.iter().partition(|node| node.is_required());
        while !opened.is_empty() {
            (opened, unopened) = unopened
                .into_iter()
                .partition(|other| opened.iter().any(|node| node.must_know(other)));
            stream::iter(&opened)
                .for_each_concurrent(AT_ONCE, |node| node.require(self.project))
                .await;
        }
        for node in nodes {
            nodes.iter().try_for_each(|other| node.check_beside(other))?;
        }
        let names = Vec::from_iter(self.project.jobs.iter().map(|job| job.name.as_str()));
        let list_upstream =
            |node: &Node| (0..nodes.len()).filter(|&index| node.follows(&nodes[index])).collect();
        let order = graph::order(&names, &Vec::from_iter(nodes.iter().map(list_upstream)))?;
        let (policies, is_complete) = policies::resolve_policies(self.project).await?;
        let is_complete = is_complete && nodes.iter().all(|node| node.table().is_some());
        *self.lock_validation() = Validation { error: None, policies, is_complete };
        Ok(order)
    }

    fn lock_validation(&self) -> MutexGuard<'_, Validation> {
        self.validation.lock().expect("no holder of the validation panics")
    }

    /// Reads a job's tables from the catalog again, and validates the project if that can differ now.
    pub async fn reopen(&self, index: usize) {
        let node = &self.nodes[index];
        let has_changed = node.reopen(self.project).await;
        if node.table().is_none() {
            return;
        }
        let _revalidation = self.revalidation.lock().await;
        if has_changed || !self.lock_validation().is_complete {
            let unresolved = self
                .nodes
                .iter()
                .filter(|other| other.table().is_none() && other.may_be_peer_of(node));
            for other in Vec::from_iter(unresolved) {
                other.reopen(self.project).await;
            }
            if let Err(error) = self.validate().await {
                *self.lock_validation() =
                    Validation { error: Some(error), ..Validation::default() };
            }
        }
    }

    /// Fails unless the project's checks have passed with every job of this job's database known.
    pub async fn check_writable(&self, index: usize) -> Result<()> {
        let _revalidation = self.revalidation.lock().await;
        let database = &self.nodes[index].entry.database_name;
        let peers = self.nodes.iter().filter(|node| node.entry.database_name == *database);
        let unreachable = peers.filter_map(Node::get_connection_error).next();
        unreachable.or(self.lock_validation().error.clone()).map_or(Ok(()), Err)
    }

    /// The jobs that this one comes directly after.
    pub fn upstream(&self, at: usize) -> Vec<usize> {
        let others = self.order.iter().copied();
        // A job that could not be opened at first may have found its inputs since. Unless they come
        // earlier, both sides could wait for each other.
        let is_earlier =
            |other| self.order.iter().find(|&&job| job == other || job == at) != Some(&at);
        let follows = |&other: &usize| self.nodes[at].follows(&self.nodes[other]);
        let leads = |other: usize| self.nodes[other].follows(&self.nodes[at]);
        others.filter(follows).filter(|&other| is_earlier(other) || !leads(other)).collect()
    }

    /// `job` is that of the node `at`.
    pub async fn survey<'j>(
        &self,
        at: usize,
        job: &'j dyn Job,
        trust: Trust,
    ) -> Result<Box<dyn Pass + 'j>> {
        self.inquire(at, job, trust, false).await
    }

    /// See [`Inquiry::is_for_work`].
    pub(crate) async fn survey_for_work<'j>(
        &self,
        at: usize,
        job: &'j dyn Job,
    ) -> Result<Box<dyn Pass + 'j>> {
        self.inquire(at, job, Trust::Frontier, true).await
    }

    async fn inquire<'j>(
        &self,
        at: usize,
        job: &'j dyn Job,
        trust: Trust,
        is_for_work: bool,
    ) -> Result<Box<dyn Pass + 'j>> {
        let server_id = self.nodes[at].get_server_id().unwrap_or_default();
        let retention =
            &self.lock_validation().policies.get(&server_id).cloned().unwrap_or_default();
        let readers = &ReadersOf { workspace: self, at };
        job.survey(Inquiry { trust, is_for_work, readers, retention }).await
    }
}
