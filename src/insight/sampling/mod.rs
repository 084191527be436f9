//! Samples of a collection's documents, and how a key's values are spread among them.

pub mod documents;
pub mod histogram;
