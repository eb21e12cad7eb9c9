"""`fill` on PostgreSQL against one UPDATE and against a loop over ranges of ids."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import Agreement, Fact, Figures, Race, medians
from postgres import Postgres, server

TABLE = """DROP TABLE IF EXISTS orders;
    CREATE TABLE orders (id bigint, customer int NOT NULL, placed timestamptz NOT NULL,
        amount numeric(12, 2) NOT NULL, views int NOT NULL, note text NOT NULL);
    INSERT INTO orders SELECT n, abs(hashint4(n)) % 100000, timestamptz '2024-01-01' + n * interval '1s',
        n % 100000 / 100.0, 0, md5(n::text) FROM generate_series(1, {rows}) n;
    ALTER TABLE orders ADD PRIMARY KEY (id); {indexes}
    VACUUM ANALYZE orders; ALTER TABLE orders ADD COLUMN cents bigint;"""
INDEXES = "CREATE INDEX ON orders (customer); CREATE INDEX ON orders (placed);"
JOB = '[jobs.cents]\nkind = "fill"\ntable = "orders"\nset.cents = "amount * 100"\n'
UPDATE = "UPDATE orders SET cents = amount * 100 WHERE cents IS NULL"
APPLICATION = "\\set id random(1, {rows})\nUPDATE orders SET views = views + 1 WHERE id = :id;\n"
SIZES = [int(size) for size in os.environ.get("BENCH_ROWS", "2000000,20000000").split(",")]


class Backfill:
    def __init__(self, db: Postgres, rows: int, indexes: str = "") -> None:
        self.db, self.rows, self.agreement = db, rows, Agreement()
        self.table = TABLE.format(rows=rows, indexes=indexes)
        ranges = (f"{UPDATE} AND id > {at} AND id <= {at + 1000};" for at in range(0, rows, 1000))
        self.ways: dict[str, Callable[[], float]] = {
            "one UPDATE": lambda: db.time(UPDATE),
            "a loop of 1,000 ids": partial(db.time, "\n".join(ranges)),
            "swath": lambda: db.run_swath()[0],
        }
        self.growth: dict[str, float] = {}

    def turn(self, way: str, run: Callable[[Callable[[], float]], float]) -> float:
        self.db.project.swath("teardown", "--force")
        self.db.sql(self.table)
        size = "SELECT pg_total_relation_size('orders')"
        before = int(self.db.sql(size))
        seconds = run(self.ways[way])
        self.growth[way] = int(self.db.sql(size)) / before
        self.agreement.check(self.db.sql("SELECT count(cents), sum(cents # id) FROM orders"))
        return seconds

    def race(self, case: str, rounds: int) -> list[Race]:
        def alone(way: str) -> Callable[[], float]:
            return lambda: self.turn(way, lambda fill: fill())

        *others, own = medians(*map(alone, self.ways), rounds=rounds)
        return [
            Race(case, way, seconds, own) for way, seconds in zip(self.ways, others, strict=False)
        ]

    def latency(self, fill: Callable[[], float]) -> float:
        """The 99th percentile, in milliseconds, of transactions that were due while it ran."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "script").write_text(APPLICATION.format(rows=self.rows))
            command = ["pgbench", "-n", "-f", "script", "-c", "4", "-R", "200", "-T", "3600", "-l"]
            quiet = subprocess.DEVNULL
            bench = subprocess.Popen(
                command, cwd=folder, env=self.db.variables, stdout=quiet, stderr=quiet
            )
            seconds = fill()
            ended = time.time()
            # Long enough to work off a queue, and to push the log out of its buffer.
            time.sleep(5)
            bench.kill()
            bench.wait()
            lines = next(Path(folder).glob("pgbench_log.*")).read_text().splitlines()[:-1]
        took = []
        for line in lines:
            _, _, micros, _, unix, fraction, *_ = map(int, line.split())
            if ended - seconds <= unix + (fraction - micros) / 1e6 <= ended:
                took.append(micros / 1000)
        return sorted(took)[len(took) * 99 // 100]


def rest() -> float:
    time.sleep(5)
    return 5


def figures() -> Figures:
    with server() as db:
        db.project.jobs(JOB)
        costs = []
        for rows in SIZES:
            backfill = Backfill(db, rows)
            races = backfill.race(f"{rows // 10**6} million rows", 3 if rows == SIZES[0] else 1)
            costs.append(races[0].swath_seconds / rows)
            yield from races
        yield Fact(
            "Cost per row at the larger size, against the smaller", f"{costs[-1] / costs[0]:.2f}x"
        )
        growth = "; ".join(f"{way} {times:.2f}x" for way, times in backfill.growth.items())
        yield Fact("The table's size with its indexes, against before", growth)
        yield from Backfill(db, SIZES[0], INDEXES).race("The smaller size, two more indexes", 1)
        backfill = Backfill(db, SIZES[0])
        latencies = [
            f"{way} {backfill.turn(way, backfill.latency):,.0f} ms" for way in backfill.ways
        ]
        latencies.append(f"no backfill {backfill.latency(rest):,.0f} ms")
        yield Fact("pgbench's 99th percentile", "; ".join(latencies))
