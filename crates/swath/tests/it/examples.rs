//! Every example, played as `swath demo` plays it.

use std::process::{Command, Stdio};

use swath_core::embedded::Home;

use crate::support::{Project, Reply, block_on};

struct Demo {
    project: Project,
    folder: String,
}

impl Demo {
    fn play(name: &str) -> (Self, Reply) {
        let demo = Self { project: Project::new(""), folder: format!("swath-demo/{name}") };
        let mut command = demo.project.command(&["demo", name]);
        let reply = Reply::of(
            command
                .envs(["CLICKHOUSE_URL", "POSTGRES_URL"].map(|name| (name, "not a URL")))
                .spawn()
                .unwrap(),
        )
        .exits(0);
        (demo, reply)
    }

    fn sql(&self, query: &str) -> std::process::Child {
        let mut command = self.project.command(&["-C", &self.folder, "sql", query]);
        command.env_remove("CLICKHOUSE_URL").spawn().unwrap()
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        block_on(Home::erase_all(&self.project.path().join(&self.folder))).unwrap();
    }
}

#[test]
fn the_starter_can_be_played_twice() {
    let (demo, reply) = Demo::play("starter");
    reply.says("99.2");
    assert_eq!(demo.project.json("demo starter")["example"], "starter");
}

#[test]
fn prices_uses_every_tier_and_trusts_one_dollar_coin() {
    let (demo, reply) = Demo::play("prices");
    reply.says("no difference").says("pivot");
    let priced_quotes = "SELECT groupArray(quote_asset_id) FROM (SELECT DISTINCT quote_asset_id \
                         FROM price_ohlcv_1m FINAL WHERE close_usd > 0 ORDER BY 1)";
    assert_eq!(Reply::of(demo.sql(priced_quotes)).stdout, "[1,2,3,4]\n");
}

#[test]
fn market_follows_its_changes() {
    Demo::play("market").1.says("no difference").says("golden");
}

#[test]
fn worlds_ends_with_answers() {
    Demo::play("worlds").1.says("of 4,000 worlds").says("p50");
}

#[test]
fn every_flight_has_the_weather_that_pandas_finds() {
    let (demo, _) = Demo::play("flights");
    let mut rows = demo.sql("SELECT * FROM flights FORMAT CSVWithNames");
    let check = Command::new("python3")
        .arg(demo.project.path().join(&demo.folder).join("check.py"))
        .stdin(rows.stdout.take().unwrap())
        .stdout(Stdio::piped())
        .spawn();
    Reply::of(check.unwrap()).exits(0).says("336,776 flights agree");
    Reply::of(rows).exits(0);
}
