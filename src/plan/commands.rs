//! Which way each command goes, by name.

use super::{Forward, Plan, Planner, WriteKind, and};
use crate::error::{Code, Error, Result};
use crate::routing::{Namespace, ShardId, ShardSet, TEMPORARY_PREFIX, not_temporary};
use crate::wire::{Doc, DocBuf};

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
            "count" => self.count(),
            "distinct" => self.distinct(),
            "explain" => self.explain(),
            "bulkWrite" => self.bulk_write(),
            "mapReduce" | "mapreduce" => self.map_reduce(),
            "create" => self.create(),
            "drop" => self.drop(),
            "dropDatabase" => self.drop_database(),
            "createIndexes" | "dropIndexes" | "deleteIndexes" | "collMod" => self.alter(),
            "renameCollection" => self.on_one_shard(&[self.full_name(name)?, self.full_name("to")?], true),
            "cloneCollectionAsCapped" => {
                let copy = Namespace::new(
                    self.command.database,
                    self.command.body.str("toCollection").unwrap_or_default(),
                );
                self.on_one_shard(&[self.namespace()?, copy], true)
            }
            "dataSize" | "datasize" | "splitVector" => self.on_one_shard(&[self.full_name(name)?], false),
            "filemd5" => {
                let chunks = format!("{}.chunks", self.command.body.str("root").unwrap_or("fs"));
                self.on_one_shard(&[Namespace::new(self.command.database, &chunks)], false)
            }
            // A sharded collection always exists, with its indexes, on its database's primary shard.
            "listCollections" | "listIndexes" => {
                let namespace =
                    self.command.namespace().unwrap_or_else(|| Namespace::new(self.command.database, "$cmd"));
                self.locate(&namespace)?;
                let body = (name == "listCollections").then(|| self.hiding_temporaries()).transpose()?;
                Ok(Plan::Forward(Forward {
                    body,
                    ..self.forward(self.table.primary(self.command.database), false)
                }))
            }
            "listDatabases" => Ok(Plan::ListDatabases(self.every_shard())),
            "dbStats" | "dbstats" | "dbHash" | "dbhash" => self.on_whole_database(),
            "collStats" | "collstats" | "validate" => self.on_one_shard(&[self.namespace()?], false),
            "fsync"
            | "fsyncUnlock"
            | "setParameter"
            | "setDefaultRWConcern"
            | "setFeatureCompatibilityVersion"
            | "setUserWriteBlockMode"
            | "configureFailPoint" => Ok(Plan::Broadcast(self.every_shard())),
            "addShard" | "addshard" | "listShards" | "listshards" | "enableSharding" | "enablesharding"
            | "shardCollection" | "shardcollection" | "split" | "moveChunk" | "movechunk"
            | "balancerStart" | "balancerStop" | "balancerStatus" | "flushRouterConfig"
            | "flushrouterconfig" => Ok(Plan::Admin),
            _ => refusal(name).map_or_else(|| self.other(), Err),
        }
    }

    /// For a command that mongod must see all the data of.
    pub(super) fn on_one_shard(&mut self, namespaces: &[Namespace], writes: bool) -> Result<Plan<'a>> {
        let shard = self.common_shard(namespaces)?;
        Ok(Plan::Forward(self.forward(shard, writes)))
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

    /// A command that we don't know may write, and its first value may name a collection.
    fn other(&mut self) -> Result<Plan<'a>> {
        let database = self.command.database;
        let full = self.command.subject.as_str().and_then(|name| Namespace::parse(name).ok());
        let sharded = full.filter(|full| self.table.collection(full).is_some());
        let namespace =
            sharded.or(self.command.namespace()).unwrap_or_else(|| Namespace::new(database, "$cmd"));
        self.on_one_shard(&[namespace], true)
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

    fn full_name(&self, field: &str) -> Result<Namespace> {
        Namespace::parse(self.command.body.str(field).unwrap_or_default())
    }

    pub(super) fn every_shard(&mut self) -> ShardSet {
        let shards = self.table.shard_ids();
        self.uses(&shards);
        shards
    }
}

/// Commands that a shard would answer for itself alone, or that would act on a shared connection.
fn refusal(name: &str) -> Option<Error> {
    let (code, cause) = match name {
        "saslStart" | "saslContinue" | "authenticate" => (
            Code::AUTHENTICATION_FAILED,
            "shardgate doesn't authenticate clients; leave the credentials out of the URI",
        ),
        "shutdown" | "applyOps" | "appendOplogNote" | "top" | "cleanupOrphaned" => {
            (Code::COMMAND_NOT_FOUND, "it concerns one server; connect to that server to run it")
        }
        _ if name.starts_with("replSet") => {
            (Code::COMMAND_NOT_FOUND, "it concerns one replica set; connect to that set to run it")
        }
        _ if name.starts_with('_') => (Code::COMMAND_NOT_FOUND, "it is internal to MongoDB's servers"),
        "removeShard"
        | "removeshard"
        | "movePrimary"
        | "moveprimary"
        | "moveRange"
        | "moveCollection"
        | "mergeChunks"
        | "mergeAllChunksOnShard"
        | "clearJumboFlag"
        | "reshardCollection"
        | "abortReshardCollection"
        | "commitReshardCollection"
        | "unshardCollection"
        | "refineCollectionShardKey"
        | "addShardToZone"
        | "removeShardFromZone"
        | "updateZoneKeyRange"
        | "balancerCollectionStatus"
        | "configureCollectionBalancing"
        | "setAllowMigrations"
        | "checkMetadataConsistency"
        | "getShardVersion"
        | "getShardMap" => (
            Code::NOT_SUPPORTED,
            "shardgate doesn't implement it; chunks are placed with split and moveChunk",
        ),
        _ => return None,
    };
    Some(Error::new(code, format!("{name} is not supported: {cause}")))
}
