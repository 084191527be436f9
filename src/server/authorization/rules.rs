//! What a user must be allowed before the proxy does something for it under its own account.

use crate::cluster::auth::{Privileges, Resource, User};
use crate::core::command::Command;
use crate::core::error::{Code, Error, Result};
use crate::core::plan::{JOB_OPERATION, references};
use crate::core::routing::{Namespace, Table};

pub struct Rules<'a> {
    pub user: &'a User,
    pub privileges: &'a Privileges,
    pub command: &'a Command<'a>,
}

impl Rules<'_> {
    /// The sharding commands, with the actions that mongos asks for.
    pub fn sharding(&self) -> Result<()> {
        let (command, config) = (self.command, |name| Namespace::new("config", name));
        // A full name, a database's, or else all of them.
        let subject = &Namespace::of_database(command.subject.as_str().unwrap_or_default());
        let everything = &Namespace::everything();
        match command.name {
            "addShard" | "addshard" => self.on_cluster("addShard"),
            "listShards" | "listshards" | "listMoves" | "clusterStatus" => self.on_cluster("listShards"),
            "listDirectClients" => self.on_cluster("inprog"),
            "removeShard"
            | "removeshard"
            | "startShardDraining"
            | "stopShardDraining"
            | "shardDrainingStatus"
            | "commitShardRemoval" => self.on_cluster("removeShard"),
            "addShardToZone" | "removeShardFromZone" => {
                self.on_cluster("enableSharding").or_else(|_| self.on("update", &config("shards")))
            }
            "updateZoneKeyRange" => self.on_cluster("enableSharding").or_else(|_| {
                self.on("find", &config("shards")).and(self.on("find update remove", &config("tags")))
            }),
            "enableSharding"
            | "enablesharding"
            | "shardCollection"
            | "shardcollection"
            | "balancerCollectionStatus" => self.on("enableSharding", subject),
            "analyzeShardKey" => {
                self.on("analyzeShardKey", subject).or_else(|_| self.on("enableSharding", subject))
            }
            "adviseShardKey" => self
                .on("find", subject)
                .and(self.on("analyzeShardKey", subject).or_else(|_| self.on("enableSharding", subject))),
            // It shows keys, as the chunks' bounds do.
            "diagnoseCluster" => self.on_cluster("listShards").and(self.on("find", &config("chunks"))),
            "refineCollectionShardKey" | "clearJumboFlag" | "splitVector" => self.on(command.name, subject),
            "reshardCollection"
            | "abortReshardCollection"
            | "commitReshardCollection"
            | "cleanupReshardCollection" => self.on("reshardCollection", subject),
            // Older servers have no actions for these two.
            "unshardCollection" | "abortUnshardCollection" => {
                self.on("unshardCollection", subject).or_else(|_| self.on("reshardCollection", subject))
            }
            "moveCollection" | "abortMoveCollection" => {
                self.on("moveCollection", subject).or_else(|_| self.on("reshardCollection", subject))
            }
            "split" | "mergeChunks" | "mergeAllChunksOnShard" => self.on("splitChunk", subject),
            "moveChunk"
            | "movechunk"
            | "moveRange"
            | "movePrimary"
            | "moveprimary"
            | "setAllowMigrations"
            | "setAllowDirectClients"
            | "configureCollectionBalancing"
            | "checkCluster" => self.on("moveChunk", subject),
            // Older servers have no action for it.
            "checkMetadataConsistency" => {
                let scope =
                    &crate::insight::check::metadata::scope(command).unwrap_or_else(Namespace::everything);
                self.on_cluster(command.name)
                    .or_else(|_| self.on(command.name, scope))
                    .or_else(|_| self.on("moveChunk", scope))
            }
            "cancelMove" | "resumeDelete" => self.on("moveChunk", everything),
            "listSavedDocuments" => self.on("find", subject),
            "discardSavedDocuments" => self.on("moveChunk remove", subject),
            "repairCluster" => self.on("moveChunk find insert remove", subject),
            "cleanupOrphaned" => self.on_cluster("cleanupOrphaned"),
            "killOp" if command.body.str("op").is_some_and(|op| op.starts_with(JOB_OPERATION)) => {
                self.on_cluster("killop")
            }
            "balancerStart" | "balancerStop" => self.on("update", &config("settings")),
            "balancerStatus" => self.on("find", &config("settings")),
            "update" => self.on("update", &config("collections")),
            "flushRouterConfig" | "flushrouterconfig" => self.on_cluster("flushRouterConfig"),
            _ => self.on_cluster("anyAction"),
        }
    }

    /// A change of a collection, a view or a database that runs as a job.
    pub fn definition(&self, namespace: &Namespace) -> Result<()> {
        match self.command.name {
            "create" => self.on("createCollection", namespace),
            "drop" => self.on("dropCollection", namespace),
            "dropDatabase" => self.on("dropDatabase", &Namespace::of_database(namespace.database())),
            "createIndexes" => self.on("createIndex", namespace),
            "dropIndexes" | "deleteIndexes" => self.on("dropIndex", namespace),
            "collMod" => self.on("collMod", namespace),
            "renameCollection" => self.rename(namespace),
            _ => self.on_cluster("anyAction"),
        }
    }

    /// A rename mustn't let a user read what it couldn't before.
    fn rename(&self, from: &Namespace) -> Result<()> {
        let to = &Namespace::of_database(self.command.body.str("to").unwrap_or_default());
        if self.command.body.flag("dropTarget") {
            self.on("dropCollection", to)?;
        }
        let may = |action, namespace| self.privileges.allow_on(action, namespace);
        let database = Namespace::of_database(from.database());
        if may("renameCollectionSameDB", &database) && (may("find", from) || !may("find", to)) {
            return Ok(());
        }
        self.on("find dropCollection", from).and(self.on("insert createIndex", to))
    }

    /// A command on `config`, which the catalog answers.
    pub fn catalog(&self) -> Result<()> {
        let (body, database) = (self.command.body, Namespace::of_database("config"));
        let namespace = &self.command.namespace().unwrap_or_else(|| database.clone());
        let upserts =
            || Ok::<_, Error>(self.command.documents("updates")?.iter().any(|update| update.flag("upsert")));
        match self.command.name {
            "find" | "count" | "distinct" => self.on("find", namespace),
            "aggregate" => {
                self.on("find", namespace)?;
                references(body.array("pipeline").docs(), "config")?
                    .all()
                    .try_for_each(|joined| self.on("find", joined))
            }
            "listIndexes" => self.on("listIndexes", namespace),
            "listCollections" => self.on("listCollections", &database),
            "insert" => self.on("insert", namespace),
            "update" => self.on(if upserts()? { "update insert" } else { "update" }, namespace),
            "delete" => self.on("remove", namespace),
            "findAndModify" | "findandmodify" => self.on("find insert update remove", namespace),
            _ => self.on("find insert update remove", &database),
        }
    }

    /// Shards get a view's pipeline in place of its name, and so can't check the right to the view.
    pub fn views(&self, table: &Table) -> Result<()> {
        let command = self.command;
        let body = command.subject.as_doc().filter(|_| command.name == "explain").unwrap_or(command.body);
        let subject = body.first().and_then(|first| first.value.as_str());
        let mut named = references(body.array("pipeline").docs(), command.database)?.read;
        named.extend(subject.map(|name| Namespace::new(command.database, name)));
        named.iter().filter(|name| table.view(name).is_some()).try_for_each(|view| self.on("find", view))
    }

    /// The shard that writes checks this too, but only after we have made temporary collections there.
    pub fn output(&self) -> Result<()> {
        let written = references(self.command.body.array("pipeline").docs(), self.command.database)?.written;
        written.map_or(Ok(()), |name| self.on("update", &name).or_else(|_| self.on("insert", &name)))
    }

    pub fn on_cluster(&self, action: &str) -> Result<()> {
        match self.privileges.allow(action, Resource::Cluster) {
            true => Ok(()),
            false => Err(self.refusal(action, "the cluster")),
        }
    }

    /// All of `actions`.
    pub fn on(&self, actions: &str, namespace: &Namespace) -> Result<()> {
        match actions.split(' ').find(|action| !self.privileges.allow_on(action, namespace)) {
            None => Ok(()),
            Some(action) if namespace.as_str().is_empty() => Err(self.refusal(action, "every database")),
            Some(action) => Err(self.refusal(action, namespace.as_str())),
        }
    }

    fn refusal(&self, action: &str, place: &str) -> Error {
        let (Command { name, database, .. }, user) = (self.command, self.user);
        Error::new(
            Code::UNAUTHORIZED,
            format!(
                "not authorized on {database} to execute command {name}: {}@{} needs the action {action} on {place}",
                user.name, user.database
            ),
        )
    }
}
