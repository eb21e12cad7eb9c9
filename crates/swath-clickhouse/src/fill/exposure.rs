//! SQL for whether a lookup row that is lost could have been a row's match.

use std::collections::BTreeSet;

use swath_core::Result;
use swath_core::retention::days::{Exposure, MAX_SEEN_KEY_COUNT, NO_DAY, get_day_range};
use swath_core::retention::{RangeSet, SECONDS_PER_DAY};

use super::Fill;
use super::lookup::{Key, Lookup};
use super::pass::FillPass;
use super::resolve::Scope;
use crate::connection::Client;
use crate::sql::civil_time::{build_range_condition, build_segment_start};
use crate::sql::{all, any, list, literal, literals};

/// Conditions over a row, its `__sw_slice`, its `__sw_tier` and its match's `__sw_age`. See [`Exposure`].
#[derive(Clone, PartialEq)]
pub struct ExposureSql {
    pub is_undecided: String,
    pub is_frozen: String,
    pub is_blocked: String,
}

impl Default for ExposureSql {
    fn default() -> Self {
        let [is_undecided, is_frozen, is_blocked] = ["0"; 3].map(str::to_owned);
        Self { is_undecided, is_frozen, is_blocked }
    }
}

/// For each lookup: the hashes of the keys that it has ever had, where those are known.
pub type SeenKeys = Vec<Option<BTreeSet<u64>>>;

impl Fill {
    pub fn build_civil_time(&self) -> Option<String> {
        self.tracking
            .day_column
            .as_ref()
            .map(|column| column.r#type.build_civil_seconds(&column.sql()))
    }

    pub fn build_day(&self) -> String {
        self.tracking.day_column.as_ref().map_or(NO_DAY.to_string(), |column| {
            format!("ifNull(toInt32(toDate32({})), {NO_DAY})", column.sql())
        })
    }
}

impl FillPass<'_> {
    /// `inherited` are the partitions whose filled rows may be older than swath's state.
    pub fn build_exposure(&self, scope: &Scope, inherited: &[&String]) -> ExposureSql {
        let (fill, protection) = (self.fill, self.tracker.lock_protections().current.clone());
        let exposures = Vec::from_iter(
            fill.tracking.lookup_inputs.iter().map(|inputs| protection.get_exposure(inputs)),
        );
        let forced = scope.extents.keys().filter_map(|id| {
            let days = self.get_summary(id).forced;
            let time = format!("toInt64({}) * {SECONDS_PER_DAY}", fill.build_day());
            (!days.is_empty()).then(|| {
                all([format!("__sw_slice = {}", literal(id)), build_range_condition(&time, &days)])
            })
        });
        let forced = any(forced);
        let build = |get_ranges: fn(&Exposure) -> &RangeSet| {
            let lookups = fill.lookups().zip(&exposures).enumerate();
            let exposed = any(lookups.map(|(index, (lookup, exposure))| {
                self.build_tier_condition(scope, index, lookup, get_ranges(exposure))
            }));
            if exposed == "0" || forced == "0" {
                exposed
            } else {
                format!("({exposed} AND NOT {forced})")
            }
        };
        let uncovered = Some(build(|exposure| &exposure.uncovered))
            .filter(|sql| sql != "0" && !inherited.is_empty());
        let uncovered =
            uncovered.map(|sql| format!("({sql} AND __sw_slice IN {})", literals(inherited)));
        ExposureSql {
            is_undecided: build(|exposure| &exposure.undecided),
            is_frozen: any(uncovered.into_iter().chain([build(|exposure| &exposure.frozen)])),
            is_blocked: build(|exposure| &exposure.blocking),
        }
    }

