//! One sharding command, and the reading of its arguments.

use std::sync::Arc;

use crate::cluster::context::Cluster;
use crate::core::command::{Command, mistyped};
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::key::{Key, KeyPattern, KeyRange, equality};
use crate::core::routing::layout::CHUNKS_MAX;
use crate::core::routing::{Chunk, Collection, Namespace, ShardId, TEMPORARY_PREFIX, Table, is_internal};
use crate::core::task::{Setting, Task};
use crate::core::wire::{Doc, DocBuf, Value};

pub struct Request<'a> {
    pub cluster: &'a Arc<Cluster>,
    pub command: &'a Command<'a>,
    pub body: Doc<'a>,
    pub table: Arc<Table>,
}

impl<'a> Request<'a> {
    /// Runs a job and returns its reply. A job that fails is an error.
    pub async fn job(&self, scope: Namespace, task: Task) -> Result<DocBuf> {
        succeeded(super::run_job(self.cluster, scope, task).await?)
    }

    pub async fn configure(&self, setting: Setting) -> Result<DocBuf> {
        let (scope, task) = setting.job();
        self.job(scope, task).await
    }

    pub fn is_dry_run(&self) -> bool {
        self.body.flag("dryRun")
    }

    /// Refuses `dryRun` on a command that has none, since ignoring it would do the real thing.
    pub fn check_dry_run(&self) -> Result<()> {
        if self.is_dry_run() && !self.command.spec().has_dry_run {
            return Err(Error::new(
                Code::INVALID_OPTIONS,
                format!("{} has no dry run; leave out dryRun", self.command.name),
            ));
        }
        Ok(())
    }

    pub fn subject(&self) -> Result<&'a str> {
        self.command.subject.as_str().ok_or_else(|| mistyped(self.command.name))
    }

    pub fn namespace(&self) -> Result<Namespace> {
        let namespace = Namespace::parse(self.subject()?)?;
        if namespace.collection().starts_with(TEMPORARY_PREFIX) {
            return Err(Error::new(
                Code::ILLEGAL_OPERATION,
                format!("{namespace} is the proxy's own temporary collection; name a collection of yours"),
            ));
        }
        Ok(namespace)
    }

    /// The collection that the command names, if it is sharded.
    pub fn sharded(&self) -> Result<&Arc<Collection>> {
        let namespace = self.namespace()?;
        self.table.collection(&namespace).filter(|own| !own.record.unsplittable).ok_or_else(|| {
            Error::new(
                Code::NOT_SHARDED,
                format!("{namespace} is not sharded; run shardCollection on it first"),
            )
        })
    }

    pub fn optional<T>(&self, name: &str, read: impl FnOnce(Value<'a>) -> Option<T>) -> Result<Option<T>> {
        let value = self.body.get(name).filter(|&value| value != Value::NULL);
        value.map(|value| read(value).ok_or_else(|| mistyped(name))).transpose()
    }

    pub fn required<T>(&self, name: &str, read: impl FnOnce(Value<'a>) -> Option<T>) -> Result<T> {
        let missing = || {
            Error::new(
                Code(40414, "IDLFailedToParse"),
                format!("{} needs the field '{name}'", self.command.name),
            )
        };
        self.optional(name, read)?.ok_or_else(missing)
    }

    pub fn switch(&self, name: &str) -> Result<Option<bool>> {
        self.optional(name, |value| value.as_bool().or(value.is_number().then(|| value.is_truthy())))
    }

    /// The shard that `field` names, which must be open to new data.
    pub fn recipient(&self, field: &str) -> Result<ShardId> {
        let shard = self.table.shard_named(self.required(field, Value::as_str)?)?;
        self.table.check_open(shard).and(Ok(shard))
    }

    pub fn pattern(&self) -> Result<KeyPattern> {
        let pattern = KeyPattern::parse(self.required("key", Value::as_doc)?);
        let pattern = pattern.map_err(|error| Error::new(Code::BAD_VALUE, error.to_string()))?;
        if self
            .body
            .doc("collation")
            .is_some_and(|collation| !collation.is_empty() && collation.str("locale") != Some("simple"))
        {
            return Err(Error::new(
                Code::BAD_VALUE,
                "shard keys are compared as bytes; give the collation {locale: \"simple\"} or none",
            ));
        }
        Ok(pattern)
    }

    pub fn initial_chunks(&self) -> Result<Option<u32>> {
        match self.optional("numInitialChunks", Value::as_int)? {
            None | Some(0) => Ok(None),
            Some(count) if (1..=CHUNKS_MAX as i64).contains(&count) => Ok(Some(count as u32)),
            Some(_) => {
                Err(Error::new(Code::INVALID_OPTIONS, format!("numInitialChunks must be 1 to {CHUNKS_MAX}")))
            }
        }
    }

    /// Reads the argument `bounds`, which must be two whole keys.
    pub fn bounds(&self, pattern: &KeyPattern) -> Option<KeyRange> {
        let keys = self.body.array("bounds").docs().map(|bound| pattern.parse_bound(bound).ok());
        let [min, max] = <[Key; 2]>::try_from(keys.collect::<Option<Vec<Key>>>()?).ok()?;
        Some(KeyRange { min, max })
    }

    /// The chunk that the command names, either by `find`, a query with the whole key, or by `bounds`.
    pub fn named_chunk<'c>(&self, collection: &'c Collection) -> Result<&'c Chunk> {
        let pattern = &collection.pattern;
        match (self.body.doc("find"), self.body.get("bounds")) {
            (Some(find), None) => {
                let values: Option<Vec<_>> =
                    pattern.fields().iter().map(|field| equality(find, &field.path)).collect();
                let key =
                    values.and_then(|values| pattern.key_from_values(&values).ok()).ok_or_else(|| {
                        Error::new(
                            Code(656450, "Location656450"),
                            format!(
                                "{find:?} must give one value for each field of the key {:?}",
                                pattern.doc()
                            ),
                        )
                    })?;
                Ok(collection.chunks.containing(&key))
            }
            (None, Some(bounds)) => {
                self.bounds(pattern).and_then(|range| collection.chunks.with_range(&range)).ok_or_else(|| {
                    Error::new(
                        Code(656452, "Location656452"),
                        format!("no chunk has the bounds {bounds:?}; take min and max from config.chunks"),
                    )
                })
            }
            _ => Err(Error::new(Code::INVALID_OPTIONS, "name the chunk with either find or bounds")),
        }
    }
}

pub fn check_user_database(database: &str) -> Result<()> {
    Namespace::check_database(database)?;
    if is_internal(database) {
        return Err(Error::new(
            Code::ILLEGAL_OPERATION,
            format!("the database {database} can't be sharded or moved; use one of your own"),
        ));
    }
    Ok(())
}
