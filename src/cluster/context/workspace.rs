//! The collections in a shard's `_shardgate` that some requests need, made on first use.

use std::sync::Arc;

use super::LiveShard;
use crate::cluster::backend::Backend;
use crate::cluster::fence::ledger::LEDGER;
use crate::core::command::majority;
use crate::core::error::{Code, Result};
use crate::core::routing::OWN_DATABASE;

/// Where upserts are tried out. It is always empty, since nothing is ever committed to it.
pub const SCRATCH: &str = "scratch";
/// What proxies must agree on about a session. Each note expires some time after its `made`.
pub const NOTES: &str = "notes";
/// The outcomes of retryable writes that ran as implicit transactions. They expire as notes do.
pub const RECEIPTS: &str = "receipts";

/// A note lasts longer than a session lives without use.
const NOTE_SECONDS: i32 = 3600;

impl LiveShard {
    pub async fn with_workspace(&self) -> Result<&Arc<Backend>> {
        let make = async {
            let expiry = raw! { "key" => raw! { "made" => 1 }, "name" => "made", "expireAfterSeconds" => NOTE_SECONDS };
            for name in [NOTES, RECEIPTS] {
                self.backend
                    .run(OWN_DATABASE, raw! { "createIndexes" => name, "indexes" => list![&expiry] })
                    .await?;
            }
            self.create(SCRATCH).await
        };
        self.has_workspace.get_or_try_init(|| make).await.and(Ok(&self.backend))
    }

    /// A transaction can write only to a ledger that is older than its snapshot, so the first sweep makes it.
    pub(super) async fn with_ledger(&self) -> Result<&Arc<Backend>> {
        self.has_ledger.get_or_try_init(|| self.create(LEDGER)).await.and(Ok(&self.backend))
    }

    async fn create(&self, collection: &str) -> Result<()> {
        match self
            .backend
            .run(OWN_DATABASE, raw! { "create" => collection, "writeConcern" => majority() })
            .await
        {
            Err(error) if !error.is(Code::NAMESPACE_EXISTS) => Err(error),
            _ => Ok(()),
        }
    }
}
