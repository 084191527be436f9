//! Plans a command by the route that the command table gives it.

use super::{Forward, Plan, Planner, Summary, WriteKind, and};
use crate::core::command::{CommandId as Id, CommandRoute};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Namespace, ShardId, ShardSet, TEMPORARY_PREFIX, not_temporary};
use crate::core::wire::{Doc, DocBuf};

impl<'a> Planner<'a, '_> {
    pub(super) fn command(&mut self) -> Result<Plan<'a>> {
        if let Some(plan) = self.config()? {
            return Ok(plan);
        }
        match self.command.spec().route {
            CommandRoute::Planned => self.by_own_rule(),
            CommandRoute::Admin => Ok(Plan::Admin),
            CommandRoute::PrimaryShard => self.on_primary_shard(),
            CommandRoute::OldestShard | CommandRoute::AnyShard => {
                Ok(Plan::Forward(self.forward(self.table.default_shard(), false)))
            }
            CommandRoute::Users => self.change_users(),
            CommandRoute::EveryShard => Ok(Plan::Broadcast(self.every_shard())),
            CommandRoute::EveryCopy => self.on_every_copy(Summary::ByShard),
            CommandRoute::NotOnRouter(reason) => Err(self.refusal(Code::COMMAND_NOT_FOUND, reason)),
            CommandRoute::Unsupported(reason) => Err(self.refusal(Code::NOT_SUPPORTED, reason)),
            // A command that the proxy answers itself gets here only inside an `explain`.
            CommandRoute::Proxy | CommandRoute::Sessions | CommandRoute::Unknown => self.unknown(),
        }
    }

    fn by_own_rule(&mut self) -> Result<Plan<'a>> {
        let name = self.command.name;
        match self.command.id {
            Id::Find => self.find(),
            Id::Insert => self.write(WriteKind::Insert),
            Id::Update => self.write(WriteKind::Update),
            Id::Delete => self.write(WriteKind::Delete),
            Id::FindAndModify => self.write(WriteKind::FindAndModify),
            Id::Aggregate if self.command.body.flag("explain") => self.explain_pipeline(),
            Id::Aggregate => self.aggregate(),
            Id::AnalyzeShardKey => Ok(Plan::AnalyzeKey),
            Id::Count => self.count(),
            Id::Distinct => self.distinct(),
            Id::Explain => self.explain(),
            Id::BulkWrite => self.bulk_write(),
            Id::MapReduce => self.map_reduce(),
            Id::Create => self.create(),
            Id::Drop => self.drop(),
            Id::DropDatabase => self.drop_database(),
            Id::CreateIndexes | Id::DropIndexes | Id::CollMod => self.alter(),
            Id::RenameCollection => self.rename(),
            Id::ConvertToCapped => self.convert_to_capped(),
            Id::CloneCollectionAsCapped => {
                let copy = Namespace::new(
                    self.command.database,
                    self.command.body.str("toCollection").unwrap_or_default(),
                );
                self.on_one_shard(&[self.namespace()?, copy], true)
            }
            Id::DataSize => self.data_size(&self.full_name(name)?),
            Id::SplitVector
                if self
                    .table
                    .collection(&self.full_name(name)?)
                    .is_some_and(|own| !own.record.unsplittable) =>
            {
                Ok(Plan::Admin)
            }
            Id::SplitVector | Id::CheckShardingIndex => self.on_one_shard(&[self.full_name(name)?], false),
            Id::FileMd5 => {
                let chunks = format!("{}.chunks", self.command.body.str("root").unwrap_or("fs"));
                let chunks = Namespace::new(self.command.database, &chunks);
                match self.table.collection(&chunks) {
                    Some(_) => Ok(Plan::FileDigest(chunks)),
                    None => self.on_one_shard(&[chunks], false),
                }
            }
            Id::ListDatabases => self.list_databases(),
            Id::DbStats => self.database_stats(),
            Id::DbHash => self.on_whole_database(),
            Id::CollStats => self.collection_stats(),
            Id::Validate => self.validate(),
            Id::CurrentOp => self.current_op(),
            Id::KillOp => self.kill_op(),
            Id::Profile => self.profile(),
            Id::Fsync => self.fsync(),
            _ => Err(Error::internal(format!("{name} has no rule in the planner"))),
        }
    }

    fn on_primary_shard(&mut self) -> Result<Plan<'a>> {
        let database = self.command.database;
        self.locate(&self.command.namespace().unwrap_or_else(|| Namespace::new(database, "$cmd")))?;
        let body = (self.command.id == Id::ListCollections).then(|| self.hiding_temporaries()).transpose()?;
        Ok(Plan::Forward(Forward { body, ..self.forward(self.table.primary(database), false) }))
    }

    /// Forwards a command that works only if one mongod has all the data of these namespaces.
    pub(super) fn on_one_shard(&mut self, namespaces: &[Namespace], writes: bool) -> Result<Plan<'a>> {
        let shard = self.common_shard(namespaces)?;
        // A write might replace the collection, and the catalog knows a placed collection by its UUID.
        if let Some(placed) =
            namespaces.last().and_then(|written| self.table.collection(written)).filter(|_| writes)
        {
            return Err(self.away_from_primary(self.command.name, placed.namespace()));
        }
        Ok(Plan::Forward(self.forward(shard, writes)))
    }

    pub(super) fn away_from_primary(&self, what: &str, namespace: &Namespace) -> Error {
        let primary = self.table.shard_name(self.table.primary(namespace.database()));
        Error::unsupported(format!(
            "{what} can't write to {namespace}, which is being moved or is away from its database's primary shard; \
             try again once moveCollection has brought it to {primary}"
        ))
    }

    pub(super) fn common_shard(&mut self, namespaces: &[Namespace]) -> Result<ShardId> {
        let shards =
            namespaces.iter().map(|namespace| self.whole(namespace)).collect::<Result<ShardSet>>()?;
        shards.only().ok_or_else(|| {
            Error::unsupported(format!(
                "{} is not supported across shards, and {namespaces:?} are on several; use databases of one shard",
                self.command.name
            ))
        })
    }

    /// Narrows the filter of `listCollections` to hide the proxy's temporary collections. A filter for one
    /// plain name stays as it is, since mongod answers that without a scan.
    fn hiding_temporaries(&self) -> Result<DocBuf> {
        let filter = self.option("filter")?.unwrap_or(Doc::EMPTY);
        let is_named = filter.str("name").is_some_and(|name| !name.starts_with(TEMPORARY_PREFIX));
        let filter =
            if is_named { filter.to_buf() } else { and(filter, raw! { "name" => not_temporary() }.doc()) };
        Ok(self.command.body.with("filter", filter))
    }

    fn on_whole_database(&mut self) -> Result<Plan<'a>> {
        let mut namespaces = vec![Namespace::of_database(self.command.database)];
        namespaces.extend(
            self.table.collections_in(self.command.database).map(|collection| collection.namespace().clone()),
        );
        self.on_one_shard(&namespaces, false)
    }

    fn map_reduce(&mut self) -> Result<Plan<'a>> {
        let (out, database) = (self.command.body.get("out"), self.command.database);
        let output = match out.and_then(|out| out.as_doc()) {
            Some(out) => {
                let name = ["replace", "merge", "reduce"].iter().find_map(|action| out.str(action));
                name.map(|name| Namespace::new(out.str("db").unwrap_or(database), name))
            }
            None => out.and_then(|out| out.as_str()).map(|name| Namespace::new(database, name)),
        };
        let writes = output.is_some();
        self.on_one_shard(&[self.namespace()?].into_iter().chain(output).collect::<Vec<_>>(), writes)
    }

    pub(super) fn full_name(&self, field: &str) -> Result<Namespace> {
        Namespace::parse(self.command.body.str(field).unwrap_or_default())
    }

    pub(super) fn every_shard(&mut self) -> ShardSet {
        let shards = self.table.shard_ids();
        self.uses(&shards);
        shards
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::command::Command;
    use crate::core::plan::{golden, plan};
    use crate::core::wire::Message;

    #[test]
    fn every_planned_command_has_a_rule() {
        let catalog = golden::cluster();
        for name in Id::ALL.iter().flat_map(|id| id.spec().names) {
            let message = Message { body: raw! { *name => "plain", "$db" => "db" }, sequences: Vec::new() };
            if let Err(error) = plan(&Command::parse(&message).unwrap(), &catalog.table, &|| Some(25)) {
                assert!(!error.to_string().contains("has no rule"), "{error}");
            }
        }
    }
}
