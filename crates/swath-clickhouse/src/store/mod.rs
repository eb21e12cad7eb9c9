//! The records that swath keeps about jobs and tables.
//!
//! [`checkpoints`] are a cache, by job. The rest is [`durable`], by table: it protects stored rows,
//! and only `teardown --force` removes it.

pub mod checkpoints;
pub mod durable;
pub mod format_1;
pub mod horizons;
pub mod joined_tables;
pub mod slice_checkpoints;
pub mod tombstones;
