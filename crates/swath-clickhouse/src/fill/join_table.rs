//! `Join` tables, which are how a mutation looks something up by key.

use crate::catalog::{Column, TableName};
use crate::sql::list;
use crate::sql::types::Type;

/// A NULL is a key like any other here, because a later tier may not match on that column.
pub fn join_keys(columns: &[&Column], value: impl Fn(&Column) -> String) -> Vec<String> {
    let key = |column: &Column| {
        let (name, plain) = (value(column), Type { nullable: false, ..column.r#type.clone() });
        if column.r#type.nullable {
            vec![
                format!("CAST(isNull({name}), 'UInt8')"),
                plain.cast(&format!("ifNull({name}, {})", plain.default_value())),
            ]
        } else {
            vec![plain.cast(&name)]
        }
    };
    let keys: Vec<_> = columns.iter().copied().flat_map(key).collect();
    if keys.is_empty() { vec!["materialize(toUInt8(0))".to_owned()] } else { keys }
}

/// The keys as columns of a SELECT, and the names that they have there.
pub fn named(keys: &[String]) -> (String, String) {
    let names = || (0..keys.len()).map(|at| format!("__sw_key{at}"));
    (list(keys.iter().zip(names()).map(|(key, name)| format!("{key} AS {name}"))), list(names()))
}

/// Not kept across a restart: a mutation that then finds it empty matches nothing, and ends.
pub fn join_table(name: &TableName, keys: &str, select: &str) -> String {
    let name = name.sql();
    format!(
        "CREATE TABLE {name} ENGINE = Join(ANY, LEFT, {keys}) SETTINGS persistent = 0 AS {select}"
    )
}
