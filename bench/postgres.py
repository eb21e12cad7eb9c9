"""psql, for baselines and checks that owe nothing to swath."""

import os
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.parse import urlsplit

from harness import Project, embedded, timed


class Postgres:
    def __init__(self, project: Project) -> None:
        self.project, address = project, urlsplit(project.url)
        login = {"PGUSER": "swath", "PGPASSWORD": address.password or "", "PGDATABASE": "postgres"}
        place = {"PGHOST": "127.0.0.1", "PGPORT": str(address.port), "PGSSLMODE": "disable"}
        self.variables = os.environ | login | place

    def sql(self, script: str) -> str:
        command = ["psql", "--no-psqlrc", "--quiet", "-At", "--set=ON_ERROR_STOP=1"]
        done = subprocess.run(
            command, input=script, env=self.variables, text=True, capture_output=True, check=False
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def time(self, *scripts: str) -> float:
        """Run the scripts at once, each on its own connection."""
        self.sql("CHECKPOINT")
        with ThreadPoolExecutor() as pool:
            return timed(lambda: list(pool.map(self.sql, scripts)))

    def run_swath(self) -> tuple[float, float]:
        self.sql("CHECKPOINT")
        run = self.project.swath("run")
        return run.seconds, run.megabytes

    def fingerprint(self, table: str) -> str:
        return self.sql(f"SELECT count(*), sum(hashtextextended(t::text, 0)) FROM {table} t")


@contextmanager
def server() -> Iterator[Postgres]:
    with embedded("postgres") as project:
        yield Postgres(project)
