//! A router or a replica set under test, and our database on it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bson::{Bson, Document, doc};
use futures_util::{TryStreamExt, stream};
use mongodb::error::{Error, ErrorKind, WriteFailure};
use mongodb::options::ClientOptions;
use mongodb::{Client, Collection, Database, IndexModel};

use super::workload::Workload;

const COLLECTION: &str = "documents";
/// Shows that the database is ours.
const MARK: &str = "made_by_shardgate_load";
const LOAD_BATCH: usize = 1000;
const CHUNKS_PER_SHARD: usize = 2;
const SAMPLE: i64 = 10_000;

pub struct Target {
    pub label: String,
    pub is_router: bool,
    client: Client,
    database: Database,
}

impl Target {
    /// From `URI` or `LABEL=URI`. Nothing is written yet.
    pub async fn connect(given: &str, database: &str, connections: u32) -> Result<Target> {
        let (label, uri) = match given.split_once('=') {
            Some((label, uri)) if !label.contains("://") => (Some(label), uri),
            _ => (None, given),
        };
        // The driver may quote part of a password.
        let mut options = ClientOptions::parse(uri)
            .await
            .map_err(|_| anyhow!("--uri must be like [LABEL=]mongodb://HOST:PORT/"))?;
        let label = label.map_or_else(|| options.hosts[0].to_string(), str::to_owned);
        options.max_pool_size = Some(connections + 4);
        options.app_name.get_or_insert_with(|| "shardgate-load".to_owned());
        // A retry would hide an error, unless the URI asks for them.
        options.retry_reads.get_or_insert(false);
        options.server_selection_timeout.get_or_insert(std::time::Duration::from_secs(10));
        let client = Client::with_options(options)?;
        let hello = client.database("admin").run_command(doc! { "hello": 1 }).await;
        let hello = hello.map_err(|error| anyhow!("can't use {label}: {}", describe(&error)))?;
        let target = Target {
            label,
            is_router: hello.contains_key("msg"),
            database: client.database(database),
            client,
        };
        let names =
            target.database.list_collection_names().await.map_err(|error| anyhow!(describe(&error)))?;
        let is_ours = names.iter().any(|name| name == MARK)
            && names.iter().all(|name| name == MARK || name == COLLECTION);
        ensure!(
            (names.is_empty() || is_ours) && !["admin", "config", "local"].contains(&database),
            "the database {database} on {} holds other data; choose another with --database",
            target.label
        );
        Ok(target)
    }

    pub fn collection(&self) -> Collection<Document> {
        self.database.collection(COLLECTION)
    }

    /// Replaces the collection. On a router, its chunks start evenly spread.
    pub async fn load(
        &self,
        workload: &Workload,
        key: &Document,
        count: i64,
        progress: impl Fn(u64),
    ) -> Result<()> {
        self.database.collection::<Document>(MARK).replace_one(doc! {}, doc! {}).upsert(true).await?;
        let collection = self.collection();
        collection.drop().await?;
        if self.is_router {
            self.admin(doc! { "shardCollection": collection.namespace().to_string(), "key": key }).await?;
            self.spread(workload, key, count).await?;
        }
        for operation in workload.operations.iter().filter(|operation| operation.sort.is_some()) {
            let keys: Document =
                operation.by.iter().chain(&operation.sort).map(|name| (name.clone(), 1.into())).collect();
            collection.create_index(IndexModel::builder().keys(keys).build()).await?;
        }
        let load = async |first| {
            let documents = (first..count).take(LOAD_BATCH).map(|id| workload.document(id));
            collection
                .insert_many(documents)
                .ordered(false)
                .await
                .map(|done| progress(done.inserted_ids.len() as u64))
        };
        Ok(stream::iter((0..count).step_by(LOAD_BATCH).map(Ok)).try_for_each_concurrent(4, load).await?)
    }

    /// Routers do this themselves for a key that starts with a hash.
    async fn spread(&self, workload: &Workload, key: &Document, count: i64) -> Result<()> {
        let ranged: Vec<&String> =
            key.iter().take_while(|(_, kind)| kind.as_str().is_none()).map(|(name, _)| name).collect();
        let ids = (0..count).step_by((count / SAMPLE).max(1) as usize);
        let mut sample: Vec<Vec<Bson>> =
            ids.map(|id| ranged.iter().map(|name| workload.value(name, id)).collect()).collect();
        sample.sort_by_cached_key(|values| {
            Vec::from_iter(values.iter().map(|value| (value.as_i64(), value.as_str().map(str::to_owned))))
        });
        let (shards, name) = (self.shards().await?, self.collection().namespace().to_string());
        let chunks = shards.len() * CHUNKS_PER_SHARD;
        let mut cuts: Vec<_> = (1..chunks)
            .filter(|_| !ranged.is_empty())
            .map(|at| &sample[at * sample.len() / chunks])
            .collect();
        cuts.dedup();
        for cut in &cuts {
            let values = cut.iter().cloned().chain(std::iter::repeat(Bson::MinKey));
            self.admin(
                doc! { "split": &name, "middle": key.keys().cloned().zip(values).collect::<Document>() },
            )
            .await?;
        }
        let all = self.chunks().await?;
        for (at, chunk) in all.iter().enumerate().filter(|_| !cuts.is_empty()) {
            self.move_to(chunk, &shards[at * shards.len() / all.len()]).await?;
        }
        Ok(())
    }

