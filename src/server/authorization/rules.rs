//! Checks a user's privileges before the proxy acts for that user under its own account.

use crate::cluster::auth::{Privileges, Resource, User};
use crate::core::command::{Command, CommandId, Privilege, Scope};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::references;
use crate::core::routing::{Namespace, Table};
use crate::insight::check::metadata;

pub struct Rules<'a> {
    pub user: &'a User,
    pub privileges: &'a Privileges,
    pub command: &'a Command<'a>,
}

impl Rules<'_> {
    /// Checks the privilege that the command declares. The subject is the full name or the database in its
    /// first field. If that field is no string, the command is about every database.
    pub fn declared(&self) -> Result<()> {
        self.declared_on(&Namespace::of_database(self.command.subject.as_str().unwrap_or_default()))
    }

    /// Checks the privilege that the command declares, for a subject that the planner has found.
    pub fn declared_on(&self, subject: &Namespace) -> Result<()> {
        self.check(&self.command.spec().privilege, subject)
    }

    /// Checks a command on `config`, which the catalog answers.
    pub fn catalog(&self) -> Result<()> {
        let subject = self.command.namespace().unwrap_or_else(|| Namespace::of_database("config"));
        self.check(&self.command.spec().config_privilege, &subject)
    }

    fn check(&self, privilege: &Privilege, subject: &Namespace) -> Result<()> {
        match *privilege {
            Privilege::Cluster(action) => self.on_cluster(action),
            Privilege::On(actions, scope) => self.on(actions, &self.resolve(scope, subject)),
            Privilege::Either(first, second) => {
                self.check(first, subject).or_else(|_| self.check(second, subject))
            }
            Privilege::Both(first, second) => {
                self.check(first, subject).and_then(|()| self.check(second, subject))
            }
            Privilege::FindJoined => references(self.command.body.array("pipeline").docs(), "config")?
                .all()
                .try_for_each(|joined| self.on("find", joined)),
            Privilege::UpdateOrUpsert => {
                let upserts = self.command.documents("updates")?.iter().any(|update| update.flag("upsert"));
                self.on(if upserts { "update insert" } else { "update" }, subject)
            }
            Privilege::Rename => self.rename(subject),
        }
    }

    fn resolve(&self, scope: Scope, subject: &Namespace) -> Namespace {
        match scope {
            Scope::Subject => subject.clone(),
            Scope::SubjectDatabase => Namespace::of_database(subject.database()),
            Scope::Checked => metadata::scope(self.command).unwrap_or_else(Namespace::everything),
            Scope::Config(collection) => Namespace::new("config", collection),
            Scope::ConfigDatabase => Namespace::of_database("config"),
            Scope::EveryDatabase => Namespace::everything(),
        }
    }

    /// A rename mustn't let a user read what it couldn't before.
    fn rename(&self, from: &Namespace) -> Result<()> {
        let to = &Namespace::of_database(self.command.body.str("to").unwrap_or_default());
        if self.command.body.flag("dropTarget") {
            self.on("dropCollection", to)?;
        }
        let may = |action, namespace| self.privileges.allow_on(action, namespace);
        let database = Namespace::of_database(from.database());
        if may("renameCollectionSameDB", &database) && (may("find", from) || !may("find", to)) {
            return Ok(());
        }
        self.on("find dropCollection", from).and(self.on("insert createIndex", to))
    }

    /// Shards get a view's pipeline in place of its name, and so can't check the right to the view.
    pub fn views(&self, table: &Table) -> Result<()> {
        let command = self.command;
        let body =
            command.subject.as_doc().filter(|_| command.id == CommandId::Explain).unwrap_or(command.body);
        let subject = body.first().and_then(|first| first.value.as_str());
        let mut named = references(body.array("pipeline").docs(), command.database)?.read;
        named.extend(subject.map(|name| Namespace::new(command.database, name)));
        named.iter().filter(|name| table.view(name).is_some()).try_for_each(|view| self.on("find", view))
    }

    /// Checks the right to a pipeline's output collection. The shard that writes checks it too, but only
    /// after the proxy has made temporary collections there.
    pub fn output(&self) -> Result<()> {
        let written = references(self.command.body.array("pipeline").docs(), self.command.database)?.written;
        written.map_or(Ok(()), |name| self.on("update", &name).or_else(|_| self.on("insert", &name)))
    }

    pub fn on_cluster(&self, action: &str) -> Result<()> {
        match self.privileges.allow(action, Resource::Cluster) {
            true => Ok(()),
            false => Err(self.refusal(action, "the cluster")),
        }
    }

    /// Requires every one of `actions`, which are separated by spaces.
    pub fn on(&self, actions: &str, namespace: &Namespace) -> Result<()> {
        match actions.split(' ').find(|action| !self.privileges.allow_on(action, namespace)) {
            None => Ok(()),
            Some(action) if namespace.as_str().is_empty() => Err(self.refusal(action, "every database")),
            Some(action) => Err(self.refusal(action, namespace.as_str())),
        }
    }

    fn refusal(&self, action: &str, place: &str) -> Error {
        let (Command { name, database, .. }, user) = (self.command, self.user);
        Error::new(
            Code::UNAUTHORIZED,
            format!(
                "not authorized on {database} to execute command {name}: {}@{} needs the action {action} on {place}",
                user.name, user.database
            ),
        )
    }
}
