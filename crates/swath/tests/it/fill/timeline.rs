//! Dense rows against lookups on a grid, whose answers an update takes from arrays.

use fastrand::Rng;

use super::*;
use crate::support::proxy::{Moment, Proxy};
use crate::support::wait_until;

/// Only the mutation gives a name to a row's place in the arrays.
const READS_THE_ARRAYS: &str = "((SELECT __sw_point";

/// Readings lie ten minutes apart and hold for five, so each is followed by a gap.
const JOB: &str = r#"[jobs.j]
    kind = "fill"
    table = "t"
    pending = "found = 0"
    set = { found = "n", note = "said" }
    [[jobs.j.tiers]]
    name = "read"
    lookup = """SELECT ['a', 'b'][number % 2 + 1] AS k, toDateTime(1700000400 + intDiv(number, 2) * 600, 'UTC') AS at,
        toInt64(number + 1) AS n, if(number % 3 = 0, NULL, toString(number)) AS said FROM numbers(100)"""
    on = ["k"]
    asof = "at"
    within = "5m"
    [[jobs.j.tiers]]
    name = "flat"
    lookup = "SELECT toUInt8(1) AS flag, toInt64(-1) AS n, 'flat' AS said"
    on = ["flag"]"#;

const WRONG: &str = "WITH toFloat64(at) - 1700000400 AS s, intDiv(toInt64(floor(s)), 600) * 2 + (k = 'b') AS number,
        ifNull(k IN ('a', 'b') AND s >= 0 AND s % 600 <= 300 AND number < 100, 0) AS is_read
    SELECT countIf(found != multiIf(is_read, number + 1, flag, -1, 0)
        OR ifNull(note, '') != multiIf(is_read, if(number % 3 = 0, '', toString(number)), flag, 'flat', '')) FROM t";

const UNPARTITION: &str = "RENAME TABLE t TO daily;\nCREATE TABLE t ENGINE = MergeTree ORDER BY at AS SELECT * FROM daily";
/// Only the count of an update's rows has this.
const COUNTS: &str = "sum(__sw_owned)";

fn dense(time: &str) -> Bed {
    let schema = format!(
        "CREATE TABLE t (k LowCardinality(Nullable(String)), flag UInt8, at {time}, found Int64, note Nullable(String))
         ENGINE = MergeTree PARTITION BY toDate(at) ORDER BY at;
         INSERT INTO t (k, flag, at) SELECT ['a', 'b', NULL][number % 3 + 1], number % 7 = 0,
             toDateTime64(1699999000 + intDiv(number, 3) / 2, 1) FROM numbers(240000)"
    );
    Bed::with(&schema, JOB)
}

/// Acts just before the mutation, which must be one that reads arrays.
fn before_the_write(bed: &mut Bed, script: &'static str) -> Proxy {
    let (proxy, admin) = (Proxy::before(bed), bed.admin.clone());
    proxy.meanwhile(Moment::Before, READS_THE_ARRAYS, move || drop(admin.sql(script)));
    proxy
}

#[test]
fn every_row_gets_its_tiers_values_on_the_grid_between_its_points_and_in_gaps() {
    for time in [
        "DateTime('Pacific/Kiritimati')",
        "DateTime('Pacific/Niue')",
        "DateTime64(1)",
        "DateTime64(9)",
    ] {
        let mut bed = dense(time);
        let proxy = before_the_write(&mut bed, "SELECT 1");
        let tiers = bed.job("run")["tiers"].take();
        proxy.assert_sprung();
        assert_eq!(bed.sql(WRONG), "0", "{time}");
        let counts = format!("{} {}", tiers[0]["rows_written"], tiers[1]["rows_written"]);
        assert_eq!(bed.sql("SELECT countIf(found > 0), countIf(found < 0) FROM t"), counts);
        bed.assert_settled();
        bed.assert_no_scratch();
    }
}

/// Three tiers with other keys, limits and grids, whose rows lie `share` percent as densely as they can.
fn scattered_tiers(share: u32) -> String {
    let tier = |name: &str, keys: &str, step: u32, rest: &str| {
        format!(
            "[[jobs.j.tiers]]\nname = '{name}'\nasof = 'at'\n{rest}\nlookup = \"SELECT {keys} \
             toDateTime(1699920000 + intDiv(number, 4) * {step}, 'UTC') AS at, toInt64(number * 1000 + {step}) AS n \
             FROM numbers({rows}) WHERE cityHash64(number, {step}) % 100 < {share} {alone}\"\n",
            rows = 4 * 14 * 86_400 / step,
            alone = if keys.is_empty() { "AND number % 4 = 0 AND number > 2000" } else { "" },
        )
    };
    let both = "toUInt8(number % 2) AS a, toUInt8(intDiv(number, 2) % 2) AS b,";
    [
        "[jobs.j]\nkind = 'fill'\ntable = 't'\nwhere = 'owned'\nset.found = 'n * 2'\n".to_owned(),
        tier("both", both, 300, "on = ['a', 'b']\nwithin = '10m'"),
        tier("one", "toUInt8(number % 4) AS a,", 600, "on = ['a']\nwithin = '5m'"),
        tier("none", "", 900, ""),
    ]
    .concat()
}

