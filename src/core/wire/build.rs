//! Writes BSON, splicing values from other documents byte for byte.

use std::fmt;

use bytes::Bytes;
use smallvec::SmallVec;

use super::raw::{Doc, Element, Timestamp, Value, kind};

/// Builds a [`DocBuf`]: `raw! { "find" => name, "filter" => raw! {} }`. A `None` leaves its field out.
macro_rules! raw {
    () => { $crate::core::wire::DocBuf::default() };
    ($($name:expr => $value:expr),+ $(,)?) => {{
        let mut builder = $crate::core::wire::Builder::new();
        $(builder.put($name, $value);)+
        builder.finish()
    }};
}

/// Builds a [`List`] from values of any types. A `None` is left out.
macro_rules! list {
    () => { $crate::core::wire::List::new() };
    ($($value:expr),+ $(,)?) => {{
        let mut list = $crate::core::wire::List::new();
        $(list.push($value);)+
        list
    }};
}

/// An owned document; clones share the bytes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct DocBuf(Bytes);

/// An owned value.
#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ValueBuf {
    kind: u8,
    bytes: SmallVec<[u8; 24]>,
}

/// A document under construction.
#[derive(Clone)]
pub struct Builder(Vec<u8>);

/// An array under construction.
#[derive(Clone, Default)]
pub struct List {
    builder: Builder,
    len: usize,
}

/// What can be a field's value.
pub trait Encode {
    /// Appends the value's bytes and gives its type tag, or `None` to leave the field out.
    fn encode(&self, out: &mut Vec<u8>) -> Option<u8>;
}

impl DocBuf {
    /// The document at the start of `bytes`.
    pub fn at(mut bytes: Bytes) -> Option<Self> {
        bytes.truncate(Doc::at(&bytes)?.bytes().len());
        Some(DocBuf(bytes))
    }

    pub fn doc(&self) -> Doc<'_> {
        Doc(&self.0)
    }

    pub fn bytes(&self) -> &Bytes {
        &self.0
    }

    pub fn into_bytes(self) -> Bytes {
        self.0
    }

    /// Reopens the document to add fields at its end, without a copy if nothing shares its bytes.
    pub fn into_builder(self) -> Builder {
        let mut bytes = Vec::from(self.0);
        bytes.pop();
        Builder(bytes)
    }

    /// A document that lies within this one, without a copy.
    pub fn share(&self, inner: Doc<'_>) -> DocBuf {
        let is_within = self.0.as_ptr_range().contains(&inner.0.as_ptr());
        if is_within { DocBuf(self.0.slice_ref(inner.0)) } else { inner.to_buf() }
    }
}

impl Default for DocBuf {
    fn default() -> Self {
        DocBuf(Bytes::from_static(Doc::EMPTY.0))
    }
}

impl TryFrom<&bson::Document> for DocBuf {
    type Error = bson::error::Error;

    fn try_from(document: &bson::Document) -> Result<Self, Self::Error> {
        Ok(DocBuf(document.to_vec()?.into()))
    }
}

impl From<bson::RawDocumentBuf> for DocBuf {
    fn from(document: bson::RawDocumentBuf) -> Self {
        DocBuf(document.into_bytes().into())
    }
}

impl fmt::Debug for DocBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.doc().fmt(f)
    }
}

impl Doc<'_> {
    pub fn to_buf(self) -> DocBuf {
        DocBuf(Bytes::copy_from_slice(self.0))
    }

    /// A builder that starts with this document's fields, less the named ones.
    pub fn without(self, names: &[&str]) -> Builder {
        let mut builder = Builder::with_capacity(self.0.len() + 64);
        builder.extend(self.iter().filter(|field| !names.iter().any(|name| name.as_bytes() == field.name)));
        builder
    }

    /// A copy with one field set: in its place if it exists, or else last. `None` removes it.
    pub fn with(self, name: &str, value: impl Encode) -> DocBuf {
        let mut builder = Builder::with_capacity(self.0.len() + 64);
        let mut value = Some(value);
        for field in self {
            if field.name == name.as_bytes() {
                builder.put(name, value.take());
            } else {
                builder.put(field.name, field.value);
            }
        }
        builder.put(name, value);
        builder.finish()
    }

    /// Decodes the document, for the control plane only: this allocates per field, and rejects text that
    /// isn't UTF-8.
    pub fn decode(self) -> Result<bson::Document, bson::error::Error> {
        bson::Document::from_reader(self.0)
    }
}

impl ValueBuf {
    /// `None` becomes null.
    pub fn new(value: impl Encode) -> Self {
        let mut bytes = Vec::new();
        let kind = value.encode(&mut bytes).unwrap_or(kind::NULL);
        ValueBuf { kind, bytes: SmallVec::from_vec(bytes) }
    }

    /// An int32 where it fits, as mongod gives counts and sizes.
    pub fn narrow(number: i64) -> Self {
        i32::try_from(number).map_or_else(|_| ValueBuf::new(number), ValueBuf::new)
    }

    pub fn value(&self) -> Value<'_> {
        Value { kind: self.kind, bytes: &self.bytes }
    }
}

impl Value<'_> {
    pub fn to_buf(self) -> ValueBuf {
        ValueBuf { kind: self.kind, bytes: SmallVec::from_slice(self.bytes) }
    }
}

/// A derived `Clone` would copy byte by byte.
impl Clone for ValueBuf {
    fn clone(&self) -> Self {
        self.value().to_buf()
    }
}

impl fmt::Debug for ValueBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value().fmt(f)
    }
}

impl Builder {
    pub fn new() -> Self {
        Self::with_capacity(128)
    }

    pub fn with_capacity(bytes: usize) -> Self {
        let mut buffer = Vec::with_capacity(bytes);
        buffer.extend_from_slice(&[0; 4]);
        Builder(buffer)
    }

