//! Commands that change users and roles. The oldest shard runs them, and a job copies the result.

use super::Router;
use super::restore_users::Kept;
use crate::cluster::backend::Backend;
use crate::cluster::context::Cluster;
use crate::cluster::fence::Pin;
use crate::cluster::session::Caller;
use crate::core::command::{Command, CommandId};
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::plan::Forward;
use crate::core::routing::{Namespace, OWN_DATABASE};
use crate::core::task::Task;
use crate::core::wire::DocBuf;
use crate::server::authorization::read_user;

impl Router {
    pub(super) async fn change_users(
        &self,
        caller: &Caller<'_>,
        forward: Forward,
        pin: Option<Pin>,
    ) -> Result<DocBuf> {
        check_spares_accounts(&self.cluster, caller.command).await?;
        let mut kept = Kept::default();
        let reply = match kept.add(caller).await {
            Ok(()) => self.forward(&Caller { pin: pin.as_ref(), ..*caller }, forward).await,
            Err(error) => Err(error),
        };
        kept.remove(&self.cluster).await;
        let reply = succeeded(reply?)?;
        drop(pin);
        caller.note_effect();
        self.users.refresh(&self.cluster).await?;
        if self.cluster.table().shards().len() > 1 {
            let copied = self.run_job(caller, Namespace::of_database(OWN_DATABASE), Task::CopyUsers {}).await;
            copied.and_then(succeeded).map_err(|error| {
                let cause = format!("the change is made, but has not reached every shard: {error}");
                Error::new(Code::OPERATION_FAILED, format!("{cause}; the proxies go on trying"))
            })?;
        }
        Ok(reply)
    }
}

/// Refuses a change that could lock out one of the proxies' own accounts. Without it no proxy could reach its
/// shards, not even to undo the change.
async fn check_spares_accounts(cluster: &Cluster, command: &Command<'_>) -> Result<()> {
    let oldest = cluster.default_backend()?;
    check_spares_account(&oldest, command, false).await?;
    for shard in Vec::from_iter(cluster.table().shard_ids().iter()) {
        let backend = cluster.backend(shard)?;
        if backend.has_other_account_than(&oldest) {
            check_spares_account(&backend, command, true).await?;
        }
    }
    Ok(())
}

/// If the account `is_apart` from the oldest shard's, no user is copied over it. Its roles still could be.
async fn check_spares_account(backend: &Backend, command: &Command<'_>, is_apart: bool) -> Result<()> {
    let Some(account) = backend.account() else { return Ok(()) };
    let (database, name) = (Some(command.database), command.subject.as_str());
    let is_harmed = match command.id {
        CommandId::DropAllUsersFromDatabase if !is_apart => account.database == command.database,
        CommandId::DropUser | CommandId::RevokeRolesFromUser if !is_apart => account.is(database, name),
        CommandId::UpdateUser if !is_apart => {
            let vital = ["pwd", "roles", "mechanisms", "authenticationRestrictions"];
            account.is(database, name) && vital.iter().any(|field| command.body.has(field))
        }
        CommandId::CreateRole if !is_apart => false,
        CommandId::CreateRole
        | CommandId::DropRole
        | CommandId::UpdateRole
        | CommandId::RevokeRolesFromRole
        | CommandId::RevokePrivilegesFromRole
        | CommandId::DropAllRolesFromDatabase => {
            let own = read_user(backend, &account.database, &account.name).await?.unwrap_or_default();
            let mut roles =
                own.doc().array("inheritedRoles").docs().filter(|role| role.str("db") == database);
            roles.any(|role| {
                name.map_or(role.str("role") != Some("root"), |name| role.str("role") == Some(name))
            })
        }
        _ => false,
    };
    if is_harmed {
        let cause = format!(
            "{} could lock out {}@{}, the proxies' own account on {}",
            command.name, account.name, account.database, backend.name
        );
        let cure = "make a new account, and restart the proxies with that first";
        return Err(Error::new(Code::ILLEGAL_OPERATION, format!("{cause}; {cure}")));
    }
    Ok(())
}
