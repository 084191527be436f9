//! Change streams, merged over shards.

mod expiry;
mod key_changes;
mod membership;
mod order;
mod replica;
mod stopping;

use std::net::SocketAddr;

use bson::{Bson, Document, doc};

use crate::harness::{Db, Socket, code, number, rows, run, shared};

/// A stream on a connection of its own, which never resumes by itself.
struct Stream {
    socket: Socket,
    database: String,
    collection: String,
    id: i64,
    token: Document,
}

impl Stream {
    async fn open(
        address: SocketAddr,
        database: &str,
        subject: impl Into<Bson>,
        options: Document,
        stages: &[Document],
    ) -> Self {
        let (mut socket, pipeline) =
            (Socket::connect(address).await, [&[doc! { "$changeStream": options }], stages].concat());
        let command =
            doc! { "aggregate": subject.into(), "pipeline": pipeline, "cursor": { "batchSize": 0 } };
        let cursor = socket.ok(database, command).await.get_document("cursor").unwrap().clone();
        let collection = cursor.get_str("ns").unwrap().split_once('.').unwrap().1.to_owned();
        let token = cursor.get_document("postBatchResumeToken").unwrap().clone();
        Self { socket, database: database.to_owned(), collection, id: number(&cursor, "id"), token }
    }

    async fn of(db: &Db, options: Document) -> Self {
        Self::open(db.address, &db.name, "c", options, &[]).await
    }

    async fn batch(&mut self, size: usize) -> Vec<Document> {
        let more = doc! { "getMore": self.id, "collection": &self.collection, "batchSize": size as i32, "maxTimeMS": 100 };
        let cursor = self.socket.ok(&self.database, more).await.get_document("cursor").unwrap().clone();
        (self.id, self.token) =
            (number(&cursor, "id"), cursor.get_document("postBatchResumeToken").unwrap().clone());
        rows(&cursor, "nextBatch")
    }

    /// Fewer if the stream ends.
    async fn take(&mut self, count: usize) -> Vec<Document> {
        let mut events = Vec::new();
        while events.len() < count && self.id != 0 {
            events.extend(self.batch(count - events.len()).await);
        }
        events
    }

    /// Each as its type, and the `_id` of its document or else its collection.
    async fn summary(&mut self, count: usize) -> Vec<String> {
        self.take(count).await.iter().map(summary).collect()
    }
}

fn summary(event: &Document) -> String {
    let id = event.get_document("documentKey").map(|key| number(key, "_id").to_string());
    let collection = event.get_document("ns").and_then(|name| name.get_str("coll")).unwrap_or_default();
    format!("{} {}", event.get_str("operationType").unwrap(), id.unwrap_or(collection.to_owned()))
        .trim()
        .to_owned()
}

/// `c` has the keys below 0 on rs0, and the rest on rs1.
async fn fixture(name: &str) -> Db {
    let db = shared().await.db(name).await;
    db.ranged("c", "k", &[0]).await;
    db
}

async fn touch(db: &Db, key: i32, n: i32) {
    db.collection("c").update_one(doc! { "k": key }, doc! { "$set": { "n": n } }).await.unwrap();
}

