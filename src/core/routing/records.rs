//! What the catalog stores about routing. Records keep the shapes of MongoDB's `config`
//! collections, with our own fields added, so that clients can read them as they are.

use bson::oid::ObjectId;
use bson::{Timestamp, Uuid};
use serde::{Deserialize, Serialize};

use super::{Namespace, ShardId};
use crate::core::wire::DocBuf;

/// The format of the gates and the samples. A proxy refuses a higher one.
pub const FORMAT: i32 = 1;
/// The format of the catalog. A proxy refuses a higher one. Format 1 has neither shared sessions nor
/// removals.
pub const CATALOG_FORMAT: i32 = 2;
/// Sessions idle for longer have expired, and their drivers no longer retry.
pub const RETRY_WINDOW_MS: i64 = 35 * 60 * 1000;

/// The collections that clients may read as `config.<name>`.
pub const PUBLIC_COLLECTIONS: [&str; 11] = [
    "version",
    "shards",
    "databases",
    "collections",
    "chunks",
    "tags",
    "settings",
    "mongos",
    "migrationCoordinators",
    "changelog",
    "actionlog",
];

/// The one document that every change of routing writes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RoutingRecord {
    pub format: i32,
    pub version: i64,
    /// Rises with each new leader, and so fences the last one.
    pub epoch: i64,
    #[serde(rename = "holds")]
    pub critical_sections: Vec<CriticalSectionRecord>,
    /// The version at which the catalog got its format.
    #[serde(default)]
    pub upgraded: i64,
    /// This version is older than the retry window. The sessions and removals up to it are gone.
    #[serde(default)]
    pub expired: i64,
    /// The leader's cluster time when it stored this version.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<Timestamp>,
}

impl RoutingRecord {
    /// The routing record of a new catalog.
    pub fn first(epoch: i64) -> Self {
        RoutingRecord {
            format: CATALOG_FORMAT,
            version: 1,
            epoch,
            critical_sections: Vec::new(),
            upgraded: 1,
            expired: 0,
            time: None,
        }
    }

    /// Whether the catalog has a record of each removal after this version.
    pub fn has_removals_after(&self, version: i64) -> bool {
        self.format == CATALOG_FORMAT && version >= self.upgraded.max(self.expired)
    }
}

/// What one change took out of the catalog, for the proxies that load only what is new.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RemovalRecord {
    pub version: i64,
    pub databases: Vec<String>,
    pub collections: Vec<Namespace>,
    pub zones: Vec<ObjectId>,
}

