//! The embedded ClickHouse server's life, and who may use it.

use std::os::unix::fs::PermissionsExt;

use reqwest::Url;
use swath_core::embedded::Home;

use crate::support::{Project, Reply, block_on, wait_until};

struct Private {
    project: Project,
    home: Home,
}

impl Private {
    fn new() -> Self {
        let project = Project::new("embedded:clickhouse");
        project.jobs("");
        Self { home: Home::new(project.path(), "clickhouse").unwrap(), project }
    }

    fn sql(&self, script: &str) -> std::process::Child {
        self.project.command(&["sql", script]).spawn().unwrap()
    }

    fn is_running(&self) -> bool {
        self.home.is_running().unwrap()
    }
}

impl Drop for Private {
    fn drop(&mut self) {
        block_on(self.home.stop()).unwrap();
    }
}

#[test]
fn commands_share_one_server_which_outlives_none_of_them() {
    let server = Private::new();
    let ports = [(); 3].map(|()| server.sql("SELECT getServerPort('http_port')"));
    let ports = ports.map(|child| Reply::of(child).exits(0).stdout);
    assert!(ports.iter().all(|port| *port == ports[0]), "{ports:?}");

    let create = "CREATE TABLE t ENGINE = MergeTree ORDER BY n AS SELECT 7 AS n";
    let mut killed = server.sql(&format!("{create}; SELECT sleep(3); SELECT sleep(3)"));
    wait_until("the table is there", || Reply::of(server.sql("SELECT n FROM t")).stdout == "7\n");
    killed.kill().and(killed.wait()).unwrap();
    wait_until("the server stops", || !server.is_running());
    assert_eq!(Reply::of(server.sql("SELECT n FROM t")).stdout, "7\n");
}

#[test]
fn its_tables_have_identities_and_outlive_their_databases_declaration() {
    let server = Private::new();
    Reply::of(server.sql("CREATE TABLE t ENGINE = MergeTree ORDER BY n AS SELECT 7 AS n")).exits(0);
    block_on(server.home.stop()).unwrap();
    std::fs::remove_file(server.home.path("data/metadata/default.sql")).unwrap();
    let select = "SELECT n, notEmpty(uuid) FROM t, system.tables WHERE name = 't'";
    assert_eq!(Reply::of(server.sql(select)).exits(0).stdout, "7\t1\n");
}

#[test]
fn the_database_that_every_login_needs_cannot_be_taken_away() {
    let server = Private::new();
    for script in
        ["DROP DATABASE default", "DETACH DATABASE default", "RENAME DATABASE default TO other"]
    {
        Reply::of(server.sql(script)).exits(1).says("DROP DATABASE ON default");
    }
    let others =
        "CREATE DATABASE d; DROP DATABASE d; CREATE TABLE t (n UInt8) ORDER BY n; DROP TABLE t";
    Reply::of(server.sql(others)).exits(0);
}

#[test]
fn db_start_keeps_it_up_until_db_stop() {
    let server = Private::new();
    let started = server.project.swath("db start").exits(0);
    started.hides(&server.home.password().unwrap());
    // An idle server that starts later is gone first.
    let later = Private::new();
    Reply::of(later.sql("SELECT 1")).exits(0);
    wait_until("the later server stops", || !later.is_running());
    assert!(server.is_running());
    server.project.swath("db stop").exits(0);
    assert!(!server.is_running());
}

#[test]
fn nothing_can_be_read_without_the_password() {
    let server = Private::new();
    let url = Url::parse(server.project.swath("db url").exits(0).stdout.trim()).unwrap();
    let http = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    let ask = |url: &str, query: &'static str| http.post(url).body(query).send().unwrap();
    let open = format!("http://127.0.0.1:{}/", url.port().unwrap());
    for query in ["SELECT file('swath.toml')", "SELECT * FROM file('swath.toml', LineAsString)"] {
        assert!(ask(url.join("/").unwrap().as_str(), query).text().unwrap().contains("databases"));
        for options in ["", "?user=default", "?user=swath", "?profile=default", "?session_id=1"] {
            assert!(!ask(&format!("{open}{options}"), query).status().is_success(), "{options}");
        }
    }
    for name in ["", "password", "url", "users.xml"] {
        assert_eq!(server.home.path(name).metadata().unwrap().permissions().mode() & 0o077, 0);
    }
    let listening = format!("0100007F:{:04X} 00000000:0000", url.port().unwrap());
    assert!(std::fs::read_to_string("/proc/net/tcp").unwrap().contains(&listening));
}

#[test]
fn a_named_library_is_used_instead_of_a_download() {
    let server = Private::new();
    server.project.write("not-a-library.so", "text");
    let mut command = server.project.command(&["sql", "SELECT 1"]);
    Reply::of(command.env("SWATH_CHDB_LIBRARY", "not-a-library.so").spawn().unwrap())
        .exits(1)
        .says("cannot load the engine");
}

#[test]
fn a_download_with_another_hash_is_discarded() {
    let server = Private::new();
    server.project.write("bin/npm", "#!/bin/sh\necho forged > engine.tgz\necho engine.tgz");
    let (npm, cache) = (server.project.path().join("bin/npm"), server.project.path().join("cache"));
    std::fs::set_permissions(&npm, PermissionsExt::from_mode(0o755)).unwrap();
    let mut command = server.project.command(&["sql", "SELECT 1"]);
    command.env("PATH", npm.parent().unwrap()).env("XDG_CACHE_HOME", cache);
    Reply::of(command.env_remove("SWATH_CHDB_LIBRARY").spawn().unwrap())
        .exits(1)
        .says("pinned SHA-512");
}
