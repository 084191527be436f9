//! Clients that keep writing and reading one collection, and check every answer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use bson::{Document, doc};
use futures_util::TryStreamExt;
use mongodb::Collection;
use mongodb::error::RETRYABLE_WRITE_ERROR;
use tokio::task::JoinSet;

use super::{Db, connect, driver_code, eventually, ids, number, sorted_ids};

/// The load on collection `c`, whose documents have `_id` and `k` from 0 up to [`Traffic::DOCUMENTS`].
pub struct Traffic {
    tally: Arc<Tally>,
    clients: JoinSet<()>,
    rounds: Vec<Arc<AtomicI64>>,
    rest: Duration,
}

/// The acknowledged increments.
#[derive(Default)]
struct Tally {
    singles: Vec<AtomicI64>,
    sweeps: AtomicI64,
    /// The increments whose retry failed too, and which may have run.
    unsure: Vec<AtomicI64>,
    may_be_unsure: AtomicBool,
    may_be_refused: AtomicBool,
    stopping: AtomicBool,
}

#[derive(Clone, Copy)]
enum Role {
    IncrementBy(&'static str),
    IncrementAll,
    Scan,
}

impl Traffic {
    pub const DOCUMENTS: i64 = 300;

    /// Loads the documents.
    pub async fn new(db: &Db) -> Self {
        db.insert("c", (0..Self::DOCUMENTS).map(|id| doc! { "_id": id, "k": id, "single": 0, "sweep": 0 }))
            .await;
        let zeros = || (0..Self::DOCUMENTS).map(|_| AtomicI64::new(0)).collect();
        let tally = Tally { singles: zeros(), unsure: zeros(), ..Tally::default() };
        Self { tally: Arc::new(tally), clients: JoinSet::new(), rounds: Vec::new(), rest: Duration::ZERO }
    }

    /// Clients added from now on wait this long between their rounds.
    pub fn resting(self, rest: Duration) -> Self {
        Self { rest, ..self }
    }

    /// Starts what drivers retry, and which therefore outlives a failover: increments by key and by `_id`.
    pub fn add_retrying_clients(&mut self, db: &Db) {
        self.add(db.collection("c"), Role::IncrementBy("k"));
        self.add(db.collection("c"), Role::IncrementBy("_id"));
    }

    /// A driver retries once, so a write that two failovers interrupt fails, as on one replica set.
    pub fn expect_several_failovers(&self) {
        self.tally.may_be_unsure.store(true, SeqCst);
    }

    /// A write through a proxy whose lease is revoked has an unknown outcome, and its retry is refused.
    pub fn expect_revocations(&self) {
        self.tally.may_be_refused.store(true, SeqCst);
    }

    /// Starts clients that would see any error: increments, `updateMany` and full scans.
    pub async fn add_strict_clients(&mut self, db: &Db) {
        self.add_strict_clients_at(&format!("mongodb://{}/?retryWrites=false", db.address), db).await;
    }

    pub async fn add_strict_clients_at(&mut self, uri: &str, db: &Db) {
        let client = connect(uri).await;
        for role in [Role::IncrementBy("k"), Role::IncrementBy("_id"), Role::IncrementAll, Role::Scan] {
            self.add(client.database(&db.name).collection("c"), role);
        }
    }

    /// Waits until each client has finished a round that it began after this call.
    pub async fn progress(&mut self) {
        let targets: Vec<_> = self.rounds.iter().map(|rounds| rounds.load(SeqCst) + 2).collect();
        eventually("every client has made progress", async || {
            if let Some(ended) = self.clients.try_join_next() {
                ended.expect("a client failed");
            }
            self.rounds.iter().zip(&targets).all(|(rounds, &target)| rounds.load(SeqCst) >= target)
        })
        .await;
    }

    /// Stops the clients, and checks that each increment counted once and each document has one copy.
    pub async fn verify(mut self, db: &Db) {
        self.progress().await;
        self.tally.stopping.store(true, SeqCst);
        self.clients.join_all().await;

        let documents = db.find("c", doc! {}).await;
        assert_eq!(ids(&documents), Vec::from_iter(0..Self::DOCUMENTS));
        for (id, document) in documents.iter().enumerate() {
            let least = self.tally.singles[id].load(SeqCst);
            let possible = least..=least + self.tally.unsure[id].load(SeqCst);
            assert!(possible.contains(&number(document, "single")), "{document} is outside {possible:?}");
            assert_eq!(number(document, "sweep"), self.tally.sweeps.load(SeqCst), "{document}");
        }
        eventually("no copy is left behind", async || {
            let mut stored = db.placement("c").await.concat();
            stored.sort_unstable();
            stored == ids(&documents)
        })
        .await;
    }

    fn add(&mut self, collection: Collection<Document>, role: Role) {
        let (tally, rounds, rest) = (self.tally.clone(), Arc::new(AtomicI64::new(0)), self.rest);
        self.rounds.push(rounds.clone());
        self.clients.spawn(async move {
            while !tally.stopping.load(SeqCst) {
                if role.round(&collection, &tally, rounds.load(SeqCst)).await {
                    rounds.fetch_add(1, SeqCst);
                }
                tokio::time::sleep(rest).await;
            }
        });
    }
}

impl Role {
    /// Whether it succeeded.
    async fn round(self, collection: &Collection<Document>, tally: &Tally, round: i64) -> bool {
        let all = Traffic::DOCUMENTS as u64;
        match self {
            Self::IncrementBy(field) => {
                let id = rand::random_range(0..Traffic::DOCUMENTS);
                let outcome =
                    collection.update_one(doc! { field: id }, doc! { "$inc": { "single": 1 } }).await;
                let is_unsure =
                    outcome.as_ref().is_err_and(|error| error.contains_label(RETRYABLE_WRITE_ERROR));
                let is_refused = outcome.as_ref().is_err_and(|error| driver_code(error) == Some(217));
                if (is_unsure && tally.may_be_unsure.load(SeqCst))
                    || (is_refused && tally.may_be_refused.load(SeqCst))
                {
                    tally.unsure[id as usize].fetch_add(1, SeqCst);
                    return false;
                }
                let done = outcome.unwrap();
                assert_eq!((done.matched_count, done.modified_count), (1, 1), "{field} {id}");
                tally.singles[id as usize].fetch_add(1, SeqCst);
            }
            Self::IncrementAll => {
                let done = collection.update_many(doc! {}, doc! { "$inc": { "sweep": 1 } }).await.unwrap();
                assert_eq!((done.matched_count, done.modified_count), (all, all));
                tally.sweeps.fetch_add(1, SeqCst);
            }
            Self::Scan => {
                let sort = if round % 2 == 0 {
                    doc! {}
                } else {
                    doc! { "k": -1 }
                };
                let cursor = collection.find(doc! {}).sort(sort).batch_size(40).await.unwrap();
                let seen: Vec<_> = cursor.try_collect().await.unwrap();
                assert_eq!(sorted_ids(&seen), Vec::from_iter(0..Traffic::DOCUMENTS));
                assert_eq!(collection.count_documents(doc! {}).await.unwrap(), all);
            }
        }
        true
    }
}
