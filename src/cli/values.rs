//! Keys, filters and zones as people type them on a command line.

use bson::{Bson, Document};

const LIKE: &str = "write the key like region:1,device:hashed";

/// Takes `a:1,b:hashed`, with or without the braces and quotes of JSON or of the shell.
pub fn key(text: &str) -> Result<Document, String> {
    let bare = |part: &str| part.trim().trim_matches(['"', '\'']).to_owned();
    let mut key = Document::new();
    for field in text.trim().trim_start_matches('{').trim_end_matches('}').split(',') {
        let (path, kind) = field.rsplit_once(':').unwrap_or((field, "1"));
        let kind = match bare(kind).as_str() {
            "1" => Bson::Int32(1),
            "hashed" => "hashed".into(),
            other => return Err(format!("a field is 1 or hashed, and not {other:?}; {LIKE}")),
        };
        let is_quoted = path.trim().starts_with(['"', '\'']) && !bare(path).contains(['"', '\'']);
        if path.contains(':') && !is_quoted {
            let parts = field.split([' ', ';']).filter(|part| !part.is_empty());
            let likely = Vec::from_iter(parts).join(",").replace(":,", ":");
            return Err(format!(
                "commas go between the fields; did you mean {likely}? A name that has a colon goes in double quotes"
            ));
        }
        if bare(path).is_empty() || key.insert(bare(path), kind).is_some() {
            return Err(format!("each field needs a name of its own; {LIKE}"));
        }
    }
    Ok(key)
}

/// Takes JSON, and the bare names and single quotes of the shell.
pub fn document(text: &str) -> Result<Document, String> {
    match value(text)? {
        Bson::Document(document) => Ok(document),
        _ => Err("write a document, like '{device: 7}'".to_owned()),
    }
}

pub fn value(text: &str) -> Result<Bson, String> {
    json5::from_str(text).map_err(|error| {
        format!(
            "{error}; write it like '{{device: 7, site: \"a\"}}', and other types as in Extended JSON: \
             {{$oid: \"...\"}}, {{$date: \"...\"}}, {{$minKey: 1}}"
        )
    })
}

#[cfg(test)]
mod tests {
    use bson::doc;

    use super::*;

    #[test]
    fn fields_without_a_comma_between_them_are_no_name() {
        for typed in ["a:1 b:1", "a: 1 b: 1", "a:1;b:1", "{a:1 b:1}"] {
            assert!(key(typed).unwrap_err().contains("did you mean a:1,b:1?"), "{typed}");
        }
        assert!(key(r#"{"a":1 "b":1}"#).is_err());
        assert_eq!(key(r#"{"a:1 b": 1, c: "hashed"}"#), Ok(doc! { "a:1 b": 1, "c": "hashed" }));
    }

    #[test]
    fn a_document_may_be_typed_as_in_the_shell() {
        let typed =
            "{k: 9007199254740993, 'b.c': 'x', a: {$minKey: 1}, o: {$oid: '0123456789abcdef01234567'}}";
        let id = bson::oid::ObjectId::parse_str("0123456789abcdef01234567").unwrap();
        let expected = doc! { "k": 9_007_199_254_740_993_i64, "b.c": "x", "a": Bson::MinKey, "o": id };
        assert!(document(typed).unwrap().into_iter().eq(expected));
        assert!(document("{k: ObjectId('01')}").unwrap_err().contains("$oid"));
    }
}
