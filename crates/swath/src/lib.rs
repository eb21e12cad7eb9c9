//! The command: arguments in, text or JSON out.

mod arguments;
mod commands;
mod databases;
mod examples;
mod output;
mod progress;
mod serve;

use std::process::ExitCode;

use clap::Parser;
use swath_clickhouse::station::Posting;
use swath_core::job::Definition;
use swath_core::project::JobSource;
use swath_core::{ErrorKind, Result};
use swath_worlds::ModelMaker;

/// What a program of your own adds to swath, by the names that project files will use.
#[derive(Default)]
pub struct Additions {
    /// Kinds of job on ClickHouse.
    pub kinds: Vec<(&'static str, KindReader)>,
    pub models: Vec<(&'static str, ModelMaker)>,
}

pub type KindReader = fn(Posting, &JobSource) -> Result<Box<dyn Definition>>;

#[tokio::main(flavor = "current_thread")]
pub async fn command(additions: Additions) -> ExitCode {
    let arguments = arguments::Arguments::parse();
    match commands::dispatch(&arguments, &additions).await {
        Ok(answer) => {
            answer.print(arguments.json);
            ExitCode::from(u8::from(!answer.succeeded))
        }
        Err(error) => {
            output::print_error(&error, arguments.json);
            ExitCode::from(if error.kind == ErrorKind::Usage { 2 } else { 1 })
        }
    }
}
