//! A `run --watch` process and its HTTP endpoints.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use reqwest::blocking::{Client, Response};
use serde_json::Value;

use super::{Project, Reply, text};

pub struct Watcher {
    process: Child,
    pub url: String,
}

impl Watcher {
    pub fn start(project: &Project) -> Self {
        let mut process = project.spawn("run --watch --listen 0 --log-format json");
        let mut log = BufReader::new(process.stderr.take().unwrap()).lines().map_while(Result::ok);
        let first: Value = serde_json::from_str(&log.next().unwrap()).unwrap();
        std::thread::spawn(|| log.count());
        Self { process, url: text(&first["url"]).to_owned() }
    }

    pub fn get(&self, path: &str, host: &str) -> Response {
        let request =
            Client::builder().no_proxy().build().unwrap().get(format!("{}{path}", self.url));
        request.header("Host", host).send().unwrap()
    }

    pub fn text(&self, path: &str) -> String {
        self.get(path, "localhost").text().unwrap()
    }

    pub fn dom(&self, project: &Project) -> Reply {
        let profile = format!("--user-data-dir={}", project.path().join("chromium").display());
        let flags = "--headless --no-sandbox --disable-gpu --no-proxy-server --disable-background-networking --virtual-time-budget=1500 --dump-dom";
        let mut chromium = Command::new("chromium");
        chromium.args(flags.split(' ')).args([&profile, &self.url]);
        Reply::of(chromium.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap()).exits(0)
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let _ = self.process.kill().and(self.process.wait());
    }
}
