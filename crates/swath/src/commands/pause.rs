//! `pause` and `resume`.

use serde_json::json;
use swath_core::Result;
use swath_core::project::Project;

use crate::output::Answer;

pub async fn set(project: &Project, names: &[String], paused: bool) -> Result<Answer> {
    project.check_names(names)?;
    let chosen = || project.jobs.iter().filter(|job| names.is_empty() || names.contains(&job.name));
    for (name, database) in &project.databases {
        let own = chosen().filter(|job| job.database_name == *name);
        let own = Vec::from_iter(own.map(|job| job.name.as_str()));
        if !own.is_empty() {
            database.set_paused(&own, paused).await?;
        }
    }
    let state = if paused { "paused" } else { "resumed" };
    let lines = chosen().map(|job| format!("{}: {state}", job.name)).collect();
    let jobs = Vec::from_iter(chosen().map(|job| json!({ "name": job.name, "paused": paused })));
    Ok(Answer::new(json!({ "jobs": jobs }), lines))
}
