//! Generated writes with few values, through the proxy and on one replica set. Their outcomes must agree.

use bson::{Bson, Document, doc};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use shardgate::Step;

use super::{create, error_in, with_ids};
use crate::harness::socket::session;
use crate::harness::{Db, Transaction, code, has_label, only, rows, run, shared};

const IDS: i32 = 12;

struct Generator(StdRng);

impl Generator {
    fn value(&mut self) -> Bson {
        let text = |own: &mut Self| {
            Bson::from(*["a", "A", "b", "B", "c", "d", "e", "f"].choose(&mut own.0).unwrap())
        };
        match self.0.random_range(0..12) {
            0 => Bson::Null,
            1 => Bson::Array(Vec::new()),
            2 | 3 => Bson::Array(vec![text(self), text(self)]),
            4 => Bson::Double(self.0.random_range(0..3).into()),
            5 => Bson::Int32(self.0.random_range(0..3)),
            _ => text(self),
        }
    }

    fn identity(&mut self) -> Document {
        let id = self.0.random_range(0..IDS);
        doc! { "_id": id, "k": if self.0.random_bool(0.6) { id * 25 } else { self.key() } }
    }

    fn key(&mut self) -> i32 {
        self.0.random_range(0..IDS) * 25
    }

    fn document(&mut self) -> Document {
        let mut document = self.identity();
        document.extend(self.0.random_bool(0.9).then(|| ("v".to_owned(), self.value())));
        document.insert("on", self.0.random_bool(0.7));
        document
    }

    fn change(&mut self) -> Bson {
        match self.0.random_range(0..11) {
            8 => doc! { "$set": { "k": self.key() } }.into(),
            9 => doc! { "$set": { "k": self.key(), "v": self.value() } }.into(),
            10 => vec![doc! { "$set": { "k": { "$mod": [{ "$add": ["$k", 125] }, 300] } } }].into(),
            0 => doc! { "$unset": { "v": 1 } }.into(),
            1 => doc! { "$addToSet": { "v": "c" } }.into(),
            2 => doc! { "$set": { "on": self.0.random_bool(0.5) } }.into(),
            3 => vec![doc! { "$set": { "v": { "$literal": self.value() } } }].into(),
            4 => doc! { "$inc": { "n": 1 } }.into(),
            _ => doc! { "$set": { "v": self.value() } }.into(),
        }
    }

    fn update(&mut self) -> Document {
        let (whole, upsert) = (self.document(), self.0.random_bool(0.3));
        match self.0.random_range(0..3) {
            0 => doc! { "q": only(&whole, &["_id"]), "u": whole, "upsert": upsert },
            1 => doc! { "q": only(&whole, &["_id"]), "u": self.change() },
            _ => doc! { "q": self.identity(), "u": self.change(), "upsert": upsert },
        }
    }

    fn write(&mut self) -> Document {
        let (count, ordered) = (*[1, 1, 2, 5].choose(&mut self.0).unwrap(), self.0.random_bool(0.5));
        match self.0.random_range(0..8) {
            0 | 1 => {
                doc! { "insert": "c", "documents": Vec::from_iter((0..count).map(|_| self.document())), "ordered": ordered }
            }
            2 | 3 => {
                doc! { "update": "c", "updates": Vec::from_iter((0..count).map(|_| self.update())), "ordered": ordered }
            }
            4 => {
                let update = self.update();
                doc! { "findAndModify": "c", "query": update.get("q"), "update": update.get("u"), "upsert": update.get_bool("upsert").unwrap_or(false), "new": true }
            }
            _ => {
                doc! { "delete": "c", "deletes": [{ "q": { "_id": { "$in": [self.0.random_range(0..IDS)] } }, "limit": 1 }] }
            }
        }
    }
}

/// Of several values that collide, either may be named. So may either index, except by an insert.
fn summary(write: &Document, reply: &Document) -> Document {
    let error = |error: &Document| {
        let key = error.get_document("keyPattern").ok().filter(|_| write.contains_key("insert"));
        let is_id = key.is_some_and(|key| key.contains_key("_id"));
        doc! { "error": only(error, &["index", "code"]), "key": key, "value": error.get("keyValue").filter(|_| is_id) }
    };
    let mut summary = only(reply, &["n", "nModified", "upserted", "lastErrorObject", "value"]);
    let errors =
        if reply.contains_key("writeErrors") { rows(reply, "writeErrors") } else { vec![reply.clone()] };
    summary.insert("errors", Vec::from_iter(errors.iter().map(error)));
    summary
}

