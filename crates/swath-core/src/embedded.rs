//! The life of a private server that several commands share, whichever database it is.
//!
//! Everything rests on file locks, which the system releases when a process dies in any way:
//! commands hold `clients.lock` shared, the server's process holds `server.lock`, and it stops once
//! it has been able to take `clients.lock` for a few seconds.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use crate::digest::hex;
use crate::error::Context;
use crate::{Error, Result};

const POLL: Duration = Duration::from_millis(10);
const IDLE_POLL: Duration = Duration::from_millis(200);
const LONGEST_START: Duration = Duration::from_secs(120);
/// Long enough that a script's next command finds the server up.
const LINGER: Duration = Duration::from_secs(3);
/// How long a write that swath began may keep an idle server up.
const LONGEST_LINGER: Duration = Duration::from_secs(600);

#[async_trait::async_trait]
pub trait EmbeddedServer: Send + Sync {
    fn home(&self) -> &Home;

    /// Starts the server if it is not running, and keeps it up while the lease lives.
    async fn lease(&self) -> Result<Lease>;
}

const FOLDER: &str = ".swath";

/// One server's folder.
#[derive(Debug, Clone)]
pub struct Home {
    project: PathBuf,
    folder: PathBuf,
}

/// Keeps the server up. Has no `Debug`, because the URL holds the password.
pub struct Lease {
    pub url: String,
    _clients: File,
}

impl Home {
    pub fn new(project: &Path, engine: &str) -> Result<Self> {
        let project = std::path::absolute(project)?;
        Ok(Self { folder: project.join(FOLDER).join(engine), project })
    }

    /// Stops a project's servers and deletes their data.
    pub async fn erase_all(project: &Path) -> Result<()> {
        for entry in fs::read_dir(project.join(FOLDER)).into_iter().flatten() {
            let folder = entry?.path();
            if folder.is_dir() {
                Self { project: project.to_owned(), folder: folder.clone() }.stop().await?;
                fs::remove_dir_all(folder)?;
            }
        }
        Ok(())
    }

