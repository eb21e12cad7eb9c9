//! One world's table and playoffs, from its games' scores.

use std::cmp::Reverse;

use swath_worlds::Dice;

use crate::game::Game;
use crate::league::League;

const PLAYOFF_PLACES: usize = 7;

pub const MEASURES: [&str; 20] = [
    "WINS",
    "LOSSES",
    "TIES",
    "HOME_WINS",
    "DIVISION_WINS",
    "CONFERENCE_WINS",
    "POINTS",
    "POINTS_ALLOWED",
    "POINT_DIFFERENCE",
    "WINNING_RECORD",
    "DIVISION_RANK",
    "CONFERENCE_RANK",
    "LEAGUE_RANK",
    "DIVISION_TITLE",
    "FIRST_SEED",
    "PLAYOFFS",
    "DIVISIONAL_ROUND",
    "CONFERENCE_FINAL",
    "FINAL",
    "TITLE",
];

/// What does not change from world to world.
pub struct Structure<'a> {
    league: &'a League,
    conferences: Vec<Vec<usize>>,
    divisions: Vec<Vec<usize>>,
    /// By team: each of its games, its side there, and its opponent.
    schedules: Vec<Vec<(usize, usize, usize)>>,
    /// By team: its conference and its division.
    places: Vec<[usize; 2]>,
}

struct World<'a> {
    structure: &'a Structure<'a>,
    scores: &'a [[i16; 2]],
    shares: Vec<u32>,
    coins: Vec<u64>,
}

impl<'a> Structure<'a> {
    pub fn new(league: &'a League) -> Self {
        let mut schedules = vec![Vec::new(); league.teams.len()];
        for (game, fixture) in league.games.iter().enumerate() {
            (0..2).for_each(|side| {
                schedules[fixture.teams[side]].push((game, side, fixture.teams[side ^ 1]))
            });
        }
        let (conferences, divisions) = (league.conferences(), league.divisions());
        let place = |team| {
            [&conferences, &divisions]
                .map(|groups| groups.iter().take_while(|group| !group.contains(&team)).count())
        };
        Self {
            places: (0..league.teams.len()).map(place).collect(),
            league,
            conferences,
            divisions,
            schedules,
        }
    }

