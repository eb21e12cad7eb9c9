//! Several runners on one project.

use serde_json::Value;

use crate::support::clickhouse::Bed;
use crate::support::{Project, Reply, postgres, total};
use crate::{load, rollup, snapshot, worlds};

/// Starts three runners at once, none of which may take all the job's slices. Each must have worked
/// some. Returns their reports' total of `count`.
fn share(project: &Project, job: &str, most: u64, count: &str) -> u64 {
    let runners = [(); 3].map(|()| project.spawn(&format!("run {job} --json --max-slices {most}")));
    let reports: [Value; 3] = runners.map(|runner| Reply::of(runner).exits(0).json());
    assert!(reports.iter().all(|report| total(report, "slices_worked") > 0), "{job}: {reports:#?}");
    reports.iter().map(|report| total(report, count)).sum()
}

#[test]
fn runners_share_the_slices_of_every_kind_on_clickhouse_and_work_each_once() {
    let fill = "[jobs.fill]\nkind = 'fill'\ntable = 'events'\nset.v = 'toDayOfYear(ts)'\n";
    let simulate = worlds::job("worlds = 64\n");
    let prune = crate::retain::prune("readings");
    let jobs = [fill, rollup::HOURLY, snapshot::JOB, load::JOB, &simulate, &prune].concat();
    let [shared, alone] = [(); 2].map(|()| {
        let bed = Bed::with(&[rollup::SCHEMA, snapshot::SCHEMA, load::SCHEMA].join(";\n"), &jobs);
        bed.write("league.toml", worlds::LEAGUE);
        (0..10).for_each(|n| bed.write(&format!("data/{n}.csv"), load::trades([n])));
        let times = "toDateTime('2021-01-01', 'UTC') + number * 86400";
        bed.sql(&format!(
            "INSERT INTO events SELECT {times}, 'a', 0 FROM numbers(300);
             INSERT INTO readings SELECT {times}, 1, 1 + number FROM numbers(300)"
        ));
        bed
    });
    for job in alone.json("run")["jobs"].as_array().unwrap() {
        let (name, slices) =
            (job["name"].as_str().unwrap(), job["slices_worked"].as_u64().unwrap());
        assert_eq!(share(&shared, name, slices.div_ceil(3), "slices_worked"), slices, "{name}");
    }
    let counts = "SELECT (SELECT sum(v) FROM hourly), (SELECT count() FROM kept), \
        (SELECT count() FROM readings), (SELECT count() FROM trades)";
    assert_eq!(shared.sql(counts), "45150 300 0 10");
    assert_eq!(worlds::stored(&shared), worlds::stored(&alone));
    shared.swath("verify").exits(0);
}

#[test]
fn runners_share_the_ranges_and_keys_of_a_table_on_postgres() {
    let slow = "n * 2 + length(pg_sleep(0.004 + 0 * n)::text)";
    let jobs = [
        format!(
            "[jobs.fill]\nkind = 'fill'\ntable = 'items'\nwhere = 'id % 40 = 0'\nset.note = '{slow}'\n"
        ),
        crate::sync::JOB
            .replace("n * 2", slow)
            .replace("FROM items", "FROM items WHERE id % 40 = 0"),
    ];
    for job in jobs {
        let bed = postgres::Bed::new(crate::sync::SCHEMA, &job);
        // Enough for several ranges, since a runner keeps one for as long as it has work there.
        crate::sync::add_items(&bed, 60_000);
        bed.sql("ANALYZE items");
        let runners = [(); 2].map(|()| bed.spawn("run --json --workers 1 --batch 20"));
        let written =
            runners.map(|runner| total(&Reply::of(runner).exits(0).json(), "rows_written"));
        assert!(!written.contains(&0) && written.iter().sum::<u64>() == 1500, "{written:?}");
    }
}
