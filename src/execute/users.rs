//! Commands that change users and roles. The oldest shard runs them, and a job copies the result.

use super::Router;
use crate::catalog::Task;
use crate::command::Command;
use crate::error::{Code, Error, Result, succeeded};
use crate::fence::{Fence, Pin};
use crate::plan::Forward;
use crate::routing::{Namespace, OWN_DATABASE};
use crate::session::Caller;
use crate::wire::DocBuf;

impl Router {
    pub(super) async fn change_users(
        &self,
        caller: &Caller<'_>,
        forward: Forward,
        pin: Option<Pin>,
    ) -> Result<DocBuf> {
        check_spares_account(&self.fence, caller.command)?;
        let reply = succeeded(self.forward(&Caller { pin: pin.as_ref(), ..*caller }, forward).await?)?;
        drop(pin);
        self.users.refresh(&self.fence).await?;
        if self.fence.table().shards().len() > 1 {
            let copied = self.run_job(caller, Namespace::of_database(OWN_DATABASE), Task::CopyUsers {}).await;
            copied.and_then(succeeded).map_err(|error| {
                let cause = format!("the change is made, but has not reached every shard: {error}");
                Error::new(Code::OPERATION_FAILED, format!("{cause}; the proxies go on trying"))
            })?;
        }
        Ok(reply)
    }
}

/// Without its account no proxy could reach the shards, not even to undo the change.
fn check_spares_account(fence: &Fence, command: &Command) -> Result<()> {
    let Some(account) = fence.account().filter(|own| own.database == command.database) else { return Ok(()) };
    let is_named = command.subject.as_str() == Some(&account.name);
    let is_harmed = match command.name {
        "dropAllUsersFromDatabase" => true,
        "dropUser" => is_named,
        "updateUser" => is_named && command.body.has("pwd"),
        _ => false,
    };
    match is_harmed {
        false => Ok(()),
        true => Err(Error::new(
            Code::ILLEGAL_OPERATION,
            format!(
                "{} would lock the proxies out, since {}@{} is their own account; make a new account, and restart \
                 them with that first",
                command.name, account.name, account.database
            ),
        )),
    }
}
