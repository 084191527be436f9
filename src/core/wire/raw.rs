//! Reads BSON in place.
//!
//! The `bson` crate hides the bytes of a value and rejects strings that aren't UTF-8. We need both:
//! values are spliced byte for byte, and collation keys arrive as such strings.

use std::fmt;

pub use bson::Timestamp;

/// BSON type tags.
pub mod kind {
    pub const DOUBLE: u8 = 0x01;
    pub const STRING: u8 = 0x02;
    pub const DOCUMENT: u8 = 0x03;
    pub const ARRAY: u8 = 0x04;
    pub const BINARY: u8 = 0x05;
    pub const UNDEFINED: u8 = 0x06;
    pub const OBJECT_ID: u8 = 0x07;
    pub const BOOL: u8 = 0x08;
    pub const DATE: u8 = 0x09;
    pub const NULL: u8 = 0x0A;
    pub const REGEX: u8 = 0x0B;
    pub const DB_POINTER: u8 = 0x0C;
    pub const CODE: u8 = 0x0D;
    pub const SYMBOL: u8 = 0x0E;
    pub const CODE_WITH_SCOPE: u8 = 0x0F;
    pub const INT32: u8 = 0x10;
    pub const TIMESTAMP: u8 = 0x11;
    pub const INT64: u8 = 0x12;
    pub const DECIMAL: u8 = 0x13;
    pub const MAX_KEY: u8 = 0x7F;
    pub const MIN_KEY: u8 = 0xFF;
}

/// mongod's own limit on nesting. It also bounds our recursion over a validated document.
pub const DEPTH_MAX: usize = 200;

/// A borrowed document or array. Iteration stops at a malformed element, so bytes from a client go
/// through [`Doc::validate`] first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Doc<'a>(pub(super) &'a [u8]);

/// A borrowed value. `==` compares bytes; MongoDB's equality is `key::compare`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Value<'a> {
    pub kind: u8,
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy)]
pub struct Element<'a> {
    pub name: &'a [u8],
    pub value: Value<'a>,
}

#[derive(Clone)]
pub struct Elements<'a>(&'a [u8]);

/// A timestamp as one number, which sorts alike.
pub fn pack(time: Timestamp) -> u64 {
    u64::from(time.time) << 32 | u64::from(time.increment)
}

pub fn unpack(both: u64) -> Timestamp {
    Timestamp { time: (both >> 32) as u32, increment: both as u32 }
}

impl<'a> Doc<'a> {
    pub const EMPTY: Doc<'static> = Doc(&[5, 0, 0, 0, 0]);

    /// The document at the start of `bytes`.
    pub fn at(bytes: &'a [u8]) -> Option<Self> {
        let bytes = bytes.get(..length(bytes)?)?;
        (bytes.len() >= 5 && bytes.last() == Some(&0)).then_some(Doc(bytes))
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    /// Whether the text occurs anywhere: in a name, in a value, or by chance.
    pub fn mentions(self, text: &str) -> bool {
        self.0.windows(text.len()).any(|window| window == text.as_bytes())
    }

    pub fn is_empty(self) -> bool {
        self.0.len() == 5
    }

    pub fn iter(self) -> Elements<'a> {
        Elements(&self.0[4..self.0.len() - 1])
    }

    pub fn values(self) -> impl Iterator<Item = Value<'a>> + Clone {
        self.iter().map(|element| element.value)
    }

    /// The documents in an array; other values are passed over.
    pub fn docs(self) -> impl Iterator<Item = Doc<'a>> + Clone {
        self.values().filter_map(Value::as_doc)
    }

    pub fn first(self) -> Option<Element<'a>> {
        self.iter().next()
    }

    /// The first field of that name, which is the one that mongod reads.
    pub fn get(self, name: impl AsRef<[u8]>) -> Option<Value<'a>> {
        let name = name.as_ref();
        self.iter().find(|element| element.name == name).map(|element| element.value)
    }

    pub fn has(self, name: impl AsRef<[u8]>) -> bool {
        self.get(name).is_some()
    }

    pub fn doc(self, name: &str) -> Option<Doc<'a>> {
        self.get(name)?.as_doc()
    }

    /// An array field; empty if absent.
    pub fn array(self, name: &str) -> Doc<'a> {
        self.get(name).and_then(Value::as_array).unwrap_or(Doc::EMPTY)
    }

    pub fn str(self, name: &str) -> Option<&'a str> {
        self.get(name)?.as_str()
    }

    pub fn int(self, name: &str) -> Option<i64> {
        self.get(name)?.as_int()
    }

    /// Whether an option is set: present, and not false, zero, null or undefined.
    pub fn flag(self, name: &str) -> bool {
        self.get(name).is_some_and(Value::is_truthy)
    }

    /// Checks the structure at every level, and the depth.
    pub fn validate(self) -> Result<(), &'static str> {
        self.validate_from(1)
    }

    fn validate_from(self, depth: usize) -> Result<(), &'static str> {
        const MALFORMED: &str = "a BSON document is malformed";
        if depth > DEPTH_MAX + 1 {
            return Err("a BSON document is nested more than 200 levels deep");
        }
        let mut elements = self.iter();
        for Element { value, .. } in elements.by_ref() {
            let inner = match value.kind {
                kind::DOCUMENT | kind::ARRAY => Doc::at(value.bytes),
                kind::CODE_WITH_SCOPE => value.as_code_with_scope().map(|(_, scope)| scope),
                _ => continue,
            };
            inner.ok_or(MALFORMED)?.validate_from(depth + 1)?;
        }
        if elements.0.is_empty() { Ok(()) } else { Err(MALFORMED) }
    }
}

