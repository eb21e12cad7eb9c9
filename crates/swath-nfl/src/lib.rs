//! A play-by-play model of American football. It knows no database.

mod game;
mod league;
mod odds;
mod outcomes;
mod season;
mod standings;
mod tally;

use std::ops::Range;
use std::sync::Arc;

use swath_core::Result;
use swath_worlds::{Block, Dice, Model, PlayColumn, Plays};

use self::game::Game;
use self::league::League;
use self::tally::Tallies;

/// Raised whenever the same seed would give other games.
const REVISION: u32 = 1;

struct Nfl {
    league: League,
}

pub fn model(league: Option<&str>) -> Result<Arc<dyn Model>> {
    Ok(Arc::new(Nfl { league: league.map_or_else(|| Ok(League::built_in()), League::read)? }))
}

impl Model for Nfl {
    fn identity(&self) -> String {
        swath_core::digest::digest(&(REVISION, &self.league))
    }

    fn games(&self) -> Vec<String> {
        self.league.games.iter().map(|fixture| self.league.name_of(fixture)).collect()
    }

    fn outcomes(&self, game: usize) -> Vec<String> {
        outcomes::of_game(
            self.league.games[game].teams.map(|team| self.league.teams[team].name.as_str()),
        )
    }

    fn play_columns(&self) -> Vec<PlayColumn> {
        game::record::columns()
    }

    fn play(
        &self,
        game: usize,
        seed: u64,
        worlds: Range<u32>,
        mut plays: Option<&mut Plays>,
        emit: &mut dyn FnMut(usize, &Block),
    ) {
        let (odds, mut tallies) =
            (self.league.odds(self.league.games[game].teams, true), Tallies::new());
        for (column, world) in worlds.enumerate() {
            let (dice, sheet) = (Dice::new(seed, world, game as u32), tallies.sheet(column));
            match plays.as_deref_mut() {
                Some(plays) => Game::new(odds, dice, sheet, (plays, world)).play(true),
                None => Game::new(odds, dice, sheet, ()).play(true),
            };
        }
        outcomes::emit(&tallies, emit);
    }

    fn season_outcomes(&self) -> Vec<String> {
        season::outcomes(&self.league)
    }

    fn feeds(&self, game: usize) -> Vec<(usize, usize)> {
        season::feeds(&self.league, game)
    }

    fn season(
        &self,
        seed: u64,
        worlds: Range<u32>,
        tallies: &[&[i16]],
        emit: &mut dyn FnMut(usize, &Block),
    ) {
        season::emit(&self.league, seed, worlds, tallies, emit);
    }
}

#[cfg(test)]
mod tests {
    use swath_worlds::BLOCK;

    use super::*;

    /// For each team and game, in the NFL's regular seasons of 2021 to 2024, from nflverse's data.
    const AVERAGES: [(&str, &str, f64, f64); 13] = [
        ("POINTS", "", 22.4, 0.05),
        ("PLAYS", "", 62.9, 0.05),
        ("PASS_ATTEMPTS", "_QB1", 33.5, 0.05),
        ("COMPLETIONS", "_QB1", 33.5 * 0.647, 0.05),
        ("PASSING_YARDS", "_QB1", 237.0, 0.05),
        ("RUSH_ATTEMPTS", "", 26.9, 0.05),
        ("RUSHING_YARDS", "", 117.0, 0.05),
        ("SACKS_TAKEN", "", 2.4, 0.05),
        ("INTERCEPTIONS", "_QB1", 0.77, 0.1),
        ("FUMBLES_LOST", "", 0.45, 0.1),
        ("FIELD_GOAL_ATTEMPTS", "", 1.96, 0.05),
        ("TOUCHDOWNS", "", 2.5, 0.05),
        ("PENALTIES", "", 5.9, 0.05),
    ];

    #[test]
    fn the_league_averages_are_those_of_real_football() {
        let (model, mut seen) =
            (model(None).unwrap(), std::collections::BTreeMap::<String, Vec<f64>>::new());
        let mut plays = Plays::default();
        for (game, id) in model.games().iter().enumerate() {
            let (outcomes, teams) = (model.outcomes(game), Vec::from_iter(id.split('_').skip(1)));
            model.play(
                game,
                1,
                0..BLOCK as u32,
                (game % 16 == 0).then_some(&mut plays),
                &mut |at, values| {
                    let words = outcomes[at].split('_').map(|word| {
                        if word == teams[1] {
                            "HOME"
                        } else if word == teams[0] {
                            "AWAY"
                        } else {
                            word
                        }
                    });
                    seen.entry(Vec::from_iter(words).join("_"))
                        .or_default()
                        .extend(values.map(f64::from));
                },
            );
        }
        let both = |measure: &str, player: &str| {
            ["AWAY", "HOME"]
                .map(|side| seen[&format!("{measure}_GAME_{side}{player}")].clone())
                .concat()
        };
        let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
        let points = both("POINTS", "");
        let derived = [
            (
                "deviation of points",
                (mean(&Vec::from_iter(points.iter().map(|p| p * p))) - mean(&points).powi(2))
                    .sqrt(),
                9.9,
                0.05,
            ),
            (
                "field goals made",
                mean(&both("FIELD_GOALS", "_K1")) / mean(&both("FIELD_GOAL_ATTEMPTS", "")),
                0.85,
                0.05,
            ),
            ("home wins", mean(&seen["WINS_GAME_HOME"]), 0.54, 0.05),
            ("plays", plays.count() as f64 / (18 * BLOCK) as f64, 147.5, 12.5 / 147.5),
        ];
        let all: Vec<_> = AVERAGES
            .map(|(measure, player, real, slack)| {
                (measure, mean(&both(measure, player)), real, slack)
            })
            .into_iter()
            .chain(derived)
            .collect();
        assert!(
            all.iter().all(|(_, ours, real, slack)| (ours / real - 1.0).abs() <= *slack),
            "{all:.3?}"
        );

        let share = |score: f64| points.iter().filter(|points| **points == score).count();
        assert!(
            [17.0, 20.0, 24.0, 27.0].map(share).iter().min()
                > [1.0, 4.0, 5.0, 11.0, 18.0, 25.0].map(share).iter().max()
        );
        assert_eq!(
            (
                seen.len(),
                seen.values()
                    .filter(|values| values.iter().all(|value| *value == values[0]))
                    .count()
            ),
            (850, 0)
        );
    }
}
