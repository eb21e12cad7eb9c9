"""fill on ClickHouse, against hand-written inserts, on the prices example's schema and data."""

from collections.abc import Callable
from functools import partial

from clickhouse import ClickHouse, server
from harness import ROOT, Agreement, Fact, Figures, Project, Race, medians, timed

TABLE = "price_ohlcv_1m"
PENDING = "volume_quote > 0 AND close_usd = 0"
LOOP_ROWS = 10_000

ONE_LOOKUP = "SELECT asset_id AS quote_asset_id, timestamp, price_usd AS rate FROM readings FINAL"
ONE_TIER = f"""
[jobs.usd]
kind = "fill"
table = "{TABLE}"
where = "volume_quote > 0"
pending = "close_usd = 0"
set = {{ close_usd = "close * rate", volume_quote_usd = "volume_quote * rate" }}
[[jobs.usd.tiers]]
name = "oracle"
lookup = "{ONE_LOOKUP}"
on = ["quote_asset_id"]
asof = "timestamp"
within = "5m"
"""


def as_of(name: str, lookup: str) -> str:
    renamed = f"SELECT quote_asset_id AS {name}_id, timestamp AS {name}_at, rate AS {name}_rate"
    return (
        f"ASOF LEFT JOIN ({renamed} FROM ({lookup})) AS {name} "
        f"ON quote_asset_id = {name}_id AND timestamp >= {name}_at "
    )


def by_hand(joins: str, rate: str, *, tuned: bool = False, limit: str = "") -> str:
    """Plain decimal multiplication wraps on the largest volumes, so a right answer must widen."""
    volume = "toDecimal128(toDecimal256(volume_quote, 14) * found, 14)"
    if tuned:
        volume = f"if(volume_quote < 1000000000, toDecimal128(volume_quote * found, 14), {volume})"
    return f"""INSERT INTO {TABLE}
        SELECT timestamp, asset_id, quote_asset_id, source, open, high, low, close, volume_base,
            volume_quote, {volume}, close * found, vwap, trade_count, version + 1
        FROM (SELECT *, {rate} AS found FROM (SELECT * FROM {TABLE} FINAL WHERE {PENDING}) AS c {joins})
        WHERE found > 0 {limit}
        SETTINGS max_insert_threads = 2{", optimize_on_insert = 0" if tuned else ""}"""


one_tier_by_hand = partial(
    by_hand, as_of("o", ONE_LOOKUP), "if(timestamp - o_at <= 300, o_rate, 0)"
)


def three_tiers_by_hand(*, tuned: bool = False) -> str:
    oracle = """SELECT asset_id AS quote_asset_id, timestamp, usd_rate AS rate FROM usd_rate FINAL
        JOIN assets FINAL USING (asset_code, issuer_address, contract_address) WHERE method = 'oracle'"""
    joins = as_of("o", oracle) + as_of("p", (ROOT / "examples/prices/pivot.sql").read_text())
    rate = """multiIf(timestamp - o_at <= 300, o_rate, quote_asset_id = 2, 1,
        timestamp - p_at <= 86400, p_rate, 0)"""
    return by_hand(joins, rate, tuned=tuned)


def generate(house: ClickHouse, candles: int, months: int) -> None:
    """Leaves the candles, unpriced and merged as old partitions are, in the table `pristine`."""
    house.clear()
    example = ROOT / "examples/prices"
    house.project.swath("sql", "-f", str(example / "schema.sql"))
    scale = [f"--param=candles={candles}", f"--param=months={months}"]
    house.project.swath("sql", "-f", str(example / "data.sql"), *scale)
    house.sql(f"RENAME TABLE {TABLE} TO pristine")
    house.sql("OPTIMIZE TABLE pristine FINAL")
    house.sql(f"CREATE TABLE {TABLE} AS pristine")
    house.project.jobs(house.project.copy_jobs("prices"))
    house.project.swath("run", "rates")
    # For one tier: a reading every five minutes for each usual quote, which prices nine in ten.
    house.sql("CREATE TABLE readings AS oracle_prices")
    house.sql("""INSERT INTO readings SELECT slot, asset, 'reflector', 0.5 + toUInt32(slot) % 9973 / 10000
        FROM (SELECT DISTINCT toStartOfFiveMinutes(timestamp) AS slot FROM pristine)
        ARRAY JOIN [1, 2, 3, 4] AS asset""")


