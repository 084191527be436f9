//! Drivers that write and read, and record what they were told.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use bson::{Document, doc};
use mongodb::error::{
    Error, ErrorKind, TRANSIENT_TRANSACTION_ERROR, UNKNOWN_TRANSACTION_COMMIT_RESULT, WriteFailure,
};
use mongodb::options::{CollectionOptions, ReadConcern, ReadPreference, WriteConcern};
use mongodb::{Client, ClientSession, Collection};
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::data::{self, TABLES, Table};
use super::history::{Answer, Event, Level, Outcome, Read, ReadKind, Recorder, Write, WriteKind};

/// Longer than any pile of faults can hold an operation up.
const HANG: Duration = Duration::from_secs(120);
const COMMIT_TRIES: usize = 3;
/// The codes that leave open whether a write ran: lost connections and leases, failovers, time limits,
/// and a retry whose history can't be trusted.
const UNSURE: [i32; 17] =
    [6, 7, 50, 64, 89, 91, 133, 134, 189, 217, 262, 9001, 10107, 11600, 11602, 13435, 13436];

#[derive(Clone, Copy, Debug)]
pub enum Role {
    Writer(WriteKind),
    Reader(ReadKind),
}

/// Each with its longest rest between two operations, in milliseconds. With less rest, two cores
/// saturate, and the stalls measure the machine. Inserts add up, so they set how long a late move takes.
pub const ROLES: [(Role, u64); 8] = [
    (Role::Writer(WriteKind::Insert), 1500),
    (Role::Writer(WriteKind::IncrementByKey), 300),
    (Role::Writer(WriteKind::IncrementById), 600),
    (Role::Writer(WriteKind::UpdateMany), 3000),
    (Role::Writer(WriteKind::Transaction), 1200),
    (Role::Reader(ReadKind::PointRead), 300),
    (Role::Reader(ReadKind::Count), 1800),
    (Role::Reader(ReadKind::Scan), 1200),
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
        let (id, start) = (self.next_write.fetch_add(1, Relaxed), self.recorder.now());
        let (collection, documents) =
            (table.on(client), table.loaded().map(|document| data::document(document, id)));
        let done = collection.insert_many(documents).write_concern(WriteConcern::nodes(3)).await?;
        let (span, outcome) =
            (self.recorder.since(start), Outcome::Acknowledged(done.inserted_ids.len() as u64));
        let write = Write { id, kind: WriteKind::Load, via: None, span, documents: table.loaded(), outcome };
        self.recorder.record(Event::Write(write))
    }
}

impl Worker {
    pub async fn run(mut self, role: Role, rest_ms: u64) -> Result<()> {
        let mut session = self.client.start_session().causal_consistency(true).await?;
        while !self.workload.stop.is_cancelled() {
            let table = self.rng.random_range(0..TABLES.len());
            let event = match role {
                Role::Writer(kind) => Event::Write(self.write(kind, table, &mut session).await),
                Role::Reader(kind) => Event::Read(
                    timeout(HANG, self.read(kind, table, &mut session)).await.context("a read hangs")??,
                ),
            };
            self.workload.recorder.record(event)?;
            sleep(Duration::from_millis(self.rng.random_range(0..rest_ms))).await;
        }
        Ok(())
    }

    async fn write(&mut self, kind: WriteKind, table: usize, session: &mut ClientSession) -> Write {
        let Workload { recorder, next_write, next_document, .. } = &*self.workload;
        let (id, collection) = (next_write.fetch_add(1, Relaxed), TABLES[table].on(&self.client));
        let document = match kind {
            WriteKind::Insert => next_document[table].fetch_add(1, Relaxed),
            _ => self.rng.random_range(TABLES[table].loaded()),
        };
        let (filter, documents) = match kind {
            WriteKind::UpdateMany => data::group(document),
            WriteKind::Transaction => (doc! {}, document & !1..(document & !1) + 2),
            WriteKind::IncrementById => (doc! { "_id": document }, document..document + 1),
            _ => (by_key(document), document..document + 1),
        };
        let start = recorder.now();
        let writing = async {
            let changed = match kind {
                WriteKind::Transaction => return transact(&collection, session, documents.clone(), id).await,
                WriteKind::Insert => collection.insert_one(data::document(document, id)).await.map(|_| 1),
                WriteKind::UpdateMany => {
                    collection.update_many(filter, data::update(id)).await.map(|done| done.modified_count)
                }
                _ => collection.update_one(filter, data::update(id)).await.map(|done| done.modified_count),
            };
            changed.map_or_else(|error| judge(kind, &error), Outcome::Acknowledged)
        };
        let outcome = timeout(HANG, writing).await.unwrap_or_else(|_| {
            let _ = recorder.record(Event::Trouble(format!("the write {id} hangs")));
            Outcome::Unknown("no answer".into())
        });
        Write { id, kind, via: self.via, span: recorder.since(start), documents, outcome }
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

fn by_key(document: i64) -> Document {
    doc! { "k": data::key(document), "_id": document }
}

async fn transact(
    collection: &Collection<Document>,
    session: &mut ClientSession,
    pair: Range<i64>,
    id: i64,
) -> Outcome {
    let statements = async {
        session.start_transaction().write_concern(WriteConcern::majority()).await?;
        let mut changed = 0;
        for document in pair {
            changed += collection
                .update_one(by_key(document), data::update(id))
                .session(&mut *session)
                .await?
                .modified_count;
        }
        Ok(changed)
    };
    let changed = match statements.await {
        Ok(changed) => changed,
        Err(error) => {
            let _ = session.abort_transaction().await;
            return Outcome::Failed(describe(&error));
        }
    };
    let mut tries = 1;
    loop {
        match session.commit_transaction().await {
            Ok(()) => return Outcome::Acknowledged(changed),
            // Applications run the whole transaction again on this label.
            Err(error) if error.contains_label(TRANSIENT_TRANSACTION_ERROR) => {
                return Outcome::Failed(describe(&error));
            }
            Err(error) if error.contains_label(UNKNOWN_TRANSACTION_COMMIT_RESULT) && tries < COMMIT_TRIES => {
                tries += 1
            }
            Err(error) => return Outcome::Unknown(describe(&error)),
        }
    }
}

/// After a retry that found no server, the driver gives the first attempt's error.
fn judge(kind: WriteKind, error: &Error) -> Outcome {
    let was_never_sent = matches!(*error.kind, ErrorKind::ServerSelection { .. });
    let was_refused =
        kind != WriteKind::UpdateMany && refusal(error).is_some_and(|(code, _)| !UNSURE.contains(&code));
    if was_never_sent || was_refused {
        Outcome::Failed(describe(error))
    } else {
        Outcome::Unknown(describe(error))
    }
}

fn refusal(error: &Error) -> Option<(i32, &str)> {
    match &*error.kind {
        ErrorKind::Command(error) => Some((error.code, &error.message)),
        ErrorKind::Write(WriteFailure::WriteError(error)) => Some((error.code, &error.message)),
        _ => None,
    }
}

/// The report groups errors by what stands before the colon.
pub fn describe(error: &Error) -> String {
    match (refusal(error), &*error.kind) {
        (Some((code, message)), _) => format!("code {code}: {message}"),
        (_, ErrorKind::ServerSelection { .. }) => "no proxy".into(),
        (_, ErrorKind::Io(_) | ErrorKind::ConnectionPoolCleared { .. }) => {
            format!("connection: {}", error.kind)
        }
        (_, ErrorKind::Write(WriteFailure::WriteConcernError(error))) => {
            format!("write concern: {}", error.message)
        }
        (_, other) => format!("other: {other}"),
    }
}
