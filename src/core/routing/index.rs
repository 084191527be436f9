//! What an index, as `listIndexes` or `createIndexes` gives it, means for a shard key.

use crate::core::key::KeyPattern;
use crate::core::wire::{Builder, Doc, DocBuf, Value};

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

/// Whether a unique index is *global*: documents on different shards could collide in it, so no shard can enforce
/// it alone. `is_simple` is whether the index compares strings as bytes.
pub fn is_global(index: Doc, pattern: &KeyPattern, is_simple: bool) -> bool {
    let key = index.doc("key").unwrap_or(Doc::EMPTY);
    let is_id = key.iter().map(|field| field.name).eq([b"_id"]);
    // A text or geospatial index holds words or cells, which different keys can share.
    let has_key = pattern.fields().iter().all(|own| key.get(&own.path).is_some_and(Value::is_number));
    match is_id {
        // `_id` is unique per shard only, unless it is the key.
        true => has_key && !is_simple,
        false => (index.flag("unique") || index.flag("prepareUnique")) && !(has_key && is_simple),
    }
}

/// Why a global index can't be enforced.
pub fn unenforceable(index: Doc, pattern: &KeyPattern, is_simple: bool) -> Option<String> {
    let key = index.doc("key").unwrap_or(Doc::EMPTY);
    let cause = match key {
        _ if !is_global(index, pattern, is_simple) => return None,
        _ if key.iter().map(|field| field.name).eq([b"_id"]) => {
            "its collation makes keys on different shards equal; use the collation {locale: \"simple\"}"
        }
        _ if !index.flag("unique") => {
            "an index can't be converted to a unique one across shards; create a unique one"
        }
        _ if !key.values().all(Value::is_number) => {
            "it is a text or geospatial index; add the shard key's fields to it"
        }
        // Other shards are probed under another `_id`.
        _ if pattern.fields().iter().any(|field| field.path.starts_with("_id.")) => {
            "the shard key lies within _id; add the key's fields to the index, and use the simple collation"
        }
        _ if paths_of(index).iter().any(|path| path.split('.').next() == Some("_id")) => {
            "it depends on _id; leave that field out, or add the shard key's fields and use the simple collation"
        }
        _ => return None,
    };
    Some(format!(
        "the unique index {key:?} can't be enforced under the shard key {:?}: {cause}",
        pattern.doc()
    ))
}

/// The fields on which it depends whether, and where, an index has a document.
pub fn paths_of(index: Doc<'_>) -> Vec<&str> {
    fn add<'a>(fields: Doc<'a>, paths: &mut Vec<&'a str>) {
        for field in fields {
            match field.value.as_array().filter(|_| field.name.starts_with(b"$")) {
                Some(filters) => filters.docs().for_each(|filter| add(filter, paths)),
                None => paths.extend(str::from_utf8(field.name)),
            }
        }
    }
    let mut paths = Vec::new();
    ["key", "partialFilterExpression"]
        .iter()
        .filter_map(|part| index.doc(part))
        .for_each(|part| add(part, &mut paths));
    paths
}

/// The global ones among a collection's listed indexes, as the catalog keeps them.
pub fn global_among(indexes: &[DocBuf], pattern: &KeyPattern) -> Vec<DocBuf> {
    let kept = |index: Doc| {
        let fields = ["name", "key", "partialFilterExpression", "collation"];
        let mut kept = Builder::new();
        fields.iter().for_each(|field| _ = kept.put(field, index.get(field)));
        kept.finish()
    };
    let all = indexes.iter().map(DocBuf::doc);
    all.filter(|index| index.flag("unique") && is_global(*index, pattern, !index.has("collation")))
        .map(kept)
        .collect()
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