    fn build_tier_condition(
        &self,
        scope: &Scope,
        index: usize,
        lookup: &Lookup,
        lost: &RangeSet,
    ) -> String {
        let (fill, tier) = (self.fill, index + 1);
        let is_tier = index < fill.tiers.len();
        let is_passed_over = format!("(__sw_tier = 0 OR __sw_tier > {tier})");
        let clock = lookup.clock.as_ref().filter(|clock| {
            fill.tracking.day_column.as_ref().is_some_and(|day| day.name == clock.column)
        });
        let Some((clock, time)) = clock.zip(fill.build_civil_time()) else {
            let is_lost =
                fill.build_civil_time().map_or(u8::from(!lost.is_empty()).to_string(), |time| {
                    build_range_condition(&time, lost)
                });
            return if is_tier && is_lost != "0" {
                format!("({is_lost} AND (__sw_tier = 0 OR __sw_tier >= {tier}))")
            } else {
                is_lost
            };
        };
        let days = RangeSet::from_iter(scope.buckets(index).iter().map(|days| {
            (get_day_range((*days.start()).into()).0, get_day_range((*days.end()).into()).1)
        }));
        let lost = lost.intersection(&days.extend_starts(fill.tracking.lookback + SECONDS_PER_DAY));
        let Some((first_lost, _)) = lost.get_bounds() else { return "0".to_owned() };
        let is_lost_since = |seconds: &str| {
            let start = clock.build_civil_time_before(seconds);
            format!(
                "({} OR {} != {})",
                build_range_condition(&start, &lost),
                build_segment_start(&start, &lost),
                build_segment_start(&time, &lost)
            )
        };
        let could_have_matched = match (clock.get_within_seconds(), &self.seen_keys[index]) {
            (Some(within), _) => is_lost_since(&within.to_string()),
            (None, None) => format!("{time} >= {first_lost}"),
            (None, Some(keys)) => format!(
                "{time} >= {first_lost} AND has([{}], {})",
                list(keys.iter().map(u64::to_string)),
                build_key_hash(lookup, Key::of_row)
            ),
        };
        format!(
            "({} AND (__sw_tier = {tier} AND {} OR {is_passed_over} AND {could_have_matched}))",
            scope.has_no_null(index),
            is_lost_since("__sw_age")
        )
    }

    /// With no `within`, any expired row could be the match of a row that a later tier fills. A key
    /// that the lookup never had rules that out.
    pub async fn update_seen_keys(&self, client: &Client, is_for_work: bool) -> Result<SeenKeys> {
        let mut seen = vec![None; self.digests.len()];
        for (index, tier) in self.fill.tiers.iter().enumerate().rev().skip(1) {
            if tier.keys.is_empty()
                || tier.clock.as_ref().is_none_or(|clock| clock.within.is_some())
            {
                continue;
            }
            let key = format!(
                "keys {}",
                serde_json::json!([
                    &self.fill.tracking.lookup_inputs[index],
                    Vec::from_iter(tier.keys.iter().map(|key| (&key.name, &key.row_type.base)))
                ])
            );
            let stored = self.tracker.lock_state().await.get::<Option<BTreeSet<u64>>>(&key)?;
            seen[index] = stored.clone().flatten();
            if is_for_work
                && stored != Some(None)
                && (stored.is_none() || self.has_lookup_changed(index))
            {
                let select = format!(
                    "SELECT DISTINCT {} FROM ({}) LIMIT {}",
                    build_key_hash(tier, Key::converted),
                    tier.select,
                    MAX_SEEN_KEY_COUNT + 1
                );
                let keys = BTreeSet::from_iter(
                    client
                        .column(&select)
                        .await?
                        .into_iter()
                        .chain(stored.into_iter().flatten().flatten()),
                );
                seen[index] = Some(keys).filter(|keys| keys.len() <= MAX_SEEN_KEY_COUNT);
                self.tracker.lock_state().await.put(&key, &seen[index])?;
            }
        }
        Ok(seen)
    }
}

fn build_key_hash(lookup: &Lookup, build_key: fn(&Key) -> String) -> String {
    format!(
        "cityHash64({})",
        list(lookup.keys.iter().map(|key| format!("toString({})", build_key(key))))
    )
}
