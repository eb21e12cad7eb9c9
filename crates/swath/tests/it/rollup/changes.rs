//! What is rebuilt, and what is not.

use super::*;
use crate::retention::{declare_retention, run_into_conflict};

#[test]
fn r1_a_change_rebuilds_its_partition_at_every_level_and_no_other() {
    let bed = built();
    let changes = [
        (
            "INSERT INTO events VALUES ('2024-02-14 00:59:59', 'a', 20), ('2024-02-14', 'b', 5)",
            "3; 30; 5; 100",
        ),
        ("ALTER TABLE events UPDATE v = 40 WHERE v = 20", "3; 50; 5; 100"),
        ("DELETE FROM events WHERE v = 5", "3; 50; 100"),
        ("INSERT INTO events VALUES ('2024-02-14', 'c', 7)", "3; 50; 7; 100"),
        ("ALTER TABLE events DELETE WHERE v = 7", "3; 50; 100"),
    ];
    for (change, expected) in changes {
        bed.sql(change);
        assert_eq!(bed.slices_worked(), [1, 1], "{change}");
        assert_eq!([hours(&bed), weeks(&bed)], [expected; 2], "{change}");
        bed.assert_settled();
    }
    bed.sql("OPTIMIZE TABLE events FINAL;\nOPTIMIZE TABLE hourly FINAL");
    bed.assert_settled();
    bed.assert_no_scratch();
}

#[test]
fn r2_a_week_that_straddles_two_months_counts_each_row_once() {
    let bed = built();
    add(&bed, "('2024-01-30', 'a', 1000)");
    bed.run();
    add(&bed, "('2024-02-02', 'a', 2000)");
    assert_eq!(bed.slices_worked(), [1, 1]);
    assert_eq!(
        bed.sql("SELECT _partition_id, v FROM weekly WHERE week = '2024-01-29'"),
        "202401 3000"
    );
    add(&bed, "('2024-02-20', 'a', 4)");
    assert_eq!(bed.slices_worked(), [1, 1]);
    assert_eq!(weeks(&bed), "3; 3000; 10; 4; 100");
    bed.assert_settled();
}

#[test]
fn r3_a_month_whose_rows_are_all_deleted_becomes_empty() {
    for deletion in [
        "ALTER TABLE events DELETE WHERE toYYYYMM(ts) = 202402",
        "DELETE FROM events WHERE ts >= '2024-02-01' AND ts < '2024-03-01'",
        "ALTER TABLE events DELETE IN PARTITION 202402 WHERE 1",
        "ALTER TABLE events DELETE WHERE v = 10",
        "DELETE FROM events WHERE v = 10",
    ] {
        let bed = built();
        bed.sql(deletion);
        if !deletion.contains("v = 10") {
            bed.jobs(&format!("{WEEKLY}{HOURLY}{}", declare_retention("events", "forever")));
        }
        bed.run();
        assert_eq!([hours(&bed), weeks(&bed)], ["3; 100"; 2], "{deletion}");
        add(&bed, "('2024-02-14', 'a', 11)");
        bed.run();
        assert_eq!(weeks(&bed), "3; 11; 100", "{deletion}");
        bed.assert_settled();
    }
}

#[test]
fn r7_columns_match_by_name_and_the_target_may_grow() {
    let bed = built();
    bed.sql("ALTER TABLE hourly ADD COLUMN note String DEFAULT 'new' FIRST, ADD INDEX by_v v TYPE minmax");
    bed.jobs(&HOURLY.replace(
        "toStartOfHour(ts) AS hour, k, sum(v) AS v",
        "sum(v) * 2 AS v, k, toStartOfHour(ts) AS hour",
    ));
    assert_eq!(bed.planned("hourly")[0], "202401 changed_definition");
    bed.run();
    assert_eq!(
        bed.sql("SELECT note, k, v FROM hourly ORDER BY hour"),
        "new a 6; new a 20; new a 200"
    );
    bed.assert_settled();
}

#[test]
fn r8_deduplication_does_not_swallow_a_rebuild() {
    let bed = two_levels(
        &SCHEMA
            .replace("(k, hour)", "(k, hour) SETTINGS non_replicated_deduplication_window = 100"),
    );
    for _ in 0..3 {
        bed.run();
        assert_eq!(hours(&bed), "3; 10; 100");
        bed.sql("ALTER TABLE hourly UPDATE v = 0 WHERE 1");
    }
}

