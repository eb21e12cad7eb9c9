//! Every row arrives once.

use std::io::Write;

use super::*;
use crate::support::proxy::{Moment, Proxy, Then};
use crate::support::{Reply, total};

const VIEWS: &str = "CREATE TABLE counts (note String, n UInt64) ENGINE = SummingMergeTree ORDER BY note;
    CREATE MATERIALIZED VIEW counter TO counts AS SELECT trades.note AS note, count() AS n FROM trades GROUP BY note;
    CREATE MATERIALIZED VIEW total ENGINE = MergeTree ORDER BY n AS SELECT c.n AS n FROM counts AS c";
const COUNTS: &str =
    "SELECT (SELECT count() FROM trades), (SELECT sum(n) FROM counts), (SELECT sum(n) FROM total)";
const STEPS: [&str; 8] = [
    "CREATE TABLE `",
    "CREATE MATERIALIZED",
    "throwIf",
    "MODIFY COMMENT",
    "RENAME TABLE",
    "MOVE PARTITION",
    "INSERT INTO swath_loads",
    "`swath_staged",
];
const FILE_COLUMN: &str = "ALTER TABLE trades ADD COLUMN file LowCardinality(String)";

#[test]
fn l1_a_kill_or_a_lost_reply_at_any_step_leaves_every_row_once_in_table_and_views() {
    let mut bed = bed("");
    bed.sql(VIEWS);
    let (proxy, mut rows) = (Proxy::before(&mut bed), 0);
    for step in STEPS {
        for moment in [Moment::Before, Moment::During, Moment::After] {
            for is_killed in [true, false] {
                bed.write(&format!("data/{rows}.csv"), trades(rows..rows + 3));
                rows += 3;
                if is_killed {
                    proxy.kill_at(&bed, "run", moment, step);
                } else {
                    proxy.at(moment, step, || Then::Cut);
                }
                let reported = bed.run();
                assert!(is_killed || reported == 3, "{step}: {reported} rows reported");
                proxy.assert_sprung();
                assert_eq!(bed.sql(COUNTS), format!("{rows} {rows} {rows}"), "{step}");
            }
        }
    }
    bed.assert_settled();
    assert_eq!(
        bed.own_tables(),
        "swath_frontier; swath_loads; swath_pauses; swath_retention; swath_runs"
    );
}

#[test]
fn rows_that_a_restart_loses_from_memory_are_sent_again() {
    for (files, moment) in [(2, "WHERE swath_file IN"), (1, "SELECT * FROM `")] {
        let mut bed = bed("");
        for id in 1..=files {
            bed.write(&format!("data/{id}.csv"), format!("{HEADER}{id},31 Jan 2024,1.5,n,\n"));
        }
        let (proxy, admin) = (Proxy::before(&mut bed), bed.admin.clone());
        proxy.meanwhile(Moment::Before, moment, move || admin.empty_memory_tables());
        assert_eq!(bed.job("run --workers 1")["rows_written"], files);
        proxy.assert_sprung();
        assert_eq!(bed.sql("SELECT count() FROM trades"), files.to_string());
    }
}

#[test]
fn committed_rows_arrive_once_after_a_half_done_move_or_a_new_column() {
    let mut bed = bed("");
    let proxy = Proxy::before(&mut bed);
    bed.write("data/a.csv", trades([1, 2]));
    proxy.kill_at(&bed, "run", Moment::Before, "MOVE PARTITION");
    let staged = bed.sql("SHOW TABLES LIKE 'swath_staged%'");
    bed.sql(&format!("ALTER TABLE trades ATTACH PARTITION 202402 FROM {staged};\nALTER TABLE trades ADD COLUMN extra UInt8 DEFAULT 7"));
    bed.swath("teardown").exits(0).says("kept");
    bed.run();
    assert_eq!(bed.sql("SELECT id, extra FROM trades ORDER BY id"), "1 7; 2 7");
}

#[test]
fn l1_a_file_is_known_by_its_content() {
    let bed = bed("");
    bed.write("data/a.csv", trades([1]));
    bed.write("data/twin.csv", trades([1]));
    assert_eq!(bed.run(), 1);
    rename(&bed, "data/a.csv", "data/b.csv");
    bed.write("data/a.csv", trades([2]));
    bed.write("data/deep/copy.csv", trades([1]));
    assert_eq!(bed.run(), 1);
    std::process::Command::new("gzip").arg(bed.path().join("data/a.csv")).status().unwrap();
    assert_eq!(bed.run(), 0);
    bed.write("data/a.csv", trades([3]));
    bed.run();
    assert_eq!(ids(&bed), "[1,2,3]");
    bed.assert_settled();
}

