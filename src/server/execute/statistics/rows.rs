//! Runs a report again, with the rows that only the proxy can give.

use futures_util::future::BoxFuture;

use super::super::Router;
use crate::cluster::auth::Resource;
use crate::cluster::session::Caller;
use crate::core::command::Command;
use crate::core::error::Result;
use crate::core::plan::{ROWS, Rows};
use crate::core::wire::DocBuf;
use crate::server::admin;

impl Router {
    pub(in crate::server::execute) fn with_rows<'a>(
        &'a self,
        caller: &'a Caller<'a>,
        wanted: Rows,
    ) -> BoxFuture<'a, Result<DocBuf>> {
        Box::pin(async move {
            // Jobs belong to no user, so only a user with `inprog` sees them.
            let is_hidden = wanted == Rows::Jobs
                && caller.user.is_some_and(|user| !user.privileges.load().allow("inprog", Resource::Cluster));
            let rows = match is_hidden {
                true => list![],
                false => caller.in_time(admin::rows(caller.cluster, caller.command, wanted)).await?,
            };
            let body = caller.command.body.with(ROWS, rows);
            let command = Command { body: body.doc(), ..*caller.command };
            self.outside_transaction(&Caller { command: &command, ..*caller }).await
        })
    }
}
