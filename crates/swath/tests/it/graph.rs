//! How jobs follow each other.

use crate::fill::{JOB, Way};
use crate::rollup::{self, HOURLY, WEEKLY};
use crate::support::clickhouse::Bed;
use crate::support::proxy::Proxy;

const MONTHLY: &str = r#"
    [jobs.monthly]
    kind = "rollup"
    source = "candles"
    bucket = "toStartOfMonth(ts)"
    target = "monthly"
    select = "SELECT toStartOfMonth(ts) AS month, sum(close_usd) AS usd FROM candles FINAL GROUP BY month"
"#;

fn priced_then_rolled_up() -> Bed {
    let bed = Way::Update.three_months();
    bed.sql("CREATE TABLE monthly (month Date, usd Decimal(38, 14)) ENGINE = MergeTree PARTITION BY month ORDER BY month");
    bed.jobs(&format!("{MONTHLY}{JOB}"));
    bed
}

#[test]
fn a_rollup_takes_only_the_slices_that_the_fill_has_finished() {
    let bed = priced_then_rolled_up();
    bed.json("run usd --max-slices 1");
    let report = bed.json("run --max-slices 1");
    assert_eq!(report["jobs"][1]["waiting"], "waits for `usd`");
    bed.swath("pause usd").exits(0);
    bed.json("run");
    assert_eq!(bed.sql("SELECT usd FROM monthly ORDER BY month"), "20; 20");
    bed.swath("status monthly usd").says("20240301: waits for `usd`").says("waiting: it is paused");
}

#[test]
fn plan_draws_the_graph_and_follows_a_change_down_it() {
    let bed = priced_then_rolled_up();
    bed.run();
    crate::fill::add_rates(&bed, "('EUR', '2024-02-15', 3)");
    bed.swath("plan")
        .says("usd fill\n└─ monthly rollup\n")
        .says("changed lookup: 202402")
        .says("input about to change: 20240201 (");
    assert_eq!(bed.slices_worked(), [1, 1]);
    assert_eq!(bed.sql("SELECT usd FROM monthly ORDER BY month"), "20; 30; 20");
}

#[test]
fn restate_reaches_everything_downstream() {
    let bed = rollup::built();
    bed.swath("restate hourly --from 2024-02 --to 2024-02").exits(0);
    assert_eq!([bed.planned("hourly"), bed.planned("weekly")], [["202402 restated"]; 2]);
    assert_eq!(bed.slices_worked(), [1, 1]);
    bed.assert_settled();
}

#[test]
fn a_fill_may_add_columns_to_a_rollups_target() {
    let bed = rollup::two_levels(rollup::SCHEMA);
    bed.sql("ALTER TABLE hourly ADD COLUMN twice Int64");
    bed.jobs(&format!(
        "{HOURLY}[jobs.twice]\nkind = 'fill'\ntable = 'hourly'\nset.twice = 'v * 2'"
    ));
    bed.run();
    assert_eq!(bed.run(), 0);
    assert_eq!(bed.sql("SELECT twice FROM hourly ORDER BY hour"), "6; 20; 200");
    bed.assert_settled();
}

#[test]
fn cycles_and_rival_writers_are_refused() {
    let bed = rollup::two_levels(rollup::SCHEMA);
    let mistakes = [
        (format!("{WEEKLY}{HOURLY}after = ['weekly']"), "weekly → hourly → weekly"),
        (HOURLY.replace("GROUP BY", "WHERE k IN (SELECT k FROM hourly) GROUP BY"), "forms a cycle"),
        (
            format!("{HOURLY}{}", HOURLY.replace("jobs.hourly", "jobs.rival")),
            "would remove the rows that `rival` writes",
        ),
    ];
    for (jobs, cause) in mistakes {
        bed.jobs(&jobs);
        for run in ["run", "run hourly"] {
            bed.swath(run).exits(2).says(cause);
        }
    }
    assert_eq!(rollup::hours(&bed), "");
}

#[test]
fn a_named_job_asks_nothing_about_the_jobs_after_it() {
    let mut bed = priced_then_rolled_up();
    bed.run();
    let proxy = Proxy::before(&mut bed);
    let requests = || {
        bed.json("run usd");
        proxy.take_requests()
    };
    let beside_a_rollup = requests();
    bed.jobs(JOB);
    assert_eq!(beside_a_rollup, requests());
}
