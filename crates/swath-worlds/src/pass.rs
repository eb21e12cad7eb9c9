//! One pass: each game is a slice, and the last slice works out the season, checks the run and publishes it.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use async_trait::async_trait;
use swath_clickhouse::connection::errors::unless_missing;
use swath_clickhouse::sql::literal;
use swath_core::job::{Batch, Pass, Policy, Survey};
use swath_core::report::{Leftover, Rows, Verdict, Work, Worked};
use swath_core::slice::{Reason, Slice};
use swath_core::{Error, Result};
use tokio::sync::OnceCell;

use crate::job::Simulate;
use crate::produce::{self, Product};
use crate::store::{self, OUTCOMES, PLAYS, Run, SEASON};

const RESTATED: &str = "restated";
const PUBLICATION: &str = "publish";

pub struct SimulationPass<'a> {
    job: &'a Simulate,
    survey: Survey,
    published: Run,
    /// The run that is being made; the published one if that is up to date.
    run: Run,
    has_tables: OnceCell<()>,
    has_played: AtomicBool,
}

/// The games that a run holds whole, each with its plays' count.
async fn whole_games(job: &Simulate, run: &Run) -> Result<BTreeMap<String, u64>> {
    let select = format!(
        "SELECT game_id, any(play_count) FROM {OUTCOMES} WHERE {} GROUP BY game_id \
         HAVING count() = any(outcome_count) AND uniqExact(outcome_id) = count() AND min(world_count) = {}",
        store::of_run(&job.spec.season, Some(run.run)),
        job.spec.worlds
    );
    Ok(unless_missing(job.station.client.tuples(&select).await)?.into_iter().collect())
}

impl<'a> SimulationPass<'a> {
    pub async fn begin(job: &'a Simulate) -> Result<Self> {
        let Simulate { station, spec, .. } = job;
        let (published, stored) = tokio::try_join!(
            store::published(&station.client, &spec.season),
            station.frontier.load_untimed()
        )?;
        let reason = if published.definition.is_empty() {
            Some(Reason::FirstVisit)
        } else if published.definition != job.definition {
            Some(Reason::ChangedDefinition)
        } else {
            (stored.get(RESTATED)? == Some(published.run)).then_some(Reason::Restated)
        };
        let run =
            if reason.is_some() { published.successor(&job.definition) } else { published.clone() };
        let whole = if reason.is_some() { whole_games(job, &run).await? } else { BTreeMap::new() };
        let games = job.scopes.iter().filter(|scope| *scope != SEASON);
        let slice = |id: &str, due| Slice {
            id: id.to_owned(),
            rows: spec.worlds.into(),
            due,
            ..Slice::default()
        };
        let mut slices: Vec<_> =
            games.map(|game| slice(game, reason.filter(|_| !whole.contains_key(game)))).collect();
        let is_ready = slices.iter().all(|slice| slice.due.is_none());
        slices.push(slice(PUBLICATION, reason.filter(|_| is_ready)));
        let policy = Policy::new(spec.worlds.into(), spec.worlds.into());
        let survey = Survey { slices, now: stored.now, policy, work: Work::default() };
        Ok(Self {
            job,
            survey,
            published,
            run,
            has_tables: OnceCell::new(),
            has_played: AtomicBool::new(false),
        })
    }

    /// Replaces whatever an earlier attempt left of the scope.
    async fn store(&self, scope: &str, work: &mut Work) -> Result<()> {
        let (Simulate { station, spec, .. }, started) = (self.job, Instant::now());
        let Product { outcomes, plays } =
            produce::scope(self.job, &self.run, scope, spec.plays).await?;
        let (rows, simulated) = (outcomes.len() as u64, started.elapsed());
        let body = store::encode(&spec.season, &self.run, scope, spec.worlds, plays, outcomes);

        let client = station.client.in_turn(&format!("{}-{scope}", self.run.run)).await?;
        let own = format!(
            "{} AND game_id = {}",
            store::of_run(&spec.season, Some(self.run.run)),
            literal(scope)
        );
        store::remove(&station.client, OUTCOMES, &own).await?;
        client.upload(&format!("INSERT INTO {OUTCOMES}"), "RowBinary", body).await?;
        work.rows_written += rows + plays;
        let phase = if scope == SEASON { "ms_on_the_season" } else { "ms_simulating" };
        for (phase, time) in [(phase, simulated), ("ms_writing", started.elapsed() - simulated)] {
            *work.counts.entry(phase).or_default() += time.as_millis() as u64;
        }
        Ok(())
    }

    async fn publish(&self, work: &mut Work) -> Result<()> {
        let Simulate { station, spec, scopes, .. } = self.job;
        if scopes.iter().any(|scope| scope == SEASON) {
            self.store(SEASON, work).await?;
        }
        let (client, started, own) =
            (&station.client, Instant::now(), store::of_run(&spec.season, Some(self.run.run)));
        let mut whole = whole_games(self.job, &self.run).await?;
        if spec.plays {
            let select = format!(
                "SELECT toString(game_id), count() FROM {PLAYS} WHERE run = {} GROUP BY game_id",
                self.run.run
            );
            let stored = BTreeMap::from_iter(client.tuples::<(String, u64)>(&select).await?);
            if whole.iter().any(|(game, plays)| stored.get(game).unwrap_or(&0) != plays) {
                // Games share the plays' partitions, so one cannot be made again alone.
                store::remove(client, PLAYS, &own).await?;
                store::remove(client, OUTCOMES, &own).await?;
                whole.clear();
            }
        }
        if let Some(scope) = scopes.iter().find(|scope| !whole.contains_key(*scope)) {
            return Err(Error::failed(format!(
                "rows of {scope} are missing, so the run was not published; the next run makes them again"
            )));
        }
        store::publish(client, &spec.season, &self.run).await?;
        self.remove_other_runs().await?;
        work.counts.insert("ms_checking_and_publishing", started.elapsed().as_millis() as u64);
        work.tables.insert("summary", self.summary().await?);
        Ok(())
    }

