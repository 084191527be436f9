//! A client's transaction, command by command.

use bson::{Bson, Document, doc};

use super::socket::session;
use super::{Db, code, eventually, has_label};

/// Like a driver, it keeps the last recovery token and sends it with the commit.
#[derive(Clone)]
pub struct Transaction {
    pub lsid: Document,
    pub number: i64,
    /// The fields of its first command, until that has been made.
    start: Option<Document>,
    token: Option<Bson>,
}

impl Transaction {
    pub fn new() -> Self {
        Self::starting(doc! {})
    }

    pub fn with_concern(concern: Document) -> Self {
        Self::starting(doc! { "readConcern": concern })
    }

    fn starting(mut fields: Document) -> Self {
        fields.insert("startTransaction", true);
        Self { lsid: session(), number: 1, start: Some(fields), token: None }
    }

    /// The next transaction of the same session.
    pub fn next(&self) -> Self {
        Self { lsid: self.lsid.clone(), number: self.number + 1, ..Self::new() }
    }

    pub fn wrap(&mut self, mut command: Document) -> Document {
        command.extend(doc! { "lsid": &self.lsid, "txnNumber": self.number, "autocommit": false });
        command.extend(self.start.take().unwrap_or_default());
        command
    }

    pub async fn reply(&mut self, db: &Db, command: Document) -> Document {
        let reply = db.reply(self.wrap(command)).await;
        self.token = reply.get("recoveryToken").cloned().or(self.token.take());
        reply
    }

    pub async fn ok(&mut self, db: &Db, command: Document) -> Document {
        let reply = self.reply(db, command.clone()).await;
        assert_eq!(code(&reply), None, "{:.2000} gave {reply}", command.to_string());
        reply
    }

    /// `commitTransaction` or `abortTransaction`.
    pub fn ending(&self, name: &str) -> Document {
        let mut command = self.clone().wrap(doc! { name: 1 });
        command.extend(self.token.clone().map(|token| ("recoveryToken".to_owned(), token)));
        command
    }

    pub async fn commit(&self, db: &Db) -> Document {
        db.admin(self.ending("commitTransaction")).await
    }

    /// Commits until the outcome is known, and tells whether the transaction has committed.
    pub async fn outcome(&self, db: &Db) -> bool {
        let mut reply = Document::new();
        eventually("the commit has an outcome", async || {
            reply = db.admin_reply(self.ending("commitTransaction")).await;
            !has_label(&reply, "RetryableWriteError") && !reply.contains_key("writeConcernError")
        })
        .await;
        assert!(code(&reply).is_none() || has_label(&reply, "TransientTransactionError"), "{reply}");
        code(&reply).is_none()
    }
}
