"""sync on the market example, against workers that each take `sale_id % n` from a unique queue."""

import os
from collections.abc import Callable

from harness import Agreement, Fact, Figures, Race, medians
from postgres import Postgres, server

KEYS = int(os.environ.get("BENCH_KEYS", "1000000"))
BATCH, SAMPLED_BATCHES = 1000, 10
SETTINGS = "SET synchronous_commit = off; SET jit = off; SET work_mem = '64MB';"
BASELINE = f"""
CREATE TABLE queue (seq bigserial, market text, sale_id bigint, PRIMARY KEY (market, sale_id));
CREATE PROCEDURE drain(worker int, batches int) LANGUAGE plpgsql AS $$
DECLARE claimed queue[];
BEGIN
  FOR batch IN 1..batches LOOP
    claimed := ARRAY(SELECT q FROM queue q WHERE sale_id % 2 = worker ORDER BY seq LIMIT {BATCH});
    EXIT WHEN claimed = '{{}}';
    WITH new AS (SELECT w.* FROM unnest(claimed) c, LATERAL (SELECT * FROM sale_filters_wanted w
            WHERE (w.market, w.sale_id) = (c.market, c.sale_id) OFFSET 0) w),
        gone AS (DELETE FROM sale_filters f USING unnest(claimed) c WHERE (f.market, f.sale_id) = (c.market, c.sale_id)
            AND (f.market, f.sale_id, f.state) NOT IN (SELECT market, sale_id, state FROM new))
    INSERT INTO sale_filters AS f TABLE new ON CONFLICT (market, sale_id, state) DO UPDATE
    SET (price, asset_count, asset_ids, filter, names, first_mint, last_mint, created_at, updated_at) =
        (excluded.price, excluded.asset_count, excluded.asset_ids, excluded.filter, excluded.names,
        excluded.first_mint, excluded.last_mint, excluded.created_at, excluded.updated_at)
    WHERE ROW(f.*) IS DISTINCT FROM ROW(excluded.*);
    DELETE FROM queue q USING unnest(claimed) c WHERE (q.market, q.sale_id, q.seq) = (c.market, c.sale_id, c.seq);
    COMMIT;
  END LOOP;
END $$;
CREATE FUNCTION upsert() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
  INSERT INTO queue (market, sale_id) VALUES (NEW.market, NEW.sale_id)
  ON CONFLICT (market, sale_id) DO UPDATE SET seq = excluded.seq;
  RETURN NULL;
END $$"""
SHUFFLED_KEYS = "SELECT market, sale_id{} FROM sales ORDER BY hashint8(sale_id)"


def generate(database: Postgres, sales: int) -> None:
    database.project.swath("teardown", "--force")
    database.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    database.project.jobs(database.project.copy_jobs("market"))
    database.project.swath("sql", "-f", "schema.sql")
    database.project.swath("sql", "-f", "data.sql", f"--param=sales={sales}")
    database.sql(f"{BASELINE}; VACUUM")


def check(database: Postgres) -> None:
    assert database.fingerprint("sale_filters") == database.fingerprint("sale_filters_wanted")


def first_build(database: Postgres) -> Race:
    agreement = Agreement()

    def lap(build: Callable[[], float]) -> float:
        database.project.swath("teardown", "--force")
        database.sql("TRUNCATE sale_filters")
        seconds = build()
        agreement.check(database.fingerprint("sale_filters"))
        return seconds

    insert = f"{SETTINGS} INSERT INTO sale_filters TABLE sale_filters_wanted"
    by_hand, seconds = medians(
        lambda: lap(lambda: database.time(insert)), lambda: lap(lambda: database.run_swath()[0])
    )
    return Race(f"First build from {KEYS:,} sales", "one insert", by_hand, seconds)


