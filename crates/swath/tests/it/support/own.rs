//! A server of one test's own, which it may kill.

use std::net::TcpListener;
use std::process::Command;

use swath_core::embedded::{EmbeddedServer, Lease};

use super::{Project, block_on, wait_until};

pub struct Own<S: EmbeddedServer> {
    server: S,
    lease: Lease,
    _folder: Project,
}

impl<S: EmbeddedServer> Own<S> {
    pub fn new(start: impl FnOnce(&std::path::Path) -> (S, Lease)) -> Self {
        let folder = Project::new("");
        let (server, lease) = start(folder.path());
        Self { server, lease, _folder: folder }
    }

    pub fn url(&self) -> String {
        self.lease.url.clone()
    }

    pub fn kill(&mut self) {
        let home = self.server.home();
        Command::new("kill")
            .args(["-KILL", &std::fs::read_to_string(home.path("pid")).unwrap()])
            .status()
            .unwrap();
        let port = reqwest::Url::parse(&self.lease.url).unwrap().port().unwrap();
        wait_until("the server has gone", || {
            !home.is_running().unwrap() && TcpListener::bind(("127.0.0.1", port)).is_ok()
        });
    }

    /// The old server's children may take a moment to let go of its files.
    pub fn restart(&mut self) {
        wait_until("the server is back", || {
            block_on(self.server.lease()).map(|lease| self.lease = lease).is_ok()
        });
        assert!(self.server.home().is_running().unwrap());
    }
}

impl<S: EmbeddedServer> Drop for Own<S> {
    fn drop(&mut self) {
        let _ = block_on(self.server.home().stop());
    }
}
