//! Transactions that something else aborts.

use bson::doc;
use shardgate::Step;

use super::{adding, counters, fixture, update};
use crate::harness::{code, has_label, number, run, shared};

#[test]
fn an_update_that_is_aborted_halfway_fails_as_a_whole_and_may_be_run_again() {
    run(async {
        let cluster = shared().await;
        let db = fixture(cluster, "txn_aborted_halfway").await;
        let mut transaction = adding(&db, &[1]).await;
        let stop = cluster.proxy.stop_at(&db.ns("c"), Step::Before("write match"));
        let relocate = update(doc! { "_id": 101 }, doc! { "$set": { "k": 2 }, "$inc": { "n": 1 } });
        let updating = db.start_here(transaction.wrap(relocate.clone()));
        stop.reached().await;
        // A move aborts a transaction in the same way, but only after others have held it up three times.
        db.admin(doc! { "killSessions": [&transaction.lsid] }).await;
        drop(stop);

        let reply = updating.await.unwrap();
        assert_eq!((number(&reply, "ok"), code(&reply)), (0, Some(251)), "{reply}");
        assert!(has_label(&reply, "TransientTransactionError"), "{reply}");
        let mut retry = transaction.next();
        retry.ok(&db, relocate).await;
        retry.commit(&db).await;
        assert_eq!(counters(&db).await, [0, 1, 0]);
    });
}
