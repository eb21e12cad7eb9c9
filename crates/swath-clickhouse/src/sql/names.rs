//! The column names and number literals in an expression, so that they can be replaced.

use std::collections::BTreeSet;
use std::ops::Range;

use super::lexer::{Kind, Token, code};

/// A name that may be a column, or a number with a fraction, outside any subquery.
pub struct Operand {
    pub what: What,
    /// The functions that it is an argument of, outermost first.
    pub within: Vec<String>,
    span: Range<usize>,
}

pub enum What {
    Name(String),
    /// A literal such as `0.1` that is added, subtracted, multiplied or divided by.
    Fraction(String),
}

pub fn operands(expression: &str) -> Vec<Operand> {
    let code = code(expression);
    let bound = lambda_parameters(&code);
    let is = |at: Option<usize>, any: &[&str]| {
        at.and_then(|at| code.get(at)).is_some_and(|token| any.iter().any(|text| token.is(text)))
    };
    // For each open bracket: the function that it belongs to, if any; `None` marks a subquery.
    let mut open: Vec<Option<Option<String>>> = Vec::new();
    let mut found = Vec::new();
    for (at, token) in code.iter().enumerate() {
        let (before, after) = (at.checked_sub(1), Some(at + 1));
        let what = match token.name() {
            _ if token.is("(") => {
                let function =
                    before.and_then(|at| code[at].name()).filter(|_| !is(before, KEYWORDS));
                open.push((!is(after, &["SELECT", "WITH"])).then_some(function));
                continue;
            }
            _ if token.is(")") => {
                open.pop();
                continue;
            }
            Some(_) if is(after, &["("]) || is(before, &[".", "AS"]) => continue,
            Some(_) if is_unit_or_keyword(&code, at) => continue,
            Some(name) if !bound.contains(&name) => What::Name(name),
            None if is_fraction(token)
                && !is(after, &["/", ":"])
                && (is(before, &["*", "+", "-", "/"]) || is(after, &["*", "+", "-"])) =>
            {
                What::Fraction(token.text.to_owned())
            }
            _ => continue,
        };
        if let Some(functions) = open.iter().cloned().collect::<Option<Vec<_>>>() {
            let within = functions.into_iter().flatten().collect();
            found.push(Operand { what, within, span: token.start..token.end() });
        }
    }
    found
}

/// Words that can stand before a bracket without being a function.
const KEYWORDS: &[&str] = &["AND", "OR", "NOT", "WHEN", "THEN", "ELSE", "CASE", "BETWEEN"];

/// A word where no column can stand, as `year` in `EXTRACT(year FROM at)`, or any word after a value.
fn is_unit_or_keyword(code: &[Token], at: usize) -> bool {
    match &code[..at] {
        [.., function, _] if function.is("EXTRACT") => {
            code.get(at + 1).is_some_and(|t| t.is("FROM"))
        }
        [.., value] if value.is(")") || matches!(value.kind, Kind::Number | Kind::Text) => true,
        [.., word, value] if word.is("INTERVAL") => {
            value.name().is_some() && !KEYWORDS.iter().any(|keyword| value.is(keyword))
        }
        _ => false,
    }
}

pub fn names(expression: &str) -> BTreeSet<String> {
    let name = |operand: Operand| match operand.what {
        What::Name(name) => Some(name),
        What::Fraction(_) => None,
    };
    operands(expression).into_iter().filter_map(name).collect()
}

pub fn replace(expression: &str, with: impl Fn(&Operand) -> Option<String>) -> String {
    let mut replaced = expression.to_owned();
    for operand in operands(expression).iter().rev() {
        if let Some(text) = with(operand) {
            replaced.replace_range(operand.span.clone(), &text);
        }
    }
    replaced
}

pub fn substitute(expression: &str, name: &str, sql: &str) -> String {
    replace(expression, |operand| {
        matches!(&operand.what, What::Name(found) if found == name).then(|| sql.to_owned())
    })
}

fn is_fraction(token: &Token) -> bool {
    let digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    token.kind == Kind::Number
        && token.text.split_once('.').is_some_and(|(a, b)| digits(a) && digits(b))
}

fn lambda_parameters(code: &[Token]) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for arrow in (1..code.len()).filter(|&at| code[at].is("->")) {
        let before = code[..arrow].iter().rev();
        let count = if code[arrow - 1].is(")") {
            before.clone().take_while(|t| !t.is("(")).count()
        } else {
            1
        };
        names.extend(before.take(count).filter_map(Token::name));
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_free_names_are_columns() {
        let expression = "f(a, 'b') + `c d`.e + (SELECT g FROM h) + arrayMap((x, y) -> x, i)[1]";
        assert_eq!(Vec::from_iter(names(expression)), ["a", "c d", "i"]);
    }

    #[test]
    fn a_unit_of_time_is_not_a_column() {
        let found = names("EXTRACT(year FROM a + INTERVAL 1 day - INTERVAL b hour) + interval * c");
        assert!(["a", "b", "c"].iter().all(|name| found.contains(*name)), "{found:?}");
        assert!(["year", "day", "hour"].iter().all(|name| !found.contains(*name)), "{found:?}");
    }

    #[test]
    fn operands_are_replaced_in_place() {
        let replaced = replace("round(a * 0.25, 2) + pow(a, 0.5)", |operand| match &operand.what {
            What::Name(name) => Some(format!("{}:{name}", operand.within.join("/"))),
            What::Fraction(text) => Some(format!("<{text}>")),
        });
        assert_eq!(replaced, "round(round:a * <0.25>, 2) + pow(pow:a, 0.5)");
    }
}
