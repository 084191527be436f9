//! Zones, draining, and a collection's options for the balancer.

use bson::oid::ObjectId;

use super::super::reshard::old_layout::check_may_drain;
use crate::core::error::{Code, Error, Result};
use crate::core::key::KeyPattern;
use crate::core::routing::records::{Bounds, ShardRecord, ZoneRecord};
use crate::core::routing::zones::{self, Zones};
use crate::core::routing::{Change, Namespace, ShardId, Table};
use crate::core::task::{CollectionOptions, Setting};
use crate::core::wire::Builder;

pub fn apply(change: &mut Change, setting: &Setting) -> Result<()> {
    match setting {
        Setting::Collection { namespace, options } => set_options(change, namespace, options),
        Setting::ShardZone { shard, zone, is_member } => set_membership(change, *shard, zone, *is_member),
        Setting::ZoneRange { namespace, bounds, zone } => {
            set_range(change, namespace, bounds, zone.as_deref())?;
            let table = change.table;
            let group = table.collection(namespace).into_iter().flat_map(|own| table.group(own));
            group.filter(|own| own.namespace() != namespace).try_for_each(|own| {
                set_range(change, own.namespace(), &bounds.under(&own.pattern), zone.as_deref())
            })
        }
        Setting::Draining { shard, is_draining } => set_draining(change, *shard, *is_draining),
        Setting::Address { shard, host } => change.put_address(*shard, host),
    }
}

fn set_options(change: &mut Change, namespace: &Namespace, options: &CollectionOptions) -> Result<()> {
    for member in change.table.group(change.table.sharded(namespace)?) {
        let mut record = member.record.clone();
        record.no_balance = options.no_balance.unwrap_or(record.no_balance);
        record.max_chunk_size_bytes =
            options.chunk_bytes.or(record.max_chunk_size_bytes).filter(|&bytes| bytes > 0);
        record.defragment_collection = options.defragments.unwrap_or(record.defragment_collection);
        record.enable_auto_merge = options.merges.or(record.enable_auto_merge);
        record.balance_by_load = options.by_load.unwrap_or(record.balance_by_load);
        // A group is balanced as one, but each member has its own say in whether it may move.
        if member.namespace() == namespace {
            record.permit_migrations = (!options.may_move.unwrap_or(record.may_move())).then_some(false);
            record.allow_direct_clients =
                options.allows_direct_clients.unwrap_or(record.allow_direct_clients);
            record.direct_clients.retain(|_| !record.allow_direct_clients);
        }
        change.adjust_collection(record);
    }
    Ok(())
}

fn set_membership(change: &mut Change, id: ShardId, zone: &str, is_member: bool) -> Result<()> {
    let mut shard = change.table.shard(id)?.clone();
    if shard.tags.iter().any(|tag| tag == zone) == is_member {
        return Ok(());
    }
    if is_member {
        shard.tags.push(zone.to_owned());
    } else {
        check_not_last(change.table, &shard, zone)?;
        shard.tags.retain(|tag| tag != zone);
    }
    change.put_shard(shard);
    Ok(())
}

fn set_draining(change: &mut Change, id: ShardId, draining: bool) -> Result<()> {
    let shard = change.table.shard(id)?;
    if draining {
        check_may_leave(change.table, shard)?;
        check_may_drain(change.table, id)?;
    }
    change.log(
        if draining { "removeShard.start" } else { "removeShard.stop" },
        "",
        raw! { "shard" => &shard.name },
    );
    change.put_shard(ShardRecord { draining, ..shard.clone() });
    Ok(())
}

pub fn check_may_leave(table: &Table, shard: &ShardRecord) -> Result<()> {
    if !table.shards().iter().any(|other| other.number != shard.number && !other.draining) {
        return Err(Error::new(
            Code::ILLEGAL_OPERATION,
            format!("{} is the last shard; add another first", shard.name),
        ));
    }
    shard.tags.iter().try_for_each(|zone| check_not_last(table, shard, zone))
}

fn check_not_last(table: &Table, shard: &ShardRecord, zone: &str) -> Result<()> {
    let has_other =
        table.shards().iter().any(|other| other.number != shard.number && other.takes(Some(zone)));
    match table.zones().iter().find(|range| range.tag == zone && !has_other) {
        None => Ok(()),
        Some(range) => Err(Error::new(
            Code(163, "ZoneStillInUse"),
            format!(
                "{} is the last shard of the zone {zone:?}, which {} uses; add another shard to the zone, or remove its ranges",
                shard.name, range.ns
            ),
        )),
    }
}

fn set_range(change: &mut Change, namespace: &Namespace, bounds: &Bounds, zone: Option<&str>) -> Result<()> {
    let table = change.table;
    let collection = table.collection(namespace).filter(|own| !own.record.unsplittable);
    let pattern = match collection {
        Some(collection) => collection.pattern.clone(),
        None => guess_pattern(table.zones_of(namespace), bounds)?,
    };
    let range = zones::range(bounds.min.doc(), bounds.max.doc(), &pattern)?;
    let is_same =
        |old: &ZoneRecord| zones::range(old.min.doc(), old.max.doc(), &pattern).is_ok_and(|old| old == range);
    let mut all: Vec<ZoneRecord> = table.zones_of(namespace).cloned().collect();
    match zone {
        None => all.retain(|old| !is_same(old)),
        Some(zone) if all.iter().any(|old| is_same(old) && old.tag == zone) => {}
        Some(zone) if !table.shards().iter().any(|shard| shard.takes(Some(zone))) => {
            return Err(zones::not_found(zone));
        }
        Some(zone) => {
            let Bounds { min, max } = collection.map_or_else(|| bounds.clone(), |own| own.bounds(&range));
            all.push(ZoneRecord {
                id: ObjectId::new(),
                ns: namespace.clone(),
                min,
                max,
                tag: zone.to_owned(),
            });
            Zones::new(&all, &pattern)?;
        }
    }
    change.put_zones(namespace, all);
    Ok(())
}

/// Guesses the shard key of a collection that isn't sharded yet, from the zone bound with the most fields.
fn guess_pattern<'a>(zones: impl Iterator<Item = &'a ZoneRecord>, new: &'a Bounds) -> Result<KeyPattern> {
    let bounds = zones.map(|zone| &zone.min).chain([&new.min]);
    let mut pattern = Builder::new();
    for field in
        bounds.max_by_key(|bound| bound.doc().iter().count()).into_iter().flat_map(|bound| bound.doc())
    {
        pattern.put(field.name, 1);
    }
    KeyPattern::parse(pattern.finish().doc())
        .map_err(|error| Error::new(Code::SHARD_KEY_NOT_FOUND, error.to_string()))
}
