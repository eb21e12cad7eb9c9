#!/bin/sh -e
# Three million exchange candles over 18 months, none with a dollar price.
swath sql -f schema.sql
swath sql -f data.sql --param candles=3000000 --param months=18
# Copy the oracle's readings, price the candles, roll them up, and drop what has expired.
swath run
swath sql --table -f result.sql
# Now a candle arrives eight months late, and the oracle corrects an hour of that month.
swath sql -f late.sql
swath plan rates usd hours days
# One run carries both through every level, and works only on that month.
swath run
# Recompute everything from its sources, and compare.
swath verify
swath status usd hours
