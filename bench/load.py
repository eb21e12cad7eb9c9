"""`load` against posting the same files with curl."""

import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from clickhouse import ClickHouse, server
from harness import Agreement, Fact, Figures, Race, medians, timed

TABLE = """CREATE TABLE trades (id UInt64, at DateTime('UTC'), symbol LowCardinality(String),
    price Float64, size UInt32, fee Decimal(18, 4), account String)
    ENGINE = MergeTree PARTITION BY toYYYYMM(at) ORDER BY (symbol, at)"""
ROWS = """SELECT number AS id, toDateTime('2024-01-01', 'UTC') + intDiv(number, 10) AS at,
    'S' || toString(cityHash64(number) % 500) AS symbol,
    cityHash64(number, 1) % 10000000 / 1000 AS price, toUInt32(cityHash64(number, 2) % 100000) AS size,
    toDecimal64(cityHash64(number, 3) % 100000, 4) / 100 AS fee, hex(sipHash128(number)) AS account
    FROM numbers({first}, {count})"""
FORMATS = {"CSV": "CSVWithNames", "Parquet": "Parquet"}
LARGE_BYTES = int(os.environ.get("BENCH_FILE_BYTES", "1000000000"))
JOB = '[jobs.trades]\nkind = "load"\ntable = "trades"\nfiles = "data/*"\n'


class Loader:
    def __init__(self, db: ClickHouse) -> None:
        self.db, self.folder, self.megabytes = db, db.project.folder / "data", 0.0
        self.folder.mkdir()
        db.sql(TABLE)
        db.project.jobs(JOB)

    def curl(self, statement: str, *arguments: str) -> list[str]:
        """The password goes in a file, to stay out of the process list."""
        address, login = self.db.address, self.db.project.folder / "curlrc"
        login.write_text(f'user = "{address.username}:{address.password}"')
        url = f"http://127.0.0.1:{address.port}/?async_insert=0"
        query = ["--url-query", f"query={statement}"]
        return ["curl", "-sSf", "-K", str(login), "-X", "POST", *query, *arguments, url]

    def write(self, form: str, files: int, rows: int) -> list[Path]:
        for old in self.folder.iterdir():
            old.unlink()
        paths = [self.folder / f"{at:05}" for at in range(files)]
        for at, path in enumerate(paths):
            select = ROWS.format(first=at * rows, count=rows)
            subprocess.run(
                self.curl(f"{select} FORMAT {form}", "-d", "", "-o", str(path)), check=True
            )
            os.utime(path, (0, 0))
        return paths

    def race(self, scripts: list[str]) -> list[float]:
        agreement = Agreement()

        def turn(is_swath: bool) -> float:
            self.db.sql("TRUNCATE TABLE swath_loads")
            self.db.sql("TRUNCATE TABLE trades SYNC")
            self.db.calm()
            if is_swath:
                run = self.db.project.swath("run")
                seconds, self.megabytes = run.seconds, max(self.megabytes, run.megabytes)
            else:
                with ThreadPoolExecutor() as pool:
                    seconds = timed(lambda: list(pool.map(shell, scripts)))
            agreement.check(self.db.fingerprint("trades"))
            return seconds

        self.db.project.swath("setup")
        return medians(lambda: turn(False), lambda: turn(True))

    def posts(self, form: str, paths: list[Path]) -> list[str]:
        insert = f"INSERT INTO trades FORMAT {form}"
        return [
            shlex.join(self.curl(insert, "-H", "Expect:", "-T", "-")) + f" < {path}"
            for path in paths
        ]


def shell(script: str) -> None:
    subprocess.run(["sh", "-e"], input=script, text=True, check=True)


def figures() -> Figures:
    with server() as db:
        loader = Loader(db)
        for name, form in FORMATS.items():
            paths = loader.write(form, 200, 2_000)
            loop = "\n".join(loader.posts(form, paths))
            yield Race(f"200 {name} files of 2,000 rows", "a shell loop", *loader.race([loop]))
            sample = loader.write(form, 1, 1_000_000)[0].stat().st_size
            paths = loader.write(form, 2, LARGE_BYTES * 1_000_000 // sample)
            case = f"2 {name} files of {paths[0].stat().st_size / 1e9:.1f} GB"
            yield Race(case, "parallel posts", *loader.race(loader.posts(form, paths)))

        loader.write("CSVWithNames", 0, 0)
        for at in range(10_000):
            row = f"id,at,symbol,price,size,fee,account\n{at},2024-01-01 00:00:00,S,1,1,1,a\n"
            (loader.folder / f"{at}.csv").write_text(row)
        first, idle = db.project.swath("run"), db.project.swath("run")
        assert (first.total("rows_written"), idle.total("slices_worked")) == (10_000, 0)
        yield Fact("10,000 files of one row", f"{first.seconds:.1f} s")
        yield Fact("A pass over them when loaded", f"no file due, {idle.seconds:.2f} s")
        yield Fact("swath's peak memory", f"{max(loader.megabytes, first.megabytes):.0f} MB")
