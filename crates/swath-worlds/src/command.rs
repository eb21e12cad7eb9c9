//! A user's own simulator: any program that prints Arrow.

use std::ops::Range;
use std::path::PathBuf;
use std::process::Stdio;

use arrow_array::cast::AsArray;
use arrow_array::types::*;
use arrow_array::{Array, ArrowPrimitiveType};
use arrow_ipc::reader::StreamReader;
use swath_core::error::Context;
use swath_core::text::grouped;
use swath_core::{Error, Result};

use crate::planes::Values;
use crate::simulator::{CHUNK, Outcomes, ranges};

const LARGEST_EXACT: u128 = 1 << 53;
const ERROR_LINES_SHOWN: usize = 10;

#[derive(Clone)]
pub struct Command {
    pub words: Vec<String>,
    pub folder: PathBuf,
}

impl Command {
    /// Covers the project's files that it names, so that editing the simulator makes a new run.
    pub fn identity(&self) -> String {
        let files = self.words.iter().map(|word| {
            std::fs::read(self.folder.join(word))
                .ok()
                .map(|bytes| swath_core::digest::of_bytes(&bytes))
        });
        swath_core::digest::digest(&(&self.words, Vec::from_iter(files)))
    }

    async fn call(&self, arguments: &[String]) -> Result<Vec<u8>> {
        let own = self.words[0].contains('/').then(|| self.folder.join(&self.words[0]));
        let mut command = tokio::process::Command::new(own.unwrap_or(self.words[0].clone().into()));
        command
            .args(&self.words[1..])
            .args(arguments)
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .kill_on_drop(true);
        let output =
            command.output().await.context(format_args!("cannot run {}", self.words[0]))?;
        if output.status.success() {
            return Ok(output.stdout);
        }
        let said = String::from_utf8_lossy(&output.stderr);
        let last: Vec<_> =
            said.lines().skip(said.lines().count().saturating_sub(ERROR_LINES_SHOWN)).collect();
        Err(Error::data(format!("the simulator ended with {}\n{}", output.status, last.join("\n"))))
    }

    pub async fn scopes(&self) -> Result<Vec<String>> {
        let listed = self.call(&["scopes".to_owned()]).await.context("listing the scopes")?;
        Ok(String::from_utf8_lossy(&listed).split_whitespace().map(str::to_owned).collect())
    }

    pub async fn simulate(&self, scope: &str, worlds: u32, seed: u64) -> Result<Outcomes> {
        let mut all: Vec<(String, Vec<f64>)> = Vec::new();
        for range in ranges(0..worlds, CHUNK * 4) {
            let arguments = [
                "simulate".to_owned(),
                scope.to_owned(),
                range.start.to_string(),
                range.len().to_string(),
                seed.to_string(),
            ];
            let columns = self.call(&arguments).await.and_then(|bytes| columns(&bytes, &range));
            let mut columns =
                columns.context(format_args!("worlds {} to {}", range.start, range.end - 1))?;
            columns.sort_by(|a, b| a.0.cmp(&b.0));
            if range.start == 0 {
                all = columns;
            } else if all.iter().map(|column| &column.0).eq(columns.iter().map(|column| &column.0))
            {
                all.iter_mut().zip(columns).for_each(|(so_far, more)| so_far.1.extend(more.1));
            } else {
                return Err(Error::data(format!(
                    "from world {} on, the simulator gives other outcomes",
                    range.start
                )));
            }
        }
        if let Some(pair) = all.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            return Err(Error::data(format!("the simulator gives `{}` twice", pair[0].0)));
        }
        Ok(Box::new(all.into_iter().map(|(id, floats)| (id, Values::of(floats)))))
    }
}

fn columns(bytes: &[u8], worlds: &Range<u32>) -> Result<Vec<(String, Vec<f64>)>> {
    let unreadable = |error| {
        Error::data(format!("the simulator's output is not a whole Arrow IPC stream: {error}"))
    };
    let reader = StreamReader::try_new(bytes, None).map_err(unreadable)?;
    let mut columns: Vec<_> =
        reader.schema().fields().iter().map(|field| (field.name().clone(), Vec::new())).collect();
    for batch in reader {
        for ((name, values), array) in columns.iter_mut().zip(batch.map_err(unreadable)?.columns())
        {
            let why = || {
                format!(
                    "`{name}` ({}) must be numbers that a Float64 holds exactly, with no nulls",
                    array.data_type()
                )
            };
            values.extend(floats(array).ok_or_else(|| Error::data(why()))?);
        }
    }
    match columns.first().map_or(0, |(_, values)| values.len()) {
        given if given == worlds.len() => Ok(columns),
        given => Err(Error::data(format!(
            "the simulator gave {} worlds, not {}",
            grouped(given as u64),
            grouped(worlds.len() as u64)
        ))),
    }
}

fn floats(array: &dyn Array) -> Option<Vec<f64>> {
    fn each<T: ArrowPrimitiveType>(
        array: &dyn Array,
        convert: impl Fn(T::Native) -> Option<f64>,
    ) -> Option<Vec<f64>> {
        array.as_primitive_opt::<T>()?.iter().map(|value| convert(value?)).collect()
    }
    fn plain<T: ArrowPrimitiveType<Native: Into<f64>>>(array: &dyn Array) -> Option<Vec<f64>> {
        each::<T>(array, |value| Some(value.into()))
    }
    let whole = |value: i128| (value.unsigned_abs() <= LARGEST_EXACT).then_some(value as f64);
    let plain_types = [
        plain::<Int8Type>,
        plain::<Int16Type>,
        plain::<Int32Type>,
        plain::<UInt8Type>,
        plain::<UInt16Type>,
        plain::<UInt32Type>,
        plain::<Float16Type>,
        plain::<Float32Type>,
        plain::<Float64Type>,
    ];
    let scale = array
        .as_primitive_opt::<Decimal128Type>()
        .map_or(1.0, |decimals| 10f64.powi(decimals.scale().into()));
    (plain_types.iter().find_map(|read| read(array)))
        .or_else(|| each::<Int64Type>(array, |value| whole(value.into())))
        .or_else(|| each::<UInt64Type>(array, |value| whole(value.into())))
        .or_else(|| each::<Decimal128Type>(array, |value| Some(whole(value)? / scale)))
        .or_else(|| array.as_boolean_opt()?.iter().map(|value| value.map(f64::from)).collect())
}
