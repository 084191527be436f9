//! Borrows a database's profiler on one member, to see who uses some of its collections without a proxy.

use std::sync::Arc;
use std::time::Duration;

use super::connections::not_ours;
use super::sightings::Use;
use crate::cluster::backend::Server;
use crate::cluster::catalog::ProfilerRecord;
use crate::cluster::context::Cluster;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::Namespace;
use crate::core::wire::{Doc, DocBuf, List};

const PROFILE: &str = "system.profile";
/// A namespace that is added to our profiler filter, so that the filter can be recognised as ours.
const MARK: &str = "_shardgate.directClients";
/// A primary mirrors some of its reads, and of its updates as reads, to warm the secondaries' caches.
const MIRRORED: &str = "command.mirrored";
const USES_MAX: i32 = 2000;
const WRITES: [&str; 4] = ["insert", "update", "remove", "bulkWrite"];
/// These fields identify a `findAndModify`, even if its command was too large to be recorded.
const SIGNS_OF_WRITES: [&str; 2] = ["nMatched", "ndeleted"];
/// Every other read has a plan, except a count without a filter on some servers.
const SIGNS_OF_READS: [&str; 2] = ["planSummary", "command.count"];
/// Monitoring agents start their pipelines with these stages, which don't count as uses.
const STATISTICS: [&str; 3] = ["$collStats", "$indexStats", "$planCacheStats"];

/// What a member says of a database's profiler.
pub struct Setting {
    level: i64,
    slow_ms: i64,
    filter: Option<DocBuf>,
}

impl Setting {
    pub async fn read(member: &Arc<Server>, database: &str) -> Result<Setting> {
        let reply = member.run(database, raw! { "profile" => -1 }).await?;
        let (reply, filter) = (reply.doc(), reply.doc().doc("filter").map(Doc::to_buf));
        Ok(Setting {
            level: reply.int("was").unwrap_or(0),
            slow_ms: reply.int("slowms").unwrap_or(100),
            filter,
        })
    }

    /// Whether an operator has set a level or a filter, which we then leave alone.
    pub fn is_taken(&self) -> bool {
        if self.has_our_filter() { self.level > 1 } else { self.level > 0 || self.filter.is_some() }
    }

    pub fn is_ours(&self) -> bool {
        self.has_our_filter() && self.level == 1
    }

    fn has_our_filter(&self) -> bool {
        self.filter.as_ref().is_some_and(|filter| filter.doc().mentions(MARK))
    }
}

pub async fn has_collection(member: &Arc<Server>, database: &str) -> Result<bool> {
    let list = raw! { "listCollections" => 1, "nameOnly" => true, "filter" => raw! { "name" => PROFILE } };
    Ok(!member.run(database, list).await?.doc().cursor_batch().is_empty())
}

/// Profiles direct uses of `names`. A filter also decides what mongod logs, so it passes slow operations too.
pub async fn turn_on(
    member: &Arc<Server>,
    database: &str,
    setting: &Setting,
    names: &[&Namespace],
) -> Result<()> {
    let names: List = names.iter().map(|name| name.as_str()).chain([MARK]).collect();
    let direct =
        raw! { "appName" => not_ours(), "ns" => raw! { "$in" => names }, MIRRORED => raw! { "$ne" => true } };
    let slow = raw! { "millis" => raw! { "$gte" => setting.slow_ms } };
    let command = raw! { "profile" => 1, "filter" => raw! { "$or" => list![direct, slow] } };
    member.run(database, command).await.map(drop)
}

/// Leaves the profiler as it was found, or as an operator has set it since, and forgets the record.
pub async fn give_back(cluster: &Cluster, record: &ProfilerRecord) -> Result<()> {
    let (members, database) = (cluster.backend(record.shard)?.servers(), &record.database);
    let member = members.iter().find(|member| member.address == record.member);
    let member =
        member.ok_or_else(|| Error::new(Code::HOST_UNREACHABLE, format!("{} is down", record.member)))?;
    let setting = Setting::read(member, database).await?;
    if setting.has_our_filter() {
        let level = if setting.is_taken() { setting.level } else { 0 };
        member.run(database, raw! { "profile" => level as i32, "filter" => "unset" }).await?;
    }
    if !record.had_collection && !setting.is_taken() {
        // A secondary refuses this, and keeps a collection of at most 1 MB that nothing writes.
        let _ = member.run(database, raw! { "drop" => PROFILE, "writeConcern" => raw! { "w" => 1 } }).await;
    }
    cluster.catalog.forget_profiler(record).await
}

/// Filters for the reads that the members of a replica set send to each other. They have no `appName`, so they
/// would pass for those of a client.
fn members_own_reads() -> List {
    // A member in its initial sync reads by UUID, which no driver does.
    let by_uuid = ["command.find", "command.count", "originatingCommand.find"];
    let mut reads: List = by_uuid.iter().map(|path| raw! { path => raw! { "$type" => "binData" } }).collect();
    // A mirrored read has no mark on 6.0, or if its command is too large to be recorded. But it has no session
    // either, which drivers give every read.
    let absent = || raw! { "$exists" => false };
    let mut mirrored = raw! {
        "command.lsid" => absent(), "appName" => absent(), "op" => raw! { "$in" => list!["query", "command"] },
    }
    .into_builder();
    SIGNS_OF_WRITES.iter().for_each(|sign| _ = mirrored.put(sign, absent()));
    reads.push(mirrored.finish());
    reads
}

/// The latest reads and writes of documents by direct clients, up to this age.
pub async fn uses(member: &Arc<Server>, database: &str, age: Duration) -> Result<Vec<Use>> {
    let signs = SIGNS_OF_WRITES.iter().chain(&SIGNS_OF_READS);
    let mut kinds: List = signs.map(|sign| raw! { sign => raw! { "$exists" => true } }).collect();
    kinds.push(raw! { "op" => raw! { "$in" => WRITES.iter().chain(&["query"]).collect::<List>() } });
    let mut harmless = members_own_reads();
    harmless.extend(
        STATISTICS.map(|stage| raw! { format!("command.pipeline.{stage}") => raw! { "$exists" => true } }),
    );
    let filter = raw! {
        "appName" => not_ours(), "client" => raw! { "$gt" => "" }, "$or" => kinds, "$nor" => harmless,
        "$expr" => raw! { "$gte" => list!["$ts", raw! { "$subtract" => list!["$$NOW", age.as_millis() as i64] }] },
    };
    let mut fields = raw! { "ns" => 1, "client" => 1, "appName" => 1, "op" => 1 }.into_builder();
    SIGNS_OF_WRITES.iter().for_each(|sign| _ = fields.put(sign, 1));
    // Read the newest entries first, since a busy profiler overwrites the oldest.
    let find = raw! {
        "find" => PROFILE, "filter" => filter, "projection" => fields.finish(), "sort" => raw! { "$natural" => -1 },
        "batchSize" => USES_MAX, "singleBatch" => true, "readConcern" => raw! { "level" => "local" },
    };
    let read = |entry: Doc| {
        Some(Use {
            namespace: Namespace::parse(entry.str("ns")?).ok()?,
            host: entry.str("client")?.to_owned(),
            app_name: entry.str("appName").map(str::to_owned),
            writes: WRITES.contains(&entry.str("op")?) || SIGNS_OF_WRITES.iter().any(|sign| entry.has(sign)),
        })
    };
    Ok(member.run(database, find).await?.doc().cursor_batch().docs().filter_map(read).collect())
}
