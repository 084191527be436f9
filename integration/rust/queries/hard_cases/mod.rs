//! Small inputs on which sharding routers are known to fail their users.

mod cursors;
mod hints;
mod merging;
mod snapshots;
mod views;
mod writes;

use bson::Document;

use crate::harness::{Db, shared};

/// Collection `c` with these documents. Those with `k` below 100 are on rs0, the rest on rs1.
async fn ranged(name: &str, documents: impl IntoIterator<Item = Document>) -> Db {
    let db = shared().await.db(name).await;
    db.ranged("c", "k", &[100]).await;
    db.insert("c", documents).await;
    db
}

/// Collection `u`, with `s` below "a" on rs0 and the rest on rs1.
async fn by_string(name: &str) -> Db {
    let db = shared().await.db(name).await;
    db.ranged("u", "s", &["a"]).await;
    db
}
