//! Which crate serves which URL.

use std::path::Path;
use std::sync::Arc;

use swath_clickhouse::ClickHouse;
use swath_clickhouse::embedded::Embedded;
use swath_core::job::Database;
use swath_core::project::Project;
use swath_core::{Error, Result};
use swath_postgres::Postgres;

use crate::Additions;
use crate::progress::FetchBar;

const MODELS: [(&str, swath_worlds::ModelMaker); 1] = [("nfl", swath_nfl::model)];

fn extended(database: ClickHouse, additions: &Additions) -> Arc<dyn Database> {
    let database = database
        .with_kind("simulate", swath_worlds::definer([&MODELS, &additions.models[..]].concat()));
    Arc::new(
        additions
            .kinds
            .iter()
            .fold(database, |database, &(name, read)| database.with_kind(name, Box::new(read))),
    )
}

pub fn load_project(folder: &Path, additions: &Additions) -> Result<Project> {
    Project::load(folder, &|url| connect(folder, url, additions))
}

fn connect(folder: &Path, url: &str, additions: &Additions) -> Result<Arc<dyn Database>> {
    match url.trim().split_once(':') {
        Some(("embedded", "clickhouse")) => {
            let progress = Arc::new(FetchBar::default());
            let server = Embedded::new(folder, std::env::current_exe()?, progress)?;
            Ok(extended(ClickHouse::embedded(server), additions))
        }
        Some(("embedded", "postgres")) => {
            let server = swath_postgres::embedded::Embedded::new(folder, std::env::current_exe()?)?;
            Ok(Arc::new(Postgres::embedded(server)))
        }
        Some(("postgres" | "postgresql", _)) => Ok(Arc::new(Postgres::remote(url.trim())?)),
        Some(("http" | "https", _)) => Ok(extended(ClickHouse::remote(url.trim())?, additions)),
        _ => Err(Error::usage(
            "a URL starts with http:// or https:// (ClickHouse's HTTP port) or postgres://, or is \
             embedded:clickhouse or embedded:postgres",
        )),
    }
}