    /// Asks the outcomes first, since looking through the plays takes long.
    async fn remove_other_runs(&self) -> Result<()> {
        let (client, season) = (&self.job.station.client, literal(&self.job.spec.season));
        let others = format!("season_id = {season} AND run != {}", self.run.run);
        if !client
            .column::<u32>(&format!("SELECT run FROM {OUTCOMES} WHERE {others} LIMIT 1"))
            .await?
            .is_empty()
        {
            store::remove(client, PLAYS, &others).await?;
            store::remove(client, OUTCOMES, &others).await?;
        }
        Ok(())
    }

    async fn summary(&self) -> Result<Rows> {
        let Simulate { station, spec, opened, .. } = self.job;
        let select = format!(
            "SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND database = currentDatabase() \
             AND table IN ('{OUTCOMES}', '{PLAYS}') AND startsWith(partition, '({},')",
            self.run.run
        );
        let bytes =
            station.client.tuple::<(u64,)>(&select).await.ok().map(|(bytes,)| bytes.to_string());
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let kilobytes = status
            .split("VmHWM:")
            .nth(1)
            .and_then(|rest| rest.split_whitespace().next()?.parse::<u64>().ok());
        let cost = spec
            .hourly_price
            .map(|price| format!("{:.4}", price * opened.elapsed().as_secs_f64() / 3600.0));
        let cells = [
            ("bytes_stored", bytes),
            ("peak_memory_bytes", kilobytes.map(|size| (size * 1024).to_string())),
            ("cost", cost),
        ];
        let (columns, row): (Vec<_>, _) = cells
            .into_iter()
            .filter(|cell| cell.1.is_some())
            .map(|(name, value)| (name.to_owned(), value))
            .unzip();
        Ok(Rows { columns, rows: vec![row] })
    }

    /// The outcomes of a scope that are not stored as they come out now, and how many it has.
    async fn differences(&self, scope: &str) -> Result<(Vec<String>, u64)> {
        let Simulate { station, spec, .. } = self.job;
        let Product { outcomes, .. } =
            produce::scope(self.job, &self.published, scope, false).await?;
        let (run, game) = (Some(self.published.run), format!("game_id = {}", literal(scope)));
        let stored =
            unless_missing(store::read_where(&station.client, &spec.season, run, &game).await)?;
        let stored = BTreeMap::from_iter(stored.into_iter().map(|row| (row.outcome, row.values)));
        let count = outcomes.len() as u64;
        let differing = outcomes.filter(|(id, values)| stored.get(id) != Some(values));
        Ok((differing.map(|(id, _)| id).collect(), count))
    }
}

#[async_trait]
impl Pass for SimulationPass<'_> {
    fn survey(&self) -> &Survey {
        &self.survey
    }

    async fn advice(&self) -> Result<Vec<String>> {
        let is_due = self.survey.slices.iter().any(|slice| slice.due.is_some());
        Ok(Vec::from_iter(if is_due {
            Some(produce::disk_estimate(self.job).await?)
        } else {
            None
        }))
    }

    async fn statements(&self, _: usize) -> Result<Vec<String>> {
        Ok(vec![format!("INSERT INTO {OUTCOMES} FORMAT RowBinary")])
    }

    async fn work(&self, batch: &Batch) -> Result<Work> {
        let (station, mut work) = (&self.job.station, Work::default());
        station.lock.ensure().await?;
        let columns = produce::play_columns(self.job);
        self.has_tables
            .get_or_try_init(|| {
                store::create(&station.client, self.job.spec.worlds, columns.as_deref())
            })
            .await?;
        for at in batch.positions() {
            let Slice { id, rows, .. } = &self.survey.slices[at];
            if at + 1 == self.survey.slices.len() {
                self.publish(&mut work).await?;
            } else {
                self.has_played.store(true, Relaxed);
                self.store(id, &mut work).await?;
            }
            work.slices.push(Worked {
                slice: at,
                rows_covered: *rows,
                wrote: true,
                left: Some(Leftover::default()),
            });
        }
        Ok(work)
    }

    /// A run that was killed just after it published has left the one before.
    async fn finish(&self) -> Result<bool> {
        if self.run.run == self.published.run {
            self.remove_other_runs().await?;
        }
        Ok(self.has_played.load(Relaxed))
    }

    async fn verify(&self, slices: &[usize]) -> Result<Verdict> {
        let mut verdict = Verdict::default();
        verdict.differences.columns = vec!["game".to_owned(), "outcome".to_owned()];
        for &at in slices {
            let scope = if at + 1 == self.survey.slices.len() {
                SEASON
            } else {
                &self.survey.slices[at].id
            };
            if self.job.scopes.iter().any(|known| known == scope) {
                let (differing, checked) = self.differences(scope).await?;
                verdict.rows_checked += checked;
                verdict.rows_differing += differing.len() as u64;
                verdict
                    .differences
                    .rows
                    .extend(differing.into_iter().map(|id| vec![Some(scope.to_owned()), Some(id)]));
            }
        }
        Ok(verdict)
    }

    /// A run is published whole, so any range means all of it.
    async fn restate(&self, slices: &[usize]) -> Result<()> {
        self.job
            .station
            .frontier
            .save(slices.first().map(|_| (RESTATED, self.published.run)), None)
            .await
    }
}
