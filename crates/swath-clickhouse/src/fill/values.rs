//! The lookups' columns that `set` reads, each in one type that holds every tier's values.

use std::collections::BTreeSet;

use swath_core::project::fill::FillSpec;
use swath_core::{Error, Result};

use super::lookup::Lookup;
use super::target::Target;
use crate::catalog::describe;
use crate::connection::Client;
use crate::sql::names::names;
use crate::sql::types::{Family, Type};
use crate::sql::{identifier, list};

/// The digits after the point that a float keeps when another tier's value is a decimal.
const FLOAT_SCALE: u32 = 14;

pub struct Value {
    pub name: String,
    pub r#type: Type,
}

/// Also tells each tier how to give the values.
pub async fn unify(
    client: &Client,
    target: &Target,
    spec: &FillSpec,
    tiers: &mut [Lookup],
) -> Result<Vec<Value>> {
    let mentioned: BTreeSet<_> = spec.set.values().flat_map(|sql| names(sql)).collect();
    let mut values = Vec::new();
    for name in mentioned {
        let Some(offering) = tiers.iter().find(|tier| tier.offered.contains_key(&name)) else {
            if target.written.contains(&name) {
                return Err(Error::failed(format!(
                    "`set` reads `{name}`, which this job changes, so filling a row twice would give another \
                     result; repeat the expression, or keep the input in a column of its own"
                )));
            }
            continue;
        };
        if target.table.find(&name).is_some() && !spec.set.contains_key(&name) {
            return Err(Error::failed(format!(
                "`set` reads `{name}`, which both the table and tier `{}` have; rename it in the lookup",
                offering.name
            )));
        }
        let own_type = |tier: &Lookup| {
            let missing = || {
                format!(
                    "`set` reads `{name}`, but the lookup of tier `{}` has no such column",
                    tier.name
                )
            };
            tier.offered.get(&name).cloned().ok_or_else(|| Error::failed(missing()))
        };
        let types: Vec<_> = tiers.iter().map(own_type).collect::<Result<_>>()?;
        let shared = shared_type(client, &name, &types).await?;
        for (tier, own) in tiers.iter_mut().zip(types) {
            // Through text, a float becomes the decimal that was written, not its binary neighbour.
            let through_text = own.family() == Family::Float && shared.is_decimal();
            let value = if through_text {
                format!("toString({})", identifier(&name))
            } else {
                identifier(&name)
            };
            tier.values.push((shared.cast(&value), shared.clone()));
        }
        values.push(Value { name, r#type: shared });
    }
    Ok(values)
}

async fn shared_type(client: &Client, name: &str, types: &[Type]) -> Result<Type> {
    let nullable = types.iter().any(|kind| kind.nullable);
    let base = if types.iter().all(|kind| kind.base == types[0].base) {
        types[0].base.clone()
    } else if types.iter().any(Type::is_decimal) && types.iter().all(Type::is_number) {
        shared_decimal(types)
    } else {
        let samples = list(types.iter().map(Type::placeholder));
        let described = describe(client, &format!("SELECT [{samples}][1]")).await.map_err(|_| {
            let types = list(types.iter().map(Type::to_string));
            Error::failed(format!("the tiers give `{name}` as {types}, which no one type holds; convert it in the lookups"))
        })?;
        described.into_values().map(|kind| kind.base).collect()
    };
    Ok(Type { base, nullable })
}

/// The server's own choice would keep 38 digits and overflow on the rest.
fn shared_decimal(types: &[Type]) -> String {
    let digits = types.iter().map(|kind| match kind.family() {
        Family::Decimal { precision, scale } => (precision - scale, scale),
        Family::Integer { bits, .. } => (bits * 3 / 10 + 1, 0),
        _ => (38 - FLOAT_SCALE, FLOAT_SCALE),
    });
    let (whole, scale) = digits.fold((0, 0), |a, b| (a.0.max(b.0), a.1.max(b.1)));
    format!("Decimal({}, {scale})", (whole + scale).min(76))
}
