//! Jobs that cannot be run as written: each names its cause, and writes nothing.

use super::*;

#[test]
fn a_job_that_does_not_suit_its_table_is_refused() {
    let bed = Way::Update.three_months();
    bed.sql(
        "CREATE TABLE summing AS candles ENGINE = SummingMergeTree ORDER BY ts;
         CREATE TABLE logged AS candles ENGINE = Log",
    );
    let mistakes = [
        ("\"candles\"", "\"candels\"", "did you mean `candles`?"),
        ("\"candles\"", "\"summing\"", "its merges combine rows"),
        ("\"candles\"", "\"logged\"", "is Log"),
        ("{ close_usd", "{ close_uds", "no column `close_uds`; did you mean `close_usd`?"),
        ("{ close_usd", "{ asset", "part of the sorting key"),
        (
            "close * rate",
            "clsoe * rate",
            "set.close_usd: Unknown expression or function identifier `clsoe`",
        ),
        ("close * rate", "close_usd + rate", "filling a row twice"),
        ("close * rate", "rand()", "calls rand()"),
        ("volume > 0", "volmue > 0", "`where`: Unknown expression"),
        ("close_usd = 0", "closeusd = 0", "`pending`: Unknown expression"),
        ("FROM rates", "FROM raets", "tier `oracle`: Unknown table"),
        ("'USDC' AS quote", "'USDC' AS coin", "the lookup has no column `quote`"),
        ("'USDC' AS quote", "1 AS quote", "is String in the table but UInt8 in the lookup"),
        ("1 AS rate", "1 AS price", "tier `peg` has no such column"),
        ("\"5m\"", "300", "needs a unit"),
    ];
    for (right, wrong, cause) in mistakes {
        bed.jobs(&JOB.replace(right, wrong));
        bed.swath("run").exits(1).says(cause);
    }
    assert_eq!((prices(&bed), bed.own_tables()), ("0; 0; 0".to_owned(), String::new()));
}

#[test]
fn a_wrong_project_file_points_at_its_line() {
    let bed = Way::Update.three_months();
    let mistakes = [
        ("table =", "tabel =", "swath.toml:6:5", "did you mean `table`?"),
        ("\"fill\"", "\"fil\"", "swath.toml:5:12", "did you mean `fill`?"),
        ("\"5m\"", "\"5 mins or so\"", "swath.toml:15:14", "not a duration"),
        ("\"candles\"", "candles", "swath.toml:6:13", "must be quoted"),
        ("volume > 0", "1) OR (1", "swath.toml:7:13", "brackets"),
        ("volume > 0", "missing.sql", "swath.toml:7:13", "cannot read missing.sql"),
        ("\"peg\"", "\"oracle\"", "swath.toml:17:12", "an earlier tier"),
        (
            "on = [\"quote\"]\n    asof = \"ts\"",
            "on = [\"quote\"]\n",
            "swath.toml:15:14",
            "needs `asof`",
        ),
        ("where = \"volume > 0\"", "after = [\"uds\"]", "swath.toml:7:14", "no job `uds`"),
    ];
    for (right, wrong, place, cause) in mistakes {
        bed.jobs(&JOB.replace(right, wrong));
        bed.swath("run").exits(2).says(place).says(cause);
    }
    assert_eq!((prices(&bed), bed.own_tables()), ("0; 0; 0".to_owned(), String::new()));
}