#[test]
fn sharing_the_slots_among_intervals_gives_what_a_join_of_every_row_does() {
    // The days of partition 3 are missing, and the first of the others begins in mid-lookup.
    let schema = "CREATE TABLE t (a UInt8, b UInt8, owned Nullable(UInt8), at DateTime64(3, 'Asia/Kathmandu'), found Nullable(Int64))
        ENGINE = MergeTree PARTITION BY intDiv(toDayOfMonth(at), 5) ORDER BY at;
        INSERT INTO t (a, b, owned, at) SELECT number % 5, number % 3, [1, 2, 0, NULL][number % 4 + 1],
            toDateTime64(1699930000 + cityHash64(number) % 8000 * 150 + [0, 0, 0.5, 1, -1][intDiv(number, 7) % 5 + 1], 3) AS at
        FROM numbers(250000) WHERE toDayOfMonth(at, 'Asia/Kathmandu') NOT BETWEEN 15 AND 19";
    for share in [4, 90] {
        let mut bed = Bed::with(schema, &scattered_tiers(share));
        let proxy = before_the_write(&mut bed, "SELECT 1");
        let job = bed.job("run");
        proxy.assert_sprung();
        let tiers = [(0, 600), (1, 200), (2, 800)].map(|(tier, ending)| {
            let rows = bed.admin.number(&format!("SELECT countIf(found % 1000 = {ending}) FROM t"));
            assert_eq!(job["tiers"][tier]["rows_written"], rows);
            rows
        });
        assert!(tiers.iter().all(|&rows| rows > 100), "{tiers:?}");
        assert_eq!(bed.sql("SELECT count(found) FROM t WHERE ifNull(owned, 0) = 0"), "0");
        bed.assert_settled();
        let updates = "SELECT countIf(position(command, '__sw_point') > 0), count() FROM system.mutations WHERE database = currentDatabase()";
        let updates = bed.sql(updates);
        assert!(
            matches!(&*updates, "1 1" | "2 2"),
            "a second try made up for the arrays: {updates}"
        );
    }
}

/// A tier with any keys and limit, whose rows may repeat, and lie before, among and after the table's.
fn random_tier(random: &mut Rng, number: u32, is_timed: bool) -> String {
    let on = random.choice([&[][..], &["a"], &["b"], &["a", "b"]]).unwrap();
    let step = random.choice([60, 300, 900]).unwrap();
    let second = format!(
        "{step} * (intDiv(1699900000, {step}) + cityHash64(number, {number}) % intDiv(400000, {step}))"
    );
    let times = [
        format!("toDateTime({second}, 'UTC')"),
        format!("toDateTime64(if(number < 4, -1800000000, toInt64({second})), 6, 'Asia/Tokyo')"),
        format!("toDate(toDateTime({second}, 'UTC'))"),
    ];
    let matching = match random.u32(0..6) {
        _ if !is_timed => format!("on = {on:?}"),
        0 => format!("on = {:?}", [on, &["at"]].concat()),
        1 => format!("on = {on:?}\nasof = 'at'"),
        steps => format!("on = {on:?}\nasof = 'at'\nwithin = '{}s'", step * steps.pow(2) / 4),
    };
    // With no rows in any tier, there would be no grid.
    let sizes = &[0, 50, 200, 3000][usize::from(number <= 2)..];
    let rows = if is_timed { *random.choice(sizes).unwrap() } else { 2 };
    let matched = ["0"].iter().chain(on).chain(is_timed.then_some(&"at"));
    format!(
        "[[jobs.j.tiers]]\nname = 't{number}'\n{matching}\nlookup = \"SELECT toUInt8(number % 3) AS a, \
         toUInt8(number % 2) AS b, {} AS at, toInt64(cityHash64({}) % 1000000 * 10 + {number}) AS n FROM numbers({rows})\"\n",
        random.choice(times).unwrap(),
        Vec::from_iter(matched.copied()).join(", "),
    )
}

