//! The server's own process.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::time::Duration;

use libloading::Library;
use swath_core::embedded::Home;
use swath_core::{Error, Result};

use super::config;
use crate::connection::{Address, Client};
use crate::state::mutations;

const POLL: Duration = Duration::from_millis(10);
/// After this the process exits under the engine, whose data is as safe as after a crash.
const LONGEST_STOP: Duration = Duration::from_secs(30);
/// The engine's start-up query runs with no user's name.
const START_UP_QUERY: &str = "user = '' AND startsWith(query, 'SELECT sleepEachRow')";
/// ClickHouse analyzes queries recursively, and expects a main thread's stack.
const STACK_BYTES: usize = 16 << 20;

/// Runs the engine until no command needs it. The process must exit afterwards.
pub async fn serve(project: &Path, library: &Path) -> Result<()> {
    let home = Home::new(project, "clickhouse")?;
    // Released only by the exit, when the engine's files are closed.
    std::mem::forget(home.occupy().await?);
    let (password, port) = (home.password()?, home.port()?);
    let path = |name| home.path(name).to_string_lossy().into_owned();
    home.write("users.xml", &config::users(&password))?;
    home.write("config.xml", &config::server(&path("data"), &path("users.xml"), port))?;

    // The engine forgets its query log, and will not make it again over the old files.
    let _absent_at_first = std::fs::remove_dir_all(home.path("data/data/system"));
    declare_default_database(&home)?;

    let arguments = [
        "clickhouse".to_owned(),
        format!("--config-file={}", path("config.xml")),
        format!("--query={}", config::START_UP),
    ];
    let (library, (ended, mut end)) = (library.to_owned(), tokio::sync::oneshot::channel());
    std::thread::Builder::new()
        .stack_size(STACK_BYTES)
        .spawn(move || ended.send(run_engine(&library, &arguments)))?;

    let url = format!("http://{}:{password}@127.0.0.1:{port}/default", config::USER);
    let client = Client::new(Address::parse(&url)?)?;
    let supervise = async {
        let started = format!("SELECT 1 FROM system.processes WHERE {START_UP_QUERY}");
        while client.column::<u8>(&started).await.unwrap_or_default().is_empty() {
            tokio::time::sleep(POLL).await;
        }
        home.serve(&url, async || mutations::any_running(&client).await.unwrap_or(false)).await?;
        // The engine shuts down in good order when its start-up query ends.
        let _may_lose_the_reply =
            client.execute(&format!("KILL QUERY WHERE {START_UP_QUERY}")).await;
        Ok::<_, Error>(())
    };
    tokio::select! {
        reason = &mut end => return Err(Error::failed(reason.unwrap_or_default())),
        stopping = supervise => stopping?,
    }
    // The engine would wait seconds for an idle connection to close.
    drop(client);
    let stopped = tokio::time::timeout(LONGEST_STOP, end).await;
    stopped.map(|_cancelled| ()).map_err(|_| Error::failed("the engine did not stop when asked"))
}

/// The engine loads only the databases that are declared. A folder that is there already keeps its tables.
fn declare_default_database(home: &Home) -> Result<()> {
    const ANY_UUID: &str = "5a7b0000-0000-4000-8000-000000000001";
    let declaration = "data/metadata/default.sql";
    if home.path(declaration).exists() {
        return Ok(());
    }
    let store = std::fs::read_link(home.path("data/metadata/default")).unwrap_or_default();
    let uuid = store.file_name().map_or(ANY_UUID.into(), |name| name.to_string_lossy());
    std::fs::create_dir_all(home.path("data/metadata"))?;
    home.write(declaration, &format!("ATTACH DATABASE _ UUID '{uuid}' ENGINE = Atomic"))
}

/// Blocks while the engine runs, and returns why it ended.
fn run_engine(library: &Path, arguments: &[String]) -> String {
    type Run = unsafe extern "C" fn(c_int, *const *const c_char) -> *mut c_void;
    type ErrorOf = unsafe extern "C" fn(*mut c_void) -> *const c_char;
    let arguments: Vec<_> =
        arguments.iter().filter_map(|text| CString::new(&**text).ok()).collect();
    let pointers: Vec<_> = arguments.iter().map(|argument| argument.as_ptr()).collect();
    // SAFETY: the signatures are those of chdb.h, the arguments outlive the call, and the library
    // is never unloaded, so the error's text stays valid.
    let run = || unsafe {
        let library = Box::leak(Box::new(Library::new(library)?));
        let result =
            library.get::<Run>(b"chdb_query_cmdline")?(pointers.len() as c_int, pointers.as_ptr());
        let error = library.get::<ErrorOf>(b"chdb_result_error")?(result);
        Ok(if error.is_null() {
            String::new()
        } else {
            CStr::from_ptr(error).to_string_lossy().into_owned()
        })
    };
    run().unwrap_or_else(|error: libloading::Error| format!("cannot load the engine: {error}"))
}
