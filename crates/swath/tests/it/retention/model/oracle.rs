//! Every row that was inserted and not deleted, and what the jobs' definitions give for them.

use std::collections::BTreeMap;

/// How many days before an order its rate can be.
pub const WITHIN_DAYS: i64 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    Events,
    Rates,
    Orders,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Job {
    /// A rollup of `events`.
    Plain,
    /// A rollup of `events`, joined to `rates` by day and key.
    Joined,
    /// A snapshot of the same join.
    Archive,
    /// A fill of `orders` from `rates`, with a fallback of 1.
    Usd,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Row {
    /// In days before the episode began.
    pub age: i64,
    pub key: i64,
    pub value: i64,
    /// What the table has for `value` now. `None` if the row has expired.
    pub remaining: Option<i64>,
}

/// By age, and then by key or id.
pub type Values = BTreeMap<(i64, i64), i64>;

#[derive(Default)]
pub struct Oracle {
    /// By table and id.
    pub rows: BTreeMap<(Table, i64), Row>,
    /// By which every definition multiplies its result.
    pub factor: i64,
}

impl Table {
    pub fn get_name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Job {
    pub fn get_name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Oracle {
    pub fn list_rows(&self, table: Table) -> impl Iterator<Item = (i64, Row)> {
        self.rows
            .iter()
            .filter(move |((own, _), _)| *own == table)
            .map(|((_, id), row)| (*id, *row))
    }

    /// Over every row, or with `only_remaining` over what the tables have now.
    pub fn compute(&self, job: Job, only_remaining: bool) -> Values {
        let list_rows = |table| {
            let rows = self.list_rows(table);
            rows.filter_map(move |(id, row)| {
                Some((
                    id,
                    Row { value: if only_remaining { row.remaining? } else { row.value }, ..row },
                ))
            })
        };
        let find_rate = |row: Row, within: i64| {
            let rates = list_rows(Table::Rates).map(|(_, rate)| rate);
            let matches = rates
                .filter(|rate| rate.key == row.key && (0..=within).contains(&(rate.age - row.age)));
            matches.min_by_key(|rate| rate.age).map(|rate| rate.value)
        };
        let mut values = Values::new();
        for (id, row) in list_rows(if job == Job::Usd { Table::Orders } else { Table::Events }) {
            let (key, rate) = match job {
                Job::Plain => (row.key, Some(1)),
                Job::Joined => (row.key, find_rate(row, 0)),
                Job::Archive => (id, find_rate(row, 0).or(Some(0))),
                Job::Usd => (id, find_rate(row, WITHIN_DAYS).or(Some(1))),
            };
            if let Some(rate) = rate {
                *values.entry((row.age, key)).or_default() += row.value * rate * self.factor;
            }
        }
        values
    }
}
