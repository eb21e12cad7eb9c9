//! SQL as text: quoting what swath adds, and finding its way through what users wrote.

pub mod civil_time;
pub mod lexer;
pub mod names;
mod quote;
pub mod types;

pub use self::quote::{all, any, identifier, list, literal, literals};
