//! What a job can be asked to do. These are stored, so a field that is added needs a default.

use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};

use crate::core::key::{KeyRange, RangeMap};
use crate::core::routing::records::{Bounds, ZoneRecord};
use crate::core::routing::{Collection, Namespace, OWN_DATABASE, OrphanRange, ShardId, ShardSet};
use crate::core::wire::DocBuf;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Task {
    AddShard {
        seed: String,
        name: Option<String>,
    },
    /// Gives every shard the users and roles of the oldest one.
    CopyUsers {},
    /// Lists a database in the catalog.
    PlaceDatabase {
        primary: Option<ShardId>,
    },
    /// Unlists a dropped database.
    ForgetDatabase {},
    Shard(ShardSpec),
    Split {
        uuid: bson::Uuid,
        at: DocBuf,
    },
    Rechunk {
        uuid: bson::Uuid,
        edit: Rechunk,
    },
    Configure(Setting),
    Move(MoveSpec),
    Refine {
        key: DocBuf,
    },
    /// Starts or stops keeping `_id` unique across shards. With `None`, a collection that has no such setting yet
    /// gets the leader's default.
    UniqueIds {
        are_unique: Option<bool>,
    },
    Reshard(ReshardSpec),
    /// Asks the job that keeps an old layout to go back to it, and gives the outcome.
    UndoReshard {
        keeper: ObjectId,
    },
    /// Brings a collection's chunks to the shards of another's, and has it join that one's group. With `None`, it leaves
    /// its group.
    Colocate {
        with: Option<Namespace>,
    },
    /// Drops the temporary collection of an abandoned resharding.
    Discard {},
    /// Brings all of a collection to one shard, and leaves it unsharded.
    Gather {
        to: ShardId,
        is_sharded: bool,
    },
    /// Unlists an unsharded collection that is back on its database's primary shard.
    Untrack {},
    MovePrimary {
        from: ShardId,
        to: ShardId,
    },
    /// Unlists a drained shard.
    RemoveShard {
        shard: ShardId,
    },
    /// Brings the catalog to a shard, or to the replica set at this address.
    MoveCatalog {
        to: String,
    },
    /// Resumes a blocked range deletion, which saves and then deletes what clients wrote until `accepted`.
    ResumeDelete {
        range: ObjectId,
        accepted: bson::Timestamp,
    },
    Drop {
        /// The client's `collectionUUID`.
        uuid: Option<bson::Uuid>,
    },
    Rename {
        to: Namespace,
        command: DocBuf,
    },
    /// An index command or `collMod`, for every shard of a collection.
    Alter {
        command: DocBuf,
    },
    /// A command that makes, changes or drops a view beside sharded collections.
    View {
        command: DocBuf,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardSpec {
    pub key: DocBuf,
    pub unique: bool,
    /// How many chunks a hashed key starts with.
    pub chunks: Option<u32>,
    /// Whether those chunks are cut within the zones.
    #[serde(default)]
    pub presplits_zones: bool,
    /// Whether `_id` is to be unique across shards, if the client has said.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unique_ids: Option<bool>,
    /// The sharded collection whose options, indexes, placement and settings a new one is to have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub like: Option<Namespace>,
    /// The sharded collection whose placement an empty one is to start with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub beside: Option<Namespace>,
}

/// Ranges of one donor, which change their owners together. Each is a run of whole chunks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MoveSpec {
    pub uuid: bson::Uuid,
    /// The first range.
    pub bounds: Bounds,
    pub to: ShardId,
    /// The other ranges, each with its recipient.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<(Bounds, ShardId)>,
    #[serde(default)]
    pub is_by_balancer: bool,
    /// The size of all its ranges, if they were measured.
    pub bytes: Option<i64>,
    /// Why the balancer chose this move, for the changelog.
    pub reason: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReshardSpec {
    pub key: DocBuf,
    pub chunks: Option<u32>,
    /// The zones under the new key. With `None`, the collection keeps its own.
    pub zones: Option<Vec<ZoneRecord>>,
    /// The shards to use, if not all.
    pub shards: Vec<ShardId>,
    /// The user's own chunks: the lower bound of each, in key order, with its shard.
    pub ranges: Vec<(DocBuf, ShardId)>,
    #[serde(default)]
    pub old_layout: OldLayout,
}

/// What a resharding has to do with the collection's earlier key and chunks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum OldLayout {
    #[default]
    Drop,
    /// The swap sets the original aside, and starts a job with `Follow`.
    Keep,
    /// This resharding leads back to the old layout. Its copy is complete from the start, and follows the
    /// collection's changes until an operator asks for the swap or releases it.
    Follow,
}

/// A change of chunks' bounds or marks. It moves no document.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Rechunk {
    /// Splits chunks at these keys. A key that is already a bound is skipped.
    Cut {
        at: Vec<DocBuf>,
        is_by_hand: bool,
    },
    /// Each range becomes one chunk.
    Merge(Vec<Bounds>),
    MergeOn(ShardId),
    Jumbo {
        bounds: Bounds,
        is_jumbo: bool,
    },
}

