//! `$merge` as plain writes, for documents that may need a transaction, in which `$merge` can't run.

use super::flow::documents;
use super::merge_into::MergeInto;
use crate::core::error::{Code, Error, Result};
use crate::core::key::{Found, find};
use crate::core::wire::{Builder, Doc, DocBuf, List, Message, Sequence, kind};

const BAD_MATCH_FIELD: Code = Code(51132, "Location51132");
pub(super) const NO_MATCH: Code = Code(13113, "MergeStageNoMatchingDocument");

impl MergeInto {
    /// Whether each document needs an update of its own, with its [`MergeInto::variables`].
    pub fn has_pipeline(&self) -> bool {
        self.when_matched() == "pipeline"
    }

    /// An `aggregate` whose one document has the variables of the pipeline.
    pub fn variables(&self, row: Doc) -> DocBuf {
        let variables = self.spec.doc().doc("let").unwrap_or(Doc::EMPTY).with("new", "$$ROOT");
        let stages = list![documents(&list![row]), raw! { "$replaceWith" => variables }];
        raw! { "aggregate" => 1, "pipeline" => stages }
    }

    /// The `update` that merges these documents.
    pub fn update(&self, rows: &[Doc], variables: Option<Doc>) -> Result<Message> {
        // The other modes insert the document as it is, which `after` does.
        let upserts = self.inserts() && self.when_matched() != "fail";
        let statement = |row: &Doc| {
            let update = match self.when_matched() {
                "replace" => row.to_buf(),
                "keepExisting" | "fail" => raw! { "$setOnInsert" => row },
                _ => raw! { "$set" => row },
            };
            let statement = raw! { "q" => self.filter(*row)? };
            Ok(match self.has_pipeline() {
                true => statement.doc().with("u", self.spec.doc().get("whenMatched")),
                false => statement.into_builder().put("u", update).put("upsert", upserts).finish(),
            })
        };
        let statements = rows.iter().map(statement).collect::<Result<Vec<_>>>()?;
        let constants = variables.map(|variables| {
            let mut constants = Builder::new();
            variables.iter().for_each(|own| _ = constants.put(own.name, raw! { "$literal" => own.value }));
            constants.finish()
        });
        let body = raw! { "update" => self.collection.namespace().collection(), "let" => constants };
        Ok(self.message(body, Sequence::new("updates", statements.iter().map(DocBuf::doc))))
    }

    /// What is left to do after the update has given this reply.
    pub fn after(&self, rows: &[Doc], reply: Doc) -> Result<Option<Message>> {
        if self.when_matched() == "fail" && reply.flag("n") {
            return Err(Error::new(
                Code::DUPLICATE_KEY,
                "$merge found a match for a document, and whenMatched is fail",
            ));
        }
        if reply.int("n") >= Some(rows.len() as i64) {
            return Ok(None);
        }
        if self.spec.doc().str("whenNotMatched") == Some("fail") {
            let cause = "$merge found no match for a document, and whenNotMatched is fail";
            return Err(Error::new(NO_MATCH, cause));
        }
        Ok(self.inserts().then(|| self.insert(rows, true)))
    }

    pub fn insert(&self, rows: &[Doc], is_ordered: bool) -> Message {
        let body = raw! { "insert" => self.collection.namespace().collection(), "ordered" => is_ordered };
        self.message(body, Sequence::new("documents", rows.iter().copied()))
    }

    fn message(&self, body: DocBuf, statements: Sequence) -> Message {
        let body = body.into_builder().extend(self.options.doc()).finish();
        Message { body, sequences: vec![statements] }
    }

    fn filter(&self, row: Doc) -> Result<DocBuf> {
        let test = |path: &str| match find(row, path) {
            Found::Value(value) if !matches!(value.kind, kind::NULL | kind::UNDEFINED | kind::ARRAY) => {
                Ok(raw! { path => raw! { "$eq" => value } })
            }
            _ => Err(Error::new(
                BAD_MATCH_FIELD,
                format!("$merge can't match on {path}, which is missing, null or an array"),
            )),
        };
        Ok(raw! { "$and" => self.on().into_iter().map(test).collect::<Result<List>>()? })
    }
}
