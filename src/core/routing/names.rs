//! Names of collections and shards.

use std::borrow::Borrow;
use std::fmt;

use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::core::error::{Code, Error, Result};
use crate::core::wire::DocBuf;

/// mongod names its own staging collections alike, and tools know to pass over those.
const STAGING_PREFIX: &str = "tmp.agg_out.shardgate.";

/// Holds the catalog on its replica set, and the gate and the mover's fencing tokens on each shard.
pub const OWN_DATABASE: &str = "_shardgate";

/// Starts the names of the collections that hold a running aggregation's documents, or resharding's.
pub const TEMPORARY_PREFIX: &str = "_shardgate.tmp.";

/// Whether the database belongs to mongod or to the proxy.
pub fn is_internal(database: &str) -> bool {
    ["admin", "config", "local", OWN_DATABASE].contains(&database)
}

/// Whether mongod or the proxy keeps a collection of this name only while some work runs.
pub fn is_scratch(collection: &str) -> bool {
    ["tmp.agg_out.", TEMPORARY_PREFIX].iter().any(|prefix| collection.starts_with(prefix))
}

/// A query operator that matches the name of any collection except the proxy's temporary ones.
pub fn not_temporary() -> DocBuf {
    raw! { "$not" => starting_with(TEMPORARY_PREFIX) }
}

/// A query operator that matches strings with this prefix. A `\E` in it isn't escaped, so it must not come
/// from a user.
pub fn starting_with(prefix: &str) -> DocBuf {
    raw! { "$regex" => format!("^\\Q{prefix}\\E") }
}

/// `db.collection`, or a bare `db` for everything in it.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Namespace(String);

impl Namespace {
    pub fn new(database: &str, collection: &str) -> Self {
        let mut name = String::with_capacity(database.len() + 1 + collection.len());
        name.extend([database, ".", collection]);
        Namespace(name)
    }

    pub fn of_database(database: &str) -> Self {
        Namespace(database.to_owned())
    }

    /// The namespace of the whole cluster, which overlaps every other.
    pub fn everything() -> Self {
        Namespace(String::new())
    }

    /// Checks a `database.collection` that a user gave.
    pub fn parse(name: &str) -> Result<Self> {
        match name.split_once('.') {
            Some((database, collection)) if !collection.is_empty() && !collection.contains(['\0', '$']) => {
                Self::check_database(database)?;
                Ok(Namespace(name.to_owned()))
            }
            _ => Err(Error::new(
                Code::INVALID_NAMESPACE,
                format!("{name:?} is not a namespace; write it as database.collection"),
            )),
        }
    }

    pub fn check_database(name: &str) -> Result<()> {
        let is_bad = |byte| matches!(byte, b'/' | b'\\' | b'.' | b' ' | b'"' | 0);
        if name.is_empty() || name.len() > 63 || name.bytes().any(is_bad) {
            return Err(Error::new(
                Code::INVALID_NAMESPACE,
                format!("{name:?} is not a valid database name"),
            ));
        }
        Ok(())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn database(&self) -> &str {
        self.dot().map_or(&self.0, |dot| &self.0[..dot])
    }

    /// The collection's name, which is empty for a whole database.
    pub fn collection(&self) -> &str {
        self.dot().map_or("", |dot| &self.0[dot + 1..])
    }

    pub fn is_database(&self) -> bool {
        self.dot().is_none()
    }

    /// The position of the first dot. On a name this short, a plain loop is cheaper than `str::find`.
    fn dot(&self) -> Option<usize> {
        self.0.bytes().position(|byte| byte == b'.')
    }

    pub fn overlaps(&self, other: &Namespace) -> bool {
        let covers = |outer: &Namespace, inner: &Namespace| outer.0.is_empty() || outer.0 == inner.database();
        self == other || covers(self, other) || covers(other, self)
    }

    /// A new name for the collection that an `$out` fills, to take this one's place.
    pub fn new_staging(&self) -> Namespace {
        Namespace::new(self.database(), &format!("{STAGING_PREFIX}{}", ObjectId::new()))
    }

    /// When [`Namespace::new_staging`] made this name, if it did.
    pub fn staged_at(&self) -> Option<bson::DateTime> {
        Some(ObjectId::parse_str(self.collection().strip_prefix(STAGING_PREFIX)?).ok()?.timestamp())
    }

    /// Where mongod keeps this database's views. Whatever defines a view counts as a write there.
    pub fn views(&self) -> Namespace {
        Namespace::new(self.database(), "system.views")
    }
}

impl Borrow<str> for Namespace {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A shard's number in the catalog.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ShardId(pub u16);

impl ShardId {
    /// The replica set that the proxies were started on.
    pub const FIRST: ShardId = ShardId(0);
    /// The catalog's replica set, as the target of reads of `config`.
    pub const CATALOG: ShardId = ShardId(u16::MAX);
}

impl fmt::Debug for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::CATALOG { f.write_str("catalog") } else { write!(f, "shard{}", self.0) }
    }
}

/// A set of shards, kept sorted.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct ShardSet(SmallVec<[ShardId; 8]>);

impl ShardSet {
    pub fn insert(&mut self, shard: ShardId) {
        if let Err(at) = self.0.binary_search(&shard) {
            self.0.insert(at, shard);
        }
    }

    pub fn contains(&self, shard: ShardId) -> bool {
        self.0.contains(&shard)
    }

    pub fn iter(&self) -> impl Iterator<Item = ShardId> + Clone + use<'_> {
        self.0.iter().copied()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The shard, if there is exactly one.
    pub fn only(&self) -> Option<ShardId> {
        if let [shard] = self.0[..] { Some(shard) } else { None }
    }
}

impl Extend<ShardId> for ShardSet {
    fn extend<I: IntoIterator<Item = ShardId>>(&mut self, shards: I) {
        shards.into_iter().for_each(|shard| self.insert(shard));
    }
}

impl FromIterator<ShardId> for ShardSet {
    fn from_iter<I: IntoIterator<Item = ShardId>>(shards: I) -> Self {
        let mut set = ShardSet::default();
        set.extend(shards);
        set
    }
}

impl fmt::Debug for ShardSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", &self.0[..])
    }
}
