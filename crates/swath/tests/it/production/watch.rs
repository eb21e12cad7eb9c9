//! `run --watch`, and the brakes.

use std::process::Command;

use crate::fill::{Way, add_candles, job_with, prices};
use crate::support::clickhouse::{Bed, Own};
use crate::support::{Reply, wait_until};
use crate::sync::{JOB, SCHEMA, totals};

#[test]
fn a_watcher_follows_changes_obeys_a_pause_outlives_its_connections_and_stops_cleanly() {
    let bed = crate::support::postgres::Bed::new(SCHEMA, JOB);
    let watcher = bed.spawn("run --watch --budget 2m");
    wait_until("it has built the table", || totals(&bed) == "20; 40");

    bed.swath("pause").exits(0);
    let outcome = "SELECT outcome FROM _swath.runs ORDER BY finished DESC LIMIT 1";
    wait_until("it pauses", || bed.sql(outcome) == "paused");
    bed.sql("UPDATE items SET n = 1");
    bed.swath("status").says("waiting: it is paused").says("2 rows in the backlog");
    bed.swath("resume").exits(0);
    wait_until("it goes on", || totals(&bed) == "2; 2");

    bed.sql(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'swath' AND usename = current_user;
         UPDATE items SET n = 2",
    );
    wait_until("it has connected again", || totals(&bed) == "4; 4");
    Command::new("kill").arg(watcher.id().to_string()).status().unwrap();
    Reply::of(watcher).exits(0).says("totals done, 2 written");
}

#[test]
fn pause_when_holds_a_job_back_and_says_so() {
    let bed = Way::Update.three_months();
    bed.sql("CREATE TABLE alarms ENGINE = MergeTree ORDER BY level AS SELECT 7 AS level");
    bed.jobs(&job_with("pause_when = 'SELECT max(level) > 5 AS high FROM alarms'"));
    assert_eq!(bed.job("run --budget 2s")["outcome"], "throttled");
    bed.swath("status").says("`pause_when` gives high = 1");
    assert_eq!(prices(&bed), "0; 0; 0");
    bed.sql("TRUNCATE TABLE alarms");
    assert_eq!(bed.run(), 3);
}

#[test]
fn a_watcher_outlives_a_restart_of_clickhouse() {
    let mut server = Own::start("");
    let bed = Bed::on(&server.url(), crate::fill::SCHEMA);
    bed.jobs(&job_with("every = '100ms'"));
    let watcher = bed.spawn("run --watch --budget 2m");
    for (day, expected) in [(1, "1"), (2, "1; 2")] {
        add_candles(&bed, &format!("('2024-01-0{day}', 'A', 'USDC', {day})"));
        wait_until("the row is filled", || prices(&bed) == expected);
        server.kill();
        server.restart();
    }
    Command::new("kill").args(["-INT", &watcher.id().to_string()]).status().unwrap();
    Reply::of(watcher).exits(0);
}

#[test]
fn under_a_budget_history_starves_neither_fresh_rows_nor_another_job() {
    let slow = "[jobs.slow]\nkind = 'fill'\ntable = 't'\nset.b = 'a + sleep(0.2)'";
    let bed = Bed::with(
        "CREATE TABLE t (day Date, a UInt8, b UInt8) ENGINE = MergeTree PARTITION BY day ORDER BY a;
         INSERT INTO t SELECT today() - number, 1, 0 FROM numbers(100);\nCREATE TABLE u AS t;\nINSERT INTO u VALUES (today(), 1, 0)",
        &format!("{slow}\n[jobs.other]\nkind = 'fill'\ntable = 'u'\nset.b = 'a'"),
    );
    let report = bed.json("run --budget 10s --batch 1 --workers 1");
    assert_eq!(
        [&report["jobs"][0]["outcome"], &report["jobs"][1]["outcome"]],
        ["out_of_budget", "done"]
    );
    assert_eq!(bed.sql("SELECT argMax(b, day) FROM t"), "1");
}
