//! Pipelines across shards, against the same data on one replica set. The differential test has the
//! breadth; these are the cases that it doesn't generate.

mod answers;
mod output;
mod shortcuts;
mod temporaries;

use bson::{Document, doc};
use futures_util::TryStreamExt;
use mongodb::Database;

use crate::harness::{Db, code, driver_code, shared};

/// A database through the proxy, and its twin on one replica set.
struct Twins {
    db: Db,
    plain: Database,
}

impl Twins {
    /// The collections `c` and `d` have the keys `k` below 100 on rs0, below 200 on rs1, and the rest on rs2.
    async fn new(name: &str) -> Twins {
        let db = shared().await.db(name).await;
        db.ranged("c", "k", &[100, 200]).await;
        db.ranged("d", "k", &[100, 200]).await;
        let plain = db.direct(2).client().database(&format!("{name}_plain"));
        Twins { db, plain }
    }

    async fn both(&self, command: Document) {
        self.db.ok(command.clone()).await;
        self.plain.run_command(command).await.unwrap();
    }

    async fn insert(&self, collection: &str, documents: impl IntoIterator<Item = Document>) {
        self.both(doc! { "insert": collection, "documents": Vec::from_iter(documents) }).await;
    }

    /// Gives the answer, which must be the same down to the types and the order of fields.
    async fn agree(&self, collection: &str, pipeline: &[Document]) -> Vec<Document> {
        self.agree_on(aggregate(collection, pipeline)).await
    }

    async fn agree_on(&self, command: Document) -> Vec<Document> {
        let cursor = self.plain.run_cursor_command(command.clone()).await.unwrap();
        let expected: Vec<Document> = cursor.try_collect().await.unwrap();
        let answer = self.db.query(command.clone()).await;
        assert_eq!(answer.len(), expected.len(), "{command}");
        for (given, wanted) in answer.iter().zip(&expected) {
            let is_same = given.to_vec().unwrap() == wanted.to_vec().unwrap();
            assert!(
                is_same,
                "{command}\ngave {:.900}\n not {:.900}",
                format!("{given:?}"),
                format!("{wanted:?}")
            );
        }
        answer
    }

    async fn fail_alike(&self, command: Document) {
        let expected = self.plain.run_command(command.clone()).await.expect_err("it should fail on one set");
        let reply = self.db.reply(command.clone()).await;
        assert_eq!(code(&reply), driver_code(&expected).map(i64::from), "{command} gave {reply}");
    }
}

fn aggregate(collection: &str, pipeline: &[Document]) -> Document {
    doc! { "aggregate": collection, "pipeline": pipeline, "cursor": {} }
}

fn by_id() -> Document {
    doc! { "$sort": { "_id": 1 } }
}

/// 30 documents, spread over the three shards out of their order.
fn thirty() -> impl Iterator<Item = Document> {
    (0..30).map(|id| doc! { "_id": id, "k": id * 70 % 300, "g": id % 4, "n": id * 7 % 30, "up": id / 2 })
}