    pub fn project(&self) -> &Path {
        &self.project
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// `server` gives the command that runs the server, and is awaited only when none is running.
    pub async fn lease(&self, server: impl Future<Output = Result<Command>>) -> Result<Lease> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&self.folder);
        created.context(format_args!("cannot create {}", self.folder.display()))?;
        fs::write(self.folder.with_file_name(".gitignore"), "*\n")?;
        let clients = self.wait_for("clients.lock", File::try_lock_shared).await?;
        let _starting = self.wait_for("start.lock", File::try_lock).await?;
        // A server without an address is either starting, for a command that died, or stopping.
        while self.is_running()? {
            match fs::read_to_string(self.path("url")) {
                Ok(url) => return Ok(Lease { url, _clients: clients }),
                Err(_) => sleep(POLL).await,
            }
        }
        Ok(Lease { url: self.start(server.await?).await?, _clients: clients })
    }

    async fn start(&self, mut command: Command) -> Result<String> {
        self.remove(&["url", "stop", "keep"]);
        let log = File::create(self.path("server.log"))?;
        // Its own process group keeps the terminal's Ctrl-C from it.
        command.current_dir(&self.project).process_group(0).stdin(Stdio::null());
        command.stdout(log.try_clone()?).stderr(log);
        let mut server =
            tokio::process::Command::from(command).spawn().context("cannot start the server")?;
        let started = Instant::now();
        loop {
            if started.elapsed() > LONGEST_START {
                server.kill().await?;
            }
            if let Ok(url) = fs::read_to_string(self.path("url")) {
                return Ok(url);
            }
            if let Some(status) = server.try_wait()? {
                let log = fs::read_to_string(self.path("server.log")).unwrap_or_default();
                return Err(Error::failed(format!(
                    "the embedded server did not start ({status}): {}",
                    log.trim()
                )));
            }
            sleep(POLL).await;
        }
    }

    pub fn is_running(&self) -> Result<bool> {
        Ok(self.path("server.lock").exists()
            && self.try_lock("server.lock", File::try_lock_shared)?.is_none())
    }

    /// Keeps a running server up until [`Self::stop`].
    pub fn keep(&self) -> Result<()> {
        self.write("keep", "")
    }

    /// Returns whether there was a server to stop.
    pub async fn stop(&self) -> Result<bool> {
        if !self.is_running()? {
            return Ok(false);
        }
        let _no_new_server = self.wait_for("start.lock", File::try_lock).await?;
        self.write("stop", "")?;
        self.wait_for("server.lock", File::try_lock_shared).await.map(|_| true)
    }

    /// For the server's process, which holds the returned file until it exits.
    pub async fn occupy(&self) -> Result<File> {
        let occupied = self.wait_for("server.lock", File::try_lock).await?;
        self.write("pid", &std::process::id().to_string()).map(|()| occupied)
    }

    /// For the server's process: publishes the URL, then waits until it is time to stop.
    pub async fn serve(&self, url: &str, mut is_busy: impl AsyncFnMut() -> bool) -> Result<()> {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        self.write("url", url)?;
        let mut last_used = Instant::now();
        // The URL's file goes missing when the project is deleted.
        while self.path("url").exists() && !self.path("stop").exists() {
            tokio::select! {
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
                () = sleep(IDLE_POLL) => {}
            }
            let idle = last_used.elapsed();
            let expired = idle > LINGER && (idle > LONGEST_LINGER || !is_busy().await);
            match self.try_lock("clients.lock", File::try_lock) {
                Ok(Some(_alone)) if !self.path("keep").exists() && expired => {
                    self.remove(&["url"]);
                }
                Ok(Some(_)) if !self.path("keep").exists() => {}
                _ => last_used = Instant::now(),
            }
        }
        self.remove(&["url"]);
        Ok(())
    }

    /// Generated on first use.
    pub fn password(&self) -> Result<String> {
        if let Ok(password) = fs::read_to_string(self.path("password")) {
            return Ok(password);
        }
        let mut secret = [0; 24];
        getrandom::fill(&mut secret).map_err(|error| Error::failed(error.to_string()))?;
        self.write("password", &hex(&secret)).map(|()| hex(&secret))
    }

    /// The port of the last start if it is free, so that the URL stays the same; else any free one.
    pub fn port(&self) -> Result<u16> {
        let last = fs::read_to_string(self.path("port")).ok().and_then(|port| port.parse().ok());
        let bind = |port| std::net::TcpListener::bind(("127.0.0.1", port));
        let port = bind(last.unwrap_or(0)).or_else(|_| bind(0))?.local_addr()?.port();
        self.write("port", &port.to_string()).map(|()| port)
    }

    /// Writes a file that only the owner can read, and that nobody sees half written.
    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        let draft = format!("{name}.{}", std::process::id());
        self.open(&draft)?.write_all(text.as_bytes())?;
        Ok(fs::rename(self.path(&draft), self.path(name))?)
    }

    fn remove(&self, names: &[&str]) {
        for name in names {
            let _absent_already = fs::remove_file(self.path(name));
        }
    }

    fn open(&self, name: &str) -> Result<File> {
        let path = self.path(name);
        let file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&path);
        file.context(format_args!("cannot open {}", path.display()))
    }

    fn try_lock(&self, name: &str, lock: Locker) -> Result<Option<File>> {
        let file = self.open(name)?;
        match lock(&file) {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => {
                Err(error).context(format_args!("cannot lock {name}"))
            }
        }
    }

    async fn wait_for(&self, name: &str, lock: Locker) -> Result<File> {
        loop {
            match self.try_lock(name, lock)? {
                Some(file) => return Ok(file),
                None => sleep(POLL).await,
            }
        }
    }
}

type Locker = fn(&File) -> Result<(), TryLockError>;
