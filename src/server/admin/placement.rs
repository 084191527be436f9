//! `unshardCollection`, `moveCollection` and `movePrimary`.

use std::time::Duration;

use tokio::time::timeout;

use super::preview::Preview;
use super::request::check_user_database;
use super::{Request, ok};
use crate::cluster::jobs::{Listed, check_movable, movable_collections, owned_and_orphans, size_of};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Namespace, ShardId, Table};
use crate::core::task::Task;
use crate::core::wire::DocBuf;

/// How long the reply waits for range deletions. Those of a large collection, or those that a cursor holds
/// up, finish after the reply.
const TIDY_WAIT: Duration = Duration::from_secs(5);

impl Request<'_> {
    /// Without `toShard`, the collection goes to its database's primary shard.
    pub(super) async fn unshard(&self) -> Result<DocBuf> {
        let namespace = self.namespace()?;
        self.sharded().map_err(|_| {
            Error::new(
                Code::NAMESPACE_NOT_FOUND,
                format!("{namespace} is not sharded; use moveCollection to move an unsharded collection"),
            )
        })?;
        let primary = self.table.primary(namespace.database());
        let to = if self.optional("toShard", Some)?.is_some() { self.recipient("toShard")? } else { primary };
        self.table.check_open(to)?;
        self.gather(namespace, to, true).await
    }

    pub(super) async fn move_collection(&self) -> Result<DocBuf> {
        let namespace = self.namespace()?;
        check_user_database(namespace.database())?;
        if self.sharded().is_ok() {
            return Err(Error::new(
                Code::NAMESPACE_NOT_FOUND,
                format!("{namespace} is sharded; unshardCollection brings it to one shard"),
            ));
        }
        let to = self.recipient("toShard")?;
        check_movable(&*self.cluster.backend(self.table.primary(namespace.database()))?, &namespace).await?;
        self.gather(namespace, to, false).await
    }

    pub(super) async fn move_primary(&self) -> Result<DocBuf> {
        let database = self.subject()?;
        Namespace::check_database(database)?;
        check_user_database(database)
            .map_err(|error| Error::new(Code::INVALID_OPTIONS, error.to_string()))?;
        let (from, to) = (self.table.primary(database), self.recipient("to")?);
        if self.table.database(database).is_none()
            && Listed::all(&*self.cluster.backend(from)?, database).await?.is_empty()
        {
            return Err(Error::new(
                Code::NAMESPACE_NOT_FOUND,
                format!("there is no database {database}; check its name"),
            ));
        }
        let mut preview = Preview::default();
        if from != to {
            let namespaces = movable_collections(self.cluster, &self.table, database, to).await?;
            if !self.is_dry_run() {
                let scope = Namespace::of_database(database);
                self.job(scope.clone(), Task::MovePrimary { from, to }).await?;
                self.await_tidying(&scope).await;
                return Ok(ok());
            }
            for namespace in &namespaces {
                self.preview_gathering(&mut preview, namespace, to).await?;
            }
        }
        Ok(if self.is_dry_run() { preview.reply() } else { ok() })
    }

    async fn gather(&self, namespace: Namespace, to: ShardId, is_sharded: bool) -> Result<DocBuf> {
        self.check_no_rewrite(&namespace).await?;
        if self.is_dry_run() {
            let mut preview = Preview::default();
            self.preview_gathering(&mut preview, &namespace, to).await?;
            return Ok(preview.reply());
        }
        let reply = self.job(namespace.clone(), Task::Gather { to, is_sharded }).await?;
        self.await_tidying(&namespace).await;
        Ok(reply)
    }

    pub(super) async fn preview_gathering(
        &self,
        preview: &mut Preview,
        namespace: &Namespace,
        to: ShardId,
    ) -> Result<()> {
        let Some(collection) = self.table.collection(namespace) else {
            let from = self.table.primary(namespace.database());
            preview.add(
                &self.table,
                namespace,
                (from, to),
                size_of(&*self.cluster.backend(from)?, namespace).await?.bytes,
            );
            return Ok(());
        };
        for from in collection.chunks.owners().iter() {
            preview.add(
                &self.table,
                namespace,
                (from, to),
                owned_and_orphans(self.cluster, collection, from).await?.0.bytes,
            );
        }
        Ok(())
    }

    /// Waits briefly for the range deletions and the unlisting, so that a small collection is done by the
    /// reply.
    async fn await_tidying(&self, scope: &Namespace) {
        let is_tidy = |table: &Table| {
            let mut placed =
                table.collections().filter(|own| own.record.unsplittable && own.namespace().overlaps(scope));
            placed.all(|own| {
                own.orphaned.is_empty() && own.placed_on() != Some(table.primary(scope.database()))
            })
        };
        let _ = timeout(TIDY_WAIT, self.cluster.routes.wait_for(is_tidy)).await;
    }
}
