//! What a model must answer.

use std::ops::Range;

use crate::{PlayColumn, Plays};

/// Worlds are simulated this many at a time, so that their tallies stay in the processor's cache.
pub const BLOCK: usize = 256;

/// One outcome in each world of a block. Values past the last world are ignored.
pub type Block = [i16; BLOCK];

/// A season of games. `worlds` is never longer than a [`BLOCK`], and `emit` takes an outcome's
/// position and its values. What a world gives must depend only on the seed, the world and the game.
pub trait Model: Send + Sync {
    /// Changes whenever the same seed could give other results.
    fn identity(&self) -> String;

    fn games(&self) -> Vec<String>;

    fn outcomes(&self, game: usize) -> Vec<String>;

    fn play_columns(&self) -> Vec<PlayColumn> {
        Vec::new()
    }

    fn play(
        &self,
        game: usize,
        seed: u64,
        worlds: Range<u32>,
        plays: Option<&mut Plays>,
        emit: &mut dyn FnMut(usize, &Block),
    );

    fn season_outcomes(&self) -> Vec<String> {
        Vec::new()
    }

    /// The season is worked out from tallies, each a sum of stored game outcomes. These are the
    /// game's outcomes that count, each with the tally that it is added to.
    fn feeds(&self, _game: usize) -> Vec<(usize, usize)> {
        Vec::new()
    }

    /// `tallies` has each tally's values in these worlds.
    fn season(
        &self,
        _seed: u64,
        _worlds: Range<u32>,
        _tallies: &[&[i16]],
        _emit: &mut dyn FnMut(usize, &Block),
    ) {
    }
}

/// SplitMix64, started from a key, so that any world's game can be played alone.
pub struct Dice(u64);

impl Dice {
    pub fn new(seed: u64, world: u32, game: u32) -> Self {
        let place = u64::from(world) << 32 | u64::from(game);
        Self(Self(Self(seed).roll() ^ place).roll())
    }

    #[inline]
    pub fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// From 0 to `count - 1`.
    #[inline]
    pub fn below(&mut self, count: i32) -> i32 {
        (((self.roll() >> 32) * count as u64) >> 32) as i32
    }

    #[inline]
    pub fn percent(&mut self, chance: i32) -> bool {
        self.below(100) < chance
    }
}
