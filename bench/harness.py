"""What every benchmark shares: a scratch project, timing, and the figures that come out."""

import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SWATH = ROOT / "target/release/swath"
SCRATCH = ROOT / "target/bench"
ROUNDS = int(os.environ.get("BENCH_ROUNDS", "3"))


@dataclass
class Race:
    """swath against a baseline, in seconds, with equal results checked."""

    case: str
    baseline: str
    baseline_seconds: float
    swath_seconds: float


@dataclass
class Fact:
    what: str
    value: str


@dataclass
class Commands:
    """The seconds that each step took."""

    case: str
    seconds: dict[str, float]
    megabytes: float

    @staticmethod
    def of(case: str, runs: dict[str, "Run"]) -> "Commands":
        seconds = {step: run.seconds for step, run in runs.items()}
        return Commands(case, seconds, max(run.megabytes for run in runs.values()))


Item = Race | Fact | Commands
Figures = Iterator[Item]


@dataclass
class Run:
    seconds: float
    megabytes: float
    report: Any

    def total(self, key: str) -> int:
        return sum(job[key] for job in self.report["jobs"])


class Project:
    """A folder with a swath.toml, whose database is whatever `url` says."""

    def __init__(self, folder: Path, url: str) -> None:
        self.folder, self.url = folder, url
        self.jobs("")

    def jobs(self, jobs: str) -> None:
        databases = '[databases.main]\nurl = "${BENCH_URL}"\n'
        (self.folder / "swath.toml").write_text(databases + jobs)

    def copy_jobs(self, example: str, file: str = "swath.toml") -> str:
        """Copy an example's SQL files, and return its jobs."""
        for path in (ROOT / "examples" / example).glob("*.sql"):
            shutil.copy(path, self.folder)
        text = (ROOT / "examples" / example / file).read_text()
        return text[text.index("[jobs.") :]

    def swath(self, *arguments: str) -> Run:
        """Time a whole process, which must succeed."""
        command = [str(SWATH), "-C", str(self.folder), "--json", *arguments]
        with tempfile.NamedTemporaryFile("r") as peak:
            # A child of Python would start with Python's own peak memory.
            measured = ["/usr/bin/time", "--format=%M", f"--output={peak.name}", *command]
            started = time.perf_counter()
            done = subprocess.run(
                measured,
                env=os.environ | {"BENCH_URL": self.url},
                stdout=subprocess.PIPE,
                check=False,
            )
            seconds = time.perf_counter() - started
            assert done.returncode == 0, done.stdout.decode()
            return Run(seconds, int(peak.read()) / 1000, json.loads(done.stdout))


@contextmanager
def embedded(engine: str, files: dict[str, str] | None = None) -> Iterator[Project]:
    """A project whose URL is that of a new embedded server, which is deleted afterwards."""
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        for name, text in (files or {}).items():
            (Path(folder) / name).parent.mkdir(parents=True, exist_ok=True)
            (Path(folder) / name).write_text(text)
        owner = Project(Path(folder), f"embedded:{engine}")
        url = owner.swath("db", "url").report["url"]
        try:
            yield Project(Path(folder), url)
        finally:
            Project(Path(folder), owner.url).swath("db", "stop")


def timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def medians(*contestants: Callable[[], float], rounds: int = ROUNDS) -> list[float]:
    """Each contestant returns its seconds. They take turns, so that noise falls on all alike."""
    times = [[contestant() for contestant in contestants] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


class Agreement:
    """Every result given to it must equal the first."""

    def __init__(self) -> None:
        self.first: object = None

    def check(self, result: object) -> None:
        self.first = result if self.first is None else self.first
        assert result == self.first, f"results differ: {result} and {self.first}"
