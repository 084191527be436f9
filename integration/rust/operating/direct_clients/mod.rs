//! An application that still uses a shard itself loses nothing.

mod detection;
mod repair;
mod saving;

use bson::{Document, doc};
use mongodb::Collection;
use shardgate::{Step, Stop};

use crate::harness::{Db, eventually, rows, shared};
use crate::moving::move_guards::listed;
use crate::moving::moves::{fixture, hundred};

/// The collection `c` on one shard.
fn around(db: &Db, shard: usize) -> Collection<Document> {
    db.direct(shard).collection("c")
}

/// The database's saved documents with their origins, ordered by their text.
async fn saved(db: &Db) -> Vec<(String, Document)> {
    let (mut all, mut after) = (Vec::new(), String::new());
    loop {
        let page = rows(&db.admin(doc! { "listSavedDocuments": &db.name, "after": &after }).await, "saved");
        let Some(last) = page.last() else { break };
        after = last.get_str("id").unwrap().to_owned();
        all.extend(page.iter().map(|row| {
            (row.get_str("origin").unwrap().to_owned(), row.get_document("document").unwrap().clone())
        }));
    }
    all.sort_by_cached_key(|(origin, document)| format!("{origin} {:?}", document.get("_id")));
    all
}

fn entry(origin: &str, document: Document) -> (String, Document) {
    (origin.to_owned(), document)
}

/// A hundred documents have just moved from rs0 to rs1. Their delete begins when the stop is dropped.
async fn just_moved(name: &str) -> (Db, Stop) {
    let db = fixture(name).await;
    db.insert("c", hundred()).await;
    let stop = shared().await.proxy.stop_at(&db.ns("c"), Step::Committed);
    db.admin(doc! { "moveChunk": db.ns("c"), "find": { "k": 0 }, "to": "rs1" }).await;
    stop.reached().await;
    (db, stop)
}

/// Resumes the blocked delete, and waits until it has emptied rs0.
async fn resume(db: &Db) {
    db.admin(doc! { "resumeDelete": listed(db, "blocked").await.get("id") }).await;
    eventually("the copy is gone", async || db.stored(0, "c").await.is_empty()).await;
}
