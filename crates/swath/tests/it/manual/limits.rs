//! Input past a stated limit is refused, within caps on memory and processor time.

use std::process::{Command, Stdio};

use crate::load;
use crate::support::{Project, Reply};

fn capped(project: &Project, arguments: &[&str]) -> Reply {
    let mut shell = Command::new("sh");
    shell
        .args([
            "-c",
            "ulimit -d 400000 && ulimit -t 30 && exec \"$@\"",
            "sh",
            env!("CARGO_BIN_EXE_swath"),
        ])
        .args(arguments);
    shell.current_dir(project.path()).env("TEST_URL", &project.url);
    Reply::of(shell.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
}

#[test]
fn a_project_past_its_limits() {
    let project = Project::new("http://127.0.0.1:1");
    std::os::unix::fs::symlink("/dev/zero", project.path().join("endless.sql")).unwrap();
    let job = |name: usize, more: &str| {
        format!("[jobs.j{name}]\nkind = 'fill'\ntable = 't'\nset.a = '1'\n{more}\n")
    };
    let simulate = |keys: &str| format!("[jobs.s]\nkind = 'simulate'\nmodel = 'nfl'\n{keys}");
    let tiers = String::from_iter(
        (0..101).map(|name| format!("[[jobs.j0.tiers]]\nname = '{name}'\nlookup = 'SELECT 1'\n")),
    );
    let cases = [
        ((0..1001).map(|name| job(name, "")).collect(), "at most 1,000 jobs"),
        (job(0, &tiers), "at most 100 tiers"),
        (job(0, "where = 'endless.sql'"), "larger than 4 MB"),
        (job(0, &format!("settings.a = {}", "[".repeat(100_000))), "recursion"),
        ("#".repeat(5_000_000), "larger than 4 MB"),
        (simulate("worlds = 1_000_001"), "from 1 to 1,000,000"),
        (simulate("worlds = 1\nleague = 'endless.sql'"), "larger than 4 MB"),
    ];
    for (jobs, limit) in cases {
        project.jobs(&jobs);
        capped(&project, &["run"]).exits(2).says(limit);
    }
    project.jobs(&simulate("worlds = 1"));
    capped(&project, &["ask", "s", &"(".repeat(100_000)]).exits(2).says("at most 100 deep");
}

#[test]
fn more_files_than_a_job_may_have() {
    let bed = load::bed("");
    bed.jobs(&load::JOB.replace("**/*", &format!("{}*.csv", "d*/".repeat(5))));
    (0..10).for_each(|name| bed.write(&format!("data/{name}.csv"), ""));
    (0..10).for_each(|name| {
        std::os::unix::fs::symlink(".", bed.path().join(format!("data/d{name}"))).unwrap()
    });
    capped(&bed, &["run"]).exits(1).says("more than 100,000 files");
}
