//! The only place where names and values become SQL.

use indexmap::IndexSet;
pub use swath_core::text::list;

pub fn identifier(name: &str) -> String {
    format!("`{}`", name.replace('\\', "\\\\").replace('`', "\\`"))
}

pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\\', "\\\\").replace('\'', "\\'"))
}

/// `('a', 'b')`, for `IN`.
pub fn literals<S: AsRef<str>>(texts: impl IntoIterator<Item = S>) -> String {
    let items = list(texts.into_iter().map(|text| literal(text.as_ref())));
    if items.is_empty() { "(NULL)".to_owned() } else { format!("({items})") }
}

pub fn all(conditions: impl IntoIterator<Item = String>) -> String {
    connect(conditions, " AND ", "1")
}

pub fn any(conditions: impl IntoIterator<Item = String>) -> String {
    connect(conditions, " OR ", "0")
}

fn connect(conditions: impl IntoIterator<Item = String>, word: &str, neutral: &str) -> String {
    let terms: IndexSet<_> = conditions.into_iter().filter(|term| term != neutral).collect();
    let mut terms = Vec::from_iter(terms);
    match terms.len() {
        0 => neutral.to_owned(),
        1 => terms.remove(0),
        _ => format!("({})", terms.join(word)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_and_backslashes_stay_text() {
        assert_eq!(identifier(r"a`b\"), r"`a\`b\\`");
        assert_eq!(literals([r"it's\", "x"]), r"('it\'s\\', 'x')");
    }
}
