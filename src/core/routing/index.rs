//! What an index, as `listIndexes` or `createIndexes` gives it, means for a shard key.

use crate::core::key::KeyPattern;
use crate::core::wire::{Doc, DocBuf};

/// From 9.0, mongod lists the simple collation, which older ones leave out. Every listed index goes
/// through here, so that one has a `collation` only if it doesn't compare strings as bytes.
pub fn without_simple_collation(index: DocBuf) -> DocBuf {
    match index.doc().doc("collation").and_then(|collation| collation.str("locale")) {
        Some("simple") => index.doc().without(&["collation"]).finish(),
        _ => index,
    }
}

/// Whether a range of keys can be scanned with this listed index.
pub fn is_key_index(index: Doc, pattern: &KeyPattern) -> bool {
    let mut fields = index.doc("key").unwrap_or(Doc::EMPTY).iter();
    let has_key = pattern.fields().iter().all(|own| {
        fields.next().is_some_and(|field| {
            let is_alike = if own.hashed {
                field.value.as_str() == Some("hashed")
            } else {
                field.value.as_f64() > Some(0.0)
            };
            field.name == own.path.as_bytes() && is_alike
        })
    });
    let is_plain = fields.all(|field| field.value.is_number() && !field.name.ends_with(b"$**"));
    let is_whole = !["sparse", "hidden"].iter().any(|option| index.flag(option))
        && !index.has("partialFilterExpression");
    has_key && is_plain && is_whole && !index.has("collation")
}

/// Why shards couldn't enforce a unique index, each by itself. They can if documents that collide
/// in it have the same shard key. `is_simple` is whether the index compares strings as bytes.
pub fn unenforceable(index: Doc, pattern: &KeyPattern, is_simple: bool) -> Option<String> {
    let key = index.doc("key").unwrap_or(Doc::EMPTY);
    let is_id = key.iter().map(|field| field.name).eq([b"_id"]);
    // A text or geospatial index holds words or cells, which different keys can share.
    let mut names = key.iter().map(|field| field.value.is_number().then_some(field.name));
    let has_key = pattern.fields().iter().all(|own| names.next() == Some(Some(own.path.as_bytes())));
    let cause = match (has_key, is_simple) {
        // `_id` is unique per shard only, unless it is the key.
        (false, _) if is_id => return None,
        _ if !(is_id || index.flag("unique") || index.flag("prepareUnique")) => return None,
        (true, true) => return None,
        (true, false) => {
            "its collation makes keys on different shards equal; use the collation {locale: \"simple\"}"
        }
        (false, _) => "it doesn't start with the shard key, so equal values could be on different shards",
    };
    Some(format!(
        "the unique index {key:?} can't be enforced under the shard key {:?}: {cause}",
        pattern.doc()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_that_is_listed_with_the_simple_collation_can_serve_a_key() {
        let pattern = KeyPattern::parse(raw! { "k" => 1 }.doc()).unwrap();
        let serves = |locale: &str| {
            let listed = raw! { "key" => raw! { "k" => 1 }, "collation" => raw! { "locale" => locale } };
            is_key_index(without_simple_collation(listed).doc(), &pattern)
        };
        assert!(serves("simple") && !serves("fr"));
    }
}
