//! What all commands share: calls, connections, JSON and swath's own objects.

use serde_json::json;

use crate::fill::{JOB, Way, prices};
use crate::support::{Project, Reply};

#[test]
fn a_connection_that_fails_names_the_cause_and_hides_the_password() {
    let mut bed = Way::Insert.three_months();
    let right = bed.url.clone();
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let cases = [
        (right.replace("writer-secret", "wrong-secret"), 1, "refused the user name or password"),
        (right.replace(&bed.admin.database, "t_none"), 1, "t_none does not exist"),
        (format!("http://me:my-secret@{closed}/db"), 1, "Connection refused"),
        (format!("tcp://me:my-secret@{closed}/db"), 2, "a URL starts with"),
    ];
    for (url, code, cause) in cases {
        bed.url = url.clone();
        for command in ["run", "plan", "status", "verify", "setup"] {
            bed.swath(command).exits(code).says(cause).hides("secret");
        }
        bed.write("swath.toml", format!("[databases.main]\nurl = \"{url}\"\ncolour = 1"));
        bed.swath("run").exits(2).hides("secret");
        bed.jobs(JOB);
    }
    assert_eq!(prices(&bed), "0; 0; 0");
}

#[test]
fn a_wrong_call_exits_with_2() {
    let bed = Way::Update.three_months();
    bed.swath("run ust").exits(2).says("no job `ust`; did you mean `usd`?");
    bed.swath("run --workers 0").exits(2);
    bed.swath("run --budget 4").exits(2).says("not a duration");
    bed.swath("verify --from 03/04/2024").exits(2).says("such as 2024-01-31");
    bed.swath("db start").exits(2).says("not embedded");
    let elsewhere = bed.swath("-C nowhere --json plan").exits(2).json();
    assert!(elsewhere["error"].as_str().unwrap().contains("swath init"));
}

#[test]
fn sql_runs_scripts_with_parameters() {
    let bed = Way::Update.three_months();
    bed.write(
        "q.sql",
        "\u{feff}CREATE TEMPORARY TABLE x AS SELECT {p:String} AS p;\r\nSELECT p, ';' AS q FROM x;",
    );
    assert_eq!(bed.swath("sql -f q.sql --param p=o'k").exits(0).stdout, "o\\'k\t;\n");
    assert_eq!(bed.json("sql -f q.sql --param p=1"), json!({"rows": [{"p": "1", "q": ";"}]}));
    let failing = bed
        .command(&["sql", "SELECT throwIf(number = 200000, 'late') FROM numbers(300000)"])
        .spawn();
    Reply::of(failing.unwrap()).exits(1).says("late");
}

#[test]
fn status_shows_each_slice_and_gates_on_pending_ones() {
    let bed = Way::Update.three_months();
    bed.sql("ALTER TABLE rates DROP PARTITION 202401");
    bed.json("run --max-slices 2");
    bed.swath("status --check").exits(1).says("202401 ▁█· 202403").says("1 slice pending");
    bed.run();
    bed.swath("status --check").exits(0).says("up to date").says("1 row unresolved");
}

#[test]
fn teardown_removes_only_what_setup_made() {
    let bed = Way::Update.three_months();
    bed.swath("setup").exits(0);
    assert_eq!(
        bed.own_tables(),
        "swath_frontier; swath_loads; swath_pauses; swath_retention; swath_runs"
    );
    bed.run();
    bed.swath("teardown").exits(0);
    assert_eq!(bed.own_tables(), "swath_retention");
    bed.swath("teardown --force").exits(0);
    assert_eq!(bed.sql("SHOW TABLES"), "candles; rates");
    assert_eq!(prices(&bed), "20; 20; 20");
}

#[test]
fn a_frontier_from_a_newer_release_is_left_alone() {
    let bed = Way::Update.three_months();
    bed.run();
    bed.sql("ALTER TABLE swath_frontier UPDATE format = 200 WHERE 1");
    bed.swath("run").exits(1).says("a newer swath");
}

#[test]
fn init_overwrites_nothing() {
    let project = Project::new("");
    project.write("schema.sql", "mine");
    project.swath("init").exits(2).says("schema.sql is there already");
    assert!(!project.path().join("swath.toml").exists());
    project.swath("-C new init").exits(0).says("swath plan");
    assert!(project.path().join("new/swath.toml").exists());
}
