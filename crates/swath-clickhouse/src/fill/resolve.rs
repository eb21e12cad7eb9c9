//! The one query that gives each row its tier and its new values. Counting, writing and verifying
//! are all built on it. Only a timeline finds its tiers another way, and is tested against this one.

use std::collections::BTreeMap;

use swath_core::Result;
use swath_core::retention::days::RowClass;

use super::Fill;
use super::clock::{self, Buckets, Slots, merge};
use super::digest::{Digest, KEY_BUCKETS, in_buckets};
use super::exposure::ExposureSql;
use super::formula::{Computed, Looked, Source, value_column};
use super::lookup::{Key, Lookup};
use crate::catalog::Column;
use crate::catalog::parts::in_partitions;
use crate::connection::Client;
use crate::sql::{all, any, identifier, list, literal, literals};

/// The tier of a row that arrived after its batch was measured, outside the part of a lookup read.
pub const STRAY: u8 = 255;
/// A lookup with more rows than this is cut down to the keys that the batch has.
const LARGE_LOOKUP: u64 = 1_000_000;

pub fn new_column(at: usize) -> String {
    format!("__sw_new{at}")
}

/// How the names of a tier's columns begin.
pub fn prefix(tier: usize) -> String {
    format!("__sw_{tier}")
}

/// The rows that a statement is about.
#[derive(Clone)]
pub struct Scope<'a> {
    pub fill: &'a Fill,
    digests: &'a [Digest],
    /// For each lookup: a SELECT of its rows.
    selects: Vec<&'a str>,
    /// By partition, then by tier: the buckets that its rows lie in.
    pub extents: BTreeMap<String, Vec<Option<Buckets>>>,
    /// The partitions in which filled rows may be overwritten.
    pub recomputed: Vec<String>,
    /// Except on these days of those partitions, and in rows with these value hashes.
    pub closed_days: Vec<(String, i64)>,
    pub foreign_hashes: Vec<u64>,
    pub exposure: ExposureSql,
    /// A range of the key, within a lone partition.
    pub range: String,
    pub rows: u64,
}

impl<'a> Scope<'a> {
    /// `partitions` gives each one's id and rows.
    pub async fn measure(
        fill: &'a Fill,
        client: &Client,
        digests: &'a [Digest],
        selects: Vec<&'a str>,
        partitions: &[(&str, u64)],
    ) -> Result<Self> {
        let timeless = |tier: &Lookup| tier.clock.is_none().then_some(KEY_BUCKETS);
        let mut extents: BTreeMap<_, Vec<_>> = partitions
            .iter()
            .map(|(id, _)| (id.to_string(), fill.lookups().map(timeless).collect()))
            .collect();
        let clocks = Vec::from_iter(fill.clocks());
        if !clocks.is_empty() {
            let ends = clocks.iter().map(|(_, clock)| {
                let end = |function| {
                    let value = format!("{function}({})", identifier(&clock.column));
                    format!("if(isNull({value}), NULL, {})", clock.bucket(&clock.row_ticks(&value)))
                };
                format!("[{}, {}]", end("min"), end("max"))
            });
            let select = format!(
                "SELECT _partition_id, [{}] FROM {} WHERE {} GROUP BY _partition_id",
                list(ends),
                fill.table().name.sql(),
                in_partitions(extents.keys())
            );
            for (id, ends) in
                client.tuples::<(String, Vec<(Option<i32>, Option<i32>)>)>(&select).await?
            {
                for ((tier, _), (first, last)) in clocks.iter().zip(ends) {
                    extents
                        .entry(id.clone())
                        .and_modify(|extent| extent[*tier] = first.zip(last).map(|(a, b)| a..=b));
                }
            }
        }
        let rows = partitions.iter().map(|(_, rows)| rows).sum();
        let (recomputed, closed_days, foreign_hashes, exposure) = Default::default();
        let range = "1".to_owned();
        Ok(Self {
            fill,
            digests,
            selects,
            extents,
            recomputed,
            closed_days,
            foreign_hashes,
            exposure,
            range,
            rows,
        })
    }

    pub fn only(&self, keep: impl Fn(&String) -> bool) -> Self {
        let mut narrowed = self.clone();
        narrowed.extents.retain(|id, _| keep(id));
        narrowed.recomputed.retain(|id| keep(id));
        narrowed
    }

    /// Its partitions and range, which an index can find.
    pub fn place(&self) -> String {
        all([in_partitions(self.extents.keys()), self.range.clone()])
    }

