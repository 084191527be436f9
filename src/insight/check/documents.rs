//! Reads suspect `_id`s again, to confirm hidden documents, invalid keys and duplicate `_id`s.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::try_join_all;

use super::calm::Calm;
use super::direct::collection_on;
use super::finding::{Finding, Report, repair_command};
use super::orphans::Doubts;
use super::repair::Hidden;
use super::scan::{self, Holder, Row, Standing};
use crate::cluster::catalog::Origin;
use crate::cluster::context::Cluster;
use crate::cluster::jobs::with_ids;
use crate::core::error::{Error, Result};
use crate::core::key::Key;
use crate::core::routing::{Collection, Namespace, Table};
use crate::core::shell::{self, EXACT};
use crate::core::wire::{Builder, DocBuf, Value, ValueBuf};

struct Judge<'a> {
    cluster: &'a Cluster,
    table: &'a Table,
    collection: &'a Collection,
}

/// Gives the hidden documents, and reports the rest.
pub async fn confirm(
    cluster: &Arc<Cluster>,
    namespace: &Namespace,
    suspects: &[ValueBuf],
    doubts: &mut Doubts,
    report: &mut Report,
) -> Result<Vec<Hidden>> {
    if suspects.is_empty() {
        return Ok(Vec::new());
    }
    let mut calm = Calm::for_documents(cluster, namespace);
    while let Some(table) = calm.next().await? {
        let Some(collection) = table.collection(namespace) else { return Ok(Vec::new()) };
        let holders = scan::holders(cluster, &table, collection).await?;
        let judge = Judge { cluster, table: &table, collection };
        let (all, mut findings) = (lasting_copies(&holders, collection, suspects).await?, Vec::new());
        let mut hidden = doubts.hidden(cluster, collection, &Vec::from_iter(all.values().flatten())).await?;
        for copies in all.values() {
            findings.extend(judge.judge(copies, &mut hidden)?);
        }
        if (findings.is_empty() && hidden.is_empty()) || calm.has_lasted(&table).await? {
            report.findings.extend(findings);
            return Ok(hidden);
        }
    }
    report.give_up(namespace, "some documents");
    Ok(Vec::new())
}

/// The copies of each `_id` that all existed at one instant: those that two rounds of reads find under
/// the same record id. One that a client has deleted, and inserted again elsewhere, can't count twice.
async fn lasting_copies(
    holders: &[Holder],
    collection: &Collection,
    ids: &[ValueBuf],
) -> Result<BTreeMap<Key, Vec<Row>>> {
    let read = async |holder: &Holder| {
        let mut find = scan::find(collection, with_ids(ids));
        // A deposed primary would answer any other read, from before a move.
        find.put("readConcern", raw! { "level" => "linearizable" }).put("showRecordId", true);
        find.put("batchSize", ids.len() as i64 + 1);
        let found = holder.backend.read(collection.namespace().database(), find.finish()).await?;
        Ok::<_, Error>(found.into_iter().map(|document| Row::new(holder.shard, document)).collect::<Vec<_>>())
    };
    let record = |row: &Row| row.document.doc().get("$recordId").map(Value::to_buf);
    let first = try_join_all(holders.iter().map(read)).await?;
    let second = try_join_all(holders.iter().map(read)).await?;
    let mut copies: BTreeMap<Key, Vec<Row>> = BTreeMap::new();
    for (before, rows) in first.iter().zip(second) {
        let before: Vec<_> = before.iter().map(record).collect();
        for row in rows.into_iter().filter(|row| before.contains(&record(row))) {
            copies.entry(row.order.clone()).or_default().push(row);
        }
    }
    Ok(copies)
}

