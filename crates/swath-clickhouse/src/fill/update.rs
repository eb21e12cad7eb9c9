//! Writing by a mutation of only the set columns.
//!
//! A mutation cannot join, so the rows' keys are first resolved into a `Join` table, which the
//! mutation reads with `joinGet`. A row whose key is not there is left as it is.

use swath_core::Result;
use swath_core::project::fill::FillSpec;

use super::Fill;
use super::aliases::Aliases;
use super::formula::{Computed, Formula, Looked, Source, value_column};
use super::join_table::{join_keys, join_table, named};
use super::resolve::Scope;
use super::target::Target;
use super::timeline::Timeline;
use crate::catalog::{Column, TableName};
use crate::connection::Client;
use crate::sql::names::names;
use crate::sql::{all, identifier, list, literal};
use crate::state::{mutations, scratch};

const MANY_PARTITIONS: usize = 10;

/// Which rows a mutation is for.
pub enum Rows {
    /// Every pending row with a match. The table has their keys, resolved and counted.
    Pending(TableName),
    /// Likewise, with the values staged already.
    PendingOn(Timeline),
    /// Only those that differ, which spares the parts that have none.
    Differing,
}

impl Rows {
    fn source(&self) -> Source {
        match self {
            Self::Pending(_) | Self::PendingOn(_) => Source::FirstTry,
            Self::Differing => Source::Staged,
        }
    }
}