    /// `name` must hold no NUL; names read from BSON never do.
    pub fn put(&mut self, name: impl AsRef<[u8]>, value: impl Encode) -> &mut Self {
        put(&mut self.0, name.as_ref(), value);
        self
    }

    pub fn extend<'a>(&mut self, fields: impl IntoIterator<Item = Element<'a>>) -> &mut Self {
        for field in fields {
            self.put(field.name, field.value);
        }
        self
    }

    /// Gives the document, and leaves the builder unusable.
    pub fn finish(&mut self) -> DocBuf {
        let mut bytes = std::mem::take(&mut self.0);
        bytes.push(0);
        let length = bytes.len() as i32;
        bytes[..4].copy_from_slice(&length.to_le_bytes());
        DocBuf(bytes.into())
    }

    fn write_to(&self, out: &mut Vec<u8>) {
        out.reserve(self.0.len() + 256);
        out.extend_from_slice(&(self.0.len() as i32 + 1).to_le_bytes());
        out.extend_from_slice(&self.0[4..]);
        out.push(0);
    }
}

pub(super) fn put(out: &mut Vec<u8>, name: &[u8], value: impl Encode) {
    let start = out.len();
    out.push(0);
    out.extend_from_slice(name);
    out.push(0);
    match value.encode(out) {
        Some(kind) => out[start] = kind,
        None => out.truncate(start),
    }
}

impl Default for Builder {
    fn default() -> Self {
        Self::new()
    }
}

impl List {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn push(&mut self, value: impl Encode) {
        let before = self.size();
        self.builder.put(itoa::Buffer::new().format(self.len), value);
        self.len += usize::from(self.size() > before);
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn reserve(&mut self, bytes: usize) {
        self.builder.0.reserve(bytes);
    }

    /// Gives the array as a document with the keys 0, 1 and so on.
    pub fn into_doc(mut self) -> DocBuf {
        self.builder.finish()
    }

    /// The number of bytes written so far.
    pub fn size(&self) -> usize {
        self.builder.0.len()
    }
}

impl<T: Encode> FromIterator<T> for List {
    fn from_iter<I: IntoIterator<Item = T>>(values: I) -> Self {
        let mut list = List::new();
        list.extend(values);
        list
    }
}

impl<T: Encode> Extend<T> for List {
    fn extend<I: IntoIterator<Item = T>>(&mut self, values: I) {
        values.into_iter().for_each(|value| self.push(value));
    }
}

macro_rules! encode_as {
    ($($type:ty, $kind:expr, |$value:ident| $bytes:expr;)+) => {$(
        impl Encode for $type {
            fn encode(&self, out: &mut Vec<u8>) -> Option<u8> {
                let $value = self;
                out.extend_from_slice(&$bytes[..]);
                Some($kind)
            }
        }
    )+};
}

encode_as! {
    i32, kind::INT32, |n| n.to_le_bytes();
    i64, kind::INT64, |n| n.to_le_bytes();
    f64, kind::DOUBLE, |n| n.to_le_bytes();
    bool, kind::BOOL, |flag| [u8::from(*flag)];
    Doc<'_>, kind::DOCUMENT, |doc| doc.0;
    DocBuf, kind::DOCUMENT, |doc| doc.0;
    Timestamp, kind::TIMESTAMP, |at| super::pack(*at).to_le_bytes();
    bson::DateTime, kind::DATE, |date| date.timestamp_millis().to_le_bytes();
    bson::oid::ObjectId, kind::OBJECT_ID, |id| id.bytes();
    bson::Uuid, kind::BINARY, |id| [&[16, 0, 0, 0, 4], &id.bytes()[..]].concat();
}

impl Encode for str {
    fn encode(&self, out: &mut Vec<u8>) -> Option<u8> {
        out.extend_from_slice(&(self.len() as i32 + 1).to_le_bytes());
        out.extend_from_slice(self.as_bytes());
        out.push(0);
        Some(kind::STRING)
    }
}

/// A byte slice is written as BSON binary data.
impl Encode for [u8] {
    fn encode(&self, out: &mut Vec<u8>) -> Option<u8> {
        out.extend_from_slice(&(self.len() as i32).to_le_bytes());
        out.push(0);
        out.extend_from_slice(self);
        Some(kind::BINARY)
    }
}

impl Encode for String {
    fn encode(&self, out: &mut Vec<u8>) -> Option<u8> {
        self.as_str().encode(out)
    }
}

impl Encode for Value<'_> {
    fn encode(&self, out: &mut Vec<u8>) -> Option<u8> {
        out.extend_from_slice(self.bytes);
        Some(self.kind)
    }
}

impl Encode for ValueBuf {
    fn encode(&self, out: &mut Vec<u8>) -> Option<u8> {
        self.value().encode(out)
    }
}

impl Encode for List {
    fn encode(&self, out: &mut Vec<u8>) -> Option<u8> {
        self.builder.write_to(out);
        Some(kind::ARRAY)
    }
}

impl<T: Encode> Encode for Option<T> {
    fn encode(&self, out: &mut Vec<u8>) -> Option<u8> {
        self.as_ref()?.encode(out)
    }
}

impl<T: Encode + ?Sized> Encode for &T {
    fn encode(&self, out: &mut Vec<u8>) -> Option<u8> {
        (**self).encode(out)
    }
}

/// Catalog records embed users' keys, which must survive byte for byte.
impl serde::Serialize for DocBuf {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        bson::RawDocument::from_bytes(&self.0).map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> serde::Deserialize<'de> for DocBuf {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        bson::RawDocumentBuf::deserialize(deserializer).map(DocBuf::from)
    }
}
