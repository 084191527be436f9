//! Commits a transaction on several shards, though a plain mongod can't prepare one.
//!
//! The transaction's first shard is its *decider*. Each other shard that it wrote on stores an intent with the
//! new documents. The decider's commit, which includes a decision, is then the commit of the whole. A shard that
//! loses its part after that gets it back from the intent, by a *redo*.
//!
//! [`protocol`] is what the transaction's own proxy does, and [`resolver`] what any proxy does for a commit that
//! has stalled. Both act through [`access`], so that the simulator runs them too.

pub mod access;
pub mod change;
pub mod commands;
pub mod probes;
pub mod protocol;
mod redo;
pub mod resolver;
pub mod snapshot;
pub mod stand_in;
