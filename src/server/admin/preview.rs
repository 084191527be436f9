//! The reply to a command with `dryRun`: the bytes that it would set moving.

use std::collections::BTreeMap;

use super::Request;
use crate::cluster::balancer::{self, policy::Picture};
use crate::core::error::{Error, Result};
use crate::core::routing::{Namespace, ShardId, Table};
use crate::core::wire::{DocBuf, List};

/// The bytes to move, by collection, donor and recipient. Resharding has no single donor.
#[derive(Default)]
pub struct Preview(BTreeMap<(Namespace, Option<String>, String), i64>);

impl Preview {
    pub fn add(&mut self, table: &Table, namespace: &Namespace, (from, to): (ShardId, ShardId), bytes: i64) {
        if from != to {
            self.add_named(namespace, Some(table.shard_name(from)), table.shard_name(to), bytes);
        }
    }

    pub fn add_named(&mut self, namespace: &Namespace, from: Option<&str>, to: &str, bytes: i64) {
        *self.0.entry((namespace.clone(), from.map(str::to_owned), to.to_owned())).or_default() += bytes;
    }

    /// Adds what the balancer would do.
    pub async fn forecast(&mut self, namespace: &Namespace, picture: Picture) -> Result<()> {
        let names: BTreeMap<_, _> =
            picture.shards.iter().map(|(shard, _)| (shard.number, shard.name.clone())).collect();
        let flows = tokio::task::spawn_blocking(|| picture.forecast()).await.map_err(Error::internal)?;
        for ((from, to), bytes) in flows {
            self.add_named(
                namespace,
                names.get(&from).map(String::as_str),
                names.get(&to).map_or("", String::as_str),
                bytes,
            );
        }
        Ok(())
    }

    pub fn reply(&self) -> DocBuf {
        let flow = |((namespace, from, to), bytes): (&(Namespace, Option<String>, String), &i64)| {
            raw! { "ns" => namespace.as_str(), "from" => from, "to" => to, "bytes" => *bytes }
        };
        raw! { "dryRun" => true, "moves" => self.0.iter().map(flow).collect::<List>(), "ok" => 1.0 }
    }
}

impl Request<'_> {
    /// What the balancer would do to every collection, after `adjust`.
    pub(super) async fn preview_balancing(&self, adjust: impl Fn(&mut Picture)) -> Result<Preview> {
        let mut preview = Preview::default();
        for collection in self
            .table
            .collections()
            .filter(|own| !own.record.unsplittable && !own.record.no_balance && own.record.may_move())
        {
            let mut picture = balancer::picture(self.cluster, &self.table, collection, &[]).await?;
            adjust(&mut picture);
            preview.forecast(collection.namespace(), picture).await?;
        }
        Ok(preview)
    }
}
