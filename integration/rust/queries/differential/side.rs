//! One side of the comparison: runs a case, reports what came of it, and undoes it.

use std::net::SocketAddr;

use bson::{Bson, Document, RawDocumentBuf, doc};

use super::case::{Case, Session};
use super::compare::unlike;
use super::layout::{Layout, Table};
use crate::harness::socket::session;
use crate::harness::{Socket, code, decode, number, only, rows};

/// The parts of a reply that applications act on.
const REPLY_FIELDS: &[&str] = &[
    "n",
    "nModified",
    "value",
    "lastErrorObject",
    "nErrors",
    "nInserted",
    "nMatched",
    "nUpserted",
    "nDeleted",
];

pub struct Side {
    socket: Socket,
    database: String,
    pub session: Document,
    transaction: i64,
    /// The `operationTime` of the last reply.
    time: Option<Bson>,
}

pub struct Outcome {
    pub answers: Vec<Answer>,
    /// One for each collection that the case may write.
    pub changes: Vec<Changes>,
}

pub struct Answer {
    pub summary: Document,
    pub rows: Vec<RawDocumentBuf>,
    /// The first error's code and message. Only codes are compared.
    pub error: Option<(i64, String)>,
}

/// How a collection differs from the layout. An updated document is in both lists.
pub struct Changes {
    pub gone: Vec<Document>,
    pub new: Vec<Document>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.gone.is_empty() && self.new.is_empty()
    }
}

impl Side {
    pub async fn connect(address: SocketAddr, database: &str) -> Self {
        let socket = Socket::connect(address).await;
        Self { socket, database: database.to_owned(), session: session(), transaction: 0, time: None }
    }

    pub async fn ok(&mut self, command: Document) -> Document {
        let reply = self.socket.ok(&self.database, command).await;
        self.note_time(&reply);
        reply
    }

    pub async fn query(&mut self, command: Document) -> Vec<RawDocumentBuf> {
        self.socket.query_raw(&self.database, command).await
    }

    /// Makes the layout's collections and views, as yet empty and unsharded.
    pub async fn create(&mut self, layout: &Layout) {
        for table in &layout.tables {
            let mut create = doc! { "create": table.name };
            create
                .extend(table.collation.clone().map(|collation| ("collation".to_owned(), collation.into())));
            self.ok(create).await;
            if !table.indexes.is_empty() {
                self.ok(doc! { "createIndexes": table.name, "indexes": &table.indexes }).await;
            }
        }
        for view in &layout.views {
            self.ok(view.clone()).await;
        }
    }

    /// Replaces all that a collection holds.
    pub async fn load(&mut self, name: &str, documents: &[Document]) {
        self.ok(doc! { "delete": name, "deletes": [{ "q": {}, "limit": 0 }], "writeConcern": { "w": 1 } })
            .await;
        self.insert(name, documents).await;
    }

    pub async fn run(&mut self, layout: &Layout, case: &Case) -> Outcome {
        let answers = self.answers(case).await;
        let mut changes = Vec::new();
        for name in &case.writes {
            changes.push(self.changes(layout.table(name)).await);
        }
        Outcome { answers, changes }
    }

    /// Puts the layout's documents back. It deletes by shard key, and so gives `false` if a document
    /// was left on a shard that doesn't own it.
    pub async fn undo(&mut self, table: &Table, changes: &Changes) -> bool {
        let delete = |document: &Document| {
            let mut filter = if table.key.is_some() {
                table.key_of(document)
            } else {
                doc! {}
            };
            filter.insert("_id", document.get("_id"));
            doc! { "q": filter, "limit": 0, "collation": { "locale": "simple" } }
        };
        if !changes.new.is_empty() {
            let deletes: Vec<_> = changes.new.iter().map(delete).collect();
            let command = doc! { "delete": table.name, "deletes": deletes, "writeConcern": { "w": 1 } };
            if number(&self.ok(command).await, "n") != changes.new.len() as i64 {
                self.load(table.name, &table.documents).await;
                return false;
            }
        }
        self.insert(table.name, &changes.gone).await;
        true
    }

