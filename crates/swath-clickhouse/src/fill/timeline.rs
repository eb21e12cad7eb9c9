//! Where the lookups' times lie on a grid, every answer can be laid out in arrays: for each series
//! of the other matched columns, two slots for each step of the grid. Rows then find their values by
//! arithmetic, and read them in order, where a `Join` table of as many keys would miss the cache.

use swath_core::Result;

use super::clock::Slots;
use super::intervals::Intervals;
use super::join_table::join_keys;
use super::resolve::Scope;
use crate::catalog::{Column, TableName};
use crate::connection::Client;
use crate::sql::types::Family;
use crate::sql::{list, literal};
use crate::state::scratch::Scratch;

/// A slot costs next to nothing, and an interval about as much as a row in a `Join` table.
const SLOTS_PER_ROW: u64 = 16;
/// These bound the server's memory.
const MOST_SLOTS: u64 = 64_000_000;
const MOST_INTERVALS: u64 = 16_000_000;
/// The query that resolves them grows with the square of this, and the server limits its size.
const MOST_TIERS: usize = 32;
/// A mutation runs its subqueries again for each part, so this many series are listed in it instead.
const MOST_LISTED_SERIES: u64 = 100;

pub struct Timeline {
    /// One row, of arrays.
    pub answers: TableName,
    /// SQL for the place of a row's answer in them, which is 0 if it has no match.
    pub point: String,
}

/// A timeline whose answers are yet to be resolved.
pub struct Layout<'a> {
    keys: Vec<&'a Column>,
    slots: Slots,
    series: Series,
}

impl<'a> Layout<'a> {
    /// `None` if the scope's rows are too few for their slots, or the tiers share no one time with a grid.
    pub async fn of(
        client: &Client,
        scope: &Scope<'a>,
        scratch: &mut Scratch<'_>,
    ) -> Result<Option<Self>> {
        let Some((time, slots)) = scope.slots() else { return Ok(None) };
        let most_series = (scope.rows * SLOTS_PER_ROW).min(MOST_SLOTS) / slots.count;
        if most_series == 0 || scope.fill.tiers.len() > MOST_TIERS {
            return Ok(None);
        }
        let mut keys = scope.matched_columns();
        keys.retain(|column| column.name != time.name);
        let table = scratch.name();
        let count = client.execute(&number_series(scope, &keys, most_series + 1, &table)).await?;
        let series = Series { table, count };
        if !(1..=most_series).contains(&count) {
            return Ok(None);
        }

        // At most, each tier has a row for each step of each series.
        let tiers = scope.fill.tiers.iter().zip(scope.lookup_rows());
        let intervals = tiers.map(|(tier, rows)| {
            let has_every_key = tier.keys.len() == keys.len();
            (rows * if has_every_key { 1 } else { count }).min(count * slots.count / 2)
        });
        let shares = scope.fill.tiers.len() as u64 + 2;
        let fits =
            intervals.sum::<u64>() <= scope.rows.min(MOST_INTERVALS).min(MOST_SLOTS / shares);
        Ok(fits.then_some(Self { keys, slots, series }))
    }

    /// `None` if the arrays could not be trusted.
    pub async fn resolve(
        self,
        client: &Client,
        scope: &Scope<'_>,
        scratch: &mut Scratch<'_>,
    ) -> Result<Option<Timeline>> {
        let Self { keys, slots, series } = self;
        let answers = scratch.name();
        let intervals = Intervals { scope, slots: &slots, series: &series };
        let is_sound = client.execute(&intervals.resolve_into(&answers)).await? == 1;
        let Some(hashes) = series.sorted_hashes(client).await? else { return Ok(None) };
        // A series that arrives from now on starts beyond the arrays, and so has no match.
        let (count, each, total) = (series.count, slots.count, series.count * slots.count);
        let starts = match count > MOST_LISTED_SERIES {
            true => format!("range(toUInt32(1), {total}, {each})"),
            false => format!("{:?}", Vec::from_iter((0..count).map(|series| series * each + 1))),
        };
        let (hash, beyond) = (hash(&keys), total + 1);
        let slot = format!("transform({hash}, {hashes}, {starts}, {beyond}) + {}", slots.of_row);
        let point = format!("(SELECT __sw_point FROM {})[{slot}]", answers.sql());
        Ok(is_sound.then_some(Timeline { answers, point }))
    }
}

impl Timeline {
    /// SQL for a row's tier, which is 0 if it has no match.
    pub fn tier(&self) -> String {
        self.get("__sw_tier", &self.point)
    }

    pub fn get(&self, column: &str, point: &str) -> String {
        format!("(SELECT {column} FROM {})[{point}]", self.answers.sql())
    }

    /// Whether a row's partition is one of these. None is after a restart, which empties the table:
    /// a mutation then touches nothing, and ends.
    pub fn is_there_for<'a>(&self, partitions: impl Iterator<Item = &'a str>) -> String {
        let (ids, answers) = (literal(&Vec::from_iter(partitions).join(",")), self.answers.sql());
        format!("_partition_id IN (SELECT arrayJoin(splitByChar(',', {ids})) FROM {answers})")
    }
}

fn hash(keys: &[&Column]) -> String {
    let is_own_hash = |key: &Column| {
        matches!(key.r#type.family(), Family::Integer { bits: ..=64, signed: false })
            && !(key.r#type.nullable || key.is_wrapped)
    };
    match keys {
        [key] if is_own_hash(key) => key.sql(),
        _ => format!("cityHash64({})", join_keys(keys, Column::sql).join(", ")),
    }
}

/// The distinct values of the matched columns other than the time, numbered.
pub struct Series {
    /// Has those columns, their `__sw_hash`, and the number, `__sw_series`.
    pub table: TableName,
    pub count: u64,
}

impl Series {
    /// SQL for an array of their hashes. `None` if a restart has lost them.
    async fn sorted_hashes(&self, client: &Client) -> Result<Option<String>> {
        let select = format!("SELECT arraySort(groupArray(__sw_hash)) FROM {}", self.table.sql());
        if self.count > MOST_LISTED_SERIES {
            return Ok(Some(format!("({select})")));
        }
        let hashes = client.column::<Vec<u64>>(&select).await?.concat();
        Ok((hashes.len() as u64 == self.count).then(|| format!("{hashes:?}")))
    }
}

fn number_series(scope: &Scope, keys: &[&Column], limit: u64, series: &TableName) -> String {
    format!(
        "CREATE TABLE {} ENGINE = Memory AS SELECT *, {} AS __sw_hash, \
         row_number() OVER (ORDER BY __sw_hash) - 1 AS __sw_series \
         FROM (SELECT DISTINCT {} FROM {} WHERE {} LIMIT {limit})",
        series.sql(),
        hash(keys),
        list(
            ["toUInt8(1) AS __sw_any".to_owned()]
                .into_iter()
                .chain(keys.iter().map(|key| key.sql()))
        ),
        scope.fill.table().name.sql(),
        scope.place(),
    )
}