/// A critical section: new operations on `scope` wait until the job releases it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CriticalSectionRecord {
    pub job: ObjectId,
    pub scope: Namespace,
    /// If set, only operations that could touch these keys wait.
    pub range: Option<Bounds>,
    /// Proxies abort the open transactions on `scope`, instead of letting them end.
    pub insists: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bounds {
    pub min: DocBuf,
    pub max: DocBuf,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShardRecord {
    #[serde(rename = "_id")]
    pub name: String,
    /// `set/host:port,host:port`
    pub host: String,
    pub state: i32,
    /// The shard's number is never used again, even if the same replica set comes back.
    pub number: ShardId,
    /// The zones that the shard is in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    #[serde(default, skip_serializing_if = "is_false")]
    pub draining: bool,
}

/// A range of a collection that belongs on the shards with this tag.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ZoneRecord {
    #[serde(rename = "_id")]
    pub id: ObjectId,
    pub ns: Namespace,
    pub min: DocBuf,
    pub max: DocBuf,
    pub tag: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DatabaseRecord {
    #[serde(rename = "_id")]
    pub name: String,
    pub primary: String,
    pub version: i64,
    /// The database's views. They are kept up to date only while it has a sharded collection.
    pub views: Vec<ViewRecord>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ViewRecord {
    pub name: String,
    /// The options as `listCollections` gives them: `viewOn`, `pipeline` and perhaps `collation`.
    pub options: DocBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CollectionRecord {
    #[serde(rename = "_id")]
    pub namespace: Namespace,
    pub uuid: Uuid,
    pub timestamp: Timestamp,
    pub key: DocBuf,
    pub unique: bool,
    pub no_balance: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_collation: Option<DocBuf>,
    /// The routing version of the last change that affects requests. A split doesn't.
    pub version: i64,
    /// The job that made this record, such as a `shardCollection` or a resharding.
    pub made_by: ObjectId,
    /// Every shard on which the collection exists, with or without a chunk.
    #[serde(rename = "homes")]
    pub shard_copies: Vec<ShardCopyRecord>,
    /// While set, requests for several shards carry an ownership filter.
    #[serde(rename = "unsettled")]
    pub may_have_orphans: bool,
    #[serde(rename = "foreign")]
    pub orphaned: Vec<OrphanRangeRecord>,
    /// The routing version of the last change of any kind.
    #[serde(default)]
    pub revision: i64,
    /// The collection isn't sharded, but lives away from its database's primary shard. It has one chunk,
    /// under the key `{_id: 1}`.
    #[serde(default, skip_serializing_if = "is_false")]
    pub unsplittable: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub permit_migrations: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_chunk_size_bytes: Option<i64>,
    #[serde(default, skip_serializing_if = "is_false")]
    pub defragment_collection: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub enable_auto_merge: Option<bool>,
    #[serde(default, skip_serializing_if = "is_false")]
    pub balance_by_load: bool,
    /// Set by a recovery, until no shard has a misplaced document. Meanwhile `may_have_orphans` stays set,
    /// and no chunk moves.
    #[serde(default, skip_serializing_if = "is_false")]
    pub restored: bool,
    /// While set, clients can't read or write the collection, since they would miss some of its documents.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub incomplete: Option<Incomplete>,
    /// Set on a temporary resharding collection, which clients don't see.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[serde(rename = "draft")]
    pub temporary: Option<ReshardingState>,
    /// Set on a temporary resharding collection that is the old layout of this collection.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub old_layout_of: Option<Namespace>,
    /// On a temporary resharding collection that is `Chosen`, or is an old layout: for each of the original's
    /// shards, a time up to which its writes have been copied.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub copied: Vec<(ShardId, Timestamp)>,
    /// The clients that use the collection around the proxy. While there are any, none of its data changes
    /// owner.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub direct_clients: Vec<DirectClient>,
    /// An operator wants the collection moved in spite of direct clients, so the leader looks for none.
    #[serde(default, skip_serializing_if = "is_false")]
    pub allow_direct_clients: bool,
    /// The unique indexes that the proxies enforce, since no shard can alone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub global_indexes: Vec<DocBuf>,
    /// The names of those whose `createIndexes` has yet to look for duplicates.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unchecked_indexes: Vec<String>,
    /// Whether the proxies keep `_id` unique across shards. `None` until no proxy of format 1 is left.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unique_ids: Option<bool>,
    /// Writes may run as implicit transactions, so a retryable one may have left a receipt in place of a history.
    #[serde(default, skip_serializing_if = "is_false")]
    pub has_receipts: bool,
    /// Names its co-location group, whose collections have the same chunks and move together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub colocation: Option<ObjectId>,
}

/// Why the shards that own a collection's chunks may lack some of its documents.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Incomplete {
    /// Since a restore, documents are on shards that don't own them, and a repair has yet to bring them back.
    Misplaced,
    /// This shard no longer has the collection under the UUID that the catalog lists.
    ReplacedOn(ShardId),
}

/// A client that uses a collection directly on a shard, around the proxy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DirectClient {
    pub shard: ShardId,
    pub host: String,
    pub app_name: Option<String>,
    pub writes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum ReshardingState {
    Filling,
    /// The copy is complete and is replacing the original, which is in a critical section.
    Chosen,
    Abandoned,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardCopyRecord {
    pub shard: ShardId,
    /// Each replica set gives the collection a UUID of its own.
    pub uuid: Uuid,
    /// A read of this shard from before this time would not agree with the routing.
    #[serde(rename = "floor")]
    pub min_cluster_time: Option<Timestamp>,
}

/// A range of which a shard holds documents without owning them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OrphanRangeRecord {
    pub id: ObjectId,
    pub shard: ShardId,
    pub bounds: Bounds,
    /// The move that is copying the range in. Without one, its documents are orphans that await range
    /// deletion.
    pub job: Option<ObjectId>,
    /// The routing version since which the range has been incoming, or has awaited deletion.
    pub since: i64,
    /// The fencing token under which the range was copied in, if it was.
    pub token: Option<i64>,
    /// How many documents the range began with. The shard's fencing token documents count the changes since.
    pub documents: i64,
    /// Up to this time, each direct write to the range has been noted on the shard.
    pub untouched: Timestamp,
    /// The shard's cluster time when the range moved away, if the shard had owned it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left: Option<Timestamp>,
    /// Why the range deletion is blocked, until an operator resumes it.
    pub problem: Option<String>,
    /// Some direct writes may have gone unnoted, so any document that differs from its owner's may be one.
    #[serde(default, skip_serializing_if = "is_false")]
    pub doubted: bool,
    /// The range's original id, if a rename of the collection has given it another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub former: Option<ObjectId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChunkRecord {
    #[serde(rename = "_id")]
    pub id: ObjectId,
    pub uuid: Uuid,
    pub ns: Namespace,
    pub min: DocBuf,
    pub max: DocBuf,
    pub shard: String,
    pub lastmod: Timestamp,
    /// The routing version of the chunk's last change, so that a proxy loads only what is new.
    pub version: i64,
    /// The chunk is too large, and no split can divide it.
    #[serde(default, skip_serializing_if = "is_false")]
    pub jumbo: bool,
    /// When a user chose its bounds.
    #[serde(rename = "splitAt", skip_serializing_if = "Option::is_none")]
    pub split_at: Option<bson::DateTime>,
}

/// A part of the [`Sessions`](super::Sessions) of a shard.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SessionsRecord {
    #[serde(rename = "_id")]
    pub id: String,
    pub shard: ShardId,
    pub version: i64,
    pub sessions: bson::Binary,
}

/// Says that the history of a collection's retryable writes stayed on a shard when a range left it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RetriesRecord {
    pub uuid: Uuid,
    pub shard: ShardId,
    pub version: i64,
    /// 24 bytes a session: its UUID, then its last transaction number, little-endian.
    pub sessions: bson::Binary,
    /// The record's sessions have been moved into its shard's [`Sessions`](super::Sessions).
    #[serde(default, skip_serializing_if = "is_false")]
    pub shared: bool,
    /// Set if the whole collection left, by a drop or a rename.
    pub retired: Option<Retirement>,
}

