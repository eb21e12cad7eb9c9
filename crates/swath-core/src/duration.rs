//! Durations as people write them: `90s`, `5m`, `1h30m`, `7 days`.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};
use serde::{Deserialize, Deserializer};

pub fn parse(text: &str) -> Result<Duration, String> {
    let wrong = || format!("`{text}` is not a duration such as `90s`, `5m`, `1h30m` or `7 days`");
    let span: Span = text.trim().parse().map_err(|_| wrong())?;
    if span.get_months() != 0 || span.get_years() != 0 {
        return Err(format!("`{text}` has no fixed length; give it in days"));
    }
    let length = span.to_duration(SpanRelativeTo::days_are_24_hours()).map_err(|_| wrong())?;
    length.try_into().map_err(|_| format!("`{text}` is negative"))
}

/// For `#[serde(deserialize_with)]`.
pub fn optional<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    parse(&String::deserialize(input)?).map(Some).map_err(serde::de::Error::custom)
}

/// The largest unit or two: `850ms`, `2.4s`, `3m 20s`, `5d 2h`.
pub fn brief(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        1..60 => format!("{:.1}s", duration.as_secs_f64()),
        s @ 60..3600 => format!("{}m {}s", s / 60, s % 60),
        s @ 3600..86400 => format!("{}h {}m", s / 3600, s % 3600 / 60),
        s => format!("{}d {}h", s / 86400, s % 86400 / 3600),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_spellings_are_read() {
        for (text, seconds) in [("5m", 300), ("1h30m", 5400), ("7 days", 604_800), ("0s", 0)] {
            assert_eq!(parse(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        assert_eq!(parse("1.5s"), Ok(Duration::from_millis(1500)));
    }

    #[test]
    fn any_text_is_a_duration_that_can_be_shown_or_an_error() {
        let texts = crate::fuzz::texts(&[
            "1",
            "99999999999",
            ".",
            "-",
            " ",
            "d",
            "h",
            "m",
            "s",
            "ms",
            "w",
            "P",
            "T",
            ":",
            "é",
            "ago",
        ]);
        let durations: Vec<_> = texts.filter_map(|text| parse(&text).ok()).collect();
        assert!(durations.len() > 100);
        // Longer ones are shown in more days than a span may have.
        for duration in durations.into_iter().filter(|duration| duration.as_secs() < 1 << 39) {
            let shown = parse(&brief(duration)).unwrap();
            assert!(shown <= duration + Duration::from_millis(50), "{duration:?}");
        }
    }

    #[test]
    fn unclear_lengths_are_refused() {
        for text in ["5", "", "-5m", "1 month", "5M", "soon", "99999999999999999999d"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