    /// Moves the first chunk of the shard with the most to the one with the fewest.
    pub async fn move_chunk(&self) -> Result<()> {
        let (chunks, mut shards) = (self.chunks().await?, self.shards().await?);
        let owns = |shard: &str, chunk: &Document| chunk.get_str("shard").is_ok_and(|owner| owner == shard);
        shards.sort_by_key(|shard| chunks.iter().filter(|chunk| owns(shard, chunk)).count());
        let [to, .., from] = &shards[..] else { bail!("a move needs two shards") };
        self.move_to(chunks.iter().find(|chunk| owns(from, chunk)).context("there is no chunk")?, to).await
    }

    async fn move_to(&self, chunk: &Document, shard: &str) -> Result<()> {
        let (name, bounds) =
            (self.collection().namespace().to_string(), vec![chunk.get("min"), chunk.get("max")]);
        if chunk.get_str("shard")? != shard {
            self.admin(doc! { "moveChunk": name, "bounds": bounds, "to": shard, "_waitForDelete": true })
                .await?;
        }
        Ok(())
    }

    async fn chunks(&self) -> Result<Vec<Document>> {
        let config = |name| self.client.database("config").collection::<Document>(name);
        let entry =
            config("collections").find_one(doc! { "_id": self.collection().namespace().to_string() }).await?;
        let own = doc! { "uuid": entry.context("the collection isn't sharded")?.get("uuid") };
        Ok(config("chunks").find(own).sort(doc! { "min": 1 }).await?.try_collect().await?)
    }

    async fn shards(&self) -> Result<Vec<String>> {
        let reply = self.admin(doc! { "listShards": 1 }).await?;
        let shards = reply.get_array("shards")?.iter().filter_map(Bson::as_document);
        Ok(shards.filter_map(|shard| Some(shard.get_str("_id").ok()?.to_owned())).collect())
    }

    /// How many reads and writes of the collection each shard has served so far.
    pub async fn served(&self) -> Result<BTreeMap<String, i64>> {
        let count = doc! { "$add": ["$latencyStats.reads.ops", "$latencyStats.writes.ops"] };
        let pipeline = [
            doc! { "$collStats": { "latencyStats": {} } },
            doc! { "$project": { "shard": 1, "count": { "$toLong": count } } },
        ];
        let rows: Vec<Document> = self.collection().aggregate(pipeline).await?.try_collect().await?;
        rows.iter()
            .map(|row| Ok((row.get_str("shard").unwrap_or(&self.label).to_owned(), row.get_i64("count")?)))
            .collect()
    }

    pub async fn admin(&self, command: Document) -> Result<Document> {
        let name = command.keys().next().cloned().unwrap_or_default();
        self.client
            .database("admin")
            .run_command(command)
            .await
            .map_err(|error| anyhow!("{name} failed: {}", describe(&error)))
    }
}

/// What errors are counted by.
pub fn kind_of(error: &Error) -> String {
    let code = match &*error.kind {
        ErrorKind::Command(error) => Some(error.code),
        ErrorKind::Write(WriteFailure::WriteError(error)) => Some(error.code),
        ErrorKind::Write(WriteFailure::WriteConcernError(error)) => Some(error.code),
        ErrorKind::InsertMany(error) => error
            .write_errors
            .iter()
            .flatten()
            .map(|own| own.code)
            .chain(error.write_concern_error.iter().map(|own| own.code))
            .next(),
        ErrorKind::ServerSelection { .. } => return "no server".to_owned(),
        ErrorKind::Io(_) | ErrorKind::ConnectionPoolCleared { .. } => return "connection".to_owned(),
        _ => None,
    };
    code.map_or_else(|| "other".to_owned(), |code| format!("code {code}"))
}

fn describe(error: &Error) -> String {
    match &*error.kind {
        // Its own text is a dump of the whole topology.
        ErrorKind::ServerSelection { .. } => "no server answers".to_owned(),
        other => other.to_string(),
    }
}
