//! The counts that plays add to. Every outcome is a sum of these.

use swath_worlds::{BLOCK, Block};

/// Who a snap went to: three runners, six receivers, and nobody, for a sack.
pub const CARRIERS: [&str; 10] =
    ["QB1", "RB1", "RB2", "RB1", "RB2", "WR1", "WR2", "WR3", "TE1", "QB1"];
pub const RUNNERS: std::ops::Range<usize> = 0..3;
pub const RECEIVERS: std::ops::Range<usize> = 3..9;
pub const SACKED: usize = 9;

// Each of these four is followed by one count for each carrier.
pub const TRIES: usize = 0;
pub const CATCHES: usize = 10;
pub const YARDS: usize = 20;
pub const SCORES: usize = 30;
pub const POINTS: usize = 40;
pub const RETURN_SCORES: usize = 41;
pub const FIRST_DOWNS: usize = 42;
pub const THIRD_DOWNS: usize = 43;
pub const THIRD_DOWNS_MADE: usize = 44;
pub const FUMBLES: usize = 45;
pub const INTERCEPTIONS: usize = 46;
pub const PENALTIES: usize = 47;
pub const PENALTY_YARDS: usize = 48;
pub const PUNTS: usize = 49;
pub const KICKS: usize = 50;
pub const KICKS_MADE: usize = 51;
pub const EXTRA_POINTS: usize = 52;
pub const OVERTIMES: usize = 53;
const COUNTS: usize = 64;

/// Four quarters, then overtime.
pub const PERIODS: usize = 5;
/// The padding keeps the counts from all falling into the same few sets of the cache.
type Row = [i16; BLOCK + 32];

/// By period, side and count, then by world.
pub struct Tallies(Box<[[Row; COUNTS]; PERIODS * 2]>);

/// One world's column.
pub struct Sheet<'a> {
    tallies: &'a mut Tallies,
    column: u8,
}

impl Tallies {
    pub fn new() -> Self {
        let rows = vec![[[0; BLOCK + 32]; COUNTS]; PERIODS * 2].into_boxed_slice();
        Self(rows.try_into().expect("the length is right"))
    }

    pub fn sheet(&mut self, column: usize) -> Sheet<'_> {
        Sheet { tallies: self, column: column as u8 }
    }

    pub fn get(&self, period: usize, side: usize, count: usize) -> &Block {
        self.0[period * 2 + side][count].first_chunk().expect("a row is longer than a block")
    }
}

pub trait Scorer {
    fn add(&mut self, period: usize, side: usize, count: usize, amount: i32);
}

impl Scorer for Sheet<'_> {
    #[inline(always)]
    fn add(&mut self, period: usize, side: usize, count: usize, amount: i32) {
        self.tallies.0[period * 2 + side][count % COUNTS][usize::from(self.column)] +=
            amount as i16;
    }
}

/// For a playoff game, of which only the winner counts.
impl Scorer for () {
    fn add(&mut self, _: usize, _: usize, _: usize, _: i32) {}
}
