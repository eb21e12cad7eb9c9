//! Cuts a partition into ranges of its primary key, at the boundaries that its index already has.

use serde::{Deserialize, Serialize};
use swath_core::Result;

use super::parts::index_of;
use super::{Table, describe};
use crate::connection::Server;
use crate::sql::types::{Family, Type};
use crate::sql::{all, identifier, lexer, list, literal};

/// A key's values, each as the hexadecimal form of its text, since strings need not be UTF-8.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Boundary(Vec<String>);

pub struct KeyRanges {
    index: String,
    /// Each key's expression, its name in the index, and its type.
    keys: Vec<(String, String, Type)>,
}

impl KeyRanges {
    /// Uses the key's leading columns, up to the first that has no total order.
    pub async fn of(server: &Server, table: &Table) -> Result<Self> {
        let index = index_of(table, "");
        let columns = describe(&server.client, &format!("SELECT * FROM {index}")).await?;
        let expressions = lexer::items(&table.primary_key);
        let in_index = columns.into_iter().rev().take(expressions.len()).rev();
        let keys = expressions
            .into_iter()
            .zip(in_index)
            .map(|(expression, (name, kind))| {
                (expression.trim_end_matches(" DESC").to_owned(), identifier(&name), kind)
            })
            .take_while(|(_, _, kind)| {
                !kind.nullable
                    && kind.family() != Family::Float
                    && !kind.base.contains("Nullable")
                    && !kind.base.contains("Float")
            })
            .collect();
        Ok(Self { index, keys })
    }

    /// The key at which about `rows` rows have gone by since `from`, or `None` if fewer are left.
    pub async fn next(
        &self,
        server: &Server,
        partition: &str,
        from: Option<&Boundary>,
        rows: u64,
    ) -> Result<Option<Boundary>> {
        if self.keys.is_empty() {
            return Ok(None);
        }
        let names: Vec<_> = self.keys.iter().map(|(_, name, _)| name.as_str()).collect();
        let order = names.join(", ");
        let in_partition = format!("startsWith(part_name, {})", literal(&format!("{partition}_")));
        let compare = |operator| from.map(|from| self.compare(&names, operator, from));
        let select = format!(
            "SELECT {} FROM (SELECT {order}, sum(rows_in_granule) OVER (ORDER BY {order} ROWS BETWEEN \
             UNBOUNDED PRECEDING AND 1 PRECEDING) AS __before FROM {} WHERE {}) WHERE {} ORDER BY {order} LIMIT 1",
            list(names.iter().map(|name| format!("hex(toString({name}))"))),
            self.index,
            all([in_partition, "rows_in_granule > 0".to_owned()].into_iter().chain(compare(">="))),
            all([format!("__before >= {rows}")].into_iter().chain(compare(">"))),
        );
        let next = server.client.tuples(&select).await?.pop().map(Boundary);
        // In a repeated daylight-saving hour, a later key can print as the same text.
        Ok(next.filter(|next| Some(next) != from))
    }

    /// A condition on the table's rows. Whatever the boundaries, consecutive ranges leave no gap.
    pub fn condition(&self, from: Option<&Boundary>, to: Option<&Boundary>) -> String {
        let keys: Vec<_> = self.keys.iter().map(|(expression, ..)| expression.as_str()).collect();
        let from = from.map(|from| self.compare(&keys, ">=", from));
        all(from.into_iter().chain(to.map(|to| self.compare(&keys, "<", to))))
    }

    /// Spelt out key by key, because the index is not used for a comparison of tuples.
    fn compare(&self, keys: &[&str], operator: &str, boundary: &Boundary) -> String {
        let strictly = operator.trim_end_matches('=');
        let values = self
            .keys
            .iter()
            .zip(&boundary.0)
            .map(|((.., kind), hex)| kind.cast(&format!("unhex({})", literal(hex))));
        let pairs: Vec<_> = keys.iter().zip(values).collect();
        let from_last = pairs.iter().rev().fold(None, |rest, (key, value)| match rest {
            None => Some(format!("({key}) {operator} {value}")),
            Some(rest) => {
                Some(format!("(({key}) {strictly} {value} OR ({key}) = {value} AND {rest})"))
            }
        });
        from_last.unwrap_or_else(|| "1".to_owned())
    }
}
