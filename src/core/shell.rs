//! Names and values as mongosh reads them. Users' text only ever appears inside a string literal.

use std::fmt::Write;

use bson::Bson;

use crate::core::key::{Key, KeyPattern};
use crate::core::routing::Namespace;
use crate::core::wire::{Doc, DocBuf, Value, ValueBuf, kind};

/// Options of a read whose documents are written again: without them 5.0 would come back as 5.
pub const EXACT: &str = "{promoteValues: false, bsonRegExp: true}";
/// Options of the write that makes a delete safe.
pub const DURABLE: &str = r#"{writeConcern: {w: "majority"}}"#;
/// JavaScript's dates end here.
const DATE_MS_MAX: u64 = 8_640_000_000_000_000;

pub fn database_through_proxy(namespace: &Namespace) -> String {
    format!("db.getSiblingDB({})", string(namespace.database()))
}

pub fn through_proxy(namespace: &Namespace) -> String {
    format!("{}.getCollection({})", database_through_proxy(namespace), string(namespace.collection()))
}

pub fn run(database: &str, command: Doc) -> Option<String> {
    Some(format!("{database}.runCommand({})", document(command)?))
}

/// Shows a value in a message. One that the shell can't express is shown in its debug form.
pub fn show(given: Value) -> String {
    value(given).unwrap_or_else(|| format!("{given:?}"))
}

/// Shows a chunk's bound, or a value of the key, in a message.
pub fn key(pattern: &KeyPattern, key: &Key) -> String {
    let bound = pattern.bound_doc(key);
    document(bound.doc()).unwrap_or_else(|| format!("{bound:?}"))
}

/// Shows a key pattern, with 1 even where mongosh has sent 1.0.
pub fn pattern(pattern: &KeyPattern) -> String {
    let kinds = pattern
        .fields()
        .iter()
        .map(|field| if field.hashed { ValueBuf::new("hashed") } else { ValueBuf::new(1) });
    key(pattern, &Vec::from_iter(kinds).iter().map(ValueBuf::value).collect())
}

/// Quotes text as one argument for a POSIX shell.
pub fn argument(text: &str) -> String {
    match text.chars().all(|character| character.is_ascii_alphanumeric() || "._".contains(character)) {
        true => text.to_owned(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

pub fn string(text: &str) -> String {
    let mut quoted = String::from('"');
    for character in text.chars() {
        match character {
            '"' | '\\' => quoted.extend(['\\', character]),
            ' '..='~' => quoted.push(character),
            _ if character.is_alphanumeric() => quoted.push(character),
            // Line breaks are escaped, and so is whatever a terminal would hide or act on.
            _ => drop(write!(quoted, "\\u{{{:x}}}", u32::from(character))),
        }
    }
    quoted + "\""
}

/// A document as mongosh reads it, with its exact types. `None` if the shell can't express it.
pub fn shell_literal(given: &bson::Document) -> Option<String> {
    document(DocBuf::try_from(given).ok()?.doc())
}

/// A document as mongosh reads it. `None` if it holds something that the shell can't express.
pub fn document(doc: Doc) -> Option<String> {
    let fields = doc.iter().map(|field| Some((str::from_utf8(field.name).ok()?, value(field.value)?)));
    let fields: Vec<(&str, String)> = fields.collect::<Option<_>>()?;
    // A JavaScript object puts numeric names first and treats some others specially, so those need a `Map`.
    let is_special =
        |name: &str| name.parse::<u32>().is_ok() || ["__proto__", "_bsontype", "toBSON"].contains(&name);
    if fields.iter().any(|(name, _)| is_special(name)) {
        let pairs: Vec<_> =
            fields.iter().map(|(name, value)| format!("[{}, {value}]", string(name))).collect();
        return Some(format!("new Map([{}])", pairs.join(", ")));
    }
    let is_bare = |name: &str| {
        name.starts_with(|first: char| !first.is_ascii_digit())
            && name.chars().all(|character| character.is_ascii_alphanumeric() || "_$".contains(character))
    };
    let field = |(name, value): &(&str, String)| match is_bare(name) {
        true => format!("{name}: {value}"),
        false => format!("{}: {value}", string(name)),
    };
    Some(format!("{{{}}}", fields.iter().map(field).collect::<Vec<_>>().join(", ")))
}

fn value(given: Value) -> Option<String> {
    match given.kind {
        kind::DOCUMENT => return document(given.as_doc()?),
        kind::ARRAY => {
            let items: Vec<String> = given.as_array()?.values().map(value).collect::<Option<_>>()?;
            return Some(format!("[{}]", items.join(", ")));
        }
        kind::BINARY => {
            let (subtype, bytes) = given.as_binary().filter(|&(subtype, _)| subtype != 2)?;
            let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
            return Some(format!("HexData({subtype}, \"{hex}\")"));
        }
        _ => {}
    }
    Some(match raw! { "v" => given }.doc().decode().ok()?.remove("v")? {
        Bson::Null => "null".to_owned(),
        Bson::Boolean(flag) => flag.to_string(),
        Bson::Int32(number) => number.to_string(),
        Bson::Int64(number) => format!("Long(\"{number}\")"),
        Bson::Double(number) => format!("Double({})", format!("{number:?}").replace("inf", "Infinity")),
        Bson::Decimal128(number) => format!("Decimal128(\"{number}\")"),
        Bson::String(text) => string(&text),
        Bson::Symbol(text) => format!("BSONSymbol({})", string(&text)),
        Bson::JavaScriptCode(text) => format!("Code({})", string(&text)),
        Bson::RegularExpression(regex) => {
            format!("BSONRegExp({}, {})", string(regex.pattern.as_str()), string(regex.options.as_str()))
        }
        Bson::ObjectId(id) => format!("ObjectId(\"{id}\")"),
        Bson::DateTime(date) if date.timestamp_millis().unsigned_abs() <= DATE_MS_MAX => {
            match date.try_to_rfc3339_string() {
                Ok(text) if date.timestamp_millis() >= 0 => format!("ISODate({text:?})"),
                _ => format!("new Date({})", date.timestamp_millis()),
            }
        }
        Bson::Timestamp(time) => format!("Timestamp({{t: {}, i: {}}})", time.time, time.increment),
        Bson::MinKey => "MinKey()".to_owned(),
        Bson::MaxKey => "MaxKey()".to_owned(),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_stays_inside_its_quotes_and_on_one_line() {
        assert_eq!(string("é\"\\\n\u{2028}\u{1b}"), r#""é\"\\\u{a}\u{2028}\u{1b}""#);
    }

    #[test]
    fn a_document_keeps_its_order_and_types() {
        let plain = raw! { "a.b" => 5.0, "$c" => list![5i64, f64::NEG_INFINITY], "" => Value::MAX_KEY };
        let expected = r#"{"a.b": Double(5.0), $c: [Long("5"), Double(-Infinity)], "": MaxKey()}"#;
        assert_eq!(document(plain.doc()).unwrap(), expected);
        assert_eq!(document(raw! { "b" => 1, "0" => 2 }.doc()).unwrap(), r#"new Map([["b", 1], ["0", 2]])"#);
    }

    #[test]
    fn a_string_that_is_not_utf8_gives_no_command() {
        let text = Value { kind: kind::STRING, bytes: &[2, 0, 0, 0, 0xff, 0] };
        assert_eq!(document(raw! { "_id" => text }.doc()), None);
    }
}
