//! State that a release wrote is opened whole: nothing is reloaded, rebuilt, repriced or thawed.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::watcher::Watcher;
use crate::support::{Project, clickhouse, postgres, wait_until};

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/format-1").join(name)
}

fn read_fixture(name: &str) -> String {
    std::fs::read_to_string(get_fixture_path(name)).unwrap()
}

/// The fixture names its database and its tables' UUIDs, so it needs a server of its own.
fn restore_clickhouse() -> (clickhouse::Bed, clickhouse::Own) {
    let server = clickhouse::Own::start("");
    let state = read_fixture("clickhouse/state.sql");
    let bed = clickhouse::Bed::named_on(&server.url(), "format_1", &state);
    for name in ["swath.toml", "league.toml", "data/a.csv", "data/b.csv"] {
        bed.write(name, read_fixture(&format!("clickhouse/{name}")));
    }
    (bed, server)
}

/// The fixture sets its tables' OIDs, so it needs a new cluster.
fn restore_postgres() -> (postgres::Bed, postgres::Own) {
    let server = postgres::Own::start();
    let bed = postgres::Bed::on(&server.url(), &read_fixture("postgres/state.sql"), "");
    // A trigger's fingerprint is the id of the transaction that created it, which no dump restores.
    bed.sql(
        "UPDATE _swath.frontier SET record = replace(record::text, jsonb_path_query_first(record, '$.triggers.*.*') #>> '{}',
            (SELECT string_agg(xmin::text, ' ') FROM pg_trigger WHERE tgname LIKE 'swath%'))::jsonb WHERE slice = 'capture'",
    );
    bed.write("swath.toml", read_fixture("postgres/swath.toml"));
    (bed, server)
}

/// `name outcome rows_written`, for the jobs that wrote rows or did not end as `done`.
fn list_active_jobs(report: &Value) -> Vec<String> {
    let jobs = report["jobs"].as_array().unwrap().iter();
    let active = jobs.filter(|job| job["rows_written"] != 0 || job["outcome"] != "done");
    let mut lines = Vec::from_iter(active.map(|job| {
        format!("{} {} {}", job["name"], job["outcome"], job["rows_written"]).replace('"', "")
    }));
    lines.sort();
    lines
}

fn assert_clickhouse_rows(bed: &clickhouse::Bed) {
    let tables = [
        ("v FROM hourly ORDER BY hour", "1; 2; 10; 20; 100"),
        ("v FROM weekly ORDER BY week", "2; 4; 60; 200"),
        ("v FROM daily_clicks", "100"),
        ("usd FROM orders ORDER BY day", "50; 60; 999; 80"),
        ("sum(share) FROM parts", "800"),
        ("rate FROM kept FINAL ORDER BY ts", "6; 8"),
        ("id FROM trades ORDER BY id", "1; 2"),
        ("count() FROM simulated_runs", "1"),
    ];
    for (select, expected) in tables {
        assert_eq!(bed.sql(&format!("SELECT {select}")), expected, "{select}");
    }
}

#[test]
fn clickhouse_state_is_opened_and_only_its_pending_work_is_done() {
    let (bed, _server) = restore_clickhouse();
    let known_work = |job: &str| {
        let mut steps = bed.planned(job);
        steps.retain(|step| !step.ends_with(" unclear"));
        steps
    };
    for job in ["hourly", "keep", "season"] {
        assert_eq!(known_work(job), [""; 0], "{job}");
    }
    assert_eq!(known_work("weekly"), ["202402 new_rows"]);
    assert_eq!(known_work("usd"), ["202404 restated"]);
    assert_eq!(known_work("shares"), ["all unfinished"]);
    assert!(bed.job("status hourly")["last_success_ago"].is_u64());

    let report = bed.swath("--json run").json();
    let expected = ["daily_clicks conflict 0", "prune paused 0", "shares done 2", "weekly done 1"];
    assert_eq!(list_active_jobs(&report), expected);
    assert_clickhouse_rows(&bed);
}

