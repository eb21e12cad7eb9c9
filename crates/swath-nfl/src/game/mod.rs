//! One game: the clock, the downs and the snaps. Kicks and decisions are in [`special`].

pub mod record;
mod special;

use swath_worlds::Dice;

use self::record::{Before, Call, Ending, Play, Recorder};
use crate::odds::{Odds, RESULTS, Snap};
use crate::tally::{self, SACKED, Scorer};

const QUARTER: i32 = 900;
const OVERTIME: i32 = 600;
/// Up to this many points, by which an offense is better or worse on the day.
const FORM: i32 = 6;

/// Out of 256, by down and then by yards to go: 1 or 2, up to 6, up to 10, or more.
const PASS_CHANCE: [[i32; 4]; 4] =
    [[62, 82, 105, 150], [66, 108, 150, 184], [92, 212, 232, 226], [105, 235, 245, 245]];
const RANGE_OF: [u8; 12] = [0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3];
/// Sixteenths of the runs, then of the passes.
const CARRIER: [u8; 32] = [
    0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 4, 5, 5, 5, 5, 6, 6, 6, 7, 7, 7, 8, 8, 8,
];

pub struct Game<S, R> {
    odds: [&'static Odds; 2],
    dice: Dice,
    scorer: S,
    recorder: R,
    score: [i32; 2],
    /// From 0; 4 is overtime.
    period: usize,
    clock: i32,
    side: usize,
    drive: i32,
    down: i32,
    distance: i32,
    to_goal: i32,
}

/// How a side plays for now.
#[derive(Clone, Copy)]
struct Tempo {
    /// Added to the chance of a pass.
    lean: i32,
    /// Seconds between snaps while the clock runs.
    huddle: i32,
    /// It holds until the clock is down to this.
    until: i32,
}

impl<S: Scorer, R: Recorder> Game<S, R> {
    pub fn new(edges: [f64; 2], mut dice: Dice, scorer: S, recorder: R) -> Self {
        let odds = edges.map(|edge| Odds::of(edge + f64::from(dice.below(2 * FORM + 1) - FORM)));
        Self {
            odds,
            dice,
            scorer,
            recorder,
            score: [0; 2],
            period: 0,
            clock: 0,
            side: 0,
            drive: 0,
            down: 1,
            distance: 10,
            to_goal: 75,
        }
    }

    /// Returns the away and the home score.
    pub fn play(mut self, may_tie: bool) -> [i32; 2] {
        let receiver = self.dice.below(2) as usize;
        for period in 0..4 {
            (self.period, self.clock) = (period, QUARTER);
            if period % 2 == 0 {
                self.kick_off(receiver ^ (period / 2));
            }
            while self.clock > 0 {
                self.advance();
            }
        }
        if self.lead() == 0 {
            self.overtime(may_tie);
        }
        self.score
    }

    /// Each side has the ball once, and then the next score wins.
    fn overtime(&mut self, may_tie: bool) {
        (self.period, self.clock) = (4, OVERTIME);
        self.scorer.add(4, 0, tally::OVERTIMES, 1);
        let receiver = self.dice.below(2) as usize;
        self.kick_off(receiver);
        let first = self.drive;
        while self.clock > 0
            && (self.lead() == 0
                || self.drive == first
                || self.drive == first + 1 && self.lead() < 0)
        {
            self.advance();
            if self.clock <= 0 && !may_tie && self.lead() == 0 {
                self.clock = QUARTER;
            }
        }
    }

    fn lead(&self) -> i32 {
        self.score[self.side] - self.score[self.side ^ 1]
    }

    fn before(&self) -> Before {
        [
            self.drive,
            self.period as i32 + 1,
            self.clock.max(0),
            self.down,
            self.distance,
            self.to_goal,
            self.side as i32,
        ]
    }

    fn count(&mut self, count: usize, amount: i32) {
        self.scorer.add(self.period, self.side, count, amount);
    }

