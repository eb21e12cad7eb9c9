//! A game's 850 outcomes: 121 measures in each of 7 periods, then overtime and each side's win.

use std::sync::LazyLock;

use swath_worlds::{BLOCK, Block};

use crate::tally::*;

const PERIOD_NAMES: [&str; 7] = ["GAME", "HALF1", "HALF2", "Q1", "Q2", "Q3", "Q4"];

struct Measure {
    name: &'static str,
    /// `None` for both sides together.
    side: Option<usize>,
    player: Option<&'static str>,
    /// The counts that it sums; one may stand several times.
    counts: Vec<usize>,
}

static MEASURES: LazyLock<Vec<Measure>> = LazyLock::new(|| {
    let each = |count: usize, carriers: std::ops::Range<usize>| {
        Vec::from_iter(carriers.map(|carrier| count + carrier))
    };
    let shared = [
        ("POINTS", vec![POINTS]),
        ("TOUCHDOWNS", [each(SCORES, 0..SACKED), vec![RETURN_SCORES]].concat()),
        ("PLAYS", each(TRIES, 0..SACKED + 1)),
        ("TURNOVERS", vec![FUMBLES, INTERCEPTIONS]),
        ("PUNTS", vec![PUNTS]),
    ];
    let of_teams = [
        ("FIRST_DOWNS", vec![FIRST_DOWNS]),
        ("TOTAL_YARDS", each(YARDS, 0..SACKED + 1)),
        ("NET_PASSING_YARDS", each(YARDS, RECEIVERS.start..SACKED + 1)),
        ("RUSHING_YARDS", each(YARDS, RUNNERS)),
        ("RUSH_ATTEMPTS", each(TRIES, RUNNERS)),
        ("SACKS_TAKEN", vec![TRIES + SACKED]),
        ("FUMBLES_LOST", vec![FUMBLES]),
        ("PENALTIES", vec![PENALTIES]),
        ("PENALTY_YARDS", vec![PENALTY_YARDS]),
        ("FIELD_GOAL_ATTEMPTS", vec![KICKS]),
        ("THIRD_DOWNS", vec![THIRD_DOWNS]),
        ("THIRD_DOWN_CONVERSIONS", vec![THIRD_DOWNS_MADE]),
    ];
    let passing = [
        ("PASS_ATTEMPTS", TRIES),
        ("COMPLETIONS", CATCHES),
        ("PASSING_YARDS", YARDS),
        ("PASSING_TOUCHDOWNS", SCORES),
    ];
    let mut of_players =
        Vec::from(passing.map(|(name, count)| (name, "QB1", each(count, RECEIVERS))));
    of_players.extend([
        ("INTERCEPTIONS", "QB1", vec![INTERCEPTIONS]),
        ("FIELD_GOALS", "K1", vec![KICKS_MADE]),
        ("EXTRA_POINTS", "K1", vec![EXTRA_POINTS]),
        ("KICKING_POINTS", "K1", vec![KICKS_MADE, KICKS_MADE, KICKS_MADE, EXTRA_POINTS]),
    ]);
    let rushing =
        [("RUSH_ATTEMPTS", TRIES), ("RUSHING_YARDS", YARDS), ("RUSHING_TOUCHDOWNS", SCORES)];
    let receiving = [
        ("TARGETS", TRIES),
        ("RECEPTIONS", CATCHES),
        ("RECEIVING_YARDS", YARDS),
        ("RECEIVING_TOUCHDOWNS", SCORES),
    ];
    for (carriers, measures) in [(RUNNERS, &rushing[..]), (RECEIVERS, &receiving)] {
        of_players.extend(carriers.flat_map(|at| {
            measures.iter().map(move |&(name, count)| (name, CARRIERS[at], vec![count + at]))
        }));
    }
    let mut measures = Vec::from(shared.clone().map(|(name, counts)| Measure {
        name,
        side: None,
        player: None,
        counts,
    }));
    for side in [Some(0), Some(1)] {
        measures.extend(shared.iter().chain(&of_teams).cloned().map(|(name, counts)| Measure {
            name,
            side,
            player: None,
            counts,
        }));
        measures.extend(of_players.iter().cloned().map(|(name, player, counts)| Measure {
            name,
            side,
            player: Some(player),
            counts,
        }));
    }
    measures
});

pub fn of_game(teams: [&str; 2]) -> Vec<String> {
    let by_period = MEASURES.iter().flat_map(|Measure { name, side, player, .. }| {
        let (team, player) = (
            side.map_or("TOTAL", |side| teams[side]),
            player.map_or_default(|player| format!("_{player}")),
        );
        PERIOD_NAMES.map(|period| format!("{name}_{period}_{team}{player}"))
    });
    let results = ["OVERTIME_GAME_TOTAL".to_owned()]
        .into_iter()
        .chain(teams.map(|team| format!("WINS_GAME_{team}")));
    by_period.chain(results).collect()
}

/// The position of a side's or its player's measure over the whole game.
pub fn position(name: &str, side: usize, player: Option<&str>) -> usize {
    let at = MEASURES.iter().position(|measure| {
        measure.name == name && measure.side == Some(side) && measure.player == player
    });
    at.expect("the season names only measures that exist") * PERIOD_NAMES.len()
}

fn sum<'a>(blocks: impl IntoIterator<Item = &'a Block>) -> Block {
    let mut sum = [0; BLOCK];
    blocks
        .into_iter()
        .for_each(|block| sum.iter_mut().zip(block).for_each(|(sum, value)| *sum += value));
    sum
}

pub fn emit(tallies: &Tallies, emit: &mut dyn FnMut(usize, &Block)) {
    for (at, Measure { side, counts, .. }) in MEASURES.iter().enumerate() {
        let sides = side.map_or(0..2, |side| side..side + 1);
        let [q1, q2, q3, q4, overtime]: [Block; PERIODS] = std::array::from_fn(|period| {
            sum(sides
                .clone()
                .flat_map(|side| counts.iter().map(move |count| tallies.get(period, side, *count))))
        });
        let (first, second) = (sum([&q1, &q2]), sum([&q3, &q4]));
        for (period, values) in
            [&sum([&first, &second, &overtime]), &first, &second, &q1, &q2, &q3, &q4]
                .into_iter()
                .enumerate()
        {
            emit(at * PERIOD_NAMES.len() + period, values);
        }
    }
    let points =
        [0, 1].map(|side| sum((0..PERIODS).map(|period| tallies.get(period, side, POINTS))));
    let results = MEASURES.len() * PERIOD_NAMES.len();
    emit(results, tallies.get(PERIODS - 1, 0, OVERTIMES));
    for side in 0..2 {
        emit(
            results + 1 + side,
            &std::array::from_fn(|world| (points[side][world] > points[side ^ 1][world]).into()),
        );
    }
}
