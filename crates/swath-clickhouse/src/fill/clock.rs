//! Puts a table's and a lookup's `asof` columns on one scale of whole ticks, and sorts ticks into
//! buckets: days, where they are times. Buckets are how a changed lookup is traced to slices.

use std::ops::RangeInclusive;

use jiff::ToSpan;
use jiff::civil::{Date, date};
use swath_core::project::fill::Within;
use swath_core::{Error, Result};

use crate::catalog::Column;
use crate::sql::types::{Family, Type};
use crate::sql::{all, identifier};

pub type Buckets = RangeInclusive<i32>;

const EPOCH: Date = date(1970, 1, 1);
const SECONDS_A_DAY: u64 = 86_400;
/// Keeps a time plus `within` inside 64 bits of nanoseconds.
const LONGEST_WITHIN: u64 = 36_500 * SECONDS_A_DAY;
/// The days that every date and time type can hold.
const SAFE_DAYS: Buckets = 1..=49_000;

pub struct Clock {
    pub column: String,
    pub row_type: Type,
    pub lookup_type: Type,
    scale: Scale,
    /// In ticks.
    pub within: Option<u128>,
}

enum Scale {
    Numbers {
        wide: bool,
    },
    Days,
    /// `digits` after the second: 0, 3, 6 or 9.
    Seconds {
        digits: u32,
        zone: String,
    },
}

impl Clock {
    pub fn new(
        column: &str,
        row_type: &Type,
        lookup_type: &Type,
        within: Option<Within>,
        server_zone: &str,
    ) -> Result<Self> {
        use Family::{Date, Instant, Integer};
        let seconds = |digits: u32, zoned: &Type| Scale::Seconds {
            digits: digits.next_multiple_of(3),
            zone: zoned.zone(server_zone),
        };
        let scale = match (row_type.family(), lookup_type.family()) {
            (Integer { bits: a @ ..=64, .. }, Integer { bits: b @ ..=64, .. }) => {
                Scale::Numbers { wide: a.max(b) == 64 }
            }
            (Date, Date) => Scale::Days,
            (Instant { scale: a }, Instant { scale: b }) => seconds(a.max(b), row_type),
            (Instant { scale }, Date) => seconds(scale, row_type),
            (Date, Instant { scale }) => seconds(scale, lookup_type),
            _ => {
                return Err(Error::failed(format!(
                    "`asof` needs times or whole numbers on both sides, but `{column}` is {row_type} in the \
                     table and {lookup_type} in the lookup"
                )));
            }
        };
        let within = within.map(|within| match (within, &scale) {
            (Within::Steps(0), _) => Ok(0),
            (Within::Steps(steps), Scale::Numbers { .. }) => Ok(steps.into()),
            (Within::Steps(_), _) => {
                Err(format!("`{column}` is a time, so `within` needs a unit, as in \"5m\""))
            }
            (Within::Time(_), Scale::Numbers { .. }) => {
                Err(format!("`{column}` is a number, so `within` must be one too"))
            }
            (Within::Time(time), _) if time.as_secs() > LONGEST_WITHIN => {
                Err("`within` is over 100 years; leave it out".into())
            }
            (Within::Time(time), Scale::Days) => Ok((time.as_secs() / SECONDS_A_DAY).into()),
            (Within::Time(time), Scale::Seconds { digits, .. }) => {
                Ok(time.as_nanos() / 10u128.pow(9 - digits))
            }
        });
        let within = within.transpose().map_err(Error::failed)?;
        Ok(Self {
            column: column.to_owned(),
            row_type: row_type.clone(),
            lookup_type: lookup_type.clone(),
            scale,
            within,
        })
    }

    pub fn counts_days(&self) -> bool {
        !matches!(self.scale, Scale::Numbers { .. })
    }

    /// How much older than a row its match can be, with a day to spare for time zones.
    pub fn reach(&self) -> Option<std::time::Duration> {
        let seconds = self.get_within_seconds().filter(|_| self.counts_days())?;
        Some(std::time::Duration::from_secs(seconds.unsigned_abs() + SECONDS_A_DAY))
    }

    /// `within`, rounded up.
    pub fn get_within_seconds(&self) -> Option<i64> {
        Some(match self.scale {
            Scale::Seconds { digits, .. } => self.within?.div_ceil(10u128.pow(digits)) as i64,
            _ => (self.within? as i64).saturating_mul(SECONDS_A_DAY as i64),
        })
    }

    /// SQL for the whole seconds in a number of ticks.
    pub fn build_seconds(&self, ticks: &str) -> String {
        match self.scale {
            Scale::Seconds { digits, .. } => {
                format!("toInt64(intDiv({ticks}, {}))", 10u64.pow(digits))
            }
            _ => format!("toInt64(({ticks}) * {SECONDS_A_DAY})"),
        }
    }

