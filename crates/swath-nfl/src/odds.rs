//! What a snap can bring, as tables that one roll of the dice indexes. They are built with plain
//! arithmetic only, which gives the same bits on every processor.

use std::sync::OnceLock;

pub const RESULTS: usize = 1024;
/// Offenses are graded in steps of half a point a game.
const GRADES: usize = 129;

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Snap {
    Run,
    Completion,
    Incompletion,
    Sack,
    Fumble,
    Interception,
    OffensivePenalty,
    DefensivePenalty,
}

#[derive(Clone, Copy)]
pub struct Result {
    pub snap: Snap,
    pub yards: i8,
}

/// Runs, then passes.
pub struct Odds(pub [[Result; RESULTS]; 2]);

/// Yards at each share of the plays, with straight lines between.
const RUNS: &[(f64, f64)] = &[
    (0.0, -5.0),
    (0.03, -2.4),
    (0.18, 0.5),
    (0.5, 3.2),
    (0.75, 5.7),
    (0.89, 9.8),
    (0.97, 18.0),
    (0.994, 34.0),
    (1.0, 75.0),
];
const CATCHES: &[(f64, f64)] = &[
    (0.0, -4.0),
    (0.05, 1.0),
    (0.25, 5.0),
    (0.5, 8.8),
    (0.75, 14.8),
    (0.9, 23.0),
    (0.97, 37.0),
    (0.994, 57.0),
    (1.0, 85.0),
];
const SACKS: &[(f64, f64)] = &[(0.0, -13.0), (0.5, -7.0), (1.0, -1.0)];
const THROWS: &[(f64, f64)] = &[(0.0, 3.0), (0.6, 14.0), (1.0, 45.0)];
const LOSSES: &[(f64, f64)] = &[(0.0, -10.0), (0.42, -10.0), (0.421, -5.0), (1.0, -5.0)];
const GIFTS: &[(f64, f64)] = &[(0.0, 5.0), (0.55, 5.0), (0.551, 15.0), (0.9, 15.0), (1.0, 35.0)];
const NONE: &[(f64, f64)] = &[(0.0, 0.0), (1.0, 0.0)];

impl Odds {
    /// For an offense that is `edge` points a game better than the defense that it faces.
    pub fn of(edge: f64) -> &'static Self {
        static TABLES: [OnceLock<Odds>; GRADES] = [const { OnceLock::new() }; GRADES];
        let grade = ((edge * 2.0).round() + (GRADES / 2) as f64).clamp(0.0, (GRADES - 1) as f64);
        TABLES[grade as usize].get_or_init(|| Self::new((grade - (GRADES / 2) as f64) / 2.0))
    }

    fn new(edge: f64) -> Self {
        let (better, worse) = (1.0 + edge * 0.011, 1.0 - edge * 0.015);
        let flags = [
            (Snap::OffensivePenalty, 0.048, LOSSES, 1.0),
            (Snap::DefensivePenalty, 0.038, GIFTS, 1.0),
        ];
        let runs = [(Snap::Fumble, 0.0155 * worse, RUNS, 0.5)];
        let passes = [
            (Snap::Sack, 0.061 * worse, SACKS, 1.0),
            (Snap::Interception, 0.0195 * worse, THROWS, 1.0),
            (Snap::Incompletion, 0.2815 * worse, NONE, 1.0),
        ];
        Self([
            table(&[&flags[..], &runs].concat(), (Snap::Run, 0.0, RUNS, 1.04 * better)),
            table(&[&flags[..], &passes].concat(), (Snap::Completion, 0.0, CATCHES, 1.0 * better)),
        ])
    }
}

/// A kind of snap, its share, its yards, and a factor for those.
type Share = (Snap, f64, &'static [(f64, f64)], f64);

fn table(shares: &[Share], rest: Share) -> [Result; RESULTS] {
    let mut results = Vec::new();
    for (at, &(snap, share, curve, factor)) in shares.iter().chain([&rest]).enumerate() {
        let count = if at < shares.len() {
            (share * RESULTS as f64).round() as usize
        } else {
            RESULTS - results.len()
        };
        results.extend((0..count).map(|step| {
            let place = (step as f64 + 0.5) / count as f64;
            let line =
                curve.windows(2).find(|line| place <= line[1].0).expect("every curve ends at 1");
            let yards =
                line[0].1 + (line[1].1 - line[0].1) * (place - line[0].0) / (line[1].0 - line[0].0);
            Result { snap, yards: (yards * factor).round().min(99.0) as i8 }
        }));
    }
    std::array::from_fn(|at| results[at])
}
