//! The clients of the accounts: transfers, plain writes to the same documents, and auditors.

use anyhow::Result;
use bson::{Document, doc};
use mongodb::ClientSession;
use mongodb::error::Error;
use mongodb::options::{ReadConcern, TransactionOptions};
use rand::Rng;
use rand::seq::{IteratorRandom, SliceRandom};

use super::clients::Worker;
use super::data::{self, ACCOUNTS, by_key};
use super::history::{Answer, Auditor, Level, Outcome, Read, ReadKind, Write, WriteKind};
use super::outcomes::{conclude, describe, judge};

const AMOUNT_MAX: i64 = 1000;

impl Worker {
    /// One account pays one or two others. The accounts' chunks move, so this writes on one to three shards.
    pub async fn transfer(&mut self, session: &mut ClientSession) -> Write {
        let (id, payees) = (self.workload.next_write(), self.rng.random_range(1..=2));
        let mut credits = Vec::from_iter((0..payees).map(|_| self.rng.random_range(1..=AMOUNT_MAX)));
        credits.push(-credits.iter().sum::<i64>());
        let mut documents = ACCOUNTS.loaded().choose_multiple(&mut self.rng, credits.len());
        documents.push(data::outbox_id(id));
        // The first shard decides the commit, so each must come first at times.
        let mut order = Vec::from_iter(0..documents.len());
        order.shuffle(&mut self.rng);
        let (accounts, outbox) = (ACCOUNTS.on(&self.client), data::outbox(&self.client));
        let writing = async {
            let statements = async {
                session.start_transaction().await?;
                let mut changed = 0;
                for at in order {
                    changed += match credits.get(at) {
                        Some(amount) => {
                            let update =
                                accounts.update_one(by_key(documents[at]), data::credit(id, *amount));
                            update.session(&mut *session).await?.modified_count
                        }
                        None => {
                            let insert = outbox.insert_one(data::document(documents[at], id));
                            insert.session(&mut *session).await.and(Ok(1))?
                        }
                    };
                }
                Ok(changed)
            };
            let changed = statements.await;
            conclude(session, changed).await
        };
        let (span, outcome) = self.workload.timed(id, writing).await;
        Write { id, kind: WriteKind::Transfer, via: self.via, span, documents, credits, outcome }
    }

    /// Makes a deposit or a note.
    pub async fn update_account(&mut self, kind: WriteKind) -> Write {
        let (id, account) = (self.workload.next_write(), self.rng.random_range(ACCOUNTS.loaded()));
        let amount = self.rng.random_range(1..=AMOUNT_MAX);
        let (update, document, credits) = match kind {
            WriteKind::Note => (data::note(id), data::notes_id(account), vec![]),
            _ => (data::credit(id, amount), account, vec![amount]),
        };
        let writing = async {
            let done = ACCOUNTS.on(&self.client).update_one(by_key(account), update).await;
            done.map_or_else(|error| judge(kind, &error), |done| Outcome::Acknowledged(done.modified_count))
        };
        let (span, outcome) = self.workload.timed(id, writing).await;
        Write { id, kind, via: self.via, span, documents: vec![document], credits, outcome }
    }

    /// What a transaction has read counts only if it commits.
    pub async fn audit(&mut self, auditor: Auditor, session: &mut ClientSession) -> Result<Read> {
        let (start, mut accounts) = (self.workload.recorder.now(), Vec::new());
        let error = if auditor == Auditor::SnapshotSession {
            let mut snapshot = self.client.start_session().snapshot(true).await?;
            self.read_accounts(&mut snapshot, &mut accounts).await.err().as_ref().map(describe)
        } else {
            let concern = (auditor == Auditor::SnapshotTransaction).then(ReadConcern::snapshot);
            let options = TransactionOptions::builder().read_concern(concern).build();
            session.start_transaction().with_options(options).await?;
            let read = self.read_accounts(session, &mut accounts).await;
            match conclude(session, read.and(Ok(0))).await {
                Outcome::Acknowledged(_) => None,
                Outcome::Failed(error) | Outcome::Unknown(error) => Some(error),
            }
        };
        let (versions, total) =
            (accounts.iter().map(data::version), accounts.iter().map(data::balance).sum());
        Ok(Read {
            kind: ReadKind::Audit(auditor),
            level: Level::Causal,
            via: self.via,
            span: self.workload.recorder.since(start),
            documents: ACCOUNTS.loaded(),
            answer: error.map_or_else(|| Answer::Accounts(versions.collect(), total), Answer::Error),
        })
    }

    /// With several statements the shards join one after another, and commits fall in between.
    async fn read_accounts(
        &mut self,
        session: &mut ClientSession,
        into: &mut Vec<Document>,
    ) -> Result<(), Error> {
        let (accounts, mut filters) =
            (ACCOUNTS.on(&self.client), data::key_ranges(self.rng.random_range(1..=6)));
        filters.shuffle(&mut self.rng);
        for filter in filters {
            let find = accounts.find(filter).projection(doc! { "writes": 0, "notes": 0 }).batch_size(15);
            let mut cursor = find.session(&mut *session).await?;
            while let Some(account) = cursor.next(session).await {
                into.push(account?);
            }
        }
        Ok(())
    }
}
