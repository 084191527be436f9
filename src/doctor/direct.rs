//! What clients do, or have done, around the proxy.

use super::Finding;
use crate::error::Result;
use crate::fence::Fence;
use crate::shell;

pub async fn saved_documents(fence: &Fence) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for (namespace, count) in fence.catalog.saved_counts().await? {
        let name = shell::argument(namespace.as_str());
        findings.push(Finding {
            kind: "saved-documents",
            ns: Some(namespace),
            problem: "Writes that went around the proxy were saved from a delete, and no client sees them."
                .to_owned(),
            evidence: format!("The catalog keeps {count} of them, which `shardgate saved {name}` shows."),
            cure: format!(
                "Run `shardgate check --repair {name}`, and decide on the conflicts that it lists."
            ),
        });
    }
    Ok(findings)
}
