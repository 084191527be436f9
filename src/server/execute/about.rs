//! Commands about the server itself, which shells and drivers send when they connect.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout;

use super::Router;
use crate::cluster::session::{Caller, Purpose};
use crate::core::error::Result;
use crate::core::wire::DocBuf;
use crate::support::future::boxed;

const OLDEST_SHARD_WAIT: Duration = Duration::from_secs(2);

impl Router {
    /// Asks the oldest shard. These commands concern no data, so another can stand in while it is silent.
    pub(super) async fn about_server(&self, caller: &Caller<'_>) -> Result<DocBuf> {
        let table = self.cluster.table();
        let oldest = self.cluster.shard(table.default_shard())?;
        let from_another = async {
            let _ = timeout(OLDEST_SHARD_WAIT, oldest.absence()).await;
            let mut answers = FuturesUnordered::new();
            for shard in table.shard_ids().iter().filter(|&shard| shard != oldest.id) {
                answers.push(caller.send(shard, caller.command.body, &[], Purpose::Read));
            }
            while let Some(answer) = answers.next().await {
                if let Ok(answer) = answer {
                    return Some(answer.reply);
                }
            }
            None
        };
        tokio::select! {
            biased;
            result = boxed(|| self.outside_transaction(caller)) => result,
            Some(reply) = from_another => Ok(reply),
        }
    }
}