#[test]
fn a_documents_events_come_once_and_in_order_from_every_token() {
    run(async {
        let db = fixture("stream_order").await;
        let mut stream = Stream::of(&db, doc! {}).await;
        let start = stream.token.clone();
        db.insert("c", [doc! { "_id": 1, "k": 1, "n": 0 }]).await;
        for (round, shard) in (0..).zip([2, 0, 1, 2]) {
            touch(&db, 1, 2 * round + 1).await;
            db.move_key("c", doc! { "k": 1 }, shard).await;
            touch(&db, 1, 2 * round + 2).await;
        }
        db.collection("c").delete_one(doc! { "k": 1 }).await.unwrap();
        let events = stream.take(10).await;
        let number_of = |event: &Document| {
            number(
                event.get_document("updateDescription").unwrap().get_document("updatedFields").unwrap(),
                "n",
            )
        };
        assert_eq!([summary(&events[0]), summary(&events[9])], ["insert 1", "delete 1"]);
        assert_eq!(Vec::from_iter(events[1..9].iter().map(number_of)), Vec::from_iter(1..9));

        let other = shared().await.another_proxy().await;
        let without_tokens = |events: &[Document]| {
            Vec::from_iter(events.iter().cloned().map(|mut event| (event.remove("_id"), event).1))
        };
        let tokens = [start]
            .into_iter()
            .chain(events[..9].iter().map(|event| event.get_document("_id").unwrap().clone()));
        for (index, token) in tokens.enumerate() {
            let options = doc! { ["resumeAfter", "startAfter"][index % 2]: token };
            let rest =
                Stream::open(other.address(), &db.name, "c", options, &[]).await.take(10 - index).await;
            assert_eq!(without_tokens(&rest), without_tokens(&events[index..]));
        }
        other.shutdown().await;
        let since = doc! { "startAtOperationTime": events[0].get("clusterTime") };
        assert_eq!(without_tokens(&Stream::of(&db, since).await.take(10).await), without_tokens(&events));
        db.insert("c", [doc! { "_id": 2, "k": 1 }]).await;
        assert_eq!(stream.summary(1).await, ["insert 2"]);
    });
}

#[test]
fn pipelines_lookups_and_images_give_what_one_replica_set_gives() {
    run(async {
        let (db, plain) = (fixture("stream_stages").await, shared().await.db("stream_stages_plain").await);
        let direct = shared().await.shards.sets[0].members()[0].address();
        plain.ok(doc! { "create": "c" }).await;
        let looked_up = doc! { "fullDocument": "updateLookup", "fullDocumentBeforeChange": "required" };
        let size = doc! { "$size": "$fullDocument.tags" };
        let is_write = doc! { "$match": { "operationType": { "$in": ["insert", "update"] }, "fullDocument.tags": { "$exists": true } } };
        let cases = [
            (looked_up.clone(), vec![], 6),
            (
                doc! { "fullDocument": "required" },
                vec![doc! { "$match": { "fullDocument.n": { "$ne": 1 } } }],
                4,
            ),
            (looked_up.clone(), vec![doc! { "$match": { "fullDocument.n": 2 } }], 2),
            (
                looked_up.clone(),
                vec![is_write.clone(), doc! { "$project": { "a.size": &size, "operationType": 1 } }],
                3,
            ),
            (
                looked_up.clone(),
                vec![is_write, doc! { "$set": { "sizes": [&size] } }, doc! { "$unset": "updateDescription" }],
                3,
            ),
            (looked_up.clone(), vec![doc! { "$project": { "_id": 1, "fullDocument": { "tags": 0 } } }], 6),
            (
                looked_up.clone(),
                vec![
                    doc! { "$replaceRoot": { "newRoot": { "_id": "$_id", "d": "$fullDocument" } } },
                    doc! { "$match": { "d.k": 1 } },
                ],
                3,
            ),
            (
                looked_up,
                vec![
                    doc! { "$redact": { "$cond": [{ "$eq": ["$operationType", "insert"] }, "$$PRUNE", "$$KEEP"] } },
                ],
                4,
            ),
        ];
        let mut streams = Vec::new();
        for (db, address) in [(&db, db.address), (&plain, direct)] {
            db.ok(doc! { "collMod": "c", "changeStreamPreAndPostImages": { "enabled": true } }).await;
            for (options, stages, _) in &cases {
                streams.push(Stream::open(address, &db.name, "c", options.clone(), stages).await);
            }
            db.insert("c", [doc! { "_id": 1, "k": 1, "tags": ["a"] }, doc! { "_id": 2, "k": 2 }]).await;
            touch(db, 1, 1).await;
            touch(db, 2, 1).await;
            if db.address == address {
                db.move_key("c", doc! { "k": 1 }, 2).await;
            }
            touch(db, 1, 2).await;
            db.collection("c").delete_one(doc! { "k": 2 }).await.unwrap();
        }
        let comparable = |mut event: Document| {
            ["_id", "clusterTime", "wallTime", "ns"].iter().for_each(|field| drop(event.remove(field)));
            event
        };
        let (ours, real) = streams.split_at_mut(cases.len());
        for ((ours, real), (_, stages, count)) in ours.iter_mut().zip(real).zip(&cases) {
            let [found, expected] = [ours.take(*count).await, real.take(*count).await]
                .map(|own| Vec::from_iter(own.into_iter().map(comparable)));
            assert_eq!(found, expected, "{stages:?}");
        }
        // No stage trips over the drop, and each stream ends whether it shows that or not.
        db.ok(doc! { "drop": "c" }).await;
        plain.ok(doc! { "drop": "c" }).await;
        for (index, (_, stages, _)) in cases.iter().enumerate() {
            let (found, expected) =
                (streams[index].take(9).await, streams[index + cases.len()].take(9).await);
            assert_eq!(
                Vec::from_iter(found.into_iter().map(comparable)),
                Vec::from_iter(expected.into_iter().map(comparable)),
                "{stages:?}"
            );
        }
    });
}

