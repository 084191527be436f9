//! Drives a merge by fetching from the shards' cursors.

use std::pin::pin;

use futures_util::future::join_all;

use super::merge::{Batch, Filled, Merge};
use super::{OwnershipFilter, Remote, Shelf, Workspace, index_directions};
use crate::cluster::backend::Lane;
use crate::cluster::session::{Caller, is_left_out, lenient};
use crate::core::error::{Error, Result, succeeded};
use crate::core::plan::MergeSpec;
use crate::core::routing::{ShardId, ShardSet};
use crate::core::wire::{Doc, DocBuf, List, Timestamp, cursor_reply};
use crate::support::future::boxed;

/// About how much is asked of a shard at once. With one batch per shard, it bounds a merge's memory.
pub(super) const FETCH_BYTES: usize = 2 * 1024 * 1024;
pub(super) const FETCH_DOCUMENTS_MIN: usize = 101;

/// The documents of several shards, as one stream.
pub struct Stream {
    merge: Merge,
    remotes: Vec<Remote>,
    /// The one source of a stream without remotes.
    shelf: Option<Box<Shelf>>,
    /// A batch that has been given back, and whether it was the last.
    unread: Option<(List, bool)>,
    /// If this is set, moves may bring documents to the shards while they are being read.
    pub ownership_filter: Option<OwnershipFilter>,
    /// The average size of a document in the last batch.
    document_bytes: usize,
    /// The latest `operationTime` that any shard reported.
    pub operation_time: Option<Timestamp>,
    /// Whether a shard that is out of reach may be left out, and whether one has been.
    allows_partial: bool,
    is_partial: bool,
    /// What to add to a shard's error about a division by zero, which a stage of the proxy's may have caused.
    pub division: Option<&'static str>,
    /// The temporary collections that the cursors read.
    pub workspaces: Vec<Workspace>,
}

impl Stream {
    /// Sends each shard its command.
    pub async fn open(
        caller: &Caller<'_>,
        parts: &[(ShardId, DocBuf)],
        mut spec: MergeSpec,
        allows_partial: bool,
    ) -> Result<Stream> {
        // An index's keys aren't in the Stable API.
        let is_lenient = spec.index.is_some() && caller.command.is_strict();
        let open = async |(shard, body): &(ShardId, DocBuf)| {
            let body = if is_lenient {
                caller
                    .unless_absent(allows_partial, *shard, boxed(|| caller.check_strictness(*shard)))
                    .await?;
                &lenient(body)
            } else {
                body
            };
            let sending = pin!(caller.read_part(*shard, body.doc()));
            let answer = caller.unless_absent(allows_partial, *shard, sending).await?;
            let mut remote = Remote::new(caller, *shard, &answer);
            remote.is_lenient = is_lenient;
            Ok((remote, succeeded(answer.reply)?))
        };
        // All are awaited, so that a failure leaves no cursor open on the others.
        let mut results: Vec<Result<_>> = join_all(parts.iter().map(|part| boxed(|| open(part)))).await;
        if allows_partial {
            let has_any = results.iter().any(Result::is_ok);
            results.retain(|result| !result.as_ref().is_err_and(|error| is_left_out(error, has_any)));
        }
        if let (Some(hint), [Ok((first, _)), _, ..]) = (&spec.index, &results[..]) {
            let directions = boxed(|| index_directions(hint.value(), &first.server, &first.namespace));
            spec.descending = caller.in_time(directions).await?;
        }
        let is_partial = results.len() < parts.len();
        let mut stream =
            Stream { allows_partial, is_partial, ..Stream::new(Merge::new(spec, results.len())) };
        for (index, result) in results.into_iter().enumerate() {
            let (remote, reply) = result?;
            stream.remotes.push(remote);
            stream.feed(index, &reply)?;
        }
        Ok(stream)
    }

    /// A stream of documents that the proxy already has.
    pub fn of(documents: List) -> Result<Stream> {
        let mut merge = Merge::new(MergeSpec::default(), 1);
        merge.feed(0, &documents.into_doc(), true)?;
        Ok(Stream::new(merge))
    }

    pub fn from_shelf(shelf: Shelf) -> Stream {
        let (merge, operation_time) = (Merge::new(MergeSpec::default(), 1), shelf.operation_time);
        Stream { shelf: Some(Box::new(shelf)), operation_time, ..Stream::new(merge) }
    }

    fn new(merge: Merge) -> Stream {
        Stream {
            merge,
            remotes: Vec::new(),
            shelf: None,
            unread: None,
            ownership_filter: None,
            document_bytes: 1024,
            operation_time: None,
            allows_partial: false,
            is_partial: false,
            division: None,
            workspaces: Vec::new(),
        }
    }

    /// Has the next call of [`Stream::next`] give this again, whatever size it asks for.
    pub fn unread(&mut self, batch: (List, bool)) {
        self.unread = Some(batch);
    }

