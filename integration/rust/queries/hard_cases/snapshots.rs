//! Snapshot sessions, whose driver must learn the time from the first read.

use bson::doc;

use super::ranged;
use crate::harness::{number, run};

#[test]
fn a_snapshot_session_keeps_its_time_after_a_read_that_allows_partial_results() {
    run(async {
        let db = ranged("hard_snapshot", [doc! { "_id": 1, "k": 1, "n": 0 }]).await;
        let (c, mut session) = (db.collection("c"), db.client.start_session().snapshot(true).await.unwrap());
        for _ in 0..2 {
            let found = c.find_one(doc! { "k": 1 }).allow_partial_results(true).session(&mut session).await;
            assert_eq!(number(&found.unwrap().unwrap(), "n"), 0);
            c.update_one(doc! { "k": 1 }, doc! { "$inc": { "n": 1 } }).await.unwrap();
        }
    });
}
