//! Resolves `[tables]` and the `retain` jobs into a retention policy for each table.

use std::collections::HashMap;
use std::sync::Arc;

use crate::job::TableInfo;
use crate::project::Project;
use crate::retention::{DeclaredRetention, RetentionPolicies};
use crate::{Error, ErrorKind, Result};

/// The policies by server id, and whether every database answered.
pub async fn resolve_policies(
    project: &Project,
) -> Result<(HashMap<String, Arc<RetentionPolicies>>, bool)> {
    let mut policies = HashMap::<String, RetentionPolicies>::new();
    let mut is_complete = true;
    for job in &project.jobs {
        let Some(period) = job.definition.get_retain_period() else { continue };
        let located = async {
            locate_table(project, &job.database_name, &job.definition.target().await?).await
        };
        // The job itself reports what is wrong with its table.
        let Ok((server_id, Some(table))) = located.await else {
            is_complete = false;
            continue;
        };
        policies.entry(server_id).or_default().entry(table.name).or_default().retain_period =
            Some(period);
    }
    for entry in &project.tables {
        let refuse =
            |reason: String| Err(Error::usage(format!("[tables.{}]: {reason}", entry.name)));
        let (server_id, table) =
            match locate_table(project, &entry.database_name, &entry.name).await {
                Ok((server_id, Some(table))) => (server_id, table),
                Ok((_, None)) => {
                    return refuse(format!("database `{}` has no such table", entry.database_name));
                }
                // The database's jobs fail for the same reason.
                Err(error) if error.kind == ErrorKind::Interrupted || error.code.is_some() => {
                    is_complete = false;
                    continue;
                }
                Err(error) => return Err(error),
            };
        let policy = policies.entry(server_id).or_default().entry(table.name.clone()).or_default();
        let is_forever = matches!(entry.retention, DeclaredRetention::Forever);
        match &entry.time_column {
            _ if policy.declared.is_some() => {
                return refuse(format!("{} is declared twice", table.name));
            }
            _ if is_forever && table.has_ttl => {
                return refuse(format!("`retention` is \"forever\", but {} has a TTL", table.name));
            }
            _ if is_forever && policy.retain_period.is_some() => {
                return refuse(format!(
                    "`retention` is \"forever\", but a `retain` job drops rows of {}",
                    table.name
                ));
            }
            Some(name) if !table.time_columns.contains(name) => {
                return refuse(format!(
                    "`time` is `{name}`, which is not a date or time column of {}",
                    table.name
                ));
            }
            None if !is_forever && table.default_time_column.is_none() => {
                return refuse(format!(
                    "`time` must name the column by which rows of {} expire",
                    table.name
                ));
            }
            _ => {}
        }
        policy.declared = Some(entry.retention);
        policy.time_column = entry.time_column.clone().or(table.default_time_column);
    }
    Ok((policies.into_iter().map(|(id, tables)| (id, Arc::new(tables))).collect(), is_complete))
}

async fn locate_table(
    project: &Project,
    database: &str,
    table: &str,
) -> Result<(String, Option<TableInfo>)> {
    tokio::try_join!(
        project.fetch_server_id(database),
        project.databases[database].find_table(table)
    )
}