    /// The rows that the job owns here.
    pub fn condition(&self) -> String {
        all([self.place(), self.fill.target.owned.clone()])
    }

    /// Whether a row may be written. `partition` and `pending` are SQL.
    pub fn is_wanted(&self, partition: &str, pending: &str) -> String {
        let is_recomputed = match self.recomputed.len() {
            0 => return pending.to_owned(),
            count if count == self.extents.len() => None,
            _ => Some(format!("{partition} IN {}", literals(&self.recomputed))),
        };
        let closed =
            list(self.closed_days.iter().map(|(id, day)| format!("({}, {day})", literal(id))));
        let is_open = (!closed.is_empty()).then(|| {
            format!("({partition}, toInt32({})) NOT IN [{closed}]", self.fill.build_day())
        });
        let is_own = (!self.foreign_hashes.is_empty())
            .then(|| format!("NOT ({})", self.build_foreign_condition()));
        match all([is_recomputed, is_open, is_own].into_iter().flatten()) {
            always if always == "1" => always,
            may_overwrite => format!("({pending} OR {may_overwrite})"),
        }
    }

    pub fn select(&self, columns: &str, filter: &str, grouping: &str) -> String {
        self.fill.select(columns, &all([self.condition(), filter.to_owned()]), grouping)
    }