/// A name that has stopped meaning a sharded collection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Retirement {
    pub name: Namespace,
    /// When the name was retired. The record's expiry counts from this time.
    pub at: bson::DateTime,
    /// Before this time, the shard had its part of the collection under that name.
    #[serde(rename = "floor")]
    pub min_cluster_time: Timestamp,
}

impl RetriesRecord {
    pub fn new(uuid: Uuid, shard: ShardId, version: i64, sessions: &[(Uuid, i64)]) -> Self {
        let bytes =
            sessions.iter().flat_map(|(id, number)| id.bytes().into_iter().chain(number.to_le_bytes()));
        RetriesRecord {
            uuid,
            shard,
            version,
            sessions: binary(bytes.collect()),
            shared: false,
            retired: None,
        }
    }

    pub fn has_sessions(&self) -> bool {
        self.shared || !self.sessions.bytes.is_empty()
    }

    pub fn sessions(&self) -> impl Iterator<Item = (Uuid, i64)> {
        self.sessions.bytes.chunks_exact(24).filter_map(|pair| {
            Some((Uuid::from_bytes(*pair.first_chunk()?), i64::from_le_bytes(*pair.last_chunk()?)))
        })
    }
}

impl OrphanRangeRecord {
    /// Whether the range awaits deletion, and that deletion isn't blocked.
    pub fn is_due(&self) -> bool {
        self.job.is_none() && self.problem.is_none()
    }

