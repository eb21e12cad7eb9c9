"""Every command on ClickHouse: each example at two sizes, and shapes that other benchmarks lack."""

import asyncio
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from urllib.parse import urlsplit

import clickhouse
from harness import ROOT, Commands, Fact, Figures, Project, timed

# Cases whose names hold any of these, with bars between, are left out.
SKIPPED = [words for words in os.environ.get("BENCH_SKIP", "").split("|") if words]
JOBS = """
[jobs.fill{n}]
kind = "fill"
table = "events{n}"
set = {{ w = "v * rate" }}
tiers = [{{ name = "rate", lookup = "SELECT k, rate FROM rates", on = ["k"] }}]
[jobs.rollup{n}]
kind = "rollup"
source = "events{n}"
bucket = "toDate(ts)"
target = "daily{n}"
select = "SELECT toDate(ts) AS day, k % 10 AS kind, sum(w) AS w FROM events{n} GROUP BY day, kind"
"""
# Rows, days, a row's key, lookup rows, the partition, other columns, and pairs of jobs.
USUAL = (4_000_000, 360, "cityHash64(number) % 1000", 1000, "toYYYYMM", 0, 1)
SHAPES = {
    "4 million rows in 12 months": USUAL,
    "2,000 daily partitions": (4_000_000, 2000, USUAL[2], 1000, "toYYYYMMDD", 0, 1),
    "One partition of 40 million rows": (40_000_000, 28, *USUAL[2:]),
    "200 columns": (*USUAL[:5], 196, 1),
    "A lookup of 50 million rows": (*USUAL[:2], "number % 1000 * 50000", 50_000_000, *USUAL[4:]),
    "Keys that are all distinct": (*USUAL[:2], "number", 4_000_000, *USUAL[4:]),
    "Nine rows in ten on one key": (
        *USUAL[:2],
        "if(number % 10, 0, number)",
        4_000_000,
        *USUAL[4:],
    ),
    "100 jobs on 80,000 rows each": (80_000, *USUAL[1:6], 50),
}
# What the server takes for the least that a slow case needs.
BARE = {
    "2,000 daily partitions": ("a bare update", "ALTER TABLE events0 UPDATE w = v WHERE 1"),
    "A lookup of 50 million rows": (
        "a bare check for repeated keys",
        "SELECT count() FROM (SELECT k FROM rates GROUP BY k HAVING min(rate) != max(rate))",
    ),
}


def commands(case: str, project: Project, job: str) -> Commands:
    steps = {
        "`plan`": ["plan"],
        "`setup`": ["setup"],
        "`run`": ["run"],
        "idle `run`": ["run"],
        "`status`": ["status"],
        "`verify`": ["verify"],
        "`pause`": ["pause"],
        "`resume`": ["resume"],
        "`restate`": ["restate", job],
        "its `run`": ["run"],
        "`teardown`": ["teardown", "--force"],
    }
    runs = {step: project.swath(*arguments) for step, arguments in steps.items()}
    assert runs["`run`"].report["complete"] and runs["idle `run`"].total("rows_written") == 0
    assert runs["its `run`"].report["complete"] and runs["its `run`"].total("slices_worked") > 0
    return Commands.of(case, runs)


def questions(case: str, project: Project) -> Fact:
    project.swath("run")
    ask = project.swath("ask", "season", "W01_BUF_KC.POINTS_GAME_KC > 24 AND WINS_SEASON_KC >= 10")
    replay = project.swath("replay", "season", "W01_BUF_KC", "399")
    return Fact(f"{case}: `ask`, `replay`", f"{ask.seconds:.2f} s, {replay.seconds:.2f} s")


def wanted(case: str) -> bool:
    return not any(words in case for words in SKIPPED)


