//! Commands that change collections, indexes, shard keys, chunks, zones and shards.

pub mod admin;
pub mod chunks;
pub mod colocation;
mod ddl;
pub mod ddl_races;
pub mod ddl_rename;
pub mod placement;
pub mod removal;
pub mod reshard;
pub mod undo;
pub mod zones;
