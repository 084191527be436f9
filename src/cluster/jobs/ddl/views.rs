//! `create`, `collMod` and `drop` of a view, in a database whose views the catalog lists.
//!
//! A view that its shard has and the catalog lacks would be read on that shard alone. So what the
//! catalog couldn't store is refused before the shard hears of it.

use super::super::collections::views;
use super::{Script, ok};
use crate::cluster::fence::Awaited;
use crate::core::command::{CommandId, majority};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::ViewRecord;
use crate::core::routing::{Change, Table};
use crate::core::wire::Doc;

/// An upper bound on what mongod adds to a view's definition by spelling out its collation.
const ADDED_BYTES_MAX: usize = 1024;

impl Script<'_> {
    /// Every proxy must know a view before its shard has it, or one would forward a read of it.
    pub(super) async fn change_view(&self, command: Doc<'_>) -> Result<()> {
        let (database, is_resumed) = (self.namespace.database(), self.is_started());
        // A drop of `system.views` isn't checked, since it is the cure for views that mongod can't list.
        if !is_resumed && *self.namespace != self.namespace.views() {
            self.check_room(command).await?;
        }
        self.freeze(std::slice::from_ref(self.namespace), &self.primary(), Awaited::Commands).await?;
        let primary = self.cluster.table().primary(database);
        let backend = self.cluster.backend(primary)?;
        let reply = match self.run_leased(primary, command.with("writeConcern", majority())).await {
            Err(error) if error.is_transient() => return Err(error),
            Err(error)
                if is_resumed
                    && (error.is(Code::NAMESPACE_EXISTS) || error.is(Code::NAMESPACE_NOT_FOUND)) =>
            {
                ok()
            }
            result => result.unwrap_or_else(|error| error.to_reply()),
        };
        // The shard may have changed, so the job goes on until the catalog has followed.
        let listed = views(&backend, database).await;
        let mut listed = listed.map_err(|error| Error::new(Code::HOST_UNREACHABLE, error.to_string()))?;
        self.finish(reply, |change| {
            // Views that were made on the shard itself may not fit, and mustn't keep a dropped one listed.
            if check_views_fit(change.table, database, &listed).is_err() {
                let known = change.table.database(database).map_or(&[][..], |own| &own.views);
                listed.retain(|view| known.contains(view));
            }
            if change.table.collections_in(database).next().is_some() {
                change.put_views(database, listed);
            }
            Ok(())
        })
        .await
    }

    async fn check_room(&self, command: Doc<'_>) -> Result<()> {
        let (table, database, name) =
            (self.cluster.table(), self.namespace.database(), self.namespace.collection());
        let mut listed = views(&*self.cluster.backend(table.primary(database))?, database).await?;
        let id = CommandId::of_body(command);
        if id == CommandId::Drop {
            return Ok(());
        }
        listed.retain(|view| view.name != name || !(id == CommandId::CollMod && command.has("pipeline")));
        let options = command.with("room", &[0u8; ADDED_BYTES_MAX][..]);
        listed.push(ViewRecord { name: name.to_owned(), options });
        check_views_fit(&table, database, &listed)
    }
}

pub fn check_views_fit(table: &Table, database: &str, views: &[ViewRecord]) -> Result<()> {
    let mut trial = Change::new(table);
    trial.put_views(database, views.to_vec());
    trial.check_size().map_err(|error| {
        let largest =
            views.iter().max_by_key(|view| view.options.bytes().len()).map_or("", |view| &view.name);
        let cure =
            format!("shorten or drop the largest, {database}.{largest}, or keep its data in a collection");
        Error::new(Code::INVALID_LENGTH, format!("{error}; {cure}"))
    })
}