#[test]
fn any_tiers_give_in_one_try_what_a_join_of_every_row_does() {
    let bed = Bed::with(
        "CREATE TABLE pristine (a UInt8, b Nullable(UInt8), at DateTime('America/St_Johns'), found Int64)
         ENGINE = MergeTree PARTITION BY toDate(at) ORDER BY at;
         INSERT INTO pristine (a, b, at) SELECT number % 4, [0, 1, NULL][number % 3 + 1],
             1699990200 + cityHash64(number) % 3500 * 60 + [0, 0, 1, -1, 30][number % 5 + 1] AS at
         FROM numbers(100000) WHERE toDayOfMonth(toDateTime(at, 'America/St_Johns')) != 15",
        "",
    );
    for seed in 0..12 {
        let mut random = Rng::with_seed(seed);
        let tiers = random.u32(1..=5);
        let untimed = random.u32(1..=8);
        let has_time = |number| tiers == 1 || number != untimed;
        let tiers =
            String::from_iter((1..=tiers).map(|n| random_tier(&mut random, n, has_time(n))));
        bed.jobs(&format!("[jobs.j]\nkind = 'fill'\ntable = 't'\nset.found = 'n'\n{tiers}"));
        bed.sql("CREATE OR REPLACE TABLE t AS pristine;\nINSERT INTO t SELECT * FROM pristine");
        let job = bed.job("run");
        for (at, tier) in job["tiers"].as_array().unwrap().iter().enumerate() {
            let rows = format!("SELECT countIf(found % 10 = {at} + 1) FROM t");
            assert_eq!(tier["rows_written"], bed.admin.number(&rows), "{tiers}");
        }
        let updates = "SELECT countIf(position(command, '__sw_point') > 0), count() FROM system.mutations WHERE database = currentDatabase() AND table = 't'";
        let expected = if job["rows_written"] == 0 { "0 0" } else { "1 1" };
        assert_eq!(bed.sql(updates), expected, "{tiers}");
        bed.swath("verify").exits(0);
    }
}

#[test]
fn the_most_tiers_that_arrays_take_and_one_more_are_filled_alike() {
    for (count, by_arrays) in [(32, "1"), (33, "0")] {
        let tiers = String::from_iter((1..=count).map(|n| {
            format!(
                "[[jobs.j.tiers]]\nname = 't{n}'\nasof = 'at'\nwithin = '1m'\n\
                 lookup = 'SELECT toDateTime(1700000400 + {n} * 300) AS at, {n} AS n'\n"
            )
        }));
        let bed = Bed::with(
            "CREATE TABLE t ENGINE = MergeTree ORDER BY at AS SELECT toDateTime(1700000400 + number) AS at, 0 AS found FROM numbers(20000)",
            &format!("[jobs.j]\nkind = 'fill'\ntable = 't'\nset.found = 'n'\n{tiers}"),
        );
        assert_eq!(bed.run(), count * 61);
        assert_eq!(bed.admin.number("SELECT sum(found) FROM t"), (1..=count).sum::<u64>() * 61);
        let mutation = "SELECT position(command, '__sw_point') > 0 FROM system.mutations WHERE database = currentDatabase()";
        assert_eq!(bed.sql(mutation), by_arrays);
    }
}

#[test]
fn a_tier_on_another_time_column_is_matched_by_that_column() {
    let bed = Bed::with(
        "CREATE TABLE t ENGINE = MergeTree ORDER BY at AS SELECT toDateTime(1700000400 + number) AS at,
             toDateTime(1600000200 + number % 2 * 600) AS due, 0 AS found FROM numbers(20000)",
        "[jobs.j]\nkind = 'fill'\ntable = 't'\nset.found = 'n'\ntiers = [
             { name = 'at', asof = 'at', within = '1m', lookup = 'SELECT toDateTime(1700000400) AS at, 1 AS n' },
             { name = 'due', asof = 'due', lookup = 'SELECT toDateTime(1600000500) AS due, 2 AS n' }]",
    );
    bed.run();
    let wrong =
        "SELECT countIf(found != multiIf(at <= 1700000460, 1, due > 1600000500, 2, 0)) FROM t";
    assert_eq!(bed.sql(wrong), "0");
}

#[test]
fn a_lone_partition_may_have_more_slots_than_an_index_can_analyze() {
    let mut bed = dense("DateTime('UTC')");
    bed.sql(UNPARTITION);
    bed.sql("INSERT INTO t (k, flag, at) VALUES ('a', 1, '2022-11-01')");
    let proxy = before_the_write(&mut bed, "SELECT 1");
    bed.run();
    proxy.assert_sprung();
    assert_eq!(bed.sql(WRONG), "0");
}

#[test]
fn numbers_too_vast_for_a_first_try_are_filled_and_counted_in_the_same_run() {
    for candles in [3, 5000] {
        let bed = Way::Update.prices(
            "('2024-01-15', 'vast', 'EUR', '100000000000000000000.5')",
            "('EUR', '2024-01-15', 2)",
        );
        bed.sql(&format!(
            "INSERT INTO candles (ts, asset, quote, close) SELECT '2024-01-15', toString(number), 'EUR', \
             number * 1000000000 + 1 FROM numbers({candles})"
        ));
        assert_eq!(bed.run(), candles + 1);
        assert_eq!(
            bed.sql("SELECT countIf(close_usd != close * 2 OR volume_usd != 2) FROM candles"),
            "0"
        );
        bed.assert_settled();
    }
}