impl<'a> IntoIterator for Doc<'a> {
    type Item = Element<'a>;
    type IntoIter = Elements<'a>;

    fn into_iter(self) -> Elements<'a> {
        self.iter()
    }
}

impl<'a> Elements<'a> {
    /// Continues an iteration from what [`Elements::rest`] gave.
    pub fn resume(rest: &'a [u8]) -> Self {
        Elements(rest)
    }

    pub fn rest(&self) -> &'a [u8] {
        self.0
    }
}

impl<'a> Iterator for Elements<'a> {
    type Item = Element<'a>;

    #[inline]
    fn next(&mut self) -> Option<Element<'a>> {
        let (&kind, rest) = self.0.split_first()?;
        let (name, rest) = cstring(rest)?;
        let (bytes, rest) = rest.split_at_checked(value_size(kind, rest)?)?;
        self.0 = rest;
        Some(Element { name, value: Value { kind, bytes } })
    }
}

impl<'a> Value<'a> {
    pub const NULL: Value<'static> = Value { kind: kind::NULL, bytes: &[] };
    pub const MIN_KEY: Value<'static> = Value { kind: kind::MIN_KEY, bytes: &[] };
    pub const MAX_KEY: Value<'static> = Value { kind: kind::MAX_KEY, bytes: &[] };

    pub fn as_doc(self) -> Option<Doc<'a>> {
        Doc::at(self.of(kind::DOCUMENT)?)
    }

    pub fn as_array(self) -> Option<Doc<'a>> {
        Doc::at(self.of(kind::ARRAY)?)
    }

    /// The bytes of a string, symbol or code, which need not be UTF-8.
    pub fn as_text(self) -> Option<&'a [u8]> {
        let is_text = matches!(self.kind, kind::STRING | kind::SYMBOL | kind::CODE);
        self.bytes.get(4..self.bytes.len().checked_sub(1)?).filter(|_| is_text)
    }

    pub fn as_str(self) -> Option<&'a str> {
        self.of(kind::STRING)?;
        str::from_utf8(self.as_text()?).ok()
    }

    /// An int32, an int64, or a double without a fraction.
    pub fn as_int(self) -> Option<i64> {
        match self.kind {
            kind::INT32 => Some(i32::from_le_bytes(self.bytes.try_into().ok()?).into()),
            kind::INT64 => Some(i64::from_le_bytes(self.bytes.try_into().ok()?)),
            _ => self.as_f64().filter(|n| n.fract() == 0.0 && n.abs() < 2f64.powi(63)).map(|n| n as i64),
        }
    }

    /// A double, or an integer rounded to one.
    pub fn as_f64(self) -> Option<f64> {
        match self.kind {
            kind::DOUBLE => Some(f64::from_le_bytes(self.bytes.try_into().ok()?)),
            kind::INT32 | kind::INT64 => self.as_int().map(|n| n as f64),
            _ => None,
        }
    }

    pub fn as_bool(self) -> Option<bool> {
        Some(self.of(kind::BOOL)? != [0])
    }

    /// A date, in milliseconds since the epoch.
    pub fn as_millis(self) -> Option<i64> {
        Some(i64::from_le_bytes(self.of(kind::DATE)?.try_into().ok()?))
    }

    pub fn as_timestamp(self) -> Option<Timestamp> {
        let bits = u64::from_le_bytes(self.of(kind::TIMESTAMP)?.try_into().ok()?);
        Some(Timestamp { time: (bits >> 32) as u32, increment: bits as u32 })
    }

    /// The subtype and the payload.
    pub fn as_binary(self) -> Option<(u8, &'a [u8])> {
        self.of(kind::BINARY)?.get(4..)?.split_first().map(|(&subtype, payload)| (subtype, payload))
    }

    pub fn as_uuid(self) -> Option<bson::Uuid> {
        Some(bson::Uuid::from_bytes(self.as_binary()?.1.try_into().ok()?))
    }

    pub fn as_code_with_scope(self) -> Option<(&'a [u8], Doc<'a>)> {
        let rest = self.of(kind::CODE_WITH_SCOPE)?.get(4..)?;
        let (code, scope) = rest.split_at_checked(string_size(rest)?)?;
        Some((&code[4..code.len() - 1], Doc::at(scope).filter(|doc| doc.0.len() == scope.len())?))
    }

    /// Whether it is `Timestamp(0, 0)`, for which an insert puts the time into a top-level field.
    pub fn is_empty_timestamp(self) -> bool {
        self.kind == kind::TIMESTAMP && self.bytes == [0; 8]
    }

    pub fn is_number(self) -> bool {
        matches!(self.kind, kind::DOUBLE | kind::INT32 | kind::INT64 | kind::DECIMAL)
    }

    pub fn is_truthy(self) -> bool {
        match self.kind {
            kind::NULL | kind::UNDEFINED => false,
            kind::BOOL => self.bytes != [0],
            _ => self.as_f64() != Some(0.0),
        }
    }

    fn of(self, kind: u8) -> Option<&'a [u8]> {
        (self.kind == kind).then_some(self.bytes)
    }
}

