//! The status page in a real browser, and the metrics in Prometheus's own checker.

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::fill::{JOB, Way, add_candles};
use crate::support::watcher::Watcher;
use crate::support::{Reply, wait_until};

fn promtool(arguments: &str, input: &str) {
    let mut promtool = Command::new("promtool");
    promtool
        .args(arguments.split(' '))
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../ops"));
    let mut child = promtool
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    Reply::of(child).exits(0);
}

#[test]
fn the_page_and_the_metrics_follow_the_jobs_and_keep_hostile_text_as_text() {
    let bed = Way::Update.three_months();
    bed.sql("CREATE TABLE `<img src=x>` (a UInt8, b UInt8) ENGINE = MergeTree ORDER BY a;\nINSERT INTO `<img src=x>` VALUES (1, 0)");
    let hostile = "[jobs.'<b>\"job\\']\nkind = 'fill'\ntable = '<img src=x>'\nset.b = 'a'\nafter = ['usd']\nguards.g = \"SELECT '<script>alert(1)</script>' AS x\"";
    bed.jobs(&format!("{}{hostile}", JOB.replace("kind", "every = '200ms'\nkind")));
    let watcher = Watcher::start(&bed);
    let tier = |name, rows| {
        format!(
            "swath_tier_rows_written_total{{swath_job=\"usd\",kind=\"fill\",tier=\"{name}\"}} {rows}\n"
        )
    };
    wait_until("the second job has failed", || watcher.get("healthz", "localhost").status() == 503);
    add_candles(&bed, "('2024-04-01', 'A', 'USDC', 1), ('2024-05-01', 'A', 'none', 1)");
    wait_until("the new rows are counted", || watcher.text("metrics").contains(&tier("peg", 1)));

    let metrics = watcher.text("metrics");
    for expected in [
        &tier("oracle", 3),
        "swath_slices_exhausted{swath_job=\"usd\",kind=\"fill\"} 1\n",
        r#"swath_failing{swath_job="<b>\"job\\",kind="fill"} 1"#,
    ] {
        assert!(metrics.contains(expected), "{expected} is not in {metrics}");
    }
    promtool("check metrics", &metrics);
    let rules = include_str!("../../../../../ops/alerts.yml");
    let named = rules
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("swath_") && *word != "swath_job");
    named.for_each(|name| assert!(metrics.contains(&format!("\n{name}{{")), "{name}"));

    let dom = watcher.dom(&bed).says("title=\"202405: exhausted").says("1 up to date, 1 failed");
    dom.says("&lt;script&gt;alert(1)")
        .says("&lt;img src=x&gt;")
        .hides("<script>alert")
        .hides("<img")
        .hides("<b>\"job\\</");
    assert!(watcher.url.starts_with("http://127.0.0.1:"));
    assert_eq!(watcher.get("status.json", "elsewhere.example").status(), 421);
}

#[test]
fn the_alert_rules_fire_when_they_should() {
    promtool("check rules alerts.yml", "");
    promtool("test rules alerts.test.yml", "");
}

#[test]
fn a_json_log_has_one_object_on_each_line() {
    let bed = Way::Update.three_months();
    let log = bed.swath("run --log-format json").exits(0).stderr;
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let last = lines.last().unwrap();
    assert_eq!([&last["event"], &last["name"], &last["outcome"]], ["run", "usd", "done"]);
}
