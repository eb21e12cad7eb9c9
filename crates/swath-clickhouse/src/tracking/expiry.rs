//! Which times of a table its TTLs and its retention policy may have reached.

use jiff::Span;
use swath_core::Result;
use swath_core::retention::{Retention, RetentionPolicy, SECONDS_PER_DAY};

use super::input::{TimeExpression, TrackedInput};
use crate::catalog::Column;
use crate::catalog::ddl::Ttl;
use crate::connection::Server;
use crate::sql::list;
use crate::sql::names::substitute;
use crate::sql::types::Family;

/// A table's expiry rules, against the time that its changes are located by.
pub struct ExpiryRules<'a> {
    input: &'a TrackedInput,
    pub policy: &'a RetentionPolicy,
    pub time: Option<TimeExpression>,
    /// `time`, if it is a plain column.
    pub time_column: Option<&'a Column>,
    pub ttls: Vec<Ttl>,
    pub retention: Retention,
    retention_column: Option<&'a Column>,
}

/// In civil seconds of the rules' time. Each horizon is exclusive.
#[derive(Debug, Clone, Copy, Default)]
pub struct Horizons {
    pub unix_now: i64,
    pub now: i64,
    pub ttl: Option<i64>,
    /// Of the TTLs that the table had when it was last observed.
    pub previous_ttl: Option<i64>,
    pub declared: Option<i64>,
    pub retain: Option<i64>,
}

impl Horizons {
    /// Before it, rows go whether or not every reader has processed them.
    pub fn get_unconditional(&self) -> Option<i64> {
        self.ttl.max(self.declared)
    }
}

impl<'a> ExpiryRules<'a> {
    pub fn new(input: &'a TrackedInput, policy: &'a RetentionPolicy) -> Self {
        let retention_column = input.find_retention_column(policy);
        let time = input.time.clone().or(retention_column.map(TimeExpression::from));
        let time_column = input
            .table
            .columns
            .iter()
            .find(|column| time.as_ref().is_some_and(|time| time.is_column(column)));
        let ttls = input.list_ttls();
        let retention = policy.get_retention(!ttls.is_empty());
        Self { input, policy, time, time_column, ttls, retention, retention_column }
    }

    /// Whether it depends on the time column alone.
    pub fn is_aligned(&self, ttl: &Ttl) -> bool {
        self.time_column.is_some_and(|time| self.input.table.columns_in(&ttl.expression).eq([time]))
    }

    fn is_policy_aligned(&self) -> bool {
        self.time_column.is_some() && self.time_column == self.retention_column
    }

    /// SQL for the Unix time at which a row first expires by a rule that no horizon describes.
    pub fn build_unaligned_expiry(&self) -> Option<String> {
        let ttls =
            self.ttls.iter().filter(|ttl| !self.is_aligned(ttl)).map(|ttl| ttl.expression.clone());
        let periods =
            [self.policy.get_declared_period(), self.policy.retain_period].into_iter().flatten();
        let column = self.retention_column.filter(|_| !self.is_policy_aligned());
        let periods = periods.filter_map(|period| Some(build_addition(&column?.sql(), period)));
        let times = Vec::from_iter(
            ttls.chain(periods).map(|time| format!("toInt64(toDateTime64({time}, 0))")),
        );
        (!times.is_empty()).then(|| format!("arrayMin([{}])", list(times)))
    }

    /// Must follow the listing of the parts, so that it covers every loss that the listing shows.
    pub async fn fetch_horizons(
        &self,
        server: &Server,
        previous_ttls: &[Ttl],
        unix_now: i64,
    ) -> Result<Horizons> {
        let is_needed = self.retention == Retention::Limited || !previous_ttls.is_empty();
        let Some(column) = self.time_column.filter(|_| is_needed) else {
            return Ok(Horizons { unix_now, ..Horizons::default() });
        };
        let [current, previous] = [&self.ttls, previous_ttls].map(|ttls| {
            let searches = ttls
                .iter()
                .filter(|ttl| self.is_aligned(ttl))
                .map(|ttl| build_horizon_search(column, ttl));
            format!("[{}]", list(searches))
        });
        let now = format!("now({})", column.r#type.zone(&server.zone));
        let select = format!(
            "SELECT toInt64(now()), toInt64({now}) + timeZoneOffset({now}), {current}, {previous}"
        );
        let (unix_now, now, current, previous) =
            server.client.tuple::<(i64, i64, Vec<i64>, Vec<i64>)>(&select).await?;
        Ok(Horizons {
            unix_now,
            now,
            ttl: current.into_iter().max(),
            previous_ttl: previous.into_iter().max(),
            declared: self
                .policy
                .compute_declared_horizon(now)
                .filter(|_| self.is_policy_aligned()),
            retain: self.policy.compute_retain_horizon(now).filter(|_| self.is_policy_aligned()),
        })
    }
}

/// A binary search for the first time that `ttl` has not reached.
fn build_horizon_search(column: &Column, ttl: &Ttl) -> String {
    let (seconds_per_tick, bit_count) =
        if column.r#type.family() == Family::Date { (SECONDS_PER_DAY, 16) } else { (1, 32) };
    // A later time could wrap, and so look expired.
    let limit = format!("intDiv(toInt64(now()) + {}, {seconds_per_tick})", 366 * SECONDS_PER_DAY);
    let candidate = format!("least(__sw_expired + __sw_step, {limit})");
    let expiry = substitute(&ttl.expression, &column.name, &column.r#type.cast(&candidate));
    let steps = list((0..bit_count).rev().map(|bit| (1i64 << bit).to_string()));
    let last_expired = format!(
        "arrayFold((__sw_expired, __sw_step) -> toInt64(if(({expiry}) <= now(), {candidate}, __sw_expired)), [{steps}], toInt64(0))"
    );
    format!(
        "arrayMap(__sw_time -> {}, [{}])[1]",
        column.r#type.build_civil_seconds("__sw_time"),
        column.r#type.cast(&format!("{last_expired} + 1"))
    )
}

fn build_addition(time: &str, period: Span) -> String {
    let months = i64::from(period.get_years()) * 12 + i64::from(period.get_months());
    let days = i64::from(period.get_weeks()) * 7 + i64::from(period.get_days());
    let seconds = days * SECONDS_PER_DAY
        + i64::from(period.get_hours()) * 3600
        + period.get_minutes() * 60
        + period.get_seconds();
    format!("addSeconds(addMonths(toDateTime64({time}, 0), {months}), {seconds})")
}
