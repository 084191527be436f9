//! A job's transactions on one shard: each under its token, and at the pace that the shard allows.

use tokio::time::sleep;

use super::collections::with_ids;
use super::fencing_token::{Counts, FencedSession, Role, retry_pause};
use super::pace::Pace;
use super::scan::Source;
use crate::cluster::context::Cluster;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Collection, ShardId};
use crate::core::wire::{DocBuf, Sequence, ValueBuf};

pub struct Batches {
    pub token: FencedSession,
    pub pace: Pace,
}

impl Batches {
    pub async fn claim(
        cluster: &Cluster,
        collection: &Collection,
        shard: ShardId,
        role: Role,
        token: i64,
    ) -> Result<Self> {
        let (token, pace) = tokio::try_join!(
            FencedSession::claim(cluster.backend(shard)?, collection, role, token),
            Pace::new(cluster, shard, collection.namespace())
        )?;
        Ok(Batches { token, pace })
    }

    /// A statement of the current batch. An error ends the batch, with nothing written.
    ///
    /// Once a batch has written, it pins pages in the shard's cache, and other writes may wait for
    /// that room. So it must go on to its commit without waiting for anything else on that shard.
    pub async fn run(&mut self, command: DocBuf, sequences: &[Sequence]) -> Result<DocBuf> {
        self.token.run(command.doc().with("maxTimeMS", self.pace.time_limit_ms()), sequences).await
    }

    /// The documents with these `_id`s. The batch is too large if they don't fit one reply.
    pub async fn find(
        &mut self,
        source: &Source,
        ids: &[ValueBuf],
        projection: DocBuf,
    ) -> Result<Vec<DocBuf>> {
        let mut find = source.command("find");
        find.put("filter", with_ids(ids)).put("hint", "_id_").put("batchSize", ids.len() as i64 + 1);
        let reply = self.run(find.put("projection", projection).finish(), &[]).await?;
        if reply.doc().cursor_id() != 0 {
            return Err(self.give_up().await);
        }
        Ok(reply.doc().cursor_batch().docs().map(|found| reply.share(found)).collect())
    }

    /// Only for `_id`s that this batch has found in its ranges, since the shard may own the others.
    pub async fn delete(&mut self, source: &Source, ids: &[ValueBuf]) -> Result<()> {
        let deletes = list![raw! { "q" => with_ids(ids), "limit" => 0, "hint" => "_id_" }];
        self.run(source.command("delete").put("deletes", deletes).finish(), &[]).await.map(drop)
    }

    /// Ends a batch that has turned out too large, with the error that a shard gives for that.
    pub async fn give_up(&mut self) -> Error {
        self.token.abort().await;
        Error::from_shard(Error::new(Code::TRANSACTION_TOO_LARGE, "a batch is too large").to_reply())
    }

    pub async fn commit(&mut self, counts: &Counts) -> Result<()> {
        self.token.commit_counting(counts, Some(self.pace.time_limit_ms())).await
    }

    /// After a batch has failed so many times, waits until it is worth another try, or gives the error back.
    pub async fn recover(&mut self, documents: usize, tries: u32, error: Error) -> Result<()> {
        let Some(pause) = retry_pause(&error, tries) else { return Err(error) };
        self.pace.failed(documents, &error);
        sleep(pause).await;
        Ok(())
    }
}
