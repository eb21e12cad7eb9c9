//! Tests that a formula's inputs are small enough, in as little SQL as will do, since the server
//! analyzes a mutation again for each part.

use indexmap::{IndexMap, IndexSet};

use super::aliases::Aliases;
use crate::sql::types::{Family, Type};
use crate::sql::{all, list};

#[derive(Clone)]
pub struct Limit {
    input: String,
    kind: Type,
    most: f64,
}

impl Limit {
    pub fn new(input: &str, kind: &Type, most: f64) -> Self {
        Self { input: input.to_owned(), kind: kind.clone(), most }
    }

    /// A bound of another type would be scaled again for each row.
    fn bound(&self, sign: &str) -> String {
        let Self { kind, most, .. } = self;
        match kind.family() {
            Family::Decimal { precision, scale }
                if *most < 10f64.powi((precision - scale) as i32) - 1.0 =>
            {
                format!("CAST('{sign}{most:.0}', '{}')", kind.base)
            }
            _ => format!("{sign}{most:.0}"),
        }
    }
}

pub fn are_within<'a>(
    limits: impl IntoIterator<Item = &'a Limit>,
    aliases: Option<&Aliases>,
) -> String {
    let can_be_passed = |limit: &&Limit| limit.kind.capacity().is_some_and(|all| limit.most < all);
    let mut checks = IndexSet::new();
    let mut decimals = IndexMap::<_, IndexSet<_>>::new();
    for limit @ Limit { input, kind, .. } in limits.into_iter().filter(can_be_passed) {
        // `greatest` could hide a NaN or a NULL's neighbours.
        if kind.is_decimal() && !kind.nullable {
            let alike = decimals.entry((&kind.base, limit.bound(""))).or_default();
            alike.insert(format!("abs({input})"));
            continue;
        }
        let check = format!("({input} BETWEEN {} AND {})", limit.bound("-"), limit.bound(""));
        checks.insert(if kind.nullable { format!("ifNull({check}, 1)") } else { check });
    }
    let shared = decimals.into_iter().map(|((_, bound), sizes)| {
        let size = match sizes.len() {
            1 => list(sizes),
            _ => format!("greatest({})", list(sizes)),
        };
        format!("{} <= {bound}", aliases.map(|aliases| aliases.of(&size)).unwrap_or(size))
    });
    all(shared.chain(checks))
}
