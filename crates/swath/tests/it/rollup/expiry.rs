//! Input that has expired freezes what was built from it.

use super::*;
use crate::support::proxy::{Moment, Proxy};

#[test]
fn r4_a_dropped_month_stays_until_it_is_restated_by_force() {
    let bed = built();
    // The DELETE must not be taken for the cause.
    bed.sql("DELETE FROM events WHERE v = 2;\nALTER TABLE events DROP PARTITION 202402");
    bed.run();
    assert_eq!(weeks(&bed), "1; 10; 100");
    bed.assert_settled();
    bed.swath("status hourly").says("202402: some of its input has expired");
    assert_eq!(bed.job("verify hourly")["rows_unverifiable"], 1);

    bed.sql("DROP TABLE swath_frontier");
    bed.swath("restate hourly").exits(0).says("--force");
    bed.run();
    assert_eq!(weeks(&bed), "1; 10; 100");
    bed.swath("restate hourly --force --from 202402 --to 202402").exits(0);
    bed.run();
    assert_eq!(weeks(&bed), "1; 100");
}

#[test]
fn r4_a_partly_dropped_month_keeps_its_old_buckets_and_updates_the_rest() {
    for loses_frontier in [false, true] {
        let bed = two_levels(&SCHEMA.replace("toYYYYMM(ts)", "toDate(ts)"));
        add(&bed, "('2024-01-20', 'a', 4), ('2024-01-25', 'a', 5)");
        bed.run();
        bed.sql("ALTER TABLE events DROP PARTITION '2024-01-16'");
        add(&bed, "('2024-01-25', 'a', 1)");
        if loses_frontier {
            bed.sql("DROP TABLE swath_frontier");
        }
        bed.run();
        assert_eq!(hours(&bed), "3; 4; 6; 10; 100");
        bed.assert_settled();
    }
}

#[test]
fn r4_rows_that_a_ttl_takes_stay_in_the_target() {
    let bed = Bed::with(&SCHEMA.replace("toYYYYMM(ts)", "intDiv(toYear(ts), 10000)"), HOURLY);
    add(
        &bed,
        "(now() - INTERVAL 40 DAY, 'a', 1), (now() - INTERVAL 20 DAY, 'a', 2), (toStartOfHour(now() - INTERVAL 1 DAY), 'a', 4)",
    );
    bed.run();
    bed.sql("ALTER TABLE events MODIFY TTL ts + INTERVAL 10 DAY");
    assert_eq!(bed.sql("SELECT v FROM events"), "4");
    bed.sql("INSERT INTO events SELECT * FROM events");
    bed.run();
    assert_eq!(hours(&bed), "1; 2; 8");
    bed.assert_settled();
}

#[test]
fn r4_a_ttl_on_another_column_freezes_too() {
    let bed = built();
    bed.sql(
        "ALTER TABLE events ADD COLUMN keep_until DateTime DEFAULT if(v = 2, now() - 5, now() + 100000);
         ALTER TABLE events MODIFY TTL keep_until",
    );
    assert_eq!(bed.sql("SELECT count() FROM events"), "3");
    bed.run();
    assert_eq!(hours(&bed), "3; 10; 100");
}

#[test]
fn a_straddling_week_keeps_the_part_that_has_expired() {
    let bed = built();
    add(&bed, "('2024-01-30', 'a', 1000), ('2024-02-02', 'a', 2000)");
    bed.run();
    bed.jobs(&WEEKLY.replace("kind", "recheck = '0s'\nkind"));
    bed.sql("ALTER TABLE hourly DROP PARTITION 202401");
    bed.run();
    bed.run();
    assert_eq!(weeks(&bed), "3; 3000; 10; 100");
}

#[test]
fn a_drop_between_the_survey_and_the_read_harms_nothing() {
    let mut bed = built();
    let (proxy, admin) = (Proxy::before(&mut bed), bed.admin.clone());
    add(&bed, "('2024-02-14', 'a', 1)");
    proxy.meanwhile(Moment::Before, "CREATE TABLE", move || {
        _ = admin.sql("ALTER TABLE events DROP PARTITION 202402")
    });
    // The new row went before it was read.
    crate::retention::run_into_conflict(&bed, "hourly");
    proxy.assert_sprung();
    assert_eq!(hours(&bed), "3; 10; 100");
}

#[test]
fn an_expired_partition_of_a_joined_table_freezes_its_time() {
    let bed = built();
    bed.sql(
        "CREATE TABLE rates (day Date, w Int64) ENGINE = MergeTree PARTITION BY toYYYYMM(day) ORDER BY day;
         INSERT INTO rates VALUES ('2024-01-16', 2), ('2024-02-14', 2), ('2024-03-13', 2)",
    );
    bed.jobs(&HOURLY.replace(
        "sum(v) AS v FROM events",
        "sum(v * w) AS v FROM events JOIN rates ON day = toDate(ts)",
    ));
    bed.run();
    bed.sql("ALTER TABLE rates DROP PARTITION 202402");
    bed.run();
    assert_eq!(hours(&bed), "6; 20; 200");
}
