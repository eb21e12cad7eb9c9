//! What an application, a cron job or an operator does between runs. An operation that does not
//! apply just now returns `None`, and otherwise its name.

use super::episode::{Activity, Episode, RETENTION_DAYS, Retention};
use super::oracle::{Job, Row, Table, WITHIN_DAYS};
use super::server::{DAY_COUNT, Engine};

type Operation = fn(&mut Episode, Table) -> Option<&'static str>;

const ORDINARY: [Operation; 7] = [insert, insert, correct, delete_by_key, merge, expire, expire];
const EXTRAORDINARY: [Operation; 14] = [
    delete_day,
    delete_before,
    change_ttl,
    change_ttl,
    drop_rows,
    replace_partition,
    detach_or_attach,
    exchange,
    lose_state,
    rename_jobs,
    change_definition,
    restate,
    edit_output,
    drop_output,
];

impl Episode {
    pub fn apply_operation(&mut self) -> Option<&'static str> {
        let operations: &[Operation] =
            if self.is_ordinary || self.random.u8(..5) < 2 { &ORDINARY } else { &EXTRAORDINARY };
        let tables = Vec::from_iter(self.server.list_inputs().iter().chain([&Table::Orders]));
        let table = *self.random.choice(tables)?;
        self.random.choice(operations)?(self, table)
    }

    fn is_clickhouse(&self) -> bool {
        self.server.get_engine() == Engine::ClickHouse
    }

    fn claim_days(
        &mut self,
        table: Table,
        ages: impl IntoIterator<Item = i64> + Clone,
        activity: Activity,
    ) -> Option<()> {
        let is_free = ages
            .clone()
            .into_iter()
            .all(|age| self.activity.get(&(table, age)).is_none_or(|known| *known == activity));
        is_free.then(|| self.activity.extend(ages.into_iter().map(|age| ((table, age), activity))))
    }

    /// A day on which a new or changed value lasts until the next run.
    fn claim_change(&mut self, table: Table, age: i64) -> Option<()> {
        let ttl =
            self.ttls.iter().filter(|((own, _), _)| *own == table).map(|(_, days)| *days).min();
        let limit = if self.is_ordinary && self.retention != Retention::Unknown {
            Some(RETENTION_DAYS - WITHIN_DAYS - 2)
        } else {
            ttl
        };
        let is_detached = self.detached.contains(&(table, self.server.get_partition(age)));
        (limit.is_none_or(|limit| age < limit - 1) && !is_detached).then_some(())?;
        self.claim_days(table, [age], Activity::Changed)
    }

    fn choose_row(&mut self, table: Table) -> Option<(i64, Row)> {
        let rows =
            Vec::from_iter(self.oracle.list_rows(table).filter(|(_, row)| row.remaining.is_some()));
        self.random.choice(rows)
    }

    fn claim_partition(&mut self, table: Table, age: i64) -> Option<i64> {
        let partition = self.server.get_partition(age);
        let ages = Vec::from_iter(
            (0..DAY_COUNT).filter(|age| self.server.get_partition(*age) == partition),
        );
        (table != Table::Orders).then_some(())?;
        self.claim_days(table, ages, Activity::Lost).map(|()| partition)
    }

    /// Whether a row of that age that goes for no visible reason was deleted. `None` if nothing says.
    fn is_deletion(&self, age: i64) -> Option<bool> {
        match self.retention {
            Retention::Forever => Some(true),
            Retention::Declared | Retention::Retain if age > RETENTION_DAYS + 1 => Some(false),
            _ => (age < self.shortest_ttl - 1).then_some(true),
        }
    }

    fn build_delete(&mut self, table: Table, condition: &str) -> String {
        match self.is_clickhouse() && self.random.bool() {
            true => format!("ALTER TABLE {} DELETE WHERE {condition}", table.get_name()),
            false => format!("DELETE FROM {} WHERE {condition}", table.get_name()),
        }
    }

    /// With an unknown retention, the next run must keep what the rows gave. After that, nobody can tell.
    fn run_after_ambiguous_loss(&mut self, ages: impl Iterator<Item = i64>) {
        self.run_and_check();
        let reached = Vec::from_iter(ages.flat_map(|age| age - WITHIN_DAYS..=age));
        self.waived.extend(
            self.server.list_jobs().iter().flat_map(|job| reached.iter().map(|age| (*job, *age))),
        );
    }
}

fn insert(episode: &mut Episode, table: Table) -> Option<&'static str> {
    let mut ages = Vec::from_iter(
        (0..3).map(|_| episode.random.i64(0..DAY_COUNT).min(episode.random.i64(0..DAY_COUNT * 2))),
    );
    ages.retain(|age| episode.claim_change(table, *age).is_some());
    episode.insert_rows(table, &ages);
    ages.first().map(|_| "insert")
}