def build(house: clickhouse.ClickHouse, shape: tuple[int, int, str, int, str, int, int]) -> None:
    rows, days, key, lookup, partition, columns, pairs = shape
    house.clear()
    others = "".join(f", toUInt16(number % {at + 2}) AS c{at}" for at in range(columns))
    house.sql(f"""CREATE TABLE rates ENGINE = MergeTree ORDER BY k
        AS SELECT number AS k, 1 + number % 7 AS rate FROM numbers({lookup})""")
    for n in range(pairs):
        house.sql(f"""CREATE TABLE events{n} ENGINE = MergeTree PARTITION BY {partition}(ts) ORDER BY (k, ts)
            AS SELECT toDateTime('2020-01-01', 'UTC') + intDiv(number * {days * 86400}, {rows}) AS ts,
            toUInt64({key}) AS k, toInt32(1 + number % 99) AS v, toInt64(0) AS w {others} FROM numbers({rows})""")
        house.sql(f"""CREATE TABLE daily{n} (day Date, kind UInt8, w Int64)
            ENGINE = MergeTree PARTITION BY {partition}(day) ORDER BY day""")
    house.project.jobs("".join(JOBS.format(n=n) for n in range(pairs)))
    house.calm()


def delayed(project: Project, seconds: float) -> Project:
    """The same project, through a proxy that holds each direction's bytes for half that time."""
    port, loop = urlsplit(project.url).port, asyncio.new_event_loop()

    async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while chunk := await reader.read(1 << 20):
                loop.call_later(seconds / 2, writer.write, chunk)
        except ConnectionError:
            pass
        loop.call_later(seconds, writer.close)

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        replies, requests = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pump(reader, requests), pump(replies, writer))

    proxy = loop.run_until_complete(asyncio.start_server(relay, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return Project(
        project.folder, project.url.replace(f":{port}", f":{proxy.sockets[0].getsockname()[1]}")
    )


def example(project: Project, name: str, *parameters: str, form: str = ".") -> None:
    project.swath("teardown", "--force")
    for script in ["schema.sql", f"{form}/queue.sql", "data.sql"]:
        if (path := ROOT / "examples" / name / script).exists():
            project.swath("sql", "-f", str(path), *(f"--param={each}" for each in parameters))
    project.jobs(project.copy_jobs(name, f"{form}/swath.toml"))


def on_clickhouse(house: clickhouse.ClickHouse) -> Figures:
    project = house.project
    for candles in [300_000, 30_000_000]:
        if wanted(case := f"prices, {candles:,} candles"):
            house.clear()
            example(project, "prices", f"candles={candles}", "months=18")
            house.calm()
            yield commands(case, project, "usd")
    for worlds in [400, 40_000]:
        if wanted(case := f"worlds, {worlds:,}"):
            house.clear()
            project.jobs(project.copy_jobs("worlds").replace("4_000", str(worlds)))
            yield commands(case, project, "season")
            yield questions(case, project)
    for copies in [1, 10]:
        if wanted(case := f"flights, {336_776 * copies:,}"):
            house.clear()
            example(project, "flights")
            shutil.copy(ROOT / "examples/flights/fetch.py", project.folder)
            if copies == 1:
                subprocess.run([sys.executable, project.folder / "fetch.py"], check=True)
            header, _, rows = (
                (path := project.folder / "data/flights.csv").read_text().partition("\n")
            )
            path.write_text(f"{header}\n{rows * copies}")
            yield commands(case, project, "conditions")
    for case, shape in SHAPES.items():
        if wanted(case):
            build(house, shape)
            yield commands(case, project, "fill0")
            if case in BARE:
                what, statement = BARE[case]
                seconds = timed(partial(house.sql, statement, mutations_sync=2))
                yield Fact(f"{case}: {what}", f"{seconds:.1f} s")
    if wanted(case := "4 million rows, 50 ms away"):
        far = delayed(project, 0.05)
        build(house, USUAL)
        yield commands(case, far, "fill0")


def figures() -> Figures:
    with clickhouse.server() as house:
        yield from on_clickhouse(house)
