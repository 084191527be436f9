//! Plans for commands that are seldom sent: changes of users, `fsync`, and refused or unknown commands.

use super::{Plan, Planner};
use crate::core::command::Command;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Namespace, OWN_DATABASE};

impl<'a> Planner<'a, '_> {
    pub(super) fn change_users(&mut self) -> Result<Plan<'a>> {
        self.locate(&Namespace::new("admin", "system.users"))?;
        Ok(Plan::ChangeUsers(self.forward(self.table.default_shard(), true)))
    }

    pub(super) fn fsync(&mut self) -> Result<Plan<'a>> {
        if self.command.body.flag("lock") {
            let reason =
                "a locked primary can't renew the proxies' leases; connect to a secondary and lock that";
            return Err(self.refusal(Code::NOT_SUPPORTED, reason));
        }
        Ok(Plan::Broadcast(self.every_shard()))
    }

    #[cold]
    pub(super) fn refusal(&self, code: Code, reason: &str) -> Error {
        Error::new(code, format!("{} is not supported: {reason}", self.command.name))
    }

    /// An unknown command may write, and any of its strings may name a collection. If its first field
    /// names none, it may be about the whole database.
    pub(super) fn unknown(&mut self) -> Result<Plan<'a>> {
        let Command { name, database, body, .. } = *self.command;
        let subject = self.command.namespace();
        if subject.is_none() && self.table.collections_in(database).next().is_some() {
            return Err(Error::new(
                Code::COMMAND_NOT_FOUND,
                format!(
                    "no such command: '{name}'; on a database with sharded collections, shardgate runs only those it knows"
                ),
            ));
        }
        let options = body.iter().filter(|field| !matches!(field.name, b"$db" | b"comment"));
        let texts = options.filter_map(|field| field.value.as_str());
        let named = texts
            .flat_map(|text| [Some(Namespace::new(database, text)), Namespace::parse(text).ok()])
            .flatten();
        let is_guarded =
            |named: &Namespace| named.database() == OWN_DATABASE || self.table.collection(named).is_some();
        let mut namespaces: Vec<Namespace> = named.filter(is_guarded).collect();
        namespaces.push(subject.unwrap_or_else(|| Namespace::new(database, "$cmd")));
        self.on_one_shard(&namespaces, true)
    }
}
