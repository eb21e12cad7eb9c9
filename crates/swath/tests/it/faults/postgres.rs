//! Orders get a column filled, and are summed by customer.

use std::collections::BTreeMap;

use fastrand::Rng;
use postgres::error::SqlState;

use super::{World, rows};
use crate::support::Project;
use crate::support::postgres::{Bed, Connection, Own};
use crate::support::proxy::Proxy;

const SCHEMA: &str = "CREATE TABLE orders (id int PRIMARY KEY, customer int, amount int, cents int); CREATE INDEX ON orders (customer);
    CREATE TABLE totals (customer int PRIMARY KEY, cents int8)";

const JOBS: &str = "[jobs.cents]\nkind = 'fill'\ntable = 'orders'\nset.cents = 'amount * 100'
    [jobs.totals]\nkind = 'sync'\ntarget = 'totals'\nkey = ['customer']
    select = 'SELECT customer, sum(cents) AS cents FROM orders GROUP BY customer'\nwatch.orders = 'SELECT customer FROM changed'";

pub struct Shop {
    application: Connection,
    bed: Bed,
    server: Own,
    /// Customer and amount, by id.
    orders: BTreeMap<i32, (i32, i32)>,
}

impl Shop {
    /// A runner that the proxy has paused keeps its locks, and is not let go until this returns.
    fn try_sql(&mut self, statement: &str) -> Result<(), postgres::Error> {
        self.application.0.batch_execute(&format!("SET LOCAL lock_timeout = '2s'; {statement}"))
    }
}

impl World for Shop {
    const MESSAGES: usize = 200;

    fn new() -> (Self, Proxy) {
        let server = Own::start();
        let mut bed = Bed::on(&server.url(), SCHEMA, JOBS);
        let proxy = Proxy::before(&mut bed);
        (Self { application: bed.connect(), bed, server, orders: BTreeMap::new() }, proxy)
    }

    fn project(&self) -> &Project {
        &self.bed
    }

    fn write(&mut self, random: &mut Rng) {
        let (first, count, customer, amount) =
            (random.i32(-2000..2000), random.i32(1..200), random.i32(0..50), random.i32(1..1000));
        let (ids, last) = (first..first + count, first + count - 1);
        let deletes = random.usize(..5) == 0;
        let statement = match deletes {
            true => format!("DELETE FROM orders WHERE id BETWEEN {first} AND {last}"),
            false => format!(
                "INSERT INTO orders SELECT id, {customer}, {amount} FROM generate_series({first}, {last}) id
                 ON CONFLICT (id) DO UPDATE SET customer = {customer}, amount = {amount}, cents = NULL"
            ),
        };
        match self.try_sql(&statement) {
            Ok(()) if deletes => ids.for_each(|id| _ = self.orders.remove(&id)),
            Ok(()) => self.orders.extend(ids.map(|id| (id, (customer, amount)))),
            Err(error) => assert_eq!(error.code(), Some(&SqlState::LOCK_NOT_AVAILABLE), "{error}"),
        }
    }

    fn crash_and_restart(&mut self) {
        self.server.kill();
        self.server.restart();
        self.application = self.bed.connect();
    }

    fn spoil_frontier(&mut self, random: &mut Rng) {
        let garble = "UPDATE _swath.frontier SET record = (SELECT record FROM _swath.frontier f WHERE f.job = frontier.job ORDER BY random() LIMIT 1)";
        let spoil = random
            .choice(["DROP TABLE _swath.frontier", "DELETE FROM _swath.frontier", garble])
            .unwrap();
        let _dropped_before = self.try_sql(spoil);
    }

    fn converge(&mut self, was_spoilt: bool) {
        if was_spoilt {
            self.bed.json("teardown");
        }
        self.bed.run();
    }

    fn tables(&self) -> Vec<(&'static str, String, String)> {
        let mut totals = BTreeMap::<i32, i64>::new();
        self.orders.values().for_each(|(customer, amount)| {
            *totals.entry(*customer).or_default() += i64::from(amount * 100)
        });
        let cents = self.orders.iter().map(|(id, (_, amount))| format!("{id} {}", amount * 100));
        let totals = totals.iter().map(|(customer, cents)| format!("{customer} {cents}"));
        vec![
            ("orders", self.bed.sql("SELECT id, cents FROM orders ORDER BY id"), rows(cents)),
            ("totals", self.bed.sql("SELECT * FROM totals ORDER BY customer"), rows(totals)),
        ]
    }

    fn sabotage(&mut self) {
        self.application.sql("INSERT INTO orders VALUES (9999, 99, 1, 100)");
        self.orders.insert(9999, (99, 1));
        let logs = self.application.sql(
            "SELECT attrelid::regclass FROM pg_attribute WHERE attname = 'swath_queued'
            AND attrelid IN (SELECT oid FROM pg_class WHERE relkind = 'r')",
        );
        self.application.sql(&format!("TRUNCATE {}", logs.replace(';', ",")));
    }
}