    /// The range's original id, under which its shard notes direct writes to it.
    pub fn first_id(&self) -> ObjectId {
        self.former.unwrap_or(self.id)
    }

    /// If the range deletion is blocked, the cause and the cure, for a message about work that waits for it.
    pub fn blockage(&self) -> Option<String> {
        let cure = format!(
            "then run {{resumeDelete: ObjectId(\"{}\")}}, which first saves each such document for `shardgate saved`",
            self.id
        );
        self.problem
            .as_ref()
            .map(|problem| format!("the delete of an old copy has stopped: {problem}; {cure}"))
    }
}

impl ShardRecord {
    pub fn new(name: &str, host: String, number: ShardId) -> Self {
        ShardRecord { name: name.to_owned(), host, state: 1, number, tags: Vec::new(), draining: false }
    }

    /// The name of its replica set.
    pub fn set(&self) -> &str {
        self.host.split('/').next().unwrap_or_default()
    }

    /// Whether it may get a chunk of this zone.
    pub fn takes(&self, zone: Option<&str>) -> bool {
        !self.draining && zone.is_none_or(|zone| self.tags.iter().any(|tag| tag == zone))
    }
}

impl CollectionRecord {
    /// A record that lists no shard's copy of the collection yet.
    pub fn new(namespace: Namespace, key: DocBuf, timestamp: Timestamp, made_by: ObjectId) -> Self {
        CollectionRecord {
            namespace,
            uuid: Uuid::new(),
            timestamp,
            key,
            unique: false,
            no_balance: false,
            default_collation: None,
            version: 0,
            made_by,
            shard_copies: Vec::new(),
            may_have_orphans: false,
            orphaned: Vec::new(),
            revision: 0,
            unsplittable: false,
            permit_migrations: None,
            max_chunk_size_bytes: None,
            defragment_collection: false,
            enable_auto_merge: None,
            balance_by_load: false,
            restored: false,
            incomplete: None,
            temporary: None,
            old_layout_of: None,
            copied: Vec::new(),
            direct_clients: Vec::new(),
            allow_direct_clients: false,
            global_indexes: Vec::new(),
            unchecked_indexes: Vec::new(),
            unique_ids: None,
            has_receipts: false,
            colocation: None,
        }
    }

    /// Gives the record with what an operator has set on the collection that it replaces.
    pub fn with_settings_of(self, old: &CollectionRecord) -> Self {
        CollectionRecord {
            no_balance: old.no_balance,
            allow_direct_clients: old.allow_direct_clients,
            balance_by_load: old.balance_by_load,
            permit_migrations: old.permit_migrations,
            max_chunk_size_bytes: old.max_chunk_size_bytes,
            enable_auto_merge: old.enable_auto_merge,
            ..self
        }
    }

    pub fn may_move(&self) -> bool {
        self.permit_migrations != Some(false)
    }

    pub fn raise_min_cluster_time(&mut self, shard: ShardId, time: Timestamp) {
        for shard_copy in self.shard_copies.iter_mut().filter(|shard_copy| shard_copy.shard == shard) {
            shard_copy.min_cluster_time = shard_copy.min_cluster_time.max(Some(time));
        }
    }
}

pub fn binary(bytes: Vec<u8>) -> bson::Binary {
    bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes }
}

fn is_false(flag: &bool) -> bool {
    !flag
}
