//! `init` and `demo`: an example's files, and its commands played one by one.

use std::path::Path;
use std::process::{Command, Stdio};

use console::style;
use serde_json::json;
use swath_core::embedded::Home;
use swath_core::error::Context;
use swath_core::{Error, Result};

use crate::examples::Example;
use crate::output::{Answer, indented};

/// The examples read these. A demo must never reach the user's own server.
const URL_VARIABLES: [&str; 2] = ["CLICKHOUSE_URL", "POSTGRES_URL"];

pub fn init(folder: &Path, name: &str) -> Result<Answer> {
    let example = Example::named(name);
    example.write(folder)?;
    let files = example.file_names();
    let mut lines = vec![format!("Wrote {}. To try it:", files.join(", "))];
    lines.extend(indented(example.demo().filter(|line| !line.starts_with('#')).map(Into::into)));
    Ok(Answer::new(json!({ "example": name, "files": files }), lines))
}

pub async fn demo(parent: &Path, name: &str, as_json: bool) -> Result<Answer> {
    let (example, folder) = (Example::named(name), parent.join("swath-demo").join(name));
    example.write(&folder)?;
    Home::erase_all(&folder).await?;
    let say = |text: String| if as_json { eprintln!("{text}") } else { println!("{text}") };
    for line in example.demo() {
        if let Some(narration) = line.strip_prefix("# ") {
            say(format!("\n{}", style(narration).bold()));
            continue;
        }
        say(style(format!("$ {line}")).cyan().to_string());
        play(line, &folder, as_json).context(format_args!("`{line}`"))?;
    }
    let closing = format!("\nThe project stays in {0}. Try `swath -C {0} plan`.", folder.display());
    Ok(Answer::new(json!({ "example": name, "folder": folder, "verified": true }), vec![closing]))
}

fn play(line: &'static str, folder: &Path, as_json: bool) -> Result<()> {
    let words = |(at, piece): (usize, &'static str)| {
        if at % 2 == 0 { piece.split_whitespace().collect() } else { vec![piece] }
    };
    let mut words = line.split('\'').enumerate().flat_map(words);
    let mut command = match words.next().unwrap_or_default() {
        "swath" => Command::new(std::env::current_exe()?),
        program => Command::new(program),
    };
    for variable in URL_VARIABLES {
        command.env_remove(variable);
    }
    let output = if as_json { std::io::stderr().into() } else { Stdio::inherit() };
    let status = command.args(words).current_dir(folder).stdout(output).status()?;
    if status.success() { Ok(()) } else { Err(Error::failed(format!("it failed ({status})"))) }
}
