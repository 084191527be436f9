//! Old layouts that can't catch up, and so would fail the undo that they are kept for.

use super::Finding;
use crate::cluster::context::Cluster;
use crate::core::error::Result;
use crate::core::routing::Table;

pub async fn check(cluster: &Cluster, table: &Table) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for (namespace, old) in table.old_layouts() {
        let reports = cluster.catalog.progress_of(vec![old.record.made_by]).await?;
        findings.extend(reports.into_iter().filter_map(|report| report.problem).map(|(at, cause)| Finding {
            kind: "old-layout-stalled",
            problem: "Its old layout can't catch up, so its resharding can't be undone now.".to_owned(),
            evidence: format!("At {at}: {cause}"),
            cure: format!(
                "Remove that cause, or give the old layout up with `shardgate reshard {namespace} --release`."
            ),
            ns: Some(namespace.clone()),
        }));
    }
    Ok(findings)
}
