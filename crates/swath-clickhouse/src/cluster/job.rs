//! The shards' jobs as one. A shard that cannot be reached fails the job, after the others have done their work.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use futures_util::future::{join_all, try_join_all};
use swath_core::error::Context;
use swath_core::job::{Access, Batch, Inquiry, Job, Needs, Pass, Survey};
use swath_core::report::{Verdict, Work};
use swath_core::retention::{Conflict, RangeSet, Resolution};
use swath_core::slice::Slice;
use swath_core::{Error, ErrorKind, Result};

use crate::connection::Server;
use crate::state;

pub struct Member {
    number: u64,
    job: Result<Box<dyn Job>>,
    /// Why it is left out of this turn.
    absence: Mutex<Option<Error>>,
}

impl Member {
    pub fn new(number: u64, job: Result<Box<dyn Job>>) -> Self {
        Self { number, job: job.context(format_args!("shard {number}")), absence: Mutex::default() }
    }

    fn absence(&self) -> std::sync::MutexGuard<'_, Option<Error>> {
        self.absence.lock().expect("nothing panics while it holds it")
    }

    fn job(&self) -> Result<&dyn Job> {
        self.absence().clone().map_or(self.job.as_deref().map_err(Error::clone), Err)
    }

    fn blame<T>(&self, result: Result<T>) -> Result<T> {
        result.context(format_args!("shard {}", self.number))
    }

    /// `None` if the shard cannot be reached.
    fn unless_down<T>(&self, result: Result<T>) -> Result<Option<T>> {
        match self.blame(result) {
            Err(error) if error.kind == ErrorKind::Interrupted => {
                *self.absence() = Some(error);
                Ok(None)
            }
            result => result.map(Some),
        }
    }
}

pub struct Sharded {
    /// Keeps the job's history and pauses.
    origin: Arc<Server>,
    local_table: String,
    members: Vec<Member>,
}

impl Sharded {
    pub fn new(origin: Arc<Server>, local_table: String, members: Vec<Member>) -> Result<Self> {
        let errors: Vec<_> = members.iter().filter_map(|member| member.job().err()).collect();
        let is_fatal =
            |error: &&Error| error.kind != ErrorKind::Interrupted || errors.len() == members.len();
        match errors.iter().find(is_fatal) {
            Some(error) => Err(error.clone()),
            None if members.is_empty() => {
                Err(Error::failed("the server knows no shard of the table's cluster"))
            }
            None => Ok(Self { origin, local_table, members }),
        }
    }

    fn present(&self) -> Vec<(&Member, &dyn Job)> {
        self.members.iter().filter_map(|member| Some((member, member.job().ok()?))).collect()
    }

    fn any(&self) -> &dyn Job {
        self.members.iter().find_map(|member| member.job.as_deref().ok()).expect("one was opened")
    }

    fn check_present(&self) -> Result<()> {
        self.members.iter().try_for_each(|member| member.job().map(drop))
    }
}

#[async_trait]
impl Job for Sharded {
    fn stands_for(&self) -> Option<String> {
        Some(self.local_table.clone())
    }

    fn reads(&self) -> Vec<Access> {
        self.any().reads()
    }

    fn columns_written(&self) -> Option<BTreeSet<String>> {
        self.any().columns_written()
    }

    async fn may_read_untracked(&self, table: &str) -> Result<bool> {
        self.any().may_read_untracked(table).await
    }

    fn facts(&self) -> Vec<(&'static str, String)> {
        [self.any().facts(), vec![("shards", self.members.len().to_string())]].concat()
    }

    /// In order, so that two runners cannot each hold a part.
    async fn try_lock(&self) -> Result<Option<Box<dyn Send + Sync>>> {
        self.members.iter().for_each(|member| *member.absence() = None);
        let mut locks = Vec::new();
        for (member, job) in self.present() {
            match member.unless_down(job.try_lock().await)? {
                Some(None) => return Ok(None),
                lock => locks.push(lock),
            }
        }
        Ok(Some(Box::new(locks)))
    }

    async fn strain(&self) -> Result<Option<String>> {
        let mut asked = Vec::new();
        for (member, job) in self.present() {
            asked.push(async move {
                Some(format!("shard {}: {}", member.number, job.strain().await.ok()??))
            });
        }
        Ok(join_all(asked).await.into_iter().flatten().next())
    }

    async fn recover(&self) -> Result<()> {
        let mut recoveries = Vec::new();
        for (member, job) in self.present() {
            recoveries.push(async move { member.unless_down(job.recover().await) });
        }
        try_join_all(recoveries).await?;
        state::setup_if_allowed(&self.origin).await
    }

    async fn survey<'a>(&'a self, inquiry: Inquiry<'_>) -> Result<Box<dyn Pass + 'a>> {
        let mut surveys = Vec::new();
        for (member, job) in self.present() {
            surveys.push(async move {
                Ok::<_, Error>(
                    member.unless_down(job.survey(inquiry).await)?.map(|pass| (member, pass)),
                )
            });
        }
        let passes: Vec<_> = try_join_all(surveys).await?.into_iter().flatten().collect();
        let Some((_, first)) = passes.first() else {
            return Err(self.check_present().expect_err("none is present"));
        };
        let mut survey =
            Survey { slices: Vec::new(), work: Work::default(), ..first.survey().clone() };
        // A batch has slices of every shard, and each works its share at once.
        survey.policy.batch_rows = survey.policy.batch_rows.saturating_mul(passes.len() as u64);
        survey.policy.live = survey.policy.live.map(|live| live * passes.len());
        let mut places = Vec::new();
        for (at, (member, pass)) in passes.iter().enumerate() {
            survey.work.add(pass.survey().work.clone());
            for (position, slice) in pass.survey().slices.iter().enumerate() {
                survey
                    .slices
                    .push(Slice { id: format!("{}@{}", slice.id, member.number), ..slice.clone() });
                places.push((at, position));
            }
        }
        for Member { number, .. } in self.members.iter().filter(|member| member.job().is_err()) {
            let waiting = Some("its shard cannot be reached".to_owned());
            survey.slices.push(Slice { id: format!("all@{number}"), waiting, ..Slice::default() });
        }
        Ok(Box::new(ShardedPass { job: self, passes, places, survey }))
    }
}