    /// SQL for the civil second that lies `seconds` before a row's time.
    pub fn build_civil_time_before(&self, seconds: &str) -> String {
        let (time, kind) = (
            self.row_type.present(&identifier(&self.column)),
            Type { nullable: false, ..self.row_type.clone() },
        );
        match kind.family() {
            Family::Date => format!("({} - {seconds})", kind.build_civil_seconds(&time)),
            _ => kind.build_civil_seconds(&format!(
                "subtractSeconds(toDateTime64({time}, 0), {seconds})"
            )),
        }
    }

    /// The ticks of a value of the table's column.
    pub fn row_ticks(&self, value: &str) -> String {
        self.ticks(value, &self.row_type)
    }

    pub fn lookup_ticks(&self) -> String {
        self.ticks(&identifier(&self.column), &self.lookup_type)
    }

    /// An as-of join refuses `LowCardinality`, which only a cast takes off.
    pub fn joinable(&self, ticks: &str) -> String {
        let bits = if matches!(self.scale, Scale::Numbers { wide: true }) { 128 } else { 64 };
        format!("CAST({ticks}, 'Int{bits}')")
    }

    fn ticks(&self, value: &str, kind: &Type) -> String {
        let value = kind.present(value);
        match &self.scale {
            Scale::Numbers { wide: true } => format!("toInt128({value})"),
            Scale::Seconds { digits: 0, .. } if kind.family() != Family::Date => {
                format!("toInt64({value})")
            }
            Scale::Seconds { digits: 0, zone } => {
                format!("toInt64(toDateTime64({value}, 0, {zone}))")
            }
            Scale::Seconds { digits, zone } => {
                format!(
                    "toUnixTimestamp64{}(toDateTime64({value}, {digits}, {zone}))",
                    unit(*digits)
                )
            }
            _ => format!("toInt64({value})"),
        }
    }

    /// SQL for the longest step in seconds that both `ticks` and `within` are multiples of.
    pub fn grid(&self, ticks: &str) -> String {
        let Scale::Seconds { digits, .. } = self.scale else { return "1".to_owned() };
        let second = 10u64.pow(digits);
        let most = gcd(self.within.unwrap_or(0) as u64, COARSEST_GRID * second);
        let step = format!("gcd(positiveModulo({ticks}, toInt64({most})) + {most}, {most})");
        format!("if({step} % {second} = 0, intDiv({step}, {second}), 1)")
    }

    /// Never falls as ticks rise. Plain numbers have no natural unit, so theirs are logarithmic.
    pub fn bucket(&self, ticks: &str) -> String {
        match &self.scale {
            Scale::Numbers { .. } => {
                format!("toInt32(sign({ticks}) * log2(1 + abs(toFloat64({ticks}))) * 256)")
            }
            Scale::Days => format!("toInt32({ticks})"),
            Scale::Seconds { digits: 0, zone } => {
                format!("toInt32(toDate32(toDateTime64({ticks}, 0, {zone})))")
            }
            Scale::Seconds { digits, zone } => {
                format!(
                    "toInt32(toDate32(fromUnixTimestamp64{}(toInt64({ticks}), {zone})))",
                    unit(*digits)
                )
            }
        }
    }

    /// SQL for the second at which a lookup row at `ticks` begins to match, and for the first at which
    /// it is too old, if there is a limit.
    pub fn span(&self, ticks: &str) -> Option<(String, Option<String>)> {
        let Scale::Seconds { digits, .. } = self.scale else { return None };
        let second = 10u128.pow(digits);
        let begins =
            if digits == 0 { ticks.to_owned() } else { format!("intDiv({ticks}, {second})") };
        let ceases = self.within.map(|within| format!("{begins} + {}", within / second + 1));
        Some((begins, ceases))
    }

    /// SQL for the seconds at which the buckets begin and end.
    pub fn edges(&self, buckets: &Buckets) -> Vec<String> {
        let Scale::Seconds { zone, .. } = &self.scale else { return Vec::new() };
        let second = |bucket: i32| format!("toInt64({})", midnight(EPOCH + bucket.days(), zone));
        vec![second(*buckets.start()), second(buckets.end() + 1)]
    }

    /// Whether a row of the table lies in the buckets.
    pub fn row_in(&self, buckets: &Buckets) -> String {
        self.is_in(&self.row_type.present(&identifier(&self.column)), &self.row_type, buckets)
    }

    pub fn lookup_in(&self, buckets: &Buckets) -> String {
        self.is_in(&identifier(&self.column), &self.lookup_type, buckets)
    }

