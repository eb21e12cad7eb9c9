//! The SQL that runs in a writer's statement.
//!
//! Its functions have their owner's rights, so that a writer needs none. Setting a search path on each
//! call would cost nearly as much as the rest, so every name in them is qualified instead, operators too.

use super::capture::Capture;
use crate::catalog::{Column, differ, names};
use crate::sql::{list, literal};

/// The suffix of a trigger that never fires. It makes dropping a column that the functions name an
/// error then, and not at the next write.
pub const GUARD: &str = "c";
/// The suffix of the trigger that logs the old row of an update, if a logged column has changed.
const OLD_ROW: &str = "o";
const NOW: &str = "pg_catalog.now()";
/// The server ignores the value. Unlike `NULL`, a variable is no expression to set up.
const RETURN: &str = "RETURN NEW";
const EACH_STATEMENT: &str = "FOR EACH STATEMENT";
const EACH_ROW: &str = "FOR EACH ROW";

pub struct Trigger {
    suffix: &'static str,
    event: String,
    firing: String,
    body: String,
}

impl Trigger {
    pub fn is_for_rows(&self) -> bool {
        self.firing.starts_with(EACH_ROW)
    }

    fn function(&self, capture: &Capture) -> String {
        format!("{}_{}()", capture.log(), self.suffix)
    }

    pub fn statements(&self, capture: &Capture, table: &str) -> [String; 2] {
        let (Self { event, firing, .. }, name) = (self, trigger_name(capture, self.suffix));
        // The others fire even in a session that replays or restores; the guard is spared everywhere else.
        let sessions = if self.suffix == GUARD { "REPLICA" } else { "ALWAYS" };
        [
            format!(
                "CREATE OR REPLACE TRIGGER {name} AFTER {event} ON {table} {firing} EXECUTE FUNCTION {}",
                self.function(capture)
            ),
            format!("ALTER TABLE {table} ENABLE {sessions} TRIGGER {name}"),
        ]
    }
}

fn trigger_name(capture: &Capture, suffix: &str) -> String {
    format!("swath_{}_{suffix}", capture.name)
}

pub fn of(capture: &Capture) -> Vec<Trigger> {
    let Capture { source, logged, heeded, .. } = capture;
    let rebuild = format!("INSERT INTO _swath.rebuilds (job) VALUES ({})", literal(&capture.job));
    let trigger = |suffix, event: &str, firing: &str, body: &str| Trigger {
        suffix,
        event: event.to_owned(),
        firing: firing.to_owned(),
        body: format!("IF {} THEN {rebuild}; ELSE {body}; END IF", Fact::Renamed.call(capture)),
    };
    let when_changed = |columns| format!("{EACH_ROW} WHEN ({})", differ(columns, "OLD.", "NEW."));
    let [new, old] = ["NEW.", "OLD."].map(|row| capture.append(row, "", NOW));
    let mut triggers = vec![trigger("t", "TRUNCATE", EACH_STATEMENT, &rebuild)];
    if source.has_side_doors {
        let both = format!("{new}; IF {} THEN {old}; END IF", differ(logged, "OLD.", "NEW."));
        triggers.extend([
            trigger("i", "INSERT", EACH_ROW, &new),
            trigger("d", "DELETE", EACH_ROW, &old),
            trigger("u", "UPDATE", &when_changed(heeded), &both),
        ]);
        return triggers;
    }
    let with = |tables: &str| format!("REFERENCING {tables} {EACH_STATEMENT}");
    let update_of = |columns: &[Column]| match columns {
        [] => "UPDATE".to_owned(),
        _ => format!("UPDATE OF {}", names("", columns)),
    };
    // The server parses a condition anew for each statement, unless a list of columns rules it out.
    let rekeying = update_of(if source.has_rewriting_triggers { &[] } else { logged });
    triggers.extend([
        trigger("i", "INSERT", &with("NEW TABLE new_rows"), &capture.append_rows("new_rows", NOW)),
        trigger("d", "DELETE", &with("OLD TABLE old_rows"), &capture.append_rows("old_rows", NOW)),
        trigger("u", "UPDATE", &with("OLD TABLE old_rows NEW TABLE new_rows"), &updated(capture)),
        trigger(OLD_ROW, &rekeying, &when_changed(logged), &old),
        trigger(GUARD, &update_of(heeded), &format!("{EACH_STATEMENT} WHEN (false)"), "NULL"),
    ]);
    triggers
}

