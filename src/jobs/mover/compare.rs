//! Compares the donor's documents in a range with the recipient's, byte for byte.

use std::collections::HashMap;

use super::super::collections::{Listed, id_of, indexes};
use crate::backend::Backend;
use crate::error::Result;
use crate::routing::Namespace;
use crate::wire::{DocBuf, List, ValueBuf};

pub const DONOR: usize = 0;
pub const RECIPIENT: usize = 1;

/// Keeps only the documents that have no equal on the other side yet. Both sides come in nearly the
/// same order, so these are few while the side that is behind is read next.
#[derive(Default)]
pub struct Comparison {
    unmatched: HashMap<ValueBuf, [Option<md5::Digest>; 2]>,
    seen: [usize; 2],
}

impl Comparison {
    pub fn add(&mut self, side: usize, documents: &[DocBuf]) {
        self.seen[side] += documents.len();
        for (id, document) in documents.iter().filter_map(|document| Some((id_of(document)?, document))) {
            let mut digests = self.unmatched.remove(&id).unwrap_or_default();
            digests[side] = Some(md5::compute(document.bytes()));
            if digests[DONOR] != digests[RECIPIENT] {
                self.unmatched.insert(id, digests);
            }
        }
    }

    /// The sides, starting with the one to read next.
    pub fn turns(&self) -> [usize; 2] {
        if self.seen[DONOR] <= self.seen[RECIPIENT] { [DONOR, RECIPIENT] } else { [RECIPIENT, DONOR] }
    }

    pub fn differing(self) -> Vec<ValueBuf> {
        self.unmatched.into_keys().collect()
    }
}

/// Filters for the documents that the shard's TTL monitor may have deleted by now. Each shard's
/// monitor runs in its own time.
pub async fn expired_on(shard: &Backend, namespace: &Namespace) -> Result<List> {
    let (indexes, listed) = (indexes(shard, namespace).await?, Listed::existing(shard, namespace).await?);
    let hello = shard.run("admin", raw! { "hello" => 1 }).await?.doc().decode()?;
    let now = hello.get_datetime("localTime")?.timestamp_millis();
    let indexed =
        indexes.iter().filter_map(|index| Some((index.doc().doc("key")?.first()?.name, index.doc())));
    let expiring = indexed.chain([(&b"_id"[..], listed.options())]).filter_map(|(path, options)| {
        let millis = (options.get("expireAfterSeconds")?.as_f64()? * 1000.0) as i64;
        Some(raw! { path => raw! { "$lte" => bson::DateTime::from_millis(now.saturating_sub(millis)) } })
    });
    Ok(expiring.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_extra_and_changed_documents_differ_in_any_order() {
        let mut comparison = Comparison::default();
        let document = |id: i32, value: f64| raw! { "_id" => id, "v" => value };
        comparison.add(DONOR, &[document(1, 1.1), document(2, 0.0), document(3, 0.0)]);
        assert_eq!(comparison.turns(), [RECIPIENT, DONOR]);
        comparison.add(RECIPIENT, &[document(4, 0.0), document(3, 0.0), document(1, 1.2), document(5, 0.0)]);
        comparison.add(DONOR, &[document(4, 0.0)]);
        let mut differing = comparison.differing();
        differing.sort();
        assert_eq!(differing, [1, 2, 5].map(ValueBuf::new));
    }
}
