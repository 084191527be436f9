//! `config.*`. A read of it is the same read of the catalog, and so is a write of its settings.

use super::references::references;
use super::{Forward, Plan, Planner, and};
use crate::core::command::{CommandId, ConfigUse, majority};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::PUBLIC_COLLECTIONS;
use crate::core::routing::{Namespace, OWN_DATABASE, ShardId};
use crate::core::wire::{Doc, List};

impl<'a> Planner<'a, '_> {
    /// `None` unless the command is about the catalog. Other collections of `config`, such as
    /// `system.sessions`, are the oldest shard's, and can only be read.
    pub(super) fn config(&mut self) -> Result<Option<Plan<'a>>> {
        let is_public = |namespace: &Namespace| {
            namespace.database() == "config" && PUBLIC_COLLECTIONS.contains(&namespace.collection())
        };
        if self.command.database != "config" {
            return Ok(None);
        }
        let (name, config_use) = (self.command.name, self.command.spec().config_use);
        if config_use == ConfigUse::Lists {
            return self.list_catalog().map(Some);
        }
        let read_only = || {
            Error::new(
                Code::UNAUTHORIZED,
                format!(
                    "{name} is refused on config: only config.settings and a collection's noBalance can be written; use the sharding commands"
                ),
            )
        };
        let joined = references(self.command.body.array("pipeline").docs(), "config")?;
        let Some(namespace) = self.command.namespace().filter(is_public) else {
            let writes = matches!(config_use, ConfigUse::Writes | ConfigUse::Defines);
            return if writes || joined.written.is_some() || joined.all().any(is_public) {
                Err(read_only())
            } else {
                Ok(None)
            };
        };
        match namespace.collection() {
            "settings" if config_use == ConfigUse::Writes => {
                let mut body =
                    self.command.body.without(&["$db", "bypassDocumentValidation", "writeConcern"]);
                let body = Some(body.put("$db", OWN_DATABASE).put("writeConcern", majority()).finish());
                return Ok(Some(Plan::Forward(Forward { body, ..self.forward(ShardId::CATALOG, true) })));
            }
            "collections" if self.command.id == CommandId::Update => return Ok(Some(Plan::Admin)),
            _ => {}
        }
        if config_use != ConfigUse::Reads || joined.written.is_some() {
            return Err(read_only());
        }
        if let Some(other) = joined.all().find(|namespace| !is_public(namespace)) {
            let cure = PUBLIC_COLLECTIONS.join(", ");
            return Err(Error::unsupported(format!(
                "{namespace} can't be joined with {other}, only with {cure}"
            )));
        }
        let body = Some(self.command.body.with("$db", OWN_DATABASE));
        let forward =
            Forward { body, cursor_namespace: Some(namespace), ..self.forward(ShardId::CATALOG, false) };
        Ok(Some(Plan::Forward(forward)))
    }

    fn list_catalog(&mut self) -> Result<Plan<'a>> {
        let public = raw! { "name" => raw! { "$in" => PUBLIC_COLLECTIONS.iter().collect::<List>() } };
        let filter = and(self.option("filter")?.unwrap_or(Doc::EMPTY), public.doc());
        let body = Some(self.command.body.with("filter", filter).doc().with("$db", OWN_DATABASE));
        let cursor_namespace = Some(Namespace::new("config", "$cmd.listCollections"));
        Ok(Plan::Forward(Forward { body, cursor_namespace, ..self.forward(ShardId::CATALOG, false) }))
    }
}
