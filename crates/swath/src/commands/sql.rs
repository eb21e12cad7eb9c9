//! `sql`.

use std::io::IsTerminal;
use std::path::Path;

use serde_json::{Value, json};
use swath_core::job::{OutputFormat, Script};
use swath_core::project::Project;
use swath_core::{Error, Result};

use crate::arguments::Sql;
use crate::output::Answer;

pub async fn sql(project: &Project, folder: &Path, call: &Sql, as_json: bool) -> Result<Answer> {
    let database = project.database(call.database.as_deref())?;
    let format = match call.table || std::io::stdout().is_terminal() {
        _ if as_json => OutputFormat::JsonLines,
        true => OutputFormat::Table,
        false => OutputFormat::TabSeparated,
    };
    let script = Script { text: &text(folder, call)?, parameters: &call.parameters, format };
    if !as_json {
        return database.script(&script, &mut std::io::stdout()).await.map(|()| Answer::printed());
    }
    let mut lines = Vec::new();
    database.script(&script, &mut lines).await?;
    let rows = serde_json::Deserializer::from_slice(&lines).into_iter::<Value>();
    Ok(Answer::new(json!({ "rows": rows.collect::<Result<Vec<_>, _>>()? }), Vec::new()))
}

fn text(folder: &Path, call: &Sql) -> Result<String> {
    match (&call.query, &call.file) {
        (Some(query), _) => Ok(query.clone()),
        (_, Some(file)) => {
            let in_project = Some(folder.join(file)).filter(|path| path.exists());
            std::fs::read_to_string(in_project.as_ref().unwrap_or(file))
                .map_err(|error| Error::usage(format!("cannot read {}: {error}", file.display())))
        }
        _ if std::io::stdin().is_terminal() => Err(Error::usage("give a query, or -f FILE")),
        _ => Ok(std::io::read_to_string(std::io::stdin())?),
    }
}
