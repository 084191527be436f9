//! Commands for operators, and those that we don't know.

use super::{Plan, Planner, Summary};
use crate::core::command::Command;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Namespace, OWN_DATABASE};

/// About the server, or about users, which the oldest shard keeps. Their subject is no collection.
const FOR_OLDEST_SHARD: &str = "buildInfo buildinfo connPoolStats connectionStatus features getCmdLineOpts \
    getClusterParameter getDefaultRWConcern getDiagnosticData getLog getParameter hostInfo listCommands lockInfo \
    startSession usersInfo rolesInfo";

const CHANGING_USERS: &str = "createUser updateUser dropUser dropAllUsersFromDatabase grantRolesToUser \
    revokeRolesFromUser createRole updateRole dropRole dropAllRolesFromDatabase grantRolesToRole \
    revokeRolesFromRole grantPrivilegesToRole revokePrivilegesFromRole _mergeAuthzCollections";

/// Settings that must be the same wherever the data is.
const FOR_EVERY_SHARD: &str = "autoCompact configureFailPoint fsync fsyncUnlock invalidateUserCache logRotate removeQuerySettings \
    rotateCertificates setClusterParameter setDefaultRWConcern setFeatureCompatibilityVersion setParameter \
    setProfilingFilterGlobally setQuerySettings";

const FOR_EVERY_COPY: &str = "compact planCacheClear planCacheClearFilters planCacheListFilters planCacheSetFilter setIndexCommitQuorum";

const FOR_ONE_SERVER: &str = "shutdown applyOps appendOplogNote top connPoolSync dbCheck \
    dropConnections listDatabasesForAllTenants rotateFTDC startRecordingTraffic stopRecordingTraffic \
    validateDBMetadata";

const BETWEEN_SERVERS: &str = "autoSplitVector clusterAbortTransaction clusterAggregate clusterBulkWrite \
    clusterCommitTransaction clusterCount clusterDelete clusterFind clusterGetMore clusterInsert clusterUpdate \
    coordinateCommitTransaction prepareTransaction internalRenameIfOptionsAndIndexesMatch getDatabaseVersion \
    shardingState splitChunk transitionToShardedCluster voteAbortIndexBuild voteCommitIndexBuild abortShardSplit \
    commitShardSplit forgetShardSplit donorAbortMigration donorForgetMigration donorStartMigration \
    recipientForgetMigration recipientSyncData recipientVoteImportedFiles getChangeStreamState setChangeStreamState";

const NOT_IMPLEMENTED: &str = "changePrimary getShardVersion getShardMap configureQueryAnalyzer";

impl<'a> Planner<'a, '_> {
    pub(super) fn rare_command(&mut self) -> Result<Plan<'a>> {
        let name = self.command.name;
        if let Some((code, cause)) = refusal(self.command) {
            return Err(Error::new(code, format!("{name} is not supported: {cause}")));
        }
        match name {
            "currentOp" => self.current_op(),
            "killOp" => self.kill_op(),
            "profile" => self.profile(),
            _ if is_among(CHANGING_USERS, name) => {
                self.locate(&Namespace::new("admin", "system.users"))?;
                Ok(Plan::ChangeUsers(self.forward(self.table.default_shard(), true)))
            }
            _ if is_among(FOR_OLDEST_SHARD, name) => {
                Ok(Plan::Forward(self.forward(self.table.default_shard(), false)))
            }
            _ if is_among(FOR_EVERY_SHARD, name) => Ok(Plan::Broadcast(self.every_shard())),
            _ if is_among(FOR_EVERY_COPY, name) => self.on_every_copy(Summary::ByShard),
            _ => self.unknown(),
        }
    }

    /// It may write, and any of its strings may name a collection. Without a name as its subject,
    /// it may be about the whole database.
    fn unknown(&mut self) -> Result<Plan<'a>> {
        let Command { name, database, body, .. } = *self.command;
        let subject = self.command.namespace();
        if subject.is_none() && self.table.collections_in(database).next().is_some() {
            return Err(Error::new(
                Code::COMMAND_NOT_FOUND,
                format!(
                    "no such command: '{name}'; on a database with sharded collections, shardgate runs only those it knows"
                ),
            ));
        }
        let options = body.iter().filter(|field| !matches!(field.name, b"$db" | b"comment"));
        let texts = options.filter_map(|field| field.value.as_str());
        let named = texts
            .flat_map(|text| [Some(Namespace::new(database, text)), Namespace::parse(text).ok()])
            .flatten();
        let is_guarded =
            |named: &Namespace| named.database() == OWN_DATABASE || self.table.collection(named).is_some();
        let mut namespaces: Vec<Namespace> = named.filter(is_guarded).collect();
        namespaces.push(subject.unwrap_or_else(|| Namespace::new(database, "$cmd")));
        self.on_one_shard(&namespaces, true)
    }
}

/// Commands that a shard would answer for itself alone, that would act on a shared connection, or
/// that would cut the proxies off from the shards.
fn refusal(command: &Command) -> Option<(Code, &'static str)> {
    Some(match command.name {
        "fsync" if command.body.flag("lock") => (
            Code::NOT_SUPPORTED,
            "a locked primary can't renew the proxies' leases; connect to a secondary and lock that",
        ),
        "setUserWriteBlockMode" => (
            Code::NOT_SUPPORTED,
            "it would also block the writes by which proxies keep their leases; stop the proxies instead",
        ),
        // mongorestore restores users with it.
        "_mergeAuthzCollections" => return None,
        name if is_among(FOR_ONE_SERVER, name) => {
            (Code::COMMAND_NOT_FOUND, "it concerns one server; connect to that server to run it")
        }
        name if name.starts_with("replSet") => {
            (Code::COMMAND_NOT_FOUND, "it concerns one replica set; connect to that set to run it")
        }
        name if name.starts_with('_') || is_among(BETWEEN_SERVERS, name) => {
            (Code::COMMAND_NOT_FOUND, "it is internal to MongoDB's servers")
        }
        name if is_among(NOT_IMPLEMENTED, name) => (
            Code::NOT_SUPPORTED,
            "shardgate doesn't implement it; `shardgate status` and `shardgate check` show the cluster",
        ),
        _ => return None,
    })
}

pub fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}