fn correct(episode: &mut Episode, table: Table) -> Option<&'static str> {
    let (id, row) = episode.choose_row(table)?;
    episode.claim_change(table, row.age)?;
    let value = episode.random.i64(2..1000);
    episode.oracle.rows.insert((table, id), Row { value, remaining: Some(value), ..row });
    episode.execute(
        &episode.server.build_update(&table.get_name(), &format!("v = {value} WHERE id = {id}")),
    );
    Some("correct")
}

fn delete_by_key(episode: &mut Episode, table: Table) -> Option<&'static str> {
    let (id, row) = episode.choose_row(table)?;
    // PostgreSQL does not show the statement.
    let is_deletion = if episode.is_clickhouse() || table == Table::Orders {
        true
    } else {
        episode.is_deletion(row.age)?
    };
    is_deletion.then_some(())?;
    episode.claim_change(table, row.age)?;
    let delete = episode.build_delete(table, &format!("id = {id}"));
    episode.execute(&delete);
    episode.observe_losses(table, true);
    episode.foreign_ids.remove(&id);
    Some("delete by key")
}

fn merge(episode: &mut Episode, table: Table) -> Option<&'static str> {
    let statement =
        if episode.is_clickhouse() { "OPTIMIZE TABLE {} FINAL" } else { "CREATE INDEX ON {} (k)" };
    episode.execute(&statement.replace("{}", &table.get_name()));
    episode.observe_losses(table, false);
    Some("merge")
}

/// What a steady TTL or a cron job does to one partition.
fn expire(episode: &mut Episode, table: Table) -> Option<&'static str> {
    let (_, row) = episode
        .choose_row(table)
        .filter(|(_, row)| table != Table::Orders && row.age > RETENTION_DAYS + 1)?;
    let statement = match episode.retention {
        Retention::Declared => {
            episode.claim_days(table, row.age..DAY_COUNT, Activity::Lost)?;
            episode.build_delete(table, &format!("ts < {}", episode.server.build_time(row.age, 24)))
        }
        _ if episode.ttls.contains_key(&(table, false)) => {
            episode.claim_days(table, episode.shortest_ttl - 1..DAY_COUNT, Activity::Lost)?;
            format!(
                "ALTER TABLE {} MATERIALIZE TTL IN PARTITION {}",
                table.get_name(),
                episode.server.get_partition(row.age)
            )
        }
        _ => return None,
    };
    episode.execute(&statement);
    episode.observe_losses(table, false);
    Some("expire")
}

fn delete_day(episode: &mut Episode, table: Table) -> Option<&'static str> {
    let (_, row) = episode.choose_row(table).filter(|_| table != Table::Orders)?;
    let is_deletion = episode.is_deletion(row.age)?;
    episode.claim_days(
        table,
        [row.age],
        if is_deletion { Activity::Changed } else { Activity::Lost },
    )?;
    let [first, end] = [0, 24].map(|hour| episode.server.build_time(row.age, hour));
    let delete = episode.build_delete(table, &format!("ts >= {first} AND ts < {end}"));
    episode.execute(&delete);
    episode.observe_losses(table, is_deletion);
    Some("delete one day")
}

/// A cron job that the project does not declare.
fn delete_before(episode: &mut Episode, table: Table) -> Option<&'static str> {
    let age = episode.random.i64(RETENTION_DAYS..DAY_COUNT);
    (episode.retention == Retention::Unknown && episode.ttls.is_empty() && table != Table::Orders)
        .then_some(())?;
    episode.claim_days(table, age..DAY_COUNT, Activity::Lost)?;
    let delete =
        episode.build_delete(table, &format!("ts < {}", episode.server.build_time(age, 24)));
    episode.execute(&delete);
    episode.observe_losses(table, false);
    episode.run_after_ambiguous_loss(age..DAY_COUNT);
    Some("delete before a time")
}

