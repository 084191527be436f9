//! The command table: every command that the proxy knows, with its aliases and properties.
//!
//! To add a command, add a row here. The routes `Planned`, `Admin` and `Proxy` also need a handler, in
//! `plan::commands`, in `server::admin`, or in the frontend or router. The other routes need nothing more.

use super::declare::commands;
use super::privilege::Privilege::{self, Both, Cluster, Either, FindJoined, On, Rename, UpdateOrUpsert};
use super::privilege::Scope::{Checked, Config, ConfigDatabase, EveryDatabase, Subject, SubjectDatabase};
use super::spec::ConfigUse::{Lists, Reads, Writes};
use super::spec::TransactionRole::{Ends, Ignores};
use super::spec::{CommandRoute, Retry, Spec};
use crate::core::wire::Doc;

const PLANNED: Spec = Spec::new(CommandRoute::Planned);
const PROXY: Spec = Spec::new(CommandRoute::Proxy);
const SESSIONS: Spec = Spec::new(CommandRoute::Sessions).transaction(Ignores);
const PRIMARY_SHARD: Spec = Spec::new(CommandRoute::PrimaryShard);
const OLDEST_SHARD: Spec = Spec::new(CommandRoute::OldestShard);
const ANY_SHARD: Spec = Spec::new(CommandRoute::AnyShard);
const USERS: Spec = Spec::new(CommandRoute::Users);
const EVERY_SHARD: Spec = Spec::new(CommandRoute::EveryShard);
const EVERY_COPY: Spec = Spec::new(CommandRoute::EveryCopy);
const ENDS_TRANSACTION: Spec = PROXY.transaction(Ends).retry(Retry::Alone).frees();

const fn admin(privilege: Privilege) -> Spec {
    Spec::new(CommandRoute::Admin).needs(privilege)
}

const fn not_on_router(reason: &'static str) -> Spec {
    Spec::new(CommandRoute::NotOnRouter(reason))
}

const fn unsupported(reason: &'static str) -> Spec {
    Spec::new(CommandRoute::Unsupported(reason))
}

const FIND: Privilege = On("find", Subject);
const ENABLE_SHARDING: Privilege = On("enableSharding", Subject);
const MOVE_CHUNK: Privilege = On("moveChunk", Subject);
const SPLIT_CHUNK: Privilege = On("splitChunk", Subject);
const RESHARD: Privilege = On("reshardCollection", Subject);
const ANALYZE_KEY: Privilege = Either(&On("analyzeShardKey", Subject), &ENABLE_SHARDING);
const ASSIGN_ZONE: Privilege = Either(&Cluster("enableSharding"), &On("update", Config("shards")));
const SET_ZONE_RANGE: Privilege = Either(
    &Cluster("enableSharding"),
    &Both(&On("find", Config("shards")), &On("find update remove", Config("tags"))),
);
// Older servers don't have the first action of these three, so each accepts an older action too.
const UNSHARD: Privilege = Either(&On("unshardCollection", Subject), &RESHARD);
const MOVE_COLLECTION: Privilege = Either(&On("moveCollection", Subject), &RESHARD);
const CHECK_METADATA: Privilege = Either(
    &Cluster("checkMetadataConsistency"),
    &Either(&On("checkMetadataConsistency", Checked), &On("moveChunk", Checked)),
);