    /// Compares the bare column with constants where it can, so that indexes apply.
    fn is_in(&self, column: &str, kind: &Type, buckets: &Buckets) -> String {
        let compare = |operator: &str, bucket: i32| {
            let day = SAFE_DAYS.contains(&bucket).then(|| EPOCH + bucket.days());
            match (&self.scale, day) {
                (Scale::Numbers { .. }, _) | (_, None) => {
                    format!("{} {operator} {bucket}", self.bucket(&self.ticks(column, kind)))
                }
                (Scale::Seconds { zone, .. }, Some(day)) if kind.family() != Family::Date => {
                    format!("{column} {operator} {}", midnight(day, zone))
                }
                (_, Some(day)) => format!("{column} {operator} toDate('{day}')"),
            }
        };
        all([compare(">=", *buckets.start()), compare("<", buckets.end().saturating_add(1))])
    }
}

fn midnight(day: Date, zone: &str) -> String {
    format!("toStartOfDay(toDateTime('{day} 12:00:00', {zone}))")
}

/// Every time zone's day begins on this grid, so a coarsened time stays in its bucket.
const COARSEST_GRID: u64 = 900;

pub fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The column, with each time between two multiples of `grid` seconds moved to one second after
/// the first of them.
pub fn coarsened(column: &Column, grid: u64) -> String {
    let name = column.sql();
    match column.r#type.family() {
        _ if grid < 2 => name,
        Family::Instant { .. } if !column.r#type.base.starts_with("DateTime64") => {
            format!("({name} - (greatest(toUInt32({name}) % {grid}, 1) - 1))")
        }
        Family::Instant { scale } => {
            let (ticks, unit, second) = fine_ticks(&name, scale);
            let past = format!("positiveModulo({ticks}, toInt64({}))", grid * second);
            let moved = format!("toInt64({ticks} - {past} + ({past} != 0) * {second})");
            column.r#type.cast(&format!("fromUnixTimestamp64{unit}({moved})"))
        }
        _ => name,
    }
}

/// For a `DateTime64`: SQL for its ticks, their unit, and how many make a second.
fn fine_ticks(value: &str, scale: u32) -> (String, &'static str, u64) {
    let digits = scale.max(1).next_multiple_of(3);
    (format!("toUnixTimestamp64{}({value})", unit(digits)), unit(digits), 10u64.pow(digits))
}

/// The coarsened times of some days, numbered from 0: a point of the grid, what lies between it and
/// the next, and so on. The last slot is outside the days, and stands for all such times.
pub struct Slots {
    pub count: u64,
    /// SQL for the slot of a row.
    pub of_row: String,
    first_second: u64,
    grid: u64,
}

impl Slots {
    pub fn new(column: &Column, grid: u64, days: &Buckets) -> Option<Self> {
        // A day either way allows for any time zone.
        let (first, end) = (days.start().checked_sub(1)?, days.end().checked_add(2)?);
        let Family::Instant { scale } = column.r#type.family() else { return None };
        let is_safe = SAFE_DAYS.contains(&first) && SAFE_DAYS.contains(&end);
        if grid < 2 || column.r#type.nullable || !is_safe {
            return None;
        }
        let (ticks, _, second) = match column.r#type.base.starts_with("DateTime64") {
            true => fine_ticks(&column.sql(), scale),
            false => (format!("toUInt32({})", column.sql()), "", 1),
        };
        let first_second = first as u64 * SECONDS_A_DAY;
        let count = (end - first) as u64 * SECONDS_A_DAY / grid * 2;
        let slots = Self { count, of_row: String::new(), first_second, grid };
        Some(Self { of_row: slots.of_ticks(&ticks, second), ..slots })
    }

    fn of_ticks(&self, ticks: &str, second: u64) -> String {
        let (step, first) = (self.grid * second, self.first_second / self.grid * 2);
        let slot = format!("intDiv({ticks}, {step}) + intDiv({ticks} + {}, {step})", step - 1);
        format!("least(toUInt64({slot} - {first}), {})", self.count - 1)
    }

    /// SQL for the first slot that is not before that second.
    pub fn reached_by(&self, second: &str) -> String {
        self.of_ticks(&format!("greatest({second}, {})", self.first_second), 1)
    }
}

pub fn day_number(day: Date) -> i32 {
    (day - EPOCH).get_days()
}

/// The same buckets in as few ranges as possible.
pub fn merge(ranges: impl IntoIterator<Item = Buckets>) -> Vec<Buckets> {
    let mut ranges: Vec<_> = ranges.into_iter().collect();
    ranges.sort_by_key(|range| *range.start());
    let mut merged: Vec<Buckets> = Vec::new();
    for range in ranges {
        match merged.last_mut() {
            Some(last) if *range.start() <= last.end().saturating_add(1) => {
                *last = *last.start()..=*range.end().max(last.end());
            }
            _ => merged.push(range),
        }
    }
    merged
}

fn unit(digits: u32) -> &'static str {
    match digits {
        3 => "Milli",
        6 => "Micro",
        _ => "Nano",
    }
}
