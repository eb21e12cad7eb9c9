//! What the named expressions of a query are made from.

use super::dump::Node;
use super::time_flow::{JoinTerm, list_join_terms};

/// The starts of the aggregates that can give a time, in lower case. Combinators follow them.
const AGGREGATES: [&str; 13] = [
    "min",
    "max",
    "any",
    "argmin",
    "argmax",
    "first_value",
    "last_value",
    "avg",
    "median",
    "quantile",
    "group",
    "topk",
    "singlevalue",
];
const LOOKALIKES: [&str; 4] = ["minus", "minute", "min2", "max2"];

#[derive(Debug, Default)]
pub struct Aliases {
    all: Vec<Alias>,
    select_count: usize,
    pub join_terms: Vec<JoinTerm>,
}

#[derive(Debug)]
struct Alias {
    name: String,
    /// Which SELECT it is in.
    select_index: usize,
    expression: Trace,
}

/// The names and functions in an expression, outside its subqueries.
#[derive(Debug, Clone, Default)]
pub struct Trace {
    names: Vec<String>,
    pub functions: Vec<String>,
}

impl Aliases {
    pub fn add(&mut self, node: &Node, mut select_index: usize) {
        match (node.kind_and_name().0, node.alias()) {
            ("SelectQuery", _) => {
                self.select_count += 1;
                select_index = self.select_count;
            }
            ("TablesInSelectQuery", _) => {
                self.join_terms.extend(list_join_terms(node, select_index))
            }
            ("Function" | "Identifier", Some(name)) => self.all.push(Alias {
                name: name.to_owned(),
                select_index,
                expression: Trace::from_expression(node),
            }),
            _ => {}
        }
        node.children.iter().for_each(|child| self.add(child, select_index));
    }

    /// All that a column of the result may be computed from.
    pub fn trace_column(&self, name: &str) -> Trace {
        self.trace(&Trace { names: vec![name.to_owned()], functions: Vec::new() }, 0)
    }

    /// `expression`, which is in that SELECT, with every alias that it may read.
    pub fn trace(&self, expression: &Trace, select_index: usize) -> Trace {
        let (mut trace, mut pending) = (Trace::default(), vec![(expression, select_index)]);
        let mut unreached = Vec::from_iter(&self.all);
        while let Some((expression, select_index)) = pending.pop() {
            trace.names.extend(expression.names.iter().cloned());
            trace.functions.extend(expression.functions.iter().cloned());
            let reached =
                unreached.extract_if(.., |alias| expression.may_mean(select_index, alias));
            pending.extend(reached.map(|alias| (&alias.expression, alias.select_index)));
        }
        trace
    }
}

impl Trace {
    pub fn from_expression(node: &Node) -> Self {
        let mut trace = Self::default();
        trace.visit(node);
        trace
    }

    fn visit(&mut self, node: &Node) {
        match node.kind_and_name() {
            ("Subquery", _) => return,
            ("Identifier", name) => self.names.push(name.to_owned()),
            ("Function", name) => self.functions.push(name.to_owned()),
            _ => {}
        }
        node.children.iter().for_each(|child| self.visit(child));
    }

    /// Under any qualifier.
    pub fn reads_column(&self, column: &str) -> bool {
        self.names.iter().any(|name| {
            name == column || name.rsplit_once('.').is_some_and(|(_, last)| last == column)
        })
    }

    /// An aggregate that its value may have passed through. In doubt, it names one.
    pub fn find_aggregate(&self) -> Option<&str> {
        self.functions.iter().map(String::as_str).find(|function| is_aggregate(function))
    }

    /// A qualified name is a column of a table or subquery, never an alias beside it.
    fn may_mean(&self, select_index: usize, alias: &Alias) -> bool {
        self.names.iter().any(|name| match name.rsplit_once('.') {
            Some((_, column)) => column == alias.name && select_index != alias.select_index,
            None => *name == alias.name,
        })
    }
}

fn is_aggregate(function: &str) -> bool {
    let function = function.to_lowercase();
    AGGREGATES.iter().any(|start| function.starts_with(start)) && !LOOKALIKES.contains(&&*function)
}
