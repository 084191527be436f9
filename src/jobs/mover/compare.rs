//! Compares the donor's documents in a range with the recipient's, byte for byte.

use std::collections::HashMap;

use super::super::collections::{Listed, id_of, indexes, with_ids};
use super::recipient::Recipient;
use super::scan::read_after;
use crate::backend::Backend;
use crate::error::Result;
use crate::routing::Namespace;
use crate::wire::{DocBuf, List, Timestamp, ValueBuf};

pub const DONOR: usize = 0;
pub const RECIPIENT: usize = 1;

/// Keeps only the documents that have no equal on the other side yet. Both sides come in nearly the
/// same order, so these are few while the side that is behind is read next.
#[derive(Default)]
pub struct Comparison {
    /// The donors' digests less the recipients'. Several shards may each have a document of one `_id`.
    unmatched: HashMap<ValueBuf, u128>,
    seen: [usize; 2],
}

impl Comparison {
    pub fn add(&mut self, side: usize, documents: &[DocBuf]) {
        self.seen[side] += documents.len();
        for (id, document) in documents.iter().filter_map(|document| Some((id_of(document)?, document))) {
            let digest = u128::from_le_bytes(md5::compute(document.bytes()).0);
            let signed = if side == DONOR { digest } else { digest.wrapping_neg() };
            let balance = self.unmatched.remove(&id).unwrap_or(0).wrapping_add(signed);
            if balance != 0 {
                self.unmatched.insert(id, balance);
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

/// Those of `ids` whose original isn't old enough for the recipient's TTL monitor to have deleted
/// the copy. Each shard's monitor runs in its own time.
pub async fn without_expired(
    mut ids: Vec<ValueBuf>,
    (donor, namespace, time): (&Backend, &Namespace, Timestamp),
    recipient: &Recipient,
) -> Result<Vec<ValueBuf>> {
    if ids.is_empty() {
        return Ok(ids);
    }
    let expired = expired_on(&recipient.backend, recipient.collection.namespace()).await?;
    if !expired.is_empty() {
        let find = raw! {
            "find" => namespace.collection(), "filter" => with_ids(&ids).doc().with("$or", expired),
            "projection" => raw! { "_id" => 1 }, "readConcern" => read_after(time),
        };
        let excused: Vec<_> =
            donor.read(namespace.database(), find).await?.iter().filter_map(id_of).collect();
        ids.retain(|id| !excused.contains(id));
    }
    Ok(ids)
}

async fn expired_on(shard: &Backend, namespace: &Namespace) -> Result<List> {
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
