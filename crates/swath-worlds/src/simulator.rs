//! Runs a built-in model on every core, a chunk of worlds at a time.

use std::ops::Range;
use std::sync::LazyLock;

use swath_core::{Error, Result};
use tokio::sync::Semaphore;

use crate::planes::{Packer, Values};
use crate::plays::NativeBlock;
use crate::{BLOCK, Block, Model, Plays};

/// Also the worlds in a partition of the plays. Fixed, so that a resumed run sends the same blocks.
pub const CHUNK: u32 = 4096;

/// A scope's outcomes, in the order of their names.
pub type Outcomes = Box<dyn ExactSizeIterator<Item = (String, Values)> + Send>;

pub static CORES: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));
static THREADS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(*CORES));

pub fn ranges(worlds: Range<u32>, size: u32) -> impl Iterator<Item = Range<u32>> {
    worlds.clone().step_by(size as usize).map(move |first| first..worlds.end.min(first + size))
}

pub async fn on_a_core<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let _core = THREADS.acquire().await;
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Error::failed(format!("the model failed: {error}")))
}

fn pack(
    outcomes: &[String],
    worlds: Range<u32>,
    mut simulate: impl FnMut(Range<u32>, &mut dyn FnMut(usize, &Block)),
) -> Vec<Packer> {
    let mut packers: Vec<_> = outcomes.iter().map(|_| Packer::default()).collect();
    for block in ranges(worlds, BLOCK as u32) {
        simulate(block.clone(), &mut |outcome, values| packers[outcome].push(values, block.len()));
    }
    packers
}

pub fn game(
    model: &dyn Model,
    outcomes: &[String],
    (game, seed): (usize, u64),
    worlds: Range<u32>,
    with_plays: bool,
) -> (Vec<Packer>, NativeBlock) {
    let (mut plays, mut block, columns) =
        (Plays::default(), NativeBlock::default(), model.play_columns());
    let packers = pack(outcomes, worlds, |worlds, emit| {
        model.play(game, seed, worlds, with_plays.then_some(&mut plays), emit);
        plays.drain_into(&mut block, &columns);
    });
    (packers, block)
}

pub fn season(
    model: &dyn Model,
    seed: u64,
    worlds: Range<u32>,
    tallies: &[Vec<i16>],
) -> Vec<Packer> {
    pack(&model.season_outcomes(), worlds, |worlds, emit| {
        let own: Vec<_> = tallies
            .iter()
            .map(|tally| &tally[worlds.start as usize..worlds.end as usize])
            .collect();
        model.season(seed, worlds, &own, emit);
    })
}

/// Joins each outcome's chunks only when it is asked for, while they fit the processor's cache.
pub fn join(names: &[String], chunks: Vec<Vec<Packer>>) -> Outcomes {
    let mut sorted: Vec<_> = names.iter().cloned().zip(0..).collect();
    sorted.sort_unstable();
    Box::new(sorted.into_iter().map(move |(name, at)| {
        let runs = Vec::from_iter(chunks.iter().map(|chunk| &chunk[at]));
        (name, Values::Small(Packer::join(&runs)))
    }))
}
