//! The user's own statements, for `swath sql`.

use std::io::Write;

use futures_util::TryStreamExt;
use serde_json::{Map, Value};
use swath_core::Result;
use swath_core::job::{OutputFormat, Script};
use swath_core::report::Rows;
use tokio_postgres::SimpleQueryMessage;

use crate::connection::{Session, gather};
use crate::sql::literal;

/// A parameter is read as `current_setting('swath.NAME')`.
pub async fn run(
    session: Session,
    script: &Script<'_>,
    output: &mut (dyn Write + Send),
) -> Result<()> {
    for (name, value) in script.parameters {
        session
            .execute(&format!(
                "SELECT set_config({}, {}, false)",
                literal(&format!("swath.{name}")),
                literal(value)
            ))
            .await?;
    }
    let text = script.text.trim_start_matches('\u{feff}');
    let mut messages = Box::pin(
        session.client().simple_query_raw(text).await.map_err(|error| session.error(&error))?,
    );
    let mut rows = Rows::default();
    while let Some(message) = messages.try_next().await.map_err(|error| session.error(&error))? {
        let is_end = matches!(message, SimpleQueryMessage::CommandComplete(_));
        gather(&mut rows, message);
        let lines = match script.format {
            OutputFormat::Table if is_end => rows.table(),
            OutputFormat::Table => continue,
            OutputFormat::TabSeparated => rows
                .rows
                .iter()
                .map(|row| row.iter().map(escaped).collect::<Vec<_>>().join("\t"))
                .collect(),
            OutputFormat::JsonLines => {
                let object = |row: &Vec<Option<String>>| {
                    Map::from_iter(
                        rows.columns.iter().cloned().zip(row.iter().cloned().map(Value::from)),
                    )
                };
                rows.rows.iter().map(|row| Value::from(object(row)).to_string()).collect()
            }
        };
        lines.iter().try_for_each(|line| writeln!(output, "{line}"))?;
        rows.rows.clear();
    }
    Ok(())
}

/// As `COPY` writes text.
fn escaped(cell: &Option<String>) -> String {
    let escape =
        |text: &String| text.replace('\\', "\\\\").replace('\t', "\\t").replace('\n', "\\n");
    cell.as_ref().map_or("\\N".to_owned(), escape)
}
