#!/bin/sh -e
# Four orders and two exchange rates.
swath sql -f schema.sql
# What would a run do?
swath plan
# Do it. One order has no rate near enough, and stays empty.
swath run
swath verify
swath sql --table -f result.sql
