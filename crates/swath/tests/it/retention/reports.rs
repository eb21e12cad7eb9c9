//! How a conflict reaches the jobs after it, the metrics and the page.

use super::*;
use crate::support::wait_until;
use crate::support::watcher::Watcher;

#[test]
fn a_conflict_is_shown_until_it_is_settled_and_blocks_no_other_job() {
    let bed = create_daily("('2024-01-15', 'a', 100), ('2024-02-15', 'a', 10)");
    bed.sql("CREATE TABLE copy AS daily");
    let copy = "[jobs.copy]\nkind = 'rollup'\nsource = 'daily'\nbucket = 'day'\ntarget = 'copy'\nselect = 'SELECT * FROM daily'";
    bed.jobs(&format!("{DAILY_JOB}every = '100ms'\n{copy}"));
    bed.run();
    bed.sql("DELETE FROM events WHERE ts < '2024-02-01';\nINSERT INTO events VALUES ('2024-02-15', 'a', 1)");
    let conflict = run_into_conflict(&bed, "daily");
    assert_eq!(bed.sql("SELECT v FROM copy ORDER BY day"), "100; 11");
    assert_eq!(
        bed.swath("--json status daily").json()["jobs"][0]["slices"][0]["state"],
        "conflict"
    );
    for command in ["run", "plan", "status", "verify"] {
        bed.swath(command).says(text(&conflict["accept"])).says(text(&conflict["restate"]));
    }

    let watcher = Watcher::start(&bed);
    let has_metric = |name: &str, value: u8| {
        watcher.text("metrics").lines().any(|line| {
            line == format!("swath_{name}{{swath_job=\"daily\",kind=\"rollup\"}} {value}")
        })
    };
    wait_until("the metric shows the conflict", || has_metric("conflicts", 1));
    assert!(has_metric("failing", 0));
    watcher.dom(&bed).says(text(&conflict["accept"]));
    follow_advice(&bed, &conflict, "restate");
    wait_until("the bucket is deleted", || {
        has_metric("conflicts", 0) && has_metric("rows_deleted_total", 1)
    });
}
