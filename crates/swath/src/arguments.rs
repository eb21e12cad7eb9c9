//! The command line. The comments here are the help text.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use swath_core::range::Range;
use swath_core::{Result, duration};

/// Keeps derived data correct and fresh, one bounded slice at a time.
#[derive(Parser)]
#[command(version)]
pub struct Arguments {
    /// The project's folder, which holds swath.toml
    #[arg(short = 'C', global = true, value_name = "DIR", default_value = ".")]
    pub folder: PathBuf,
    /// Print one JSON object instead of text
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Set an example up on the embedded database, run it, verify it and show the result
    Demo {
        #[arg(default_value = "prices", value_parser = crate::examples::names())]
        example: String,
    },
    /// Write a project to start from
    Init {
        #[arg(default_value = "starter", value_parser = crate::examples::names())]
        example: String,
    },
    /// Show what a run would do, and why. Writes nothing
    Plan {
        #[command(flatten)]
        jobs: Jobs,
        /// Also print the statements for each job's first slice
        #[arg(long)]
        sql: bool,
    },
    /// Work until everything is up to date
    Run(Run),
    /// Show slices, backlog, lag, last success and last error
    Status {
        #[command(flatten)]
        jobs: Jobs,
        /// Exit with 1 when a job is stale, failing or in conflict
        #[arg(long)]
        check: bool,
        /// With --check: also when any row is unresolved
        #[arg(long, requires = "check")]
        resolved: bool,
    },
    /// Recompute from the sources, ignoring the frontier, and print rows that differ
    Verify {
        #[command(flatten)]
        jobs: Jobs,
        #[command(flatten)]
        bounds: Bounds,
    },
    /// Mark a range, and all that depends on it, for the next run
    Restate {
        job: String,
        #[command(flatten)]
        bounds: Bounds,
        /// Also recompute what is frozen or in conflict, from the rows that are left. The stored values are lost
        #[arg(long)]
        force: bool,
    },
    /// Settle a job's conflicts by keeping the stored values
    Accept {
        job: String,
        #[command(flatten)]
        bounds: Bounds,
    },
    /// Stop jobs from working, for every runner on any machine
    Pause(Jobs),
    /// Let paused jobs go on
    Resume(Jobs),
    /// Create swath's own objects
    Setup {
        /// Only print the SQL, for an administrator
        #[arg(long)]
        print: bool,
    },
    /// Remove swath's own objects. Your tables stay as they are
    Teardown {
        /// Only the triggers and queues of these `sync` jobs, which need not be in the project any more
        #[arg(value_name = "JOB", conflicts_with = "force")]
        jobs: Vec<String>,
        /// Also remove the durable state: the ledger of loaded files, and the record of what is frozen
        #[arg(long)]
        force: bool,
    },
    /// Run SQL, given here, in a file or on standard input
    Sql(Sql),
    /// Give the probability of a condition, or the distribution of a number, over a simulation's worlds
    Ask(Ask),
    /// Print the plays of one game in one world
    Replay { job: String, game: String, world: u32 },
    /// Manage the embedded server
    Db {
        action: DbAction,
        /// Needed when the project has several databases
        #[arg(long, value_name = "NAME")]
        database: Option<String>,
    },
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Print the JSON schema of swath.toml, for an editor
    Schema,
    #[command(name = swath_clickhouse::embedded::SERVE_COMMAND, hide = true)]
    ServeClickHouse { project: PathBuf, library: PathBuf },
    #[command(name = swath_postgres::embedded::SERVE_COMMAND, hide = true)]
    ServePostgres { project: PathBuf, programs: PathBuf },
}

#[derive(Args)]
pub struct Jobs {
    /// Only these jobs
    #[arg(value_name = "JOB")]
    pub names: Vec<String>,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub jobs: Jobs,
    /// Exit within this time, such as 4m, having made progress
    #[arg(long, value_name = "TIME", value_parser = budget)]
    pub budget: Option<Duration>,
    /// Stay up, and run each job on its `every`
    #[arg(long, conflicts_with = "max_slices")]
    pub watch: bool,
    /// Serve the status page, /metrics and /healthz. A lone port is on loopback
    #[arg(long, value_name = "ADDR", num_args = 0..=1, default_missing_value = "9471", value_parser = listen)]
    pub listen: Option<SocketAddr>,
    /// How to write the log on standard error
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// How many batches run at once
    #[arg(long, value_name = "N", default_value = "2", value_parser = workers)]
    pub workers: NonZeroUsize,
    /// The rows in a batch [default: chosen for each job]
    #[arg(long, value_name = "N")]
    pub batch: Option<NonZeroU64>,
    /// Work at most this many slices of each job; 0 only counts
    #[arg(long, value_name = "N")]
    pub max_slices: Option<usize>,
}

#[derive(Args)]
pub struct Ask {
    pub job: String,
    /// Such as "W01_BUF_KC.POINTS_GAME_KC > 24 AND WINS_SEASON_KC >= 12"
    #[arg(required_unless_present = "list")]
    pub expression: Vec<String>,
    /// Count only the worlds in which this holds
    #[arg(long, value_name = "CONDITION")]
    pub given: Option<String>,
    /// List the outcomes whose names hold the expression's words
    #[arg(long, conflicts_with = "given")]
    pub list: bool,
}

#[derive(Args)]
pub struct Bounds {
    /// The first time (2024-01, 2024-01-31, "2024-01-31 12:00"), slice id, or number in a key (key=1000)
    #[arg(long, value_name = "TIME|SLICE", allow_negative_numbers = true)]
    from: Option<String>,
    /// The time to stop before, or the last slice id or number in a key
    #[arg(long, value_name = "TIME|SLICE", allow_negative_numbers = true)]
    to: Option<String>,
}

#[derive(Args)]
pub struct Sql {
    /// One statement, or several with semicolons between them
    #[arg(allow_hyphen_values = true)]
    pub query: Option<String>,
    /// Read the statements from a file, looked for in the project's folder first
    #[arg(short, long, conflicts_with = "query")]
    pub file: Option<PathBuf>,
    /// A value for a query parameter
    #[arg(long = "param", value_name = "NAME=VALUE", value_parser = parameter)]
    pub parameters: Vec<(String, String)>,
    /// Print a table even when the output is not a terminal
    #[arg(long)]
    pub table: bool,
    /// Needed when the project has several databases
    #[arg(long, value_name = "NAME")]
    pub database: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum DbAction {
    /// Start it, and keep it up
    Start,
    Stop,
    /// Start it, keep it up, and print its URL with the password
    Url,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    /// One object on each line
    Json,
}

impl Bounds {
    pub fn range(&self) -> Result<Range> {
        Range::new(self.from.as_deref(), self.to.as_deref())
    }
}

const MOST_WORKERS: usize = 256;

fn workers(text: &str) -> Result<NonZeroUsize, String> {
    let count = text.parse().ok().filter(|count: &NonZeroUsize| count.get() <= MOST_WORKERS);
    count.ok_or_else(|| format!("give a number from 1 to {MOST_WORKERS}"))
}

fn budget(text: &str) -> Result<Duration, String> {
    let budget = duration::parse(text)?;
    if budget.is_zero() { Err("nothing can be done in no time".to_owned()) } else { Ok(budget) }
}

fn listen(text: &str) -> Result<SocketAddr, &'static str> {
    match text.trim_start_matches(':').parse::<u16>() {
        Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text
            .to_socket_addrs()
            .ok()
            .and_then(|mut all| all.next())
            .ok_or("give a port, or an address such as 0.0.0.0:9471"),
    }
}

fn parameter(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write it as NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}
