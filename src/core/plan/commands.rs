//! Which way each command goes, by name.

use super::rare::is_among;
use super::{Forward, Plan, Planner, WriteKind, and};
use crate::core::error::{Error, Result};
use crate::core::routing::{Namespace, ShardId, ShardSet, TEMPORARY_PREFIX, not_temporary};
use crate::core::wire::{Doc, DocBuf};

const SHARDING_COMMANDS: &str = "addShard addshard listShards listshards removeShard removeshard startShardDraining \
    stopShardDraining shardDrainingStatus commitShardRemoval enableSharding enablesharding shardCollection \
    shardcollection refineCollectionShardKey reshardCollection abortReshardCollection unshardCollection \
    abortUnshardCollection moveCollection abortMoveCollection movePrimary moveprimary split mergeChunks \
    mergeAllChunksOnShard clearJumboFlag moveChunk movechunk moveRange cleanupOrphaned addShardToZone \
    removeShardFromZone updateZoneKeyRange balancerStart balancerStop balancerStatus balancerCollectionStatus \
    configureCollectionBalancing setAllowMigrations flushRouterConfig flushrouterconfig listMoves cancelMove \
    commitReshardCollection cleanupReshardCollection resumeDelete checkCluster clusterStatus listDirectClients \
    adviseShardKey diagnoseCluster listSavedDocuments discardSavedDocuments repairCluster setAllowDirectClients \
    checkMetadataConsistency";

