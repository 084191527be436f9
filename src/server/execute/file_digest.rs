//! `filemd5` of a GridFS file whose chunks are sharded.

use futures_util::future::BoxFuture;

use super::Router;
use crate::cluster::session::Caller;
use crate::core::command::Command;
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::routing::Namespace;
use crate::core::wire::{DocBuf, Message};

/// The GridFS chunks in one query, about 8 MB at their usual size. Separate queries leave no cursor open.
const PAGE_CHUNKS: i32 = 32;

impl Router {
    /// The future is boxed because it is recursive: it runs commands through the router that runs it.
    pub(super) fn file_digest<'a>(
        &'a self,
        caller: &'a Caller<'a>,
        chunks: Namespace,
    ) -> BoxFuture<'a, Result<DocBuf>> {
        Box::pin(async move {
            let (mut digest, mut count) = (md5::Context::new(), 0);
            loop {
                let page = self.chunks_from(caller, &chunks, count).await?;
                if page.doc().cursor_batch().is_empty() {
                    return Ok(
                        raw! { "numChunks" => count, "md5" => format!("{:x}", digest.finalize()), "ok" => 1.0 },
                    );
                }
                for chunk in page.doc().cursor_batch().docs() {
                    if chunk.int("n") != Some(count.into()) {
                        let cause = format!("chunks out of order: the file lacks its chunk {count}");
                        return Err(Error::new(Code(10040, "Location10040"), cause));
                    }
                    let (subtype, bytes) =
                        chunk.get("data").and_then(|data| data.as_binary()).ok_or_else(|| {
                            Error::new(
                                Code::TYPE_MISMATCH,
                                format!("the file's chunk {count} has no binary data"),
                            )
                        })?;
                    // The old binary subtype starts with its length again.
                    digest.consume(bytes.get(if subtype == 2 { 4 } else { 0 }..).unwrap_or_default());
                    count += 1;
                }
            }
        })
    }

    async fn chunks_from(&self, caller: &Caller<'_>, chunks: &Namespace, first: i32) -> Result<DocBuf> {
        let asked = caller.command;
        let find = raw! {
            "find" => chunks.collection(),
            "filter" => raw! { "files_id" => raw! { "$eq" => asked.subject }, "n" => raw! { "$gte" => first } },
            "sort" => raw! { "files_id" => 1, "n" => 1 }, "limit" => PAGE_CHUNKS, "singleBatch" => true,
            "$readPreference" => asked.read_preference,
        };
        let message = Message { body: asked.derive(find).finish(), sequences: Vec::new() };
        let command = Command::parse(&message)?;
        succeeded(self.outside_transaction(&Caller { command: &command, ..*caller }).await?)
    }
}
