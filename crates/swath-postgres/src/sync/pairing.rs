//! Which of a key's old rows each of its new rows replaces, and so takes the target's other columns from.

use super::SyncJob;
use crate::catalog::{Column, names};
use crate::sql::list;

/// A full join of the new rows `n` and the old rows `o`. `swath_n` is NULL on a side that has none.
pub struct Join {
    /// A `WITH` clause that it needs, or nothing.
    pub with: String,
    pub from: String,
}

/// `sides` are SELECTs of the new rows and of the old.
pub fn join(job: &SyncJob, sides: [String; 2]) -> Join {
    let gives = |name: &String| job.query.gives(name);
    match job.target.unique_keys.iter().find(|unique| unique.iter().all(gives)) {
        Some(unique) => by_unique_key(job, unique, sides),
        None => by_values(job, sides),
    }
}

/// A partitioned table's unique keys must hold its partition key, but a row that moves is the same row.
fn by_unique_key(job: &SyncJob, unique: &[String], sides: [String; 2]) -> Join {
    let others = job.columns.iter().filter(|c| unique.contains(&c.name) && !job.key.contains(c));
    let (moving, fixed): (Vec<_>, Vec<_>) =
        others.partition(|column| job.target.partition_key.contains(&column.name));
    let identity = |side: &str| {
        // Arrays take NULLs for equal, and can still be hashed.
        let comparable = |column: &&Column| match column.is_nullable {
            true => format!("ARRAY[{side}{}]", column.sql()),
            false => format!("{side}{}", column.sql()),
        };
        list([names(side, &job.key)].into_iter().chain(fixed.iter().map(comparable)))
    };
    let order = match moving.is_empty() {
        true => String::new(),
        false => format!(" ORDER BY {}", names("", moving)),
    };
    Join { with: String::new(), from: numbered(sides, identity, &order) }
}

/// With nothing to tell them apart by, a key's several rows are each known by all their values.
fn by_values(job: &SyncJob, [new, old]: [String; 2]) -> Join {
    let (key, all) = (names("", &job.key), names("", &job.columns));
    let several = ["new", "old"]
        .map(|side| format!("SELECT {key} FROM swath_{side} GROUP BY {key} HAVING count(*) > 1"));
    let with = format!(
        "WITH swath_new AS ({new}), swath_old AS ({old}), swath_several AS ({})",
        several.join(" UNION ")
    );
    let sides = ["new", "old"].map(|side| {
        format!(
            "SELECT s.*, CASE WHEN swath_is_several THEN ROW({all})::text ELSE '' END COLLATE \"C\" AS swath_values \
             FROM (SELECT *, true AS swath_is_several FROM swath_several) m RIGHT JOIN swath_{side} s USING ({key})"
        )
    });
    let identity = |side: &str| format!("{}, {side}swath_values", names(side, &job.key));
    Join { with, from: numbered(sides, identity, "") }
}

fn numbered(sides: [String; 2], identity: impl Fn(&str) -> String, order: &str) -> String {
    let [new, old] = sides.map(|rows| {
        format!(
            "(SELECT *, row_number() OVER (PARTITION BY {}{order}) AS swath_n FROM ({rows}) side)",
            identity("")
        )
    });
    format!(
        "{new} n FULL JOIN {old} o ON ({}, n.swath_n) = ({}, o.swath_n)",
        identity("n."),
        identity("o.")
    )
}
