//! `ask` and `replay`.

use serde_json::json;
use swath_core::Result;
use swath_core::project::Project;
use swath_core::text::{counted, grouped, list, table};
use swath_worlds::Simulation;
use swath_worlds::ask::Answer::{Chance, Spread};

use crate::arguments::Ask;
use crate::output::{Answer, faint, good};

const LONGEST_BAR: u64 = 48;

pub async fn ask(
    project: &Project,
    Ask { job, expression, given, list: lists }: &Ask,
) -> Result<Answer> {
    let (simulation, expression) = (Simulation::of(project.job(job)?)?, expression.join(" "));
    if *lists {
        let outcomes = simulation.outcomes(&expression).await?;
        return Ok(Answer::new(json!({ "outcomes": outcomes }), outcomes));
    }
    let answer = simulation.ask(&expression, given.as_deref()).await?;
    let lines = match &answer {
        Chance { probability, interval: [low, high], matching_worlds, worlds } => {
            let [chance, low, high] = [*probability, *low, *high].map(percent);
            let detail = format!(
                "{} of {}; 95% interval {low} to {high}",
                grouped(*matching_worlds),
                counted(*worlds, "world")
            );
            vec![format!("{}  {}", good(&chance), faint(&detail))]
        }
        Spread { mean, deviation, quantiles, histogram, worlds, undefined_worlds } => {
            let most = histogram.iter().map(|bin| bin.worlds).max().unwrap_or(1);
            let bar = |worlds: u64| "█".repeat((worlds * LONGEST_BAR).div_ceil(most) as usize);
            let bins: Vec<_> = histogram
                .iter()
                .map(|bin| vec![short(bin.from), grouped(bin.worlds), bar(bin.worlds)])
                .collect();
            let mut lines = vec![
                format!(
                    "mean {}, deviation {}, in {}",
                    good(&short(*mean)),
                    short(*deviation),
                    counted(*worlds, "world")
                ),
                list(quantiles.iter().map(|(name, value)| format!("{name} {}", short(*value)))),
            ];
            lines.extend((*undefined_worlds > 0).then(|| {
                format!("not a finite number in {}", counted(*undefined_worlds, "world"))
            }));
            [lines, table(&["from", "worlds", ""], &bins)].concat()
        }
    };
    Ok(Answer::new(answer, lines))
}

/// The places after the point that show so many digits of a number.
fn places(number: f64, digits: i32) -> usize {
    if number == 0.0 {
        0
    } else {
        (digits - 1 - number.abs().log10().floor() as i32).max(0) as usize
    }
}

/// What is only nearly impossible, or nearly certain, is not rounded to that.
fn percent(share: f64) -> String {
    let places = places(share.min(1.0 - share) * 100.0, 1).clamp(2, 6);
    format!("{:.places$}%", share * 100.0)
}

fn short(number: f64) -> String {
    let places = places(number, 3).max(3);
    format!("{number:.places$}").trim_end_matches('0').trim_end_matches('.').to_owned()
}

pub fn replay(project: &Project, job: &str, game: &str, world: u32) -> Result<Answer> {
    let plays = Simulation::of(project.job(job)?)?.replay(game, world)?;
    Ok(Answer::new(&plays, plays.table()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_numbers_are_not_shown_as_zero() {
        assert_eq!(
            [0.0, 120.0, 2.345_67, -0.000_412_3].map(short),
            ["0", "120", "2.346", "-0.000412"]
        );
        assert_eq!(
            [0.0, 0.5, 0.999_97, 1.0].map(percent),
            ["0.00%", "50.00%", "99.997%", "100.00%"]
        );
    }
}
