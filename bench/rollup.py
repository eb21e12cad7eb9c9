"""rollup against a bare statement, dbt microbatch and SQLMesh; and how little snapshot reads."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from clickhouse import ClickHouse, server
from harness import SCRATCH, Agreement, Fact, Figures, Race, medians, timed

ROWS = 50_000_000
# Installing dbt 1.12 downloads a parser from GitHub, which a package mirror does not have.
PEERS = {"dbt": ["dbt-core<1.12", "dbt-clickhouse"], "sqlmesh": ["sqlmesh[clickhouse]"]}
SELECT = "SELECT toStartOfHour(ts) AS hour, k, sum(v) AS v, count() AS n FROM {} GROUP BY hour, k"
LATE_ROW = "INSERT INTO events VALUES ('2024-03-15 10:00:00', 7, 1)"
JOB = f"""
[jobs.hourly]
kind = "rollup"
source = "events"
bucket = "toStartOfHour(ts)"
target = "hourly"
select = "{SELECT.format("events")}"
"""


def install(peer: str) -> Path:
    environment = SCRATCH / f"peer-{peer}"
    if not (environment / "bin" / peer).exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        subprocess.run([environment / "bin/pip", "install", "-q", *PEERS[peer]], check=True)
    return environment / "bin" / peer


def peer(name: str, house: ClickHouse, files: dict[str, str]) -> Callable[..., float]:
    program, folder = install(name), house.project.folder / name
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    quiet = {"DO_NOT_TRACK": "1", "SQLMESH__DISABLE_ANONYMIZED_ANALYTICS": "true"}
    variables = os.environ | quiet | {"PASSWORD": house.address.password or ""}

    def run(*arguments: str) -> None:
        done = subprocess.run(
            [program, *arguments], cwd=folder, env=variables, capture_output=True, check=False
        )
        assert done.returncode == 0, (done.stdout + done.stderr).decode()

    return lambda *arguments: timed(lambda: run(*arguments))


def dbt(house: ClickHouse) -> Callable[..., float]:
    login = f"port: {house.address.port}, user: swath, password: \"{{{{ env_var('PASSWORD') }}}}\""
    config = """{{ config(materialized='incremental', incremental_strategy='microbatch',
        event_time='hour', begin='2024-01-01', batch_size='month', unique_key=['hour', 'k'],
        order_by='(k, hour)', partition_by='toYYYYMM(hour)') }}"""
    source = "{name: raw, schema: default, tables: [{name: events, config: {event_time: ts}}]}"
    files = {
        "dbt_project.yml": "name: peer\nprofile: peer",
        "profiles.yml": f"""peer: {{target: t, outputs: {{t: {{type: clickhouse, host: 127.0.0.1,
            {login}, schema: default, threads: 2, use_lw_deletes: true}}}}}}""",
        "models/sources.yml": f"sources: [{source}]",
        "models/by_dbt.sql": config + SELECT.format("{{ source('raw', 'events') }}"),
    }
    return peer("dbt", house, files)


def sqlmesh(house: ClickHouse) -> Callable[..., float]:
    """With no batch size, so that the first build is one statement."""
    login = (
        f"port: {house.address.port}, username: swath, password: \"{{{{ env_var('PASSWORD') }}}}\""
    )
    model = """MODEL (name peer.by_sqlmesh, start '2024-01-01', end '2024-12-31',
        kind INCREMENTAL_BY_TIME_RANGE (time_column hour, partition_by_time_column false),
        columns (hour DateTime('UTC'), k UInt16, v UInt64, n UInt64),
        partitioned_by toYYYYMM(hour), physical_properties (order_by = (k, hour)));"""
    files = {
        "config.yaml": f"""model_defaults: {{dialect: clickhouse}}
