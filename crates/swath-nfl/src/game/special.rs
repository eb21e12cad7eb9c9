//! Kicks, conversions, and what a coach decides from the score and the clock.

use super::record::{Before, Call, Ending, Play, Recorder};
use super::{Game, Tempo};
use crate::tally::{self, Scorer};

const HUDDLE: i32 = 31;
/// From here a field goal is 57 yards.
const KICKING_RANGE: i32 = 39;
const LAST_SECONDS: i32 = 25;

impl<S: Scorer, R: Recorder> Game<S, R> {
    pub(super) fn tempo(&self) -> Tempo {
        let (lead, clock) = (self.lead(), self.clock);
        let hurry = Tempo {
            lean: 100,
            huddle: 9,
            until: if clock > LAST_SECONDS { LAST_SECONDS } else { clock },
        };
        match self.period {
            1 | 3 | 4 if clock <= 120 && (self.period == 1 || lead <= 0) => hurry,
            3 if lead < -8 && clock <= 420 => hurry,
            3 if lead > 0 && clock <= 420 => {
                Tempo { lean: -75, huddle: HUDDLE + 3, until: clock.min(120) }
            }
            3 => Tempo {
                lean: (-2 * lead).clamp(-45, 55),
                huddle: HUDDLE,
                until: if clock > 420 { 420 } else { 120 },
            },
            1 | 4 => Tempo { lean: 0, huddle: HUDDLE, until: 120 },
            _ => Tempo { lean: -lead.clamp(-25, 25), huddle: HUDDLE, until: 0 },
        }
    }

    /// Returns whether the side did something other than try to advance.
    pub(super) fn kicks_or_kneels(&mut self) -> bool {
        let (lead, is_closing) = (self.lead(), self.period >= 3);
        let is_late = is_closing && self.clock <= 240;
        if is_closing && lead > 0 && self.clock <= 35 * (4 - self.down) && self.to_goal < 98 {
            self.kneel();
            return true;
        }
        let kick_helps = !is_late || lead >= -3 || (-11..-8).contains(&lead);
        let is_last_chance = self.period % 2 + self.period / 4 > 0 && self.clock <= 10;
        if is_last_chance && self.to_goal <= KICKING_RANGE + 6 && kick_helps {
            self.field_goal();
            return true;
        }
        if self.down < 4 {
            return false;
        }
        let can_kick = self.to_goal <= KICKING_RANGE;
        let must_go = is_late && lead < 0 && !(can_kick && kick_helps) || is_closing && lead < -16;
        let nerve = match (self.distance, self.to_goal) {
            (1, ..=62) => 80,
            (2..=3, ..=55) => 28,
            (4..=6, 35..=45) => 30,
            _ => 0,
        };
        if must_go || !(is_late && lead >= -3) && self.dice.percent(nerve) {
            return false;
        }
        if can_kick {
            self.field_goal()
        } else {
            self.punt()
        }
        true
    }

    fn kneel(&mut self) {
        self.recorder.record(
            self.before(),
            Play { carrier: Some(0), ..Play::of(Call::Run, Ending::Plain, -1) },
            self.score,
        );
        self.count(tally::TRIES, 1);
        self.count(tally::YARDS, -1);
        self.count(tally::THIRD_DOWNS, (self.down == 3).into());
        (self.down, self.distance, self.to_goal, self.clock) =
            (self.down + 1, self.distance + 1, self.to_goal + 1, self.clock - 40);
    }

    fn punt(&mut self) {
        let net = 28 + self.dice.below(14) + self.dice.below(14);
        self.recorder.record(
            self.before(),
            Play::of(Call::Punt, Ending::Plain, net.min(self.to_goal)),
            self.score,
        );
        self.count(tally::PUNTS, 1);
        self.clock -= 9;
        self.take_over(
            self.side ^ 1,
            if net >= self.to_goal { 80 } else { 100 - self.to_goal + net },
        );
    }

    fn field_goal(&mut self) {
        let (before, length) = (self.before(), self.to_goal + 18);
        let is_good = self.dice.percent(99 - (length - 22).max(0).pow(2) / 31);
        self.count(tally::KICKS, 1);
        self.count(tally::KICKS_MADE, is_good.into());
        self.award(self.side, 3 * i32::from(is_good));
        self.recorder.record(before, Play::of(Call::FieldGoal, made(is_good), length), self.score);
        self.clock -= 5;
        if is_good {
            self.kick_off(self.side ^ 1)
        } else {
            self.take_over(self.side ^ 1, (92 - self.to_goal).min(80))
        }
    }

    pub(super) fn touchdown(&mut self, before: Before, play: Play) {
        self.award(self.side, 6);
        self.recorder.record(before, Play { is_touchdown: true, ..play }, self.score);
        let goes_for_two = self.period >= 3 && matches!(self.lead(), -10 | -5 | -2 | 1 | 5)
            || self.dice.percent(3);
        let is_good = self.dice.percent(if goes_for_two { 48 } else { 95 });
        let (call, points, spot) =
            if goes_for_two { (Call::TwoPoints, 2, 2) } else { (Call::ExtraPoint, 1, 15) };
        (self.down, self.distance, self.to_goal) = (0, 0, spot);
        self.award(self.side, points * i32::from(is_good));
        self.count(tally::EXTRA_POINTS, (is_good && !goes_for_two).into());
        self.recorder.record(self.before(), Play::of(call, made(is_good), 0), self.score);
        let tries_onside = self.period == 3 && self.clock < 150 && self.lead() < 0;
        match tries_onside.then(|| self.dice.percent(8)) {
            Some(true) => self.take_over(self.side, 54),
            Some(false) => self.take_over(self.side ^ 1, 46),
            None => self.kick_off(self.side ^ 1),
        }
    }

    pub(super) fn kick_off(&mut self, receiver: usize) {
        let is_returned = self.dice.percent(35);
        let start = if is_returned { 12 + self.dice.below(16) + self.dice.below(16) } else { 26 };
        self.clock -= 6 * i32::from(is_returned);
        self.take_over(receiver, 100 - start);
    }
}

fn made(is_good: bool) -> Ending {
    if is_good { Ending::Good } else { Ending::Missed }
}
