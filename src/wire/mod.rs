//! The wire protocol and raw BSON, without I/O.

#[macro_use]
mod build;
mod raw;

pub use build::{Builder, DocBuf, Encode, List, ValueBuf};
pub use raw::{Doc, Element, Timestamp, Value, kind};