    /// The next batch, and whether it is the last.
    pub async fn next(&mut self, caller: &Caller<'_>, size: Option<usize>) -> Result<(List, bool)> {
        match self.unread.take() {
            Some(batch) => Ok(batch),
            None => self.take(caller, size, false).await,
        }
    }

    /// Like [`Stream::next`], for a client's `getMore`. If an overloaded shard sheds its part, the stream can
    /// go on: the batch ends early, and the error is returned only if the batch is empty.
    pub async fn more(&mut self, caller: &Caller<'_>, size: Option<usize>) -> Result<(List, bool)> {
        self.take(caller, size, true).await.map_err(|error| match self.division {
            Some(cause) if error.to_string().contains("$divide by zero") => {
                let message = format!("{error}; unless the pipeline divides, this means that {cause}");
                Error::from_shard(error.to_reply().doc().with("errmsg", message))
            }
            _ => error,
        })
    }

    async fn take(
        &mut self,
        caller: &Caller<'_>,
        size: Option<usize>,
        may_be_short: bool,
    ) -> Result<(List, bool)> {
        let mut batch = Batch::new(size);
        let is_last = loop {
            match self.merge.fill(&mut batch)? {
                Filled::Needs(sources) => match self.fetch(caller, &sources, size).await {
                    Err(error) if may_be_short && error.is_shed() && !batch.documents.is_empty() => {
                        break false;
                    }
                    result => result?,
                },
                filled => break filled == Filled::Ended,
            }
        };
        for workspace in &self.workspaces {
            // The batch is lost with this error, so remove the labels that would let the stream go on.
            workspace.confirm().await.map_err(Error::without_labels)?;
        }
        Ok((batch.documents, is_last))
    }

    async fn fetch(&mut self, caller: &Caller<'_>, sources: &[usize], size: Option<usize>) -> Result<()> {
        if let Some(shelf) = &mut self.shelf {
            let (batch, is_last) = boxed(|| shelf.pop()).await?;
            return self.merge.feed(0, &batch, is_last);
        }
        let wanted = self.merge.wanted().map(|wanted| wanted as usize);
        let wanted = wanted.or(size.map(|size| size.max(FETCH_DOCUMENTS_MIN))).unwrap_or(usize::MAX);
        let options = raw! { "batchSize" => wanted.min(FETCH_BYTES / self.document_bytes).max(1) as i64 };
        let starved = self.remotes.iter_mut().enumerate().filter(|(index, _)| sources.contains(index));
        let fetch = async |(index, remote): (usize, &mut Remote)| {
            let (shard, more) = (remote.shard, pin!(remote.more(caller, options.doc(), Lane::Client)));
            (index, caller.unless_absent(self.allows_partial, shard, more).await.and_then(succeeded))
        };
        let mut shed = None;
        for (index, result) in join_all(starved.map(fetch)).await {
            match result {
                Err(error) if self.allows_partial && is_left_out(&error, true) => {
                    self.is_partial = true;
                    self.merge.feed(index, &DocBuf::default(), true)?;
                }
                // The other shards' batches must be kept for the retry.
                Err(error) if error.is_shed() => shed = Some(error),
                result => self.feed(index, &result?)?,
            }
        }
        shed.map_or(Ok(()), Err)
    }

    /// Gives a batch to the client. An `id` of 0 says that it is the last.
    pub fn reply(&self, namespace: &str, id: i64, is_first: bool, batch: List) -> DocBuf {
        let reply = cursor_reply(namespace, id, is_first, batch, self.operation_time);
        let cursor = reply.doc().doc("cursor").filter(|_| self.is_partial);
        cursor.map_or(reply.clone(), |cursor| {
            reply.doc().with("cursor", cursor.with("partialResultsReturned", true))
        })
    }

    fn feed(&mut self, index: usize, reply: &DocBuf) -> Result<()> {
        let batch: Doc = reply.doc().cursor_batch();
        if self.remotes[index].is_open() {
            self.document_bytes =
                batch.bytes().len().checked_div(batch.iter().count()).unwrap_or(self.document_bytes);
        }
        self.operation_time = self.operation_time.max(reply.doc().operation_time());
        let sifted = self
            .ownership_filter
            .as_ref()
            .and_then(|ownership_filter| ownership_filter.sift(self.remotes[index].shard, batch));
        self.merge.feed(index, &sifted.unwrap_or_else(|| reply.share(batch)), !self.remotes[index].is_open())
    }

    pub(super) fn remotes_mut(&mut self) -> &mut [Remote] {
        &mut self.remotes
    }

    pub fn buffered_bytes(&self) -> usize {
        self.merge.buffered_bytes() + self.shelf.as_ref().map_or(0, |shelf| shelf.buffered_bytes())
    }

    pub fn open_shards(&self) -> ShardSet {
        self.remotes.iter().filter(|remote| remote.is_open()).map(|remote| remote.shard).collect()
    }

    pub async fn kill(self) {
        join_all(self.remotes.into_iter().filter(Remote::is_open).map(Remote::kill)).await;
        join_all(self.workspaces.into_iter().map(Workspace::close)).await;
    }
}
