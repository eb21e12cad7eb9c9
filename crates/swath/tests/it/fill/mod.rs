//! `fill`. Apart from `conformance` and `postgres`, these are on ClickHouse.

/// Makes a module of each function, with a test for each of the given arguments.
macro_rules! cases {
    (@tests [$($test:ident: $argument:expr),*]) => {$(
        #[test]
        fn $test() {
            case($argument);
        }
    )*};
    ($arguments:tt $(fn $name:ident($parameter:ident: $kind:ty) $body:block)*) => {$(
        mod $name {
            use super::*;

            fn case($parameter: $kind) $body

            cases!(@tests $arguments);
        }
    )*};
}

macro_rules! both_ways {
    ($(fn $name:ident($way:ident) $body:block)*) => {
        cases!([by_update: Way::Update, by_insert: Way::Insert] $(fn $name($way: Way) $body)*);
    };
}

mod changes;
mod concurrency;
mod conformance;
mod copies;
mod postgres;
mod refusals;
mod sweep;
mod tables;
mod timeline;
mod values;

use crate::support::clickhouse::Bed;

/// The way follows from the grants, so `Insert` also runs without `system.parts`.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Update,
    Insert,
}

pub const SCHEMA: &str = "CREATE TABLE candles (
        ts DateTime('UTC'), asset String, quote String, close Decimal(38, 14),
        volume Decimal(38, 14) DEFAULT 1, close_usd Decimal(38, 14), volume_usd Decimal(38, 14),
        version UInt64
    ) ENGINE = ReplacingMergeTree(version) PARTITION BY toYYYYMM(ts) ORDER BY (asset, quote, ts);
    CREATE TABLE rates (quote String, ts DateTime('UTC'), rate Decimal(38, 14))
    ENGINE = ReplacingMergeTree PARTITION BY toYYYYMM(ts) ORDER BY (quote, ts)";

pub const JOB: &str = r#"
    [jobs.usd]
    kind = "fill"
    table = "candles"
    where = "volume > 0"
    pending = "close_usd = 0"
    set = { close_usd = "close * rate", volume_usd = "volume * rate" }
    [[jobs.usd.tiers]]
    name = "oracle"
    lookup = "SELECT quote, ts, rate FROM rates FINAL"
    on = ["quote"]
    asof = "ts"
    within = "5m"
    [[jobs.usd.tiers]]
    name = "peg"
    lookup = "SELECT 'USDC' AS quote, 1 AS rate"
    on = ["quote"]
"#;

/// One candle of 10 EUR in each of January to March, and a rate of 2 for each.
const THREE_CANDLES: &str = "('2024-01-15', 'A', 'EUR', 10), ('2024-02-15', 'A', 'EUR', 10), ('2024-03-15', 'A', 'EUR', 10)";
const THREE_RATES: &str =
    "('EUR', '2024-01-15', 2), ('EUR', '2024-02-15', 2), ('EUR', '2024-03-15', 2)";

impl Way {
    pub fn bed(self, schema: &str, jobs: &str) -> Bed {
        let mut bed = Bed::with(schema, jobs);
        if self == Self::Insert {
            bed.swath("setup").exits(0);
            bed.restrict();
        }
        bed
    }

    /// Candles are `(ts, asset, quote, close)`, and rates `(quote, ts, rate)`.
    pub fn prices(self, candles: &str, rates: &str) -> Bed {
        let bed = self.bed(SCHEMA, JOB);
        add_candles(&bed, candles);
        add_rates(&bed, rates);
        bed
    }

    pub fn three_months(self) -> Bed {
        self.prices(THREE_CANDLES, THREE_RATES)
    }

    /// Text that only the statement that writes the table holds.
    pub fn write_statement(self) -> &'static str {
        match self {
            Self::Update => "ALTER TABLE",
            Self::Insert => "`.`candles` (*",
        }
    }
}

pub fn add_candles(bed: &Bed, values: &str) {
    bed.sql(&format!("INSERT INTO candles (ts, asset, quote, close) VALUES {values}"));
}

pub fn add_rates(bed: &Bed, values: &str) {
    bed.sql(&format!("INSERT INTO rates VALUES {values}"));
}

pub fn prices(bed: &Bed) -> String {
    bed.sql("SELECT close_usd FROM candles FINAL ORDER BY ts, asset")
}

/// The job with more of its own keys.
pub fn job_with(keys: &str) -> String {
    JOB.replace("kind = \"fill\"", &format!("kind = \"fill\"\n{keys}"))
}
