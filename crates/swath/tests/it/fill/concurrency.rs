//! Other writers, other runners, kills and lost replies.

use super::*;
use crate::support::proxy::{Moment, Proxy, Then};
use crate::support::{Reply, wait_until};

both_ways! {
    fn f13_the_applications_newer_version_wins_and_is_filled(way) {
        let mut bed = way.prices("", "");
        let write = |version, close| format!(
            "INSERT INTO candles (ts, asset, quote, close, version) VALUES ('2024-01-01', 'A', 'USDC', {close}, {version})"
        );
        bed.sql(&write(7, 1));
        // Slow enough that version 8 lands between the write's read and its commit.
        bed.jobs(&JOB.replace("close * rate", "close * rate + sleepEachRow(0.3)"));
        let (proxy, admin, newer) = (Proxy::before(&mut bed), bed.admin.clone(), write(8, 5));
        proxy.meanwhile(Moment::During, way.write_statement(), move || {
            let running = "SELECT count() FROM system.processes WHERE current_database = currentDatabase() \
                           AND query_id LIKE 'swath-write-%' AND elapsed > 0.15";
            wait_until("the write runs", || admin.number(running) > 0);
            admin.sql(&newer);
        });
        bed.run();
        proxy.assert_sprung();
        assert_eq!(bed.sql("SELECT close, version FROM candles FINAL"), "5 8");
        bed.run();
        assert_eq!(prices(&bed), "5");
    }

    fn a_row_or_rate_that_arrives_mid_pass_is_not_forgotten(way) {
        for moment in [Moment::Before, Moment::After] {
            let mut bed = way.three_months();
            let (proxy, admin) = (Proxy::before(&mut bed), bed.admin.clone());
            proxy.meanwhile(moment, way.write_statement(), move || {
                admin.sql(
                    "INSERT INTO candles (ts, asset, quote, close) VALUES ('2024-01-29', 'B', 'USDC', 1);
                     INSERT INTO rates VALUES ('EUR', '2024-03-15', 3)",
                );
            });
            bed.run();
            bed.run();
            assert_eq!(prices(&bed), "20; 1; 20; 30");
            bed.assert_settled();
        }
    }

    fn a_lookup_over_the_table_itself_sees_what_arrives_around_the_write(way) {
        let quoted = "SELECT asset AS quote, ts, close AS rate FROM candles FINAL WHERE candles.quote = 'USDC'";
        for moment in [Moment::Before, Moment::After] {
            let mut bed = way.bed(SCHEMA, &JOB.replace("SELECT quote, ts, rate FROM rates FINAL", quoted));
            add_candles(&bed, "('2024-01-31 23:59:00', 'EUR', 'USDC', 2), ('2024-02-01', 'A', 'EUR', 10)");
            let (proxy, admin) = (Proxy::before(&mut bed), bed.admin.clone());
            proxy.meanwhile(moment, way.write_statement(), move || {
                admin.sql("INSERT INTO candles (ts, asset, quote, close, version) VALUES ('2024-01-31 23:59:00', 'EUR', 'USDC', 3, 1)");
            });
            bed.run();
            bed.run();
            assert_eq!(prices(&bed), "3; 30");
            bed.assert_settled();
        }
    }

    fn an_edit_just_after_the_write_is_not_taken_for_swaths_own(way) {
        let mut bed = way.three_months();
        let (proxy, admin) = (Proxy::before(&mut bed), bed.admin.clone());
        proxy.meanwhile(Moment::After, way.write_statement(), move || {
            admin.sql("ALTER TABLE candles UPDATE close = 50 WHERE toMonth(ts) = 2");
        });
        bed.run();
        bed.run();
        assert_eq!(prices(&bed), "20; 100; 20");
    }

    fn a_kill_around_the_write_loses_no_correction(way) {
        let mut bed = way.three_months();
        let proxy = Proxy::before(&mut bed);
        bed.run();
        for (moment, rate) in [(Moment::Before, 3), (Moment::During, 4), (Moment::After, 2)] {
            add_rates(&bed, &format!("('EUR', '2024-02-15', {rate})"));
            proxy.kill_at(&bed, "run", moment, way.write_statement());
            bed.run();
            assert_eq!(prices(&bed), format!("20; {rate}0; 20"));
            bed.assert_no_scratch();
        }
        bed.assert_settled();
    }

    fn a_lost_reply_is_settled_and_the_run_goes_on(way) {
        for moment in [Moment::During, Moment::After] {
            let mut bed = way.three_months();
            let proxy = Proxy::before(&mut bed);
            proxy.at(moment, way.write_statement(), || Then::Cut);
            bed.json("run --batch 1");
            proxy.assert_sprung();
            assert_eq!(prices(&bed), "20; 20; 20");
            bed.assert_no_scratch();
        }
    }

    fn f15_a_column_added_mid_run_keeps_its_values(way) {
        let mut bed = way.three_months();
        let (proxy, admin) = (Proxy::before(&mut bed), bed.admin.clone());
        proxy.meanwhile(Moment::Before, way.write_statement(), move || {
            admin.sql("ALTER TABLE candles ADD COLUMN note String FIRST;\nALTER TABLE candles UPDATE note = 'kept' WHERE 1");
        });
        bed.run();
        assert_eq!(bed.sql("SELECT DISTINCT note, close_usd FROM candles FINAL"), "kept 20");
    }
}

#[test]
fn a_runner_that_cannot_get_the_lock_says_so() {
    let mut bed = Way::Update.three_months();
    let proxy = Proxy::before(&mut bed);
    let (mut second, (done, result)) =
        (bed.command(&["run", "--budget", "1s"]), std::sync::mpsc::channel());
    proxy.meanwhile(Moment::Before, "ALTER TABLE", move || {
        done.send(Reply::of(second.spawn().unwrap())).unwrap();
    });
    bed.run();
    result.recv().unwrap().exits(1).says("locked out");
}
