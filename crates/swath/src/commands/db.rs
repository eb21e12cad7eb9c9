//! `db start`, `db stop` and `db url`.

use serde_json::json;
use swath_core::project::Project;
use swath_core::{Error, Result};

use crate::arguments::DbAction;
use crate::output::Answer;

pub async fn db(project: &Project, action: DbAction, name: Option<&str>) -> Result<Answer> {
    let server = project.database(name)?.embedded().ok_or_else(|| {
        Error::usage("this database is not embedded, so swath neither starts nor stops it")
    })?;
    if let DbAction::Stop = action {
        let text = if server.home().stop().await? { "Stopped." } else { "It was not running." };
        return Ok(Answer::new(json!({ "running": false }), vec![text.to_owned()]));
    }
    let lease = server.lease().await?;
    server.home().keep()?;
    Ok(match action {
        DbAction::Url => Answer::new(json!({ "url": lease.url }), vec![lease.url]),
        _ => {
            let text = "Running until `swath db stop`. `swath db url` prints its address.";
            Answer::new(json!({ "running": true }), vec![text.to_owned()])
        }
    })
}
