//! Resolves a timeline's slots without joining them to the lookups. Each lookup row holds for an
//! interval of its series' slots, unless a later row of its tier takes over. So with all intervals in
//! order, the slots from one's beginning to the next one's are shared out among the latest interval
//! of each tier, first tier first.

use super::clock::Slots;
use super::formula::value_column;
use super::resolve::{Scope, prefix};
use super::timeline::Series;
use crate::catalog::TableName;
use crate::sql::list;

/// In seconds, further from 1970 than any time.
const EVER: i64 = 1 << 39;
const HIGH: u64 = 1 << 32;

pub struct Intervals<'a> {
    pub scope: &'a Scope<'a>,
    pub slots: &'a Slots,
    pub series: &'a Series,
}

impl Intervals<'_> {
    /// Makes a table of one row: for each interval its `__sw_tier` and values, and for each slot the
    /// place of its interval, or 0. It gets no row if two series share a hash, a restart has lost
    /// them, or the intervals are out of order.
    pub fn resolve_into(&self, answers: &TableName) -> String {
        let values = || self.scope.fill.values.iter().enumerate();
        let typed =
            values().map(|(at, value)| format!("{} Array({}), ", value_column(at), value.r#type));
        let total = format!("toUInt32({})", self.series.count * self.slots.count);
        let starts = "arrayMap(run -> toUInt32(bitShiftRight(run, 32)), __sw_runs)";
        let lengths = format!("arrayPopFront(arrayDifference(arrayPushBack({starts}, {total})))");
        // Without its columns, the server would plan the query once more to learn them.
        format!(
            "CREATE TABLE {} (__sw_tier Array(UInt8), {}__sw_point Array(UInt32)) ENGINE = Memory AS \
             WITH arrayPopFront(arrayPushBack(__sw_bounds0, {total})) AS __sw_nexts, {} \
             SELECT __sw_tier, {}arrayFlatten(arrayMap((slots, run) -> arrayWithConstant(slots, toUInt32(run)), \
             {lengths}, __sw_runs)) FROM ({})",
            answers.sql(),
            String::from_iter(typed),
            runs(self.scope.fill.tiers.len()),
            String::from_iter(values().map(|(at, _)| format!("{}, ", value_column(at)))),
            self.in_arrays(),
        )
    }

    /// One row, with an array for each of the intervals' columns, in the order of their beginnings.
    fn in_arrays(&self) -> String {
        let (scope, series) = (self.scope, self.series.table.sql());
        let slot = |second: &str| {
            format!(
                "toUInt32(__sw_series * {} + {})",
                self.slots.count,
                self.slots.reached_by(second)
            )
        };
        let columns = [
            format!("{} AS __sw_first", slot("__sw_begins")),
            format!("{} AS __sw_end", slot("__sw_ceases")),
            format!(
                "__sw_rank, toUInt8(if({}, __sw_rank, 0)) AS __sw_match",
                scope.is_within_peak()
            ),
        ];
        let values = scope.fill.values.iter().enumerate().map(|(at, value)| {
            let (name, kept) = (value_column(at), format!("__sw_value{at}"));
            match value.r#type.nullable {
                // It would leave a NULL out.
                true => format!(", groupArray(tuple({kept})).1 AS {name}"),
                false => format!(", groupArray({kept}) AS {name}"),
            }
        });
        let tiers = (0..scope.fill.tiers.len()).map(|tier| self.of_tier(tier));
        format!(
            "SELECT groupArray(__sw_first) AS __sw_bounds0, groupArray(__sw_end) AS __sw_ends, \
             groupArray(__sw_rank) AS __sw_ranks, groupArray(__sw_match) AS __sw_tier{} \
             FROM (SELECT {} FROM ({}) ORDER BY __sw_series * {} + __sw_begins) \
             HAVING arrayMin(arrayDifference(__sw_bounds0)) >= 0 \
             AND (SELECT uniqExact(__sw_hash) = count() AND count() > 0 FROM {series})",
            String::from_iter(values),
            list(columns.into_iter().chain(scope.typed_values())),
            Vec::from_iter([self.outside()].into_iter().chain(tiers)).join(" UNION ALL "),
            EVER * 2,
        )
    }

    fn select(&self, seconds: [String; 2], rank: usize, value: impl Fn(usize) -> String) -> String {
        let [begins, ceases] = seconds;
        let values = (0..self.scope.fill.values.len())
            .map(|at| format!(", {} AS {}", value(at), value_column(at)));
        format!(
            "SELECT __sw_series, toInt64({begins}) AS __sw_begins, toInt64({ceases}) AS __sw_ceases, \
             toUInt8({rank}) AS __sw_rank{}",
            String::from_iter(values)
        )
    }

    /// The lookups are read only for the scope's days, so other times have rank 0, and no match.
    /// One of these comes first in each series.
    fn outside(&self) -> String {
        let fill = self.scope.fill;
        let edges = fill.clocks().next().map_or_default(|(at, clock)| {
            Vec::from_iter(self.scope.buckets(at).iter().flat_map(|days| clock.edges(days)))
        });
        let edges = [vec![(-EVER).to_string()], edges, vec![EVER.to_string()]];
        let gaps = list(edges.concat().chunks(2).map(|gap| format!("[{}]", gap.join(", "))));
        let seconds = [1, 2].map(|end| format!("__sw_gap[{end}]"));
        let select = self.select(seconds, 0, |at| fill.values[at].r#type.default_value());
        format!("{select} FROM {} ARRAY JOIN [{gaps}] AS __sw_gap", self.series.table.sql())
    }

    fn of_tier(&self, tier: usize) -> String {
        let (scope, prefix) = (self.scope, prefix(tier));
        let clock = scope.fill.tiers[tier].clock.as_ref();
        let (begins, ceases) = clock.and_then(|clock| clock.span(&format!("{prefix}t"))).unzip();
        let seconds =
            [begins.unwrap_or("0".to_owned()), ceases.flatten().unwrap_or(EVER.to_string())];
        format!(
            "{} FROM ({}) AS __sw_lookup ALL INNER JOIN {} AS __sw_all ON {} WHERE {}",
            self.select(seconds, tier + 1, |at| format!("{prefix}v{at}")),
            scope.lookup(tier, "1"),
            self.series.table.sql(),
            scope.has_same_keys(tier),
            scope.has_no_null(tier),
        )
    }
}

/// Defines `__sw_runs`: in order, the runs of slots that have one answer. Each is a number, with its
/// first slot in the high half and its interval's place in the low.
fn runs(tiers: usize) -> String {
    let latest =
        |array: &str, rank| format!("arrayFill((_, rank) -> rank = {rank}, {array}, __sw_ranks)");
    // Between two beginnings, each rank's share starts where the one before it has ended.
    let starts = |rank: usize| match rank > tiers + 1 {
        true => "__sw_nexts".to_owned(),
        false => format!("__sw_bounds{rank}"),
    };
    let bounds = (0..=tiers).map(|rank| {
        format!(
            "arrayMap((start, stop, next) -> least(greatest(start, stop), next), {}, {}, __sw_nexts) AS {}",
            starts(rank),
            latest("__sw_ends", rank),
            starts(rank + 1)
        )
    });
    // Neither rank 0 nor what the last tier leaves has a match.
    let shares = (0..=tiers + 1).map(|rank| {
        let (starts, ends) = (starts(rank), starts(rank + 1));
        let runs = match (1..=tiers).contains(&rank) {
            true => format!(
                "(start, place) -> start * {HIGH} + place, {starts}, {}",
                latest("__sw_places", rank)
            ),
            false => format!("start -> start * {HIGH}, {starts}"),
        };
        format!("arrayFilter((_, start, stop) -> start < stop, arrayMap({runs}), {starts}, {ends})")
    });
    format!(
        "arrayMap((tier, place) -> if(tier = 0, 0, place), __sw_tier, arrayEnumerate(__sw_tier)) AS __sw_places, \
         {}, arraySort(arrayConcat({})) AS __sw_runs",
        list(bounds),
        list(shares)
    )
}
