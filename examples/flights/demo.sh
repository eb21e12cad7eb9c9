#!/bin/sh -e
# Every flight that left New York in 2013, and the hourly weather at its three airports.
python3 fetch.py
swath sql -f schema.sql
# Load both files, and give each flight its weather.
swath run
swath verify
swath status
swath sql --table -f result.sql
