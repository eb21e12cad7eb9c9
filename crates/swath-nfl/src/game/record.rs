//! A play as `play_by_play` has it.

use swath_worlds::{PlayColumn, PlayKind, Plays};

use crate::tally::CARRIERS;

#[derive(Clone, Copy)]
pub enum Call {
    Run,
    Pass,
    Penalty,
    Punt,
    FieldGoal,
    ExtraPoint,
    TwoPoints,
}

#[derive(Clone, Copy)]
pub enum Ending {
    Plain,
    Complete,
    Incomplete,
    Sack,
    Fumble,
    Interception,
    OnOffense,
    OnDefense,
    Good,
    Missed,
}

/// The state before a play: drive, quarter, clock, down, distance, yards to goal and possession.
pub type Before = [i32; 7];

#[derive(Clone, Copy)]
pub struct Play {
    pub call: Call,
    pub ending: Ending,
    pub carrier: Option<usize>,
    pub yards: i32,
    pub is_first_down: bool,
    pub is_touchdown: bool,
}

impl Play {
    pub fn of(call: Call, ending: Ending, yards: i32) -> Self {
        Self { call, ending, carrier: None, yards, is_first_down: false, is_touchdown: false }
    }
}

const PLAYERS: [&str; 9] = ["", "QB1", "RB1", "RB2", "WR1", "WR2", "WR3", "TE1", "K1"];
/// Each carrier's place among the players.
const PLAYER_OF: [i32; CARRIERS.len()] = [1, 2, 3, 2, 3, 4, 5, 6, 7, 1];

pub fn columns() -> Vec<PlayColumn> {
    use PlayKind::{Byte, Short, SignedByte};
    let words =
        |words: &[&str]| PlayKind::Word(words.iter().map(|word| word.to_string()).collect());
    let endings = [
        "",
        "complete",
        "incomplete",
        "sack",
        "fumble",
        "interception",
        "on_offense",
        "on_defense",
        "good",
        "missed",
    ];
    let columns = [
        ("drive", Byte),
        ("quarter", Byte),
        ("clock", Short),
        ("down", Byte),
        ("distance", Byte),
        ("yards_to_goal", Byte),
        ("possession", words(&["away", "home"])),
        (
            "type",
            words(&["run", "pass", "penalty", "punt", "field_goal", "extra_point", "two_points"]),
        ),
        ("passer", words(&PLAYERS)),
        ("player", words(&PLAYERS)),
        ("yards", SignedByte),
        ("result", words(&endings)),
        ("first_down", Byte),
        ("touchdown", Byte),
        ("away_score", Byte),
        ("home_score", Byte),
    ];
    columns.into_iter().map(|(name, kind)| PlayColumn { name, kind }).collect()
}

pub trait Recorder {
    /// `score` is as the play leaves it.
    fn record(&mut self, before: Before, play: Play, score: [i32; 2]);
}

impl Recorder for () {
    #[inline(always)]
    fn record(&mut self, _: Before, _: Play, _: [i32; 2]) {}
}

impl Recorder for (&mut Plays, u32) {
    #[inline]
    fn record(
        &mut self,
        [drive, quarter, clock, down, distance, to_goal, side]: Before,
        play: Play,
        [away, home]: [i32; 2],
    ) {
        let Play { call, ending, carrier, yards, is_first_down, is_touchdown } = play;
        let kicker = if matches!(call, Call::FieldGoal | Call::ExtraPoint) { 8 } else { 0 };
        let (passer, player) = (
            matches!(call, Call::Pass).into(),
            carrier.map_or(kicker, |carrier| PLAYER_OF[carrier]),
        );
        let values = [
            drive,
            quarter,
            clock,
            down,
            distance,
            to_goal,
            side,
            call as i32,
            passer,
            player,
            yards,
            ending as i32,
            is_first_down.into(),
            is_touchdown.into(),
            away,
            home,
        ];
        self.0.push(self.1, &values.map(|value| value as i16));
    }
}
