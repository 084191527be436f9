//! Shard key patterns, and the keys of documents and of chunk bounds.

use super::error::KeyError;
use super::hash::hash;
use super::order::{Number, nested};
use super::path::{self, Found};
use super::range::{Key, KeyRange};
use crate::core::wire::{Builder, Doc, DocBuf, Element, Value, ValueBuf, kind};

/// mongod's limit for an index.
const FIELDS_MAX: usize = 32;

/// MongoDB's documented limit on nesting.
const PATH_PARTS_MAX: usize = 100;

/// A shard key, such as `{region: 1, "user.id": "hashed"}`.
#[derive(Clone, Debug)]
pub struct KeyPattern {
    doc: DocBuf,
    fields: Vec<KeyField>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyField {
    pub path: String,
    pub hashed: bool,
}

impl KeyPattern {
    pub fn parse(doc: Doc) -> Result<KeyPattern, KeyError> {
        let fields = parse_fields(doc)
            .map_err(|problem| KeyError::Pattern { pattern: format!("{doc:?}"), problem })?;
        Ok(KeyPattern { doc: doc.to_buf(), fields })
    }

    /// The pattern as it was given.
    pub fn doc(&self) -> Doc<'_> {
        self.doc.doc()
    }

    pub fn fields(&self) -> &[KeyField] {
        &self.fields
    }

    /// Whether any field is hashed.
    pub fn is_hashed(&self) -> bool {
        self.fields.iter().any(|field| field.hashed)
    }

    /// Whether the same values give the same key under both, whatever their fields are called.
    pub fn is_shaped_like(&self, other: &KeyPattern) -> bool {
        self.fields.iter().map(|field| field.hashed).eq(other.fields.iter().map(|field| field.hashed))
    }

    /// The key of a whole document. A missing field counts as null.
    pub fn key_of(&self, doc: Doc) -> Result<Key, KeyError> {
        let mut key = Key::empty();
        for field in &self.fields {
            key.0.push(field.part(match path::find(doc, &field.path) {
                Found::Value(value) => value,
                Found::Missing => Value::NULL,
                Found::InsideArray => return Err(KeyError::Array { path: field.path.clone() }),
                Found::Repeated => return Err(KeyError::Repeated { path: field.path.clone() }),
            })?);
        }
        Ok(key)
    }

    /// The key of a document that holds these values, one for each field.
    pub fn key_from_values(&self, values: &[Value]) -> Result<Key, KeyError> {
        self.check_count(values.len())?;
        let parts = self.fields.iter().zip(values).map(|(field, &value)| field.part(value));
        parts.collect::<Result<_, _>>().map(Key)
    }

    /// Reads a chunk bound, in which a hashed field is already a hash.
    pub fn parse_bound(&self, bound: Doc) -> Result<Key, KeyError> {
        let paths = self.fields.iter().map(|field| field.path.as_bytes());
        if !bound.iter().map(|element| element.name).eq(paths) {
            let (bound, pattern) = (format!("{bound:?}"), format!("{:?}", self.doc));
            return Err(KeyError::BoundFields { bound, pattern });
        }
        let mut key = Key::empty();
        for (field, value) in self.fields.iter().zip(bound.values()) {
            if field.hashed && !matches!(value.kind, kind::INT64 | kind::MIN_KEY | kind::MAX_KEY) {
                return Err(KeyError::BoundNotHash { path: field.path.clone() });
            }
            field.check_type(value)?;
            key.0.push(value.to_buf());
        }
        Ok(key)
    }

    /// The reverse of [`KeyPattern::parse_bound`].
    pub fn bound_doc(&self, key: &Key) -> DocBuf {
        let mut bound = Builder::new();
        for (field, value) in self.fields.iter().zip(key.values()) {
            bound.put(&field.path, value);
        }
        bound.finish()
    }

    /// Reads a bound that may give only the first fields. It stands before every key that starts so,
    /// unless it is all MaxKey.
    pub fn parse_prefix(&self, prefix: Doc) -> Result<Key, KeyError> {
        let is_end = !prefix.is_empty() && prefix.values().all(|value| value.kind == kind::MAX_KEY);
        let mut bound = prefix.without(&[]);
        for field in self.fields.iter().skip(prefix.iter().count()) {
            bound.put(&field.path, if is_end { Value::MAX_KEY } else { Value::MIN_KEY });
        }
        self.parse_bound(bound.finish().doc())
    }

    pub fn full_range(&self) -> KeyRange {
        let filled = |filler| Key::empty().padded(self.fields.len(), filler);
        KeyRange { min: filled(Value::MIN_KEY), max: filled(Value::MAX_KEY) }
    }

