//! One attempt to bring the catalog to another replica set. It takes effect with a single write on the old set, and
//! only if the routing is still as it was copied. [`home`](super::home) has the proxies' side.

use std::sync::Arc;
use std::time::Duration;

use bson::{Bson, Document, RawDocumentBuf, doc};
use mongodb::options::{ReadConcern, WriteConcern};
use tokio::time::timeout;

use super::home::{ELSEWHERE, Elsewhere, SEALED, points_elsewhere, routing_on};
use super::identity::IDENTITY;
use super::open::cluster_on;
use super::saved::SAVED;
use super::{Catalog, by_id, database_on, deleted, notifier, schema};
use crate::cluster::backend::{Backend, Membership};
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result, fully_succeeded};
use crate::core::routing::{OWN_DATABASE, Table};
use crate::core::wire::{DocBuf, List, Timestamp, batches};

/// The samples of traffic and the reports on cursors stay behind, since the proxies soon write new ones.
const COPIED: [&str; 23] = [
    "version",
    "shards",
    "formerShards",
    "databases",
    "collections",
    "chunks",
    "tags",
    "settings",
    "retries",
    "sessions",
    "removals",
    "ages",
    "junctures",
    "jobs",
    "progress",
    "leader",
    "balancer",
    "profilers",
    "mongos",
    "members",
    "changelog",
    "actionlog",
    SAVED,
];
const WRITE_WAIT: Duration = Duration::from_secs(30);
const BATCH_RECORDS: i32 = 4000;
const BATCH_BYTES: usize = 4 << 20;

pub struct Transfer<'a> {
    source: Arc<Backend>,
    target: Arc<Backend>,
    /// The routing, which the leader must leave as it is until the attempt has ended.
    table: &'a Table,
    token: i64,
    from: Membership,
    to: Membership,
}

impl Catalog {
    /// Creates the catalog's collections on `target`, unless it has a catalog that may be in use.
    pub async fn prepare(&self, target: &Arc<Backend>, is_shard: bool) -> Result<()> {
        let is_live =
            routing_on(target, ReadConcern::majority()).await?.is_some_and(|own| !points_elsewhere(&own));
        // On a shard, this cluster's own catalog can only be an old one that a restore has brought back.
        if cluster_on(target).await?.is_some_and(|id| !self.is_related(id) || (is_live && !is_shard)) {
            let cause = format!("{} already has a catalog, which another cluster may be using", target.name);
            return Err(Error::new(Code::ILLEGAL_OPERATION, format!("{cause}; choose another replica set")));
        }
        schema::create_collections(target).await?;
        notifier::install(target).await?;
        // A leader that died in an earlier attempt may have left a transaction open.
        super::leader::abort_stalled_on(target).await
    }
}

impl<'a> Transfer<'a> {
    /// Claims the target, so that no earlier attempt can write there any more.
    pub async fn begin(
        catalog: &Catalog,
        target: Arc<Backend>,
        table: &'a Table,
        token: i64,
    ) -> Result<Self> {
        let source = catalog.backend();
        let (from, to) = tokio::try_join!(source.membership(), target.membership())?;
        let transfer = Transfer { source, target, table, token, from, to };
        transfer.bounded(transfer.claim()).await.and(Ok(transfer))
    }

    async fn claim(&self) -> Result<()> {
        let (source, target) = (self.routing(&self.source), self.routing(&self.target));
        let found = source.find_one(self.unchanged()).hint(by_id()).await?;
        let mut routing = found.ok_or_else(overtaken)?;
        let present = target.find_one(doc! {}).hint(by_id()).await?;
        let id = present.and_then(|mut own| own.remove("_id")).unwrap_or_else(|| "routing".into());
        routing.insert("_id", &id);
        routing.insert(ELSEWHERE, self.pointer(true)?);
        // A catalog that has arrived meanwhile has at least this version and no token, and so fails the upsert.
        let version = self.table.version;
        let is_older = [
            doc! { "version": { "$lt": version } },
            doc! { "version": version, "elsewhere.token": { "$lte": self.token } },
        ];
        target.replace_one(doc! { "_id": id, "$or": is_older.to_vec() }, routing).upsert(true).await?;
        Ok(())
    }

    /// Seals the catalog, and gives the time that the copy must have reached.
    pub async fn seal(&self) -> Result<Timestamp> {
        let seal = raw! { "$max" => raw! { SEALED => self.table.version } };
        let update = raw! { "q" => raw! { "_id" => IDENTITY }, "u" => seal, "upsert" => true };
        let command = raw! { "update" => IDENTITY, "updates" => list![update], "writeConcern" => majority() };
        self.source.run(OWN_DATABASE, command).await?.doc().operation_time().ok_or_else(overtaken)
    }

