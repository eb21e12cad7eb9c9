//! What the project file says about how long each table keeps its rows.

use std::collections::HashMap;

use jiff::Span;

use super::{Retention, to_civil, to_seconds};

#[derive(Debug, Clone, Copy)]
pub enum DeclaredRetention {
    Forever,
    Period(Span),
}

#[derive(Debug, Clone, Default)]
pub struct RetentionPolicy {
    /// `retention` in `[tables.NAME]`.
    pub declared: Option<DeclaredRetention>,
    /// `time` in `[tables.NAME]`.
    pub time_column: Option<String>,
    /// `keep` of the table's `retain` job.
    pub retain_period: Option<Span>,
}

/// By the qualified name of the table, on one server.
pub type RetentionPolicies = HashMap<String, RetentionPolicy>;

/// Parses a positive length of time. `13m` is refused, because it could mean minutes or months.
pub fn parse_period(text: &str) -> Option<Span> {
    let text = text.trim();
    text.parse().ok().filter(|span: &Span| span.is_positive() && !text.ends_with(['m', 'M']))
}

impl RetentionPolicy {
    pub fn get_retention(&self, has_ttl: bool) -> Retention {
        match self.declared {
            Some(DeclaredRetention::Forever) => Retention::Forever,
            None if self.retain_period.is_none() && !has_ttl => Retention::Unknown,
            _ => Retention::Limited,
        }
    }

    pub fn get_declared_period(&self) -> Option<Span> {
        match self.declared {
            Some(DeclaredRetention::Period(period)) => Some(period),
            _ => None,
        }
    }

    /// The civil second before which the declared retention may have removed rows at `now`.
    pub fn compute_declared_horizon(&self, now: i64) -> Option<i64> {
        subtract_period(now, self.get_declared_period()?)
    }

    /// The civil second before which `retain` may drop partitions at `now`.
    pub fn compute_retain_horizon(&self, now: i64) -> Option<i64> {
        subtract_period(now, self.retain_period?)
    }
}

fn subtract_period(now: i64, period: Span) -> Option<i64> {
    Some(to_seconds(to_civil(now)?.saturating_sub(period)))
}
