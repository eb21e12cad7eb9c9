//! `simulate`, `ask` and `replay`.

use crate::support::clickhouse::Bed;
use crate::support::proxy::{Moment, Proxy, Then};
use crate::support::{Reply, example};

pub const LEAGUE: &str = r#"
    teams = [
        { name = "AA", conference = "North", division = "One", offense = 9, defense = 9 },
        { name = "BB", conference = "North", division = "One", offense = 0, defense = 0 },
        { name = "CC", conference = "South", division = "One", offense = 0, defense = 1.5 },
        { name = "DD", conference = "South", division = "One", offense = -2, defense = 0 },
    ]
    games = [[1, "AA", "BB"], [1, "CC", "DD"], [2, "CC", "AA"], [2, "DD", "BB"]]
"#;

const WRITE: &str = "simulated_outcomes FORMAT";

pub fn job(keys: &str) -> String {
    format!("[jobs.s]\nkind = 'simulate'\nmodel = 'nfl'\nleague = 'league.toml'\n{keys}")
}

fn small(keys: &str) -> Bed {
    let bed = Bed::with("SELECT 1", &job(keys));
    bed.write("league.toml", LEAGUE);
    bed
}

pub fn stored(bed: &Bed) -> String {
    bed.sql(
        "SELECT count(), sum(cityHash64(game_id, outcome_id, weights, planes)) FROM simulated_outcomes
         WHERE run = (SELECT argMax(run, context_version) FROM simulated_runs)",
    )
}

fn outcome(game: &str, id: &str) -> String {
    match game {
        "" => format!("(SELECT worlds FROM season_outcome_context WHERE outcome_id = '{id}')"),
        _ => format!(
            "(SELECT worlds FROM game_outcome_context WHERE game_id = '{game}' AND outcome_id = '{id}')"
        ),
    }
}

fn ask(bed: &Bed, arguments: &[&str]) -> Reply {
    Reply::of(bed.command(&[&["ask", "s"], arguments].concat()).spawn().unwrap())
}

#[test]
fn w3_the_stored_plays_give_the_stored_outcomes_negative_ones_too() {
    let bed = small("worlds = 4301\nplays = true");
    bed.run();
    let tallies = [
        ("POINTS_GAME_BB", "max(home_score)"),
        (
            "RUSHING_YARDS_Q1_AA_QB1",
            "sumIf(yards, quarter = 1 AND possession = 'away' AND type = 'run' AND player = 'QB1')",
        ),
        ("PASSING_YARDS_GAME_BB_QB1", "sumIf(yards, possession = 'home' AND result = 'complete')"),
        (
            "TARGETS_HALF2_AA_WR1",
            "countIf(quarter IN (3, 4) AND possession = 'away' AND type = 'pass' AND player = 'WR1')",
        ),
        ("TOUCHDOWNS_Q4_TOTAL", "countIf(touchdown AND quarter = 4)"),
        ("FIRST_DOWNS_GAME_AA", "countIf(first_down AND possession = 'away')"),
        (
            "THIRD_DOWNS_GAME_BB",
            "countIf(down = 3 AND possession = 'home' AND type IN ('run', 'pass'))",
        ),
        ("OVERTIME_GAME_TOTAL", "max(quarter) = 5"),
    ];
    for (id, tally) in tallies {
        let from_plays = format!(
            "SELECT world_id, toFloat64({tally}) AS value FROM play_by_play WHERE game_id = 'W01_AA_BB' GROUP BY world_id"
        );
        let select = format!(
            "SELECT arraySort((v, w) -> w, groupArray(value), groupArray(world_id)) = {} FROM ({from_plays})",
            outcome("W01_AA_BB", id)
        );
        assert_eq!(bed.sql(&select), "1", "{id}");
    }
    assert_eq!(
        bed.sql(&format!("SELECT arrayMin({}) <= -3", outcome("W01_AA_BB", tallies[1].0))),
        "1"
    );

    let replayed = bed.json("replay s W01_CC_DD 4200")["rows"].take();
    let replayed = replayed
        .as_array()
        .unwrap()
        .iter()
        .map(|play| format!("{} {}", play[8].as_str().unwrap(), play[11].as_str().unwrap()));
    let kept = "SELECT type, yards FROM play_by_play WHERE game_id = 'W01_CC_DD' AND world_id = 4200 ORDER BY play_sequence";
    assert_eq!(replayed.collect::<Vec<_>>().join("; "), bed.sql(kept));
    bed.assert_settled();
}

