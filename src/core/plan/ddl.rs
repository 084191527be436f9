//! Commands that make, change and drop collections, indexes and views.

use super::{Plan, Planner};
use crate::core::command::{CommandId, generic, mistyped};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Location, Namespace};
use crate::core::task::Task;
use crate::core::wire::DocBuf;

/// mongod's limit for an unsharded collection, which is all that a shard knows.
const NAMESPACE_BYTES_MAX: usize = 255;

impl<'a> Planner<'a, '_> {
    /// A sharded collection also exists on its database's primary shard, so that shard answers for all.
    pub(super) fn create(&mut self) -> Result<Plan<'a>> {
        let namespace = self.namespace()?;
        self.locate(&namespace)?;
        if self.command.body.has("viewOn") {
            self.locate(&namespace.views())?;
            if self.tracks_views() {
                return Ok(Plan::Job(namespace, Task::View { command: self.bare() }));
            }
        }
        Ok(Plan::Forward(self.forward(self.table.primary(namespace.database()), true)))
    }

    pub(super) fn drop(&mut self) -> Result<Plan<'a>> {
        let namespace = self.namespace()?;
        match self.locate(&namespace)? {
            Location::Sharded(_) => {
                let uuid = self.command.body.get("collectionUUID");
                let uuid = uuid.map(|uuid| uuid.as_uuid().ok_or_else(|| mistyped("collectionUUID")));
                Ok(Plan::Job(namespace, Task::Drop { uuid: uuid.transpose()? }))
            }
            Location::Whole(_) => self.on_collection_or_view(namespace),
        }
    }

    pub(super) fn alter(&mut self) -> Result<Plan<'a>> {
        let namespace = self.namespace()?;
        match self.locate(&namespace)? {
            Location::Sharded(collection) => {
                collection.check_new_indexes(self.command.body)?;
                if self.command.in_transaction {
                    // In a transaction, mongod changes no existing collection, and only confirms existing
                    // indexes.
                    return Ok(Plan::Forward(self.forward(self.table.primary(namespace.database()), false)));
                }
                Ok(Plan::Job(namespace, Task::Alter { command: self.bare() }))
            }
            Location::Whole(_) if self.command.id == CommandId::CollMod => {
                self.on_collection_or_view(namespace)
            }
            Location::Whole(shard) => Ok(Plan::Forward(self.forward(shard, true))),
        }
    }

    pub(super) fn rename(&mut self) -> Result<Plan<'a>> {
        self.require_admin()?;
        let body = self.command.body;
        let (from, to) = (self.full_name("renameCollection")?, self.full_name("to")?);
        match (self.locate(&from)?, self.locate(&to)?) {
            (Location::Whole(shard), Location::Whole(other)) if shard == other => {
                return Ok(Plan::Forward(self.forward(shard, true)));
            }
            _ if from.database() != to.database() => {
                return Err(Error::unsupported(format!(
                    "{from} can't be renamed to {to}: between databases, both must be unsharded and on one shard; \
                     stop its writers, copy it with $merge, and compare the counts before you drop it"
                )));
            }
            _ => check_new_name(&from, &to)?,
        }
        if body.get("dropTarget").is_some_and(|wish| wish.as_bool().is_none() && wish.as_uuid().is_none()) {
            return Err(mistyped("dropTarget"));
        }
        Ok(Plan::Job(from, Task::Rename { to, command: self.bare() }))
    }

    pub(super) fn convert_to_capped(&mut self) -> Result<Plan<'a>> {
        let namespace = self.namespace()?;
        match self.locate(&namespace)? {
            Location::Whole(shard) => Ok(Plan::Forward(self.forward(shard, true))),
            Location::Sharded(_) => Err(Error::new(
                Code(28769, "NamespaceCannotBeSharded"),
                format!("{namespace} is sharded, and a cap can't be kept across shards; use a TTL index"),
            )),
        }
    }

    pub(super) fn drop_database(&mut self) -> Result<Plan<'a>> {
        let database = self.command.database;
        self.locate(&Namespace::of_database(database))?;
        let mut sharded: Vec<_> =
            self.table.collections_in(database).map(|collection| collection.namespace().clone()).collect();
        sharded.sort();
        if !sharded.is_empty() {
            return Ok(Plan::DropFirst(sharded));
        }
        let forward = self.forward(self.table.primary(database), true);
        Ok(if self.table.database(database).is_some() {
            Plan::DropListedDatabase(forward)
        } else {
            Plan::Forward(forward)
        })
    }

    fn on_collection_or_view(&mut self, namespace: Namespace) -> Result<Plan<'a>> {
        self.locate(&namespace.views())?;
        if self.table.view(&namespace).is_some() || (namespace == namespace.views() && self.tracks_views()) {
            return Ok(Plan::Job(namespace, Task::View { command: self.bare() }));
        }
        Ok(Plan::Forward(self.forward(self.table.primary(namespace.database()), true)))
    }

    fn tracks_views(&self) -> bool {
        self.table.collections_in(self.command.database).next().is_some()
    }

    /// The command without what ties it to this request, for a job to run later.
    fn bare(&self) -> DocBuf {
        self.command.body.without(&generic::NOT_IN_JOB).finish()
    }
}

fn check_new_name(from: &Namespace, to: &Namespace) -> Result<()> {
    let (code, cause) = match to.collection() {
        name if name.starts_with('.') => (Code::INVALID_NAMESPACE, "a name can't start with a dot"),
        _ if from == to => (Code::ILLEGAL_OPERATION, "it has that name already"),
        _ if to.as_str().len() > NAMESPACE_BYTES_MAX => {
            (Code::ILLEGAL_OPERATION, "the name is over 255 bytes long")
        }
        name if name.starts_with("system.") => (Code::ILLEGAL_OPERATION, "such names are reserved"),
        _ => return Ok(()),
    };
    Err(Error::new(code, format!("{from} can't be renamed to {to}: {cause}")))
}
