"""A small simulator for swath: three rounds of two dice, and the total of the rounds."""

import random
import sys

import pyarrow as pa

ROUNDS = ["R1", "R2", "R3"]


def throw(seed: int, world: int, scope: str) -> int:
    """Keyed by seed, world and scope, so that the season sees the same throws as the rounds."""
    dice = random.Random(f"{seed} {world} {scope}")
    return dice.randint(1, 6) + dice.randint(1, 6)


def simulate(scope: str, first: int, count: int, seed: int) -> None:
    worlds = range(first, first + count)
    if scope == "SEASON":
        totals = [sum(throw(seed, world, name) for name in ROUNDS) for world in worlds]
        table = pa.table({"TOTAL": totals, "MEAN": [total / len(ROUNDS) for total in totals]})
    else:
        table = pa.table({"PIPS": [throw(seed, world, scope) for world in worlds]})
    with open(1, "wb") as output, pa.ipc.new_stream(output, table.schema) as stream:
        stream.write_table(table)


if sys.argv[1] == "scopes":
    print(*ROUNDS, "SEASON")
else:
    simulate(sys.argv[2], *map(int, sys.argv[3:6]))
