//! `Distributed` tables over two real servers.

use crate::support::clickhouse::{Bed, Own};
use crate::support::servers::free_port;

const LOCAL: &str = "CREATE TABLE events_local (ts DateTime('UTC'), k Int32, v Int64, w Int64) ENGINE = MergeTree PARTITION BY toYYYYMM(ts) ORDER BY (k, ts);
    CREATE TABLE rates_local (k Int32, rate Int64) ENGINE = MergeTree ORDER BY k;
    CREATE TABLE daily_local (day Date, k Int32, w Int64) ENGINE = MergeTree PARTITION BY toYYYYMM(day) ORDER BY (k, day);
    CREATE TABLE kept_local (ts DateTime('UTC'), k Int32, w Int64) ENGINE = ReplacingMergeTree PARTITION BY toYYYYMM(ts) ORDER BY (k, ts);
    CREATE TABLE events AS events_local ENGINE = Distributed(pair, currentDatabase(), events_local, k);
    CREATE TABLE rates AS rates_local ENGINE = Distributed(pair, currentDatabase(), rates_local, rand());
    CREATE TABLE daily AS daily_local ENGINE = Distributed(pair, currentDatabase(), daily_local, k);
    CREATE TABLE kept AS kept_local ENGINE = Distributed(pair, currentDatabase(), kept_local)";

const JOBS: &str = "[jobs.price]\nkind = 'fill'\ntable = 'events'\nset.w = 'v * rate'
    tiers = [{ name = 'rate', lookup = 'SELECT * FROM rates', on = ['k'] }]
    [jobs.daily]\nkind = 'rollup'\nsource = 'events'\nbucket = 'toDate(ts)'\ntarget = 'daily'
    select = 'SELECT toDate(ts) AS day, k, sum(events.w) AS w FROM events GROUP BY day, k'
    [jobs.keep]\nkind = 'snapshot'\ntarget = 'kept'\nselect = 'SELECT ts, k, w FROM events'
    [jobs.prune]\nkind = 'retain'\ntable = 'events'\nkeep = '13 months'";

fn insert(rows: &str) -> String {
    format!("INSERT INTO {rows} SETTINGS distributed_foreground_insert = 1")
}

#[test]
fn jobs_work_shard_by_shard_where_that_is_right_and_outlive_a_shard() {
    let ports = [free_port(), free_port()];
    let shard = |weight, port| {
        format!(
            "<shard><weight>{weight}</weight><replica><host>127.0.0.1</host><port>{port}</port><user>admin</user><password>admin-secret</password></replica></shard>"
        )
    };
    let cluster = format!(
        "<remote_servers><pair>{}{}</pair></remote_servers>",
        shard(1, ports[0]),
        shard(2, ports[1])
    );
    let [first, mut second] =
        ports.map(|port| Own::start(&format!("<tcp_port>{port}</tcp_port>{cluster}")));
    let [mut bed, other] = [&first, &second].map(|server| {
        Bed::named_on(&server.url(), "sharded", &format!("SYSTEM START LISTEN TCP;\n{LOCAL}"))
    });
    bed.log_in_as("admin");
    bed.jobs(JOBS);
    bed.sql(&insert("rates SELECT number - 3, 10 FROM numbers(6)"));
    bed.sql(&insert("events SELECT if(number < 6, toDateTime('2020-01-01'), now() - 5), number % 6 - 3, 1, 0 FROM numbers(12)"));
    let totals = "SELECT (SELECT count() FROM events), (SELECT sum(w) FROM daily), (SELECT sum(w) FROM kept FINAL)";
    bed.swath("plan").exits(0).says("shards: 2").says("202001@2").says("└─");
    bed.run();
    assert_eq!(bed.sql(totals), "6 120 120");
    assert_ne!(other.sql("SELECT count() FROM daily_local"), "0");
    bed.swath("verify").exits(0);

    // The second server dies once the run has surveyed it, and before it is written.
    let no_lookup = JOBS.replace(
        "SELECT * FROM rates",
        "SELECT toInt32(number - 3) AS k, 10 AS rate FROM numbers(6)",
    );
    bed.jobs(
        &no_lookup.replace(
            "set.w",
            "guards.gate = 'SELECT 1 FROM gate WHERE sleepEachRow(0.5) = 1'\nset.w",
        ),
    );
    bed.sql(&format!(
        "CREATE TABLE gate ENGINE = Memory AS SELECT * FROM numbers(4);\n{}",
        insert("events SELECT now() - 99, number - 3, 2, 0 FROM numbers(6)")
    ));
    let runner = bed.spawn("run");
    let guarding = "SELECT count() FROM system.processes WHERE query LIKE '%FROM gate%' AND query NOT LIKE '%processes%'";
    crate::support::wait_until("the guard runs", || bed.sql(guarding) != "0");
    second.kill();
    crate::support::Reply::of(runner).exits(1).says("shard 2").says("blocked");
    assert_eq!(bed.sql("SELECT countIf(w = 0) FROM events_local"), "0");
    bed.swath("status price").says("its shard cannot be reached");
    second.restart();
    other.sql("SYSTEM START LISTEN TCP");
    bed.run();
    assert_eq!(bed.sql(totals), "12 240 240");

    bed.jobs(&no_lookup.replace(
        "k, sum(events.w) AS w FROM events GROUP BY day, k",
        "sum(w) AS w FROM events GROUP BY day",
    ));
    bed.swath("run daily").exits(1).says("not keyed by `k`, so its groups span shards");
    bed.jobs(&no_lookup);
    other.sql("INSERT INTO events_local VALUES (now(), 0, 1, 10)");
    bed.swath("run daily").exits(1).says("are not on the shard");
    assert_eq!(bed.sql("SELECT sum(w) FROM daily"), "240");
}
