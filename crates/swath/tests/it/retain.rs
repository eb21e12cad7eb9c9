//! `retain`.

use crate::support::clickhouse::Bed;
use crate::support::proxy::{Moment, Proxy};
use crate::{rollup, snapshot};

pub fn prune(table: &str) -> String {
    format!("\n[jobs.prune]\nkind = 'retain'\ntable = '{table}'\nkeep = '13 months'\n")
}

/// One reading that has expired, and one that has not.
fn readings() -> Bed {
    let bed = Bed::with(snapshot::SCHEMA, &format!("{}{}", prune("readings"), snapshot::JOB));
    snapshot::add(&bed, "('2021-01-10', 1, 1), (now() - INTERVAL 12 MONTH, 1, 2)");
    bed
}

fn left(bed: &Bed) -> String {
    bed.sql("SELECT price FROM readings ORDER BY ts")
}

#[test]
fn t1_a_partition_is_kept_until_the_snapshot_has_it() {
    let bed = readings();
    for command in ["plan prune", "status prune"] {
        bed.swath(command).exits(0).says("202101: expired, but `keep` has not confirmed it");
    }
    assert_eq!(bed.job("run prune")["slices_held"], 1);
    bed.json("run keep");
    assert_eq!(bed.planned("prune"), ["202101 expired"]);
    assert_eq!(left(&bed), "1; 2");
    assert_eq!(bed.job("run prune")["rows_dropped"], 1);
    assert_eq!([left(&bed), snapshot::rates(&bed)], ["2", "1; 2"]);
    bed.assert_settled();
}

#[test]
fn t1_a_paused_failing_or_broken_snapshot_holds_everything() {
    let bed = readings();
    bed.json("run keep");
    bed.swath("pause keep").exits(0);
    bed.swath("run").exits(0).says("paused");
    bed.swath("status prune").says("`keep` is paused");
    bed.swath("resume").exits(0);

    bed.sql("INSERT INTO assets VALUES ('FAKE', 2)");
    bed.swath("run").exits(1).says("blocked");
    bed.swath("status prune").says("`keep` is failing");

    bed.sql("RENAME TABLE assets TO elsewhere");
    bed.swath("run prune").exits(0);
    bed.swath("status prune").says("`keep` cannot be checked");
    assert_eq!(left(&bed), "1; 2");
}

#[test]
fn a_row_that_arrives_between_the_check_and_the_drop_is_not_lost() {
    for merge in ["SELECT 1", "OPTIMIZE TABLE readings FINAL"] {
        let mut bed = readings();
        let (proxy, admin) = (Proxy::before(&mut bed), bed.admin.clone());
        proxy.meanwhile(Moment::Before, "DROP PART", move || {
            admin.sql(&format!("INSERT INTO readings VALUES ('2021-01-11', 1, 7);\n{merge}"));
        });
        bed.run();
        proxy.assert_sprung();
        assert!(left(&bed).contains('7'), "{merge}");
        bed.run();
        assert_eq!([left(&bed), snapshot::rates(&bed)], ["2", "1; 7; 2"], "{merge}");
    }
}

#[test]
fn t2_a_backfill_into_an_expired_month_is_rolled_up_first_and_harms_nothing() {
    let bed = rollup::two_levels(rollup::SCHEMA);
    bed.jobs(&format!("{}{}{}", prune("events"), rollup::HOURLY, rollup::WEEKLY));
    let events = || bed.sql("SELECT count() FROM events");
    bed.run();
    assert_eq!([events(), rollup::weeks(&bed)], ["0", "3; 10; 100"]);

    rollup::add(&bed, "('2024-01-17', 'a', 4), ('2024-01-16 10:00:00', 'b', 5)");
    bed.run();
    assert_eq!(
        [events(), rollup::hours(&bed), rollup::weeks(&bed)],
        ["0", "3; 5; 4; 10; 100", "7; 5; 10; 100"]
    );
    bed.assert_settled();

    // This one belongs to an hour whose other rows are gone, so it can be neither added nor dropped.
    rollup::add(&bed, "('2024-01-16 10:00:00', 'a', 1000)");
    crate::retention::run_into_conflict(&bed, "hourly");
    assert_eq!([events(), rollup::weeks(&bed)], ["1", "7; 5; 10; 100"]);
    assert_eq!(bed.job("run prune")["slices_held"], 1);
}

#[test]
fn a_rollups_dropped_partitions_are_not_built_again() {
    let bed = rollup::built();
    bed.jobs(&format!("{}{}{}", prune("hourly"), rollup::HOURLY, rollup::WEEKLY));
    bed.run();
    assert_eq!([rollup::hours(&bed), rollup::weeks(&bed)], ["", "3; 10; 100"]);
    bed.assert_settled();
}

#[test]
fn a_fill_holds_the_lookup_rows_that_it_has_yet_to_use() {
    let bed = crate::fill::Way::Update.three_months();
    bed.jobs(&format!("{}{}", prune("rates"), crate::fill::JOB));
    bed.json("run --max-slices 1");
    assert_eq!(bed.sql("SELECT toMonth(ts) FROM rates ORDER BY ts"), "2; 3");
    bed.run();
    assert_eq!(
        [bed.sql("SELECT count() FROM rates"), crate::fill::prices(&bed)],
        ["0", "20; 20; 20"]
    );
}

#[test]
fn t3_a_snapshots_target_cannot_be_pruned() {
    let bed = readings();
    bed.jobs(&format!("{}{}", prune(&format!("`{}`.kept", bed.admin.database)), snapshot::JOB));
    for command in ["run", "run keep", "plan"] {
        bed.swath(command).exits(2).says("keeps the only copy");
    }
    bed.jobs(&prune("readings").replace("13 months", "13m"));
    bed.swath("run").exits(2).says("in words");
    bed.jobs(&prune("assets"));
    bed.swath("run").exits(1).says("exactly one date or time column");
    assert_eq!([left(&bed), snapshot::rates(&bed)], ["1; 2", ""]);
}

#[test]
fn a_low_cardinality_time_is_not_taken_for_1970() {
    let schema =
        rollup::SCHEMA.replacen("ts DateTime('UTC')", "ts LowCardinality(DateTime('UTC'))", 1);
    let schema = schema.replacen(
        "(k, ts)",
        "(k, ts) SETTINGS allow_suspicious_low_cardinality_types = 1",
        1,
    );
    let bed = Bed::with(&schema, &format!("{}{}", prune("events"), rollup::HOURLY));
    rollup::add(&bed, "('2021-01-10', 'a', 1), (now(), 'a', 2)");
    bed.run();
    assert_eq!([bed.sql("SELECT v FROM events"), rollup::hours(&bed)], ["2", "1; 2"]);
}
