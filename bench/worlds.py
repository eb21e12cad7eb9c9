"""simulate and ask, against inserting and querying ready-made Array(Float64) outcomes."""

from concurrent.futures import ThreadPoolExecutor

from clickhouse import ClickHouse, server
from harness import Fact, Figures, Race, Run, medians, timed

GAMES, SAMPLE = 288, ["W01_BUF_KC", "W01_MIA_DEN"]
ROWS_A_BLOCK = 170
MEASURES = [
    "POINTS_GAME_KC",
    "POINTS_Q1_BUF",
    "PASSING_YARDS_GAME_KC_QB1",
    "RUSHING_YARDS_GAME_BUF_RB1",
    "PUNTS_GAME_TOTAL",
]
MEASURES += [
    "TARGETS_GAME_KC_TE1",
    "SACKS_TAKEN_GAME_BUF",
    "TOTAL_YARDS_HALF1_KC",
    "PLAYS_GAME_BUF",
    "PENALTIES_GAME_KC",
]


def simulate(house: ClickHouse, worlds: int, plays: bool = False) -> Run:
    for table in ["simulated_outcomes", "simulated_plays", "simulated_runs", "ready"]:
        house.sql(f"DROP TABLE IF EXISTS {table} SYNC", max_table_size_to_drop=0)
    house.calm()
    house.project.jobs(
        f"[jobs.season]\nkind = 'simulate'\nmodel = 'nfl'\nworlds = {worlds}\nplays = {str(plays).lower()}"
    )
    return house.project.swath("run")


def insert_seconds(house: ClickHouse, blocks: list[bytes]) -> float:
    def lap() -> float:
        house.sql("TRUNCATE TABLE ready SYNC")
        house.calm()
        with ThreadPoolExecutor(2) as pool:
            settings = {
                "query": "INSERT INTO ready FORMAT Native",
                "async_insert": 0,
                "deduplicate_insert": "disable",
            }
            return timed(
                lambda: list(pool.map(lambda block: house.post(block, **settings), blocks))
            )

    house.sql("SYSTEM STOP MERGES ready")
    return medians(lap)[0]


def outcomes(house: ClickHouse) -> Figures:
    small, large = simulate(house, 10_000), simulate(house, 100_000)
    house.sql(
        "CREATE TABLE ready ENGINE = MergeTree ORDER BY (game_id, outcome_id) EMPTY AS SELECT * FROM game_outcome_context"
    )
    rows = "game_outcome_context WHERE game_id = '{}' AND cityHash64(outcome_id) % 5 = {}"
    selects = [
        f"SELECT * FROM {rows.format(game, part)} FORMAT Native"
        for game in SAMPLE
        for part in range(5)
    ]
    blocks = [house.post(select, max_block_size=ROWS_A_BLOCK) for select in selects]
    baseline = insert_seconds(house, blocks) * GAMES / len(SAMPLE)
    assert house.fingerprint("ready") == house.fingerprint(
        f"game_outcome_context WHERE game_id IN {tuple(SAMPLE)}"
    )
    yield Race("100,000 worlds", "only inserting them", baseline, large.seconds)
    stored = int(large.report["jobs"][0]["summary"]["rows"][0][0]) / 1e9
    yield Fact("Its peak memory, and bytes stored", f"{large.megabytes:.0f} MB, {stored:.1f} GB")
    yield Fact(
        "Cost per world at 100,000, against 10,000", f"{large.seconds / small.seconds / 10:.2f}x"
    )

    arrays = [f"anyIf(worlds, outcome_id = '{name}')" for name in MEASURES]
    names = [f"v{at}" for at in range(len(arrays))]
    by_sql = f"""SELECT arrayCount(({", ".join(names)}) -> {" + ".join(names)} > 620, {", ".join(arrays)})
        FROM {{}} WHERE game_id = '{SAMPLE[0]}' AND outcome_id IN {tuple(MEASURES)}"""
    question = " + ".join(f"{SAMPLE[0]}.{name}" for name in MEASURES) + " > 620"
    answer = str(house.project.swath("ask", "season", question).report["matching_worlds"])
    assert (
        answer
        == house.sql(by_sql.format("ready"))
        == house.sql(by_sql.format("game_outcome_context"))
    )
    plain, viewed, asked = medians(
        lambda: timed(lambda: house.sql(by_sql.format("ready"))),
        lambda: timed(lambda: house.sql(by_sql.format("game_outcome_context"))),
        lambda: house.project.swath("ask", "season", question).seconds,
        rounds=15,
    )
    yield Race("`ask` over 10 outcomes", "SQL over plain arrays", plain, asked)
    yield Fact("The same question in SQL, through the view", f"{viewed:.3f} s")


def plays(house: ClickHouse) -> Figures:
    run = simulate(house, 10_000, plays=True)
    games = house.sql(
        "SELECT DISTINCT game_id FROM game_outcome_context ORDER BY 1 LIMIT 8"
    ).split()
    house.sql("CREATE TABLE ready AS simulated_plays")
    select = "SELECT * FROM simulated_plays WHERE game_id = '{}' ORDER BY world_id, play_sequence FORMAT Native"
    baseline = insert_seconds(
        house, [house.post(select.format(game), max_block_size=1 << 20) for game in games]
    )
    assert house.fingerprint("ready") == house.fingerprint(
        f"simulated_plays WHERE game_id IN {tuple(games)}"
    )
    count = int(house.sql("SELECT count() FROM play_by_play"))
    yield Race(
        f"10,000 worlds with {count / 1e6:.0f} million plays",
        "only inserting the plays",
        baseline * GAMES / len(games),
        run.seconds,
    )


def figures() -> Figures:
    with server() as house:
        yield from outcomes(house)
        yield from plays(house)
