//! Reads from a secondary that is behind a move wait for it, and never see a gap or a duplicate.

use bson::{Document, doc};
use futures_util::future::join_all;
use shardgate::{Proxy, Step};

use crate::harness::{Db, Shards, Socket, code, decode, eventually, number, run, sorted_ids};

const DOCUMENTS: i64 = 200;

/// A member without a vote, so that majority writes go on however far it lags.
pub struct Secondary(Socket);

impl Secondary {
    pub async fn of(shards: &Shards, shard: usize) -> Self {
        let set = &shards.sets[shard];
        let primary = set.primary().await.unwrap().address();
        let index = set.members().iter().position(|member| member.address() != primary).unwrap();
        let mut primary = Socket::connect(primary).await;
        eventually("the set is reconfigured", async || {
            let mut reply = primary.ok("admin", doc! { "replSetGetConfig": 1 }).await;
            let config = reply.get_document_mut("config").unwrap();
            config.insert("version", number(config, "version") as i32 + 1);
            let member = config.get_array_mut("members").unwrap()[index].as_document_mut().unwrap();
            member.extend(doc! { "votes": 0, "priority": 0 });
            code(&primary.command("admin", doc! { "replSetReconfig": config.clone() }).await).is_none()
        })
        .await;
        Secondary(Socket::connect(set.members()[index].address()).await)
    }

    /// Returns once it applies nothing more.
    pub async fn stall(&mut self) {
        let armed =
            self.0.ok("admin", doc! { "configureFailPoint": "rsSyncApplyStop", "mode": "alwaysOn" }).await;
        let entered = number(&armed, "count") + 1;
        self.0
            .ok(
                "admin",
                doc! { "waitForFailPoint": "rsSyncApplyStop", "timesEntered": entered, "maxTimeMS": 60_000 },
            )
            .await;
    }

    pub async fn catch_up(&mut self) {
        self.0.ok("admin", doc! { "configureFailPoint": "rsSyncApplyStop", "mode": "off" }).await;
    }
}

/// Each read is exact, or runs out of `limit_ms`, where 0 is no limit. Gives how many ran out.
async fn read_all(db: &Db, limit_ms: i32) -> usize {
    let everything = Vec::from_iter(0..DOCUMENTS);
    let reads = [
        (doc! { "find": "c", "batchSize": 50 }, everything.clone()),
        (
            doc! { "aggregate": "c", "pipeline": [{ "$group": { "_id": null, "n": { "$sum": 1 } } }, { "$project": { "_id": "$n" } }], "cursor": {} },
            vec![DOCUMENTS],
        ),
        (doc! { "find": "c", "filter": { "k": 50 } }, vec![50]),
    ];
    let read = async |mut command: Document, expected: &Vec<i64>, mode: &str, level: Option<&str>| {
        command.extend(doc! { "$readPreference": { "mode": mode } });
        command.extend(level.map(|level| doc! { "readConcern": { "level": level } }).unwrap_or_default());
        if mode == "secondary" && limit_ms > 0 {
            command.insert("maxTimeMS", limit_ms);
        }
        let (reply, found) = db.socket().await.drain(&db.name, command.clone()).await;
        if command.contains_key("maxTimeMS") && code(&reply) == Some(50) {
            return true;
        }
        assert_eq!(code(&reply), None, "{command} gave {reply}");
        assert_eq!(&sorted_ids(&found.iter().map(decode).collect::<Vec<_>>()), expected, "{command}");
        false
    };
    let ways = [
        ("secondary", None),
        ("secondary", Some("available")),
        ("secondary", Some("majority")),
        ("primary", Some("majority")),
    ];
    let cases = reads.iter().flat_map(|(command, expected)| {
        ways.map(|(mode, level)| read(command.clone(), expected, mode, level))
    });
    join_all(cases).await.into_iter().filter(|&has_waited| has_waited).count()
}

#[test]
fn a_lagging_secondary_shows_no_gap_or_duplicate_around_a_migration_commit_and_a_range_deletion() {
    run(async {
        let shards = Shards::start_with(&[2, 2], &["--setParameter", "enableTestCommands=1"]).await;
        let (mut donor, mut recipient) = tokio::join!(Secondary::of(&shards, 0), Secondary::of(&shards, 1));
        let proxy = Proxy::start(shards.settings()).await.unwrap();
        let db = shards.db(&proxy, "app").await;
        shards.add_to(&db.client).await;
        db.ranged("c", "k", &[100]).await;
        db.split("c", doc! { "k": 50 }).await;
        let everywhere = async |documents: Vec<Document>| {
            db.ok(doc! { "insert": "c", "documents": documents, "writeConcern": { "w": 2 } }).await;
            // A secondary learns a little later that a majority has them.
            eventually("the secondaries are up to date", async || {
                let count = doc! { "count": "c", "query": { "k": { "$gte": 0 } }, "readConcern": { "level": "majority" }, "$readPreference": { "mode": "secondary" } };
                number(&db.ok(count).await, "n") == DOCUMENTS
            })
            .await;
        };
        everywhere((0..DOCUMENTS).map(|k| doc! { "_id": k, "k": k }).collect()).await;
        db.await_settled("c").await;

        // The recipient's secondary lacks the range that it comes to own.
        tokio::join!(donor.stall(), recipient.stall());
        let [copied, committed] =
            [Step::Copied, Step::Committed].map(|step| proxy.stop_at(&db.ns("c"), step));
        let reading = async {
            copied.reached().await;
            read_all(&db, 300).await;
            drop(copied);
            committed.reached().await;
            assert!(read_all(&db, 300).await > 0);
            tokio::join!(read_all(&db, 0), recipient.catch_up());
            drop(committed);
        };
        tokio::join!(db.move_key("c", doc! { "k": 50 }, 1), reading);

        // The donor's secondary still has the range when the filters go.
        db.await_settled("c").await;
        assert!(read_all(&db, 300).await > 0);
        tokio::join!(read_all(&db, 0), donor.catch_up());

        // A secondary still has the copy of a move that failed, when the filters go.
        let (copied, sealing) =
            (proxy.stop_at(&db.ns("c"), Step::Copied), proxy.stop_at(&db.ns("c"), Step::Before("seal")));
        let spoiling = async {
            copied.reached().await;
            db.ok(doc! { "insert": "c", "documents": [{ "_id": -1, "k": -1 }, { "_id": -1, "k": 199 }] })
                .await;
            drop(copied);
            sealing.reached().await;
            let clash = doc! { "q": { "_id": -1 }, "limit": 0 };
            db.ok(doc! { "delete": "c", "deletes": [clash], "writeConcern": { "w": 2 } }).await;
            recipient.stall().await;
            drop(sealing);
        };
        let failing = db.admin_reply(doc! { "moveChunk": db.ns("c"), "find": { "k": 0 }, "to": "rs1" });
        assert_eq!(code(&tokio::join!(failing, spoiling).0), Some(11000));
        db.await_settled("c").await;
        assert!(read_all(&db, 300).await > 0);
        tokio::join!(read_all(&db, 0), recipient.catch_up());
        proxy.shutdown().await;
    });
}
