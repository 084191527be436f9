//! The wire protocol and raw BSON, without I/O.

#[macro_use]
mod build;
mod compress;
mod message;
mod raw;
mod record;
mod reply;

pub use build::{Builder, DocBuf, Encode, List, ValueBuf};
pub use compress::Compressor;
pub use message::{Frame, Header, Message, Outgoing, Preview, Sequence, frame_length};
pub use raw::{Doc, Element, Elements, Timestamp, Value, kind, pack, unpack};
pub use record::read_record;
pub use reply::{cursor_reply, term_of_election, upserted};

pub const DOCUMENT_BYTES_MAX: usize = 16 * 1024 * 1024;
pub const MESSAGE_BYTES_MAX: usize = 48_000_000;
pub const WRITE_BATCH_MAX: usize = 100_000;

/// Cuts `items` into runs of at most `bytes_max`. A larger item is a run by itself.
pub fn batches<T>(
    mut items: &[T],
    bytes_max: usize,
    size: impl Fn(&T) -> usize,
) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fitting = items.iter().take_while(|item| {
            bytes += size(item);
            bytes <= bytes_max
        });
        let (batch, rest) = items.split_at_checked(fitting.count().max(1))?;
        items = rest;
        Some(batch)
    })
}
