"""Every command on PostgreSQL: the market example at two sizes, and a distant server."""

import os
import subprocess

import postgres
from harness import SWATH, Fact, Figures, timed
from wide import commands, delayed, example, wanted


def watching(db: postgres.Postgres) -> Fact:
    """The market example, which is up to date, under a runner that stays up."""
    change = """DO $$ DECLARE began timestamptz := clock_timestamp(); BEGIN
        UPDATE sales SET updated_at = began WHERE (market, sale_id) = (SELECT market, sale_id FROM sale_filters LIMIT 1);
        COMMIT;
        WHILE NOT EXISTS (SELECT FROM sale_filters WHERE updated_at = began) LOOP
            PERFORM pg_sleep(0.02);
        END LOOP; END $$"""
    command = [str(SWATH), "-C", str(db.project.folder), "run", "--watch", "--budget", "1m"]
    variables = os.environ | {"BENCH_URL": db.project.url}
    with subprocess.Popen(command, env=variables, stderr=subprocess.DEVNULL) as runner:
        times = [timed(lambda: db.sql(change)) for _ in range(21)][1:]
        runner.terminate()
    return Fact("The slowest of 20 changes to reach a watched `sync` target", f"{max(times):.2f} s")


def on_postgres(db: postgres.Postgres) -> Figures:
    far = delayed(db.project, 0.05)
    for sales, project in [(5_000, db.project), (500_000, db.project), (50_000, far)]:
        if wanted(case := f"market, {sales:,} sales{', 50 ms away' if project is far else ''}"):
            db.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
            example(project, "market", f"sales={sales}")
            yield commands(case, project, "filters")
    if wanted("watching"):
        db.project.swath("run")
        yield watching(db)
    for sales in [5_000, 500_000]:
        if wanted(case := f"market, adopted, {sales:,} sales"):
            db.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
            example(db.project, "market", f"sales={sales}", form="adopted")
            yield commands(case, db.project, "filters")
    if wanted(case := "A PostgreSQL fill of a million rows, 50 ms away"):
        db.sql("""CREATE TABLE t (id int PRIMARY KEY, b int);
            INSERT INTO t SELECT generate_series(1, 1000000); ANALYZE t""")
        far.jobs('[jobs.j]\nkind = "fill"\ntable = "t"\nset.b = "id * 2"')
        yield commands(case, far, "j")


def figures() -> Figures:
    with postgres.server() as db:
        yield from on_postgres(db)
