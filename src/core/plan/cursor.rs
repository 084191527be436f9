//! What a plan says about the cursor that gives its results.

use crate::core::wire::ValueBuf;

/// The field in which shards send each document's sort key: an array, one value per sort field,
/// with arrays reduced and strings turned into collation keys.
pub const SORT_KEY: &str = "_shardgateSortKey";

/// The field in which shards say whether they own a document, where they can't filter by that.
pub const OWNED: &str = "_shardgateOwned";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct MergeSpec {
    /// Per sort field, whether it descends. If empty, the sources follow one another, so that pages
    /// of an unsorted query fit together as they do on one server.
    pub descending: Vec<bool>,
    /// The hint of the index whose keys the documents carry in place of sort keys. Only a shard may know
    /// its directions, so `descending` is a placeholder until one has answered.
    pub index: Option<ValueBuf>,
    pub skip: u64,
    pub limit: Option<u64>,
    /// Documents may carry [`OWNED`], and a bare distance as their sort key.
    pub needs_rework: bool,
}

/// How long a cursor on one shard goes on.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Lifetime {
    #[default]
    Finite,
    /// The cursor is tailable, on a capped collection.
    Tailing,
}