def backlog(database: Postgres, keys: int, *, sampled: bool) -> tuple[Race, float]:
    """Every key is queued, in no order, and one in ten has changed."""
    log = database.sql(
        "SELECT left(tgfoid::regproc::text, -2) FROM pg_trigger WHERE tgrelid = 'sales'::regclass LIMIT 1"
    )
    change = (
        f"UPDATE sales SET seller = seller || 'x' WHERE sale_id % 20 IN ({{}}); TRUNCATE {log};"
    )
    database.sql(
        f"{change.format('0, 1')} INSERT INTO queue (market, sale_id) {SHUFFLED_KEYS.format('')}; VACUUM ANALYZE queue, sales"
    )
    batches = SAMPLED_BATCHES if sampled else keys
    baseline = database.time(*(f"{SETTINGS} CALL drain({worker}, {batches})" for worker in [0, 1]))
    if sampled:
        # A claim scans the queue, which is half as long on average.
        database.sql(
            f"DELETE FROM queue WHERE seq < (SELECT max(seq) FROM queue) - {keys // 2}; VACUUM ANALYZE queue"
        )
        baseline = database.time(
            *(f"{SETTINGS} CALL drain({worker}, {batches})" for worker in [0, 1])
        )
        baseline *= keys / (2 * batches * BATCH)
    else:
        check(database)
    again = "0, 1" if sampled else "2, 3"
    database.sql(
        f"{change.format(again)} INSERT INTO {log} {SHUFFLED_KEYS.format(', now()')}; TRUNCATE queue; VACUUM ANALYZE sales"
    )
    seconds, megabytes = database.run_swath()
    check(database)
    return Race(f"A backlog of {keys:,} keys", "two `% n` workers", baseline, seconds), megabytes


def writer_cost(database: Postgres) -> Figures:
    database.sql("CREATE TABLE plain (LIKE sales INCLUDING ALL); CREATE TABLE upserting (LIKE sales INCLUDING ALL);"
        "CREATE TRIGGER t AFTER UPDATE ON upserting FOR EACH ROW EXECUTE FUNCTION upsert();"
        "INSERT INTO plain SELECT * FROM sales WHERE sale_id <= 100000")  # fmt: skip
    update = "UPDATE {} SET listing_price = listing_price + 1"
    singly = f"""DO $$ BEGIN FOR id IN 1..20000 LOOP
        {update} WHERE (market, sale_id) = ('bazaar', id); COMMIT; END LOOP; END $$"""
    unread = "The same, where the table has a column that the SELECT does not read"
    scripts = {
        "A writer's statement of 100,000 rows": update,
        "A writer's 20,000 statements of one row": singly,
        unread: singly,
    }
    tables = ["plain", "upserting", "sales"]
    database.sql("CREATE TABLE seed AS TABLE plain")

    def lap(table: str, script: str) -> float:
        database.sql(
            f"TRUNCATE {table}, queue; INSERT INTO {table} TABLE seed; VACUUM ANALYZE {table}"
        )
        return database.time(SETTINGS + script.format(table))

    for case, script in scripts.items():
        if case == unread:
            database.sql("".join(f"ALTER TABLE {table} ADD note text;" for table in tables))
        laps = [lambda t=table, s=script: lap(t, s) for table in tables]
        # Whole times, since noise can exceed the difference between two of them.
        plain, upserting, captured = medians(*laps, rounds=9)
        yield Fact(
            case,
            f"alone {plain:.2f} s; with a row trigger that upserts {upserting:.2f} s; "
            f"with swath's capture {captured:.2f} s",
        )


def figures() -> Figures:
    with server() as database:
        generate(database, KEYS)
        yield first_build(database)
        database.sql("VACUUM sale_filters")
        small, memory = backlog(database, KEYS, sampled=False)
        yield small

        assets = database.sql(
            "WITH a AS (UPDATE assets SET mint = mint + (asset_id % 10 = 0)::int, fixed_attributes = fixed_attributes || '{\"n\": 1}' RETURNING 1) SELECT count(*) FROM a; VACUUM ANALYZE assets"
        )
        seconds, _ = database.run_swath()
        check(database)
        yield Fact(f"A fan-out backlog of {int(assets):,} changed assets", f"{seconds:.1f} s")
        yield from writer_cost(database)
        if "BENCH_QUICK" in os.environ:
            yield Fact("swath's peak memory", f"{memory:.0f} MB")
            return

        generate(database, 5 * KEYS)
        database.run_swath()
        large, more_memory = backlog(database, 5 * KEYS, sampled=True)
        yield large
        yield Fact(
            "Cost per key at five times the backlog",
            f"{large.swath_seconds / small.swath_seconds / 5:.2f}x",
        )
        yield Fact(
            "swath's peak memory at the two sizes", f"{memory:.0f} MB and {more_memory:.0f} MB"
        )