#[test]
fn definitions_show_once_and_after_the_writes_before_them() {
    run(async {
        let db = fixture("stream_ddl").await;
        let options = doc! { "showExpandedEvents": true };
        let own = [doc! { "$match": { "ns.db": &db.name } }];
        let mut streams = [
            Stream::open(db.address, &db.name, 1, options.clone(), &[]).await,
            Stream::open(
                db.address,
                "admin",
                1,
                doc! { "showExpandedEvents": true, "allChangesForCluster": true },
                &own,
            )
            .await,
        ];
        let mut single = Stream::of(&db, options).await;
        db.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "n": 1 }, "name": "n" }] }).await;
        db.move_key("c", doc! { "k": 1 }, 2).await;
        db.insert("c", [doc! { "_id": 1, "k": 1 }]).await;
        db.admin(doc! { "renameCollection": db.ns("c"), "to": db.ns("d") }).await;
        db.insert("d", [doc! { "_id": 2, "k": 1 }]).await;
        db.ok(doc! { "drop": "d" }).await;
        db.ranged("c", "k", &[0]).await;
        db.insert("c", [doc! { "_id": 3, "k": 1 }]).await;
        db.ok(doc! { "dropDatabase": 1 }).await;
        let expected = [
            "createIndexes c",
            "insert 1",
            "rename c",
            "insert 2",
            "drop d",
            "create c",
            "createIndexes c",
            "insert 3",
            "drop c",
            "dropDatabase",
        ];
        for stream in &mut streams {
            assert_eq!(stream.summary(10).await, expected);
        }
        assert_eq!(streams[0].summary(9).await, ["invalidate"]);
        assert_eq!(single.summary(9).await, ["createIndexes c", "insert 1", "rename c", "invalidate"]);

        let refused = db.reply(doc! { "aggregate": "c", "pipeline": [{ "$changeStream": { "resumeAfter": &single.token } }], "cursor": {} }).await;
        assert_eq!(code(&refused), Some(260));
        assert_eq!(
            Stream::of(&db, doc! { "startAfter": single.token, "showExpandedEvents": true })
                .await
                .summary(9)
                .await,
            ["create c", "createIndexes c", "insert 3", "drop c", "invalidate"]
        );
    });
}

#[test]
fn resharding_unsharding_and_a_new_primary_shard_neither_show_nor_invalidate() {
    run(async {
        let db = fixture("stream_jobs").await;
        db.insert("c", [doc! { "_id": 1, "k": 1, "n": 0 }]).await;
        db.ok(doc! { "create": "v", "viewOn": "c", "pipeline": [] }).await;
        let options = doc! { "showExpandedEvents": true, "fullDocument": "updateLookup" };
        let (mut live, mut late) = (
            Stream::of(&db, options.clone()).await,
            Stream::open(db.address, &db.name, 1, options.clone(), &[]).await,
        );
        let start = live.token.clone();
        let jobs = [
            doc! { "reshardCollection": db.ns("c"), "key": { "_id": "hashed" }, "keepOldLayout": true },
            doc! { "undoReshardCollection": db.ns("c") },
            doc! { "reshardCollection": db.ns("c"), "key": { "_id": "hashed" } },
            doc! { "unshardCollection": db.ns("c"), "toShard": "rs2" },
            doc! { "movePrimary": &db.name, "to": "rs2" },
            doc! { "moveCollection": db.ns("c"), "toShard": "rs1" },
        ];
        for (n, job) in (1..).zip(jobs) {
            db.admin(job).await;
            // Whatever a poll has passed over, its token must still be good.
            assert_eq!(live.batch(1).await, []);
            live = Stream::of(&db, doc! { "resumeAfter": live.token, "showExpandedEvents": true }).await;
            touch(&db, 1, n).await;
            assert_eq!(live.summary(1).await, ["update 1"]);
        }
        let mut resumed =
            Stream::of(&db, options.into_iter().chain([("resumeAfter".into(), start.into())]).collect())
                .await;
        for stream in [&mut late, &mut resumed] {
            for (n, event) in (1..).zip(stream.take(6).await) {
                assert_eq!(
                    event.get_document("updateDescription").unwrap().get("updatedFields"),
                    Some(&doc! { "n": n }.into())
                );
                assert!(number(event.get_document("fullDocument").unwrap(), "n") >= n.into(), "{event}");
            }
        }
        db.ok(doc! { "drop": "c" }).await;
        assert_eq!(
            (late.summary(1).await, resumed.summary(9).await.join(", ")),
            (vec!["drop c".to_owned()], "drop c, invalidate".to_owned())
        );
    });
}