#[test]
fn series_too_many_to_list_in_the_mutation_are_read_from_their_table() {
    let bed = dense("DateTime('UTC')");
    bed.sql("INSERT INTO t (k, flag, at) SELECT toString(number % 120), number % 2, 1700000400 FROM numbers(600000)");
    bed.run();
    let commands = "SELECT command FROM system.mutations WHERE database = currentDatabase()";
    assert!(bed.sql(commands).contains("groupArray(__sw_hash)"));
    assert_eq!(bed.sql(WRONG), "0");
}

#[test]
fn a_row_of_a_new_series_or_another_day_takes_no_neighbours_value() {
    let mut bed = dense("DateTime('UTC')");
    bed.sql(UNPARTITION);
    let late = "INSERT INTO t (k, flag, at) SELECT ['a', 'b', 'new'][number % 3 + 1], 0,
        1700000400 + (toInt64(intDiv(number, 3)) - 3000) * 300 FROM numbers(18000)";
    let proxy = before_the_write(&mut bed, late);
    bed.run();
    proxy.assert_sprung();
    assert_eq!(bed.sql(&format!("{WRONG} WHERE found != 0")), "0");
    bed.run();
    assert_eq!(bed.sql(WRONG), "0");
}

#[test]
fn a_mutation_whose_arrays_a_restart_has_emptied_ends_by_itself() {
    let mut bed = dense("DateTime('UTC')");
    bed.sql("SYSTEM STOP MERGES t");
    let proxy = Proxy::before(&mut bed);
    proxy.kill_at(&bed, "run", Moment::During, READS_THE_ARRAYS);
    let mutations =
        "SELECT countIf(is_done), count() FROM system.mutations WHERE database = currentDatabase()";
    wait_until("the mutation is queued", || bed.sql(mutations) == "0 1");
    bed.admin.empty_memory_tables();
    bed.sql("SYSTEM START MERGES t");
    wait_until("the mutation ends", || bed.sql(mutations) == "1 1");
    assert_eq!(bed.sql("SELECT countIf(found != 0) FROM t"), "0");
    bed.run();
    assert_eq!(bed.sql(WRONG), "0");
}

#[test]
fn a_count_that_the_update_overtakes_still_gives_each_tiers_rows() {
    let mut bed = dense("DateTime('UTC')");
    bed.sql(UNPARTITION);
    let (proxy, admin) = (Proxy::before(&mut bed), bed.admin.clone());
    proxy.meanwhile(Moment::Before, COUNTS, move || {
        wait_until("the update ends", || admin.sql(WRONG) == "0");
    });
    let job = bed.job("run");
    proxy.assert_sprung();
    let [read, flat] = [0, 1].map(|tier| &job["tiers"][tier]["rows_written"]);
    assert_eq!(
        bed.sql("SELECT countIf(found > 0), countIf(found < 0), countIf(found = 0) FROM t"),
        format!("{read} {flat} {}", job["rows_unresolved"])
    );
    bed.assert_settled();
}

#[test]
fn rows_whose_staged_answers_vanish_are_not_taken_for_unmatched() {
    let off_the_grid =
        "ALTER TABLE t DELETE WHERE cityHash64(at) % 500 != 0 SETTINGS mutations_sync = 2";
    let (intervals, join) = ("AS __sw_ranks", "ASOF LEFT JOIN");
    for (shape, resolving) in
        [("SELECT 1", intervals), (UNPARTITION, intervals), (off_the_grid, join)]
    {
        for moment in [resolving, COUNTS, "ALTER TABLE"] {
            let mut bed = dense("DateTime('UTC')");
            bed.sql(shape);
            let (proxy, admin) = (Proxy::before(&mut bed), bed.admin.clone());
            proxy.meanwhile(Moment::Before, moment, move || admin.empty_memory_tables());
            bed.swath("run");
            proxy.assert_sprung();
            bed.run();
            assert_eq!(bed.sql(WRONG), "0", "{shape}, before {moment}");
        }
    }
}

#[test]
fn a_correction_whose_staged_answers_vanish_is_still_owed() {
    let mut bed = dense("DateTime('UTC')");
    bed.jobs(&JOB.replace("toInt64(-1)", "toInt64(-2)"));
    bed.run();
    bed.jobs(JOB);
    let (proxy, admin) = (Proxy::before(&mut bed), bed.admin.clone());
    proxy.meanwhile(Moment::Before, "ALTER TABLE", move || admin.empty_memory_tables());
    bed.run();
    proxy.assert_sprung();
    assert_eq!(bed.sql(WRONG), "0");
}
