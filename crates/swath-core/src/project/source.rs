//! The project file's text, and errors that point into it.

use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use indexmap::IndexMap;
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, Deserializer};

use super::{COMMON_KEYS, FILE_NAME};
use crate::job::Settings;
use crate::text::suggestion;
use crate::{Error, Result};

/// A string, and where the project file has it.
pub type Text = Spanned<String>;

const LARGEST_MEGABYTES: usize = 4;

/// One of the project's own files.
pub fn read_text(path: &Path) -> std::io::Result<String> {
    let (mut text, largest) = (String::new(), LARGEST_MEGABYTES << 20);
    if std::fs::File::open(path)?.take(largest as u64 + 1).read_to_string(&mut text)? > largest {
        return Err(std::io::Error::other(format!("it is larger than {LARGEST_MEGABYTES} MB")));
    }
    Ok(text)
}

pub(super) struct File {
    folder: PathBuf,
    pub text: String,
}

impl File {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(FILE_NAME);
        let text = read_text(&path).map_err(|error| {
            let hint = if path.exists() { "" } else { "; `swath init` writes one" };
            Error::usage(format!("cannot read {}: {error}{hint}", path.display()))
        })?;
        Ok(Self { folder: folder.to_owned(), text })
    }

    pub fn deserialize<T: DeserializeOwned>(&self, table: Spanned<DeTable>) -> Result<T> {
        T::deserialize(Deserializer::from(table)).map_err(|error| self.toml_error(&error))
    }

    pub fn toml_error(&self, error: &toml::de::Error) -> Error {
        let mut message = error.message().to_owned();
        // serde lists the names that it expected only in its message.
        if message.starts_with("unknown field") || message.starts_with("unknown variant") {
            let mut names = error.message().split('`').skip(1).step_by(2);
            let wrong = names.next().unwrap_or_default();
            message += &suggestion(wrong, names.chain(COMMON_KEYS).filter(|name| *name != wrong));
        }
        self.error(error.span().unwrap_or(0..0), &message)
    }

    pub fn error(&self, span: Range<usize>, message: &str) -> Error {
        let (text, message) = (without_passwords(&self.text), without_passwords(message));
        let snippet =
            Snippet::source(&text).path(FILE_NAME).annotation(AnnotationKind::Primary.span(span));
        let group = Level::ERROR.no_name().primary_title(message).element(snippet);
        Error::usage(Renderer::plain().render(&[group]))
    }

    /// The name of the entry that `database` names, or of the only one. `owner` locates the error.
    pub fn select_database<T>(
        &self,
        database: Option<&Text>,
        owner: &Text,
        entries: &IndexMap<String, T>,
    ) -> Result<String> {
        match (database, entries.first()) {
            (Some(name), _) => {
                self.known("database", name, entries).map(|_| name.get_ref().clone())
            }
            (None, Some((only, _))) if entries.len() == 1 => Ok(only.clone()),
            (None, _) => Err(self.error(owner.span(), "this must name its `database`")),
        }
    }

    pub fn known<'m, T>(
        &self,
        what: &str,
        name: &Text,
        all: &'m IndexMap<String, T>,
    ) -> Result<&'m T> {
        all.get(name.get_ref()).ok_or_else(|| {
            let nearest = suggestion(name.get_ref(), all.keys());
            self.error(name.span(), &format!("there is no {what} `{name}`{nearest}"))
        })
    }
}

/// Stars out what could be a password in any URL, keeping every byte's position.
fn without_passwords(text: &str) -> String {
    let hide = |line: &str| {
        let mut line = line.to_owned();
        let Some(start) = line.find("://").map(|at| at + 3) else { return line };
        let in_authority = line[start..].find(':').map(|at| start + at + 1).zip(line.rfind('@'));
        let in_query = line.find("password=").map(|at| (at + 9, line.trim_end().len()));
        for (from, to) in in_authority.into_iter().chain(in_query).filter(|(from, to)| from < to) {
            line.replace_range(from..to, &"*".repeat(to - from));
        }
        line
    };
    text.split_inclusive('\n').map(hide).collect()
}

/// One job's part of the project file, for its kind to read.
pub struct JobSource<'a> {
    pub name: &'a str,
    pub kind: &'a Text,
    pub recheck: Duration,
    pub settings: Settings,
    /// Of every database of the project. A job on the same server may keep a table's state there.
    pub state_namespaces: &'a [String],
    /// Of every job of the project.
    pub job_names: &'a Arc<[String]>,
    pub(super) file: &'a File,
    pub(super) own_keys: Spanned<DeTable<'a>>,
}

impl JobSource<'_> {
    /// The keys that are particular to the kind.
    pub fn keys<T: DeserializeOwned>(&self) -> Result<T> {
        self.file.deserialize(self.own_keys.clone())
    }

    /// SQL given in place, or as the path of a `.sql` file.
    pub fn sql(&self, value: &Text) -> Result<String> {
        let given = value.get_ref().trim();
        let sql = if given.to_lowercase().ends_with(".sql") && !given.contains('\n') {
            read_text(&self.file.folder.join(given))
                .map_err(|error| self.error(value, &format!("cannot read {given}: {error}")))?
        } else {
            given.to_owned()
        };
        if sql.trim().is_empty() {
            return Err(self.error(value, "this SQL is empty"));
        }
        Ok(sql)
    }

    /// Like [`Self::sql`], as a fragment that `tidy` has made fit to stand inside a larger statement.
    pub fn fragment(&self, value: &Text, tidy: fn(&str) -> Result<String>) -> Result<String> {
        tidy(&self.sql(value)?).map_err(|error| self.error(value, &error.message))
    }

    /// Where the project's files are.
    pub fn folder(&self) -> &Path {
        &self.file.folder
    }

    pub fn error<T>(&self, at: &Spanned<T>, message: &str) -> Error {
        self.file.error(at.span(), message)
    }

    pub fn unknown_kind(&self, database: &str, kinds: &[&str]) -> Error {
        let (kind, nearest) = (self.kind, suggestion(self.kind.get_ref(), kinds));
        let kinds = kinds.join(", ");
        self.error(kind, &format!("`{kind}` is not a kind of job on {database} ({kinds}){nearest}"))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn passwords_are_starred_out_in_place() {
        let text =
            "a = 1\nurl = \"https://me:p@ß@host:8123/db\"\nurl = \"http://h/?password=xy\"\n";
        let hidden =
            "a = 1\nurl = \"https://me:****@host:8123/db\"\nurl = \"http://h/?password=***\n";
        assert_eq!(super::without_passwords(text), hidden);
    }
}