#[test]
fn l1_a_million_identical_rows_all_arrive() {
    let bed =
        bed("settings = { min_insert_block_size_rows = 100000, max_insert_block_size = 100000 }");
    bed.sql("ALTER TABLE trades MODIFY SETTING non_replicated_deduplication_window = 100");
    bed.write("data/same.csv", trades(std::iter::repeat_n(7, 1_000_000)));
    assert_eq!((bed.run(), bed.admin.number("SELECT count() FROM trades")), (1_000_000, 1_000_000));
}

#[test]
fn l2_a_bad_file_shows_no_row_and_stops_no_other() {
    let bed = bed("");
    bed.sql(VIEWS);
    bed.write(
        "data/big.csv",
        trades(1..=1_000_000).replace("\n900000,2024-01-01,1.5", "\n900000,2024-01-01,oops"),
    );
    for n in 0..12 {
        bed.write(&format!("data/bad{n}.csv"), trades([n]) + "x,2024-01-01,1,n,\n");
        bed.write(&format!("data/good{n}.csv"), trades([n]));
    }
    bed.swath("run")
        .exits(1)
        .says("13 files")
        .says("data/big.csv: row 900000, column `price`: \"oops\"")
        .says("data/bad11.csv: row 2, column `id`");
    assert_eq!(bed.sql(COUNTS), "12 12 12");
    bed.assert_no_scratch();
}

#[test]
fn a_bad_file_does_not_cost_the_files_of_a_later_turn() {
    let mut bed = bed("");
    bed.write("data/0.csv", trades([0]).replace("1.5", "oops"));
    (1..4).for_each(|n| bed.write(&format!("data/{n}.csv"), trades([n])));
    // A turn is a quarter of the budget.
    let outlast_the_turn = || std::thread::sleep(std::time::Duration::from_secs(5));
    Proxy::before(&mut bed).meanwhile(Moment::Before, "throwIf", outlast_the_turn);
    bed.swath("run --budget 20s --batch 1 --workers 1").exits(1).says("data/0.csv: row 1");
    assert_eq!(ids(&bed), "[1,2,3]");
}

#[test]
fn a_row_that_breaks_a_constraint_is_traced_to_its_file() {
    let bed = bed("");
    bed.sql("ALTER TABLE trades ADD CONSTRAINT small CHECK id != 3");
    (1..=5).for_each(|n| bed.write(&format!("data/{n}.csv"), trades([n])));
    bed.swath("run").exits(1).says("data/3.csv: Constraint `small`");
    assert_eq!(ids(&bed), "[1,2,4,5]");
}

#[test]
fn l3_a_file_spans_300_partitions() {
    let bed = bed("");
    bed.write("data/long.csv", bed.admin.bytes("SELECT number AS id, addMonths(toDate('2000-01-01'), number) AS day, 1 AS price, '' AS note, 1 AS size FROM numbers(300) FORMAT CSVWithNames"));
    bed.run();
    assert_eq!(bed.sql("SELECT count(), uniqExact(_partition_id) FROM trades"), "300 300");
}

#[test]
fn two_runners_load_each_file_once() {
    let bed = bed("");
    (0..40).for_each(|n| bed.write(&format!("data/{n}.csv"), trades([n % 20])));
    let runners = [bed.spawn("run --json --batch 3"), bed.spawn("run --json --batch 5")];
    let written = runners.map(|runner| total(&Reply::of(runner).exits(0).json(), "rows_written"));
    assert_eq!(
        (written.iter().sum::<u64>(), bed.sql("SELECT count(), uniqExact(id) FROM trades")),
        (20, "20 20".into())
    );
}

#[test]
fn a_file_that_is_being_written_is_not_taken() {
    let mut bed = bed("");
    bed.write("data/a.csv", trades([1]));
    bed.write("data/b.csv.part", trades([9]));
    let path = bed.path().join("data/a.csv");
    let open = move || std::fs::OpenOptions::new().append(true).open(&path).unwrap();
    let writer = open();
    bed.swath("run").exits(0).says("data/a.csv was not taken: it is still being written");
    drop(writer);
    Proxy::before(&mut bed).meanwhile(Moment::After, "throwIf", move || {
        open().write_all(b"2,2024-01-01,1,n,\n").unwrap()
    });
    bed.swath("run").exits(0).says("still being written");
    assert_eq!(ids(&bed), "[]");
    bed.run();
    assert_eq!(ids(&bed), "[1,2]");
}

