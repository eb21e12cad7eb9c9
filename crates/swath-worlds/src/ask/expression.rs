//! Arithmetic, comparisons, AND, OR and NOT over outcomes, compiled to steps on a stack.

use swath_core::{Error, Result};

const DEEPEST: usize = 100;
const LONGEST: usize = 100_000;

/// Leaves its results in place of the left operands.
type Operator = fn(&mut [f64], &[f64]);

/// A loop of its own for each operator, so that it can use vector instructions.
macro_rules! each {
    (|$a:pat_param, $b:ident| $result:expr) => {
        |left, right| {
            for (slot, &$b) in left.iter_mut().zip(right) {
                let $a = *slot;
                *slot = $result;
            }
        }
    };
}

/// Each operator's spellings, how tightly it binds, and what it does.
const OPERATORS: [(&[&str], u8, Operator); 12] = [
    (&["OR"], 1, each!(|a, b| f64::from(a != 0.0 || b != 0.0))),
    (&["AND"], 2, each!(|a, b| f64::from(a != 0.0 && b != 0.0))),
    (&["<="], COMPARING, each!(|a, b| f64::from(a <= b))),
    (&[">="], COMPARING, each!(|a, b| f64::from(a >= b))),
    (&["!=", "<>"], COMPARING, each!(|a, b| f64::from(a != b))),
    (&["==", "="], COMPARING, each!(|a, b| f64::from(a == b))),
    (&["<"], COMPARING, each!(|a, b| f64::from(a < b))),
    (&[">"], COMPARING, each!(|a, b| f64::from(a > b))),
    (&["+"], 5, each!(|a, b| a + b)),
    (&["-"], 5, each!(|a, b| a - b)),
    (&["*"], 6, each!(|a, b| a * b)),
    (&["/"], 6, each!(|a, b| a / b)),
];
const NEGATING: u8 = 3;
const COMPARING: u8 = 4;
const TIGHTEST: u8 = 7;

enum Step {
    Number(f64),
    Outcome(String),
    Apply(Operator),
}

pub struct Expression {
    steps: Vec<Step>,
    /// It is true or false, not a number.
    pub is_condition: bool,
}

struct Parser<'a> {
    rest: &'a str,
    steps: Vec<Step>,
}

fn is_in_name(character: char) -> bool {
    character.is_alphanumeric() || "_.".contains(character)
}

impl Expression {
    pub fn parse(text: &str) -> Result<Self> {
        if text.len() > LONGEST {
            return Err(Error::usage("an expression has at most 100,000 characters"));
        }
        let mut parser = Parser { rest: text.trim(), steps: Vec::new() };
        let is_condition = parser.binding(0, 0)?;
        if parser.rest.is_empty() {
            Ok(Self { steps: parser.steps, is_condition })
        } else {
            Err(parser.expected("an operator"))
        }
    }

    pub fn outcomes(&self) -> impl Iterator<Item = &String> {
        self.steps
            .iter()
            .filter_map(|step| if let Step::Outcome(name) = step { Some(name) } else { None })
    }

    pub fn evaluate(&self, worlds: usize, outcome: impl Fn(&str) -> Vec<f64>) -> Vec<f64> {
        let mut stack: Vec<Vec<f64>> = Vec::new();
        for step in &self.steps {
            match step {
                Step::Number(number) => stack.push(vec![*number; worlds]),
                Step::Outcome(name) => stack.push(outcome(name)),
                Step::Apply(operator) => {
                    let right = stack.pop().unwrap_or_default();
                    if let Some(left) = stack.last_mut() {
                        operator(left, &right);
                    }
                }
            }
        }
        stack.pop().unwrap_or_default()
    }
}

