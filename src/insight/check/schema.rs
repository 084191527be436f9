//! Compares a sharded collection's indexes and options on each shard with those on its primary shard,
//! which are the ones that clients see.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;

use super::calm::Calm;
use super::direct::database_on;
use super::finding::{Finding, Report};
use crate::cluster::backend::Backend;
use crate::cluster::context::Cluster;
use crate::cluster::jobs::{Listed, as_spec, indexes};
use crate::core::error::Result;
use crate::core::key::compare;
use crate::core::routing::index::{is_global, unenforceable};
use crate::core::routing::records::ShardCopyRecord;
use crate::core::routing::{Collection, Namespace, Table};
use crate::core::shell;
use crate::core::wire::{Doc, DocBuf, Value, ValueBuf};

/// A move builds a dropped key index again on all shards at once, and leaves no record of that.
const SECOND_LOOK: Duration = Duration::from_millis(500);
/// These tell how an index was built, not what it does.
const INCIDENTAL: [&str; 3] = ["v", "ns", "background"];

struct ShardCopy<'a> {
    name: &'a str,
    backend: Arc<Backend>,
    namespace: &'a Namespace,
    /// The collection as the shard lists it. `None` if it is missing, or its UUID isn't the one in the
    /// catalog.
    listed: Option<Listed>,
    indexes: Vec<DocBuf>,
}

pub async fn check(cluster: &Arc<Cluster>, namespace: &Namespace, report: &mut Report) -> Result<()> {
    let mut suspects = look(cluster, &cluster.table(), namespace).await?;
    if suspects.is_empty() {
        return Ok(());
    }
    tokio::time::sleep(SECOND_LOOK).await;
    let mut calm = Calm::for_schema(cluster, namespace);
    while let Some(table) = calm.next().await? {
        let seen = look(cluster, &table, namespace).await?;
        suspects.retain(|suspect| seen.iter().any(|other| other.problem == suspect.problem));
        if suspects.is_empty() || calm.has_lasted(&table).await? {
            report.findings.extend(suspects);
            return Ok(());
        }
    }
    report.give_up(namespace, "its indexes or options");
    Ok(())
}

async fn look(cluster: &Cluster, table: &Table, namespace: &Namespace) -> Result<Vec<Finding>> {
    let Some(collection) = table.collection(namespace) else { return Ok(Vec::new()) };
    let reads = collection
        .record
        .shard_copies
        .iter()
        .map(|shard_copy| ShardCopy::read(cluster, table, namespace, shard_copy));
    let shard_copies = try_join_all(reads).await?;
    let (present, lost): (Vec<_>, Vec<_>) =
        shard_copies.iter().partition(|shard_copy| shard_copy.listed.is_some());
    let mut findings: Vec<Finding> = lost.into_iter().map(ShardCopy::lost).collect();
    if let Some((model, others)) = present.split_first() {
        if !collection.record.unsplittable {
            findings.extend(model.unenforceable(collection));
        }
        for shard_copy in others {
            findings.extend(shard_copy.compare_options(model));
            findings.extend(shard_copy.compare_indexes(model));
        }
    }
    Ok(findings)
}

impl<'a> ShardCopy<'a> {
    async fn read(
        cluster: &Cluster,
        table: &'a Table,
        namespace: &'a Namespace,
        shard_copy: &ShardCopyRecord,
    ) -> Result<Self> {
        let backend = cluster.backend(shard_copy.shard)?;
        let listed = Listed::read(&backend, namespace).await?;
        let listed = listed.filter(|listed| listed.uuid().is_ok_and(|uuid| uuid == shard_copy.uuid));
        let indexes = if listed.is_some() { indexes(&backend, namespace).await? } else { Vec::new() };
        Ok(ShardCopy { name: table.shard_name(shard_copy.shard), backend, namespace, listed, indexes })
    }

    fn lost(&self) -> Finding {
        let problem =
            format!("the collection was dropped, renamed or replaced on {}, around the proxy", self.name);
        let advice = "Rename it back. If it is gone or was restored there, run `shardgate recover --accept-loss` to go \
                      on with what that shard has now, and then `shardgate check --repair`";
        self.finding("lost-collection", problem, advice, None)
    }

    fn unenforceable(&self, collection: &Collection) -> Vec<Finding> {
        let judge = |index: &DocBuf| {
            let (is_simple, is_listed) = (!index.doc().has("collation"), |own: &DocBuf| {
                own.doc().get("name") == index.doc().get("name")
            });
            if !is_global(index.doc(), &collection.pattern, is_simple)
                || collection.record.global_indexes.iter().any(is_listed)
            {
                return None;
            }
            let problem = unenforceable(index.doc(), &collection.pattern, is_simple).unwrap_or_else(|| {
                let key = index.doc().doc("key").unwrap_or(Doc::EMPTY);
                format!(
                    "the unique index {key:?} isn't enforced across shards, since no proxy has created it"
                )
            });
            let name = shell::string(index.doc().str("name")?);
            let command = format!("{}.dropIndex({name})", shell::through_proxy(self.namespace));
            Some(self.finding("index", problem, "Create it again through the proxy, or reshard by a key that it starts with. If nothing relies on it, drop it through the proxy", Some(command)))
        };
        self.indexes.iter().filter_map(judge).collect()
    }

