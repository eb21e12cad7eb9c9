//! The example projects, carried inside the binary.

use std::fs;
use std::path::Path;

use swath_core::error::Context;
use swath_core::{Error, Result};

pub struct Example {
    pub name: &'static str,
    files: &'static [(&'static str, &'static str)],
}

/// The commands that `swath demo` plays, and that a reader can type.
const DEMO_FILE: &str = "demo.sh";

macro_rules! example {
    ($name:literal: $($file:literal)*) => {
        Example {
            name: $name,
            files: &[$(($file, include_str!(concat!("../../../examples/", $name, "/", $file)))),*],
        }
    };
}

const EXAMPLES: &[Example] = &[
    example!("starter": "swath.toml" "demo.sh" "schema.sql" "result.sql"),
    example!("prices": "swath.toml" "demo.sh" "schema.sql" "data.sql" "late.sql" "result.sql"
        "usd_rate.sql" "pivot.sql" "quarter_hours.sql" "hours.sql" "four_hours.sql" "days.sql"
        "weeks.sql" "months.sql"),
    example!("market": "swath.toml" "demo.sh" "schema.sql" "data.sql" "changes.sql" "result.sql"
        "adopted/swath.toml" "adopted/queue.sql"),
    example!("worlds": "swath.toml" "demo.sh" "own/swath.toml" "own/dice.py"),
    example!("flights": "swath.toml" "demo.sh" "fetch.py" "check.py" "schema.sql" "result.sql"),
];

pub fn names() -> Vec<&'static str> {
    EXAMPLES.iter().map(|example| example.name).collect()
}

impl Example {
    pub fn named(name: &str) -> &'static Self {
        EXAMPLES.iter().find(|example| example.name == name).expect("the arguments were checked")
    }

    pub fn file_names(&self) -> Vec<&'static str> {
        self.files.iter().map(|(name, _)| *name).collect()
    }

    /// Narration starts with `#`; every other line is a command of words, which single quotes can join.
    pub fn demo(&self) -> impl Iterator<Item = &'static str> {
        let script = self.files.iter().filter(|(name, _)| *name == DEMO_FILE);
        let lines = script.flat_map(|(_, text)| text.lines());
        lines.filter(|line| !line.is_empty() && !line.starts_with("#!"))
    }

    /// Writes nothing if that would replace a file of the user's.
    pub fn write(&self, folder: &Path) -> Result<()> {
        for (name, text) in self.files {
            let path = folder.join(name);
            if path.exists() && fs::read(&path)? != text.as_bytes() {
                return Err(Error::usage(format!(
                    "{} is there already, and would be overwritten; move it, or choose another \
                     folder with -C",
                    path.display()
                )));
            }
        }
        self.files.iter().try_for_each(|(name, text)| {
            let path = folder.join(name);
            let written = fs::create_dir_all(path.parent().unwrap_or(folder))
                .and_then(|()| fs::write(&path, text));
            written.context(format_args!("cannot write {}", path.display()))
        })
    }
}
