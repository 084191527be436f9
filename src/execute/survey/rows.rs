//! Runs a report again, with the rows that only the proxy can give.

use futures_util::future::BoxFuture;

use super::super::Router;
use crate::admin;
use crate::auth::Resource;
use crate::command::Command;
use crate::error::Result;
use crate::plan::{ROWS, Rows};
use crate::session::Caller;
use crate::wire::DocBuf;

impl Router {
    pub(in crate::execute) fn with_rows<'a>(
        &'a self,
        caller: &'a Caller<'a>,
        wanted: Rows,
    ) -> BoxFuture<'a, Result<DocBuf>> {
        Box::pin(async move {
            // Jobs are no user's own operations.
            let is_hidden = wanted == Rows::Jobs
                && caller.user.is_some_and(|user| !user.privileges.load().allow("inprog", Resource::Cluster));
            let rows = match is_hidden {
                true => list![],
                false => caller.in_time(admin::rows(caller.fence, caller.command, wanted)).await?,
            };
            let body = caller.command.body.with(ROWS, rows);
            let command = Command { body: body.doc(), ..*caller.command };
            self.outside_transaction(&Caller { command: &command, ..*caller }).await
        })
    }
}