#[test]
fn a_world_does_not_depend_on_workers_or_on_how_many_others_there_are() {
    let (few, many) = (small("worlds = 300"), small("worlds = 5000"));
    few.json("run --workers 1");
    many.json("run --workers 7");
    let first_worlds = "SELECT count(), sum(cityHash64(outcome_id, arraySlice(worlds, 1, 300))) FROM \
        (SELECT outcome_id, worlds FROM season_outcome_context UNION ALL SELECT outcome_id, worlds FROM game_outcome_context)";
    assert_eq!(few.sql(first_worlds), many.sql(first_worlds));
    assert!(few.sql(first_worlds).starts_with(&format!("{} ", 4 * 850 + 4 * 54)));
}

#[test]
fn w1_a_killed_run_resumes_and_readers_see_the_one_before() {
    let (mut bed, whole) =
        (small("worlds = 300\nplays = true"), small("worlds = 300\nplays = true\nseed = 2"));
    let proxy = Proxy::before(&mut bed);
    let seen = |bed: &Bed| {
        bed.sql(&format!(
            "SELECT cityHash64({}), (SELECT count() FROM play_by_play)",
            outcome("", "POINTS_SEASON_AA")
        ))
    };
    bed.run();
    let before = seen(&bed);
    bed.jobs(&job("worlds = 300\nplays = true\nseed = 2"));
    proxy.meanwhile(Moment::After, WRITE, || {});
    proxy.kill_at(&bed, "run --workers 1", Moment::Before, WRITE);
    assert_eq!(seen(&bed), before);
    proxy.at(Moment::After, WRITE, || Then::Cut);
    assert_eq!(bed.job("run")["slices_worked"], 4);
    whole.run();
    assert_eq!([stored(&bed), seen(&bed)], [stored(&whole), seen(&whole)]);
    assert_eq!(bed.sql("SELECT uniqExact(run) FROM (SELECT run FROM simulated_outcomes UNION ALL SELECT run FROM simulated_plays)"), "1");
}

#[test]
fn w2_a_run_with_a_missing_row_is_not_published() {
    let mut bed = small("worlds = 100");
    let (proxy, admin) = (Proxy::before(&mut bed), bed.admin.clone());
    proxy.meanwhile(Moment::Before, "-SEASON", move || {
        admin.sql("ALTER TABLE simulated_outcomes DELETE WHERE outcome_id = 'PUNTS_Q2_AA' AND game_id = 'W02_CC_AA'");
    });
    bed.swath("run").exits(1).says("rows of W02_CC_AA are missing");
    assert_eq!(bed.sql("SELECT count() FROM game_outcome_context"), "0");
    assert_eq!(bed.job("run")["slices_worked"], 2);
    bed.assert_settled();
}

