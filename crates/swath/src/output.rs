//! A command's result, and the pieces that its text is made of.

use std::io::Write;

use console::style;
use serde::Serialize;
use serde_json::{Value, json};
use swath_core::Error;
use swath_core::inspect::Finding;
use swath_core::report::Rows;
use swath_core::retention::Conflict;

pub struct Answer {
    pub succeeded: bool,
    /// `None` when the command has printed as it went.
    json: Option<Value>,
    lines: Vec<String>,
}

impl Answer {
    pub fn new(json: impl Serialize, lines: Vec<String>) -> Self {
        let json = serde_json::to_value(json).expect("reports have string keys");
        Self { succeeded: true, json: Some(json), lines }
    }

    /// Text for a file, which `--json` does not change.
    pub fn verbatim(text: &str) -> Self {
        Self { lines: text.lines().map(str::to_owned).collect(), ..Self::printed() }
    }

    pub fn printed() -> Self {
        Self { succeeded: true, json: None, lines: Vec::new() }
    }

    /// One block for each job: its name, then what `describe` says of it, or its error.
    pub fn for_jobs<T: Serialize>(
        findings: &[Finding<T>],
        describe: impl Fn(&T) -> (String, Vec<String>),
    ) -> Self {
        let block = |finding: &Finding<T>| {
            let (summary, details) = match &finding.found {
                Some(found) => describe(found),
                None => (bad("failed"), finding.error.iter().cloned().collect()),
            };
            let (name, kind) = (style(&finding.name).bold(), style(&finding.kind).dim());
            [format!("{name} {kind}  {summary}")].into_iter().chain(indented(details))
        };
        let mut lines: Vec<_> = findings.iter().flat_map(block).collect();
        if findings.is_empty() {
            lines.push(NO_JOBS.to_owned());
        }
        Self::new(json!({ "jobs": findings }), lines)
            .succeeded_if(findings.iter().all(|finding| finding.error.is_none()))
    }

    pub fn succeeded_if(self, condition: bool) -> Self {
        Self { succeeded: self.succeeded && condition, ..self }
    }

    pub fn preceded_by(self, lines: Vec<String>) -> Self {
        Self { lines: [lines, self.lines].concat(), ..self }
    }

    /// Adds notes that belong to no job.
    pub fn noting(mut self, texts: Vec<String>) -> Self {
        self.lines.extend(notes(&texts));
        if let Some(json) = &mut self.json {
            json["notes"] = texts.into();
        }
        self
    }

    pub fn print(&self, as_json: bool) {
        let text = match &self.json {
            Some(json) if as_json => format!("{json}\n"),
            _ => self.lines.iter().map(|line| format!("{}\n", line.trim_end())).collect(),
        };
        let _reader_may_have_left = std::io::stdout().write_all(text.as_bytes());
    }
}

pub const NO_JOBS: &str = "The project has no jobs.";

pub fn print_error(error: &Error, as_json: bool) {
    eprintln!("{} {error}", style("error:").for_stderr().red().bold());
    if as_json {
        Answer::new(json!({ "error": error.message }), Vec::new()).print(true);
    }
}

pub fn good(text: &str) -> String {
    style(text).green().to_string()
}

pub fn wary(text: &str) -> String {
    style(text).yellow().to_string()
}

pub fn bad(text: &str) -> String {
    style(text).red().bold().to_string()
}

pub fn faint(text: &str) -> String {
    style(text).dim().to_string()
}

pub fn indented(texts: impl IntoIterator<Item = String>) -> Vec<String> {
    let indent = |text: String| text.lines().map(|line| format!("  {line}")).collect::<Vec<_>>();
    texts.into_iter().flat_map(indent).collect()
}

pub fn notes(notes: &[String]) -> impl Iterator<Item = String> {
    notes.iter().map(|note| format!("{} {note}", wary("note:")))
}

/// The first few, each with the commands that settle it. The JSON has them all.
pub fn describe_conflicts(conflicts: &[Conflict]) -> Vec<String> {
    const SHOWN: usize = 5;
    let more = conflicts.len().checked_sub(SHOWN + 1).map(|more| {
        faint(&format!(
            "and {} more; without --from and --to, a command settles them all",
            more + 1
        ))
    });
    conflicts.iter().take(SHOWN).map(Conflict::to_string).chain(more).collect()
}

/// The start of a table whose whole is in the JSON.
pub fn first_rows(rows: &Rows) -> Vec<String> {
    const SHOWN: usize = 10;
    let shown = Rows {
        columns: rows.columns.clone(),
        rows: rows.rows.iter().take(SHOWN).cloned().collect(),
    };
    let more =
        rows.rows.len().checked_sub(SHOWN + 1).map(|more| faint(&format!("and {} more", more + 1)));
    shown.table().into_iter().chain(more).collect()
}

/// Slices that share a cause, as `a, b: cause`. The pairs are slice and cause.
pub fn by_cause<'a>(slices: impl Iterator<Item = (&'a String, &'a String)>) -> Vec<String> {
    let mut causes = std::collections::BTreeMap::<_, Vec<_>>::new();
    slices.for_each(|(id, cause)| causes.entry(cause).or_default().push(id.as_str()));
    causes.into_iter().map(|(cause, ids)| format!("{}: {cause}", abridged(&ids))).collect()
}

/// `a, b, c`, or the ends of a long list.
pub fn abridged(items: &[&str]) -> String {
    match items {
        [a, b, c, _, _, .., y, z] => format!("{a}, {b}, {c}, … {y}, {z}"),
        _ => items.join(", "),
    }
}