commands! {
    // Reads and writes come first, since the lookup may try the names in order.
    Find ["find"] => PLANNED.query().label("find").on_config(Reads, FIND);
    Insert ["insert"] => PLANNED.batch("documents").label("insert").on_config(Writes, On("insert", Subject));
    /// An update of `config.collections` sets `noBalance`, and goes to the admin module.
    Update ["update"] => PLANNED.batch("updates").label("update").on_config(Writes, UpdateOrUpsert)
        .needs(On("update", Config("collections"))).any_database();
    GetMore ["getMore"] => PROXY.retry(Retry::Resume).label("getMore");
    Aggregate ["aggregate"] => PLANNED.query().label("aggregate").on_config(Reads, Both(&FIND, &FindJoined));
    Delete ["delete"] => PLANNED.batch("deletes").label("delete").on_config(Writes, On("remove", Subject));
    FindAndModify ["findAndModify", "findandmodify"] =>
        PLANNED.label("findAndModify").on_config(Writes, On("find insert update remove", Subject));
    Count ["count"] => PLANNED.query().label("count").on_config(Reads, FIND);
    Distinct ["distinct"] => PLANNED.query().label("distinct").on_config(Reads, FIND);
    BulkWrite ["bulkWrite"] => PLANNED.batch("ops").label("bulkWrite");
    Explain ["explain"] => PLANNED;
    MapReduce ["mapReduce", "mapreduce"] => PLANNED;
    FileMd5 ["filemd5"] => PLANNED;

    // Transactions, cursors and sessions.
    CommitTransaction ["commitTransaction"] => ENDS_TRANSACTION.label("commitTransaction");
    AbortTransaction ["abortTransaction"] => ENDS_TRANSACTION.label("abortTransaction");
    KillCursors ["killCursors"] => PROXY.transaction(Ignores).frees();
    StartSession ["startSession"] => OLDEST_SHARD;
    RefreshSessions ["refreshSessions"] => SESSIONS;
    EndSessions ["endSessions"] => SESSIONS;
    KillSessions ["killSessions"] => SESSIONS;
    KillAllSessions ["killAllSessions"] => SESSIONS.needs(Cluster("killAnySession"));
    KillAllSessionsByPattern ["killAllSessionsByPattern"] => SESSIONS.needs(Cluster("killAnySession"));

    // The connection and the proxy itself.
    Hello ["hello"] => PROXY.op_query();
    IsMaster ["isMaster", "ismaster"] => PROXY.op_query();
    Ping ["ping"] => PROXY;
    SaslStart ["saslStart"] => PROXY.op_query();
    SaslContinue ["saslContinue"] => PROXY.op_query();
    Authenticate ["authenticate"] => PROXY.op_query();
    Logout ["logout"] => PROXY;
    ServerStatus ["serverStatus"] => PROXY.needs(Cluster("serverStatus"));
    IsDbGrid ["isdbgrid"] => PROXY;
    WhatsMyUri ["whatsmyuri"] => PROXY;

    // Collections, indexes and views. The privileges apply when the change runs as a job.
    Create ["create"] => PLANNED.defines().needs(On("createCollection", Subject));
    Drop ["drop"] => PLANNED.defines().needs(On("dropCollection", Subject));
    DropDatabase ["dropDatabase"] => PLANNED.defines().needs(On("dropDatabase", SubjectDatabase));
    CreateIndexes ["createIndexes"] => PLANNED.defines().needs(On("createIndex", Subject));
    DropIndexes ["dropIndexes", "deleteIndexes"] => PLANNED.defines().needs(On("dropIndex", Subject));
    CollMod ["collMod"] => PLANNED.defines().needs(On("collMod", Subject));
    RenameCollection ["renameCollection"] => PLANNED.needs(Rename);
    ConvertToCapped ["convertToCapped"] => PLANNED.defines();
    CloneCollectionAsCapped ["cloneCollectionAsCapped"] => PLANNED.defines();
    ListCollections ["listCollections"] =>
        PRIMARY_SHARD.on_config(Lists, On("listCollections", ConfigDatabase));
    ListIndexes ["listIndexes"] => PRIMARY_SHARD.on_config(Reads, On("listIndexes", Subject));
    ReIndex ["reIndex"] => PRIMARY_SHARD;
    Compact ["compact"] => EVERY_COPY;
    PlanCacheClear ["planCacheClear"] => EVERY_COPY;
    PlanCacheClearFilters ["planCacheClearFilters"] => EVERY_COPY;
    PlanCacheListFilters ["planCacheListFilters"] => EVERY_COPY;
    PlanCacheSetFilter ["planCacheSetFilter"] => EVERY_COPY;
    SetIndexCommitQuorum ["setIndexCommitQuorum"] => EVERY_COPY;

    // Statistics and running operations.
    ListDatabases ["listDatabases"] => PLANNED;
    DbStats ["dbStats", "dbstats"] => PLANNED;
    DbHash ["dbHash", "dbhash"] => PLANNED;
    CollStats ["collStats", "collstats"] => PLANNED;
    DataSize ["dataSize", "datasize"] => PLANNED;
    Validate ["validate"] => PLANNED;
    CheckShardingIndex ["checkShardingIndex"] => PLANNED;
    Profile ["profile"] => PLANNED;
    CurrentOp ["currentOp"] => PLANNED.frees();
    /// If it names a job, it goes to the admin module.
    KillOp ["killOp"] => PLANNED.frees().needs(Cluster("killop"));

    // Shards and zones. Where mongos has a sharding command too, it needs the same actions here.
    AddShard ["addShard", "addshard"] => admin(Cluster("addShard")).dry_run();
    ListShards ["listShards", "listshards"] => admin(Cluster("listShards"));
    RemoveShard ["removeShard", "removeshard"] => admin(Cluster("removeShard")).dry_run();
    StartShardDraining ["startShardDraining"] => admin(Cluster("removeShard"));
    StopShardDraining ["stopShardDraining"] => admin(Cluster("removeShard"));
    ShardDrainingStatus ["shardDrainingStatus"] => admin(Cluster("removeShard"));
    CommitShardRemoval ["commitShardRemoval"] => admin(Cluster("removeShard"));
    AddShardToZone ["addShardToZone"] => admin(ASSIGN_ZONE);
    MoveCatalog ["moveCatalog"] => admin(Cluster("removeShard"));
    RemoveShardFromZone ["removeShardFromZone"] => admin(ASSIGN_ZONE);
    UpdateZoneKeyRange ["updateZoneKeyRange"] => admin(SET_ZONE_RANGE);

    // Shard keys, and the placement of whole collections.
    EnableSharding ["enableSharding", "enablesharding"] => admin(ENABLE_SHARDING);
    ShardCollection ["shardCollection", "shardcollection"] => admin(ENABLE_SHARDING).dry_run();
    RefineCollectionShardKey ["refineCollectionShardKey"] => admin(On("refineCollectionShardKey", Subject));
    ReshardCollection ["reshardCollection"] => admin(RESHARD).dry_run();
    AbortReshardCollection ["abortReshardCollection"] => admin(RESHARD);
    CommitReshardCollection ["commitReshardCollection"] => admin(RESHARD);
    CleanupReshardCollection ["cleanupReshardCollection"] => admin(RESHARD);
    UndoReshardCollection ["undoReshardCollection"] => admin(RESHARD);
    ReleaseOldLayout ["releaseOldLayout"] => admin(RESHARD);
    UnshardCollection ["unshardCollection"] => admin(UNSHARD).dry_run();
    AbortUnshardCollection ["abortUnshardCollection"] => admin(UNSHARD);
    MoveCollection ["moveCollection"] => admin(MOVE_COLLECTION).dry_run();
    AbortMoveCollection ["abortMoveCollection"] => admin(MOVE_COLLECTION);
    MovePrimary ["movePrimary", "moveprimary"] => admin(MOVE_CHUNK).dry_run();
    AnalyzeShardKey ["analyzeShardKey"] => PLANNED.needs(ANALYZE_KEY);
    AdviseShardKey ["adviseShardKey"] => admin(Both(&FIND, &ANALYZE_KEY));

    // Chunks and moves.
    Split ["split"] => admin(SPLIT_CHUNK);
    /// On a sharded collection, it goes to the admin module.
    SplitVector ["splitVector"] => PLANNED.needs(On("splitVector", Subject)).any_database();
    MergeChunks ["mergeChunks"] => admin(SPLIT_CHUNK);
    MergeAllChunksOnShard ["mergeAllChunksOnShard"] => admin(SPLIT_CHUNK);
    ClearJumboFlag ["clearJumboFlag"] => admin(On("clearJumboFlag", Subject));
    MoveChunk ["moveChunk", "movechunk"] => admin(MOVE_CHUNK).dry_run();
    MoveRange ["moveRange"] => admin(MOVE_CHUNK).dry_run();
    ListMoves ["listMoves"] => admin(Cluster("listShards"));
    CancelMove ["cancelMove"] => admin(On("moveChunk", EveryDatabase));
    ResumeDelete ["resumeDelete"] => admin(On("moveChunk", EveryDatabase));
    CleanupOrphaned ["cleanupOrphaned"] => admin(Cluster("cleanupOrphaned"));
    SetAllowMigrations ["setAllowMigrations"] => admin(MOVE_CHUNK);
    SetColocation ["setColocation"] => admin(ENABLE_SHARDING).dry_run();
    SetUniqueIds ["setUniqueIds"] => admin(ENABLE_SHARDING);
    SetAllowDirectClients ["setAllowDirectClients"] => admin(MOVE_CHUNK);
    ListSavedDocuments ["listSavedDocuments"] => admin(FIND);
    DiscardSavedDocuments ["discardSavedDocuments"] => admin(On("moveChunk remove", Subject));

    // The balancer.
    BalancerStart ["balancerStart"] => admin(On("update", Config("settings"))).dry_run();
    BalancerStop ["balancerStop"] => admin(On("update", Config("settings")));
    BalancerStatus ["balancerStatus"] => admin(On("find", Config("settings")));
    BalancerCollectionStatus ["balancerCollectionStatus"] => admin(ENABLE_SHARDING);
    ConfigureCollectionBalancing ["configureCollectionBalancing"] => admin(MOVE_CHUNK);

    // Backups.
    PickSnapshotTime ["pickSnapshotTime"] => admin(Cluster("appendOplogNote"));
    CreateRestorePoint ["createRestorePoint"] => admin(Cluster("appendOplogNote"));

    // The state of the cluster.
    ClusterStatus ["clusterStatus"] => admin(Cluster("listShards"));
    ListDirectClients ["listDirectClients"] => admin(Cluster("inprog"));
    /// Its findings show shard keys, so it needs the right to read the chunks' bounds.
    DiagnoseCluster ["diagnoseCluster"] => admin(Both(&Cluster("listShards"), &On("find", Config("chunks"))));
    CheckCluster ["checkCluster"] => admin(MOVE_CHUNK);
    RepairCluster ["repairCluster"] => admin(On("moveChunk find insert remove", Subject));
    CheckMetadataConsistency ["checkMetadataConsistency"] => admin(CHECK_METADATA).any_database();
    FlushRouterConfig ["flushRouterConfig", "flushrouterconfig"] => admin(Cluster("flushRouterConfig"));

    // Users and roles.
    UsersInfo ["usersInfo"] => OLDEST_SHARD;
    RolesInfo ["rolesInfo"] => OLDEST_SHARD;
    CreateUser ["createUser"] => USERS;
    UpdateUser ["updateUser"] => USERS;
    DropUser ["dropUser"] => USERS;
    DropAllUsersFromDatabase ["dropAllUsersFromDatabase"] => USERS;
    GrantRolesToUser ["grantRolesToUser"] => USERS;
    RevokeRolesFromUser ["revokeRolesFromUser"] => USERS;
    CreateRole ["createRole"] => USERS;
    UpdateRole ["updateRole"] => USERS;
    DropRole ["dropRole"] => USERS;
    DropAllRolesFromDatabase ["dropAllRolesFromDatabase"] => USERS;
    GrantRolesToRole ["grantRolesToRole"] => USERS;
    RevokeRolesFromRole ["revokeRolesFromRole"] => USERS;
    GrantPrivilegesToRole ["grantPrivilegesToRole"] => USERS;
    RevokePrivilegesFromRole ["revokePrivilegesFromRole"] => USERS;
    /// It is internal to MongoDB, but mongorestore needs it. The privilege applies with the option `drop`.
    MergeAuthzCollections ["_mergeAuthzCollections"] =>
        USERS.needs(On("createUser dropUser grantRole", EveryDatabase));

    // Questions about the server.
    BuildInfo ["buildInfo", "buildinfo"] => ANY_SHARD.op_query();
    ConnectionStatus ["connectionStatus"] => ANY_SHARD;
    Features ["features"] => ANY_SHARD;
    GetCmdLineOpts ["getCmdLineOpts"] => ANY_SHARD;
    GetLog ["getLog"] => ANY_SHARD;
    GetParameter ["getParameter"] => ANY_SHARD;
    HostInfo ["hostInfo"] => ANY_SHARD;
    ListCommands ["listCommands"] => ANY_SHARD;
    ConnPoolStats ["connPoolStats"] => OLDEST_SHARD;
    GetClusterParameter ["getClusterParameter"] => OLDEST_SHARD;
    GetDefaultRwConcern ["getDefaultRWConcern"] => OLDEST_SHARD;
    GetDiagnosticData ["getDiagnosticData"] => OLDEST_SHARD;
    LockInfo ["lockInfo"] => OLDEST_SHARD;

    // Settings and upkeep of the servers.
    AutoCompact ["autoCompact"] => EVERY_SHARD;
    /// The frontend keeps the fail point `failCommand` itself.
    ConfigureFailPoint ["configureFailPoint"] => EVERY_SHARD;
    /// Every shard runs it, unless it asks for a lock.
    Fsync ["fsync"] => PLANNED;
    FsyncUnlock ["fsyncUnlock"] => EVERY_SHARD;
    InvalidateUserCache ["invalidateUserCache"] => EVERY_SHARD;
    LogRotate ["logRotate"] => EVERY_SHARD;
    RemoveQuerySettings ["removeQuerySettings"] => EVERY_SHARD;
    RotateCertificates ["rotateCertificates"] => EVERY_SHARD;
    SetClusterParameter ["setClusterParameter"] => EVERY_SHARD;
    SetDefaultRwConcern ["setDefaultRWConcern"] => EVERY_SHARD;
    SetFeatureCompatibilityVersion ["setFeatureCompatibilityVersion"] => EVERY_SHARD;
    SetParameter ["setParameter"] => EVERY_SHARD;
    SetProfilingFilterGlobally ["setProfilingFilterGlobally"] => EVERY_SHARD;
    SetQuerySettings ["setQuerySettings"] => EVERY_SHARD;

    // Refused commands share one row for each reason, since nothing else tells them apart.
    SetUserWriteBlockMode ["setUserWriteBlockMode"] => unsupported(
        "it would also block the writes by which proxies keep their leases; stop the proxies instead"
    );
    NotImplemented ["changePrimary", "getShardVersion", "getShardMap", "configureQueryAnalyzer"] =>
        unsupported("shardgate doesn't implement it; `shardgate status` and `shardgate check` show the cluster");
    ForOneServer [
        "shutdown", "applyOps", "appendOplogNote", "top", "connPoolSync", "dbCheck", "dropConnections",
        "listDatabasesForAllTenants", "rotateFTDC", "startRecordingTraffic", "stopRecordingTraffic",
        "validateDBMetadata"
    ] => not_on_router("it concerns one server; connect to that server to run it");
    /// Every name that starts with `replSet` has this id.
    ForOneReplicaSet [] => not_on_router("it concerns one replica set; connect to that set to run it");
    /// Every unlisted name that starts with an underscore has this id too.
    BetweenServers [
        "autoSplitVector", "clusterAbortTransaction", "clusterAggregate", "clusterBulkWrite",
        "clusterCommitTransaction", "clusterCount", "clusterDelete", "clusterFind", "clusterGetMore",
        "clusterInsert", "clusterUpdate", "coordinateCommitTransaction", "prepareTransaction",
        "internalRenameIfOptionsAndIndexesMatch", "getDatabaseVersion", "shardingState", "splitChunk",
        "transitionToShardedCluster", "voteAbortIndexBuild", "voteCommitIndexBuild", "abortShardSplit",
        "commitShardSplit", "forgetShardSplit", "donorAbortMigration", "donorForgetMigration",
        "donorStartMigration", "recipientForgetMigration", "recipientSyncData", "recipientVoteImportedFiles",
        "getChangeStreamState", "setChangeStreamState"
    ] => not_on_router("it is internal to MongoDB's servers");

    Unknown [] => Spec::new(CommandRoute::Unknown);
}

impl CommandId {
    /// Names are case-sensitive, as on mongod.
    pub fn of(name: &str) -> CommandId {
        match CommandId::listed(name) {
            Some(id) => id,
            None if name.starts_with("replSet") => CommandId::ForOneReplicaSet,
            None if name.starts_with('_') => CommandId::BetweenServers,
            None => CommandId::Unknown,
        }
    }

    /// Looks up a command that is on its way to a shard, and so has no parsed [`Command`](super::Command).
    pub fn of_body(body: Doc) -> CommandId {
        let name = body.first().and_then(|first| str::from_utf8(first.name).ok());
        name.map_or(CommandId::Unknown, CommandId::of)
    }
}