/// SQL for whether a row has a match, and for each of its values. `shared` may name what they repeat.
fn probes(
    scope: &Scope,
    rows: &Rows,
    staged: &TableName,
    shared: impl Fn(&str) -> String,
) -> (String, Vec<String>) {
    let fill = scope.fill;
    let columns = (0..fill.values.len()).map(value_column);
    if let Rows::PendingOn(timeline) = rows {
        let point = shared(&timeline.point);
        let values = columns.map(|column| timeline.get(&column, &point)).collect();
        return (point, values);
    }
    let keys = join_keys(&scope.matched_columns(), |column| match rows {
        Rows::Differing => column.sql(),
        _ => scope.coarsened(column),
    });
    let get = |function: &str, column: &str| {
        let table = literal(&staged.to_string());
        format!("{function}({table}, {}, {})", literal(column), keys.join(", "))
    };
    let mut values: Vec<_> = columns.map(|column| get("joinGet", &column)).collect();
    // One probe serves for both the match and a value, where NULL can only mean "no match".
    let witness =
        fill.values.iter().position(|value| value.r#type.is_number() && !value.r#type.nullable);
    let is_matched = match witness {
        _ if fill.tiers.is_empty() => "1".to_owned(),
        Some(at) => {
            let probe = get("joinGetOrNull", &value_column(at));
            values[at] = format!("assumeNotNull({probe})");
            format!("isNotNull({probe})")
        }
        None => format!("{} != 0", get("joinGet", "__sw_tier")),
    };
    (is_matched, values)
}

/// Gives `expression` the SQL for each value. A user's lambda would hide an alias, and its parameters
/// would take the place of a probe's keys, so there the probes stay outside and are passed in.
fn reading(
    fill: &Fill,
    probes: &[String],
    shared: impl Fn(&str) -> String,
    expression: impl FnOnce(&dyn Fn(usize) -> String) -> String,
) -> String {
    if probes.is_empty() || !fill.formulas.iter().any(Formula::has_lambda) {
        return expression(&|at| shared(&probes[at]));
    }
    let parameters = list((0..probes.len()).map(value_column));
    let arguments = list(probes.iter().map(|probe| format!("[{probe}]")));
    format!("arrayMap(({parameters}) -> {}, {arguments})[1]", expression(&value_column))
}

/// SQL for whether a row is the job's to write, and has a match.
fn is_chosen(scope: &Scope, rows: &Rows, is_matched: String) -> String {
    let Fill { target, pending_term, .. } = scope.fill;
    // Later conditions are tested on a filtered copy of their columns, which costs more than arrays do.
    let mut chosen = vec![target.owned.clone(), scope.is_wanted("_partition_id", pending_term)];
    chosen.insert(if matches!(rows, Rows::PendingOn(_)) { 0 } else { chosen.len() }, is_matched);
    all(chosen)
}

/// The statement that fills `staged`, if one is needed, and the mutation.
pub fn statements(
    scope: &Scope,
    rows: &Rows,
    staged: &TableName,
    id: &str,
) -> (Option<String>, String) {
    let fill = scope.fill;
    // The server tests a mutation's condition twice, once to see which parts it touches. So it only
    // places the rows, unless the point is to touch as few as possible.
    let reach = match rows {
        Rows::Pending(_) => vec![mutations::tag(id), place(scope)],
        // The id is no partition's, and tags the mutation more cheaply there than on its own.
        Rows::PendingOn(timeline) => {
            let partitions = scope.extents.keys().map(String::as_str).chain([id]);
            vec![timeline.is_there_for(partitions), scope.range.clone()]
        }
        Rows::Differing => {
            let (is_matched, values) = probes(scope, rows, staged, str::to_owned);
            let differs = reading(fill, &values, str::to_owned, |value| {
                scope.differs(&scope.computed(value, "1", rows.source()).values)
            });
            vec![mutations::tag(id), place(scope), is_chosen(scope, rows, is_matched), differs]
        }
    };
    let assignments = list((0..fill.formulas.len()).map(|at| assignment(scope, rows, staged, at)));

    let alive =
        fill.table().engine.is_deleted().map(|column| format!("{} = 0", identifier(column)));
    let condition = all(reach.into_iter().chain(alive));

    // One command for all partitions: the server analyzes each command once for every part.
    let partitions = || scope.extents.keys().map(|id| format!(" IN PARTITION ID {}", literal(id)));
    let lone_partition: String = partitions().filter(|_| scope.extents.len() == 1).collect();
    let follow_ups = missed_by_server(&fill.target, &fill.spec).into_iter().flat_map(|column| {
        partitions().map(move |partition| format!("MATERIALIZE COLUMN {}{partition}", column.sql()))
    });
    let commands = list(
        [format!("UPDATE {assignments}{lone_partition} WHERE {condition}")]
            .into_iter()
            .chain(follow_ups),
    );
    (staging(scope, rows, staged), format!("ALTER TABLE {} {commands}", fill.table().name.sql()))
}

/// The server analyzes a mutation again for each part, so many partitions are named in one string.
fn place(scope: &Scope) -> String {
    if scope.extents.len() < MANY_PARTITIONS {
        return scope.place();
    }
    let ids = String::from_iter(scope.extents.keys().map(|id| format!(",{id},")));
    let named = format!("position({}, concat(',', _partition_id, ',')) > 0", literal(&ids));
    all([named, scope.range.clone()])
}

fn assignment(scope: &Scope, rows: &Rows, staged: &TableName, at: usize) -> String {
    let (formulas, aliases) = (&scope.fill.formulas, Aliases::new());
    let shared = |piece: &str| aliases.of(piece);
    let (is_matched, values) = probes(scope, rows, staged, shared);
    let matched = match rows {
        Rows::Differing => "1".to_owned(),
        _ => aliases.of(&is_chosen(scope, rows, is_matched)),
    };
    let new = reading(scope.fill, &values, shared, |value| {
        let (peak, source, aliases) = (scope.peak(), rows.source(), Some(&aliases));
        let looked = Looked { value, peak, matched: &matched, source, aliases };
        Computed::new(formulas, &looked).values.swap_remove(at)
    });
    format!("{} = {}", formulas[at].column.sql(), aliases.defined_in(new))
}

fn staging(scope: &Scope, rows: &Rows, staged: &TableName) -> Option<String> {
    let source = match rows {
        _ if scope.fill.tiers.is_empty() => return None,
        Rows::PendingOn(_) => return None,
        Rows::Pending(resolved) => {
            format!("{} WHERE {} AND __sw_pending > 0", resolved.sql(), scope.is_matched())
        }
        Rows::Differing => {
            let wanted = scope.is_wanted("_partition_id", &scope.fill.target.pending);
            format!("({}) WHERE __sw_write", scope.judged_rows(&wanted))
        }
    };
    let keys = join_keys(&scope.matched_columns(), Column::sql);
    let (keys, names) = named(&keys);
    let renamed =
        (0..scope.fill.values.len()).map(|at| format!("__sw_value{at} AS {}", value_column(at)));
    let distinct = match rows {
        Rows::Differing => format!(" LIMIT 1 BY {names}"),
        _ => String::new(),
    };
    let select = format!(
        "SELECT {} FROM (SELECT {} FROM {source} AND {}{distinct})",
        list([format!("{names}, __sw_tier")].into_iter().chain(renamed)),
        list([format!("{keys}, __sw_tier")].into_iter().chain(scope.typed_values())),
        scope.is_within_peak(),
    );
    Some(join_table(staged, &names, &select))
}

/// A mutation recomputes a materialized column that reads a set column, but not one that reads
/// that one in turn.
pub fn missed_by_server<'a>(target: &'a Target, spec: &FillSpec) -> Vec<&'a Column> {
    let following = target.table.computed_from(&spec.set.keys().cloned().collect());
    let is_indirect = |column: &Column| {
        names(&column.default_expression)
            .iter()
            .any(|name| following.iter().any(|c| c.name == *name))
    };
    following
        .iter()
        .copied()
        .filter(|column| column.is_materialized() && is_indirect(column))
        .collect()
}

/// `check` is awaited between staging the values and writing them.
pub async fn write(
    client: &Client,
    scope: &Scope<'_>,
    rows: &Rows,
    (staged, check): (&TableName, impl Future<Output = Result<()>>),
    id: &str,
) -> Result<()> {
    let (staging, alter) = statements(scope, rows, staged, id);
    if let Some(staging) = &staging {
        client.execute(staging).await?;
    }
    check.await?;
    let alone = scope.fill.mutating.lock().await;
    mutations::apply(client, &scope.fill.table().name, id, &alter).await?;
    drop(alone);
    match rows {
        Rows::PendingOn(timeline) => scratch::ensure_kept(client, &timeline.answers, 1).await,
        _ if staging.is_some() => scratch::ensure_kept(client, staged, 1).await,
        _ => Ok(()),
    }
}

/// Mutations apply in order, so when an empty one has ended, all earlier ones have.
pub async fn wait_for_earlier(fill: &Fill) -> Result<()> {
    let (table, column, id) =
        (&fill.table().name, fill.formulas[0].column.sql(), mutations::write_id());
    let alter = format!(
        "ALTER TABLE {} UPDATE {column} = {column} WHERE NOT ({})",
        table.sql(),
        mutations::tag(&id)
    );
    mutations::apply(&fill.station.client, table, &id, &alter).await
}
