//! `rollup`.

mod changes;
mod expiry;
mod faults;
mod shapes;

use crate::support::clickhouse::Bed;

pub const SCHEMA: &str = "CREATE TABLE events (ts DateTime('UTC'), k String, v Int64)
    ENGINE = MergeTree PARTITION BY toYYYYMM(ts) ORDER BY (k, ts);
    CREATE TABLE hourly (hour DateTime('UTC'), k String, v Int64)
    ENGINE = MergeTree PARTITION BY toYYYYMM(hour) ORDER BY (k, hour);
    CREATE TABLE weekly (week Date, k String, v Int64)
    ENGINE = MergeTree PARTITION BY toYYYYMM(week) ORDER BY (k, week)";

pub const HOURLY: &str = r#"
    [jobs.hourly]
    kind = "rollup"
    source = "events"
    bucket = "toStartOfHour(ts)"
    target = "hourly"
    select = "SELECT toStartOfHour(ts) AS hour, k, sum(v) AS v FROM events GROUP BY hour, k"
"#;

pub const WEEKLY: &str = r#"
    [jobs.weekly]
    kind = "rollup"
    source = "hourly"
    bucket = "toMonday(hour)"
    target = "weekly"
    select = "SELECT toMonday(hour) AS week, k, sum(v) AS v FROM hourly GROUP BY week, k"
"#;

/// Two levels, not yet run, over events of 1 and 2 in January, 10 in February and 100 in March.
pub fn two_levels(schema: &str) -> Bed {
    let bed = Bed::with(schema, &format!("{WEEKLY}{HOURLY}"));
    add(
        &bed,
        "('2024-01-16 10:00:00', 'a', 1), ('2024-01-16 10:30:00', 'a', 2), ('2024-02-14', 'a', 10), ('2024-03-13', 'a', 100)",
    );
    bed
}

pub fn built() -> Bed {
    let bed = two_levels(SCHEMA);
    bed.run();
    bed
}

pub fn add(bed: &Bed, events: &str) {
    bed.sql(&format!("INSERT INTO events (ts, k, v) VALUES {events}"));
}

pub fn hours(bed: &Bed) -> String {
    bed.sql("SELECT v FROM hourly ORDER BY hour, k")
}

pub fn weeks(bed: &Bed) -> String {
    bed.sql("SELECT v FROM weekly ORDER BY week, k")
}
