"""Record what a released binary stores and prints, as a fixture for the format tests.

Usage: record_format.py BINARY DIRECTORY

Each line of DIRECTORY/{clickhouse,postgres}/scenario.sql is a statement, a comment, or one of
`-- swath ARGUMENTS`, `-- watch`, `-- hide FILE` and `-- show FILE`.
"""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

DATABASE = "format_1"
FIRST_OID, OID_STEP = 17_000, 200
# A table takes the next OID, so this statement before its CREATE TABLE decides which it gets.
ADVANCE_OID = (
    "DO $$ DECLARE taken oid; BEGIN LOOP taken := lo_create(0); PERFORM lo_unlink(taken); "
    "EXIT WHEN taken >= {oid} - 1; END LOOP; END $$"
)


def run_command(*arguments: str | Path) -> str:
    return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout


def fetch_status_page(binary: Path, project: Path) -> object:
    """Return /status.json once every job has an outcome."""
    command = [binary, "-C", project, "run", "--watch", "--listen", "0", "--log-format", "json"]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        url = json.loads(process.stderr.readline())["url"] + "status.json"
        while True:
            status = json.load(urllib.request.urlopen(url))
            if all(job["outcome"] for _, job in status["jobs"]):
                process.terminate()
                return status
            time.sleep(0.1)


def play_scenario(binary: Path, project: Path, execute: Callable[[str], object]) -> dict[str, Any]:
    """Return the first output of each command."""
    outputs: dict[str, Any] = {}
    for line in (project / "scenario.sql").read_text().splitlines():
        match line.split():
            case ["--", "swath", *arguments]:
                command = [str(binary), "-C", str(project), "--json", *arguments]
                printed = subprocess.run(command, check=False, stdout=subprocess.PIPE).stdout
                outputs.setdefault(arguments[0], json.loads(printed))
            case ["--", "watch"]:
                outputs["status.json"] = fetch_status_page(binary, project)
            case ["--", "hide", name]:
                (project / name).rename(project / f"{name}.tmp")
            case ["--", "show", name]:
                (project / f"{name}.tmp").rename(project / name)
            case ["--", *_]:
                pass
            case _:
                execute(line)
    return outputs


def record_clickhouse(binary: Path, project: Path, server_url: str) -> tuple[str, dict[str, Any]]:
    """Replaying the logged writes to the project's tables gives the parts that the records name."""
    url = urllib.parse.urlsplit(server_url)
    headers = {"X-ClickHouse-User": url.username or "", "X-ClickHouse-Key": url.password or ""}

    def execute(statement: str, database: str = DATABASE) -> bytes:
        address = f"http://{url.hostname}:{url.port}/?database={database}"
        settings = "&mutations_sync=2&async_insert=0&log_queries=0"
        request = urllib.request.Request(address + settings, statement.encode(), headers)
        return bytes(urllib.request.urlopen(request).read())

    def fetch_rows(select: str) -> list[list[str]]:
        return list(map(json.loads, execute(f"{select} FORMAT JSONCompactEachRow").splitlines()))

    writes: list[tuple[str, str]] = []

    def execute_and_log(statement: str) -> None:
        writes.append((fetch_rows("SELECT toString(now64(6))")[0][0], statement))
        execute(statement)

    execute(f"CREATE DATABASE {DATABASE}", "default")
    os.environ["TEST_URL"] = url._replace(path=DATABASE).geturl()
    outputs = play_scenario(binary, project, execute_and_log)
    execute("SYSTEM FLUSH LOGS")
    logged = fetch_rows(
        "SELECT toString(event_time_microseconds), query, Settings['additional_table_filters'] "
        "FROM system.query_log WHERE type = 'QueryFinish' "
        "AND query_kind IN ('Insert', 'Alter', 'Create') AND match(log_comment, '^swath job ') "
        "AND log_comment NOT IN ('swath job trades', 'swath job season')"
    )
    for finished, query, filters in logged:
        writes.append(
            (finished, query + f" SETTINGS additional_table_filters = {filters}" * bool(filters))
        )
    statements = [statement for _, statement in sorted(writes)]
    scratch = sorted(set(re.findall(r"swath_scratch_\w+", "".join(statements))))
    statements.append(f"DROP TABLE IF EXISTS {', '.join(scratch)} SYNC")
    dumped = fetch_rows(
        "SELECT name, engine, create_table_query FROM system.tables "
        "WHERE database = currentDatabase() AND match(name, '^(swath_|simulated_|trades)|_context$') "
        "ORDER BY engine = 'View', name"
    )
    for name, engine, create in dumped:
        statements += [create] * (name != "trades")
        if name == "simulated_outcomes":
            encoded = base64.b64encode(execute(f"SELECT * FROM {name} FORMAT Native")).decode()
            statements.append(
                f"INSERT INTO {name} SELECT * FROM format(Native, base64Decode('{encoded}'))"
            )
        elif engine != "View":
            # A TTL would remove runs that kept their time.
            columns = "* EXCEPT finished" if name == "swath_runs" else "*"
            final = "FINAL" * engine.startswith("Replacing")
            rows = execute(f"SELECT {columns} FROM {name} {final} FORMAT JSONEachRow").decode()
            statements.append(f"INSERT INTO {name} FORMAT JSONEachRow\n{rows.strip()}")
    return ";\n".join(statements), outputs


def record_postgres(binary: Path, project: Path, server_url: str) -> tuple[str, dict[str, Any]]:
    oids: dict[str, int] = {}

    def execute(statement: str) -> None:
        if statement.startswith("CREATE TABLE "):
            oid = oids.setdefault(statement.split()[2], FIRST_OID + OID_STEP * len(oids))
            statement = f"{ADVANCE_OID.format(oid=oid)}; {statement}"
        run_command("psql", "--quiet", "--command", statement)

    url = urllib.parse.urlsplit(server_url)
    os.environ |= {"TEST_URL": server_url, "PGPASSWORD": url.password or ""}
    os.environ |= {"PGHOST": url.hostname or "", "PGPORT": str(url.port)}
    os.environ |= {"PGUSER": url.username or "", "PGDATABASE": url.path[1:]}
    outputs = play_scenario(binary, project, execute)
    dump = run_command("pg_dump", "--inserts", "--no-owner")
    dump = re.sub(r"(?m)^(--.*|\\.*|SET .*|SELECT pg_catalog\.set_config.*|)\n", "", dump)
    for name, oid in oids.items():
        create = f"CREATE TABLE public.{name} "
        dump = dump.replace(create, f"{ADVANCE_OID.format(oid=oid)};\n{create}")
    return "SET check_function_bodies = off;\n" + dump, outputs


def main() -> None:
    binary, directory = map(Path, sys.argv[1:3])
    for engine, record in [("clickhouse", record_clickhouse), ("postgres", record_postgres)]:
        with tempfile.TemporaryDirectory() as temporary:
            project = Path(shutil.copytree(directory / engine, temporary, dirs_exist_ok=True))
            os.environ["TEST_URL"] = f"embedded:{engine}"
            server_url = run_command(binary, "-C", project, "db", "url").strip()
            try:
                state, outputs = record(binary, project, server_url)
                teardown = run_command(binary, "-C", project, "--json", "teardown")
            finally:
                os.environ["TEST_URL"] = f"embedded:{engine}"
                run_command(binary, "-C", project, "db", "stop")
        outputs["teardown"] = json.loads(teardown)
        (directory / engine / "state.sql").write_text(state)
        lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in outputs.items()]
        (directory / engine / "output.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
