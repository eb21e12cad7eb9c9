//! One turn: lock, recover, then survey and sweep until the job's own writes make no more work.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::board::Upstream;
use super::ledger::Ledger;
use super::sweep::Sweep;
use super::{Deadline, Run, guards};
use crate::job::{Job, Trust};
use crate::report::Outcome;
use crate::slice::Reason;
use crate::{Error, ErrorKind, Result, brakes, schedule};

pub const LOCK_POLL: Duration = Duration::from_millis(100);
/// A turn begins no batch after this long, or after this share of a budget.
const LONGEST_TURN: Duration = Duration::from_secs(20);
const TURNS_IN_A_BUDGET: u32 = 4;
/// A job that feeds its own lookup gets this many rounds to settle.
const MOST_ROUNDS: usize = 12;

pub async fn take(
    run: &Run<'_>,
    at: usize,
    upstream: &Upstream,
    ledger: &mut Ledger<'_>,
) -> Result<Outcome> {
    let (node, deadline) = (&run.workspace.nodes[at], &run.options.deadline);
    let job = node.job()?;
    let out_of_time = Ok(Outcome::OutOfBudget);
    let table = node.table().and_then(|table| run.tables.get(&table));
    let admission = async {
        run.workspace.check_writable(at).await?;
        let table = futures_util::future::OptionFuture::from(table.map(|table| table.lock())).await;
        let turn = run.shares[&*node.entry.database_name].turns.acquire().await;
        brakes::paused(node).await.map(|pause| (pause, (table, turn)))
    };
    let Some((pause, _admitted)) = deadline.idle(admission).await.transpose()? else {
        return out_of_time;
    };
    ledger.pause(pause.clone());
    if pause.is_some() || run.options.max_slices == Some(0) {
        return deadline.idle(look(run, at, &*job, ledger)).await.unwrap_or(out_of_time);
    }
    let waiting = || run.progress.waiting(&node.entry.name, "waiting for another runner");
    let Some(_lock) = deadline.wrap_up(lock(&*job, deadline, waiting)).await.transpose()? else {
        return out_of_time;
    };
    if deadline.idle(job.recover()).await.transpose()?.is_none() {
        ledger.note("the server is still applying an earlier run's write");
        return out_of_time;
    }
    rounds(run, at, &*job, upstream, ledger).await
}

/// Waits a while for the job's lock, calling `waiting` each time that it is found taken.
pub async fn lock(
    job: &dyn Job,
    deadline: &Deadline,
    waiting: impl Fn(),
) -> Result<Box<dyn Send + Sync>> {
    let (started, (patience, holder)) = (Instant::now(), job.lock_terms());
    loop {
        if let Some(lock) = job.try_lock().await? {
            return Ok(lock);
        }
        if started.elapsed() > patience || deadline.left().is_some_and(|left| left <= LOCK_POLL) {
            return Err(Error::new(ErrorKind::LockedOut, holder));
        }
        waiting();
        sleep(LOCK_POLL).await;
    }
}

/// Writes nothing.
async fn look(run: &Run<'_>, at: usize, job: &dyn Job, ledger: &mut Ledger<'_>) -> Result<Outcome> {
    let pass = run.workspace.survey(at, job, Trust::Frontier).await?;
    let queue = schedule::queue(pass.survey(), run.workspace.nodes[at].entry.recheck);
    let queue = ledger.admit(pass.survey(), queue, &Upstream::default());
    ledger.set_conflicts(pass.list_conflicts());
    if run.options.max_slices == Some(0) {
        let due: Vec<_> = queue.iter().map(|(slice, _)| *slice).collect();
        ledger.report.rows_pending = pass.count(&due).await?;
    }
    Ok(ledger.outcome())
}

async fn rounds(
    run: &Run<'_>,
    at: usize,
    job: &dyn Job,
    upstream: &Upstream,
    ledger: &mut Ledger<'_>,
) -> Result<Outcome> {
    let (node, deadline) = (&run.workspace.nodes[at], &run.options.deadline);
    let share =
        deadline.budget.map_or(LONGEST_TURN, |all| LONGEST_TURN.min(all / TURNS_IN_A_BUDGET));
    let turn_ends = Instant::now() + share;
    let mut guarded = false;
    let mut rows_at_first = None;
    for round in 0..MOST_ROUNDS {
        let survey = run.workspace.survey_for_work(at, job);
        let Some(pass) = deadline.idle(survey).await.transpose()? else {
            return Ok(Outcome::OutOfBudget);
        };
        let mut queue = schedule::queue(pass.survey(), node.entry.recheck);
        // Rows that keep arriving are the next run's, or this one might never end.
        queue.retain(|(_, reason)| match round {
            0 => true,
            1 => reason.is_known_work(),
            _ => *reason == Reason::ChangedLookup,
        });
        ledger.set_conflicts(pass.list_conflicts());
        let mut queue = ledger.admit(pass.survey(), queue, upstream);
        if let Some(most) = run.options.max_slices {
            queue.truncate(most.saturating_sub(ledger.slices_visited()));
        }
        // Should this fail, the next recovery tidies up.
        let release = async || drop(deadline.wrap_up(pass.release()).await);
        if !queue.is_empty() && !guarded {
            let verdict = deadline.idle(guards::check(node.entry)).await;
            if !matches!(verdict, Some(Ok(()))) {
                release().await;
                return verdict.transpose().map(|_| Outcome::OutOfBudget);
            }
            guarded = true;
        }
        let swept = Sweep::new(run, node, &*pass, queue, turn_ends, ledger).run().await;
        let (again, ()) = tokio::join!(deadline.wrap_up(pass.finish()), release());
        ledger.set_conflicts(pass.list_conflicts());
        let is_sound = swept.as_ref().err().is_none_or(|error| error.kind == ErrorKind::Data);
        let errors =
            Vec::from_iter(swept.err().into_iter().chain(again.clone().and_then(Result::err)));
        match Error::all(&errors) {
            // Bad rows in one turn must not cost the slices of the next.
            Some(error) if is_sound && ledger.has_yielded => {
                ledger.fail_later(error);
                return Ok(Outcome::OutOfBudget);
            }
            Some(error) => return Err(error),
            None => {}
        }
        match (again.transpose()?, ledger.outcome()) {
            (Some(true), Outcome::Done) => rows_at_first.get_or_insert(ledger.rows_owned()),
            (None, _) => return Ok(Outcome::OutOfBudget),
            (_, outcome) => return Ok(outcome),
        };
        ledger.expect_changes();
    }
    // While the application adds rows, a lookup that keeps changing proves nothing.
    if rows_at_first != Some(ledger.rows_owned()) {
        return Ok(Outcome::Done);
    }
    Err(Error::failed(format!(
        "the job's own writes still change its input after {MOST_ROUNDS} rounds, so its definition \
         has no stable answer"
    )))
}