#[test]
fn a_changed_file_is_refused_without_a_file_column() {
    let bed = bed("");
    bed.write("data/a.csv", trades([1]));
    bed.run();
    bed.write("data/a.csv", trades([2]));
    bed.swath("run")
        .exits(1)
        .says("data/a.csv: it has changed since it was loaded")
        .says("file_column");
    bed.swath("verify").exits(1).says("not loaded as it now stands");
    bed.swath("restate trades").exits(1).says("would repeat their rows");
    bed.write("data/a.csv", trades([1]));
    assert_eq!((bed.run(), ids(&bed)), (0, "[1]".into()));
}

#[test]
fn a_changed_file_replaces_its_own_rows_and_the_jobs_after_it_follow() {
    let mut bed = bed("file_column = 'file'
        [jobs.cents]\nkind = 'fill'\ntable = 'trades'\nset.cents = 'toInt64(price * 100)'
        [jobs.daily]\nkind = 'rollup'\nsource = 'trades'\nbucket = 'day'\ntarget = 'daily'\nselect = 'SELECT day, sum(cents) AS cents FROM trades GROUP BY day'");
    bed.sql(&format!("{FILE_COLUMN}, ADD COLUMN cents Int64;\nCREATE TABLE daily (day Date, cents Int64) ENGINE = MergeTree PARTITION BY toYYYYMM(day) ORDER BY day"));
    let proxy = Proxy::before(&mut bed);
    bed.write("data/a.csv", trades([1, 2]));
    bed.write("data/b.csv", trades([13]));
    bed.run();
    for (step, id) in [("DELETE WHERE", 4), ("MOVE PARTITION", 5)] {
        bed.write("data/a.csv", trades([1, id]));
        proxy.kill_at(&bed, "run", Moment::After, step);
        bed.run();
        assert_eq!(ids(&bed), format!("[1,{id},13]"));
        assert_eq!(bed.sql("SELECT cents FROM daily ORDER BY day"), "300; 150");
    }
    // A rotation: the old name gets a new file, and then the old file changes.
    rename(&bed, "data/a.csv", "data/old.csv");
    bed.write("data/a.csv", trades([20]));
    bed.run();
    bed.write("data/old.csv", trades([6]));
    bed.run();
    assert_eq!(ids(&bed), "[6,13,20]");
    bed.sql(
        "DELETE FROM trades WHERE id = 13;\nINSERT INTO trades (id, day) VALUES (0, '2024-02-02')",
    );
    bed.swath("verify trades").exits(1).says("data/b.csv").says("1 row not in the table");
    bed.swath("restate trades").exits(0);
    bed.run();
    assert_eq!(ids(&bed), "[0,6,13,20]");
}

#[test]
fn the_ledger_outlives_a_teardown_but_not_its_table() {
    let bed = bed("");
    bed.write("data/a.csv", trades([1]));
    bed.run();
    bed.swath("teardown").exits(0).says("kept swath_loads");
    assert_eq!(bed.run(), 0);
    bed.sql(&format!("DROP TABLE trades;\n{SCHEMA}"));
    assert_eq!(bed.run(), 1);
    bed.sql("TRUNCATE TABLE trades");
    bed.swath("restate trades").exits(0);
    assert_eq!(bed.run(), 1);
    bed.swath("teardown --force").exits(0);
    assert_eq!(bed.own_tables(), "");
}

#[test]
fn a_null_table_feeds_its_views_and_other_engines_are_refused() {
    let bed = Bed::with(
        &format!("{};\n{VIEWS}", SCHEMA.split("MergeTree").next().unwrap().to_owned() + "Null"),
        JOB,
    );
    bed.write("data/a.csv", trades([1, 2]));
    bed.run();
    assert_eq!(bed.sql(COUNTS), "0 2 2");
    bed.sql("CREATE MATERIALIZED VIEW logged ENGINE = Log AS SELECT id FROM trades");
    bed.write("data/b.csv", trades([3]));
    bed.swath("run").exits(1).says("is Log");
    assert_eq!(bed.sql(COUNTS), "0 2 2");
}

#[cfg(target_os = "linux")]
#[test]
fn a_pass_over_loaded_files_opens_none() {
    use rustix::fs::inotify;
    let bed = bed("");
    bed.write("data/a.csv", trades([1]));
    let events = inotify::init(inotify::CreateFlags::NONBLOCK).unwrap();
    inotify::add_watch(&events, bed.path().join("data/a.csv"), inotify::WatchFlags::OPEN).unwrap();
    let was_opened = || rustix::io::read(&events, &mut [0; 4096]).is_ok();
    bed.run();
    assert!(was_opened());
    bed.run();
    assert!(!was_opened());
}
