//! Each kind of job works with just the grants that docs/operations.md lists.

use crate::support::clickhouse::{Bed, documented_grants};
use crate::support::postgres;
use crate::{fill, load, retain, rollup, snapshot, sync};

fn least(kind: &str, schema: &str, jobs: &str) -> Bed {
    assert!(documented_grants().iter().any(|(documented, _)| documented == kind));
    let mut bed = Bed::named(&format!("least_{kind}"), schema);
    bed.jobs(jobs);
    bed.swath("setup").exits(0);
    bed.log_in_as(kind);
    bed
}

#[test]
fn fill_by_update() {
    let bed = least("fill", fill::SCHEMA, &fill::job_with("write = 'update'"));
    fill::add_candles(&bed, "('2024-01-01', 'A', 'USDC', 3)");
    assert_eq!(bed.run(), 1);
    bed.assert_settled();
}

#[test]
fn snapshot() {
    let bed = least("snapshot", snapshot::SCHEMA, snapshot::JOB);
    snapshot::add(&bed, "('2024-01-01', 1, 2)");
    assert_eq!(bed.run(), 1);
    bed.assert_settled();
}

#[test]
fn rollup() {
    let bed = least("rollup", rollup::SCHEMA, rollup::HOURLY);
    for total in ["1", "2"] {
        rollup::add(&bed, "('2024-01-01', 'a', 1)");
        bed.run();
        assert_eq!(rollup::hours(&bed), total);
    }
    bed.assert_settled();
}

#[test]
fn retain() {
    let bed = least("retain", rollup::SCHEMA, &retain::prune("events"));
    rollup::add(&bed, "('2020-01-01', 'a', 1)");
    assert_eq!(bed.job("run")["rows_dropped"], 1);
}

#[test]
fn load() {
    let bed = least("load", load::SCHEMA, load::JOB);
    bed.sql("CREATE TABLE copied AS trades;\nCREATE MATERIALIZED VIEW copier TO copied AS SELECT * FROM trades");
    bed.write("data/a.csv", load::trades([1]));
    bed.write("data/b.csv", load::trades([2]).replace("2024-03-01", "1 March 2024"));
    assert_eq!(bed.run(), 2);
    bed.assert_settled();
}

#[test]
fn simulate() {
    let bed = least("simulate", "SELECT 1", "");
    bed.write("league.toml", crate::worlds::LEAGUE);
    for seed in [1, 2] {
        bed.jobs(&crate::worlds::job(&format!("worlds = 8\nseed = {seed}")));
        assert!(bed.run() > 0);
    }
}

#[test]
fn sync_and_fill_on_postgres() {
    let fill = "\n[jobs.notes]\nkind = 'fill'\ntable = 'items'\nset.note = 'n::text'";
    let mut bed = postgres::Bed::new(sync::SCHEMA, &format!("{}{fill}", sync::JOB));
    bed.swath("setup").exits(0);
    let role = format!("{}_runner", bed.name);
    bed.superuser().sql(&format!("CREATE ROLE {role} LOGIN PASSWORD '{}'", postgres::PASSWORD));
    bed.sql(&format!(
        "GRANT USAGE ON SCHEMA _swath TO {role}; GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA _swath TO {role};
         GRANT SELECT, UPDATE (note) ON items TO {role}; GRANT SELECT, INSERT, UPDATE, DELETE ON totals TO {role}"
    ));
    bed.url = bed.url.replacen(&bed.name, &role, 1);
    assert_eq!(bed.run(), 4);
    bed.swath("verify").exits(0);
    bed.superuser().sql(&format!("DROP OWNED BY {role}; DROP ROLE {role}"));
}