class Track:
    """Contestants that start from the same candles and must end with the same."""

    def __init__(self, house: ClickHouse, jobs: str) -> None:
        self.house, self.jobs, self.agreement, self.megabytes = house, jobs, Agreement(), 0.0

    def lap(self, contestant: Callable[[], float]) -> float:
        self.house.reset(TABLE, like="pristine")
        self.house.project.jobs(self.jobs)
        self.house.project.swath("setup")
        seconds = contestant()
        self.agreement.check(self.house.fingerprint(f"{TABLE} FINAL", "* EXCEPT version"))
        return seconds

    def statement(self, sql: str) -> Callable[[], float]:
        return lambda: self.lap(lambda: timed(lambda: self.house.sql(sql)))

    def swath(self, project: Project) -> Callable[[], float]:
        def run() -> float:
            result = project.swath("run", "usd")
            self.megabytes = max(self.megabytes, result.megabytes)
            return result.seconds

        return lambda: self.lap(run)


def loop_seconds(house: ClickHouse, rows: int) -> float:
    """The production loop, scaled up from a few batches at each stage of its way."""

    def batch() -> None:
        house.sql(one_tier_by_hand(limit=f"ORDER BY timestamp LIMIT {LOOP_ROWS}"))
        house.sql(f"SELECT count() FROM {TABLE} FINAL WHERE {PENDING}")

    def after(sixths: int) -> float:
        house.reset(TABLE, like="pristine")
        house.sql(one_tier_by_hand(limit=f"AND toDayOfMonth(timestamp) <= {sixths * 5}"))
        house.calm()
        return medians(lambda: timed(batch))[0]

    return sum(map(after, [1, 3, 5])) / 3 * rows / LOOP_ROWS


def against_inserts(track: Track, case: str, statement: Callable[..., str]) -> list[Race]:
    plain, tuned, updating, inserting = medians(
        track.statement(statement()),
        track.statement(statement(tuned=True)),
        track.swath(track.house.project),
        track.swath(track.house.writer),
        rounds=5,
    )
    return [
        Race(case, "one insert", plain, updating),
        Race(case, "one insert, tuned", tuned, updating),
        Race(f"{case}, only SELECT and INSERT", "one insert", plain, inserting),
    ]


def figures() -> Figures:
    with server() as house:
        generate(house, 4_000_000, months=1)
        small = Track(house, ONE_TIER)
        races = against_inserts(small, "4 million rows in one part", one_tier_by_hand)
        yield from races
        priced, seconds = (
            int(house.sql(f"SELECT countIf(close_usd > 0) FROM {TABLE} FINAL")),
            races[0].swath_seconds,
        )
        yield Race(races[0].case, "the loop of 10,000 rows", loop_seconds(house, priced), seconds)

        generate(house, 4_000_000, months=18)
        three_tiers = Track(house, house.project.copy_jobs("prices"))
        yield from against_inserts(
            three_tiers, "three tiers, 4 million rows in 18 partitions", three_tiers_by_hand
        )

        generate(house, 40_000_000, months=100)
        large = Track(house, ONE_TIER)
        contestants = large.statement(one_tier_by_hand()), large.swath(house.project)
        plain, updating = medians(*contestants)
        yield Race("40 million rows in 100 partitions", "one insert", plain, updating)
        yield Fact(
            "Cost per row at 40 million, against 4 million", f"{updating / seconds / 10:.2f}x"
        )

        before = house.queries_so_far()
        idle = house.project.swath("run")
        queries = house.queries_so_far() - before - 1
        read = f"{idle.total('rows_read')} rows read, {queries} queries, {idle.seconds:.2f} s"
        yield Fact("A pass with nothing to do, over 100 partitions", read)

        three_tiers = Track(house, house.project.copy_jobs("prices"))
        contestants = three_tiers.statement(three_tiers_by_hand()), three_tiers.swath(house.project)
        plain, updating = medians(*contestants)
        yield Race("three tiers, 40 million rows in 100 partitions", "one insert", plain, updating)
        memory = f"{small.megabytes:.0f} MB and {large.megabytes:.0f} MB"
        yield Fact("swath's peak memory at 4 and 40 million rows", memory)
