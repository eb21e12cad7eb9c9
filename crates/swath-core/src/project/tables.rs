//! `[tables.NAME]`: what the user declares about a table.

use indexmap::IndexMap;
use serde::Deserialize;

use super::source::{File, Text};
use crate::Result;
use crate::retention::{DeclaredRetention, parse_period};

pub struct TableEntry {
    pub name: String,
    pub database_name: String,
    pub retention: DeclaredRetention,
    pub time_column: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RawTableConfig {
    retention: Text,
    time: Option<String>,
    database: Option<Text>,
}

impl TableEntry {
    pub(super) fn parse<T>(
        file: &File,
        name: &str,
        config: &RawTableConfig,
        databases: &IndexMap<String, T>,
    ) -> Result<Self> {
        let RawTableConfig { retention: text, time, database } = config;
        let retention = match parse_period(text.get_ref()) {
            Some(period) => DeclaredRetention::Period(period),
            None if text.get_ref().trim().eq_ignore_ascii_case("forever") => {
                DeclaredRetention::Forever
            }
            None => {
                let message =
                    "`retention` is \"forever\", or a length of time in words, such as \"30 days\"";
                return Err(file.error(text.span(), message));
            }
        };
        let database_name = file.select_database(database.as_ref(), text, databases)?;
        Ok(Self { name: name.to_owned(), database_name, retention, time_column: time.clone() })
    }
}
