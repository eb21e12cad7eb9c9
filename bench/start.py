"""The commands that start from an empty folder, on each example."""

import subprocess
import tempfile
from pathlib import Path

from harness import SCRATCH, SWATH, Commands, Figures, Project


def from_nothing(name: str) -> Commands:
    steps = {
        "`init`": ["init", name],
        "`db start`": ["db", "start"],
        "`sql`": ["sql", "SELECT 1"],
        "`db stop`": ["db", "stop"],
        "`demo`": ["demo", name],
    }
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        project = Project(Path(folder), "")
        (project.folder / "swath.toml").unlink()
        runs = {step: project.swath(*arguments) for step, arguments in steps.items()}
        stop = [str(SWATH), "-C", str(project.folder / "swath-demo" / name), "db", "stop"]
        subprocess.run(stop, check=True, stdout=subprocess.DEVNULL)
    return Commands.of(name, runs)


def figures() -> Figures:
    SCRATCH.mkdir(parents=True, exist_ok=True)
    yield from map(from_nothing, ["starter", "prices", "market", "worlds", "flights"])
