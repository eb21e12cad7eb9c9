//! Lookups that are large enough for a run to keep a copy of.

use super::*;
use crate::support::proxy::{Moment, Proxy, Then};

const COPIES: &str = "ENGINE = Memory AS SELECT `quote`";

/// The peg would price these candles at 1, were the readings lost.
fn with_many_rates() -> Bed {
    let bed = Way::Update.bed(SCHEMA, JOB);
    add_candles(&bed, "('2024-01-15', 'A', 'USDC', 10), ('2024-02-10', 'A', 'USDC', 10)");
    bed.sql("INSERT INTO rates SELECT 'USDC', toDateTime('2024-01-01', 'UTC') + number * 60, 2 FROM numbers(60000)");
    bed
}

#[test]
fn a_first_run_reads_the_lookup_once_for_all_its_batches() {
    let mut bed = with_many_rates();
    let (proxy, admin) = (Proxy::before(&mut bed), bed.admin.clone());
    proxy.meanwhile(Moment::After, COPIES, move || {
        drop(admin.sql("ALTER TABLE rates RENAME COLUMN rate TO away"))
    });
    bed.json("run --batch 1");
    assert_eq!(prices(&bed), "20; 20");
    bed.sql("ALTER TABLE rates RENAME COLUMN away TO rate");
    bed.assert_no_scratch();
    assert_eq!(bed.run(), 0);
}

#[test]
fn a_copy_that_vanishes_never_lets_the_next_tier_win() {
    let moments = [
        (Moment::After, COPIES, 1),
        (Moment::Before, "ASOF LEFT JOIN", 0),
        (Moment::Before, "ALTER TABLE", 0),
    ];
    for (moment, statement, status) in moments {
        let mut bed = with_many_rates();
        let (proxy, admin) = (Proxy::before(&mut bed), bed.admin.clone());
        proxy.meanwhile(moment, statement, move || admin.empty_memory_tables());
        bed.swath("run").exits(status);
        proxy.assert_sprung();
        bed.run();
        assert_eq!(prices(&bed), "20; 20", "{statement}");
        bed.assert_no_scratch();
    }
}

#[test]
fn a_run_goes_on_after_recovery_has_dropped_its_copy() {
    let mut bed = with_many_rates();
    let proxy = Proxy::before(&mut bed);
    proxy.at(Moment::Before, "ASOF LEFT JOIN", || Then::Cut);
    bed.run();
    proxy.assert_sprung();
    assert_eq!(prices(&bed), "20; 20");
}

#[test]
fn a_rate_that_changes_after_the_copy_is_not_forgotten() {
    let mut bed = with_many_rates();
    let (proxy, admin) = (Proxy::before(&mut bed), bed.admin.clone());
    let correction = "INSERT INTO rates VALUES ('USDC', '2024-01-15', 3)";
    proxy.meanwhile(Moment::After, COPIES, move || drop(admin.sql(correction)));
    bed.run();
    proxy.assert_sprung();
    bed.run();
    assert_eq!(prices(&bed), "30; 20");
}

#[test]
fn a_look_makes_no_copy_and_a_refusal_leaves_none() {
    let bed = with_many_rates();
    for look in ["plan", "status", "verify", "run --max-slices 0"] {
        bed.swath(look);
        bed.assert_no_scratch();
    }
    bed.jobs(&job_with("guards.never = 'SELECT 1'"));
    bed.swath("run").exits(1).says("never");
    bed.assert_no_scratch();
    bed.jobs(&JOB.replace("ts, rate FROM rates FINAL", "ts, arrayJoin([1, 2]) AS rate FROM rates"));
    bed.swath("run").exits(1).says("different values for the same key");
    bed.assert_no_scratch();
    assert_eq!(prices(&bed), "0; 0");
}
