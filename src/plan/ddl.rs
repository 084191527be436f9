//! Commands that make, change and drop collections, indexes and views.

use super::{Plan, Planner};
use crate::catalog::Task;
use crate::error::{Code, Error, Result};
use crate::routing::index::unenforceable;
use crate::routing::{Collection, Location, Namespace};
use crate::wire::DocBuf;

impl<'a> Planner<'a, '_> {
    /// On a sharded collection, the primary shard has it too, and answers for all.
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
            Location::Sharded(_) => Ok(Plan::Job(namespace, Task::Drop {})),
            Location::Whole(_) => self.on_collection_or_view(namespace),
        }
    }

    pub(super) fn alter(&mut self) -> Result<Plan<'a>> {
        let namespace = self.namespace()?;
        match self.locate(&namespace)? {
            Location::Sharded(collection) => {
                self.check_alteration(collection)?;
                Ok(Plan::Job(namespace, Task::Alter { command: self.bare() }))
            }
            Location::Whole(_) if self.command.name == "collMod" => self.on_collection_or_view(namespace),
            Location::Whole(shard) => Ok(Plan::Forward(self.forward(shard, true))),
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

    fn check_alteration(&self, collection: &Collection) -> Result<()> {
        for index in self.command.body.array("indexes").docs() {
            if let Some(cause) =
                unenforceable(index, &collection.pattern, collection.is_simple(index.doc("collation")))
            {
                return Err(Error::new(Code::CANNOT_CREATE_INDEX, cause));
            }
        }
        Ok(())
    }

    /// The command without what ties it to this request, for a job to run later.
    fn bare(&self) -> DocBuf {
        let generic = [
            "$db",
            "$clusterTime",
            "$readPreference",
            "lsid",
            "txnNumber",
            "maxTimeMS",
            "readConcern",
            "writeConcern",
        ];
        self.command.body.without(&generic).finish()
    }
}
