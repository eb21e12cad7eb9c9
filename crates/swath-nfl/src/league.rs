//! Teams, ratings and the schedule.

use serde::{Deserialize, Serialize};
use swath_core::text::suggestion;
use swath_core::{Error, Result};

/// In points a game, for the home side and against the visitors.
const HOME_EDGE: f64 = 1.0;
const STRONGEST: f64 = 15.0;
/// Keeps a season's totals inside 16 bits.
const MOST_GAMES_A_TEAM: usize = 40;
const MOST_TEAMS: usize = 256;

#[derive(Serialize)]
pub struct League {
    pub teams: Vec<Team>,
    pub games: Vec<Fixture>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Team {
    pub name: String,
    pub conference: String,
    pub division: String,
    /// Points a game better than average.
    offense: f64,
    defense: f64,
}

#[derive(Serialize)]
pub struct Fixture {
    week: u8,
    /// Away, then home.
    pub teams: [usize; 2],
}

const NAMES: &str = "BUF MIA NE NYJ BAL CIN CLE PIT HOU IND JAX TEN DEN KC LAC LV DAL NYG PHI WAS CHI DET GB MIN ATL CAR NO TB ARI LAR SEA SF";

impl League {
    /// 32 teams with invented ratings, and 18 weeks: each rival twice, and twelve others once.
    pub fn built_in() -> Self {
        let rating = |step: usize, at: usize, reach: f64| {
            ((at * step + 9) % 32) as f64 / 31.0 * 2.0 * reach - reach
        };
        let team = |(at, name): (usize, &str)| Team {
            name: name.to_owned(),
            conference: ["AFC", "NFC"][at / 16].to_owned(),
            division: ["East", "North", "South", "West"][at / 4 % 4].to_owned(),
            offense: rating(11, at, 4.5),
            defense: rating(7, at, 3.0),
        };
        // A week pairs each team with the one whose number differs by the mask.
        let masks = [13, 1, 4, 16, 2, 12, 5, 3, 17, 14, 6, 1, 18, 15, 2, 7, 19, 3];
        let mut games = Vec::new();
        for (week, mask) in masks.into_iter().enumerate() {
            let flips = masks[..week]
                .iter()
                .filter(|earlier| **earlier == mask || mask > 3 && **earlier > 3)
                .count();
            for low in (0..32usize).filter(|team| *team < team ^ mask) {
                games.push(Fixture {
                    week: week as u8 + 1,
                    teams: if flips % 2 == 0 { [low, low ^ mask] } else { [low ^ mask, low] },
                });
            }
        }
        Self { teams: NAMES.split(' ').enumerate().map(team).collect(), games }
    }

    pub fn read(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct File {
            teams: Vec<Team>,
            games: Vec<(u8, String, String)>,
        }
        let File { teams, games } =
            toml::from_str(text).map_err(|error| Error::usage(error.to_string()))?;
        let find = |name: &String| {
            let nearest = || suggestion(name, teams.iter().map(|team| &team.name));
            teams
                .iter()
                .position(|team| team.name == *name)
                .ok_or_else(|| Error::usage(format!("there is no team `{name}`{}", nearest())))
        };
        let games = games.iter().map(|(week, away, home)| {
            Ok(Fixture { week: *week, teams: [find(away)?, find(home)?] })
        });
        let league = Self { games: games.collect::<Result<_>>()?, teams };
        league.mistake().map_or(Ok(league), |mistake| Err(Error::usage(mistake)))
    }

    fn mistake(&self) -> Option<String> {
        if self.conferences().len() != 2 || self.teams.len() > MOST_TEAMS {
            return Some(format!("a league has two conferences, and at most {MOST_TEAMS} teams"));
        }
        self.teams.iter().enumerate().find_map(|(at, Team { name, offense, defense, .. })| {
            let weeks: Vec<_> = self
                .games
                .iter()
                .flat_map(|game| game.teams.map(|team| (team, game.week)))
                .filter(|(team, _)| *team == at)
                .collect();
            let fault = if name.is_empty()
                || !name.chars().all(|c| c.is_ascii_alphanumeric())
                || name == "TOTAL"
            {
                "needs a name of letters and digits, other than TOTAL".to_owned()
            } else if self.teams[..at].iter().any(|other| other.name == *name) {
                "is listed twice".to_owned()
            } else if !(offense.abs() <= STRONGEST && defense.abs() <= STRONGEST) {
                format!("needs ratings within {STRONGEST} points of 0")
            } else if !(1..=MOST_GAMES_A_TEAM).contains(&weeks.len()) {
                format!("must play from 1 to {MOST_GAMES_A_TEAM} games")
            } else {
                format!(
                    "plays twice in week {}",
                    weeks.iter().enumerate().find(|(at, week)| weeks[..*at].contains(week))?.1.1
                )
            };
            Some(format!("team `{name}` {fault}"))
        })
    }

    /// Each conference's teams.
    pub fn conferences(&self) -> Vec<Vec<usize>> {
        self.grouped(|team| (&team.conference, ""))
    }

    pub fn divisions(&self) -> Vec<Vec<usize>> {
        self.grouped(|team| (&team.conference, &team.division))
    }

    fn grouped(&self, key: fn(&Team) -> (&str, &str)) -> Vec<Vec<usize>> {
        let mut groups = std::collections::BTreeMap::<_, Vec<_>>::new();
        self.teams
            .iter()
            .enumerate()
            .for_each(|(at, team)| groups.entry(key(team)).or_default().push(at));
        groups.into_values().collect()
    }

    pub fn name_of(&self, Fixture { week, teams: [away, home] }: &Fixture) -> String {
        format!("W{week:02}_{}_{}", self.teams[*away].name, self.teams[*home].name)
    }

    /// Each side's offense against the other's defense, in points a game.
    pub fn odds(&self, [away, home]: [usize; 2], has_home_side: bool) -> [f64; 2] {
        let edge = if has_home_side { HOME_EDGE } else { 0.0 };
        let (away, home) = (&self.teams[away], &self.teams[home]);
        [away.offense - home.defense - edge, home.offense - away.defense + edge]
    }
}
