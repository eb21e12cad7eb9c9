//! `${NAME}` and `${NAME:-default}` in a database's URL.

use crate::{Error, Result};

pub fn expand(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<String> {
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, opened)) = rest.split_once("${") {
        let (inside, after) =
            opened.split_once('}').ok_or_else(|| Error::usage("a `${` has no closing `}`"))?;
        if inside.contains("${") {
            return Err(Error::usage("a `${` cannot stand inside another"));
        }
        let value = match inside.split_once(":-") {
            Some((name, default)) => {
                variable(name).filter(|value| !value.is_empty()).unwrap_or(default.to_owned())
            }
            None => variable(inside).ok_or_else(|| {
                Error::usage(format!("the environment variable `{inside}` is not set"))
            })?,
        };
        expanded.extend([before, &value]);
        rest = after;
    }
    Ok(expanded + rest)
}

#[cfg(test)]
mod tests {
    fn expand(text: &str) -> Option<String> {
        let known = [("HOST", "db"), ("EMPTY", ""), ("ODD", "${HOST}")];
        super::expand(text, |name| known.iter().find(|v| v.0 == name).map(|v| v.1.into())).ok()
    }

    #[test]
    fn variables_and_defaults_are_filled_in_once() {
        assert_eq!(expand("http://${HOST}:${PORT:-8123}/$x").unwrap(), "http://db:8123/$x");
        assert_eq!(expand("${EMPTY:-embedded:clickhouse}").unwrap(), "embedded:clickhouse");
        assert_eq!(expand("${ODD}").unwrap(), "${HOST}");
    }

    #[test]
    fn any_text_is_expanded_wholly_or_refused() {
        let texts = crate::fuzz::texts(&["${", "}", "$", "{", ":-", "HOST", "EMPTY", "é", "="]);
        let expanded: Vec<_> =
            texts.filter_map(|text| expand(&text).map(|result| (text, result))).collect();
        assert!(expanded.iter().any(|(text, result)| text != result));
        assert!(expanded.iter().all(|(text, result)| text.contains("${") == (text != result)));
    }

    #[test]
    fn a_missing_or_malformed_variable_is_an_error() {
        assert_eq!(["${NONE}", "${HOST", "${A:-${HOST}}"].map(expand), [None, None, None]);
    }
}
