"""Run the benchmarks: each baseline beside swath, with equal results checked."""

import argparse
import importlib
import subprocess

import page
from harness import ROOT

BENCHMARKS = [
    "fill",
    "rollup",
    "sync",
    "worlds",
    "load",
    "backfill",
    "wide",
    "wide_postgres",
    "start",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    arguments = parser.parse_args()
    subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=ROOT, check=True)
    for name in arguments.names or BENCHMARKS:
        items = []
        for item in importlib.import_module(name).figures():
            print(page.line(item), flush=True)
            items.append(item)
        if arguments.write:
            page.write(name, items)


if __name__ == "__main__":
    main()
