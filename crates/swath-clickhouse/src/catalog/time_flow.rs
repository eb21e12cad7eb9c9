//! How a query relates the times of its tables to each other and to its result.

use std::collections::BTreeSet;

use swath_core::retention::SECONDS_PER_DAY;

use super::aliases::{Aliases, Trace};
use super::dump::Node;

/// Functions that keep a time within its hour or its day, in lower case, with that length.
const ROUNDING_FUNCTIONS: [(&str, i64); 19] = [
    ("equals", 1),
    ("cast", SECONDS_PER_DAY),
    ("assumenotnull", 1),
    ("todatetime", 1),
    ("todatetime64", 1),
    ("tostartofsecond", 1),
    ("tostartofminute", 60),
    ("tostartoffiveminutes", 300),
    ("tostartoftenminutes", 600),
    ("tostartoffifteenminutes", 900),
    ("tostartofhour", 3600),
    ("tostartofday", SECONDS_PER_DAY),
    ("todate", SECONDS_PER_DAY),
    ("todate32", SECONDS_PER_DAY),
    ("date", SECONDS_PER_DAY),
    ("tostartofinterval", 1),
    ("tointervalsecond", SECONDS_PER_DAY),
    ("tointervalminute", SECONDS_PER_DAY),
    ("tointervalhour", SECONDS_PER_DAY),
];

/// One conjunct of a join's condition.
#[derive(Debug, Clone)]
pub struct JoinTerm {
    /// As the query names them: the joined tables, and for a first join those on its left.
    pub tables: Vec<String>,
    expression: Trace,
    /// It compares two columns, and not a column with a constant.
    is_comparison: bool,
    select_index: usize,
}

impl JoinTerm {
    /// What it reads, through aliases, if it compares columns.
    pub fn trace(&self, aliases: &Aliases) -> Option<Trace> {
        self.is_comparison.then(|| aliases.trace(&self.expression, self.select_index))
    }
}

impl Trace {
    /// The seconds to which it rounds a time. `None` if it can move one further.
    pub fn get_rounding(&self) -> Option<i64> {
        let lengths = self.functions.iter().map(|function| {
            ROUNDING_FUNCTIONS
                .iter()
                .find(|(name, _)| function.eq_ignore_ascii_case(name))
                .map(|known| known.1)
        });
        lengths.collect::<Option<BTreeSet<_>>>().map(|lengths| lengths.last().copied().unwrap_or(1))
    }
}

/// The terms of the joins directly under `tables`, a `TablesInSelectQuery` node.
pub fn list_join_terms(tables: &Node, select_index: usize) -> Vec<JoinTerm> {
    let mut terms = Vec::new();
    for (index, element) in tables.children.iter().enumerate() {
        let find_child =
            |kind| element.children.iter().find(|child| child.kind_and_name().0 == kind);
        let Some(condition) = find_child("TableJoin").and_then(|join| join.children.first()) else {
            continue;
        };
        let sides = find_child("TableExpression")
            .into_iter()
            .chain(tables.children.first().filter(|_| index == 1));
        let names = Vec::from_iter(sides.flat_map(list_table_names));
        let is_using = condition.kind_and_name().0 == "ExpressionList";
        for conjunct in list_conjuncts(condition) {
            let expression = Trace::from_expression(conjunct);
            let is_comparison = is_using || count_identifiers(conjunct) >= 2;
            terms.push(JoinTerm { tables: names.clone(), expression, is_comparison, select_index });
        }
    }
    terms
}

fn list_conjuncts(node: &Node) -> Vec<&Node> {
    match node.kind_and_name() {
        ("ExpressionList", _) | ("Function", "and") => {
            node.children.iter().flat_map(list_conjuncts).collect()
        }
        _ => vec![node],
    }
}

fn list_table_names(node: &Node) -> Vec<String> {
    match node.kind_and_name() {
        ("TableIdentifier", name) => vec![name.to_owned()],
        _ => node.children.iter().flat_map(list_table_names).collect(),
    }
}

fn count_identifiers(node: &Node) -> usize {
    usize::from(node.kind_and_name().0 == "Identifier")
        + node.children.iter().map(count_identifiers).sum::<usize>()
}