#[test]
fn postgres_state_is_opened_and_only_its_pending_work_is_done() {
    let (bed, _server) = restore_postgres();
    let triggers = "SELECT oid, xmin, tgname FROM pg_trigger ORDER BY oid";
    let installed = bed.sql(triggers);
    assert_eq!(bed.planned("usd"), [""; 0]);
    assert_eq!(bed.planned("twice"), ["1 restated"]);
    assert_eq!(bed.planned("totals"), ["keys changed_rows"]);

    let report = bed.json("run");
    assert_eq!(list_active_jobs(&report), ["totals done 1", "twice done 1"]);
    let totals = bed.job("status totals");
    assert_eq!(
        (&report["jobs"][2]["keys_recomputed"], &totals["rows_unresolved"]),
        (&1.into(), &1.into())
    );
    assert_eq!(bed.sql("SELECT usd FROM b_orders ORDER BY id"), "50; 60; 999");
    assert_eq!(bed.sql(triggers), installed);
}

#[test]
fn frozen_values_survive_a_restate_and_a_teardown_before_or_after_the_first_run() {
    for commands in [["teardown", "resume"], ["run", "teardown"]] {
        let (bed, _server) = restore_clickhouse();
        commands.into_iter().for_each(|command| drop(bed.swath(command)));
        bed.json("restate hourly");
        bed.json("restate usd --from 202401 --to 202402");
        bed.swath("run");
        assert_clickhouse_rows(&bed);

        let (bed, _server) = restore_postgres();
        commands.into_iter().for_each(|command| drop(bed.json(command)));
        bed.json("restate usd");
        bed.json("run");
        assert_eq!(bed.sql("SELECT usd FROM b_orders ORDER BY id"), "50; 60; 70");
    }
}

#[test]
fn a_record_that_cannot_be_decoded_is_an_error() {
    let (bed, _server) = restore_clickhouse();
    bed.sql(
        "ALTER TABLE swath_frontier UPDATE record = replace(record, '\"frozen\"', '\"other\"') WHERE job = 'hourly'",
    );
    bed.swath("restate hourly");
    assert_eq!(bed.swath("--json run hourly").exits(1).json()["jobs"][0]["outcome"], "failed");
    assert_eq!(bed.sql("SELECT v FROM hourly ORDER BY hour"), "1; 2; 10; 20; 100");

    let (bed, _server) = restore_postgres();
    bed.sql("UPDATE _swath.frontier SET record = '1' WHERE job = 'usd'");
    assert_eq!(bed.swath("--json run usd").exits(1).json()["jobs"][0]["outcome"], "failed");
}

/// Every value in `recorded` has one of the same type at its path in `current`. A null or an empty
/// list fits any type.
fn assert_same_shape(recorded: &Value, current: &Value, path: &str) {
    match (recorded, current) {
        (Value::Null, _) | (_, Value::Null) => {}
        (Value::Object(recorded), Value::Object(current)) => {
            // The keys of `held` are slice ids.
            for (key, value) in recorded.iter().filter(|_| !path.ends_with(".held")) {
                let path = format!("{path}.{key}");
                let found = current.get(key).unwrap_or_else(|| panic!("{path} is missing"));
                assert_same_shape(value, found, &path);
            }
        }
        (Value::Array(recorded), Value::Array(current)) => {
            for (index, (recorded, current)) in recorded.iter().zip(current).enumerate() {
                assert_same_shape(recorded, current, &format!("{path}[{index}]"));
            }
        }
        _ => {
            assert_eq!(std::mem::discriminant(recorded), std::mem::discriminant(current), "{path}")
        }
    }
}

fn assert_output_shapes(project: &Project, engine: &str, restate: &str) {
    let recorded: Value =
        serde_json::from_str(&read_fixture(&format!("{engine}/output.json"))).unwrap();
    let check = |line: &str| {
        let command = line.split(' ').next().unwrap();
        let current = project.swath(&format!("--json {line}")).json();
        assert!(recorded[command].is_object(), "{command} is not in the fixture");
        assert_same_shape(&recorded[command], &current, command);
    };
    project.json("resume");
    [restate, "run", "plan --sql", "status", "verify", "setup"].into_iter().for_each(check);
    let watcher = Watcher::start(project);
    let fetch_status = || serde_json::from_str::<Value>(&watcher.text("status.json")).unwrap();
    wait_until("every job has an outcome", || {
        fetch_status()["jobs"].as_array().unwrap().iter().all(|job| job[1]["outcome"].is_string())
    });
    assert_same_shape(&recorded["status.json"], &fetch_status(), "status.json");
    drop(watcher);
    check("teardown");
}

#[test]
fn json_output_keeps_every_released_field() {
    assert_output_shapes(&restore_clickhouse().0, "clickhouse", "restate season");
    assert_output_shapes(&restore_postgres().0, "postgres", "restate twice");
}