    fn compare_options(&self, model: &ShardCopy) -> Vec<Finding> {
        let (own, wanted) = (self.options(), model.options());
        let describe = |value: Option<Value>| value.map_or("not set".to_owned(), shell::show);
        let judge = |name: String| {
            let problem = format!(
                "the option {name} is {} on {}, but {} on {}",
                describe(own.get(&name)),
                self.name,
                describe(wanted.get(&name)),
                model.name
            );
            let Some(default) = changeable(&name) else {
                let advice = "mongod can't change this option; shard a new collection with the options that you \
                              want, stop the writers, and copy the documents into it with $merge. Keep this one until \
                              the counts agree";
                return self.finding("options", problem, advice, None);
            };
            let change = raw! { "collMod" => self.namespace.collection(), &name => wanted.get(&name).unwrap_or(default.value()) };
            // The command goes through the proxy, since mongod fills in the other validation options on each
            // shard that runs it.
            let command = shell::run(&shell::database_through_proxy(self.namespace), change.doc());
            self.finding(
                "options",
                problem,
                &format!("Set it everywhere as it is on {}", model.name),
                command,
            )
        };
        differences(own, wanted, &[]).into_iter().map(judge).collect()
    }

    fn compare_indexes(&self, model: &ShardCopy) -> Vec<Finding> {
        let all = model.indexes.iter().chain(&self.indexes);
        let mut names: Vec<&str> = all.filter_map(|index| index.doc().str("name")).collect();
        names.sort_unstable();
        names.dedup();
        // A drop comes first, since it may make room for the same key under another name.
        names.sort_by_key(|name| model.index(name).is_some());
        names.into_iter().filter_map(|name| self.compare_index(model, name)).collect()
    }

    fn compare_index(&self, model: &ShardCopy, name: &str) -> Option<Finding> {
        let (here, there, quoted) = (self.name, model.name, shell::string(name));
        let (database, collection) =
            (database_on(&self.backend, self.namespace), self.namespace.collection());
        let drop = shell::run(&database, raw! { "dropIndexes" => collection, "index" => name }.doc());
        let create = |index| {
            shell::run(
                &database,
                raw! { "createIndexes" => collection, "indexes" => list![as_spec(index)] }.doc(),
            )
        };
        let (problem, advice, command) = match (self.index(name), model.index(name)) {
            (None, wanted) => (
                format!("the index {quoted} is on {there}, but not on {here}"),
                format!("Build it on {here}"),
                create(wanted?),
            ),
            (Some(_), None) => (
                format!("the index {quoted} is on {here}, but not on {there}"),
                format!("If it is wanted, create it through the proxy; otherwise drop it on {here}"),
                drop,
            ),
            (Some(own), Some(wanted)) => {
                let fields =
                    Some(differences(own, wanted, &INCIDENTAL)).filter(|fields| !fields.is_empty())?;
                (
                    format!(
                        "the index {quoted} differs between {here} and {there}, in {}",
                        fields.join(", ")
                    ),
                    format!("Build it on {here} as it is on {there}"),
                    drop.zip(create(wanted)).map(|(drop, create)| format!("{drop} && {create}")),
                )
            }
        };
        Some(self.finding("index", problem, &advice, command))
    }

    fn options(&self) -> Doc<'_> {
        self.listed.as_ref().map_or(Doc::EMPTY, Listed::options)
    }

    fn index(&self, name: &str) -> Option<Doc<'_>> {
        self.indexes.iter().map(DocBuf::doc).find(|index| index.str("name") == Some(name))
    }

    fn finding(&self, kind: &'static str, problem: String, advice: &str, command: Option<String>) -> Finding {
        let (namespace, shards) = (self.namespace.clone(), vec![self.name.to_owned()]);
        Finding {
            kind,
            namespace,
            shards,
            problem,
            advice: advice.to_owned(),
            commands: Vec::from_iter(command),
        }
    }
}

/// The names of the fields that only one has, or whose values differ.
fn differences(a: Doc, b: Doc, ignored: &[&str]) -> Vec<String> {
    let differs = |name: &[u8]| a.get(name).zip(b.get(name)).is_none_or(|(a, b)| compare(a, b).is_ne());
    let names = a.iter().chain(b.iter().filter(|field| !a.has(field.name))).map(|field| field.name);
    let names = names.filter(|name| differs(name)).map(|name| String::from_utf8_lossy(name).into_owned());
    names.filter(|name| !ignored.contains(&name.as_str())).collect()
}

/// For an option that `collMod` can change, the value that stands for leaving it out.
fn changeable(option: &str) -> Option<ValueBuf> {
    Some(match option {
        "validator" => ValueBuf::new(raw! {}),
        "validationLevel" => ValueBuf::new("strict"),
        "validationAction" => ValueBuf::new("error"),
        "changeStreamPreAndPostImages" => ValueBuf::new(raw! { "enabled" => false }),
        _ => return None,
    })
}
