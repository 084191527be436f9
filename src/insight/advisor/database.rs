//! Advice for a whole database: which collections to shard, by what, which to co-locate, and which to leave alone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::facts::Facts;
use super::links::{self, Link};
use super::rating::{Rating, Verdict};
use super::{candidates, choose, commands, rated};
use crate::cluster::context::Cluster;
use crate::cluster::jobs::{Listed, Size};
use crate::cluster::traffic::percent;
use crate::cluster::traffic::samples::{Kind, weight_of};
use crate::core::error::{Code, Error, Result};
use crate::core::key::KeyPattern;
use crate::core::routing::{Namespace, Table};
use crate::core::wire::{DocBuf, ValueBuf};
use crate::insight::sampling::documents::Source;

/// Only the largest are looked at, since the samples of all are kept together.
const COLLECTIONS_MAX: usize = 24;
/// A collection with less than this share of both the bytes and the writes isn't worth sharding by itself.
const SHARE_MIN: f64 = 0.05;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Advice {
    database: String,
    shards: i64,
    collections: Vec<Proposal>,
    doubts: Vec<String>,
    commands: Vec<String>,
    ok: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Proposal {
    ns: Namespace,
    documents: i64,
    bytes: i64,
    /// The key to have, or `None` to leave the collection as it is.
    key: Option<String>,
    colocate_with: Option<Namespace>,
    reasons: Vec<String>,
}

/// A collection's place in a group.
struct Member {
    key: Rating,
    group: usize,
    reason: String,
}

pub async fn advise_database(
    cluster: &Arc<Cluster>,
    table: &Table,
    database: &str,
    shards: usize,
    span: Duration,
) -> Result<DocBuf> {
    let (listed, mut sizes) =
        (Listed::all(&*cluster.backend(table.primary(database))?, database).await?, Vec::new());
    for own in listed.iter().filter(|own| own.is_data() && !own.name().starts_with("system.")) {
        let name = Namespace::new(database, own.name());
        let size = Source::new(cluster, table, &name).await?.size();
        sizes.push((name, size));
    }
    if sizes.is_empty() {
        return Err(Error::new(
            Code::NAMESPACE_NOT_FOUND,
            format!("the database {database} has no collections"),
        ));
    }
    sizes.sort_by_key(|(name, size)| (-size.bytes, name.clone()));
    let (mut all, mut skipped) = (Vec::new(), Vec::new());
    for (name, size) in sizes {
        let facts = match all.len() < COLLECTIONS_MAX {
            true => Facts::gather(cluster, table, &name, span).await,
            false => Err(Error::new(
                Code::ILLEGAL_OPERATION,
                format!("it isn't among the {COLLECTIONS_MAX} largest"),
            )),
        };
        match facts {
            Ok(facts) => all.push(facts),
            Err(error) if error.is(Code::ILLEGAL_OPERATION) => {
                skipped.push(Proposal::leaving(name, size, format!("Not rated: {error}.")))
            }
            Err(error) => return Err(error),
        }
    }
    let groups = all.iter().map(|own| table.group_names(&own.namespace)).collect();
    let advising = tokio::task::spawn_blocking(move || propose(all, groups, shards));
    let (mut collections, doubts, commands) = advising.await.map_err(Error::internal)?;
    collections.extend(skipped);
    let advice = Advice {
        database: database.to_owned(),
        shards: shards as i64,
        collections,
        doubts,
        commands,
        ok: 1.0,
    };
    Ok(bson::serialize_to_raw_document_buf(&advice)?.into())
}

/// Gives the proposals, the doubts and the commands. The collections come largest first, each with its present group.
fn propose(
    all: Vec<Facts>,
    present: Vec<Vec<Namespace>>,
    shards: usize,
) -> (Vec<Proposal>, Vec<String>, Vec<String>) {
    let rate = |facts: Facts| {
        let keys = rated(&facts, candidates::propose(&facts), shards);
        (facts, keys)
    };
    let all = Vec::from_iter(all.into_iter().map(rate));
    let writes = |facts: &Facts| {
        weight_of(facts.operations.iter().map(|own| &own.sample).filter(|own| own.kind != Kind::Read))
    };
    let totals =
        all.iter().fold((0.0, 0.0), |sum, (own, _)| (sum.0 + own.size.bytes as f64, sum.1 + writes(own)));
    let shares =
        |facts: &Facts| (facts.size.bytes as f64 / totals.0.max(1.0), writes(facts) / totals.1.max(1.0));
    let is_large =
        |facts: &Facts| facts.present.is_some() || shares(facts).0.max(shares(facts).1) >= SHARE_MIN;
    let mut members = group(&all, &links::among(&all), shards);
    let worthy =
        Vec::from_iter(members.iter().filter(|(at, _)| is_large(&all[**at].0)).map(|(_, own)| own.group));
    members.retain(|_, own| worthy.contains(&own.group));
    // A group forms around a member that has its key already, or else around its largest.
    let anchor = |group: usize| {
        members
            .iter()
            .filter(|(_, own)| own.group == group)
            .min_by_key(|(_, own)| !own.key.is_present)
            .map(|(at, _)| *at)
    };
    let (mut proposals, mut doubts, mut first, mut later) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (at, (facts, keys)) in all.iter().enumerate() {
        let (member, (bytes, writes), name) = (members.get(&at), shares(facts), &facts.namespace);
        let share = format!("It has {} of the bytes and {} of the writes.", percent(bytes), percent(writes));
        let mut proposal = Proposal::leaving(name.clone(), facts.size, share);
        match member.map(|own| &own.key).or(choose(keys).filter(|_| is_large(facts))) {
            Some(key) => {
                let with = member
                    .and_then(|own| anchor(own.group))
                    .filter(|own| *own != at)
                    .map(|own| &all[own].0.namespace);
                let is_done = key.is_present && with.is_none_or(|with| present[at].contains(with));
                let own = if is_done { Vec::new() } else { commands(facts, key, with) };
                if with.is_some() {
                    later.extend(own)
                } else {
                    first.extend(own)
                }
                (proposal.key, proposal.colocate_with) = (Some(key.key.clone()), with.cloned());
                proposal.reasons.extend(
                    member.map(|own| own.reason.clone()).into_iter().chain(key.faults.iter().cloned()),
                );
                doubts.extend(facts.doubts().iter().map(|doubt| format!("{name}: {doubt}")));
            }
            None if is_large(facts) => {
                let best = keys.iter().min_by_key(|own| (own.verdict, own.faults.len())).map(|best| {
                    format!(
                        "No key would serve well. With {}: {}",
                        best.key,
                        [&best.faults[..], &best.refusals].concat().join(" ")
                    )
                });
                proposal.reasons.extend(best);
            }
            None => proposal.reasons.push("That is too little to be worth sharding.".to_owned()),
        }
        proposals.push(proposal);
    }
    (proposals, doubts, [first, later].concat())
}

/// Follows the links from the strongest on, as long as each collection can have the linked field as its key.
fn group(all: &[(Facts, Vec<Rating>)], links: &[Link], shards: usize) -> BTreeMap<usize, Member> {
    let mut members: BTreeMap<usize, Member> = BTreeMap::new();
    for (number, Link { ends, is_by_join, .. }) in links.iter().enumerate() {
        let present = |(at, path): &links::End| {
            let key = members.get(at).map(|own| &own.key.pattern).or(all[*at].0.present.as_ref())?;
            Some(key.is_hashed()).filter(|_| key.fields().len() == 1 && key.fields()[0].path == *path)
        };
        let is_hashed = ends.iter().find_map(present).unwrap_or(true);
        let rate = |(at, path): &links::End| {
            let key = raw! { path => if is_hashed { ValueBuf::new("hashed") } else { ValueBuf::new(1) } };
            let rating = Rating::new(&all[*at].0, KeyPattern::parse(key.doc()).ok()?, shards);
            let is_free = members.get(at).is_none_or(|own| own.key.pattern == rating.pattern);
            Some(rating).filter(|own| is_free && own.verdict < Verdict::Poor)
        };
        let [Some(a), Some(b)] = ends.each_ref().map(rate) else { continue };
        let merged = ends.each_ref().map(|(at, _)| members.get(at).map(|own| own.group));
        members
            .values_mut()
            .filter(|own| merged.contains(&Some(own.group)))
            .for_each(|own| own.group = number);
        for (key, (at, own), (other, theirs)) in [(a, &ends[0], &ends[1]), (b, &ends[1], &ends[0])] {
            let (other, what) =
                (all[*other].0.namespace.collection(), if *is_by_join { "Joins" } else { "Transactions" });
            let reason = format!("{what} tie its {own} to {other}.{theirs}, and would stay on one shard.");
            members.entry(*at).or_insert(Member { key, group: number, reason });
        }
    }
    members
}

impl Proposal {
    fn leaving(ns: Namespace, size: Size, reason: String) -> Self {
        Proposal {
            ns,
            documents: size.documents,
            bytes: size.bytes,
            key: None,
            colocate_with: None,
            reasons: vec![reason],
        }
    }
}
