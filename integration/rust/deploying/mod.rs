//! The other ways in which clients reach the proxies.

mod load_balancer;
mod replica_set;

use bson::{Document, doc};
use mongodb::{Client, ClientSession};

use crate::harness::{Cluster, Db, number};

/// Has the accounts 1 on rs0 and 101 on rs1, both empty.
async fn accounts(cluster: &Cluster, name: &str) -> Db {
    let db = cluster.db(name).await;
    db.ranged("c", "k", &[100]).await;
    db.insert("c", [1, 101].map(|k| doc! { "_id": k, "k": k, "n": 0 })).await;
    db.await_settled("c").await;
    db
}

fn add(key: i32, amount: i32) -> Document {
    doc! { "update": "c", "updates": [{ "q": { "k": key }, "u": { "$inc": { "n": amount } } }] }
}

async fn balances(db: &Db) -> Vec<i64> {
    db.find("c", doc! {}).await.iter().map(|account| number(account, "n")).collect()
}

/// Moves 1 from the first account to the second, with the driver's own retries.
async fn transfer(db: &Db) {
    let (accounts, mut session) = (db.collection("c"), db.client.start_session().await.unwrap());
    let statements = async |session: &mut ClientSession| {
        for (key, amount) in [(1, -1), (101, 1)] {
            accounts
                .update_one(doc! { "k": key }, doc! { "$inc": { "n": amount } })
                .session(&mut *session)
                .await?;
        }
        Ok(())
    };
    session.start_transaction().and_run2(statements).await.unwrap();
}

/// The same database, for a driver that has this URI.
async fn through(uri: &str, db: &Db) -> Db {
    let mut db = db.clone();
    db.client = Client::with_uri_str(uri).await.unwrap();
    db
}