/// Adds, shortens, lengthens or removes the TTL of the rows, or of a column of `events`.
fn change_ttl(episode: &mut Episode, table: Table) -> Option<&'static str> {
    (episode.is_clickhouse() && table != Table::Orders && episode.retention != Retention::Forever)
        .then_some(())?;
    let (is_column, days) =
        (table == Table::Events && episode.random.bool(), episode.random.i64(12..DAY_COUNT));
    let is_removal = episode.ttls.contains_key(&(table, is_column)) && episode.random.bool();
    let shortest = episode.shortest_ttl.min(days);
    episode.claim_days(table, shortest - 1..DAY_COUNT, Activity::Lost)?;
    let command = match (is_removal, is_column) {
        (true, true) => "MODIFY COLUMN v REMOVE TTL".to_owned(),
        (true, false) => "REMOVE TTL".to_owned(),
        (false, true) => format!("MODIFY COLUMN v Int64 TTL ts + INTERVAL {days} DAY"),
        (false, false) => format!("MODIFY TTL ts + INTERVAL {days} DAY"),
    };
    episode.execute(&format!("ALTER TABLE {} {command}", table.get_name()));
    episode.ttls.remove(&(table, is_column));
    episode.ttls.extend((!is_removal).then_some(((table, is_column), days)));
    episode.shortest_ttl = shortest;
    episode.observe_losses(table, false);
    Some(if is_removal {
        "remove a TTL"
    } else if is_column {
        "set a column TTL"
    } else {
        "set a TTL"
    })
}

fn drop_rows(episode: &mut Episode, table: Table) -> Option<&'static str> {
    let (id, row) = episode.choose_row(table)?;
    let (partition, name) = (episode.claim_partition(table, row.age)?, table.get_name());
    if !episode.is_clickhouse() {
        let ages = Vec::from_iter(
            (0..DAY_COUNT).filter(|age| episode.server.get_partition(*age) == partition),
        );
        let is_deletion = episode
            .is_deletion(ages[0])
            .filter(|first| episode.is_deletion(ages[ages.len() - 1]) == Some(*first))?;
        episode.execute(&format!("TRUNCATE rates_{partition}"));
        episode.observe_losses(table, is_deletion);
        return Some("drop a partition");
    }
    let is_part = episode.random.bool();
    let part = episode
        .server
        .execute(&format!("SYSTEM STOP MERGES {name};\nSELECT _part FROM {name} WHERE id = {id}"));
    let dropped = if is_part { format!("PART '{part}'") } else { format!("PARTITION {partition}") };
    episode.execute(&format!("ALTER TABLE {name} DROP {dropped};\nSYSTEM START MERGES {name}"));
    episode.observe_losses(table, episode.retention == Retention::Forever);
    Some(if is_part { "drop a part" } else { "drop a partition" })
}

/// Corrects one value by swapping its partition.
fn replace_partition(episode: &mut Episode, table: Table) -> Option<&'static str> {
    let (id, row) = episode.choose_row(table).filter(|_| episode.is_clickhouse())?;
    (row.age < episode.shortest_ttl - 1).then_some(())?;
    let (partition, name) = (episode.claim_partition(table, row.age)?, table.get_name());
    episode
        .oracle
        .rows
        .insert((table, id), Row { value: row.value + 1, remaining: Some(row.value + 1), ..row });
    episode.execute(&format!(
        "CREATE TABLE copy AS {name};\nSYSTEM STOP TTL MERGES copy;\nINSERT INTO copy SELECT id, ts, k, v + (id = {id}) FROM {name};
         ALTER TABLE {name} REPLACE PARTITION {partition} FROM copy;\nDROP TABLE copy SYNC"
    ));
    episode.run_and_check();
    Some("replace a partition")
}

fn detach_or_attach(episode: &mut Episode, table: Table) -> Option<&'static str> {
    let detached =
        episode.detached.iter().find(|(own, _)| *own == table).map(|(_, partition)| *partition);
    let age = match detached {
        Some(partition) => {
            (0..DAY_COUNT).find(|age| episode.server.get_partition(*age) == partition)?
        }
        None => episode.choose_row(table)?.1.age,
    };
    let (partition, name) = (episode.claim_partition(table, age)?, table.get_name());
    let [detach, attach] = match episode.server.get_engine() {
        Engine::ClickHouse => ["DETACH", "ATTACH"]
            .map(|verb| format!("ALTER TABLE {name} {verb} PARTITION {partition}")),
        Engine::Postgres => [
            ("DETACH", String::new()),
            ("ATTACH", episode.server.build_partition_bounds(partition)),
        ]
        .map(|(verb, bounds)| {
            format!("ALTER TABLE rates {verb} PARTITION rates_{partition} {bounds}")
        }),
    };
    // Elsewhere, the rows of a partition that stays detached count as deleted.
    let may_stay_detached =
        episode.is_clickhouse() && episode.retention != Retention::Forever && episode.random.bool();
    if episode.detached.remove(&(table, partition)) {
        episode.execute(&attach);
    } else if may_stay_detached {
        episode.execute(&detach);
        episode.detached.insert((table, partition));
    } else {
        episode.execute(&format!("{detach};\n{attach}"));
    }
    episode.observe_losses(table, false);
    Some("detach or attach")
}