#[test]
fn ask_agrees_with_sql_and_the_season_with_its_games() {
    let bed = small("worlds = 1001\nhourly_prices = { runner = 1, server = 2 }");
    bed.swath("plan").says("MB of disk");
    ask(&bed, &["WINS_SEASON_AA"]).exits(1).says("no finished run");
    bed.swath("run").exits(0).says("bytes_stored").says("cost");
    let (points, wins) = (outcome("W01_AA_BB", "POINTS_GAME_BB"), outcome("", "WINS_SEASON_AA"));
    let answer = ask(
        &bed,
        &["--json", "W01_AA_BB.POINTS_GAME_BB * 2 > 27", "--given", "not WINS_SEASON_AA < 2"],
    )
    .exits(0)
    .json();
    let by_sql = format!(
        "SELECT countIf(p * 2 > 27), count() FROM system.one ARRAY JOIN {points} AS p, {wins} AS w WHERE w >= 2"
    );
    assert_eq!(format!("{} {}", answer["matching_worlds"], answer["worlds"]), bed.sql(&by_sql));
    let spread = ask(&bed, &["--json", "W01_AA_BB.POINTS_GAME_BB"]).json();
    assert_eq!(
        format!("{} {}", spread["mean"], spread["quantiles"]["p50"].as_f64().unwrap()),
        bed.sql(&format!("SELECT avg(p), medianExact(p) FROM (SELECT arrayJoin({points}) AS p)"))
    );

    let laws = [
        "WINS_SEASON_AA = W01_AA_BB.WINS_GAME_AA + W02_CC_AA.WINS_GAME_AA",
        "RUSHING_YARDS_SEASON_DD_RB2 = W01_CC_DD.RUSHING_YARDS_GAME_DD_RB2 + W02_DD_BB.RUSHING_YARDS_GAME_DD_RB2",
        "TITLE_SEASON_AA + TITLE_SEASON_BB + TITLE_SEASON_CC + TITLE_SEASON_DD = 1 AND FINAL_SEASON_AA + FINAL_SEASON_BB = 1",
        "NOT (WINS_SEASON_CC = WINS_SEASON_DD AND TIES_SEASON_CC + TIES_SEASON_DD = 0) OR DIVISION_TITLE_SEASON_CC = W01_CC_DD.WINS_GAME_CC",
    ];
    for law in laws {
        assert_eq!(ask(&bed, &["--json", law]).json()["probability"], 1.0, "{law}");
    }
    assert!(
        ask(&bed, &["--json", "TITLE_SEASON_AA = 1"]).json()["interval"][0].as_f64() > Some(0.5)
    );
    ask(&bed, &["WINS_SEASN_AA > 1"]).exits(2).says("did you mean `WINS_SEASON_AA`?");
    assert_eq!(
        ask(&bed, &["--list", "title", "_dd"]).stdout,
        "DIVISION_TITLE_SEASON_DD\nTITLE_SEASON_DD\n"
    );
}

#[test]
fn a_wrong_league_is_refused() {
    let bed = small("worlds = 10");
    for (right, wrong, cause) in [
        ("\"CC\", \"DD\"", "\"CC\", \"DDD\"", "did you mean `DD`?"),
        ("[2, \"CC", "[1, \"CC", "plays twice in week 1"),
        ("offense = 9", "offense = 90", "within 15"),
    ] {
        bed.write("league.toml", LEAGUE.replace(right, wrong));
        bed.swath("run").exits(2).says(cause);
    }
    bed.jobs(&job("worlds = 1_000_001"));
    bed.swath("run").exits(2).says("from 1 to 1,000,000");
}

#[test]
fn w3_a_users_simulator_is_stored_exactly_or_named_in_the_error() {
    let bed = Bed::with(
        "SELECT 1",
        "[jobs.s]\nkind = 'simulate'\ncommand = ['python3', 'dice.py']\nworlds = 50",
    );
    let script = example("worlds/own/dice.py");
    let mistakes = [
        ("first + count)", "first + count - 1)", "gave 49 worlds, not 50"),
        ("{\"PIPS\": [throw", "{\"PIPS\": [1 / 0 * throw", "ZeroDivisionError"),
        ("{\"PIPS\": [throw", "{\"PIPS\": [2**60 + throw", "that a Float64 holds exactly"),
    ];
    for (right, wrong, cause) in mistakes {
        bed.write("dice.py", script.replace(right, wrong));
        bed.swath("run").exits(1).says("slice R1: worlds 0 to 49").says(cause);
    }
    bed.write("dice.py", script.replace("\"TOTAL\": totals", "\"TOTAL\": totals, \"WIDE\": [-t * 10**14 for t in totals], \"LOW\": pa.array([-t for t in totals], pa.int8())"));
    bed.run();
    let law =
        "R1.PIPS + R2.PIPS + R3.PIPS = TOTAL AND MEAN = TOTAL / 3 AND WIDE = LOW * 100000000000000";
    assert_eq!(ask(&bed, &["--json", law]).json()["probability"], 1.0);
    assert_eq!(
        bed.sql(&format!(
            "SELECT arrayMap(x -> x * 1e14, {}) = {}",
            outcome("", "LOW"),
            outcome("", "WIDE")
        )),
        "1"
    );
}
