//! Checks the catalog's own records. A proxy loads only the chunks that change, so it would go on
//! serving from a catalog that the next one to start can't use.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use bson::Uuid;

use super::Audit;
use super::direct::collection_on;
use super::finding::{Finding, Report};
use crate::core::error::{Error, Result};
use crate::core::key::{KeyPattern, KeyRange};
use crate::core::routing::records::{Bounds, ChunkRecord, CollectionRecord, ShardRecord};
use crate::core::routing::{Collection, Namespace, OWN_DATABASE, Table};
use crate::core::shell;
use crate::core::wire::{DocBuf, ValueBuf};

/// How long to wait for this proxy to load the routing version that was just read.
const LOAD_WAIT: Duration = Duration::from_secs(1);

pub async fn check(audit: &Audit<'_>, report: &mut Report) -> Result<()> {
    let cluster = audit.cluster;
    let stored = cluster.catalog.load(-1).await?;
    let loaded = cluster.routes.wait_for(|table| table.version >= stored.routing.version);
    let table = tokio::time::timeout(LOAD_WAIT, loaded).await.ok();
    // The records can only be compared with a table of the same version.
    let table = table.filter(|table| table.version == stored.routing.version);
    let mut chunks: HashMap<Uuid, Vec<&ChunkRecord>> = HashMap::new();
    stored.chunks.iter().for_each(|chunk| chunks.entry(chunk.uuid).or_default().push(chunk));
    let catalog = collection_on(&cluster.catalog.backend(), &Namespace::new(OWN_DATABASE, "chunks"));
    for record in stored.collections.iter().filter(|record| audit.covers(&record.namespace)) {
        let chunks = chunks.remove(&record.uuid).unwrap_or_default();
        let model = table.as_deref().and_then(|table| Some((table, table.collection(&record.namespace)?)));
        let commands = model.map(|(table, collection)| restore(&catalog, table, collection, &chunks));
        let differs = commands.as_ref().is_some_and(|commands| !commands.is_empty());
        let mut faults = faults(record, &chunks, &stored.shards)?;
        if faults.is_empty() && differs {
            faults.push("they aren't the ones that this proxy routes by".to_owned());
        }
        if !faults.is_empty() {
            let advice = match differs {
                true => {
                    "Keep this proxy running and move nothing, and write back the chunks that it routes by"
                }
                false => {
                    "Keep the proxies running, and check again; if this stays, restore the catalog from a backup"
                }
            };
            report.findings.push(Finding {
                kind: "chunks",
                namespace: record.namespace.clone(),
                shards: Vec::new(),
                problem: format!("its chunks in the catalog are damaged: {}", faults.join("; ")),
                advice: advice.to_owned(),
                commands: commands.unwrap_or_default(),
            });
        }
    }
    Ok(())
}

fn faults(record: &CollectionRecord, chunks: &[&ChunkRecord], shards: &[ShardRecord]) -> Result<Vec<String>> {
    let pattern = KeyPattern::parse(record.key.doc()).map_err(Error::internal)?;
    let show = |bound: &DocBuf| shell::show(ValueBuf::new(bound).value());
    let (mut faults, mut ranges) = (Vec::new(), Vec::new());
    for chunk in chunks {
        let name = || format!("the chunk from {} to {}", show(&chunk.min), show(&chunk.max));
        let owner = shards.iter().find(|shard| shard.name == chunk.shard);
        if !owner.is_some_and(|owner| {
            record.shard_copies.iter().any(|shard_copy| shard_copy.shard == owner.number)
        }) {
            faults.push(format!("{} is on {}, which lacks the collection", name(), chunk.shard));
        }
        match (Bounds { min: chunk.min.clone(), max: chunk.max.clone() }).range(&pattern) {
            Ok(range) if range.min < range.max => ranges.push(range),
            _ => faults.push(format!("{} is no range of the key", name())),
        }
    }
    ranges.sort_by(|a, b| a.min.cmp(&b.min));
    let KeyRange { min: mut reached, max: end } = pattern.full_range();
    let span = |from: &_, to: &_| {
        format!("from {} to {}", show(&pattern.bound_doc(from)), show(&pattern.bound_doc(to)))
    };
    for KeyRange { min, max } in ranges {
        if min > reached {
            faults.push(format!("no chunk has the keys {}", span(&reached, &min)));
        } else if min < reached {
            faults.push(format!("two chunks have the keys {}", span(&min, (&reached).min(&max))));
        }
        reached = reached.max(max);
    }
    faults.extend((reached < end).then(|| format!("no chunk has the keys {}", span(&reached, &end))));
    Ok(faults)
}

/// The commands that make the stored chunks those of the table.
fn restore(catalog: &str, table: &Table, collection: &Collection, stored: &[&ChunkRecord]) -> Vec<String> {
    let (record, chunks) = (&collection.record, collection.chunks.all());
    let known: HashSet<_> = chunks.clone().map(|chunk| chunk.id).collect();
    let by_id = |id| shell::document(raw! { "_id" => id }.doc());
    let surplus = stored.iter().filter(|chunk| !known.contains(&chunk.id));
    let mut commands: Vec<String> =
        surplus.filter_map(|chunk| Some(format!("{catalog}.deleteOne({})", by_id(chunk.id)?))).collect();
    let stored: HashMap<_, _> = stored.iter().map(|chunk| (chunk.id, chunk)).collect();
    for chunk in chunks {
        let (Bounds { min, max }, shard) = (collection.bounds(&chunk.range), table.shard_name(chunk.shard));
        if stored.get(&chunk.id).is_some_and(|own| own.min == min && own.max == max && own.shard == shard) {
            continue;
        }
        let whole = raw! {
            "uuid" => record.uuid, "ns" => record.namespace.as_str(), "min" => min, "max" => max, "shard" => shard,
            "lastmod" => record.timestamp, "version" => table.version,
        };
        let arguments = by_id(chunk.id).zip(shell::document(whole.doc()));
        commands.extend(
            arguments.map(|(id, whole)| format!("{catalog}.replaceOne({id}, {whole}, {{upsert: true}})")),
        );
    }
    commands
}
