//! The order of slices, budgets and guards.

use super::*;
use crate::support::proxy::{Moment, Proxy};

/// One partition of many granules.
pub fn add_many(bed: &Bed, count: u64) {
    bed.sql(&format!(
        "INSERT INTO candles (ts, asset, quote, close) SELECT toDateTime('2024-01-01', 'UTC') + number % 1000,
         toString(intDiv(number, 1000)), 'USDC', 1 + number % 7 FROM numbers({count})"
    ));
}

pub const WRONG: &str = "SELECT countIf(close_usd != close) FROM candles FINAL";

both_ways! {
    fn f3_history_is_visited_in_order_and_rests(way) {
        let bed = way.three_months();
        bed.sql("ALTER TABLE rates DROP PARTITION 202401");
        for expected in ["0; 0; 0", "0; 20; 0", "0; 20; 20"] {
            let report = bed.job("run --max-slices 1");
            assert_eq!([&report["slices_worked"], &report["slices_exhausted"]], [1, 1]);
            assert_eq!(report["outcome"], if expected.ends_with("20") { "done" } else { "out_of_budget" });
            assert_eq!(prices(&bed), expected);
        }
        bed.assert_settled();
    }

    fn f17_a_row_in_2100_does_not_push_fresh_rows_out_of_the_window(way) {
        let bed = way.three_months();
        add_candles(&bed, "('2100-01-01', 'A', 'USDC', 1), (now(), 'fresh', 'USDC', 7)");
        bed.jobs(&job_with("live = 1"));
        bed.json("run --max-slices 1");
        assert_eq!(prices(&bed), "0; 0; 0; 7; 0");
    }

    fn f18_a_slice_too_big_for_the_budget_converges_under_inserts(way) {
        let mut bed = way.prices("", "");
        add_many(&bed, 60_000);
        let proxy = Proxy::before(&mut bed);
        // Each run's second write never returns, so the budget must end the run.
        let mut wrong = bed.admin.number(WRONG);
        for run in 0..2 {
            let (admin, (release, released)) = (bed.admin.clone(), std::sync::mpsc::channel::<()>());
            proxy.meanwhile(Moment::During, way.write_statement(), move || {
                admin.sql(&format!("INSERT INTO candles (ts, asset, quote, close) VALUES ('2024-01-20', '!{run}', 'USDC', 3)"));
            });
            proxy.meanwhile(Moment::Before, way.write_statement(), move || _ = released.recv());
            assert_eq!(bed.job("run --budget 5s --batch 10000")["outcome"], "out_of_budget");
            drop(release);
            let left = bed.admin.number(WRONG);
            assert!(0 < left && left < wrong, "{left} of {wrong}");
            wrong = left;
        }
        bed.run();
        assert_eq!(bed.sql(WRONG), "0");
        bed.assert_settled();
        bed.assert_no_scratch();
    }

    fn ranges_of_a_slice_cover_it_once(way) {
        let bed = way.prices("", "");
        add_many(&bed, 50_000);
        let report = bed.job("run --batch 9000");
        assert_eq!([&report["slices_worked"], &report["rows_written"]], [1, 50_000]);
        assert_eq!(bed.sql(WRONG), "0");
        bed.assert_settled();
    }
}

#[test]
fn history_can_be_served_newest_first() {
    let bed = Way::Update.three_months();
    bed.jobs(&job_with("order = 'newest'"));
    bed.json("run --max-slices 1");
    assert_eq!(prices(&bed), "0; 0; 20");
}

#[test]
fn planning_and_counting_write_nothing() {
    let bed = Way::Update.three_months();
    assert_eq!(bed.job("run --max-slices 0")["rows_pending"], 3);
    bed.swath("plan --sql").exits(0).says("ALTER TABLE");
    bed.swath("status").exits(0).says("202401 ··· 202403");
    bed.swath("verify").exits(1);
    assert_eq!((prices(&bed), bed.own_tables()), ("0; 0; 0".to_owned(), String::new()));
}

#[test]
fn every_guard_runs_and_prints_its_offenders() {
    let bed = Way::Update.three_months();
    bed.write(
        "late.sql",
        "SELECT ts FROM candles WHERE ts > '2024-02-01'; -- saved with a comment",
    );
    bed.jobs(&job_with(
        "guards = { fine = 'SELECT 1 WHERE 0', late = 'late.sql', odd = 'SELECT 7 AS n' }",
    ));
    bed.swath("run")
        .exits(1)
        .says("ts = 2024-02-15")
        .says("ts = 2024-03-15")
        .says("n = 7")
        .hides("fine");
    assert_eq!(prices(&bed), "0; 0; 0");
    bed.swath("status --check").exits(1).says("guard `late`");
}

#[test]
fn an_update_of_many_partitions_leaves_the_others_alone() {
    let bed = Bed::with(
        "CREATE TABLE t (p UInt8, v UInt8) ENGINE = MergeTree PARTITION BY p ORDER BY p;
         INSERT INTO t SELECT number, 0 FROM numbers(80)",
        "[jobs.j]\nkind = 'fill'\ntable = 't'\nset.v = 'p + 1'",
    );
    bed.swath("run --max-slices 60");
    assert_eq!(bed.sql("SELECT countIf(v = p + 1), countIf(v = 0) FROM t"), "60 20");
    assert_eq!(bed.run(), 20);
    bed.assert_settled();
}