    /// Compares bytes, and decodes only what has changed: this runs after every write.
    pub async fn changes(&mut self, table: &Table) -> Changes {
        let found = self.query(doc! { "find": table.name, "batchSize": 10_000 }).await;
        let (gone, new) = unlike(&table.encoded, &found);
        Changes { gone, new }
    }

    async fn insert(&mut self, name: &str, documents: &[Document]) {
        if !documents.is_empty() {
            self.ok(doc! { "insert": name, "documents": documents, "writeConcern": { "w": 1 } }).await;
        }
    }

    async fn answers(&mut self, case: &Case) -> Vec<Answer> {
        self.transaction += 1;
        let in_transaction = case.is_transaction();
        let mut envelope = doc! { "lsid": &self.session };
        if case.session != Session::None {
            envelope.insert("txnNumber", self.transaction);
        }
        if in_transaction {
            envelope.insert("autocommit", false);
        }
        let mut answers = Vec::new();
        for step in &case.steps {
            let mut command = step.command.clone();
            command.extend(envelope.clone());
            if in_transaction && answers.is_empty() {
                command.insert("startTransaction", true);
            }
            // Without this, a snapshot may lack the last case's writes.
            if let Ok(concern) = command.get_document_mut("readConcern")
                && concern["level"] == "snapshot".into()
            {
                concern.insert("afterClusterTime", &self.time);
            }
            let database = if step.name() == "bulkWrite" { "admin" } else { &self.database };
            // Only a plan that scans an index gives null for a missing field.
            let is_indexed = matches!(command.get_str("key"), Ok("k" | "o.p" | "g" | "a"));
            let mut outcome = self.socket.drain(database, command).await;
            self.note_time(&outcome.0);
            if let Some(values) = outcome.0.get_array_mut("values").ok().filter(|_| is_indexed) {
                values.retain(|value| *value != Bson::Null);
            }
            let answer = Answer::new(step.name(), outcome);
            let ended = in_transaction && answer.error.is_some();
            answers.push(answer);
            if ended {
                break;
            }
        }
        if in_transaction {
            let end =
                if case.session == Session::Committed { "commitTransaction" } else { "abortTransaction" };
            let mut command = doc! { end: 1, "writeConcern": { "w": 1 } };
            command.extend(envelope);
            let outcome = self.socket.drain("admin", command).await;
            self.note_time(&outcome.0);
            let answer = Answer::new(end, outcome);
            // Drivers ignore the answer to an abort.
            answers.extend((case.session == Session::Committed).then_some(answer));
        }
        answers
    }

    fn note_time(&mut self, reply: &Document) {
        self.time = reply.get("operationTime").cloned().or(self.time.take());
    }
}

impl Answer {
    fn new(command: &str, (reply, mut found): (Document, Vec<RawDocumentBuf>)) -> Self {
        let error_in = |source: &Document| {
            let code = if source.contains_key("code") { number(source, "code") } else { 0 };
            (code, source.get_str("errmsg").unwrap_or_default().to_owned())
        };
        if number(&reply, "ok") == 0 {
            let summary = doc! { "code": code(&reply) };
            return Self { summary, rows: Vec::new(), error: Some(error_in(&reply)) };
        }
        let mut summary = only(&reply, REPLY_FIELDS);
        let mut failures = rows(&reply, "writeErrors");
        let brief: Vec<_> = failures.iter().map(|failure| only(failure, &["index", "code"])).collect();
        let values = reply.get("values").cloned();
        let lists = [("setErrors", Some(brief.into())), ("setUpserted", reply.get("upserted").cloned())];
        for (name, list) in lists.into_iter().chain([("setAnyValues", values)]) {
            summary.extend(list.filter(|list| *list != Bson::Array(vec![])).map(|list| (name.into(), list)));
        }
        if command == "bulkWrite" {
            let results: Vec<_> = found.iter().map(decode).collect();
            let brief = |row| only(row, &["idx", "code", "n", "nModified", "upserted"]).try_into().unwrap();
            found = results.iter().map(brief).collect();
            failures = results.into_iter().filter(|row| row.contains_key("code")).collect();
        }
        Self { summary, rows: found, error: failures.first().map(error_in) }
    }
}
