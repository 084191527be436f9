//! `$out` to a sharded collection: the pipeline fills a staging collection that is sharded alike, which is then
//! renamed over the target.

use futures_util::future::BoxFuture;

use super::Router;
use crate::cluster::session::Caller;
use crate::core::command::Command;
use crate::core::error::{Result, fully_succeeded, succeeded};
use crate::core::routing::Collection;
use crate::core::task::{ShardSpec, Task};
use crate::core::wire::{DocBuf, List, Message};
use crate::server::admin;

impl Router {
    /// The future is boxed because it is recursive: it runs a command through the router that runs it.
    pub(super) fn replace<'a>(
        &'a self,
        caller: &'a Caller<'a>,
        target: &'a Collection,
    ) -> BoxFuture<'a, Result<DocBuf>> {
        Box::pin(async move {
            let (record, staging) = (&target.record, target.namespace().new_staging());
            let spec = ShardSpec {
                key: record.key.clone(),
                unique: record.unique,
                chunks: None,
                presplits_zones: false,
                unique_ids: record.unique_ids,
                like: Some(record.namespace.clone()),
                beside: None,
            };
            let into = raw! { "db" => staging.database(), "coll" => staging.collection() };
            let stages = caller.command.documents("pipeline")?;
            let mut pipeline: List = stages.iter().take(stages.len() - 1).copied().collect();
            pipeline.push(raw! { "$merge" => raw! { "into" => into, "whenMatched" => "fail" } });
            let message =
                Message { body: caller.command.body.with("pipeline", pipeline), sequences: Vec::new() };
            let filling = async {
                succeeded(self.run_job(caller, staging.clone(), Task::Shard(spec)).await?)?;
                let command = Command::parse(&message)?;
                let reply = fully_succeeded(
                    self.outside_transaction(&Caller { command: &command, ..*caller }).await?,
                )?;
                let command = raw! { "dropTarget" => true, "keepsDefinition" => true };
                succeeded(
                    self.run_job(
                        caller,
                        staging.clone(),
                        Task::Rename { to: record.namespace.clone(), command },
                    )
                    .await?,
                )?;
                let mut group =
                    self.cluster.table().collections_in(staging.database()).cloned().collect::<Vec<_>>();
                group.retain(|own| record.colocation.is_some() && own.record.colocation == record.colocation);
                if let Some(fellow) = group.first() {
                    let task = Task::Colocate { with: Some(fellow.namespace().clone()) };
                    // The collection has been replaced, so this failure is no reason to run the pipeline again.
                    if let Err(error) =
                        self.run_job(caller, record.namespace.clone(), task).await.and_then(succeeded)
                    {
                        tracing::warn!(namespace = %record.namespace, %error, "a replaced collection has left its group");
                    }
                }
                Ok(reply.doc().without(&["operationTime"]).finish())
            };
            let result = filling.await;
            if result.is_err() {
                // This follows the other two jobs, if they are still running. If it fails, the leader tidies up.
                let _ = admin::run_job(&self.cluster, staging.clone(), Task::Drop { uuid: None }).await;
            }
            result
        })
    }
}