#[test]
fn a_large_event_comes_in_fragments_and_resumes_between_them() {
    run(async {
        let db = fixture("stream_split").await;
        db.ok(doc! { "collMod": "c", "changeStreamPreAndPostImages": { "enabled": true } }).await;
        db.insert("c", [doc! { "_id": 1, "k": 1, "text": "a".repeat(9 << 20) }]).await;
        let open = async |mut options: Document| {
            options.insert("fullDocumentBeforeChange", "required");
            Stream::open(db.address, &db.name, "c", options, &[doc! { "$changeStreamSplitLargeEvent": {} }])
                .await
        };
        let mut stream = open(doc! {}).await;
        db.collection("c")
            .replace_one(doc! { "k": 1 }, doc! { "k": 1, "text": "b".repeat(9 << 20) })
            .await
            .unwrap();
        let parts = stream.take(2).await;
        let place = |part: &Document| part.get_document("splitEvent").unwrap().clone();
        assert_eq!(
            [place(&parts[0]), place(&parts[1])],
            [1, 2].map(|fragment| doc! { "fragment": fragment, "of": 2 })
        );
        assert_eq!(
            place(&open(doc! { "resumeAfter": parts[0].get("_id") }).await.take(1).await[0]),
            place(&parts[1])
        );
    });
}

#[test]
fn what_cannot_be_watched_is_refused_and_a_closed_stream_leaves_no_cursor() {
    run(async {
        let db = fixture("stream_errors").await;
        let stream = Stream::of(&db, doc! {}).await;
        let watch = |options: Document, rest: &[Document]| {
            doc! { "aggregate": "c", "pipeline": ([&[doc! { "$changeStream": options }], rest].concat()), "cursor": {} }
        };
        let data = stream.token.get_str("_data").unwrap();
        let cut = doc! { "_data": &data[..data.len() - 4] };
        let refusals = [
            (260, watch(doc! { "resumeAfter": cut }, &[])),
            (260, watch(doc! { "startAfter": {} }, &[])),
            (40674, watch(doc! { "resumeAfter": &stream.token, "startAfter": &stream.token }, &[])),
            (286, watch(doc! { "startAtOperationTime": bson::Timestamp { time: 1, increment: 1 } }, &[])),
            (20, watch(doc! {}, &[doc! { "$limit": 1 }])),
        ];
        db.expect_codes(&db.name, refusals).await;
        let mut changed = Stream::open(db.address, &db.name, "c", doc! {}, &[doc! { "$unset": "_id" }]).await;
        db.insert("c", [doc! { "k": 1 }]).await;
        let mut reply = doc! { "ok": 1 };
        while code(&reply).is_none() {
            reply = changed.socket.command(&db.name, doc! { "getMore": changed.id, "collection": "c" }).await;
        }
        assert_eq!(code(&reply), Some(280));
        db.ok(doc! { "killCursors": "c", "cursors": [stream.id] }).await;
        crate::harness::eventually("the shards' cursors are gone", async || db.open_cursors("c").await == 0)
            .await;
    });
}
