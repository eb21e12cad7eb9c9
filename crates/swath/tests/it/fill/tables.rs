//! Engines, keys, views and computed columns.

use super::*;

const DOUBLE: &str = "[jobs.j]\nkind = 'fill'\ntable = 't'\nset.b = 'a * 2'";

both_ways! {
    fn f12_a_tombstone_stays(way) {
        let bed = way.bed(
            "CREATE TABLE t (id UInt8, a Int32, b Int64, v UInt8, gone UInt8) ENGINE = ReplacingMergeTree(v, gone) ORDER BY id;
             INSERT INTO t VALUES (1, 1, 0, 1, 0), (2, 2, 0, 1, 0);
             INSERT INTO t VALUES (1, 1, 0, 2, 1)",
            DOUBLE,
        );
        assert_eq!(bed.run(), 1);
        assert_eq!(bed.sql("SELECT id, b FROM t FINAL"), "2 4");
        bed.assert_settled();
    }

    fn f14_a_summing_view_is_not_counted_twice(way) {
        let bed = way.prices("", "");
        bed.sql("CREATE MATERIALIZED VIEW sums ENGINE = SummingMergeTree ORDER BY asset AS SELECT asset, close FROM candles");
        add_candles(&bed, "('2024-01-01', 'A', 'USDC', 10)");
        match way {
            Way::Update => assert_eq!((bed.run(), &*prices(&bed)), (1, "10")),
            Way::Insert => drop(bed.swath("run").exits(1).says("materialized view `sums`")),
        }
        assert_eq!(bed.sql("SELECT sum(close) FROM sums"), "10");
    }

    fn f15_computed_columns_follow_and_others_keep_their_values(way) {
        let bed = way.bed(
            "CREATE TABLE t (id UInt8, a Int32, b Int64, c Int64 MATERIALIZED b + 1, d Int64 MATERIALIZED c * 2, e Int64 ALIAS d + 1,
                 dice UInt64 MATERIALIZED rand64(), given UInt8 DEFAULT b + 1, passing UInt8 EPHEMERAL, v UInt8)
             ENGINE = ReplacingMergeTree(v) ORDER BY id;
             INSERT INTO t (id, a) VALUES (1, 1)",
            DOUBLE,
        );
        let dice = bed.sql("SELECT dice FROM t");
        bed.run();
        assert_eq!(bed.sql("SELECT b, c, d, e, given, dice FROM t FINAL"), format!("2 3 6 7 1 {dice}"));
    }

    fn any_partition_key_will_do(way) {
        let keys = ["tuple()", "s", "(toYear(day), id % 2)", "day", "toMonday(at)", "id - 2"];
        for key in keys {
            let bed = way.bed(
                &format!(
                    "CREATE TABLE t (id Int8, s String, day Date, at DateTime64(3, 'Asia/Tokyo'), a Int32, b Int64, v UInt8)
                     ENGINE = ReplacingMergeTree(v) PARTITION BY {key} ORDER BY id;
                     INSERT INTO t SELECT number, 'it''s ' || toString(number), today() - number * 400, now() - number * 1e6, 1, 0, 0 FROM numbers(4)"
                ),
                DOUBLE,
            );
            assert_eq!(bed.run(), 4, "{key}");
            bed.sql("INSERT INTO t SELECT * REPLACE (5 AS a, 0 AS b) FROM t FINAL WHERE id = 1");
            assert_eq!((bed.planned("j").len(), bed.run()), (1, 1), "{key}");
            assert_eq!(bed.sql("SELECT b FROM t FINAL ORDER BY id"), "2; 10; 2; 2", "{key}");
            bed.assert_settled();
        }
    }

    fn any_legal_name_stays_a_name(way) {
        let bed = way.bed(
            r"CREATE TABLE `a.b 'c\`` (`the key` String, `in\\put` Int32, `out'; --` Int64, `select` UInt8)
              ENGINE = ReplacingMergeTree(`select`) ORDER BY `the key`;
              INSERT INTO `a.b 'c\`` VALUES ('k', 2, 0, 0)",
            r#"[jobs."it's"]
            kind = "fill"
            table = "a.b 'c`"
            set."out'; --" = '`in\\put` * `a b`'
            tiers = [{ name = "o'ne", lookup = "SELECT 'k' AS `the key`, 21 AS `a b`", on = ["the key"] }]"#,
        );
        bed.run();
        assert_eq!(bed.sql(r"SELECT `out'; --` FROM `a.b 'c\`` FINAL"), "42");
        bed.assert_settled();
    }
}

#[test]
fn a_plain_merge_tree_is_updated_and_keeps_equal_rows() {
    let bed = Way::Update.bed(
        "CREATE TABLE t (a Int32, b Int64) ENGINE = MergeTree ORDER BY tuple();
         INSERT INTO t VALUES (1, 0), (1, 0), (2, 0), (3, 0);
         DELETE FROM t WHERE a = 3",
        DOUBLE,
    );
    assert_eq!(bed.run(), 3);
    assert_eq!(bed.sql("SELECT b FROM t ORDER BY a"), "2; 2; 4");
    bed.assert_settled();
}

#[test]
fn a_forced_insert_keeps_the_version() {
    let bed = Way::Update.three_months();
    bed.jobs(&job_with("write = 'insert'"));
    bed.run();
    assert_eq!(bed.sql("SELECT DISTINCT close_usd, version FROM candles FINAL"), "20 0");
    assert_eq!(
        bed.sql("SELECT count() FROM system.mutations WHERE database = currentDatabase()"),
        "0"
    );
    bed.assert_settled();
}

#[test]
fn a_user_who_cannot_keep_a_frontier_still_fills_every_row() {
    let mut bed = Way::Update.three_months();
    bed.restrict();
    bed.swath("run").exits(0).says("setup --print");
    assert_eq!(prices(&bed), "20; 20; 20");
    bed.sql(bed.swath("setup --print").exits(0).stdout.trim_end());
    bed.swath("run").exits(0).hides("setup --print");
    bed.assert_settled();
}