    /// Each team's [`MEASURES`]. `scores` has each game's away and home points.
    pub fn settle(&self, scores: &[[i16; 2]], mut dice: Dice) -> Vec<[i16; MEASURES.len()]> {
        let teams = Vec::from_iter(0..self.places.len());
        let mut world = World {
            structure: self,
            scores,
            shares: Vec::new(),
            coins: teams.iter().map(|_| dice.roll()).collect(),
        };
        world.shares = teams.iter().map(|&team| world.share(team, |_| true)).collect();
        // By team: its three ranks, and the fewest teams of its conference that it was among in the playoffs.
        let (mut ranks, mut lasted) = (vec![[0; 3]; teams.len()], vec![usize::MAX; teams.len()]);
        let note = |ranks: &mut Vec<[i16; 3]>, kind: usize, order: &[usize]| {
            order.iter().zip(1..).for_each(|(team, rank)| ranks[*team][kind] = rank)
        };
        self.divisions
            .iter()
            .for_each(|division| note(&mut ranks, 0, &world.ranked(division.clone())));
        note(&mut ranks, 2, &world.ranked(teams.clone()));
        let finalists = [0, 1].map(|conference| {
            let (winners, others) =
                self.conferences[conference].iter().partition(|team| ranks[**team][0] == 1);
            let mut left = [world.ranked(winners), world.ranked(others)].concat();
            note(&mut ranks, 1, &left);
            left.truncate(PLAYOFF_PLACES);
            loop {
                left.iter().for_each(|team| lasted[*team] = left.len());
                if let [champion] = left[..] {
                    break champion;
                }
                // The best seeds rest, so that a power of two is left; the rest meet from the outside in.
                let (seeds, rested) = (left.clone(), left.len().next_power_of_two() - left.len());
                for (high, low) in
                    (rested..).zip((rested..seeds.len()).rev()).take_while(|(high, low)| high < low)
                {
                    let loser = self.loser([seeds[low], seeds[high]], true, &mut dice);
                    left.retain(|team| *team != loser);
                }
            }
        });
        let runner_up = self.loser(finalists, false, &mut dice);
        let measures = |team: usize| {
            let games = || {
                self.schedules[team].iter().map(|&(game, side, other)| {
                    (scores[game][side], scores[game][side ^ 1], side, other)
                })
            };
            let wins = |counts: &dyn Fn(usize, usize) -> bool| {
                games().filter(|game| game.0 > game.1 && counts(game.2, game.3)).count() as i16
            };
            let within = |level: usize| {
                wins(&|_, other| self.places[other][level] == self.places[team][level])
            };
            let (won, lost) =
                (wins(&|_, _| true), games().filter(|game| game.0 < game.1).count() as i16);
            let (scored, allowed) =
                games().fold((0, 0), |sums, game| (sums.0 + game.0, sums.1 + game.1));
            let ([division, conference, league], among) =
                (ranks[team], |most: usize| i16::from(lasted[team] <= most));
            [
                won,
                lost,
                games().count() as i16 - won - lost,
                wins(&|side, _| side == 1),
                within(1),
                within(0),
                scored,
                allowed,
                scored - allowed,
                (won > lost).into(),
                division,
                conference,
                league,
                (division == 1).into(),
                (conference == 1).into(),
                among(PLAYOFF_PLACES),
                among(4),
                among(2),
                among(1),
                among(1) * i16::from(team != runner_up),
            ]
        };
        teams.into_iter().map(measures).collect()
    }

    fn loser(&self, teams: [usize; 2], has_home_side: bool, dice: &mut Dice) -> usize {
        let [away, home] =
            Game::new(self.league.odds(teams, has_home_side), Dice::new(dice.roll(), 0, 0), (), ())
                .play(false);
        teams[usize::from(away > home)]
    }
}

impl World<'_> {
    /// Of a team's games against the opponents that count, in millionths; a tie is half a win.
    fn share(&self, team: usize, counts: impl Fn(usize) -> bool) -> u32 {
        let games = self.structure.schedules[team].iter().filter(|game| counts(game.2));
        let halves = games.map(|&(game, side, _)| {
            (self.scores[game][side].cmp(&self.scores[game][side ^ 1]) as i32 + 1) as u32
        });
        let (sum, count) = halves.fold((0, 0), |(sum, count), halves| (sum + halves, count + 1));
        (sum * 500_000).checked_div(count).unwrap_or(500_000)
    }

    /// By record, then among equals: head to head, division record if they share one, conference
    /// record, point difference, and a coin.
    fn ranked(&self, mut teams: Vec<usize>) -> Vec<usize> {
        teams.sort_by_key(|team| Reverse(self.shares[*team]));
        let Structure { places, schedules, .. } = self.structure;
        for tied in teams
            .chunk_by_mut(|a, b| self.shares[*a] == self.shares[*b])
            .filter(|tied| tied.len() > 1)
        {
            let (rivals, are_neighbours) =
                (tied.to_vec(), tied.iter().all(|team| places[*team] == places[tied[0]]));
            tied.sort_by_cached_key(|&team| {
                let within = |level: usize| {
                    self.share(team, |other| places[other][level] == places[team][level])
                };
                let difference: i16 = schedules[team]
                    .iter()
                    .map(|&(game, side, _)| self.scores[game][side] - self.scores[game][side ^ 1])
                    .sum();
                let head_to_head = self.share(team, |other| rivals.contains(&other));
                Reverse((
                    head_to_head,
                    are_neighbours.then(|| within(1)),
                    within(0),
                    difference,
                    self.coins[team],
                ))
            });
        }
        teams
    }
}
