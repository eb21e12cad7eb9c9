//! One module for each command. Each turns a library's report into an [`Answer`].

mod accept;
mod ask;
mod db;
mod demo;
mod pause;
mod plan;
mod restate;
mod run;
mod setup;
mod sql;
mod status;
mod verify;

use clap::CommandFactory;
use swath_core::Result;

use crate::Additions;
use crate::arguments::{Arguments, Command};
use crate::databases::load_project;
use crate::output::Answer;

pub async fn dispatch(
    Arguments { folder, json, command }: &Arguments,
    additions: &Additions,
) -> Result<Answer> {
    let project = || load_project(folder, additions);
    match command {
        Command::Demo { example } => demo::demo(folder, example, *json).await,
        Command::Init { example } => demo::init(folder, example),
        Command::Plan { jobs, sql } => plan::plan(&project()?, &jobs.names, *sql).await,
        Command::Run(arguments) => run::run(&project()?, arguments).await,
        Command::Status { jobs, check, resolved } => {
            status::status(&project()?, &jobs.names, *check, *resolved).await
        }
        Command::Verify { jobs, bounds } => {
            verify::verify(&project()?, &jobs.names, &bounds.range()?).await
        }
        Command::Restate { job, bounds, force } => {
            restate::restate(&project()?, job, &bounds.range()?, *force).await
        }
        Command::Accept { job, bounds } => accept::accept(&project()?, job, &bounds.range()?).await,
        Command::Pause(jobs) => pause::set(&project()?, &jobs.names, true).await,
        Command::Resume(jobs) => pause::set(&project()?, &jobs.names, false).await,
        Command::Setup { print } => setup::setup(&project()?, *print).await,
        Command::Ask(arguments) => ask::ask(&project()?, arguments).await,
        Command::Replay { job, game, world } => ask::replay(&project()?, job, game, *world),
        Command::Teardown { jobs, force } => setup::teardown(&project()?, jobs, *force).await,
        Command::Sql(arguments) => sql::sql(&project()?, folder, arguments, *json).await,
        Command::Db { action, database } => db::db(&project()?, *action, database.as_deref()).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Arguments::command(), "swath", &mut script);
            Ok(Answer::verbatim(&String::from_utf8_lossy(&script)))
        }
        Command::Schema => Ok(Answer::verbatim(include_str!("../swath.schema.json"))),
        Command::ServePostgres { project, programs } => {
            swath_postgres::embedded::serve(project, programs).await.map(|()| Answer::printed())
        }
        Command::ServeClickHouse { project, library } => {
            swath_clickhouse::embedded::serve(project, library).await.map(|()| Answer::printed())
        }
    }
}
