//! `adviseShardKey` and `diagnoseCluster`.

use std::sync::Arc;
use std::time::Duration;

use super::Request;
use crate::cluster::catalog::TRAFFIC_KEPT;
use crate::cluster::context::Cluster;
use crate::core::error::{Code, Error, Result};
use crate::core::key::KeyPattern;
use crate::core::wire::{DocBuf, Value};
use crate::insight::advisor;
use crate::insight::doctor;

const KEYS_MAX: usize = 20;
const SHARDS_MAX: i64 = 1000;
/// The number of shards to assume while the cluster has only one.
const SHARDS_ASSUMED: usize = 3;

impl Request<'_> {
    pub(super) async fn advise(&self) -> Result<DocBuf> {
        let given = self.optional("keys", |keys| {
            keys.as_array()?.values().map(Value::as_doc).collect::<Option<Vec<_>>>()
        })?;
        let keys =
            given.unwrap_or_default().into_iter().map(KeyPattern::parse).collect::<Result<Vec<_>, _>>();
        let keys = keys.map_err(|error| Error::new(Code::BAD_VALUE, error.to_string()))?;
        if keys.len() > KEYS_MAX {
            return Err(Error::new(Code::BAD_VALUE, format!("give up to {KEYS_MAX} keys at once")));
        }
        let shards = match (
            self.optional("shards", Value::as_int)?,
            self.table.shards().iter().filter(|shard| !shard.draining).count(),
        ) {
            (Some(shards @ 2..=SHARDS_MAX), _) => shards as usize,
            (Some(_), _) => {
                return Err(Error::new(Code::BAD_VALUE, format!("shards must be 2 to {SHARDS_MAX}")));
            }
            (None, ..2) => SHARDS_ASSUMED,
            (None, present) => present,
        };
        let span = match self.optional("lastSeconds", Value::as_int)? {
            None => TRAFFIC_KEPT,
            Some(seconds @ 1..) => Duration::from_secs(seconds.unsigned_abs()).min(TRAFFIC_KEPT),
            Some(_) => return Err(Error::new(Code::BAD_VALUE, "lastSeconds must be 1 or more")),
        };
        match self.subject()? {
            name if name.contains('.') => {}
            _ if !keys.is_empty() => {
                return Err(Error::new(Code::BAD_VALUE, "to rate keys, name one collection"));
            }
            database => {
                return Box::pin(advisor::advise_database(self.cluster, &self.table, database, shards, span))
                    .await;
            }
        }
        advisor::advise(self.cluster, &self.table, &self.namespace()?, keys, shards, span).await
    }
}

pub async fn diagnose(cluster: &Arc<Cluster>) -> Result<DocBuf> {
    let diagnosis = Box::pin(doctor::diagnose(cluster)).await?;
    Ok(DocBuf::from(bson::serialize_to_raw_document_buf(&diagnosis)?).doc().with("ok", 1.0))
}