/// Swaps an input, a filled table or a target for a copy.
fn exchange(episode: &mut Episode, table: Table) -> Option<&'static str> {
    let mut name = table.get_name();
    if episode.is_clickhouse() && episode.random.bool() {
        name = episode.random.choice([Job::Plain, Job::Joined, Job::Archive])?.get_name();
    } else {
        (episode.detached.is_empty() && (episode.is_clickhouse() || table == Table::Orders))
            .then_some(())?;
        episode.claim_days(table, 0..DAY_COUNT, Activity::Lost)?;
    }
    episode.execute(&match episode.server.get_engine() {
        Engine::ClickHouse => format!(
            "CREATE TABLE copy AS {name};\nSYSTEM STOP TTL MERGES copy;\nINSERT INTO copy SELECT * FROM {name};
             EXCHANGE TABLES copy AND {name};\nDROP TABLE copy SYNC"
        ),
        Engine::Postgres => "CREATE TABLE copy (LIKE orders INCLUDING ALL); INSERT INTO copy TABLE orders; DROP TABLE orders; ALTER TABLE copy RENAME TO orders".to_owned(),
    });
    Some("exchange")
}

fn lose_state(episode: &mut Episode, _: Table) -> Option<&'static str> {
    if episode.random.bool() {
        episode.run_command("teardown");
        return Some("teardown");
    }
    episode.execute(if episode.is_clickhouse() {
        "DROP TABLE IF EXISTS swath_frontier SYNC"
    } else {
        "DROP TABLE IF EXISTS _swath.frontier"
    });
    Some("lose the checkpoints")
}

fn rename_jobs(episode: &mut Episode, _: Table) -> Option<&'static str> {
    episode.job_suffix = format!("_{}", episode.random.u8(..3));
    episode.write_project();
    Some("rename the jobs")
}

fn change_definition(episode: &mut Episode, _: Table) -> Option<&'static str> {
    episode.oracle.factor = episode.random.i64(1..=2);
    episode.factor_sql = format!("({} + 0)", episode.oracle.factor);
    episode.write_project();
    Some("change the definitions")
}

fn restate(episode: &mut Episode, _: Table) -> Option<&'static str> {
    let job = *episode.random.choice(episode.server.list_jobs())?;
    episode.run_command(&format!("restate {}{}", job.get_name(), episode.job_suffix));
    if job == Job::Usd {
        // One whose rate has expired stays, and so is never right.
        let foreign = std::mem::take(&mut episode.foreign_ids);
        episode
            .waived
            .extend(foreign.iter().map(|id| (job, episode.oracle.rows[&(Table::Orders, *id)].age)));
        episode.run_and_check();
    }
    Some("restate")
}

fn edit_output(episode: &mut Episode, table: Table) -> Option<&'static str> {
    let job = if table == Table::Orders {
        Job::Usd
    } else {
        episode.is_clickhouse().then_some(Job::Plain)?
    };
    let (age, key) =
        episode.random.choice(Vec::from_iter(episode.server.select_values(job).into_keys()))?;
    let (name, change) = match job {
        Job::Usd => ("orders", format!("usd = -1 - id WHERE id = {key}")),
        _ => (
            "plain",
            format!(
                "total = -1 WHERE k = {key} AND day = toDate({})",
                episode.server.build_time(age, 0)
            ),
        ),
    };
    episode.claim_days(Table::Orders, [age], Activity::Changed)?;
    episode.execute(&episode.server.build_update(name, &change));
    episode.foreign_ids.extend((job == Job::Usd).then_some(key));
    Some(if job == Job::Usd { "write a foreign value" } else { "edit a target" })
}

/// What can be built again must be.
fn drop_output(episode: &mut Episode, _: Table) -> Option<&'static str> {
    let age = episode.is_clickhouse().then_some(episode.random.i64(0..DAY_COUNT))?;
    let before = episode.server.select_values(Job::Joined);
    episode.execute(&format!(
        "ALTER TABLE joined DROP PARTITION tuple(toMonday(toDateTime({})))",
        episode.server.build_time(age, 0)
    ));
    let after = episode.server.select_values(Job::Joined);
    let has_expired = |age: i64| {
        episode.oracle.rows.values().any(|row| row.age == age && row.remaining != Some(row.value))
    };
    let lost = before.keys().filter(|key| !after.contains_key(key) && has_expired(key.0));
    episode.waived.extend(Vec::from_iter(lost.map(|key| (Job::Joined, key.0))));
    episode.run_and_check();
    Some("drop a target partition")
}
