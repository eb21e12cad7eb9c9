//! The server analyzes a mutation again for each part, at a cost for each function that it spells
//! out, so what an assignment repeats is given a name.

use std::cell::RefCell;

use indexmap::IndexSet;

use crate::state;

/// For one assignment, since the server may apply assignments apart, or two mutations' together.
pub struct Aliases {
    stem: String,
    pieces: RefCell<IndexSet<String>>,
}

impl Aliases {
    pub fn new() -> Self {
        Self { stem: state::unique(), pieces: RefCell::default() }
    }

    /// A name to write in place of some SQL, which may hold earlier names.
    pub fn of(&self, piece: &str) -> String {
        self.name(self.pieces.borrow_mut().insert_full(piece.to_owned()).0)
    }

    /// Spells each name out where it first stands.
    pub fn defined_in(&self, sql: String) -> String {
        self.pieces.borrow().iter().enumerate().rfold(sql, |sql, (at, piece)| {
            let name = self.name(at);
            sql.replacen(&name, &format!("({piece} AS {name})"), 1)
        })
    }

    fn name(&self, at: usize) -> String {
        format!("__sw_{at}_{}", self.stem)
    }
}
