//! One error type, whose kind decides what the runner does next.

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// A wrong call or project file.
    Usage,
    /// Trying again would fail the same way, whatever the slice.
    Failed,
    /// Some rows cannot be worked; other slices may be fine.
    Data,
    /// The connection broke, so the statement's outcome is unknown.
    Interrupted,
    /// The server is short of memory or has too many parts.
    Overloaded,
    /// A table was altered or replaced after the job was opened, so the job must be opened again.
    StaleCatalog,
    /// Someone else holds the job's lock.
    LockedOut,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// The database's own code for the error, if it came from one.
    pub code: Option<String>,
}

impl Error {
    /// The code of an interruption by something that would not wait for the statement.
    pub const TOO_SLOW: &str = "too slow";

    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), code: None }
    }

    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    pub fn failed(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Failed, message)
    }

    pub fn data(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Data, message)
    }

    /// Several as one. It is only about bad rows if they all are.
    pub fn all(errors: &[Self]) -> Option<Self> {
        let worst = errors.iter().find(|error| error.kind != ErrorKind::Data).or(errors.first())?;
        let messages =
            indexmap::IndexSet::<_>::from_iter(errors.iter().map(|error| error.message.as_str()));
        Some(Self::new(worst.kind, Vec::from_iter(messages).join("\n")))
    }

    pub fn has_code(&self, code: &str) -> bool {
        self.code.as_deref() == Some(code)
    }
}

/// Says what was being done when an error happened.
pub trait Context<T> {
    fn context(self, doing: impl std::fmt::Display) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context(self, doing: impl std::fmt::Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            Error { message: format!("{doing}: {}", error.message), ..error }
        })
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::failed(error.to_string())
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::failed(error.to_string())
    }
}
