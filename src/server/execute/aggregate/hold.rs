//! Holds a stream's documents for a merge part: in memory while they are few, and then in a
//! temporary collection on its shard.

use bson::Uuid;

use super::Run;
use crate::cluster::session::{Caller, Purpose};
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result, fully_succeeded};
use crate::core::plan::{Held, MergePart, ROW_FIELD};
use crate::core::wire::{DOCUMENT_BYTES_MAX, Doc, DocBuf, List, Sequence, WRITE_BATCH_MAX};
use crate::server::cursor::{Stream, Workspace};

pub struct Holder<'a> {
    part: &'a MergePart,
    /// The most bytes to keep in memory, or `None` if the documents must go into a collection.
    inline_max: Option<usize>,
    index: Option<&'a str>,
    /// The rows that aren't in the collection yet.
    rows: List,
    count: usize,
    collection: Option<(String, Uuid)>,
}

impl<'a> Holder<'a> {
    pub fn new(part: &'a MergePart, inline_max: Option<usize>, index: Option<&'a str>) -> Self {
        Holder { part, inline_max, index, rows: List::new(), count: 0, collection: None }
    }

    /// Reads the stream to its end, and shows each document to `see`.
    pub async fn take_all(
        &mut self,
        run: &mut Run<'_>,
        mut stream: Stream,
        mut see: impl FnMut(Doc),
    ) -> Result<()> {
        loop {
            let rows = self.collection.is_some().then(|| std::mem::take(&mut self.rows));
            let (next, stored) =
                tokio::join!(stream.next(run.caller, None), self.store(run.on_primary, rows));
            let (batch, is_last) = stored.and(next)?;
            for document in batch.into_doc().doc().docs() {
                see(document);
                self.rows.push(raw! { "_id" => self.count as i64, ROW_FIELD => document });
                self.count += 1;
            }
            if self.collection.is_none() && self.inline_max.is_none_or(|max| self.rows.size() > max) {
                self.create(run).await?;
            }
            if is_last {
                let rows = self.collection.is_some().then(|| std::mem::take(&mut self.rows));
                return tokio::join!(stream.kill(), self.store(run.on_primary, rows)).1;
            }
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn finish(self) -> Held {
        self.collection.map_or(Held::Inline(self.rows), |(name, _)| Held::Collection(name))
    }

    async fn create(&mut self, run: &mut Run<'_>) -> Result<()> {
        let (shard, caller) = (self.part.shard, run.on_primary);
        // The merge parts on one shard are all in one database.
        let at = run.workspaces.iter().position(|workspace| workspace.shard == shard);
        let at = at.unwrap_or(run.workspaces.len());
        if at == run.workspaces.len() {
            run.workspaces
                .push(caller.in_time(Workspace::open(caller.cluster, shard, &self.part.database)).await?);
        }
        let name = run.workspaces[at].next_name();
        // The collection needs the query's collation, or its index couldn't serve the query.
        let (collation, concern) = (run.options.doc().get("collation"), raw! { "w" => 1 });
        self.send(
            caller,
            raw! { "create" => &name, "collation" => collation, "writeConcern" => &concern },
            &[],
        )
        .await?;
        if let Some(path) = self.index {
            let indexes = list![raw! { "key" => raw! { path => 1 }, "name" => "join" }];
            self.send(
                caller,
                raw! { "createIndexes" => &name, "indexes" => indexes, "writeConcern" => concern },
                &[],
            )
            .await?;
        }
        let listed = self
            .send(caller, raw! { "listCollections" => 1, "filter" => raw! { "name" => &name } }, &[])
            .await?;
        let uuid =
            listed.doc().cursor_batch().docs().next().and_then(|own| own.doc("info")?.get("uuid")?.as_uuid());
        let uuid = uuid.ok_or_else(dropped)?;
        run.workspaces[at].uuids.insert(name.clone(), uuid);
        self.collection = Some((name, uuid));
        Ok(())
    }

    /// Inserts rows with majority concern, so that a failover loses none, and any read concern sees them all.
    async fn store(&self, caller: &Caller<'_>, rows: Option<List>) -> Result<()> {
        let (Some((name, uuid)), Some(rows)) = (&self.collection, rows.map(List::into_doc)) else {
            return Ok(());
        };
        let rows: Vec<Doc> = rows.doc().docs().collect();
        if rows.iter().any(|row| row.bytes().len() > DOCUMENT_BYTES_MAX) {
            let cause =
                "a document within 21 bytes of 16 MiB, or larger, can't be brought to the merging shard";
            return Err(Error::unsupported(format!(
                "{cause}; drop fields with $project earlier in the pipeline"
            )));
        }
        for rows in rows.chunks(WRITE_BATCH_MAX) {
            // The UUID keeps an insert from making a dropped collection anew, with part of the rows.
            let insert = raw! { "insert" => name, "collectionUUID" => uuid, "writeConcern" => majority() };
            match self.send(caller, insert, &[Sequence::new("documents", rows.iter().copied())]).await {
                Err(error) if error.is(Code::UUID_MISMATCH) => return Err(dropped()),
                result => drop(result?),
            }
        }
        Ok(())
    }

    async fn send(&self, caller: &Caller<'_>, command: DocBuf, sequences: &[Sequence]) -> Result<DocBuf> {
        let command = command.doc().with("$db", &self.part.database);
        // This uses the proxy's account, since a user who may only read needs temporary collections too.
        fully_succeeded(
            caller.elevated().send(self.part.shard, command.doc(), sequences, Purpose::Look).await?.reply,
        )
    }
}

fn dropped() -> Error {
    Error::new(Code::PLAN_KILLED, "the query's temporary collection was dropped; run the query again")
}
