//! When a SELECT can be run on each shard by itself.

use swath_core::error::Context;
use swath_core::{Error, Result};

use super::Shard;
use crate::catalog::inputs::mentions_volatile;
use crate::catalog::{Table, TableName};
use crate::derivation::Derivation;
use crate::sql::{lexer, list, literal};

impl Shard<'_> {
    pub fn local_name(&self) -> String {
        self.distribution.local.sql()
    }

    /// The local source, and the SELECT over it. That fails on any row that belongs to another shard,
    /// so no group or key can end up on two. Each column of the sharding key must pass `is_key`.
    pub async fn confine(
        &self,
        select: &str,
        source: Option<&str>,
        is_key: impl Fn(&str) -> bool,
    ) -> Result<(String, String)> {
        let (server, target) = (&self.origin.server, &self.table.name);
        let derivation = Derivation::open(self.origin, select, |_| Default::default()).await?;
        let inputs = derivation.inputs.tables.values().map(|input| &input.table);
        let spread: Vec<&Table> = inputs.filter(|table| table.distribution.is_some()).collect();
        let refuse = |why: String| {
            Err(Error::failed(format!("{target} cannot be built shard by shard: {why}")))
        };
        let [table @ Table { name, distribution: Some(from), .. }] = spread[..] else {
            return refuse(format!(
                "the SELECT must read one Distributed table, not {}; name the local tables of any others, if each shard has the rows that it needs",
                spread.len()
            ));
        };
        if let Some(given) = source
            && TableName::resolve(server, given).await.context("`source`")? != *name
        {
            return refuse(format!("`source` must be {name}"));
        }
        let to = self.distribution;
        let key = from
            .key
            .as_ref()
            .filter(|key| !mentions_volatile(key) && table.columns_in(key).next().is_some());
        let is_alike = from.cluster == to.cluster
            && to.key.as_ref().is_none_or(|own| Some(own) == key || mentions_volatile(own));
        let (Some(key), None) = (key, derivation.looks_across(name)) else {
            let why = derivation
                .looks_across(name)
                .unwrap_or_else(|| format!("{name} is not sharded by its columns"));
            return refuse(format!("{why}, so groups span shards"));
        };
        if !is_alike {
            return refuse(format!("{name} has another cluster or sharding key"));
        }
        let code = lexer::code(select);
        let is_redefined = |column: &str| {
            code.windows(2)
                .any(|pair| pair[0].is("AS") && pair[1].name().as_deref() == Some(column))
        };
        let lost = table
            .columns_in(key)
            .map(|column| &column.name)
            .filter(|name| !derivation.gives(name) || is_redefined(name) || !is_key(name));
        let lost = list(lost.map(|name| format!("`{name}`")));
        if !lost.is_empty() {
            return refuse(format!(
                "{name} is sharded by {key}, and the result is not keyed by {lost}, so its groups span shards"
            ));
        }
        let Some(local) = name.replaced_in(select, &from.local, &server.database) else {
            return refuse(format!("the SELECT must name {name} itself, not through a view"));
        };
        let (slots, all) = (&self.slots, self.all_slots);
        let is_astray = format!(
            "reinterpretAsUInt64({key}) % {all} NOT BETWEEN {} AND {}",
            slots.start,
            slots.end as i64 - 1
        );
        let complaint = literal(&format!(
            "rows of {name} are not on the shard that {key} gives them, so groups may span shards"
        ));
        Ok((
            from.local.sql(),
            format!("SELECT * FROM ({local}) WHERE NOT throwIf({is_astray}, {complaint})"),
        ))
    }
}
