//! `enableSharding`, `shardCollection` and `refineCollectionShardKey`.

use super::Request;
use super::preview::Preview;
use super::request::check_user_database;
use crate::cluster::balancer::policy::{Picture, Piece};
use crate::cluster::jobs::NO_KEY_INDEX;
use crate::cluster::jobs::{check_keyable, size_of};
use crate::core::error::{Code, Error, Result};
use crate::core::key::KeyPattern;
use crate::core::routing::Namespace;
use crate::core::routing::records::CATALOG_FORMAT;
use crate::core::routing::{Collection, colocation};
use crate::core::shell;
use crate::core::task::{ShardSpec, Task};
use crate::core::wire::{DocBuf, Value};

impl Request<'_> {
    pub(super) async fn enable_sharding(&self) -> Result<DocBuf> {
        let database = self.subject()?;
        check_user_database(database)?;
        let primary = self.optional("primaryShard", Value::as_str)?.map(|name| self.table.shard_named(name));
        self.job(Namespace::of_database(database), Task::PlaceDatabase { primary: primary.transpose()? })
            .await
    }

    pub(super) async fn shard_collection(&self) -> Result<DocBuf> {
        let namespace = self.namespace()?;
        check_user_database(namespace.database())?;
        if namespace.collection().starts_with("system.") {
            return Err(Error::new(
                Code::ILLEGAL_OPERATION,
                format!("{namespace} belongs to mongod, and can't be sharded"),
            ));
        }
        let (pattern, unique, presplits_zones) =
            (self.pattern()?, self.body.flag("unique"), self.body.flag("presplitHashedZones"));
        if unique && pattern.is_hashed() {
            return Err(Error::new(
                Code::INVALID_OPTIONS,
                "a hashed key can't be unique; add a unique index on the field itself",
            ));
        }
        if self.body.flag("timeseries") {
            return Err(Error::unsupported(
                "the option timeseries of shardCollection is not supported; leave it out",
            ));
        }
        if presplits_zones && (!pattern.is_hashed() || self.table.zones_of(&namespace).next().is_none()) {
            let cure = "presplitHashedZones needs a key with a hashed field, and zones; run updateZoneKeyRange first";
            return Err(Error::new(Code(31387, "Location31387"), cure));
        }
        let chunks = self.initial_chunks()?;
        let is_given = self.body.get("uniqueIds").is_some_and(|given| given != Value::NULL);
        let unique_ids = is_given.then(|| self.unique_ids()).transpose()?;
        // Applications may shard by fields that they have yet to write, so only the CLI asks for this check.
        if self.body.flag("checkFields") {
            self.check_fields(&namespace, &pattern, "--force").await?;
        }
        let model = self.model(&namespace, &pattern)?;
        model.map(|model| colocation::check_zones(&self.table, model, &namespace, &pattern)).transpose()?;
        if self.is_dry_run() {
            return self.preview_sharding(&namespace, &pattern, unique, model).await;
        }
        let (key, beside) = (pattern.doc().to_buf(), model.map(|model| model.namespace().clone()));
        let spec = ShardSpec { key, unique, chunks, presplits_zones, unique_ids, like: None, beside };
        self.then_colocate(self.job(namespace.clone(), Task::Shard(spec)).await?, namespace, model).await
    }

    pub(super) async fn set_unique_ids(&self) -> Result<DocBuf> {
        let (namespace, are_unique) = (self.sharded()?.namespace().clone(), Some(self.unique_ids()?));
        self.job(namespace, Task::UniqueIds { are_unique }).await
    }

    fn unique_ids(&self) -> Result<bool> {
        if self.table.format < CATALOG_FORMAT {
            let cause = "uniqueIds can be set only once every proxy has been upgraded";
            let cure = "upgrade or stop the older proxies, which `shardgate status` lists";
            return Err(Error::new(Code::INVALID_OPTIONS, format!("{cause}; {cure}")));
        }
        self.required("uniqueIds", Value::as_bool)
    }

    pub(super) async fn refine(&self) -> Result<DocBuf> {
        let (namespace, key) = (self.sharded()?.namespace().clone(), self.pattern()?.doc().to_buf());
        self.job(namespace, Task::Refine { key }).await
    }

    /// What the balancer would then move, if the key can be split anywhere and has no zones.
    async fn preview_sharding(
        &self,
        namespace: &Namespace,
        pattern: &KeyPattern,
        is_unique: bool,
        model: Option<&Collection>,
    ) -> Result<DocBuf> {
        let mut preview = Preview::default();
        let shard = match self.table.collection(namespace).map(|own| (own.placed_on(), own)) {
            None => self.table.primary(namespace.database()),
            Some((Some(shard), _)) => shard,
            Some((None, own)) if own.pattern == *pattern => return Ok(preview.reply()),
            Some((None, own)) => {
                return Err(Error::new(
                    Code::ALREADY_INITIALIZED,
                    format!("{namespace} is already sharded, on {:?}", own.record.key),
                ));
            }
        };
        let backend = self.cluster.backend(shard)?;
        // An index takes long to build, so the preview comes first, and says that one is needed.
        let needs_index = match check_keyable(&backend, namespace, pattern, is_unique).await {
            Err(error) if error.to_string().contains(NO_KEY_INDEX) => true,
            checked => checked.and(Ok(false))?,
        };
        let reply = |preview: Preview| {
            let options = if is_unique {
                r#"{unique: true, collation: {locale: "simple"}}"#
            } else {
                r#"{collation: {locale: "simple"}}"#
            };
            let index = format!(
                "{}.createIndex({}, {options})",
                shell::through_proxy(namespace),
                shell::pattern(pattern)
            );
            Ok(preview.reply().doc().with("needsIndex", needs_index.then_some(index)))
        };
        let bytes = size_of(&backend, namespace).await?.bytes;
        if let Some(model) = model {
            for chunk in model.chunks.all().filter(|chunk| chunk.shard != shard) {
                let (from, to) = (self.table.shard_name(shard), self.table.shard_name(chunk.shard));
                preview.add_named(namespace, Some(from), to, bytes / model.chunks.count() as i64);
            }
            return reply(preview);
        }
        let picture = Picture {
            limit: self.cluster.catalog.balancing().await?.chunk_bytes,
            shards: self
                .table
                .shards()
                .iter()
                .map(|own| (own.clone(), if own.number == shard { bytes } else { 0 }))
                .collect(),
            pieces: vec![Piece::new(shard, Some(bytes))],
            is_evening: false,
            is_defragmenting: false,
            moves_jumbo: false,
        };
        preview.forecast(namespace, picture).await?;
        reply(preview)
    }
}
