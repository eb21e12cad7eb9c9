//! Proxies, certificates, and servers that are in trouble.

use std::io::{Read, Write};
use std::net::TcpListener;

use crate::fill::{Way, prices};
use crate::load;
use crate::rollup::{self, HOURLY, hours};
use crate::support::clickhouse::Bed;
use crate::support::{Project, postgres, servers, wait_until};

#[test]
fn c1_statements_outlast_a_tls_proxys_timeout_and_count_once() {
    let slow = HOURLY.replace("sum(v) AS v", "sum(v) + toInt64(sleep(1.5)) AS v");
    let mut bed = Bed::with(
        &format!("{};\n{}", rollup::SCHEMA, load::SCHEMA),
        &format!("{slow}{}", load::JOB),
    );
    rollup::add(&bed, "('2024-01-01', 'a', 5)");
    bed.sql("ALTER TABLE trades ADD COLUMN slow UInt8 DEFAULT sleepEachRow(0.7)");
    bed.write("data/a.csv", load::trades([1, 2]));
    let _nginx = servers::nginx(&mut bed);
    let url = bed.url.clone();
    for (without, cause) in
        [("sslrootcert", "UnknownIssuer"), ("sslcert", "No required SSL certificate")]
    {
        bed.url = url.replace(&format!("{without}="), "log_comment=");
        bed.swath("run").exits(1).says(cause);
    }
    bed.url = url;
    assert_eq!(bed.run(), 3);
    assert_eq!((hours(&bed), load::ids(&bed)), ("5".into(), "[1,2]".into()));
    bed.assert_no_scratch();
}

#[test]
fn c2_a_strange_reply_is_a_failure_that_names_its_cause() {
    let replies = [
        (
            "200 OK\r\nX-ClickHouse-Query-Id: 1",
            "{\"a\":1}\nCode: 395. DB::Exception: late trouble. (X)",
            "late trouble",
        ),
        ("403 Forbidden", "<html><h1>Blocked by policy</h1></html>", "Blocked by policy"),
        ("200 OK", "<html>Welcome to nginx</html>", "not as ClickHouse does"),
        (
            "500 Internal Server Error",
            "",
            "HTTP 500 Internal Server Error, and not as ClickHouse does: an empty reply",
        ),
    ];
    for (head, body, cause) in replies {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let project = Project::new(&format!("http://{}", listener.local_addr().unwrap()));
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten() {
                let _ = client.read(&mut [0; 4096]);
                let _ = write!(
                    client,
                    "HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                    body.len()
                );
                let _ = client.read_to_end(&mut Vec::new());
            }
        });
        project.jobs(HOURLY);
        project.swath("run").exits(1).says(cause);
    }
}

#[test]
fn c3_a_server_short_of_memory_gets_smaller_batches() {
    let job = HOURLY.replace("sum(v)", "toInt64(length(groupArray(repeat(k, 1000))))");
    let bed = Bed::with(
        rollup::SCHEMA,
        &format!(
            "{job}settings = {{ max_memory_usage = 80000000, max_block_size = 1000, max_bytes_ratio_before_external_group_by = 0 }}"
        ),
    );
    bed.sql("INSERT INTO events SELECT toDateTime('2024-01-01', 'UTC') + number * 150, 'a', 1 FROM numbers(200000)");
    bed.swath("run").exits(0).says("batches and workers were reduced");
    assert_eq!(bed.sql("SELECT sum(v) FROM hourly"), "200000");
}

#[test]
fn c3_too_many_parts_hold_a_job_back_until_they_merge() {
    let bed = Way::Update.three_months();
    bed.sql(
        "SYSTEM STOP MERGES candles;
         INSERT INTO candles (ts, asset, quote, close) SELECT '2024-04-01', toString(number), 'X', 1 FROM numbers(301)
         SETTINGS max_block_size = 1, min_insert_block_size_rows = 1, min_insert_block_size_bytes = 1",
    );
    let report = bed.job("run --budget 5s");
    assert!(report["outcome"] == "throttled" && report["rows_written"] == 0, "{report:#}");
    bed.swath("status").says("has 301 parts");
    bed.sql("SYSTEM START MERGES candles;\nOPTIMIZE TABLE candles FINAL");
    assert_eq!(bed.run(), 3);
    assert!(prices(&bed).starts_with("20; 20; 20"));
}

#[test]
fn lock_waits_on_postgres_hold_a_job_back() {
    let bed = postgres::Bed::new(crate::sync::SCHEMA, crate::sync::JOB);
    let mut holder = bed.connect();
    holder.sql("SELECT pg_advisory_lock(1)");
    std::thread::scope(|scope| {
        for mut waiter in [(); 5].map(|()| bed.connect()) {
            scope.spawn(move || waiter.sql("SELECT pg_advisory_xact_lock(1)"));
        }
        wait_until("status says why", || {
            bed.swath("status").stdout.contains("5 sessions have waited")
        });
        let report = bed.job("run --budget 5s");
        drop(holder);
        assert!(report["outcome"] == "throttled" && report["rows_written"] == 0, "{report:#}");
    });
    assert_eq!(bed.run(), 2);
}

#[test]
fn a_replica_that_falls_behind_holds_a_job_back() {
    let server = postgres::Own::start();
    let bed = postgres::Bed::on(&server.url(), crate::sync::SCHEMA, crate::sync::JOB);
    bed.superuser().sql(&format!("GRANT pg_read_all_stats TO {}", bed.name));
    let (_replica, mut replaying) = servers::replica(&server.url());
    assert_eq!(bed.run(), 2);
    replaying.sql("SELECT pg_wal_replay_pause()");
    wait_until("status says why", || {
        bed.sql("UPDATE items SET n = n + 1");
        std::thread::sleep(std::time::Duration::from_secs(1));
        bed.swath("status").stdout.contains("s behind")
    });
    assert_eq!(bed.job("run --budget 5s")["outcome"], "throttled");
    assert_eq!(crate::sync::totals(&bed), "20; 40");
    replaying.sql("SELECT pg_wal_replay_resume()");
    assert_eq!(bed.run(), 2);
}
