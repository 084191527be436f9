//! Unique indexes and `_id`s whose values can collide across shards, and keys that change.

mod alike;
mod ids;
mod indexes;
mod keys;
mod races;
mod retries;
mod writes;

use bson::{Bson, Document, doc};

use crate::harness::socket::session;
use crate::harness::{Cluster, Db, code, rows};

/// `c` has the keys below 100 on rs0, those from 200 on rs2, and unique `_id`s.
async fn with_ids(cluster: &Cluster, name: &str) -> Db {
    let db = cluster.db(name).await;
    db.ranged("c", "k", &[100, 200][..cluster.shards.sets.len() - 1]).await;
    db.admin(doc! { "setUniqueIds": db.ns("c"), "uniqueIds": true }).await;
    db
}

/// Like [`with_ids`], with a unique `mail` too.
async fn fixture(cluster: &Cluster, name: &str) -> Db {
    let db = with_ids(cluster, name).await;
    db.ok(create(doc! { "key": { "mail": 1 } })).await;
    db
}

fn retryable(mut write: Document) -> Document {
    write.extend(doc! { "lsid": session(), "txnNumber": 1_i64 });
    write
}

fn create(mut index: Document) -> Document {
    index.entry("name".to_owned()).or_insert("u".into());
    index.insert("unique", true);
    doc! { "createIndexes": "c", "indexes": [index] }
}

fn user(k: i32, mail: impl Into<Bson>) -> Document {
    doc! { "_id": k, "k": k, "mail": mail.into() }
}

fn insert(documents: impl IntoIterator<Item = Document>) -> Document {
    doc! { "insert": "c", "documents": Vec::from_iter(documents) }
}

fn update(filter: Document, change: impl Into<Bson>) -> Document {
    doc! { "update": "c", "updates": [{ "q": filter, "u": change.into() }] }
}

fn set_mail(k: i32, mail: &str) -> Document {
    update(doc! { "k": k }, doc! { "$set": { "mail": mail } })
}

fn delete(k: i32) -> Document {
    doc! { "delete": "c", "deletes": [{ "q": { "k": k }, "limit": 1 }] }
}

/// The first write error, or else the reply.
fn error_in(reply: &Document) -> Document {
    if reply.contains_key("writeErrors") { rows(reply, "writeErrors").remove(0) } else { reply.clone() }
}

async fn is_duplicate(db: &Db, write: Document) -> bool {
    let reply = db.reply(write).await;
    assert!(matches!(code(&reply), None | Some(11000)), "{reply}");
    code(&reply).is_some()
}

async fn mails(db: &Db) -> Vec<String> {
    db.find("c", doc! {}).await.iter().map(|user| user.get_str("mail").unwrap().to_owned()).collect()
}
