/// Why a key pattern, a key or a range can't be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("the shard key {pattern} can't be used: {problem}")]
    Pattern { pattern: String, problem: String },

    #[error("the shard key field '{path}' is an array or lies inside one; give it a single value")]
    Array { path: String },

    #[error("the shard key field '{path}' has the deprecated type undefined; use null")]
    Undefined { path: String },

    #[error("the shard key field '{path}' holds the deprecated type DBPointer; use an ObjectId or a DBRef")]
    DbPointer { path: String },

    #[error("a field name on the shard key path '{path}' appears twice in one document; remove one")]
    Repeated { path: String },

    #[error(
        "the shard key field '{path}' is Timestamp(0, 0), which the server replaces with the time of \
         the write; give it a real timestamp"
    )]
    EmptyTimestamp { path: String },

    #[error("the shard key has {expected} fields but got {given} values; give one value for each field")]
    Count { expected: usize, given: usize },

    #[error("the bound {bound} doesn't fit the shard key {pattern}; give exactly its fields, in its order")]
    BoundFields { bound: String, pattern: String },

    #[error(
        "the bound of the hashed field '{path}' must be a 64-bit integer (NumberLong), MinKey or MaxKey; \
         convertShardKeyToHashed() gives the hash of a value"
    )]
    BoundNotHash { path: String },

    #[error(
        "a chunk bound of '{path}' is a document that holds a string, which a shard can't compare exactly \
         under a collation; use the collation {{locale: \"simple\"}}, or retry when chunks have stopped moving"
    )]
    CollatedBound { path: String },

    #[error("the key ranges overlap or are out of order; give sorted, disjoint ranges")]
    UnsortedRanges,
}
