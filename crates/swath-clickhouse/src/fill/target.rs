//! The table being filled, and whether the job's columns and conditions suit it.

use std::collections::BTreeSet;

use swath_core::error::Context;
use swath_core::project::fill::FillSpec;
use swath_core::{Error, Result};

use crate::catalog::{Column, Table, describe};
use crate::connection::Client;
use crate::sql::names::names;
use crate::sql::{any, list};

pub struct Target {
    pub table: Table,
    /// Conditions that are never NULL.
    pub owned: String,
    pub pending: String,
    /// The `set` columns, and the computed columns that follow them.
    pub written: BTreeSet<String>,
    /// The other columns that decide a row's values.
    pub read: BTreeSet<String>,
}

impl Target {
    pub fn new(table: Table, spec: &FillSpec) -> Result<Self> {
        check_engine(&table)?;
        let set: Vec<_> = spec.set.keys().map(|name| table.column(name)).collect::<Result<_>>()?;
        let mut written: BTreeSet<_> = spec.set.keys().cloned().collect();
        let following = table.computed_from(&written);
        for column in &set {
            if !column.is_stored() || column.is_computed() {
                let Column { name, default_kind, .. } = column;
                return Err(Error::failed(format!(
                    "`{name}` is {default_kind}, so it cannot be set"
                )));
            }
        }
        for column in set.iter().chain(&following) {
            check_not_identity(&table, column)?;
        }
        written.extend(following.iter().map(|column| column.name.clone()));

        let keys = spec.tiers.iter().flat_map(|tier| tier.on.iter().chain(&tier.asof));
        if let Some(key) = keys.clone().find(|key| written.contains(*key)) {
            return Err(Error::failed(format!(
                "a tier matches on `{key}`, which this job changes"
            )));
        }
        let expressions = spec.set.values().chain(&spec.owned).chain(&spec.pending);
        let read = expressions.flat_map(|sql| names(sql)).chain(keys.cloned());
        let read =
            read.filter(|name| table.find(name).is_some() && !written.contains(name)).collect();

        let condition = |sql: &String| format!("ifNull(({sql}) != 0, 0)");
        let pending =
            spec.pending.as_ref().map_or_else(|| any(set.iter().map(|c| is_unset(c))), condition);
        let owned = spec.owned.as_ref().map_or("1".to_owned(), |sql| format!("({sql})"));
        Ok(Self { owned, pending, written, read, table })
    }

    /// Every column that an expression may name. `*` alone leaves the computed ones out.
    pub fn every_column(&self) -> String {
        let computed = self.table.columns.iter().filter(|column| column.is_computed());
        list(["*".to_owned()].into_iter().chain(computed.map(Column::sql)))
    }

    /// The columns that tell a person which row is meant.
    pub fn naming_columns(&self) -> Vec<&Column> {
        let columns = || {
            self.table.columns.iter().filter(|c| c.is_stored() && !self.written.contains(&c.name))
        };
        let keys: Vec<_> = columns().filter(|c| c.in_sorting_key || c.in_partition_key).collect();
        if keys.is_empty() { columns().take(4).collect() } else { keys }
    }

    /// Returns `pending` as a term of an `AND`, unwrapped if the server takes it so.
    pub async fn check_conditions(&self, client: &Client, spec: &FillSpec) -> Result<String> {
        let select = |condition: &str| format!("SELECT {condition} FROM {}", self.table.name.sql());
        let bare = spec.pending.as_ref().map_or(self.pending.clone(), |sql| format!("({sql})"));
        if describe(client, &select(&format!("{} AND {bare}", self.owned))).await.is_ok() {
            return Ok(bare);
        }
        describe(client, &select(&format!("NOT {}", self.owned))).await.context("`where`")?;
        describe(client, &select(&self.pending)).await.context("`pending`")?;
        Ok(self.pending.clone())
    }
}

fn check_engine(table: &Table) -> Result<()> {
    let reason = match table.engine.family() {
        "MergeTree" | "ReplacingMergeTree" => return Ok(()),
        "View" | "MaterializedView" => {
            "it holds no rows of its own, so name the table that it reads or writes"
        }
        _ if table.engine.has_parts() => {
            "its merges combine rows, so a value computed for one row would not be right for the result"
        }
        _ => "it has no parts, so swath can neither see what changed nor write it safely",
    };
    let (name, engine) = (&table.name, &table.engine.name);
    Err(Error::failed(format!(
        "fill works on MergeTree and ReplacingMergeTree tables, and {name} is {engine}: {reason}"
    )))
}

fn check_not_identity(table: &Table, column: &Column) -> Result<()> {
    let role = if column.in_sorting_key {
        "part of the sorting key"
    } else if column.in_partition_key {
        "part of the partition key"
    } else if table.engine.arguments.contains(&column.name) {
        "an argument of the engine"
    } else {
        return Ok(());
    };
    Err(Error::failed(format!(
        "this job would change `{}`, which is {role} of {}",
        column.name, table.name
    )))
}

/// NULL, or the column's default: the type's own, if the declared one is not a constant.
fn is_unset(column: &Column) -> String {
    let (name, kind, declared) = (column.sql(), &column.r#type, &column.default_expression);
    let is_constant =
        !declared.is_empty() && names(declared).iter().all(|word| KEYWORDS.contains(&&**word));
    let default = if is_constant && !crate::catalog::inputs::mentions_volatile(declared) {
        kind.cast(declared)
    } else {
        kind.default_value()
    };
    let is_null = kind.nullable.then(|| format!("isNull({name})"));
    any(is_null.into_iter().chain([format!("NOT ({})", kind.differs(&name, &default))]))
}

const KEYWORDS: [&str; 5] = ["NULL", "true", "false", "nan", "inf"];