/// Gives the replies up to the first error, or `None` if the transaction has to run again.
async fn transact(db: &Db, writes: &[Document]) -> Option<Vec<Document>> {
    let (mut transaction, mut replies) = (Transaction::new(), Vec::new());
    for write in writes {
        let reply = transaction.reply(db, write.clone()).await;
        if has_label(&reply, "TransientTransactionError") {
            return None;
        }
        replies.push(doc! { "error": only(&error_in(&reply), &["index", "code"]), "n": reply.get("n") });
        if code(&reply).is_some() {
            db.admin_reply(transaction.ending("abortTransaction")).await;
            return Some(replies);
        }
    }
    transaction.outcome(db).await.then_some(replies)
}

async fn play(db: &Db, plain: &Db, seed: u64, is_moving: bool) {
    let (mut generator, mut duplicates) = (Generator(StdRng::seed_from_u64(seed)), 0);
    let cases = std::env::var("SHARDGATE_CASES").map_or(30, |cases| cases.parse().unwrap());
    for case in 0..cases {
        let before = plain.find("c", doc! {}).await;
        let count = if generator.0.random_bool(0.3) { generator.0.random_range(2..5) } else { 1 };
        let mut writes = Vec::from_iter((0..count).map(|_| generator.write()));
        let (got, want) = if count == 1 {
            let want = summary(&writes[0], &plain.reply(writes[0].clone()).await);
            if generator.0.random_bool(0.5) {
                writes[0].extend(doc! { "lsid": session(), "txnNumber": 1_i64 });
            }
            (vec![summary(&writes[0], &db.reply(writes[0].clone()).await)], vec![want])
        } else {
            let mut got = None;
            for _ in 0..5 {
                got = if got.is_none() { transact(db, &writes).await } else { got };
            }
            // A value that the transaction has freed stays in a move's copy until the move ends.
            let Some(got) =
                got.or_else(|| (!is_moving).then(|| panic!("{writes:?} never commits on {before:?}")))
            else {
                continue;
            };
            (got, transact(plain, &writes).await.unwrap())
        };
        let context =
            format!("seed {seed}, case {case}: {}\non {}", Bson::from(&writes), Bson::from(&before));
        assert_eq!(got, want, "{context}");
        assert_eq!(db.find("c", doc! {}).await, plain.find("c", doc! {}).await, "{context}");
        duplicates += usize::from(format!("{got:?}").contains("11000"));
    }
    assert!(duplicates >= cases / 20, "only {duplicates} cases had a duplicate");
}

#[test]
fn every_kind_of_index_answers_as_on_one_replica_set_also_during_a_move() {
    let indexes = [
        doc! { "key": { "v": 1 } },
        doc! { "key": { "v": 1 }, "sparse": true, "collation": { "locale": "en", "strength": 2 } },
        doc! { "key": { "v": -1 }, "partialFilterExpression": { "on": true } },
        doc! { "key": { "on": 1, "v": 1 } },
        // This one isn't global, so only `_id` is probed for.
        doc! { "key": { "k": 1, "_id": 1 } },
    ];
    for (seed, index) in
        (std::env::var("SHARDGATE_SEED").map_or(0, |seed| seed.parse().unwrap())..).zip(indexes)
    {
        run(async {
            let cluster = shared().await;
            let db = with_ids(cluster, &format!("alike_{seed}")).await;
            let plain = cluster.db(&format!("alike_plain_{seed}")).await;
            db.ok(create(index.clone())).await;
            plain.ok(create(index)).await;
            play(&db, &plain, 3 * seed, false).await;
            for (turn, (step, key, to)) in (1..).zip([(Step::Copied, 100, 2), (Step::Committed, 0, 1)]) {
                let stop = cluster.proxy.stop_at(&db.ns("c"), step);
                let playing = async {
                    stop.reached().await;
                    play(&db, &plain, 3 * seed + turn, true).await;
                    drop(stop);
                };
                tokio::join!(db.move_key("c", doc! { "k": key }, to), playing);
                assert_eq!(db.find("c", doc! {}).await, plain.find("c", doc! {}).await);
                db.move_key("c", doc! { "k": key }, key as usize / 100).await;
            }
        });
    }
}