/// Appends a statement's new rows. If it changed the first in a way that matters, it is taken to
/// have changed them all: pairing each with its old row would cost more than the rest does.
fn updated(capture: &Capture) -> String {
    let several = "EXISTS (SELECT FROM new_rows OFFSET 1)";
    let first_differs = format!(
        "(SELECT {} FROM old_rows o, new_rows n LIMIT 1)",
        differ(&capture.heeded, "o.", "n.")
    );
    let all_if = |test: &str| capture.append("c.", &format!(" FROM new_rows c WHERE {test}"), NOW);
    let may_rekey = Fact::MayRekeyUnseen.call(capture);
    // With no unread column, comparing a lone row could only find that nothing changed, and costs more than logging it.
    let at_once = format!(
        "CASE WHEN {may_rekey} THEN false WHEN {} THEN NOT {several} ELSE {first_differs} END",
        Fact::AllRead.call(capture)
    );
    [
        all_if(&at_once),
        format!("IF FOUND THEN {RETURN}; END IF"),
        format!("IF {may_rekey} THEN {}", paired(capture, "o.", &capture.logged)),
        format!("ELSIF NOT {several} THEN {RETURN}; END IF"),
        all_if(&first_differs),
        format!("IF NOT FOUND THEN {}; END IF", paired(capture, "n.", &capture.heeded)),
    ]
    .join(";\n  ")
}

/// Appends one side of the rows in which any of the columns changed.
fn paired(capture: &Capture, side: &str, columns: &[Column]) -> String {
    let numbered = ["pg_catalog.row_number() OVER () AS swath_n".to_owned()];
    let selected = list(columns.iter().map(Column::sql).chain(numbered));
    // Pairing by position only spares work: a wrong pair would differ, and be logged. FULL JOIN
    // keeps a plan that was cached for one row from being a nested loop over a million.
    let from = format!(
        " FROM (SELECT {selected} FROM old_rows) o FULL JOIN (SELECT {selected} FROM new_rows) n \
         ON o.swath_n OPERATOR(pg_catalog.=) n.swath_n WHERE {}",
        differ(columns, "o.", "n.")
    );
    capture.append(side, &from, NOW)
}

/// What may have happened to the table since its triggers were made. Each has a function that claims to
/// be immutable, so that it runs only when the server plans anew, as any change to the table makes it.
#[derive(Clone, Copy)]
enum Fact {
    /// A column that the functions name has another name, which would fail the writer. Also true in a
    /// restored copy, where the table has another OID and a rename would go unseen.
    Renamed,
    /// It has no column but those whose changes matter.
    AllRead,
    /// A newer trigger may change a logged column that the statement does not name.
    MayRekeyUnseen,
}

impl Fact {
    fn name(self, capture: &Capture) -> String {
        let suffix = match self {
            Self::Renamed => "renamed",
            Self::AllRead => "read",
            Self::MayRekeyUnseen => "rekeys",
        };
        format!("{}_{suffix}", capture.log())
    }

    fn call(self, capture: &Capture) -> String {
        format!("{}('{}'::pg_catalog.oid)", self.name(capture), capture.source.oid)
    }

    fn test(self, capture: &Capture) -> String {
        let is_renamed = |column: &Column| {
            format!(
                "(pg_identify_object_as_address('pg_class'::regclass, $1, {})).object_names[3] IS DISTINCT FROM {} OR ",
                column.number,
                literal(&column.name)
            )
        };
        match self {
            Self::Renamed => String::from_iter(capture.heeded.iter().map(is_renamed)) + "false",
            Self::AllRead => format!(
                "SELECT count(*) = {} FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped",
                capture.heeded.len()
            ),
            // A transaction with an older snapshot would not see the trigger, and its plan outlives it.
            Self::MayRekeyUnseen => format!(
                "(current_setting('transaction_isolation') != 'read committed' OR {}) AND EXISTS \
                 (SELECT FROM pg_trigger WHERE tgrelid = $1 AND tgname = {} AND tgattr != '')",
                crate::catalog::has_rewriting_triggers("$1"),
                literal(&trigger_name(capture, OLD_ROW))
            ),
        }
    }
}

pub fn functions(capture: &Capture) -> Vec<String> {
    let facts = [Fact::Renamed, Fact::AllRead, Fact::MayRekeyUnseen].map(|fact| {
        format!(
            "CREATE OR REPLACE FUNCTION {}(oid) RETURNS boolean LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS {}",
            fact.name(capture),
            literal(&format!("BEGIN RETURN ({}) IS TRUE; END", fact.test(capture)))
        )
    });
    let own = of(capture).into_iter().flat_map(|trigger| {
        let function = trigger.function(capture);
        let body = format!("#variable_conflict use_column\nBEGIN {}; {RETURN}; END", trigger.body);
        [
            format!(
                "CREATE OR REPLACE FUNCTION {function} RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS {}",
                literal(&body)
            ),
            format!("REVOKE ALL ON FUNCTION {function} FROM PUBLIC"),
        ]
    });
    facts.into_iter().chain(own).collect()
}
