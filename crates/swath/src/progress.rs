//! Progress on standard error: bars on a terminal, a line now and then anywhere else.

use std::collections::HashMap;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use indicatif::{
    MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressState, ProgressStyle,
};
use serde_json::{Value, json};
use swath_clickhouse::embedded::FetchProgress;
use swath_core::duration::brief;
use swath_core::report::{JobReport, Outcome};
use swath_core::runner::Progress;
use swath_core::text::grouped;

use crate::arguments::LogFormat;

const TICK: Duration = Duration::from_millis(100);
const LINE_EVERY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct JobBars {
    screen: MultiProgress,
    format: LogFormat,
    /// For a runner that stays up: each job's last outcome, so that only news is logged.
    outcomes: Option<Mutex<HashMap<String, Outcome>>>,
    /// Each job's bar, and when it last printed a line.
    bars: Mutex<HashMap<String, (ProgressBar, Instant)>>,
}

impl JobBars {
    pub fn new(format: LogFormat, stays_up: bool) -> Self {
        let bars = Self {
            format,
            outcomes: (stays_up || format == LogFormat::Json).then(Mutex::default),
            ..Self::default()
        };
        if format == LogFormat::Json {
            bars.screen.set_draw_target(ProgressDrawTarget::hidden());
        }
        bars
    }

    /// `details` is an object, which only JSON shows.
    pub fn log(&self, event: &str, message: &str, mut details: Value) {
        let now = jiff::Timestamp::now();
        let level = if details["error"].is_string() { "error" } else { "info" };
        let mut line = json!({ "time": now, "level": level, "event": event, "message": message });
        line.as_object_mut()
            .zip(details.as_object_mut())
            .into_iter()
            .for_each(|(line, details)| line.append(details));
        self.screen.suspend(|| match self.format {
            LogFormat::Text => eprintln!("{now:.0} {message}"),
            LogFormat::Json => eprintln!("{line}"),
        });
    }

    fn update(&self, job: &str, change: impl FnOnce(&ProgressBar)) {
        let mut bars = self.bars.lock().expect("drawing does not panic");
        let (bar, printed) = bars.entry(job.to_owned()).or_insert_with(|| {
            let figures = |state: &ProgressState, out: &mut dyn std::fmt::Write| {
                let total = state.len().unwrap_or(0);
                let _ = out.write_str(&figures(state.pos(), total, state.elapsed()));
            };
            let style =
                bar_style("{spinner} {prefix:.bold} {bar:24.cyan/dim} {figures} {wide_msg}");
            let bar = ProgressBar::new(0).with_style(style.with_key("figures", figures));
            let bar = bar.with_prefix(job.to_owned()).with_finish(ProgressFinish::AndClear);
            let bar = self.screen.add(bar);
            bar.enable_steady_tick(TICK);
            (bar, Instant::now())
        });
        change(bar);
        if self.screen.is_hidden() && printed.elapsed() >= LINE_EVERY {
            *printed = Instant::now();
            let figures = figures(bar.position(), bar.length().unwrap_or(0), bar.elapsed());
            let details =
                json!({ "name": job, "rows_done": bar.position(), "rows_planned": bar.length() });
            self.log("progress", format!("{job}: {figures} {}", bar.message()).trim_end(), details);
        }
    }
}

/// Batches end in lumps, so the rate is the mean since the start.
fn figures(done: u64, total: u64, elapsed: Duration) -> String {
    let counts = format!("{} of {} rows", grouped(done.min(total)), grouped(total));
    match (done, total) {
        (0, 0) => return "working".to_owned(),
        (0, _) => return counts,
        _ => {}
    }
    let rate = done as f64 / elapsed.as_secs_f64();
    let left = Duration::from_secs_f64(total.saturating_sub(done) as f64 / rate);
    format!("{counts}, {}/s, {} left", grouped(rate as u64), brief(left))
}

impl Progress for JobBars {
    fn waiting(&self, job: &str, why: &str) {
        self.update(job, |bar| bar.set_message(why.to_owned()));
    }

    fn planned(&self, job: &str, rows: u64) {
        self.update(job, |bar| {
            bar.set_message("");
            bar.set_length(bar.position() + rows);
        });
    }

    fn advanced(&self, job: &str, rows: u64) {
        self.update(job, |bar| {
            bar.set_message("");
            bar.inc(rows);
        });
    }

    fn reported(&self, report: &JobReport) {
        let Some(outcomes) = &self.outcomes else { return };
        let last = outcomes
            .lock()
            .expect("logging does not panic")
            .insert(report.name.clone(), report.outcome);
        if last != Some(report.outcome) || report.rows_written > 0 || report.error.is_some() {
            let why = report
                .error
                .as_ref()
                .or(report.waiting.as_ref())
                .map(|why| format!(": {why}"))
                .unwrap_or_default();
            let (outcome, rows) = (report.outcome.words(), grouped(report.rows_written));
            self.log(
                "run",
                &format!("{} {outcome}, {rows} written{why}", report.name),
                json!(report),
            );
        }
    }

    fn finished(&self, job: &str) {
        self.bars.lock().expect("drawing does not panic").remove(job);
    }
}

#[derive(Default)]
pub struct FetchBar(OnceLock<ProgressBar>);

impl FetchProgress for FetchBar {
    fn show(&self, step: &str, bytes: u64, total: u64) {
        let bar = self.0.get_or_init(|| {
            let template = "{msg} {bar:24.cyan/dim} {bytes} of {total_bytes}, {eta} left";
            ProgressBar::new(total).with_style(bar_style(template))
        });
        if bar.is_hidden() && bar.message() != step {
            eprintln!("{step}, once for this user");
        }
        bar.set_message(step.to_owned());
        bar.set_position(bytes);
    }

    fn end(&self) {
        self.0.get().inspect(|bar| bar.finish_and_clear());
    }
}

fn bar_style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are valid").progress_chars("━╸─")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_time_left_follows_the_rate_so_far() {
        let shown = super::figures(1_000_000, 4_000_000, std::time::Duration::from_secs(2));
        assert_eq!(shown, "1,000,000 of 4,000,000 rows, 500,000/s, 6.0s left");
    }
}
