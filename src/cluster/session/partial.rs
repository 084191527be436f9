//! Reads that would rather leave out a shard than wait for it.

use std::time::Duration;

use super::Caller;
use crate::cluster::backend::ReadPreference;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::support::future::boxed;

impl Caller<'_> {
    /// Keeps a tenth of the time limit for merging what the other shards have given.
    pub fn with_time_to_merge(&self) -> Self {
        let kept = Duration::from_millis(self.command.max_time_ms.unwrap_or(0) as u64 / 10);
        Caller { deadline: self.deadline.map(|deadline| deadline - kept), ..*self }
    }

    /// If the shard `is_optional`, ends a read of it at the deadline, or once it is known to be down.
    pub async fn unless_absent<T>(
        &self,
        is_optional: bool,
        shard: ShardId,
        read: impl Future<Output = Result<T>> + Send + Unpin,
    ) -> Result<T> {
        if !is_optional {
            return read.await;
        }
        let shard = self.cluster.shard(shard)?;
        let preference =
            ReadPreference::parse(self.command.read_preference.filter(|_| self.transaction.is_none()))?;
        let racing = || async {
            tokio::select! {
                biased;
                result = self.in_time(read) => return result,
                () = shard.absence() => {}
                () = shard.backend.absence(&preference) => {}
            }
            Err(Error::new(Code::NO_SUCH_MEMBER, format!("the shard {} is out of reach", shard.backend.name)))
        };
        boxed(racing).await
    }
}

/// Whether partial results leave out the shard that failed so. Time that runs out on all is an error.
pub fn is_left_out(error: &Error, has_any_answered: bool) -> bool {
    error.is_transient() || (has_any_answered && error.is(Code::MAX_TIME_EXPIRED))
}
