//! Drivers that write and read, and record what they were told.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use bson::{Document, doc};
use mongodb::error::Error;
use mongodb::options::{CollectionOptions, ReadConcern, ReadPreference, WriteConcern};
use mongodb::{Client, ClientSession, Collection};
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::data::{self, ACCOUNTS, TABLES, Table, by_key};
use super::history::{
    Answer, Auditor, Event, Level, Outcome, Read, ReadKind, Recorder, Span, Write, WriteKind,
};
use super::outcomes::{conclude, describe, judge};

/// Longer than any pile of faults can hold an operation up.
pub const HANG: Duration = Duration::from_secs(120);
/// Applications run a failed transaction again at once.
const RETRY_REST_MS: u64 = 100;

#[derive(Clone, Copy, Debug)]
pub enum Role {
    Writer(WriteKind),
    Reader(ReadKind),
}

/// Each with its longest rest between two operations, in milliseconds. With less rest, two cores
/// saturate, and the stalls measure the machine. Inserts add up, so they set how long a late move takes.
pub const ROLES: [(Role, u64); 14] = [
    (Role::Writer(WriteKind::Insert), 1500),
    (Role::Writer(WriteKind::IncrementByKey), 300),
    (Role::Writer(WriteKind::IncrementById), 600),
    (Role::Writer(WriteKind::UpdateMany), 3000),
    (Role::Writer(WriteKind::Transaction), 1200),
    (Role::Writer(WriteKind::Transfer), 1200),
    (Role::Writer(WriteKind::Deposit), 1500),
    (Role::Writer(WriteKind::Note), 1500),
    (Role::Reader(ReadKind::PointRead), 300),
    (Role::Reader(ReadKind::Count), 1800),
    (Role::Reader(ReadKind::Scan), 1200),
    (Role::Reader(ReadKind::Audit(Auditor::SnapshotSession)), 4500),
    (Role::Reader(ReadKind::Audit(Auditor::SnapshotTransaction)), 4500),
    (Role::Reader(ReadKind::Audit(Auditor::DefaultTransaction)), 4500),
];

/// What all clients share.
pub struct Workload {
    pub recorder: Recorder,
    pub stop: CancellationToken,
    next_write: AtomicI64,
    next_document: [AtomicI64; TABLES.len()],
}

pub struct Worker {
    pub workload: Arc<Workload>,
    pub client: Client,
    pub via: Option<usize>,
    pub rng: SmallRng,
}

impl Workload {
    pub fn new(recorder: Recorder) -> Self {
        let next_document = TABLES.map(|table| table.loaded().end.into());
        Self { recorder, stop: CancellationToken::new(), next_write: 1.into(), next_document }
    }

    pub async fn load(&self, client: &Client, table: Table) -> Result<()> {
        let (id, start) = (self.next_write(), self.recorder.now());
        let (collection, documents) =
            (table.on(client), table.loaded().map(|document| data::document(document, id)));
        collection.insert_many(documents).write_concern(WriteConcern::nodes(3)).await?;
        let notes = table.loaded().filter(|id| ACCOUNTS.loaded().contains(id)).map(data::notes_id);
        let documents = Vec::from_iter(table.loaded().chain(notes));
        let (span, outcome) = (self.recorder.since(start), Outcome::Acknowledged(documents.len() as u64));
        let write = Write { id, kind: WriteKind::Load, via: None, span, documents, credits: vec![], outcome };
        self.recorder.record(Event::Write(write))
    }

    pub fn next_write(&self) -> i64 {
        self.next_write.fetch_add(1, Relaxed)
    }

    /// Runs the write with this id, and gives up on it if it hangs.
    pub async fn timed(&self, id: i64, writing: impl Future<Output = Outcome>) -> (Span, Outcome) {
        let start = self.recorder.now();
        let outcome = timeout(HANG, writing).await.unwrap_or_else(|_| {
            let _ = self.recorder.record(Event::Trouble(format!("the write {id} hangs")));
            Outcome::Unknown("no answer".into())
        });
        (self.recorder.since(start), outcome)
    }
}

impl Worker {
    pub async fn run(mut self, role: Role, rest_ms: u64) -> Result<()> {
        let mut session = self.client.start_session().causal_consistency(true).await?;
        while !self.workload.stop.is_cancelled() {
            let table = self.rng.random_range(0..TABLES.len());
            let event = match role {
                Role::Writer(WriteKind::Transfer) => Event::Write(self.transfer(&mut session).await),
                Role::Writer(kind @ (WriteKind::Deposit | WriteKind::Note)) => {
                    Event::Write(self.update_account(kind).await)
                }
                Role::Reader(ReadKind::Audit(auditor)) => Event::Read(
                    timeout(HANG, self.audit(auditor, &mut session)).await.context("an audit hangs")??,
                ),
                Role::Writer(kind) => Event::Write(self.write(kind, table, &mut session).await),
                Role::Reader(kind) => Event::Read(
                    timeout(HANG, self.read(kind, table, &mut session)).await.context("a read hangs")??,
                ),
            };
            let is_run_again = matches!(
                event,
                Event::Write(Write { kind: WriteKind::Transfer, outcome: Outcome::Failed(_), .. })
                    | Event::Read(Read { kind: ReadKind::Audit(_), answer: Answer::Error(_), .. })
            );
            let rest_ms = if is_run_again { RETRY_REST_MS } else { rest_ms };
            self.workload.recorder.record(event)?;
            sleep(Duration::from_millis(self.rng.random_range(0..rest_ms))).await;
        }
        Ok(())
    }