struct ShardedPass<'a> {
    job: &'a Sharded,
    passes: Vec<(&'a Member, Box<dyn Pass + 'a>)>,
    /// For each slice: its pass, and its position there.
    places: Vec<(usize, usize)>,
    survey: Survey,
}

impl ShardedPass<'_> {
    fn by_pass(&self, slices: &[usize]) -> BTreeMap<usize, Vec<usize>> {
        let mut shares = BTreeMap::<_, Vec<_>>::new();
        slices
            .iter()
            .filter_map(|&slice| self.places.get(slice))
            .for_each(|&(at, position)| shares.entry(at).or_default().push(position));
        shares
    }
}

#[async_trait]
impl Pass for ShardedPass<'_> {
    fn survey(&self) -> &Survey {
        &self.survey
    }

    async fn count(&self, slices: &[usize]) -> Result<Option<u64>> {
        let mut counts = Vec::new();
        for (at, positions) in self.by_pass(slices) {
            counts.push(self.passes[at].1.count(&positions).await?);
        }
        Ok(counts.into_iter().sum())
    }

    /// A partition is needed on every shard until it is needed on none.
    async fn needs(&self, table: &str) -> Result<Needs> {
        if self.job.check_present().is_err() {
            return Ok(Needs::everything("cannot reach a shard"));
        }
        let mut needs = Needs::default();
        for (_, pass) in &self.passes {
            needs.add(pass.needs(table).await?);
        }
        Ok(needs)
    }

    fn list_conflicts(&self) -> Vec<Conflict> {
        let conflicts = self.passes.iter().flat_map(|(member, pass)| {
            pass.list_conflicts().into_iter().map(|conflict| Conflict {
                cause: format!("shard {}: {}", member.number, conflict.cause),
                ..conflict
            })
        });
        conflicts.collect()
    }

    fn has_time_column(&self) -> bool {
        self.passes.iter().all(|(_, pass)| pass.has_time_column())
    }

    async fn settle_conflicts(
        &self,
        resolution: Resolution,
        slices: Option<&[usize]>,
        times: &RangeSet,
    ) -> Result<u64> {
        self.job.check_present()?;
        let (shares, mut row_count) = (slices.map(|slices| self.by_pass(slices)), 0);
        for (index, (member, pass)) in self.passes.iter().enumerate() {
            let share =
                shares.as_ref().map(|shares| shares.get(&index).map_or(&[][..], Vec::as_slice));
            row_count += member.blame(pass.settle_conflicts(resolution, share, times).await)?;
        }
        Ok(row_count)
    }

    async fn statements(&self, slice: usize) -> Result<Vec<String>> {
        let Some(&(at, position)) = self.places.get(slice) else { return Ok(Vec::new()) };
        self.passes[at].1.statements(position).await
    }

    async fn work(&self, batch: &Batch) -> Result<Work> {
        let (shares, mut works) = (self.by_pass(&batch.positions()), Vec::new());
        let rows = batch.rows.div_ceil(shares.len() as u64);
        for at in shares.into_keys().filter(|&at| self.passes[at].0.job().is_ok()) {
            let own = batch.slices.iter().filter(|(slice, _)| self.places[*slice].0 == at);
            let share = Batch {
                slices: own.map(|&(slice, reason)| (self.places[slice].1, reason)).collect(),
                rows,
                ..batch.clone()
            };
            works.push(async move {
                let (member, pass) = &self.passes[at];
                let first = self.places.partition_point(|place| place.0 < at);
                let mut work = member.blame(pass.work(&share).await)?;
                work.slices.iter_mut().for_each(|worked| worked.slice += first);
                Ok::<_, Error>(work)
            });
        }
        // Every share runs to its end, whatever becomes of the others.
        let mut all = Work::default();
        for work in join_all(works).await {
            all.add(work?);
        }
        Ok(all)
    }

    async fn finish(&self) -> Result<bool> {
        let mut again = false;
        for (member, pass) in self.passes.iter().filter(|(member, _)| member.job().is_ok()) {
            again |= member.unless_down(pass.finish().await)? == Some(true);
        }
        self.job.check_present().map(|()| again)
    }

    async fn release(&self) -> Result<()> {
        let releases: Vec<_> = self.passes.iter().map(|(_, pass)| pass.release()).collect();
        join_all(releases).await.into_iter().collect()
    }

    async fn verify(&self, slices: &[usize]) -> Result<Verdict> {
        self.job.check_present()?;
        let (mut all, mut checks) = (Verdict::default(), Vec::new());
        for (at, positions) in self.by_pass(slices) {
            checks.push(async move {
                self.passes[at].0.blame(self.passes[at].1.verify(&positions).await)
            });
        }
        try_join_all(checks).await?.into_iter().for_each(|verdict| all.add(verdict));
        Ok(all)
    }

    async fn restate(&self, slices: &[usize]) -> Result<()> {
        self.job.check_present()?;
        for (at, positions) in self.by_pass(slices) {
            self.passes[at].1.restate(&positions).await?;
        }
        Ok(())
    }
}
