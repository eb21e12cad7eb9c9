//! Works out one scope's outcomes: a game's, or the season's.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use swath_clickhouse::connection::Upload;
use swath_core::{Error, Result};

use crate::job::{Engine, Simulate};
use crate::planes::Values;
use crate::simulator::{self, CHUNK, CORES, Outcomes, on_a_core, ranges};
use crate::store::{self, PLAYS, Run, SEASON};
use crate::{BLOCK, Model, PlayColumn};

/// What a play takes on disk, at most.
const PLAY_BYTES: u64 = 20;

pub struct Product {
    pub outcomes: Outcomes,
    pub plays: u64,
}

pub fn play_columns(job: &Simulate) -> Option<Vec<PlayColumn>> {
    match &job.spec.engine {
        Engine::Model(model) if job.spec.plays => Some(model.play_columns()),
        _ => None,
    }
}

pub async fn scope(job: &Simulate, run: &Run, scope: &str, stores_plays: bool) -> Result<Product> {
    match &job.spec.engine {
        Engine::Command(command) => Ok(Product {
            outcomes: command.simulate(scope, job.spec.worlds, job.spec.seed).await?,
            plays: 0,
        }),
        Engine::Model(model) if scope == SEASON => season(job, model, run).await,
        Engine::Model(model) => game(job, model, run, scope, stores_plays).await,
    }
}

async fn game(
    job: &Simulate,
    model: &Arc<dyn Model>,
    run: &Run,
    id: &str,
    stores_plays: bool,
) -> Result<Product> {
    let (spec, game) = (&job.spec, job.scopes.iter().take_while(|scope| *scope != id).count());
    let outcomes = Arc::new(model.outcomes(game));
    let chunks = ranges(0..spec.worlds, CHUNK).map(|worlds| {
        let (model, outcomes, seed, run) =
            (Arc::clone(model), Arc::clone(&outcomes), spec.seed, run.run);
        let (season, id, token) =
            (spec.season.clone(), id.to_owned(), format!("{run} {id} {}", worlds.start));
        async move {
            let simulate = move || {
                let (packers, block) =
                    simulator::game(&*model, &outcomes, (game, seed), worlds, stores_plays);
                let labels = [("season_id", &*season), ("game_id", &*id)];
                (
                    packers,
                    block.rows,
                    (block.rows > 0).then(|| block.encode(&model.play_columns(), run, labels)),
                )
            };
            let (packers, plays, body) = on_a_core(simulate).await?;
            if let Some(body) = body {
                // The token makes the server take a block only once, however often it is sent.
                let client = job.station.server.deduplicating(&job.station.client, &token);
                client
                    .upload(
                        &format!("INSERT INTO {PLAYS}"),
                        "Native",
                        Upload::made([body].into_iter()),
                    )
                    .await?;
            }
            Ok::<_, Error>((packers, plays))
        }
    });
    let chunks: Vec<_> =
        stream::iter(chunks.collect::<Vec<_>>()).buffered(*CORES).try_collect().await?;
    let plays = chunks.iter().map(|(_, plays)| plays).sum();
    let chunks = chunks.into_iter().map(|(packers, _)| packers).collect();
    Ok(Product { outcomes: simulator::join(&outcomes, chunks), plays })
}

/// Reads its input back from the stored games, so a resumed run takes the same path as any other.
async fn season(job: &Simulate, model: &Arc<dyn Model>, run: &Run) -> Result<Product> {
    let (spec, games) = (&job.spec, model.games());
    let count = (0..games.len())
        .flat_map(|game| model.feeds(game))
        .map(|(_, tally)| tally + 1)
        .max()
        .unwrap_or(0);
    let mut tallies = vec![vec![0i16; (spec.worlds as usize).next_multiple_of(8)]; count];
    let reads = games.iter().enumerate().map(|(game, id)| async move {
        let (outcomes, feeds) = (model.outcomes(game), model.feeds(game));
        let wanted: Vec<_> =
            feeds.iter().map(|(outcome, _)| (id.as_str(), outcomes[*outcome].as_str())).collect();
        let stored = store::read(&job.station.client, &spec.season, Some(run.run), &wanted).await?;
        let find = |&(outcome, tally): &(usize, usize)| match stored
            .iter()
            .find(|row| row.outcome == outcomes[outcome])
            .map(|row| &row.values)
        {
            Some(Values::Small(planes)) => Ok((planes.clone(), tally)),
            _ => Err(Error::failed(format!(
                "{id}.{} is missing, so the season cannot be worked out",
                outcomes[outcome]
            ))),
        };
        feeds.iter().map(find).collect::<Result<Vec<_>>>()
    });
    let mut reads = stream::iter(reads.collect::<Vec<_>>()).buffer_unordered(4);
    while let Some(fed) = reads.try_next().await? {
        fed.iter().for_each(|(planes, tally)| planes.add_to(0, &mut tallies[*tally]));
    }
    let (tallies, seed) = (Arc::new(tallies), spec.seed);
    let chunks = ranges(0..spec.worlds, CHUNK).map(|worlds| {
        let (model, tallies) = (Arc::clone(model), Arc::clone(&tallies));
        on_a_core(move || simulator::season(&*model, seed, worlds, &tallies))
    });
    let chunks = futures_util::future::try_join_all(chunks.collect::<Vec<_>>()).await?;
    Ok(Product { outcomes: simulator::join(&model.season_outcomes(), chunks), plays: 0 })
}

/// Scales up a sample of the first scope.
pub async fn disk_estimate(job: &Simulate) -> Result<String> {
    let (spec, sample) = (&job.spec, job.spec.worlds.min(4 * BLOCK as u32));
    let (outcomes, plays) = match &spec.engine {
        Engine::Command(command) => (command.simulate(&job.scopes[0], sample, spec.seed).await?, 0),
        Engine::Model(model) => {
            let outcomes = model.outcomes(0);
            let (packers, block) =
                simulator::game(&**model, &outcomes, (0, spec.seed), 0..sample, spec.plays);
            (simulator::join(&outcomes, vec![packers]), block.rows)
        }
    };
    let bytes = outcomes.map(|(_, values)| values.bytes() as u64).sum::<u64>() + plays * PLAY_BYTES;
    let megabytes =
        bytes * u64::from(spec.worlds) / u64::from(sample) * job.scopes.len() as u64 / 1_000_000;
    Ok(format!(
        "the run needs about {} MB of disk, or less once compressed",
        swath_core::text::grouped(megabytes + 1)
    ))
}