    async fn write(&mut self, kind: WriteKind, table: usize, session: &mut ClientSession) -> Write {
        let (id, collection) = (self.workload.next_write(), TABLES[table].on(&self.client));
        let document = match kind {
            WriteKind::Insert => self.workload.next_document[table].fetch_add(1, Relaxed),
            _ => self.rng.random_range(TABLES[table].loaded()),
        };
        let (filter, documents) = match kind {
            WriteKind::UpdateMany => data::group(document),
            WriteKind::Transaction => (doc! {}, document & !1..(document & !1) + 2),
            WriteKind::IncrementById => (doc! { "_id": document }, document..document + 1),
            _ => (by_key(document), document..document + 1),
        };
        let documents = Vec::from_iter(documents);
        let writing = async {
            let changed = match kind {
                WriteKind::Transaction => {
                    let changed = update_pair(&collection, session, &documents, id).await;
                    return conclude(session, changed).await;
                }
                WriteKind::Insert => collection.insert_one(data::document(document, id)).await.map(|_| 1),
                WriteKind::UpdateMany => {
                    collection.update_many(filter, data::update(id)).await.map(|done| done.modified_count)
                }
                _ => collection.update_one(filter, data::update(id)).await.map(|done| done.modified_count),
            };
            changed.map_or_else(|error| judge(kind, &error), Outcome::Acknowledged)
        };
        let (span, outcome) = self.workload.timed(id, writing).await;
        Write { id, kind, via: self.via, span, documents, credits: vec![], outcome }
    }

    async fn read(&mut self, kind: ReadKind, table: usize, causal: &mut ClientSession) -> Result<Read> {
        // Half of the reads are of what is updated, and half of what was inserted last.
        let (next, table) = (self.workload.next_document[table].load(Relaxed), TABLES[table]);
        let is_recent = self.rng.random();
        let document = self.rng.random_range(if is_recent { next - 20..next } else { table.loaded() });
        let (filter, documents) = match (kind, self.rng.random()) {
            (ReadKind::PointRead, true) => (by_key(document), document..document + 1),
            (ReadKind::PointRead, false) => (doc! { "_id": document }, document..document + 1),
            (ReadKind::Count, true) => (doc! {}, table.all()),
            _ => data::group(document),
        };
        let level =
            match *[Level::Local, Level::Local, Level::Causal, Level::Lagging].choose(&mut self.rng).unwrap()
            {
                // Until the session has a time to wait for.
                Level::Causal if causal.operation_time().is_none() => Level::Lagging,
                level => level,
            };
        let mut fresh = self.client.start_session().causal_consistency(false).await?;
        let session =
            if level == Level::Causal || causal.operation_time().is_none() { causal } else { &mut fresh };
        let (collection, start) = (self.reading(table, level), self.workload.recorder.now());
        let answer = match kind {
            ReadKind::Count => collection.count_documents(filter).session(session).await.map(Answer::Count),
            _ => self.find(&collection, filter, session).await,
        };
        let answer = answer.unwrap_or_else(|error| Answer::Error(describe(&error)));
        Ok(Read { kind, level, via: self.via, span: self.workload.recorder.since(start), documents, answer })
    }

    fn reading(&mut self, table: Table, level: Level) -> Collection<Document> {
        let mut options = CollectionOptions::default();
        options.read_concern = (level != Level::Local).then(ReadConcern::majority);
        if level == Level::Lagging || (level == Level::Causal && self.rng.random()) {
            options.selection_criteria = Some(ReadPreference::Secondary { options: None }.into());
        }
        let namespace = table.on(&self.client).namespace();
        self.client.database(&namespace.db).collection_with_options(&namespace.coll, options)
    }

    /// Some cursors are read slowly, so that whole moves pass while they are open.
    async fn find(
        &mut self,
        collection: &Collection<Document>,
        filter: Document,
        session: &mut ClientSession,
    ) -> Result<Answer, Error> {
        let sort = if self.rng.random_bool(0.5) {
            doc! { "k": -1 }
        } else {
            doc! {}
        };
        let is_slow = self.rng.random_bool(0.1);
        let find = collection.find(filter).projection(doc! { "writes": 0 }).sort(sort).batch_size(7);
        let (mut cursor, mut seen) = (find.session(&mut *session).await?, Vec::new());
        while let Some(document) = cursor.next(session).await {
            seen.push(data::version(&document?));
            if is_slow {
                sleep(Duration::from_millis(25)).await;
            }
        }
        Ok(Answer::Documents(seen))
    }
}

async fn update_pair(
    collection: &Collection<Document>,
    session: &mut ClientSession,
    pair: &[i64],
    id: i64,
) -> Result<u64, Error> {
    session.start_transaction().write_concern(WriteConcern::majority()).await?;
    let mut changed = 0;
    for document in pair {
        let update = collection.update_one(by_key(*document), data::update(id));
        changed += update.session(&mut *session).await?.modified_count;
    }
    Ok(changed)
}
