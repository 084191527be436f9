//! Collections that were dropped while sharded and have come back unsharded, as `mongorestore --drop` leaves them.

use std::time::{Duration, SystemTime};

use super::{Finding, Unfit};
use crate::cluster::context::Cluster;
use crate::cluster::jobs::Listed;
use crate::core::error::{Error, Result};
use crate::core::key::KeyPattern;
use crate::core::routing::{Namespace, OWN_DATABASE, Table};
use crate::core::shell;
use crate::core::wire::Doc;

/// This long after the drop, the collection is assumed to be unsharded on purpose.
const REMEMBERED: Duration = Duration::from_secs(7 * 24 * 3600);

pub async fn check(cluster: &Cluster, table: &Table, unfit: &Unfit) -> Result<Vec<Finding>> {
    let recent = raw! {
        "time" => raw! { "$gt" => bson::DateTime::from_system_time(SystemTime::now() - REMEMBERED) },
        "what" => raw! { "$in" => list!["dropCollection", "shardCollection.end"] },
    };
    let last = raw! { "_id" => "$ns", "time" => raw! { "$last" => "$time" }, "details" => raw! { "$last" => "$details" } };
    let pipeline = list![
        raw! { "$match" => recent },
        raw! { "$sort" => raw! { "time" => 1 } },
        raw! { "$group" => last },
        raw! { "$match" => raw! { "details.unique" => raw! { "$exists" => true } } },
        raw! { "$sort" => raw! { "_id" => 1 } },
    ];
    let read = raw! { "aggregate" => "changelog", "pipeline" => pipeline, "cursor" => raw! {} };
    let mut findings = Vec::new();
    for dropped in cluster.catalog.backend().read(OWN_DATABASE, read).await? {
        let namespace = Namespace::parse(dropped.doc().str("_id").unwrap_or_default())?;
        let shard = table.primary(namespace.database());
        let primary = cluster.backend(shard)?;
        if table.collection(&namespace).is_none()
            && unfit.state_of(shard).is_none()
            && Listed::read(&primary, &namespace).await?.is_some_and(|listed| listed.immovability().is_none())
        {
            findings.push(finding(namespace, &primary.name, dropped.doc())?);
        }
    }
    Ok(findings)
}

fn finding(namespace: Namespace, shard: &str, dropped: Doc) -> Result<Finding> {
    let (details, name) = (dropped.doc("details").unwrap_or(Doc::EMPTY), shell::string(namespace.as_str()));
    let key = shell::pattern(
        &KeyPattern::parse(details.doc("key").unwrap_or(Doc::EMPTY)).map_err(Error::internal)?,
    );
    let unique = details.flag("unique");
    let mut commands =
        vec![format!(r#"sh.shardCollection({name}, {key}, {unique}, {{collation: {{locale: "simple"}}}})"#)];
    for zone in details.array("zones").docs() {
        let arguments = Vec::from_iter(zone.values().map(shell::show)).join(", ");
        commands.push(format!("sh.updateZoneKeyRange({name}, {arguments})"));
    }
    Ok(Finding {
        kind: "no-longer-sharded",
        problem: format!("It was sharded, and is now all on {shard}."),
        evidence: format!(
            "It was dropped at {} and made again, which mongorestore --drop does; a dump doesn't hold the shard key.",
            dropped.decode()?.get_datetime("time")?
        ),
        cure: format!("To shard it as it was, run: {}", commands.join("; ")),
        ns: Some(namespace),
    })
}