/// Shows the value in the manner of the shell, for messages and golden files.
impl fmt::Debug for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(doc) = self.as_doc() {
            return doc.fmt(f);
        }
        if let Some(array) = self.as_array() {
            f.write_str("[")?;
            for (index, value) in array.values().enumerate() {
                write!(f, "{}{value:?}", if index == 0 { "" } else { ", " })?;
            }
            return f.write_str("]");
        }
        if let Some(text) = self.as_text() {
            return write!(f, "{:?}", String::from_utf8_lossy(text));
        }
        let decoded = raw! { "v" => *self }.doc().decode();
        match decoded.as_ref().ok().and_then(|doc| doc.get("v")) {
            Some(value) if self.kind != kind::CODE_WITH_SCOPE => write!(f, "{value}"),
            _ => write!(f, "<BSON type {:#04x}>", self.kind),
        }
    }
}

impl fmt::Debug for Doc<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("{")?;
        for (index, Element { name, value }) in self.iter().enumerate() {
            write!(f, "{}{}: {value:?}", if index == 0 { "" } else { ", " }, String::from_utf8_lossy(name))?;
        }
        f.write_str("}")
    }
}

/// Splits after a NUL-terminated string.
#[inline]
pub(super) fn cstring(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    // Most names end within the first block, which is searched without a branch for each byte.
    let block = bytes.first_chunk().map_or(u128::MAX, |block| u128::from_le_bytes(*block));
    const ONES: u128 = u128::MAX / 0xFF;
    let end = match block.wrapping_sub(ONES) & !block & (ONES << 7) {
        0 => bytes.iter().position(|&byte| byte == 0)?,
        zeros => zeros.trailing_zeros() as usize / 8,
    };
    Some((&bytes[..end], &bytes[end + 1..]))
}

/// Reads the int32 length at the start of `bytes`. `None` if it is cut off or negative.
#[inline]
pub(super) fn length(bytes: &[u8]) -> Option<usize> {
    i32::from_le_bytes(*bytes.first_chunk()?).try_into().ok()
}

#[inline]
fn string_size(bytes: &[u8]) -> Option<usize> {
    let size = 4 + length(bytes).filter(|&length| length > 0)?;
    (bytes.get(size - 1) == Some(&0)).then_some(size)
}

#[inline]
fn value_size(tag: u8, bytes: &[u8]) -> Option<usize> {
    Some(match tag {
        kind::NULL | kind::UNDEFINED | kind::MIN_KEY | kind::MAX_KEY => 0,
        kind::BOOL => 1,
        kind::INT32 => 4,
        kind::DOUBLE | kind::DATE | kind::TIMESTAMP | kind::INT64 => 8,
        kind::OBJECT_ID => 12,
        kind::DECIMAL => 16,
        kind::STRING | kind::CODE | kind::SYMBOL => string_size(bytes)?,
        kind::DOCUMENT | kind::ARRAY | kind::CODE_WITH_SCOPE => length(bytes)?,
        kind::BINARY => 5 + length(bytes)?,
        kind::DB_POINTER => string_size(bytes)? + 12,
        kind::REGEX => bytes.len() - cstring(cstring(bytes)?.1)?.1.len(),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_ends_at_its_first_nul() {
        for (filler, size) in (1..=u8::MAX).flat_map(|filler| (0..36).map(move |size| (filler, size))) {
            let mut bytes = vec![filler; size];
            assert_eq!(cstring(&bytes), None);
            for end in (0..size).rev() {
                bytes[end] = 0;
                assert_eq!(cstring(&bytes), Some((&bytes[..end], &bytes[end + 1..])));
                bytes[end] = if end % 3 == 0 { 0 } else { filler };
            }
        }
    }
}
