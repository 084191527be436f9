//! Unique indexes whose values can collide across shards.

mod alike;
mod indexes;
mod races;
mod retries;
mod writes;

use bson::{Bson, Document, doc};

use crate::harness::{Cluster, Db, code, rows};

/// `c` has the keys below 100 on rs0, those from 200 on rs2, and a unique `mail`.
async fn fixture(cluster: &Cluster, name: &str) -> Db {
    let db = cluster.db(name).await;
    db.ranged("c", "k", &[100, 200][..cluster.shards.sets.len() - 1]).await;
    db.ok(create(doc! { "key": { "mail": 1 } })).await;
    db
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
