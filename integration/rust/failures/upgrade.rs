//! A rolling restart from the released version, which `make test-upgrade` builds.

use std::path::PathBuf;
use std::time::Duration;

use bson::{Document, doc};
use futures_util::StreamExt;
use mongodb::change_stream::event::ResumeToken;
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio_util::task::AbortOnDropHandle;

use crate::harness::{
    Db, Program, Shards, Traffic, connect, driver_code, eventually, is_refusal, number, run,
};

/// A driver's change stream on the traffic's collection, which goes on through either proxy.
struct Follower {
    /// Each event's token, the `_id` of its document, and that document's counter.
    events: UnboundedReceiver<(ResumeToken, i64, i64)>,
    _task: AbortOnDropHandle<()>,
}

impl Follower {
    async fn start(db: &Db, after: Option<ResumeToken>) -> Self {
        let mut stream = db.collection("c").watch().resume_after(after).await.unwrap();
        let (sender, events) = unbounded_channel();
        let task = tokio::spawn(async move {
            while let Some(event) = stream.next().await {
                let event = event.unwrap();
                let id = number(&event.document_key.unwrap(), "_id");
                let count = number(&event.update_description.unwrap().updated_fields, "single");
                sender.send((event.id, id, count)).unwrap();
            }
        });
        Self { events, _task: AbortOnDropHandle::new(task) }
    }

    async fn next(&mut self) -> (ResumeToken, i64, i64) {
        self.events.recv().await.expect("the stream has ended")
    }

    /// Each increment from the first counters up to the last must come once, and in order.
    async fn expect(mut self, mut counters: Vec<i64>, last: &[i64]) {
        while counters != last {
            let (_, id, count) = self.next().await;
            counters[id as usize] += 1;
            assert_eq!(count, counters[id as usize], "the events of document {id}");
        }
    }
}

/// Adds one to an account on each shard, in one transaction.
async fn credit_both(db: &Db) -> mongodb::error::Result<()> {
    let (mut session, accounts) = (db.client.start_session().await?, db.collection("accounts"));
    let credit = async |session: &mut mongodb::ClientSession| {
        for key in [-1, 1] {
            accounts
                .update_one(doc! { "k": key }, doc! { "$inc": { "n": 1 } })
                .session(&mut *session)
                .await?;
        }
        Ok(())
    };
    session.start_transaction().and_run2(credit).await
}

async fn counters(db: &Db, collection: &str, field: &str) -> Vec<i64> {
    db.find(collection, doc! {}).await.iter().map(|document| number(document, field)).collect()
}

async fn catalog_format(shards: &Shards) -> i64 {
    let routing = shards.direct[0].database("_shardgate").collection::<Document>("routing");
    number(&routing.find_one(doc! {}).await.unwrap().unwrap(), "format")
}

/// The chunk of `c` from 100 on is on rs0. Each shard has one account.
async fn lay_out(shards: &Shards, db: &Db) {
    shards.add_to(&db.client).await;
    db.admin(doc! { "balancerStop": 1 }).await;
    db.admin(doc! { "enableSharding": &db.name, "primaryShard": "rs0" }).await;
    db.ranged("accounts", "k", &[0]).await;
    db.insert("accounts", [-1, 1].map(|key| doc! { "_id": key, "k": key, "n": 0 })).await;
    db.shard("c", doc! { "k": 1 }).await;
    db.split("c", doc! { "k": 100 }).await;
}

#[test]
#[ignore = "needs the released version, which `make test-upgrade` builds"]
fn the_released_version_upgrades_one_proxy_at_a_time_with_a_move_under_way() {
    run(async {
        let released = PathBuf::from(std::env::var_os("RELEASED_SHARDGATE").expect("RELEASED_SHARDGATE"));
        let (shards, any_port) = (Shards::start(&[1, 1]).await, ([127, 0, 0, 1], 0).into());
        let freeze = ["--freeze-at=app.c=verify".to_owned()];
        let mut first = Program::serve_from(&released, &shards, any_port, &freeze).await;
        let via_first = Db::new(first.address, "app", &shards).await;
        // The first proxy runs these jobs alone, so it leads.
        lay_out(&shards, &via_first).await;
        let mut second = Program::serve_from(&released, &shards, any_port, &[]).await;
        let via_second = Db::new(second.address, "app", &shards).await;
        let mut via_both = via_second.clone();
        let options = "heartbeatFrequencyMS=500&localThresholdMS=1000";
        via_both.client =
            connect(&format!("mongodb://{},{}/?{options}", first.address, second.address)).await;

        let mut traffic = Traffic::new(&via_first).await.resting(Duration::from_millis(20));
        traffic.expect_several_failovers();
        traffic.expect_revocations();
        let mut follower = Follower::start(&via_both, None).await;
        traffic.add_retrying_clients(&via_both);
        let (old_token, id, count) = follower.next().await;
        let mut at_old_token = vec![0; Traffic::DOCUMENTS as usize];
        at_old_token[id as usize] = count;
        traffic.progress().await;

        // The old leader stands still in its move, so the new version must finish what the old one stored.
        second.terminate().await;
        let moving = via_first.start(doc! { "moveChunk": "app.c", "find": { "k": 100 }, "to": "rs1" });
        first.frozen().await;
        assert!(!via_first.stored(1, "c").await.is_empty(), "the recipient has its copy");
        let _second = Program::serve_at(&shards, second.address, &[]).await;
        eventually("the move has committed", async || via_second.owners("c").await == [0, 1]).await;
        first.process.resume().unwrap();
        assert_eq!(number(&moving.await.unwrap(), "ok"), 1);
        traffic.progress().await;

        // The new version leads, and keeps to what the old one can read.
        via_first.move_key("c", doc! { "k": 0 }, 1).await;
        via_second.move_key("c", doc! { "k": 0 }, 0).await;
        for db in [&via_first, &via_second] {
            let error = credit_both(db).await.unwrap_err();
            assert!(driver_code(&error).is_some_and(|code| is_refusal(code.into())), "{error}");
            assert_eq!(counters(db, "accounts", "n").await, [0, 0]);
        }
        traffic.progress().await;
        assert_eq!(catalog_format(&shards).await, 1);

        first.terminate().await;
        let _first = Program::serve_at(&shards, first.address, &[]).await;
        eventually("the format is raised", async || catalog_format(&shards).await == 2).await;
        for db in [&via_first, &via_second] {
            eventually("a transaction commits on two shards", async || credit_both(db).await.is_ok()).await;
        }
        assert_eq!(counters(&via_first, "accounts", "n").await, [2, 2]);
        // A collection that the old version sharded gets the constraints across shards.
        let rekey = |by: i32| doc! { "update": "accounts", "updates": [{ "q": {}, "u": { "$inc": { "k": by } }, "multi": true }] };
        eventually("a key changes shards", async || {
            crate::harness::code(&via_first.reply(rekey(1000)).await).is_none()
        })
        .await;
        assert_eq!(via_first.stored(0, "accounts").await, []);
        via_first.move_key("c", doc! { "k": 0 }, 1).await;
        via_first.move_key("c", doc! { "k": 100 }, 0).await;
        traffic.verify(&via_first).await;

        let last = counters(&via_first, "c", "single").await;
        follower.expect(at_old_token.clone(), &last).await;
        Follower::start(&via_both, Some(old_token)).await.expect(at_old_token, &last).await;
    });
}
