//! `simulate`: plays a [`Model`] in many worlds and stores its outcomes; and `ask`, which reads them.
//! Nothing here knows what is being simulated.

pub mod ask;
mod command;
mod job;
mod model;
mod pass;
mod planes;
mod plays;
mod produce;
mod simulator;
mod store;

pub use self::job::{ModelMaker, Simulation, definer};
pub use self::model::{BLOCK, Block, Dice, Model};
pub use self::plays::{PlayColumn, PlayKind, Plays};
