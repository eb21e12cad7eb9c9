#!/bin/sh -e
# Play 4,000 seasons of American football, and store 246,528 outcomes of each.
swath run
# Does Kansas City score over 24 in week 1, and win 10 games or more?
swath ask season 'W01_BUF_KC.POINTS_GAME_KC > 24 AND WINS_SEASON_KC >= 10'
# Does Buffalo reach the playoffs, if it loses that game?
swath ask season 'PLAYOFFS_SEASON_BUF = 1' --given 'W01_BUF_KC.WINS_GAME_KC = 1'
# How far does its quarterback throw in a season?
swath ask season PASSING_YARDS_SEASON_BUF_QB1