#[test]
fn a_target_that_was_tampered_with_is_found_and_mended() {
    let bed = built();
    bed.sql("ALTER TABLE weekly DROP PARTITION 202401;\nINSERT INTO weekly VALUES ('2024-02-12', 'x', 1)");
    bed.swath("verify weekly").exits(1).says("2 differences").says("the SELECT").says("the target");
    bed.run();
    assert_eq!(weeks(&bed), "3; 10; 100");
}

#[test]
fn a_joined_table_and_final_are_followed() {
    let bed = Bed::with(
        &format!(
            "{};\nCREATE TABLE weights (k String, w Int64) ENGINE = ReplacingMergeTree ORDER BY k;
             INSERT INTO weights VALUES ('a', 2)",
            SCHEMA.replacen("MergeTree", "ReplacingMergeTree", 1)
        ),
        &HOURLY.replace(
            "sum(v) AS v FROM events",
            "sum(v * w) AS v FROM events FINAL JOIN weights FINAL USING k",
        ),
    );
    add(&bed, "('2024-01-16', 'a', 1), ('2024-02-16', 'a', 1)");
    bed.run();
    add(&bed, "('2024-01-16', 'a', 5)");
    assert_eq!((bed.slices_worked(), &*hours(&bed)), (vec![1], "10; 2"));
    bed.sql("TRUNCATE TABLE weights;\nINSERT INTO weights VALUES ('a', 3)");
    assert_eq!(bed.planned("hourly"), ["202401 changed_lookup", "202402 changed_lookup"]);
    run_into_conflict(&bed, "hourly");
    let project = std::fs::read_to_string(bed.path().join("swath.toml")).unwrap();
    bed.write("swath.toml", project + &declare_retention("weights", "forever"));
    bed.run();
    assert_eq!(hours(&bed), "15; 3");
    bed.assert_settled();
}

#[test]
fn a_select_that_looks_across_buckets_is_still_right() {
    let bed = built();
    bed.jobs(&HOURLY.replace("sum(v) AS v", "sum(sum(events.v)) OVER (ORDER BY hour) AS v"));
    bed.run();
    add(&bed, "('2024-01-16 10:00:00', 'a', 1000)");
    bed.swath("plan").says("any change redoes every slice: the SELECT uses OVER");
    bed.run();
    assert_eq!(hours(&bed), "1003; 1013; 1113");
    bed.assert_settled();
}

#[test]
fn a_row_whose_new_version_has_another_time_leaves_its_old_bucket() {
    for partitions in ["", "PARTITION BY toYYYYMM(ts)"] {
        let engine = format!("ReplacingMergeTree {partitions} ORDER BY k");
        let schema =
            SCHEMA.replacen("MergeTree PARTITION BY toYYYYMM(ts) ORDER BY (k, ts)", &engine, 1);
        let bed = Bed::with(&schema, &HOURLY.replace("FROM events", "FROM events FINAL"));
        bed.sql("SYSTEM STOP MERGES events");
        add(&bed, "('2024-01-10', 'a', 10), ('2024-01-10', 'b', 1), ('2024-02-10', 'c', 100)");
        bed.run();
        for (moved, expected) in [("'a', 20", "1; 100; 20"), ("'b', 2", "100; 20; 2")] {
            add(&bed, &format!("('2024-03-10', {moved})"));
            bed.run();
            assert_eq!(hours(&bed), expected, "{partitions}");
        }
        bed.assert_settled();
        assert_eq!(bed.swath("plan").stdout.contains("FINAL can fold"), !partitions.is_empty());
        bed.jobs(&format!(
            "{}settings.do_not_merge_across_partitions_select_final = 1",
            HOURLY.replace("FROM events", "FROM events FINAL")
        ));
        bed.swath("plan").hides("FINAL can fold");
    }
}

#[test]
fn a_time_that_is_chosen_among_rows_is_chosen_among_all() {
    let selects = [
        ("(SELECT k, min(e.ts) AS ts, sum(v) AS v FROM events e GROUP BY k)", "2024-01-16 3"),
        (
            "(SELECT k, s.seen AS ts, 1 AS v FROM (SELECT k, argMax(ts, v) AS seen FROM events GROUP BY k) s)",
            "2024-03-13 1",
        ),
        ("(SELECT DISTINCT ON (k) * FROM events ORDER BY ts DESC)", "2024-03-13 2"),
    ];
    for (rows, expected) in selects {
        let bed = Bed::with(SCHEMA, &HOURLY.replace("FROM events", &format!("FROM {rows}")));
        for event in ["('2024-01-16', 'a', 1)", "('2024-03-13', 'a', 2)"] {
            add(&bed, event);
            bed.run();
        }
        assert_eq!(bed.sql("SELECT toDate(hour), v FROM hourly"), expected);
        bed.assert_settled();
    }
}
