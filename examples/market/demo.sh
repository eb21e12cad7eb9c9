#!/bin/sh -e
# A marketplace with 50,000 sales, and an empty search table.
swath sql -f schema.sql
swath sql -f data.sql --param sales=50000
# Put the triggers in place, and build the table.
swath run
# Some sales close, assets burn, a template is renamed and a rate moves.
swath sql -f changes.sql
swath status
# Only the sales that those reach are recomputed.
swath run
swath verify
swath sql --table -f result.sql
