"""Check every flight's weather against pandas, which works from the files alone.

Usage: swath sql "SELECT * FROM flights FORMAT CSVWithNames" | python3 check.py
"""

import sys
from pathlib import Path

import pandas as pd

DATA = Path(__file__).parent / "data"
KEY = ["departure", "carrier", "flight", "origin"]
FILLED = ["observed", "temp", "wind_speed", "visib"]


def instants(texts: "pd.Series[str]") -> "pd.Series[pd.Timestamp]":
    return pd.to_datetime(texts, utc=True).dt.as_unit("s")


def expected() -> pd.DataFrame:
    flights, weather = pd.read_csv(DATA / "flights.csv"), pd.read_csv(DATA / "weather.csv")
    minutes = pd.to_timedelta(flights["minute"], unit="min")
    flights["departure"] = (instants(flights["time_hour"]) + minutes).dt.as_unit("s")
    weather["observed"] = instants(weather["time_hour"])
    return pd.merge_asof(
        flights[KEY].sort_values("departure"),
        weather[["origin", *FILLED]].sort_values("observed"),
        left_on="departure",
        right_on="observed",
        by="origin",
        tolerance=pd.Timedelta(hours=2),
    )


def stored() -> pd.DataFrame:
    flights = pd.read_csv(sys.stdin, na_values=["\\N"])
    for column in ["departure", "observed"]:
        flights[column] = instants(flights[column])
    return flights[KEY + FILLED]


def main() -> None:
    ours, theirs = (rows.sort_values(KEY, ignore_index=True) for rows in [stored(), expected()])
    # The two parse a decimal's text to floats that can differ in the last bit.
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-14, atol=0)
    print(f"{len(ours):,} flights agree; {ours['observed'].isna().sum():,} have no weather")


if __name__ == "__main__":
    main()