impl Judge<'_> {
    /// Judges the copies of one `_id`. Misplaced ones are added to `hidden`, and other faults are returned.
    fn judge(&self, copies: &[Row], hidden: &mut Vec<Hidden>) -> Result<Vec<Finding>> {
        let is_owned = |copy: &&Row| matches!(copy.standing(self.collection), Standing::Owned);
        let owned: Vec<&Row> = copies.iter().filter(is_owned).collect();
        let mut findings = Vec::new();
        for copy in copies {
            match copy.standing(self.collection) {
                Standing::Misplaced { owner } => {
                    let finding = Some(self.misplaced(copy, self.table.shard_name(owner)));
                    hidden.push(Hidden {
                        shard: copy.shard,
                        id: copy.id().to_buf(),
                        origin: Origin::Misplaced,
                        finding,
                    });
                }
                Standing::Keyless(cause) => findings.push(self.keyless(copy, &cause)?),
                Standing::Owned | Standing::Incoming | Standing::Orphan => {}
            }
        }
        findings.extend((owned.len() > 1).then(|| self.duplicate(&owned)));
        Ok(findings)
    }

    fn misplaced(&self, copy: &Row, owner: &str) -> Finding {
        let problem = format!(
            "the document with _id {} is on {}, but its key {} belongs to {owner}, and no move left it there",
            shell::show(copy.id()),
            self.shard(copy),
            shell::show(ValueBuf::new(self.key(copy)).value()),
        );
        let advice = format!("Run {}", repair_command(self.collection.namespace()));
        self.finding("misplaced", &[copy], problem, advice, None)
    }

    fn keyless(&self, copy: &Row, cause: &str) -> Result<Finding> {
        let problem = format!(
            "the document with _id {} on {} has no valid key: {cause}",
            shell::show(copy.id()),
            self.shard(copy)
        );
        let advice = format!(
            "Set it aside in {}, then give it a valid key and insert it through the proxy",
            self.aside()
        );
        let command = self.set_aside(copy, &self.on_shard(copy)?, by_id(copy));
        Ok(self.finding("invalid-key", &[copy], problem, advice, command))
    }

    fn duplicate(&self, copies: &[&Row]) -> Finding {
        let place = |copy: &&Row| {
            format!("{} on {}", shell::show(ValueBuf::new(self.key(copy)).value()), self.shard(copy))
        };
        let problem = format!(
            "the _id {} stands more than once, with the keys {}; no move can bring these onto one shard",
            shell::show(copies[0].id()),
            copies.iter().map(place).collect::<Vec<_>>().join(" and "),
        );
        let advice = format!(
            "Keep the first and set the rest aside in {}; insert those that are wanted under a new _id",
            self.aside()
        );
        let source = shell::through_proxy(self.collection.namespace());
        let set_aside = |copy: &&Row| {
            let mut filter = by_id(copy).doc().without(&[]);
            for field in self.key(copy).doc().iter().filter(|field| field.name != b"_id") {
                filter.put(field.name, raw! { "$eq" => field.value });
            }
            self.set_aside(copy, &source, filter.finish())
        };
        self.finding("duplicate-id", copies, problem, advice, copies[1..].iter().filter_map(set_aside))
    }

    /// A mongosh command that moves a document to the `_set_aside` collection. It is wrapped there, so that
    /// any number of documents with one `_id` fit. The collation is the simple one, since under the
    /// collection's the filter could match the copy that is to stay.
    fn set_aside(&self, copy: &Row, source: &str, filter: DocBuf) -> Option<String> {
        let (filter, shard) = (shell::document(filter.doc())?, shell::string(self.shard(copy)));
        let (target, simple) = (shell::through_proxy(&self.aside()), r#"{collation: {locale: "simple"}}"#);
        Some(format!(
            "{source}.find({filter}, {{}}, {{...{EXACT}, ...{simple}}}).forEach(document => \
             {target}.insertOne({{shard: {shard}, document}}, {}) && {source}.deleteOne({filter}, {simple}))",
            shell::DURABLE
        ))
    }

    fn finding(
        &self,
        kind: &'static str,
        copies: &[&Row],
        problem: String,
        advice: String,
        commands: impl IntoIterator<Item = String>,
    ) -> Finding {
        let shards = copies.iter().map(|copy| self.shard(copy).to_owned()).collect();
        let namespace = self.collection.namespace().clone();
        Finding { kind, namespace, shards, problem, advice, commands: commands.into_iter().collect() }
    }

    /// The values of a valid key, unhashed.
    fn key(&self, copy: &Row) -> DocBuf {
        let mut key = Builder::new();
        for field in self.collection.pattern.fields() {
            let (parents, name) = field.path.rsplit_once('.').unwrap_or(("", &field.path));
            let parent =
                parents.split_terminator('.').try_fold(copy.document.doc(), |doc, part| doc.doc(part));
            key.put(&field.path, parent.and_then(|parent| parent.get(name)).unwrap_or(Value::NULL));
        }
        key.finish()
    }

    fn aside(&self) -> Namespace {
        let namespace = self.collection.namespace();
        Namespace::new(namespace.database(), &format!("{}_set_aside", namespace.collection()))
    }

    fn shard(&self, copy: &Row) -> &str {
        self.table.shard_name(copy.shard)
    }

    fn on_shard(&self, copy: &Row) -> Result<String> {
        Ok(collection_on(&*self.cluster.backend(copy.shard)?, self.collection.namespace()))
    }
}

fn by_id(copy: &Row) -> DocBuf {
    raw! { "_id" => raw! { "$eq" => copy.id() } }
}
