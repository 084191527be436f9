//! What a transaction has done to one document, in the form that an intent keeps.

use std::collections::HashMap;

use bytes::Bytes;

use crate::core::error::{Error, Result};
use crate::core::routing::Namespace;
use crate::core::wire::{Builder, Doc, DocBuf, Value, ValueBuf};

type Digest = [u8; 16];

#[derive(Clone, Debug, PartialEq)]
pub struct Change {
    pub namespace: Namespace,
    pub id: ValueBuf,
    /// `None` if the transaction has deleted the document.
    pub new: Option<DocBuf>,
    /// It has deleted the document because its new key is on another shard.
    pub is_relocated: bool,
    /// `None` if the transaction has inserted it.
    old: Option<Digest>,
    /// Each top-level field that an update has changed, with the digest of its old value, or null if it had none.
    fields: DocBuf,
}

impl Change {
    /// Gives `None` if the document is as it was. The transaction may then have no lock on it.
    pub fn between(
        namespace: &Namespace,
        id: &ValueBuf,
        old: Option<Doc>,
        new: Option<DocBuf>,
    ) -> Option<Change> {
        if old == new.as_ref().map(DocBuf::doc) {
            return None;
        }
        let mut fields = Builder::new();
        if let Some((old, new)) = old.zip(new.as_ref()) {
            let mut added = by_name(new.doc());
            for field in old.iter().filter(|field| added.remove(field.name) != Some(field.value)) {
                fields.put(field.name, &digest_of(field.value)[..]);
            }
            new.doc()
                .iter()
                .filter(|field| added.contains_key(field.name))
                .for_each(|field| _ = fields.put(field.name, Value::NULL));
        }
        let old = old.map(|old| md5::compute(old.bytes()).0);
        Some(Change {
            namespace: namespace.clone(),
            id: id.clone(),
            new,
            is_relocated: false,
            old,
            fields: fields.finish(),
        })
    }

    pub fn relocated(self, is_relocated: bool) -> Change {
        Change { is_relocated: is_relocated && self.new.is_none(), ..self }
    }

    /// Whether `current` is what the transaction found.
    pub fn is_based_on(&self, current: Option<&DocBuf>) -> bool {
        self.old == current.map(|current| md5::compute(current.bytes()).0)
    }

    /// Gives `current` with this update's changes, unless another write has changed one of the same fields.
    pub fn merged_into(&self, current: Doc) -> Option<DocBuf> {
        let new = self.new.as_ref().filter(|_| self.old.is_some())?.doc();
        let (changed, present, wanted) = (by_name(self.fields.doc()), by_name(current), by_name(new));
        let is_as_found = |(name, old): (&&[u8], &Value)| {
            present.get(name).map(|value| digest_of(*value).to_vec())
                == old.as_binary().map(|(_, digest)| digest.to_vec())
        };
        if !changed.iter().all(is_as_found) {
            return None;
        }
        let mut merged = Builder::new();
        for field in current {
            merged.put(
                field.name,
                if changed.contains_key(field.name) { wanted.get(field.name) } else { Some(&field.value) },
            );
        }
        merged.extend(
            new.iter().filter(|field| changed.contains_key(field.name) && !present.contains_key(field.name)),
        );
        Some(merged.finish())
    }

    /// Writes the changes one after another. They aren't one document, since they may be larger than one can be.
    pub fn encode(changes: &[Change]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for Change { namespace, id, new, is_relocated, old, fields } in changes {
            let old = old.as_ref().map(|old| &old[..]);
            let change = raw! { "ns" => namespace.as_str(), "id" => id, "old" => old, "fields" => fields, "new" => new, "relocated" => is_relocated.then_some(true) };
            bytes.extend_from_slice(change.bytes());
        }
        bytes
    }

    pub fn decode(mut bytes: Bytes) -> Result<Vec<Change>> {
        let mut changes = Vec::new();
        while !bytes.is_empty() {
            let mut next = || {
                let record = DocBuf::at(bytes.clone())?;
                bytes = bytes.slice(record.bytes().len()..);
                let part = |name| record.doc().doc(name).map(|part| record.share(part));
                Some(Change {
                    namespace: Namespace::of_database(record.doc().str("ns")?),
                    id: record.doc().get("id")?.to_buf(),
                    new: part("new"),
                    is_relocated: record.doc().flag("relocated"),
                    old: record.doc().get("old").and_then(|old| old.as_binary()?.1.try_into().ok()),
                    fields: part("fields")?,
                })
            };
            changes.push(
                next().ok_or_else(|| Error::internal("the record of a transaction's writes is damaged"))?,
            );
        }
        Ok(changes)
    }
}

fn by_name(document: Doc<'_>) -> HashMap<&[u8], Value<'_>> {
    document.iter().map(|field| (field.name, field.value)).collect()
}

fn digest_of(value: Value) -> Digest {
    let mut digest = md5::Context::new();
    digest.consume([value.kind]);
    digest.consume(value.bytes);
    digest.finalize().0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn update(old: DocBuf, new: DocBuf) -> Change {
        Change::between(&Namespace::new("d", "c"), &ValueBuf::new(1), Some(old.doc()), Some(new)).unwrap()
    }

    #[test]
    fn changes_to_different_fields_merge() {
        let change = update(
            raw! { "_id" => 1, "a" => 1, "b" => 1, "c" => 1 },
            raw! { "_id" => 1, "a" => 2, "b" => 1, "d" => 1 },
        );
        let merged = change.merged_into(raw! { "_id" => 1, "a" => 1, "b" => 5, "c" => 1, "e" => 1 }.doc());
        assert_eq!(merged, Some(raw! { "_id" => 1, "a" => 2, "b" => 5, "e" => 1, "d" => 1 }));
    }

    #[test]
    fn changes_to_one_field_never_merge() {
        let change = update(raw! { "_id" => 1, "a" => 1 }, raw! { "_id" => 1, "a" => 2, "d" => 1 });
        // Two increments give the same value, and one of them would be lost.
        for current in [
            raw! { "_id" => 1, "a" => 2 },
            raw! { "_id" => 1 },
            raw! { "_id" => 1, "a" => 1, "d" => Value::NULL },
        ] {
            assert_eq!(change.merged_into(current.doc()), None, "{current:?}");
        }
    }

    #[test]
    fn changes_read_back_as_they_were_written() {
        let (name, id, document) = (Namespace::new("d", "c"), ValueBuf::new("x"), raw! { "_id" => "x" });
        let changes = [
            update(raw! { "_id" => 1, "a" => 1 }, raw! { "_id" => 1, "b" => 2 }),
            Change::between(&name, &id, None, Some(document.clone())).unwrap(),
            Change::between(&name, &id, Some(document.doc()), None).unwrap().relocated(true),
        ];
        let bytes = Bytes::from(Change::encode(&changes));
        assert_eq!(Change::decode(bytes.clone()).unwrap(), changes);
        assert!(Change::decode(bytes.slice(..bytes.len() - 1)).is_err());
        assert_eq!(Change::between(&name, &id, Some(document.doc()), Some(document.clone())), None);
    }
}