gateways: {{main: {{connection: {{type: clickhouse, host: 127.0.0.1, {login}}},
    state_connection: {{type: duckdb, database: state.db}}}}}}""",
        "models/hourly.sql": model
        + SELECT.format("default.events WHERE ts BETWEEN @start_dt AND @end_dt"),
    }
    return peer("sqlmesh", house, files)


def rollups(house: ClickHouse) -> Figures:
    by_month = "ENGINE = MergeTree PARTITION BY toYYYYMM({0}) ORDER BY (k, {0})"
    house.sql(
        f"CREATE TABLE events (ts DateTime('UTC'), k UInt16, v UInt32) {by_month.format('ts')}"
    )
    house.sql(f"CREATE TABLE hourly {by_month.format('hour')} EMPTY AS {SELECT.format('events')}")
    house.sql(f"""INSERT INTO events SELECT 1704067200 + intDiv(number * 366 * 86400, {ROWS}),
        cityHash64(number) % 100, cityHash64(number, 1) % 1000 FROM numbers({ROWS})""")
    house.sql("OPTIMIZE TABLE events FINAL")
    house.project.jobs(JOB)
    agreement = Agreement()

    def checked(seconds: float, table: str = "hourly") -> float:
        agreement.check(house.fingerprint(table, "toUInt32(hour), k, v, n"))
        house.calm()
        return seconds

    def afresh(contestant: Callable[[], float]) -> Callable[[], float]:
        def lap() -> float:
            house.reset("hourly")
            return checked(contestant())

        return lap

    bare, first = medians(
        afresh(lambda: timed(lambda: house.sql(f"INSERT INTO hourly {SELECT.format('events')}"))),
        afresh(lambda: house.project.swath("run").seconds),
        rounds=5,
    )
    yield Race("First build", "one bare insert", bare, first)
    run_dbt, run_sqlmesh = dbt(house), sqlmesh(house)
    run_dbt("parse")
    run_sqlmesh("migrate")

    def dbt_seconds(start: str, end: str) -> float:
        return checked(
            run_dbt("run", "--event-time-start", start, "--event-time-end", end), "by_dbt"
        )

    def sqlmesh_seconds(*arguments: str) -> float:
        return checked(
            run_sqlmesh("plan", "--auto-apply", "--no-prompts", "--skip-tests", *arguments),
            "peer.by_sqlmesh",
        )

    yield Race("First build", "dbt microbatch", dbt_seconds("2024-01-01", "2025-01-01"), first)
    yield Race("First build", "SQLMesh", sqlmesh_seconds(), first)

    rows_read = []

    def late() -> float:
        house.sql(LATE_ROW)
        agreement.first = house.fingerprint(
            f"({SELECT.format('events')})", "toUInt32(hour), k, v, n"
        )
        run = house.project.swath("run")
        rows_read.append(run.total("rows_read"))
        return checked(run.seconds)

    march = ["--restate-model", "peer.by_sqlmesh", "--start", "2024-03-01", "--end", "2024-03-31"]
    ours, by_dbt, by_sqlmesh = medians(
        late, lambda: dbt_seconds("2024-03-01", "2024-04-01"), lambda: sqlmesh_seconds(*march)
    )
    yield Race("One late row", "dbt, told the month", by_dbt, ours)
    yield Race("One late row", "SQLMesh, told the month", by_sqlmesh, ours)
    month = int(house.sql("SELECT count() FROM events WHERE toYYYYMM(ts) = 202403"))
    yield Fact("Rows read for the late row", f"{rows_read[-1]:,}; its month has {month:,}")


def snapshot(house: ClickHouse) -> Figures:
    shape = "(ts DateTime('UTC'), id UInt16, price Decimal(38, 14)) ENGINE = ReplacingMergeTree"
    for table in ["readings", "kept"]:
        house.sql(f"CREATE TABLE {table} {shape} PARTITION BY toYYYYMM(ts) ORDER BY (id, ts)")
    house.sql(
        "INSERT INTO readings SELECT 1704067200 + intDiv(number, 30) * 300, number % 30, number FROM numbers(397 * 288 * 30)"
    )
    house.project.jobs(
        '[jobs.keep]\nkind = "snapshot"\ntarget = "kept"\nselect = "SELECT * FROM readings FINAL"'
    )
    first = house.project.swath("run")
    house.sql("INSERT INTO readings VALUES ('2024-03-15 10:00:01', 1, 1)")
    run = house.project.swath("run")
    assert house.fingerprint("kept FINAL") == house.fingerprint("readings FINAL")
    yield Fact(
        "First snapshot of 13 months",
        f"{first.total('rows_written'):,} rows in {first.seconds:.1f} s",
    )
    read = f"{run.total('slices_worked')} partition, {run.total('rows_read'):,} rows read, {run.seconds:.2f} s"
    yield Fact("Snapshot after one new reading", read)


def figures() -> Figures:
    with server() as house:
        yield from rollups(house)
        yield from snapshot(house)
