//! Failures, kills and budgets.

use super::*;
use crate::support::proxy::{Moment, Proxy, Then};

#[test]
fn r6_a_select_that_fails_half_way_leaves_the_old_rows() {
    let bed = built();
    bed.jobs(&format!("{}{WEEKLY}", HOURLY.replace("sum(v)", "sum(intDiv(v * v, v))")));
    add(&bed, "('2024-01-01', 'a', 7), ('2024-02-01', 'a', 5), ('2024-02-28', 'z', 0)");
    bed.swath("run")
        .exits(1)
        .says("slice 202402: Division by zero")
        .says("depends on `hourly` (failed)");
    assert_eq!([hours(&bed), weeks(&bed)], ["7; 3; 10; 100", "3; 10; 100"]);
    bed.assert_no_scratch();
}

#[test]
fn r6_a_kill_at_any_step_shows_old_or_new_rows_and_converges() {
    let mut bed = built();
    let proxy = Proxy::before(&mut bed);
    let steps = [
        (Moment::During, "INSERT INTO `"),
        (Moment::Before, "REPLACE PARTITION"),
        (Moment::During, "REPLACE PARTITION"),
        (Moment::After, "REPLACE PARTITION"),
    ];
    for (at, (moment, statement)) in steps.into_iter().enumerate() {
        let [old, new] = [10, 11].map(|v| format!("3; {}; 100", v + at));
        add(&bed, "('2024-02-14', 'a', 1)");
        proxy.kill_at(&bed, "run", moment, statement);
        let seen = hours(&bed);
        assert!(seen == old || seen == new && at >= 2, "{seen}");
        bed.run();
        assert_eq!([hours(&bed), weeks(&bed)], [&*new; 2]);
        bed.assert_no_scratch();
    }
}

#[test]
fn c1_a_swap_whose_reply_is_lost_counts_once_and_later_levels_run() {
    for moment in [Moment::During, Moment::After] {
        let mut bed = two_levels(SCHEMA);
        let proxy = Proxy::before(&mut bed);
        proxy.at(moment, "REPLACE PARTITION", || Then::Cut);
        bed.run();
        assert_eq!([hours(&bed), weeks(&bed)], ["3; 10; 100"; 2]);
        bed.run();
        bed.assert_settled();
        bed.assert_no_scratch();
    }
}

#[test]
fn r7_a_column_added_just_before_the_swap_is_no_obstacle() {
    let mut bed = two_levels(SCHEMA);
    let (proxy, admin) = (Proxy::before(&mut bed), bed.admin.clone());
    proxy.meanwhile(Moment::Before, "REPLACE PARTITION", move || {
        _ = admin.sql("ALTER TABLE hourly ADD COLUMN n Int8")
    });
    bed.run();
    assert_eq!(weeks(&bed), "3; 10; 100");
}

#[test]
fn a_large_slice_is_rebuilt_in_windows_and_resumed() {
    let mut bed = Bed::with(SCHEMA, HOURLY);
    bed.sql("INSERT INTO events SELECT toDateTime('2024-01-01', 'UTC') + number * 60, 'a', 1 FROM numbers(40000)");
    let proxy = Proxy::before(&mut bed);
    proxy.meanwhile(Moment::Before, "REPLACE PARTITION", || {});
    proxy.kill_at(&bed, "run --batch 10000", Moment::Before, "REPLACE PARTITION");
    assert_eq!(bed.sql("SELECT round(sum(v), -3) FROM hourly"), "10000");
    add(&bed, "('2024-01-01', 'a', 5)");
    bed.json("run --batch 10000");
    assert_eq!(bed.sql("SELECT sum(v), count() FROM hourly"), "40005 667");
    bed.assert_settled();
}
