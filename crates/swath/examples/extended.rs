//! swath with one more kind of job, `optimize`, and one more model, `coins`.

use std::ops::Range;
use std::process::ExitCode;
use std::sync::Arc;

use async_trait::async_trait;
use swath_clickhouse::kind::{Kind, Spec, define};
use swath_clickhouse::sql::literal;
use swath_clickhouse::station::Station;
use swath_core::Result;
use swath_core::job::{Access, Batch, Inquiry, Pass, Policy, Role, Survey};
use swath_core::report::{Leftover, Verdict, Work, Worked};
use swath_core::slice::{Reason, Slice};
use swath_worlds::{Block, Dice, Model, Plays};

fn main() -> ExitCode {
    swath::command(swath::Additions {
        kinds: vec![("optimize", |posting, source| Ok(define(posting, source.keys::<Keys>()?)))],
        models: vec![("coins", |_league| Ok(Arc::new(Coins)))],
    })
}

/// Merges each partition of a table into one part.
#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Keys {
    table: String,
}

struct Optimize(Station);

struct OptimizePass<'a>(&'a Station, Survey);

#[async_trait]
impl Spec for Keys {
    const ROLE: Role = Role::Edits;

    fn table(&self) -> &str {
        &self.table
    }

    async fn open(&self, station: Station) -> Result<Box<dyn Kind>> {
        station.load_table().await?;
        Ok(Box::new(Optimize(station)))
    }
}

#[async_trait]
impl Kind for Optimize {
    fn station(&self) -> &Station {
        &self.0
    }

    fn reads(&self) -> Vec<Access> {
        vec![Access::whole(&self.0.table)]
    }

    async fn survey<'a>(&'a self, _: Inquiry<'_>) -> Result<Box<dyn Pass + 'a>> {
        let Station { client, table, frontier, .. } = &self.0;
        let select = format!(
            "SELECT partition_id, sum(rows), count() FROM system.parts WHERE active AND {} GROUP BY 1",
            table.filter("table")
        );
        let slice = |(id, rows, parts): (String, u64, u64)| Slice {
            id,
            rows,
            due: (parts > 1).then_some(Reason::NewRows),
            ..Slice::default()
        };
        let slices = client.tuples(&select).await?.into_iter().map(slice).collect();
        let (now, policy) =
            (frontier.load_untimed().await?.now, Policy::new(10_000_000, 1_000_000));
        Ok(Box::new(OptimizePass(&self.0, Survey { slices, now, policy, work: Work::default() })))
    }
}

#[async_trait]
impl Pass for OptimizePass<'_> {
    fn survey(&self) -> &Survey {
        &self.1
    }

    async fn statements(&self, slice: usize) -> Result<Vec<String>> {
        let id = literal(&self.1.slices[slice].id);
        Ok(vec![format!("OPTIMIZE TABLE {} PARTITION ID {id} FINAL", self.0.table.sql())])
    }

    async fn work(&self, batch: &Batch) -> Result<Work> {
        let mut work = Work::default();
        for slice in batch.positions() {
            self.0.client.execute(&self.statements(slice).await?[0]).await?;
            let (rows_covered, left) = (self.1.slices[slice].rows, Some(Leftover::default()));
            work.slices.push(Worked { slice, rows_covered, wrote: true, left });
        }
        Ok(work)
    }

    async fn verify(&self, slices: &[usize]) -> Result<Verdict> {
        let slices = || slices.iter().map(|&at| &self.1.slices[at]);
        let rows_differing =
            slices().filter(|slice| slice.due.is_some()).map(|slice| slice.rows).sum();
        Ok(Verdict {
            rows_checked: slices().map(|slice| slice.rows).sum(),
            rows_differing,
            ..Verdict::default()
        })
    }
}

/// One game of ten tosses.
struct Coins;

impl Model for Coins {
    fn identity(&self) -> String {
        "coins 1".to_owned()
    }

    fn games(&self) -> Vec<String> {
        vec!["TOSS".to_owned()]
    }

    fn outcomes(&self, _game: usize) -> Vec<String> {
        vec!["HEADS".to_owned()]
    }

    fn play(
        &self,
        game: usize,
        seed: u64,
        worlds: Range<u32>,
        _: Option<&mut Plays>,
        emit: &mut dyn FnMut(usize, &Block),
    ) {
        let heads = |at: usize| {
            (Dice::new(seed, worlds.start + at as u32, game as u32).roll() % 1024).count_ones()
                as i16
        };
        emit(0, &std::array::from_fn(heads));
    }
}
