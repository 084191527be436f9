//! Refuses a shard key with a field that the documents lack, which is nearly always a mistake. They would all
//! have null there, and if it is the key's first field they would all stay on one shard.

use std::collections::BTreeSet;

use super::Request;
use crate::core::error::{Code, Error, Result};
use crate::core::key::{Found, KeyPattern, find};
use crate::core::routing::Namespace;
use crate::core::shell;
use crate::core::spelling;
use crate::core::wire::Doc;
use crate::insight::sampling::documents::Source;

const SAMPLED: usize = 1000;

impl Request<'_> {
    /// `force` is the option that skips this check, for the error message.
    pub(super) async fn check_fields(
        &self,
        namespace: &Namespace,
        pattern: &KeyPattern,
        force: &str,
    ) -> Result<()> {
        let source = Source::new(self.cluster, &self.table, namespace).await?;
        let sample = source.sample(source.affordable(SAMPLED), None).await?;
        let is_absent = |path: &&str| {
            !sample.is_empty()
                && sample.iter().all(|document| matches!(find(document.doc(), path), Found::Missing))
        };
        let Some(absent) = pattern.fields().iter().map(|field| field.path.as_str()).find(is_absent) else {
            return Ok(());
        };
        let mut paths = BTreeSet::new();
        for document in &sample {
            list_paths(document.doc(), "", absent.split('.').count(), &mut paths);
        }
        let meant =
            spelling::closest(absent, &paths).map(|path| format!("did you mean {}? ", shell::string(path)));
        Err(Error::new(
            Code::BAD_VALUE,
            format!(
                "none of {} sampled documents of {namespace} has the field {}; {}To use that key all the same, add {force}",
                sample.len(),
                shell::string(absent),
                meant.unwrap_or_else(|| "check its name. ".to_owned())
            ),
        ))
    }
}

/// Adds the paths that have `depth` parts below `prefix`.
fn list_paths(document: Doc, prefix: &str, depth: usize, paths: &mut BTreeSet<String>) {
    for field in document {
        let path = format!("{prefix}{}", String::from_utf8_lossy(field.name));
        match field.value.as_doc() {
            _ if depth == 1 => _ = paths.insert(path),
            Some(inner) => list_paths(inner, &(path + "."), depth - 1, paths),
            None => {}
        }
    }
}
