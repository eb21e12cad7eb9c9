//! What the docs show works as it is shown.

mod limits;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::support::{Project, Reply, clickhouse, example, postgres};
use crate::{load, rollup};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// A page's blocks of code in one language.
fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = std::fs::read_to_string(root().join(page)).unwrap();
    let fenced = text.split("```").skip(1).step_by(2);
    fenced
        .filter_map(|block| block.strip_prefix(&format!("{language}\n")).map(str::to_owned))
        .collect()
}

fn toml(page: &str, at: usize) -> String {
    blocks(&format!("docs/{page}.md"), "toml").swap_remove(at)
}

#[track_caller]
fn assert_works(project: &Project, jobs: &str) {
    project.jobs(jobs);
    check_against_the_schema(project, &project.path().join("swath.toml")).exits(0);
    assert!(project.run() > 0);
    project.swath("verify").exits(0);
}

fn check_against_the_schema(project: &Project, file: &Path) -> Reply {
    project.write("schema.json", project.swath("schema").exits(0).stdout);
    let mut check = Command::new("check-jsonschema");
    check.arg("--schemafile").arg(project.path().join("schema.json")).arg(file);
    Reply::of(check.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
}

#[test]
fn the_readmes_job_is_the_starter() {
    let words = |text: &str| {
        Vec::from_iter(
            text.lines().filter(|line| !line.starts_with('#')).flat_map(str::split_whitespace),
        )
        .join(" ")
    };
    assert_eq!(words(&blocks("README.md", "toml")[0]), words(&example("starter/swath.toml")));
    assert!(words(&example("starter/swath.toml")).starts_with(&words(&toml("project", 0))));
}

#[test]
fn the_clickhouse_pages() {
    let bed = clickhouse::Bed::new(&format!(
        "{};\n{};\nRENAME TABLE hourly TO events_hourly;\nINSERT INTO events VALUES ('2024-01-01', 'a', 1);
        CREATE TABLE candles (ts DateTime, quote_id UInt8, close Float64, volume_quote Float64, close_usd Float64, volume_usd Float64) ENGINE = MergeTree ORDER BY ts;
        CREATE TABLE oracle_prices (ts DateTime, asset_id UInt8, price Float64) ENGINE = ReplacingMergeTree PARTITION BY toYYYYMM(ts) ORDER BY (asset_id, ts);
        CREATE TABLE usd_rate (asset_code String, timestamp DateTime, usd_rate Float64) ENGINE = ReplacingMergeTree ORDER BY (asset_code, timestamp);
        INSERT INTO candles VALUES ('2024-01-01', 1, 2, 2, 0, 0);\nINSERT INTO oracle_prices VALUES ('2024-01-01', 1, 3)",
        rollup::SCHEMA,
        load::SCHEMA
    ));
    bed.write("usd_rate.sql", "SELECT toString(asset_id) AS asset_code, ts AS timestamp, price AS usd_rate FROM oracle_prices FINAL");
    bed.write("data/2024/a.csv", load::trades([1]));
    assert_works(
        &bed,
        &["fill", "rollup", "snapshot", "retain", "load"].map(|page| toml(page, 0)).concat(),
    );
    assert_eq!(
        bed.sql("SELECT close_usd, (SELECT count() FROM oracle_prices) FROM candles"),
        "6 0"
    );
}

#[test]
fn the_page_on_simulating() {
    let (bed, job) =
        (clickhouse::Bed::new("SELECT 1"), toml("simulate", 0).replace("100_000", "64"));
    bed.jobs(&job);
    bed.run();
    let mut shell = Command::new("sh");
    shell.args([
        "-ec",
        &blocks("docs/simulate.md", "sh")[0]
            .replace("swath ", concat!(env!("CARGO_BIN_EXE_swath"), " ")),
    ]);
    Reply::of(
        shell
            .current_dir(bed.path())
            .env("TEST_URL", &bed.url)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap(),
    )
    .exits(0)
    .says("of 64 worlds");
    bed.write("league.toml", toml("simulate", 1));
    assert_works(&bed, &format!("{job}league = 'league.toml'"));
}

#[test]
fn the_page_on_sync() {
    let bed = postgres::Bed::new(
        "CREATE TABLE offers (offer_id int, price int); CREATE TABLE sales (market text, sale_id int, offer_id int);
         CREATE TABLE sale_filters (market text, sale_id int, price int); CREATE TABLE filter_queue (market text, sale_id int, seq int);
         INSERT INTO offers VALUES (1, 5); INSERT INTO sales VALUES ('m', 1, 1)",
        "",
    );
    bed.write(
        "sale_filters.sql",
        "SELECT market, sale_id, price FROM sales JOIN offers USING (offer_id)",
    );
    let watched = toml("sync", 0);
    assert_works(&bed, &watched);
    bed.swath("teardown").exits(0);
    bed.sql("UPDATE offers SET price = 6; INSERT INTO filter_queue VALUES ('m', 1, 1)");
    assert_works(
        &bed,
        &format!("{}{}", watched.split("[jobs.filters.watch]").next().unwrap(), toml("sync", 1)),
    );
}

#[test]
fn the_guide_to_a_backfill() {
    let bed = postgres::Bed::new(
        "CREATE TABLE orders (id int PRIMARY KEY, amount numeric); INSERT INTO orders VALUES (1, 2.5)",
        &toml("backfill", 0),
    );
    let steps = blocks("docs/backfill.md", "sql");
    bed.sql(&steps[0]);
    bed.swath("status cents --check --resolved").exits(1);
    assert_eq!(bed.run(), 1);
    bed.swath("status cents --check --resolved").exits(0);
    assert_eq!(bed.sql(&format!("{}SELECT cents FROM orders", steps[1])), "250");
}

#[test]
fn the_operations_pages_ways_to_run() {
    let bed = rollup::two_levels(rollup::SCHEMA);
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_swath"), bed.path().join("swath")).unwrap();
    let context = "type('Context', (), {'get_remaining_time_in_millis': lambda: 60000})";
    let program = format!(
        "import json, subprocess\n{}print(handler(None, {context})['complete'])",
        blocks("docs/operations.md", "python")[0]
    );
    let mut python = Command::new("python3");
    python.args(["-c", &program]).current_dir(bed.path()).env("TEST_URL", &bed.url);
    Reply::of(python.stdout(Stdio::piped()).spawn().unwrap()).exits(0).says("True");
    let lines = [blocks("docs/operations.md", "text"), blocks("docs/operations.md", "ini")]
        .concat()
        .concat();
    let commands: Vec<_> =
        lines.lines().filter_map(|line| Some(line.split_once("-C /srv/pipeline ")?.1)).collect();
    assert_eq!(commands.len(), 3);
    for command in commands {
        bed.swath(&command.replace("--watch --listen", "--watch --budget 1s --listen 0")).exits(0);
    }
}

#[test]
fn the_example_of_an_extension() {
    let jobs = "[jobs.tidy]\nkind = 'optimize'\ntable = 't'\n[jobs.toss]\nkind = 'simulate'\nmodel = 'coins'\nworlds = 1000";
    let bed = clickhouse::Bed::with(
        "CREATE TABLE t (a UInt8) ENGINE = MergeTree ORDER BY a SETTINGS max_bytes_to_merge_at_max_space_in_pool = 1;\nINSERT INTO t VALUES (1);\nINSERT INTO t VALUES (2)",
        jobs,
    );
    let extended = |arguments: &[&str]| {
        let mut command = Command::new(
            Path::new(env!("CARGO_BIN_EXE_swath")).with_file_name("examples/extended"),
        );
        command.args(arguments).current_dir(bed.path()).env("TEST_URL", &bed.url);
        Reply::of(
            command
                .stdout(Stdio::piped())
                .spawn()
                .expect("`cargo test` with no target named builds it"),
        )
    };
    extended(&["verify", "tidy"]).exits(1);
    extended(&["run"]).exits(0);
    extended(&["verify"]).exits(0);
    extended(&["ask", "toss", "TOSS.HEADS <= 10"]).exits(0).says("1,000 of 1,000");
}

#[test]
fn the_schema_has_the_keys_that_swath_reads_and_no_others() {
    let project = Project::new("http://localhost");
    let schema: Value = project.swath("schema").json();
    for (kind, keys) in
        schema["$defs"].as_object().unwrap().iter().filter(|(kind, _)| *kind != "job")
    {
        let url = if kind == "sync" { "postgres://localhost" } else { "http://localhost" };
        project.write(
            "swath.toml",
            format!("[databases.main]\nurl = '{url}'\n[jobs.j]\nkind = '{kind}'\nzzz = 1"),
        );
        let complaint = project.swath("plan").exits(2).stderr;
        let expected: BTreeSet<_> =
            complaint.lines().next().unwrap().split('`').skip(3).step_by(2).collect();
        assert_eq!(
            expected,
            keys["properties"].as_object().unwrap().keys().map(String::as_str).collect(),
            "{kind}"
        );
    }
    project.jobs(&format!("{}typo = 1", load::JOB));
    check_against_the_schema(&project, &project.path().join("swath.toml")).exits(1).says("typo");
    for name in ["prices", "flights", "market", "market/adopted", "worlds/own"] {
        check_against_the_schema(&project, &root().join("examples").join(name).join("swath.toml"))
            .exits(0);
    }
}

#[test]
fn completions_offer_the_commands() {
    let script = Project::new("").swath("completions bash").exits(0).stdout
        + "COMP_WORDS=(swath rest); COMP_CWORD=1; _swath swath rest swath; echo $COMPREPLY";
    let project = Project::new("");
    project.write("complete.bash", script);
    let output = Command::new("bash").arg(project.path().join("complete.bash")).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), "restate\n");
}