    /// A decision, then snaps until there is another to make.
    fn advance(&mut self) {
        if self.kicks_or_kneels() {
            return;
        }
        let (tempo, results) = (self.tempo(), &self.odds[self.side].0);
        // The usual snap takes no branch that depends on the dice, since those cannot be predicted.
        loop {
            let (roll, before) = (self.dice.roll(), self.before());
            let chance = PASS_CHANCE[(self.down - 1) as usize & 3]
                [usize::from(RANGE_OF[self.distance.min(11) as usize]) & 3]
                + tempo.lean;
            let is_pass = usize::from(((roll & 255) as i32) < chance);
            let result = results[is_pass][(roll >> 8) as usize % RESULTS];
            let carrier = usize::from(CARRIER[is_pass * 16 + (roll >> 20) as usize % 16]);
            if result.snap as u8 >= Snap::Fumble as u8 {
                self.mishap(result.snap, result.yards.into(), carrier);
                return;
            }
            let carrier =
                std::hint::select_unpredictable(result.snap == Snap::Sack, SACKED, carrier);
            let yards = i32::from(result.yards).min(self.to_goal).max(self.to_goal - 100);
            let is_first_down = yards >= self.distance;
            self.count(tally::TRIES + carrier, 1);
            self.count(tally::CATCHES + carrier, (result.snap == Snap::Completion).into());
            self.count(tally::YARDS + carrier, yards);
            self.count(tally::FIRST_DOWNS, is_first_down.into());
            self.count(tally::THIRD_DOWNS, (self.down == 3).into());
            self.count(tally::THIRD_DOWNS_MADE, ((self.down == 3) & is_first_down).into());
            self.to_goal -= yards;
            self.clock -= 4
                + (roll >> 24 & 3) as i32
                + tempo.huddle * i32::from(result.snap != Snap::Incompletion);
            self.down = std::hint::select_unpredictable(is_first_down, 1, self.down + 1);
            self.distance = std::hint::select_unpredictable(
                is_first_down,
                self.to_goal.min(10),
                self.distance - yards,
            );

            let ending = [Ending::Plain, Ending::Complete, Ending::Incomplete, Ending::Sack]
                [result.snap as usize & 3];
            let play = Play {
                carrier: Some(carrier),
                is_first_down,
                ..Play::of([Call::Run, Call::Pass][is_pass], ending, yards)
            };
            if ((self.to_goal - 1) as u32 >= 99) | (self.down >= 4) | (self.clock <= tempo.until) {
                return self.end_series(before, play, tempo);
            }
            self.recorder.record(before, play, self.score);
        }
    }

    fn end_series(&mut self, before: Before, play: Play, tempo: Tempo) {
        if self.to_goal == 0 {
            self.clock += tempo.huddle;
            self.count(tally::SCORES + play.carrier.unwrap_or(0), 1);
            return self.touchdown(before, play);
        }
        if self.to_goal == 100 {
            self.award(self.side ^ 1, 2);
        }
        self.recorder.record(before, play, self.score);
        if self.to_goal == 100 {
            self.kick_off(self.side ^ 1);
        } else if self.down > 4 {
            self.take_over(self.side ^ 1, 100 - self.to_goal);
        }
    }

    fn mishap(&mut self, snap: Snap, yards: i32, carrier: usize) {
        let before = self.before();
        self.clock -= 7;
        if snap == Snap::Fumble || snap == Snap::Interception {
            return self.turnover(before, snap == Snap::Fumble, yards, carrier);
        }
        // No penalty takes more than half the way to a goal line.
        let (on_defense, moved) = (
            snap == Snap::DefensivePenalty,
            yards.clamp((self.to_goal - 100) / 2, self.to_goal / 2),
        );
        let offender = self.side ^ usize::from(on_defense);
        self.scorer.add(self.period, offender, tally::PENALTIES, 1);
        self.scorer.add(self.period, offender, tally::PENALTY_YARDS, moved.abs());
        (self.to_goal, self.distance) = (self.to_goal - moved, self.distance - moved);
        let is_first_down =
            on_defense && (self.distance <= 0 || yards > 5 || self.dice.percent(35));
        if is_first_down {
            self.count(tally::FIRST_DOWNS, 1);
            (self.down, self.distance) = (1, self.to_goal.min(10));
        }
        let ending = if on_defense { Ending::OnDefense } else { Ending::OnOffense };
        self.recorder.record(
            before,
            Play { is_first_down, ..Play::of(Call::Penalty, ending, moved) },
            self.score,
        );
    }

    fn turnover(&mut self, before: Before, is_fumble: bool, yards: i32, carrier: usize) {
        let gained = if is_fumble { yards.clamp(self.to_goal - 99, self.to_goal - 1) } else { 0 };
        self.count(tally::TRIES + carrier, 1);
        self.count(tally::YARDS + carrier, gained);
        self.count(tally::THIRD_DOWNS, (self.down == 3).into());
        self.count(if is_fumble { tally::FUMBLES } else { tally::INTERCEPTIONS }, 1);
        let (call, ending) = if is_fumble {
            (Call::Run, Ending::Fumble)
        } else {
            (Call::Pass, Ending::Interception)
        };
        let play = Play { carrier: Some(carrier), ..Play::of(call, ending, gained) };
        let returned = if is_fumble { 0 } else { self.dice.below(25) };
        let to_goal = 100 - (self.to_goal - yards) - returned;
        if to_goal <= 0 || self.dice.percent(7) {
            self.side ^= 1;
            self.drive += 1;
            self.count(tally::RETURN_SCORES, 1);
            return self.touchdown(before, play);
        }
        self.recorder.record(before, play, self.score);
        self.take_over(self.side ^ 1, if yards >= self.to_goal { 80 } else { to_goal });
    }

    fn award(&mut self, side: usize, points: i32) {
        self.score[side] += points;
        self.scorer.add(self.period, side, tally::POINTS, points);
    }

    fn take_over(&mut self, side: usize, to_goal: i32) {
        (self.side, self.drive, self.to_goal) = (side, self.drive + 1, to_goal.clamp(1, 99));
        (self.down, self.distance) = (1, self.to_goal.min(10));
    }
}
