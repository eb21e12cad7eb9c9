//! The part of swath that knows no database: the project file, the job graph, the runner and its
//! reports. A database crate implements the traits in [`job`]; everything else exists once, here.

mod brakes;
pub mod digest;
pub mod duration;
pub mod embedded;
pub mod error;
mod graph;
pub mod inspect;
pub mod job;
pub mod monitor;
pub mod project;
pub mod range;
pub mod report;
pub mod retention;
pub mod runner;
pub mod schedule;
pub mod slice;
pub mod text;
pub mod workspace;

pub use error::{Error, ErrorKind, Result};

#[cfg(test)]
mod fuzz {
    /// Seeded strings of a parser's own pieces.
    pub fn texts(pieces: &[&str]) -> impl Iterator<Item = String> {
        let mut random = fastrand::Rng::with_seed(1);
        (0..200_000).map(move |_| {
            (0..random.usize(..9)).map(|_| pieces[random.usize(..pieces.len())]).collect()
        })
    }
}
