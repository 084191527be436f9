//! Lists what a catalog from the past doesn't know: the databases and collections that have since come
//! to other shards than their primary one. Clients would otherwise get a part of them, or nothing.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bson::Uuid;
use bson::oid::ObjectId;

use super::inspection::{Found, Inspection};
use super::shard_copies;
use crate::cluster::jobs::{Listed, is_empty, user_databases};
use crate::core::key::KeyPattern;
use crate::core::routing::records::{CollectionRecord, Incomplete, ShardCopyRecord};
use crate::core::routing::{Change, Marks, Namespace};
use crate::core::wire::Doc;

/// Lists each such collection as unsharded on its primary shard, to which a repair brings the rest of it.
pub async fn list(change: &mut Change<'_>, inspection: &Inspection) -> Result<()> {
    let mut databases: BTreeMap<String, Vec<(&Found, Vec<Listed>)>> = BTreeMap::new();
    for shard in &inspection.shards {
        for database in user_databases(&shard.backend).await? {
            let mut all = Listed::all(&shard.backend, &database).await?;
            all.retain(Listed::is_data);
            databases.entry(database).or_default().extend((!all.is_empty()).then_some((shard, all)));
        }
    }
    for (database, holders) in &databases {
        let Some(primary) = primary_of(change, inspection, database, holders) else { continue };
        let mut names = BTreeSet::new();
        for (shard, all) in holders.iter().filter(|(shard, _)| shard.record.number != primary.record.number) {
            for listed in all.iter().filter(|listed| listed.immovability().is_none()) {
                let name = Namespace::new(database, listed.name());
                if change.table.collection(&name).is_none()
                    && !names.contains(&name)
                    && !is_empty(&shard.backend, &name).await?
                {
                    list_one(change, inspection, primary, &name, listed).await?;
                    names.insert(name);
                }
            }
        }
        if !names.is_empty() || primary.record.number != change.table.primary(database) {
            change.put_database(database, primary.record.name.clone(), Vec::new());
        }
    }
    Ok(())
}

/// Picks a database's primary shard. If the catalog lists none of its collections and its recorded primary
/// shard has none, that is the shard with the most of them.
fn primary_of<'s>(
    change: &Change,
    inspection: &'s Inspection,
    database: &str,
    holders: &[(&'s Found, Vec<Listed>)],
) -> Option<&'s Found> {
    let listed = change.table.primary(database);
    let stays = change.table.collections_in(database).next().is_some()
        || holders.iter().any(|(shard, _)| shard.record.number == listed);
    match stays {
        true => inspection.shards.iter().find(|shard| shard.record.number == listed),
        false => holders.iter().max_by_key(|(_, all)| all.len()).map(|(shard, _)| *shard),
    }
}

async fn list_one(
    change: &mut Change<'_>,
    inspection: &Inspection,
    primary: &Found,
    name: &Namespace,
    model: &Listed,
) -> Result<()> {
    let (primary, key) = (primary.record.number, raw! { "_id" => 1 });
    let (pattern, all) = (KeyPattern::parse(key.doc())?, change.table.shard_ids());
    // This UUID is a placeholder, which `shard_copies::find` replaces with the real one.
    let first = vec![ShardCopyRecord { shard: primary, uuid: Uuid::new(), min_cluster_time: None }];
    let record = CollectionRecord {
        shard_copies: shard_copies::find(name, first, inspection, &all).await?,
        default_collation: model.options().doc("collation").map(Doc::to_buf),
        unsplittable: true,
        may_have_orphans: true,
        restored: true,
        incomplete: Some(Incomplete::Misplaced),
        ..CollectionRecord::new(name.clone(), key, change.stamp(), ObjectId::new())
    };
    change.lay_out(record, &pattern, &vec![(pattern.full_range(), primary)], Marks::default());
    Ok(())
}
