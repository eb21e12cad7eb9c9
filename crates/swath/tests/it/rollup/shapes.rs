//! Partition keys, time zones, aggregate states and jobs that cannot work.

use super::*;

#[test]
fn r5_local_days_count_the_repeated_hour_once() {
    for (source_key, bucket) in [
        ("toYYYYMM(ts)", "toStartOfDay"),
        ("toDate(ts)", "toStartOfDay"),
        ("toStartOfHour(ts)", "toStartOfHour"),
    ] {
        let local = format!("{bucket}(ts, 'Europe/Vienna')");
        let bed = Bed::with(
            &SCHEMA
                .replace("toYYYYMM(ts)", source_key)
                .replace("hour DateTime('UTC')", "hour DateTime('Europe/Vienna')")
                .replace("toYYYYMM(hour)", "toDate(hour)"),
            &HOURLY.replace("toStartOfHour(ts)", &local),
        );
        bed.sql("INSERT INTO events SELECT toDateTime('2025-10-25 21:00:00', 'UTC') + number * 1800, 'a', 1 FROM numbers(56)");
        bed.json("run --batch 60");
        add(&bed, "('2025-10-26 00:30:00', 'a', 100), ('2025-10-26 01:30:00', 'a', 1000)");
        bed.run();
        let days = bed.sql("SELECT sum(v) FROM hourly GROUP BY toDate(hour) ORDER BY toDate(hour)");
        assert_eq!(days, "2; 1150; 4", "{source_key}");
        bed.assert_settled();
    }
}

#[test]
fn source_and_target_may_be_partitioned_any_way() {
    let keys = [
        ("k", "toYYYYMM(hour)"),
        ("tuple()", "(toYYYYMM(hour), k)"),
        ("toYear(ts)", "toMonday(hour)"),
        ("(k, toYYYYMMDD(ts))", "(toYear(hour), toMonth(hour))"),
        ("toYYYYMM(ts)", "tuple()"),
        ("toYYYYMM(ts)", "k"),
    ];
    for (source, target) in keys {
        let bed =
            two_levels(&SCHEMA.replace("toYYYYMM(ts)", source).replace("toYYYYMM(hour)", target));
        bed.run();
        add(&bed, "('2024-02-14', 'b', 5), ('2024-02-14', 'a', 1)");
        assert_eq!(bed.slices_worked(), [1, 1], "{source} to {target}");
        assert_eq!(weeks(&bed), "3; 11; 5; 100", "{source} to {target}");
        bed.sql("ALTER TABLE events DELETE WHERE k = 'b'");
        bed.run();
        assert_eq!(weeks(&bed), "3; 11; 100", "{source} to {target}");
        bed.assert_settled();
    }
}

#[test]
fn a_materialized_views_target_is_backfilled_up_to_a_cutoff() {
    let bed = built();
    let select = "SELECT toDate(ts) AS day, k, uniqState(v) AS kinds, avgState(v / 3) AS mean, sumSimpleState(v) AS total FROM events GROUP BY day, k";
    bed.jobs(&format!(
        "[jobs.daily]\nkind = 'rollup'\nsource = 'events'\nbucket = 'toDate(ts)'\ntarget = 'daily'\nuntil = '2024-03-01'\nselect = '{select}'"
    ));
    bed.sql(&format!(
        "CREATE TABLE daily ENGINE = AggregatingMergeTree PARTITION BY toYYYYMM(day) ORDER BY (k, day) EMPTY AS {select};
         CREATE MATERIALIZED VIEW feed TO daily AS {select}"
    ));
    add(&bed, "('2024-02-14', 'a', 20), ('2024-03-13', 'a', 200)");
    bed.run();
    let merged = "SELECT uniqMerge(kinds), sum(total) FROM daily GROUP BY day ORDER BY day";
    assert_eq!(bed.sql(merged), "2 3; 2 30; 1 200");
    add(&bed, "('2024-02-14', 'a', 40)");
    bed.run();
    assert_eq!(bed.sql(merged), "2 3; 3 70; 1 200");
    bed.assert_settled();
}

#[test]
fn a_missing_target_comes_with_a_statement_that_works() {
    let bed = two_levels(SCHEMA);
    bed.sql("DROP TABLE hourly");
    let error = bed.swath("--json run hourly").exits(1).json()["jobs"][0]["error"].take();
    let error = error.as_str().unwrap();
    bed.sql(&error[error.find("CREATE TABLE").unwrap()..]);
    bed.run();
    assert_eq!(weeks(&bed), "3; 10; 100");
}

#[test]
fn a_rollup_that_cannot_be_right_is_refused() {
    let bed = two_levels(SCHEMA);
    add(&bed, "('2024-02-02', 'a', 9223372036854775807)");
    let mistakes = [
        ("toStartOfHour", "toStartOfYear", "does not fit in one partition"),
        ("toStartOfHour(ts) AS", "toMonday(ts) AS", "puts some rows in another partition"),
        (
            "toStartOfHour(ts) AS hour, k, sum(v) AS v FROM events GROUP BY hour,",
            "min(ts) - 1e7 AS hour, k, sum(v) AS v FROM events GROUP BY",
            "must be the bucket",
        ),
        ("bucket = \"toStartOfHour(ts)", "bucket = \"k", "must give a date or time"),
        ("source = \"events", "source = \"weekly", "the tables that `select` reads are"),
        ("AS v FROM", "AS vv FROM", "no column `vv`; did you mean `v`?"),
        ("sum(v)", "sum(toInt128(v) + 9223372036854775807)", "cannot be safely converted"),
    ];
    for (right, wrong, cause) in mistakes {
        bed.jobs(&HOURLY.replace(right, wrong));
        bed.swath("run").exits(1).says(cause);
        assert_eq!(hours(&bed), "", "{wrong}");
    }
}

#[test]
fn a_null_time_goes_to_the_bucket_that_is_given_for_it() {
    let bed = Bed::with(
        "CREATE TABLE events (ts Nullable(DateTime('UTC')), k String, v Int64) ENGINE = MergeTree ORDER BY k;
         CREATE TABLE hourly (hour DateTime('UTC'), k String, v Int64) ENGINE = MergeTree PARTITION BY toYYYYMM(hour) ORDER BY k",
        &HOURLY.replace("(ts)", "(ifNull(ts, toDateTime(0, 'UTC')))"),
    );
    add(&bed, "('2024-01-10', 'a', 1), (NULL, 'a', 2)");
    bed.run();
    assert_eq!(hours(&bed), "2; 1");
}

#[test]
fn a_time_or_an_element_that_does_not_fit_is_an_error() {
    let cases = [
        ("Date", "toDate32('1970-01-01') + v - 300", "outside the range of Date"),
        ("DateTime", "toDateTime64(v - 300, 3)", "outside the range of DateTime"),
        ("Array(UInt8)", "[300 - v]", "cannot be safely converted"),
    ];
    for (kind, value, cause) in cases {
        let job = HOURLY.replace("sum(v) AS v", &format!("any({value}) AS x"));
        let bed = Bed::with(&format!("{SCHEMA};\nALTER TABLE hourly ADD COLUMN x {kind}"), &job);
        add(&bed, "('2024-01-10', 'a', 300)");
        assert_eq!(bed.run(), 1);
        add(&bed, "('2024-02-10', 'a', 1)");
        bed.swath("run").exits(1).says(cause);
    }
}