impl<'a> Planner<'a, '_> {
    pub(super) fn command(&mut self) -> Result<Plan<'a>> {
        let name = self.command.name;
        if let Some(plan) = self.config()? {
            return Ok(plan);
        }
        match name {
            "find" => self.find(),
            "insert" => self.write(WriteKind::Insert),
            "update" => self.write(WriteKind::Update),
            "delete" => self.write(WriteKind::Delete),
            "findAndModify" | "findandmodify" => self.write(WriteKind::FindAndModify),
            "aggregate" if self.command.body.flag("explain") => self.explain_pipeline(),
            "aggregate" => self.aggregate(),
            "analyzeShardKey" => Ok(Plan::AnalyzeKey),
            "count" => self.count(),
            "distinct" => self.distinct(),
            "explain" => self.explain(),
            "bulkWrite" => self.bulk_write(),
            "mapReduce" | "mapreduce" => self.map_reduce(),
            "create" => self.create(),
            "drop" => self.drop(),
            "dropDatabase" => self.drop_database(),
            "createIndexes" | "dropIndexes" | "deleteIndexes" | "collMod" => self.alter(),
            "renameCollection" => self.rename(),
            "convertToCapped" => self.convert_to_capped(),
            "cloneCollectionAsCapped" => {
                let copy = Namespace::new(
                    self.command.database,
                    self.command.body.str("toCollection").unwrap_or_default(),
                );
                self.on_one_shard(&[self.namespace()?, copy], true)
            }
            "dataSize" | "datasize" => self.data_size(&self.full_name(name)?),
            "splitVector"
                if self
                    .table
                    .collection(&self.full_name(name)?)
                    .is_some_and(|own| !own.record.unsplittable) =>
            {
                Ok(Plan::Admin)
            }
            "splitVector" | "checkShardingIndex" => self.on_one_shard(&[self.full_name(name)?], false),
            "filemd5" => {
                let chunks = format!("{}.chunks", self.command.body.str("root").unwrap_or("fs"));
                let chunks = Namespace::new(self.command.database, &chunks);
                match self.table.collection(&chunks) {
                    Some(_) => Ok(Plan::FileDigest(chunks)),
                    None => self.on_one_shard(&[chunks], false),
                }
            }
            // A sharded collection always exists, with its indexes, on its database's primary shard.
            "listCollections" | "listIndexes" | "reIndex" => {
                let namespace =
                    self.command.namespace().unwrap_or_else(|| Namespace::new(self.command.database, "$cmd"));
                self.locate(&namespace)?;
                let body = (name == "listCollections").then(|| self.hiding_temporaries()).transpose()?;
                Ok(Plan::Forward(Forward {
                    body,
                    ..self.forward(self.table.primary(self.command.database), false)
                }))
            }
            "listDatabases" => self.list_databases(),
            "dbStats" | "dbstats" => self.database_stats(),
            "dbHash" | "dbhash" => self.on_whole_database(),
            "collStats" | "collstats" => self.collection_stats(),
            "validate" => self.validate(),
            _ if is_among(SHARDING_COMMANDS, name) => Ok(Plan::Admin),
            _ => self.rare_command(),
        }
    }

    /// For a command that mongod must see all the data of.
    pub(super) fn on_one_shard(&mut self, namespaces: &[Namespace], writes: bool) -> Result<Plan<'a>> {
        let shard = self.common_shard(namespaces)?;
        // It might replace the collection, which the catalog knows by its UUID.
        if let Some(placed) =
            namespaces.last().and_then(|written| self.table.collection(written)).filter(|_| writes)
        {
            return Err(self.away_from_primary(self.command.name, placed.namespace()));
        }
        Ok(Plan::Forward(self.forward(shard, writes)))
    }

    pub(super) fn away_from_primary(&self, what: &str, namespace: &Namespace) -> Error {
        let primary = self.table.shard_name(self.table.primary(namespace.database()));
        Error::unsupported(format!(
            "{what} can't write to {namespace}, which is being moved or is away from its database's primary shard; \
             try again once moveCollection has brought it to {primary}"
        ))
    }

    pub(super) fn common_shard(&mut self, namespaces: &[Namespace]) -> Result<ShardId> {
        let shards =
            namespaces.iter().map(|namespace| self.whole(namespace)).collect::<Result<ShardSet>>()?;
        shards.only().ok_or_else(|| {
            Error::unsupported(format!(
                "{} is not supported across shards, and {namespaces:?} are on several; use databases of one shard",
                self.command.name
            ))
        })
    }

    /// mongod looks up a plain name without a scan, so such a filter stays as it is.
    fn hiding_temporaries(&self) -> Result<DocBuf> {
        let filter = self.option("filter")?.unwrap_or(Doc::EMPTY);
        let is_named = filter.str("name").is_some_and(|name| !name.starts_with(TEMPORARY_PREFIX));
        let filter =
            if is_named { filter.to_buf() } else { and(filter, raw! { "name" => not_temporary() }.doc()) };
        Ok(self.command.body.with("filter", filter))
    }

    fn on_whole_database(&mut self) -> Result<Plan<'a>> {
        let mut namespaces = vec![Namespace::of_database(self.command.database)];
        namespaces.extend(
            self.table.collections_in(self.command.database).map(|collection| collection.namespace().clone()),
        );
        self.on_one_shard(&namespaces, false)
    }

    fn map_reduce(&mut self) -> Result<Plan<'a>> {
        let (out, database) = (self.command.body.get("out"), self.command.database);
        let output = match out.and_then(|out| out.as_doc()) {
            Some(out) => {
                let name = ["replace", "merge", "reduce"].iter().find_map(|action| out.str(action));
                name.map(|name| Namespace::new(out.str("db").unwrap_or(database), name))
            }
            None => out.and_then(|out| out.as_str()).map(|name| Namespace::new(database, name)),
        };
        let writes = output.is_some();
        self.on_one_shard(&[self.namespace()?].into_iter().chain(output).collect::<Vec<_>>(), writes)
    }

    pub(super) fn full_name(&self, field: &str) -> Result<Namespace> {
        Namespace::parse(self.command.body.str(field).unwrap_or_default())
    }

    pub(super) fn every_shard(&mut self) -> ShardSet {
        let shards = self.table.shard_ids();
        self.uses(&shards);
        shards
    }
}