    /// Makes the target's records those of the catalog. `on_batch` gets the size of each batch.
    pub async fn copy(&self, sealed: Timestamp, on_batch: impl Fn(&[DocBuf])) -> Result<()> {
        let concern = raw! { "level" => "majority", "afterClusterTime" => sealed };
        let find = |name| raw! { "find" => name, "hint" => "_id_", "batchSize" => BATCH_RECORDS, "readConcern" => &concern };
        for name in COPIED {
            self.clear(name).await?;
            let mut cursor = self.source.open(OWN_DATABASE, find(name)).await?;
            while let Some(records) = cursor.next(raw! { "batchSize" => BATCH_RECORDS }.doc()).await? {
                for records in batches(&records, BATCH_BYTES, |record| record.bytes().len()) {
                    let documents: List = records.iter().collect();
                    self.write(raw! { "insert" => name, "documents" => documents }).await?;
                    on_batch(records);
                }
            }
        }
        // This record is replaced in one step, so that a proxy which still takes the target for the catalog finds a seal.
        let identity = self.source.read(OWN_DATABASE, find(IDENTITY)).await?.pop().ok_or_else(deleted)?;
        let mut former: List = identity.doc().array("formerHomes").values().collect();
        former.push(self.from.host.as_str());
        let home = DocBuf::from(bson::serialize_to_raw_document_buf(&self.to)?);
        let identity = identity.doc().with("home", home).doc().with("formerHomes", former);
        let update = raw! { "q" => raw! { "_id" => IDENTITY }, "u" => identity, "upsert" => true };
        self.write(raw! { "update" => IDENTITY, "updates" => list![update] }).await
    }

    /// Deletes what an earlier attempt, or an earlier stay of the catalog, has left.
    async fn clear(&self, name: &str) -> Result<()> {
        let find = raw! { "find" => name, "hint" => "_id_", "projection" => raw! { "_id" => 1 }, "batchSize" => BATCH_RECORDS };
        let mut cursor = self.target.open(OWN_DATABASE, find).await?;
        while let Some(old) = cursor.next(raw! { "batchSize" => BATCH_RECORDS }.doc()).await? {
            if !old.is_empty() {
                let deletes: List = old.iter().map(|id| raw! { "q" => id, "limit" => 1 }).collect();
                self.write(raw! { "delete" => name, "deletes" => deletes }).await?;
            }
        }
        Ok(())
    }

    /// Commits the command only while the claim stands, so a leader that was paused and replaced writes nothing.
    async fn write(&self, command: DocBuf) -> Result<()> {
        self.bounded(self.write_fenced(command)).await
    }

    /// All jobs wait for the transfer, so it mustn't wait for long on a target that stores no majority write.
    async fn bounded(&self, write: impl Future<Output = Result<()>>) -> Result<()> {
        timeout(WRITE_WAIT, write).await.unwrap_or_else(|_| {
            let cause = format!("{} stored no write with a majority in {WRITE_WAIT:?}", self.target.name);
            Err(Error::new(Code::EXCEEDED_TIME_LIMIT, cause))
        })
    }

    async fn write_fenced(&self, command: DocBuf) -> Result<()> {
        let (database, command) =
            (database_on(&self.target), RawDocumentBuf::from_bytes(command.bytes().to_vec())?);
        let mut session = database.client().start_session().await?;
        session.start_transaction().write_concern(WriteConcern::majority()).await?;
        let (routing, count) =
            (database.collection::<Document>("routing"), doc! { "$inc": { "elsewhere.batches": 1 } });
        let fenced = routing.update_one(doc! { "elsewhere.token": self.token }, count).hint(by_id());
        if fenced.session(&mut session).await?.matched_count == 0 {
            return Err(overtaken());
        }
        let reply = database.run_raw_command(command).session(&mut session).await?;
        fully_succeeded(DocBuf::try_from(&reply)?)?;
        Ok(session.commit_transaction().await?)
    }

    /// Whether this took effect shows after the next change of the routing, which it can't follow.
    pub async fn decide(&self) -> Result<()> {
        let (routing, gone) =
            (self.routing(&self.source), doc! { "$set": { ELSEWHERE: self.pointer(false)? } });
        routing.update_one(self.unchanged(), gone).hint(by_id()).await?;
        // The other proxies still listen on the old set.
        let _ = notifier::add(&self.source, raw! { "routing" => true }).await;
        Ok(())
    }

    fn pointer(&self, is_arriving: bool) -> Result<Bson> {
        let (here, there) = if is_arriving { (&self.to, &self.from) } else { (&self.from, &self.to) };
        let (address, written_on) = (there.host.clone(), here.clone());
        Ok(bson::serialize_to_bson(&Elsewhere { address, token: self.token, is_arriving, written_on })?)
    }

    fn unchanged(&self) -> Document {
        super::commit::origin_of(self.table)
    }

    fn routing(&self, set: &Backend) -> mongodb::Collection<Document> {
        database_on(set).collection("routing")
    }
}

fn overtaken() -> Error {
    Error::new(Code::CONFLICTING_OPERATION, "another leader has taken over")
}