impl Parser<'_> {
    fn expected(&self, what: &str) -> Error {
        let place = if self.rest.is_empty() {
            "at the end".to_owned()
        } else {
            format!("at `{:.30}`", self.rest)
        };
        Error::usage(format!("expected {what} {place}"))
    }

    fn take(&mut self, token: &str) -> bool {
        let Some((start, rest)) = self.rest.split_at_checked(token.len()) else { return false };
        let is_there = start.eq_ignore_ascii_case(token)
            && !(token.starts_with(is_in_name) && rest.starts_with(is_in_name));
        if is_there {
            self.rest = rest.trim_start();
        }
        is_there
    }

    /// Parses operators that bind more tightly than `floor`, and returns whether they make a condition.
    fn binding(&mut self, floor: u8, depth: usize) -> Result<bool> {
        if depth > DEEPEST {
            return Err(Error::usage(format!("an expression nests at most {DEEPEST} deep")));
        }
        let (mut is_condition, mut last) = (self.operand(depth)?, 0);
        while let Some(&(_, power, operator)) = OPERATORS.iter().find(|(spellings, power, _)| {
            *power > floor && spellings.iter().any(|token| self.take(token))
        }) {
            if power == COMPARING && last == COMPARING {
                return Err(Error::usage("comparisons do not chain; join them with AND"));
            }
            self.binding(power, depth + 1)?;
            self.steps.push(Step::Apply(operator));
            (is_condition, last) = (power <= COMPARING, power);
        }
        Ok(is_condition)
    }

    fn operand(&mut self, depth: usize) -> Result<bool> {
        let prefixes: [(_, _, Operator); 2] = [
            ("NOT", NEGATING, each!(|_, b| f64::from(b == 0.0))),
            ("-", TIGHTEST, each!(|_, b| -b)),
        ];
        if let Some((_, power, operator)) =
            prefixes.into_iter().find(|(token, ..)| self.take(token))
        {
            self.steps.push(Step::Number(0.0));
            self.binding(power, depth + 1)?;
            self.steps.push(Step::Apply(operator));
            return Ok(power == NEGATING);
        }
        if self.take("(") {
            let is_condition = self.binding(0, depth + 1)?;
            return if self.take(")") { Ok(is_condition) } else { Err(self.expected("`)`")) };
        }
        let quoted = self.rest.strip_prefix('"').and_then(|rest| rest.split_once('"'));
        let (word, rest) = quoted.unwrap_or(
            self.rest.split_at(self.rest.find(|c| !is_in_name(c)).unwrap_or(self.rest.len())),
        );
        if word.is_empty() {
            return Err(self.expected("an outcome or a number"));
        }
        let number =
            word.parse().ok().filter(|number: &f64| number.is_finite() && quoted.is_none());
        self.steps.push(number.map_or_else(|| Step::Outcome(word.to_owned()), Step::Number));
        self.rest = rest.trim_start();
        Ok(false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(text: &str) -> Result<(f64, bool)> {
        Expression::parse(text).map(|parsed| {
            (parsed.evaluate(1, |name| vec![name.len() as f64])[0], parsed.is_condition)
        })
    }

    #[test]
    fn operators_bind_as_in_sql() {
        assert_eq!(value("1 + 2 * -G.abc - 8 / 2 / 2").unwrap(), (-11.0, false));
        assert_eq!(value("not 1 > 2 and ORDER = 5 OR 0").unwrap(), (1.0, true));
        assert_eq!(value("(1 < 2) + (\"a b\" <> 3)").unwrap(), (1.0, false));
    }

    #[test]
    fn any_text_gives_a_value_or_an_error() {
        for text in [
            "",
            "1 <",
            "(1",
            "1 2",
            "1 < 2 < 3",
            &"(".repeat(50_000),
            &"NOT ".repeat(20_000),
            &"1+".repeat(60_000),
        ] {
            assert!(value(text).is_err(), "{text:.20}");
        }
        let (pieces, mut random) = (
            ["(", ")", "NOT ", "-", "é", "1", "a", "<", "=", " AND ", "\"", ".", "*", " "],
            fastrand::Rng::with_seed(1),
        );
        let texts = (0..50_000).map(|_| {
            (0..random.usize(..9)).map(|_| pieces[random.usize(..pieces.len())]).collect::<String>()
        });
        assert!(texts.filter(|text| value(text).is_ok()).count() > 1000);
    }
}
