//! A season's 54 outcomes for each team: its standing, its players' totals, and their milestones.

use std::ops::Range;
use std::sync::LazyLock;

use swath_worlds::{BLOCK, Block, Dice};

use crate::league::League;
use crate::outcomes::position;
use crate::standings::{MEASURES, Structure};

/// No scheduled game has this number.
const PLAYOFF_DICE: u32 = u32::MAX;

/// Each measure and player.
static TOTALS: LazyLock<Vec<(&str, &str)>> = LazyLock::new(|| {
    let groups: [(&[&str], &[&str]); 4] = [
        (&["PASSING_YARDS", "PASSING_TOUCHDOWNS", "INTERCEPTIONS"], &["QB1"]),
        (&["RUSHING_YARDS", "RUSHING_TOUCHDOWNS"], &["QB1", "RB1", "RB2"]),
        (
            &["RECEPTIONS", "RECEIVING_YARDS", "RECEIVING_TOUCHDOWNS"],
            &["RB1", "WR1", "WR2", "WR3", "TE1"],
        ),
        (&["KICKING_POINTS"], &["K1"]),
    ];
    groups
        .iter()
        .flat_map(|(measures, players)| {
            measures.iter().flat_map(|measure| players.iter().map(|player| (*measure, *player)))
        })
        .collect()
});

const MILESTONES: [(&str, &str, i16); 9] = [
    ("PASSING_YARDS", "QB1", 4250),
    ("PASSING_TOUCHDOWNS", "QB1", 30),
    ("RUSHING_YARDS", "RB1", 1250),
    ("RUSHING_TOUCHDOWNS", "RB1", 10),
    ("RECEIVING_YARDS", "WR1", 1000),
    ("RECEPTIONS", "WR1", 100),
    ("RECEIVING_YARDS", "WR2", 750),
    ("RECEIVING_YARDS", "TE1", 750),
    ("KICKING_POINTS", "K1", 130),
];

pub fn outcomes(league: &League) -> Vec<String> {
    let of_team = |team: &String| {
        let standing = MEASURES.map(|name| format!("{name}_SEASON_{team}"));
        let totals = TOTALS.iter().map(|(name, player)| format!("{name}_SEASON_{team}_{player}"));
        let milestones = MILESTONES
            .map(|(name, player, mark)| format!("REACHES_{mark}_{name}_SEASON_{team}_{player}"));
        standing.into_iter().chain(totals).chain(milestones).collect::<Vec<_>>()
    };
    league.teams.iter().flat_map(|team| of_team(&team.name)).collect()
}

/// The tallies are each game's two scores, then each team's totals.
fn total_at(league: &League, team: usize, total: usize) -> usize {
    league.games.len() * 2 + team * TOTALS.len() + total
}

pub fn feeds(league: &League, game: usize) -> Vec<(usize, usize)> {
    let of_side = |side: usize| {
        let totals = TOTALS.iter().enumerate();
        let totals = totals.map(move |(at, (name, player))| {
            (
                position(name, side, Some(player)),
                total_at(league, league.games[game].teams[side], at),
            )
        });
        totals.chain([(position("POINTS", side, None), game * 2 + side)])
    };
    (0..2).flat_map(of_side).collect()
}

pub fn emit(
    league: &League,
    seed: u64,
    worlds: Range<u32>,
    tallies: &[&[i16]],
    emit: &mut dyn FnMut(usize, &Block),
) {
    let structure = Structure::new(league);
    let settle = |(column, world): (usize, u32)| {
        let scores: Vec<_> = (0..league.games.len())
            .map(|game| [0, 1].map(|side| tallies[game * 2 + side][column]))
            .collect();
        structure.settle(&scores, Dice::new(seed, world, PLAYOFF_DICE))
    };
    let standings: Vec<_> = worlds.enumerate().map(settle).collect();
    let mut positions = 0..;
    let mut next = |value: &dyn Fn(usize) -> i16| {
        let values: [i16; BLOCK] =
            std::array::from_fn(|column| if column < standings.len() { value(column) } else { 0 });
        emit(positions.next().unwrap_or_default(), &values);
    };
    for team in 0..league.teams.len() {
        (0..MEASURES.len()).for_each(|measure| next(&|column| standings[column][team][measure]));
        (0..TOTALS.len())
            .for_each(|total| next(&|column| tallies[total_at(league, team, total)][column]));
        for (name, player, mark) in MILESTONES {
            let total = TOTALS.iter().take_while(|total| **total != (name, player)).count();
            next(&|column| (tallies[total_at(league, team, total)][column] >= mark).into());
        }
    }
}
