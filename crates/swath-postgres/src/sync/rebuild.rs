//! Queues every key in the bulk lane, a stretch at a time: those of the SELECT, and those of the target.

use serde::Deserialize;
use swath_core::{ErrorKind, Result};

use super::SyncJob;
use super::capture::Capture;
use super::queue::{Key, Lane};
use super::stretch::{NO_ACTION, Stretch, Taken};
use crate::connection::Session;
use crate::query::estimated_rows;
use crate::sql::{literal, text_array};
use crate::state;

const KEYS_A_STRETCH: u64 = 100_000;
const ASKED: &str = "rebuild asked";
/// The `side` of the requests that [`super::build`] serves.
pub const BUILD: u8 = 3;

pub async fn ask(job: &SyncJob, session: &Session) -> Result<()> {
    ask_for(job, session, "1").await
}

/// Only under the job's installation lock, since two builds would insert the same rows.
pub async fn ask_to_build(job: &SyncJob, session: &Session) -> Result<()> {
    let side = format!(
        "CASE WHEN EXISTS (SELECT FROM {}) OR EXISTS (SELECT FROM {}) THEN 1 ELSE {BUILD} END",
        job.target.name,
        requests(job)
    );
    ask_for(job, session, &side).await
}

async fn ask_for(job: &SyncJob, session: &Session, select_side: &str) -> Result<()> {
    // An empty target has no keys that the SELECT could lack, so its side is left out.
    let insert = format!(
        "INSERT INTO _swath.rebuilds (job, side) SELECT {}, side FROM (VALUES ({select_side}), (2)) sides (side) \
         WHERE side != 2 OR EXISTS (SELECT FROM {}); SELECT floor(extract(epoch FROM now()))",
        literal(&job.station.job),
        job.target.name
    );
    let [now] = session.numbers(&insert).await?;
    state::save(session, &job.station.job, ASKED, &now)
}

/// When a rebuild was last asked for.
pub async fn last(job: &SyncJob) -> Result<Option<u64>> {
    let records = state::load(&job.station.pool, &job.station.job, ASKED).await?;
    Ok(records.into_iter().next().map(|(_, at)| at))
}

pub async fn estimate(job: &SyncJob, select: &str) -> Result<u64> {
    let session = job.station.begin().await?;
    let rows = estimated_rows(&session, select).await?;
    session.rollback().await.map(|()| rows)
}

#[derive(Deserialize)]
struct Request {
    ctid: String,
    asked: String,
    /// 1 for the SELECT's keys, 2 for the target's, and 0, from a `TRUNCATE`, for both.
    side: u8,
    after: Option<Key>,
}

/// Returns false if there is no rebuild that nobody else is advancing.
pub async fn advance(job: &SyncJob) -> Result<bool> {
    let session = job.station.begin_long().await?;
    let newest = format!(
        "SELECT ctid, asked, side, after FROM {} AND side != {BUILD} ORDER BY asked DESC, side LIMIT 2 FOR UPDATE SKIP LOCKED",
        requests(job)
    );
    let newest: Vec<Request> = session.all(&newest).await?;
    let Some(first) = newest.first() else { return session.rollback().await.map(|()| false) };
    let taken = serve(job, &session, first, &Taken::default()).await?;
    // The sides have most keys in common. Kept abreast, they meet in the queue, and are recomputed once.
    if let [Request { side: 1, .. }, second @ Request { side: 2, .. }] = &newest[..] {
        serve(job, &session, second, &taken).await?;
    }
    session.commit().await.map(|()| true)
}

/// The job's, for a `FROM`.
pub fn requests(job: &SyncJob) -> String {
    format!("_swath.rebuilds WHERE job = {}", literal(&job.station.job))
}

async fn serve(job: &SyncJob, session: &Session, request: &Request, lead: &Taken) -> Result<Taken> {
    let Request { ctid, side, after, .. } = request;
    if after.is_none() {
        // Beginning now, it covers all that earlier requests asked for.
        let covered = format!(
            "SELECT ctid FROM {} AND (side = {side} OR side = {BUILD} AND {side} = 1) AND ctid != {}::tid FOR UPDATE SKIP LOCKED",
            requests(job),
            literal(ctid)
        );
        session
            .execute(&format!("DELETE FROM _swath.rebuilds WHERE ctid = ANY (ARRAY({covered}))"))
            .await?;
    }
    let taken = match side {
        0 => ask(job, session).await.map(|()| Taken::default())?,
        1 => queue_stretch(job, session, &format!("({})", job.select), request, lead).await?,
        _ => queue_stretch(job, session, &job.target.name, request, lead).await?,
    };
    move_on(session, ctid, taken.stop.as_ref());
    Ok(taken)
}

/// Leaves a request after the key, or ends it.
pub fn move_on(session: &Session, ctid: &str, stop: Option<&Key>) {
    let change = stop.map_or("DELETE FROM _swath.rebuilds".to_owned(), |key| {
        format!("UPDATE _swath.rebuilds SET after = {}", text_array(key))
    });
    session.later(&format!("{change} WHERE ctid = {}::tid", literal(ctid)));
}

pub fn timestamp(asked: &str) -> String {
    format!("{}::timestamptz", literal(asked))
}

pub async fn enqueue(stretch: &Stretch<'_>, session: &Session, asked: &str) -> Result<Taken> {
    let insert = stretch.job.queue.enqueue("swath_stretch", &timestamp(asked), Lane::Bulk);
    stretch.take(session, &format!("swath_queued AS ({insert}), {NO_ACTION}")).await
}

/// It ends where `lead` did, if that is near.
async fn queue_stretch(
    job: &SyncJob,
    session: &Session,
    relation: &str,
    Request { after, asked, .. }: &Request,
    lead: &Taken,
) -> Result<Taken> {
    let (after, last) = (after.as_ref(), lead.stop.as_ref());
    let limit = KEYS_A_STRETCH.max(lead.rows * 2);
    let mut stretch = Stretch { job, relation, columns: &job.key, after, last, limit };
    if !stretch.is_streamed(session).await? {
        (stretch.last, stretch.limit) = (None, i64::MAX as u64);
    }
    if stretch.last.is_some() {
        stretch.check_no_null_is_passed(session).await?;
    }
    session.later("SAVEPOINT stretch");
    match enqueue(&stretch, session, asked).await {
        // A bad row in the SELECT's own conditions: the keys that `watch` gives can be tried one by one.
        Err(error) if error.kind == ErrorKind::Data && !job.captures.is_empty() => {
            let append =
                |capture: &Capture| capture.append_rows(&capture.source.name, &timestamp(asked));
            let appends = Vec::from_iter(job.captures.iter().map(append)).join("; ");
            session.execute(&format!("ROLLBACK TO stretch; {appends}")).await?;
            Ok(Taken::default())
        }
        taken => taken.map(|taken| Taken { stop: taken.stop.or(stretch.last.cloned()), ..taken }),
    }
}
