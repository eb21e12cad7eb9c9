//! A `fill` job's keys, which do not depend on the database.

use std::time::Duration;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::{JobSource, Text};
use crate::job::Order;
use crate::{Result, duration};

pub const AMBIGUOUS_LOOKUP: &str =
    "the lookup gives different values for the same key, so nothing was written:";

/// A tier's number is kept in one byte.
const MOST_TIERS: usize = 100;

#[derive(Debug, Clone)]
pub struct FillSpec {
    pub table: String,
    pub owned: Option<String>,
    pub pending: Option<String>,
    pub set: IndexMap<String, String>,
    pub tiers: Vec<TierSpec>,
    pub live: Option<usize>,
    pub order: Order,
    pub write: Option<WriteMethod>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TierSpec {
    pub name: String,
    pub lookup: String,
    pub on: Vec<String>,
    pub asof: Option<String>,
    pub within: Option<Within>,
}

/// How much older than the row an as-of match may be.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Within {
    Time(Duration),
    /// For an `asof` column of whole numbers.
    Steps(u64),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WriteMethod {
    Update,
    Insert,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FillKeys {
    table: String,
    r#where: Option<Text>,
    pending: Option<Text>,
    set: Spanned<IndexMap<String, Text>>,
    #[serde(default)]
    tiers: Vec<TierKeys>,
    live: Option<usize>,
    #[serde(default)]
    order: Order,
    write: Option<WriteMethod>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TierKeys {
    name: Text,
    lookup: Text,
    #[serde(default)]
    on: Vec<String>,
    asof: Option<String>,
    within: Option<Spanned<serde_json::Value>>,
}

impl FillSpec {
    pub fn read(source: &JobSource, tidy: fn(&str) -> Result<String>) -> Result<Self> {
        let keys: FillKeys = source.keys()?;
        let sql = |text: &Text| source.fragment(text, tidy);
        if keys.set.get_ref().is_empty() {
            return Err(source.error(&keys.set, "`set` must name at least one column"));
        }
        if let Some(extra) = keys.tiers.get(MOST_TIERS) {
            return Err(source.error(&extra.name, &format!("a job has at most {MOST_TIERS} tiers")));
        }
        let mut tiers: Vec<TierSpec> = Vec::new();
        for tier in keys.tiers {
            if tiers.iter().any(|earlier| earlier.name == *tier.name.get_ref()) {
                return Err(source.error(&tier.name, "an earlier tier has this name"));
            }
            tiers.push(TierSpec {
                lookup: sql(&tier.lookup)?,
                within: tier.within(source)?,
                name: tier.name.into_inner(),
                on: tier.on,
                asof: tier.asof,
            });
        }
        let set = keys.set.get_ref().iter().map(|(column, text)| Ok((column.clone(), sql(text)?)));
        Ok(Self {
            table: keys.table,
            owned: keys.r#where.as_ref().map(sql).transpose()?,
            pending: keys.pending.as_ref().map(sql).transpose()?,
            set: set.collect::<Result<_>>()?,
            tiers,
            live: keys.live,
            order: keys.order,
            write: keys.write,
        })
    }
}

impl TierKeys {
    fn within(&self, source: &JobSource) -> Result<Option<Within>> {
        let Some(given) = &self.within else { return Ok(None) };
        let within = match (&self.asof, given.get_ref().as_str(), given.get_ref().as_u64()) {
            (None, ..) => Err("`within` needs `asof`".to_owned()),
            (_, Some(text), _) => duration::parse(text).map(Within::Time),
            (_, _, Some(steps)) => Ok(Within::Steps(steps)),
            _ => Err("`within` is a duration, such as \"5m\", or a whole number".to_owned()),
        };
        within.map(Some).map_err(|message| source.error(given, &message))
    }
}
