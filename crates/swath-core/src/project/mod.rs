//! `swath.toml`: the databases, and the keys that every job has.

pub mod fill;
mod source;
mod tables;
mod variables;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use indexmap::IndexMap;
use serde::Deserialize;
pub use toml::Spanned;
use toml::de::{DeTable, DeValue};

use self::source::File;
pub use self::source::{JobSource, Text, read_text};
use self::tables::RawTableConfig;
pub use self::tables::TableEntry;
use crate::job::{Database, Definition, Settings};
use crate::text::{grouped, suggestion};
use crate::{Error, Result, duration};

pub const FILE_NAME: &str = "swath.toml";
const MOST_JOBS: usize = 1000;
const DEFAULT_RECHECK: Duration = Duration::from_secs(7 * 24 * 3600);

/// Turns a URL into a database, without connecting.
pub type Connector<'a> = dyn Fn(&str) -> Result<Arc<dyn Database>> + 'a;

pub struct Project {
    pub databases: IndexMap<String, Arc<dyn Database>>,
    pub tables: Vec<TableEntry>,
    pub jobs: Vec<JobEntry>,
}

pub struct JobEntry {
    pub name: String,
    pub kind: String,
    pub database_name: String,
    pub database: Arc<dyn Database>,
    pub after: Vec<String>,
    pub every: Option<Duration>,
    pub recheck: Duration,
    pub settings: Settings,
    pub guards: Vec<(String, String)>,
    pub pause_when: Option<String>,
    pub definition: Box<dyn Definition>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Outline {
    databases: IndexMap<String, DatabaseKeys>,
    #[serde(default)]
    tables: IndexMap<String, RawTableConfig>,
    #[serde(default)]
    jobs: IndexMap<String, CommonKeys>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DatabaseKeys {
    url: Text,
}

const COMMON_KEYS: [&str; 8] =
    ["kind", "database", "after", "every", "recheck", "settings", "guards", "pause_when"];

#[derive(Deserialize)]
struct CommonKeys {
    kind: Text,
    database: Option<Text>,
    #[serde(default)]
    after: Vec<Text>,
    #[serde(default, deserialize_with = "duration::optional")]
    every: Option<Duration>,
    #[serde(default, deserialize_with = "duration::optional")]
    recheck: Option<Duration>,
    #[serde(default)]
    settings: IndexMap<String, Spanned<serde_json::Value>>,
    #[serde(default)]
    guards: IndexMap<String, Text>,
    pause_when: Option<Text>,
}

impl Project {
    pub fn load(folder: &Path, connect: &Connector) -> Result<Self> {
        let file = File::read(folder)?;
        let root = DeTable::parse(&file.text).map_err(|error| file.toml_error(&error))?;
        let outline: Outline = file.deserialize(root.clone())?;
        if let Some((_, extra)) = outline.jobs.get_index(MOST_JOBS) {
            let most = grouped(MOST_JOBS as u64);
            return Err(
                file.error(extra.kind.span(), &format!("a project has at most {most} jobs"))
            );
        }

        let mut databases = IndexMap::new();
        for (name, DatabaseKeys { url }) in &outline.databases {
            let expanded = variables::expand(url.get_ref(), |name| std::env::var(name).ok());
            let database = expanded.and_then(|url| connect(&url));
            databases
                .insert(name.clone(), database.map_err(|e| file.error(url.span(), &e.message))?);
        }

        let tables = outline
            .tables
            .iter()
            .map(|(name, config)| TableEntry::parse(&file, name, config, &databases));
        let tables = tables.collect::<Result<_>>()?;
        let state_namespaces = Vec::from_iter(
            databases.values().filter_map(|database| database.get_state_namespace()),
        );

        let job_names = Arc::from_iter(outline.jobs.keys().cloned());
        let mut jobs = Vec::new();
        for (name, keys) in &outline.jobs {
            for after in &keys.after {
                file.known("job", after, &outline.jobs)?;
            }
            let own_keys = own_keys(root.get_ref(), name)
                .ok_or_else(|| file.error(keys.kind.span(), "a job must be a table"))?;
            let source = JobSource {
                name,
                kind: &keys.kind,
                recheck: keys.recheck.unwrap_or(DEFAULT_RECHECK),
                settings: settings(&file, keys)?,
                state_namespaces: &state_namespaces,
                job_names: &job_names,
                file: &file,
                own_keys,
            };
            jobs.push(JobEntry::new(source, keys, &databases)?);
        }
        Ok(Self { databases, tables, jobs })
    }

    /// Equal for two `[databases]` entries that reach the same server.
    pub async fn fetch_server_id(&self, entry: &str) -> Result<String> {
        let database = &self.databases[entry];
        let engine = database.get_engine_name();
        match self.databases.values().filter(|other| other.get_engine_name() == engine).count() {
            1 => Ok(engine.to_owned()),
            _ => Ok(format!("{engine} {}", database.fetch_server_id().await?)),
        }
    }

    /// The named database, or the only one.
    pub fn database(&self, name: Option<&str>) -> Result<&Arc<dyn Database>> {
        match name {
            Some(name) => self.databases.get(name).ok_or_else(|| {
                let nearest = suggestion(name, self.databases.keys());
                Error::usage(format!("{FILE_NAME} has no database `{name}`{nearest}"))
            }),
            None if self.databases.len() == 1 => Ok(&self.databases[0]),
            None => Err(Error::usage("say which database with --database")),
        }
    }

    pub fn job(&self, name: &str) -> Result<&JobEntry> {
        self.jobs.iter().find(|job| job.name == name).ok_or_else(|| {
            let nearest = suggestion(name, self.jobs.iter().map(|job| &job.name));
            Error::usage(format!("{FILE_NAME} has no job `{name}`{nearest}"))
        })
    }

    /// Refuses a name that is not a job's.
    pub fn check_names(&self, names: &[String]) -> Result<()> {
        names.iter().try_for_each(|name| self.job(name).map(drop))
    }
}

impl JobEntry {
    fn new(
        source: JobSource,
        keys: &CommonKeys,
        databases: &IndexMap<String, Arc<dyn Database>>,
    ) -> Result<Self> {
        let database_name =
            source.file.select_database(keys.database.as_ref(), &keys.kind, databases)?;
        let database = &databases[&database_name];
        let guards = keys.guards.iter().map(|(name, sql)| Ok((name.clone(), source.sql(sql)?)));
        Ok(Self {
            name: source.name.to_owned(),
            kind: keys.kind.get_ref().clone(),
            database_name,
            database: Arc::clone(database),
            after: keys.after.iter().map(|name| name.get_ref().clone()).collect(),
            every: keys.every,
            recheck: source.recheck,
            guards: guards.collect::<Result<_>>()?,
            pause_when: keys.pause_when.as_ref().map(|sql| source.sql(sql)).transpose()?,
            definition: Arc::clone(database).define(&source)?,
            settings: source.settings,
        })
    }
}

/// A job's table without the keys that every job has.
fn own_keys<'i>(root: &DeTable<'i>, job: &str) -> Option<Spanned<DeTable<'i>>> {
    let entry = root.get("jobs")?.get_ref().get(job)?;
    let DeValue::Table(mut keys) = entry.get_ref().clone() else { return None };
    for key in COMMON_KEYS {
        keys.remove(key);
    }
    Some(Spanned::new(entry.span(), keys))
}

fn settings(file: &File, keys: &CommonKeys) -> Result<Settings> {
    use serde_json::Value;
    let text = |value: &Spanned<Value>| match value.get_ref() {
        Value::String(text) => Ok(text.clone()),
        scalar @ (Value::Number(_) | Value::Bool(_)) => Ok(scalar.to_string()),
        _ => Err(file.error(value.span(), "a setting is a string, a number or a boolean")),
    };
    keys.settings.iter().map(|(name, value)| Ok((name.clone(), text(value)?))).collect()
}