/// A change that only the balancer and later jobs care about, and so waits for no other job.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Setting {
    Collection { namespace: Namespace, options: CollectionOptions },
    ShardZone { shard: ShardId, zone: String, is_member: bool },
    ZoneRange { namespace: Namespace, bounds: Bounds, zone: Option<String> },
    Draining { shard: ShardId, is_draining: bool },
    Address { shard: ShardId, host: String },
}

/// Changes to a collection's options. An option that is `None` stays as it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CollectionOptions {
    pub no_balance: Option<bool>,
    pub may_move: Option<bool>,
    /// The chunk size, where 0 stands for the cluster's default.
    pub chunk_bytes: Option<i64>,
    pub defragments: Option<bool>,
    pub merges: Option<bool>,
    pub by_load: Option<bool>,
    pub allows_direct_clients: Option<bool>,
}

impl Task {
    /// The tasks that can be cancelled, by their stored names.
    pub const CANCELLABLE: [&str; 5] = ["move", "reshard", "colocate", "gather", "movePrimary"];

    /// Whether the job keeps an old layout, and so lasts until an operator ends it.
    pub fn is_keeper(&self) -> bool {
        matches!(self, Task::Reshard(spec) if spec.old_layout == OldLayout::Follow)
    }
}

impl MoveSpec {
    /// The most chunks in one move, since clients wait while one transaction gives them all their new owners.
    pub const CHUNKS_MAX: usize = 512;

    pub fn new(uuid: bson::Uuid, bounds: Bounds, to: ShardId) -> Self {
        MoveSpec { uuid, bounds, to, others: Vec::new(), is_by_balancer: false, bytes: None, reason: None }
    }

    /// Moves these chunks of one donor, with neighbours that go to one shard as one range.
    pub fn of_chunks(collection: &Collection, chunks: RangeMap<ShardId>) -> Option<Self> {
        let chunks = Vec::from_iter(chunks.iter());
        let mut runs = chunks.chunk_by(|(a, to), (b, next)| a.max == b.min && to == next).map(|run| {
            let ((first, to), (last, _)) = (run[0], run[run.len() - 1]);
            (collection.bounds(&KeyRange { min: first.min.clone(), max: last.max.clone() }), *to)
        });
        let (bounds, to) = runs.next()?;
        Some(MoveSpec { others: runs.collect(), ..MoveSpec::new(collection.record.uuid, bounds, to) })
    }

    /// The same move of a co-located collection.
    pub fn of_member(&self, member: &Collection) -> Self {
        let others = self.others.iter().map(|(bounds, to)| (bounds.under(&member.pattern), *to)).collect();
        MoveSpec {
            uuid: member.record.uuid,
            bounds: self.bounds.under(&member.pattern),
            others,
            ..self.clone()
        }
    }

    /// Each range, with its recipient.
    pub fn ranges(&self) -> impl Iterator<Item = (&Bounds, ShardId)> {
        [(&self.bounds, self.to)].into_iter().chain(self.others.iter().map(|(bounds, to)| (bounds, *to)))
    }

    /// Like [`Self::ranges`] but as keys, leaving out the ranges that no longer fit the collection's key.
    pub fn key_ranges(&self, collection: &Collection) -> impl Iterator<Item = (KeyRange, ShardId)> {
        self.ranges().filter_map(|(bounds, to)| Some((bounds.range(&collection.pattern).ok()?, to)))
    }

    /// The orphan ranges on the recipients that overlap what each is to receive.
    pub fn copies_in_the_way<'c>(&self, collection: &'c Collection) -> Vec<&'c OrphanRange> {
        let moving = Vec::from_iter(self.key_ranges(collection));
        let is_in_the_way = |old: &&OrphanRange| {
            moving.iter().any(|(range, to)| old.record.shard == *to && old.range.overlaps(range))
        };
        collection.orphaned.iter().filter(is_in_the_way).collect()
    }

    pub fn recipients(&self) -> ShardSet {
        self.ranges().map(|(_, to)| to).collect()
    }
}

impl Setting {
    /// The task that applies this setting, and the scope of its job.
    pub fn job(self) -> (Namespace, Task) {
        // Draining shares its scope with the removal of a shard, so that it can't stop in the middle of one.
        let scope = if matches!(self, Setting::Draining { .. }) { OWN_DATABASE } else { "config" };
        (Namespace::of_database(scope), Task::Configure(self))
    }
}