    /// The columns that any tier matches on.
    pub fn matched_columns(&self) -> Vec<&'a Column> {
        let is_matched = |column: &&Column| {
            self.fill
                .tiers
                .iter()
                .any(|tier| tier.matched_columns().any(|name| *name == column.name))
        };
        self.fill.table().columns.iter().filter(is_matched).collect()
    }

    /// Where every lookup's times lie on a grid, such as whole minutes, all the times between two
    /// of its points have the same matches, and one can stand for them.
    pub fn coarsened(&self, column: &Column) -> String {
        clock::coarsened(column, self.grid(column))
    }

    fn grid(&self, column: &Column) -> u64 {
        let tiers = self.fill.tiers.iter().zip(self.digests);
        let matching = tiers.filter(|(tier, _)| tier.matched_columns().any(|n| *n == column.name));
        let grids = matching.map(|(tier, digest)| match &tier.clock {
            Some(clock) if clock.column == column.name => digest.grid(),
            _ => 1,
        });
        grids.fold(0, clock::gcd)
    }

    /// The one column that tiers take for a time, and the slots that its values here fall in.
    pub fn slots(&self) -> Option<(&'a Column, Slots)> {
        let (at, clock) = self.fill.clocks().next()?;
        let column = self.fill.table().find(&clock.column)?;
        let days = self.buckets(at);
        let days = *days.first()?.start()..=*days.last()?.end();
        let is_alone = self.fill.clocks().all(|(_, other)| other.column == clock.column);
        Some((column, Slots::new(column, self.grid(column), &days).filter(|_| is_alone)?))
    }

    /// The rows that pass `filter`, each with `__sw_tier`, `__sw_pending`, `__sw_fits`, its
    /// `__sw_new0…` values, whether it `__sw_differs` from those, and whether to `__sw_write` it.
    pub fn judged_rows(&self, filter: &str) -> String {
        let target = &self.fill.target;
        let columns = format!(
            "{}, _partition_id AS __sw_slice, {} AS __sw_pending",
            target.every_column(),
            target.pending
        );
        let resolved = self.resolved(&self.select(&columns, filter, ""), filter);
        let matched = self.is_matched();
        let computed = self.computed(&value_column, &matched, Source::Joined);
        let names: Vec<_> = (0..computed.values.len()).map(new_column).collect();
        let new = computed.values.iter().zip(&names).map(|(new, name)| format!("{new} AS {name}"));
        // The planner would push half of a plain AND below the joins, and lose its column there.
        format!(
            "SELECT *, NOT {matched} OR {} AS __sw_fits, {}, {} AS __sw_differs, \
             bitAnd(__sw_differs, {}) AS __sw_write FROM ({resolved}) AS {}",
            computed.fits,
            list(new),
            self.differs(&names),
            all([self.is_wanted("__sw_slice", "__sw_pending"), self.build_unblocked_condition()]),
            self.alias(),
        )
    }

    fn build_unblocked_condition(&self) -> String {
        match &*self.exposure.is_blocked {
            "0" => "1".to_owned(),
            is_blocked => format!("NOT (__sw_pending AND {is_blocked})"),
        }
    }

    /// For a row of [`Self::judged_rows`]: the number of its [`RowClass`], or 0 if it has none.
    pub fn build_class(&self) -> String {
        let ExposureSql { is_undecided, is_frozen, is_blocked } = &self.exposure;
        let classes = [
            (self.build_foreign_condition(), RowClass::Foreign),
            (is_undecided.clone(), RowClass::Undecided),
            (is_frozen.clone(), RowClass::Frozen),
            ("__sw_tier = 0".to_owned(), RowClass::Orphaned),
        ];
        format!(
            "toUInt8(multiIf(__sw_pending, if(__sw_differs AND {is_blocked}, {}, 0), __sw_tier != 0 AND __sw_fits AND NOT __sw_differs, 0, {}, {}))",
            RowClass::Blocked as u8,
            list(classes.map(|(condition, class)| format!("{condition}, {}", class as u8))),
            RowClass::Differing as u8
        )
    }

    fn build_foreign_condition(&self) -> String {
        if self.foreign_hashes.is_empty() {
            return "0".to_owned();
        }
        format!(
            "{} IN ({})",
            self.fill.build_value_hash(),
            list(self.foreign_hashes.iter().map(u64::to_string))
        )
    }

    /// Lets the user's expressions qualify a column with the table's name.
    pub fn alias(&self) -> String {
        identifier(&self.fill.table().name.name)
    }

    pub fn is_matched(&self) -> String {
        format!("(__sw_tier != 0 AND __sw_tier != {STRAY})")
    }

    /// For each tier, as of the survey.
    pub fn lookup_rows(&self) -> impl Iterator<Item = u64> {
        (0..self.fill.tiers.len()).map(|at| self.digests[at].needed_for(&self.buckets(at)).1)
    }

    /// A round number well above every value that the lookups had when they were surveyed.
    pub fn peak(&self) -> f64 {
        let peaks =
            (0..self.fill.tiers.len()).map(|at| self.digests[at].needed_for(&self.buckets(at)).2);
        2f64.powi(peaks.fold(1.0, f64::max).log2().ceil() as i32 + 1)
    }

    /// False only if a lookup has changed since the survey, which the next pass will see.
    pub fn is_within_peak(&self) -> String {
        all(self.fill.formulas.iter().map(|formula| formula.is_within_peak(self.peak())))
    }

    /// The values as `__sw_value0…`, each in just the type that the formulas expect.
    pub fn typed_values(&self) -> impl Iterator<Item = String> {
        let values = self.fill.values.iter().enumerate();
        values.map(|(at, value)| {
            format!("{} AS __sw_value{at}", value.r#type.cast(&value_column(at)))
        })
    }

    pub fn computed(
        &self,
        value: &dyn Fn(usize) -> String,
        matched: &str,
        source: Source,
    ) -> Computed {
        let looked = Looked { value, peak: self.peak(), matched, source, aliases: None };
        Computed::new(&self.fill.formulas, &looked)
    }

    pub fn differs(&self, new: &[String]) -> String {
        let columns = self.fill.formulas.iter().map(|formula| &formula.column);
        any(columns.zip(new).map(|(column, new)| column.r#type.differs(new, &column.sql())))
    }

    pub fn buckets(&self, tier: usize) -> Vec<Buckets> {
        merge(self.extents.values().filter_map(|extent| extent[tier].clone()))
    }

    /// Adds `__sw_tier` (0 for no match) and the values to `rows`, which were chosen by `filter`.
    pub fn resolved(&self, rows: &str, filter: &str) -> String {
        let tiers = &self.fill.tiers;
        if tiers.is_empty() {
            return format!("SELECT *, toUInt8(1) AS __sw_tier FROM ({rows})");
        }
        let joins: Vec<_> = (0..tiers.len()).map(|tier| self.join(tier, filter)).collect();
        let first_match = |then: &dyn Fn(usize) -> String, otherwise: String| {
            let branches = joins
                .iter()
                .enumerate()
                .map(|(tier, join)| format!("{}, {}", join.is_hit, then(tier)));
            format!("multiIf({}, {otherwise})", list(branches))
        };
        let tier = first_match(&|tier| (tier + 1).to_string(), "0".to_owned());
        let values = self.fill.values.iter().enumerate().map(|(at, value)| {
            let of_tier = |tier: usize| {
                let joined = format!("{}v{at}", prefix(tier));
                if value.r#type.nullable { joined } else { format!("assumeNotNull({joined})") }
            };
            let chosen = if tiers.len() == 1 {
                of_tier(0)
            } else {
                first_match(&of_tier, value.r#type.default_value())
            };
            format!("{chosen} AS {}", value_column(at))
        });
        let age = first_match(&|tier| joins[tier].age.clone(), "0".to_owned());
        let age = (self.exposure != ExposureSql::default())
            .then(|| format!("toInt64({age}) AS __sw_age"));
        let is_stray = any(joins.iter().map(|join| join.is_stray.clone()));
        format!(
            "SELECT {} FROM (SELECT *, materialize(toUInt8(1)) AS __sw_any FROM ({rows})) AS __sw_rows {}",
            list(
                [
                    "__sw_rows.*".to_owned(),
                    format!("toUInt8(if({is_stray}, {STRAY}, {tier})) AS __sw_tier")
                ]
                .into_iter()
                .chain(values)
                .chain(age)
            ),
            joins.iter().map(|join| join.sql.as_str()).collect::<Vec<_>>().join(" "),
        )
    }

    /// What a tier has for the rows that pass `filter`, in its standard shape.
    pub fn lookup(&self, tier: usize, filter: &str) -> String {
        let lookup = &self.fill.tiers[tier];
        let (needed, lookup_rows, _) = self.digests[tier].needed_for(&self.buckets(tier));
        let mut wanted = vec![in_buckets(lookup, &needed)];
        if !lookup.keys.is_empty()
            && lookup_rows > LARGE_LOOKUP
            && (lookup_rows > self.rows / 2 || filter != "1")
        {
            let keys = list(lookup.keys.iter().map(Key::converted));
            let row_keys = list(lookup.keys.iter().map(Key::of_row));
            wanted.push(format!("({keys}) IN ({})", self.select(&row_keys, filter, "")));
        }
        lookup.standard(self.selects[tier], &prefix(tier), &all(wanted))
    }

    /// A row with a NULL in a matched column has no match, whatever it is joined to.
    pub fn has_no_null(&self, tier: usize) -> String {
        let nullable = self.fill.tiers[tier]
            .matched_columns()
            .filter(|name| self.fill.table().find(name).is_some_and(|c| c.r#type.nullable));
        all(nullable.map(|name| format!("isNotNull({})", identifier(name))))
    }

    /// Whether a row, which has `__sw_any` and no NULL, has the keys of a row of [`Self::lookup`].
    pub fn has_same_keys(&self, tier: usize) -> String {
        let (keys, prefix) = (&self.fill.tiers[tier].keys, prefix(tier));
        if keys.is_empty() {
            return format!("__sw_any = {prefix}hit");
        }
        let equal = |(at, key): (usize, &Key)| format!("{} = {prefix}k{at}", key.of_row());
        Vec::from_iter(keys.iter().enumerate().map(equal)).join(" AND ")
    }

    fn join(&self, tier: usize, filter: &str) -> Join {
        let (lookup, prefix) = (&self.fill.tiers[tier], prefix(tier));
        let buckets = self.buckets(tier);
        let mut on = vec![self.has_same_keys(tier)];
        let present = self.has_no_null(tier);
        let mut is_hit = vec![format!("ifNull({prefix}hit, 0)"), present.clone()];
        let (mut is_stray, mut age) = ("0".to_owned(), "0".to_owned());
        if let Some(clock) = &lookup.clock {
            let ticks = clock.row_ticks(&identifier(&clock.column));
            on.push(format!("{} >= {prefix}t", clock.joinable(&ticks)));
            is_hit.extend(
                clock
                    .within
                    .map(|within| format!("{ticks} - assumeNotNull({prefix}t) <= {within}")),
            );
            if clock.counts_days() {
                age = clock.build_seconds(&format!("{ticks} - assumeNotNull({prefix}t)"));
            }
            let inside = any(buckets.iter().map(|range| clock.row_in(range)));
            is_stray = all([present, format!("NOT {inside}")]);
        }
        let strictness = if lookup.clock.is_some() { "ASOF" } else { "ANY" };
        let lookup = self.lookup(tier, filter);
        Join {
            sql: format!("{strictness} LEFT JOIN ({lookup}) AS {prefix} ON {}", on.join(" AND ")),
            is_hit: all(is_hit),
            is_stray,
            age,
        }
    }
}

struct Join {
    sql: String,
    is_hit: String,
    is_stray: String,
    /// The seconds by which the match precedes the row.
    age: String,
}