    /// Whether a document's `_id` decides its key, which then never changes.
    pub fn is_within_id(&self) -> bool {
        self.fields().iter().all(|field| field.path.split('.').next() == Some("_id"))
    }

    /// Whether a field is `_id`, or lies inside it.
    pub fn reads_id(&self) -> bool {
        self.fields.iter().any(|field| path::below(&field.path, b"_id").is_some())
    }

    /// A `find` projection that keeps `_id` and what [`KeyPattern::key_of`] reads.
    pub fn projection(&self) -> DocBuf {
        let mut projection = Builder::new();
        projection.put("_id", 1);
        for field in self.fields.iter().filter(|field| path::below(&field.path, b"_id").is_none()) {
            projection.put(&field.path, 1);
        }
        projection.finish()
    }

    pub(super) fn check_count(&self, given: usize) -> Result<(), KeyError> {
        let expected = self.fields.len();
        if given == expected { Ok(()) } else { Err(KeyError::Count { expected, given }) }
    }
}

/// The shell sends 1.0 where drivers send 1, and both mean the same key.
impl PartialEq for KeyPattern {
    fn eq(&self, other: &KeyPattern) -> bool {
        self.fields == other.fields
    }
}

impl Eq for KeyPattern {}

impl KeyField {
    /// This field's part of the key of a document that holds `value`.
    fn part(&self, value: Value) -> Result<ValueBuf, KeyError> {
        self.check_type(value)?;
        if value.is_empty_timestamp() && self.path != "_id" && !self.path.contains('.') {
            return Err(KeyError::EmptyTimestamp { path: self.path.clone() });
        }
        Ok(if self.hashed { hash_part(hash(value)) } else { value.to_buf() })
    }

    /// Undefined is refused because queries, indexes and server versions disagree on whether it is null.
    fn check_type(&self, value: Value) -> Result<(), KeyError> {
        match value.kind {
            kind::ARRAY => Err(KeyError::Array { path: self.path.clone() }),
            kind::UNDEFINED => Err(KeyError::Undefined { path: self.path.clone() }),
            _ if holds_db_pointer(value) => Err(KeyError::DbPointer { path: self.path.clone() }),
            _ => Ok(()),
        }
    }
}

/// A hash as a part of a key, without the allocation of [`ValueBuf::new`].
pub(super) fn hash_part(hash: i64) -> ValueBuf {
    Value { kind: kind::INT64, bytes: &hash.to_le_bytes() }.to_buf()
}

/// Whether the value has a DBPointer at any depth. Expressions order DBPointers differently from indexes, so
/// no range of them could be tested exactly.
pub(super) fn holds_db_pointer(value: Value) -> bool {
    value.kind == kind::DB_POINTER || nested(value).is_some_and(|inner| inner.values().any(holds_db_pointer))
}

fn parse_fields(doc: Doc) -> Result<Vec<KeyField>, String> {
    if !(1..=FIELDS_MAX).contains(&doc.iter().count()) {
        return Err(format!("it needs 1 to {FIELDS_MAX} fields, as in {{userId: \"hashed\"}}"));
    }
    let mut fields: Vec<KeyField> = Vec::new();
    for element in doc {
        let field = parse_field(element)?;
        for earlier in &fields {
            let (a, b) = (&earlier.path, &field.path);
            if a == b {
                return Err(format!("it names '{a}' twice; remove one"));
            }
            if path::below(a, b.as_bytes()).or(path::below(b, a.as_bytes())).is_some() {
                return Err(format!("'{a}' and '{b}' overlap; keep only one"));
            }
            if earlier.hashed && field.hashed {
                return Err(format!("both '{a}' and '{b}' are hashed; hash at most one field"));
            }
        }
        fields.push(field);
    }
    Ok(fields)
}

fn parse_field(Element { name, value }: Element) -> Result<KeyField, String> {
    let path = str::from_utf8(name).map_err(|_| "a field name isn't valid UTF-8; choose another field")?;
    if path.split('.').any(|part| part.is_empty() || part.starts_with('$')) {
        return Err(format!("a part of '{path}' is empty or starts with '$'; give a path such as 'user.id'"));
    }
    if path.split('.').count() > PATH_PARTS_MAX {
        return Err(format!("a path has more than {PATH_PARTS_MAX} parts; choose a shallower field"));
    }
    let hashed = value.as_str() == Some("hashed");
    if !hashed && !Number::of(value).is_some_and(|number| number.compare(Number::Int(1)).is_eq()) {
        return Err(format!("'{path}' is {value:?}; each field must be 1 or \"hashed\""));
    }
    Ok(KeyField { path: path.to_owned(), hashed })
}
