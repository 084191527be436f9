//! Forwarding to one shard, and merging cursors from several.

use std::sync::Arc;

use super::Router;
use crate::cluster::backend::{Backend, around_notablescan};
use crate::cluster::context::Cluster;
use crate::cluster::fence::Pin;
use crate::cluster::session::{Caller, Purpose};
use crate::core::command::CommandId;
use crate::core::error::Result;
use crate::core::plan::{Forward, Scatter, can_be_filtered_by_proxy};
use crate::core::routing::{Namespace, ShardId, ShardSet};
use crate::core::wire::DocBuf;
use crate::server::cursor::{Cursor, OwnershipFilter, Remote, Source, Stream, relabel};
use crate::support::future::boxed;

impl Router {
    pub(super) async fn forward(&self, caller: &Caller<'_>, forward: Forward) -> Result<DocBuf> {
        let Forward { shard, body, writes, lifetime, cursor_namespace } = forward;
        let command = caller.command;
        // With a first batch of 0, `$out` and `$merge` would write in a `getMore`, under a reader's pin.
        let writing = (writes && command.id == CommandId::Aggregate && command.body.has("cursor"))
            .then(|| body.as_ref().map_or(command.body, DocBuf::doc));
        let body = writing.map(|body| body.with("cursor", raw! {})).or(body);
        let body = body.as_ref().map_or(command.body, DocBuf::doc);
        let catalog = &caller.cluster.catalog;
        let settings_write = match shard == ShardId::CATALOG && writes {
            true => Some(boxed(|| unsealed(caller.cluster)).await?),
            false => None,
        };
        let mut answer = caller
            .relay(shard, body, command.sequences, if writes { Purpose::Write } else { Purpose::Read })
            .await?;
        if let Some((set, lifted)) = &settings_write {
            boxed(|| catalog.confirm(set, *lifted)).await?;
        }
        // MongoDB's own `config` is exempt from `notablescan`.
        if shard == ShardId::CATALOG
            && let Some(hinted) = around_notablescan(body, answer.reply.doc())
        {
            answer = boxed(|| caller.send(shard, hinted.doc(), &[], Purpose::Read)).await?;
        }
        let remote = (answer.reply.doc().cursor_id() != 0).then(|| Remote::new(caller, shard, &answer));
        let Some(remote) = remote else {
            return Ok(match cursor_namespace {
                Some(namespace) => relabel(answer.reply, 0, namespace.as_str()),
                None => answer.reply,
            });
        };
        let namespace =
            cursor_namespace.map_or_else(|| remote.namespace.clone(), |namespace| namespace.to_string());
        let pin = cursor_pin(caller, [shard].into_iter().collect());
        let cursor = Cursor { namespace: namespace.clone(), source: Source::Whole(remote, lifetime), pin };
        let id = self.cursors.insert(cursor, answer.reply.doc().cursor_id(), caller)?;
        Ok(relabel(answer.reply, id, &namespace))
    }

    pub(super) async fn scatter(&self, caller: &Caller<'_>, scatter: Scatter) -> Result<DocBuf> {
        let opener = if scatter.allows_partial { &caller.with_time_to_merge() } else { caller };
        let mut stream = Stream::open(opener, &scatter.parts, scatter.merge, scatter.allows_partial).await?;
        if !stream.open_shards().is_empty() {
            stream.ownership_filter = scatter
                .parts
                .first()
                .and_then(|(_, find)| ownership_filter(caller, &scatter.namespace, find));
        }
        self.serve(caller, stream, scatter.namespace.as_str(), scatter.first_batch, scatter.is_single_batch)
            .await
    }

    /// Replies with the stream's first batch, and keeps the rest as a cursor.
    pub(super) async fn serve(
        &self,
        caller: &Caller<'_>,
        mut stream: Stream,
        namespace: &str,
        size: usize,
        is_single_batch: bool,
    ) -> Result<DocBuf> {
        let (batch, is_last) = stream.next(caller, Some(size)).await?;
        if is_last || is_single_batch {
            let reply = stream.reply(namespace, 0, true, batch);
            stream.kill().await;
            return Ok(reply);
        }
        let wanted = rand::random_range(1..i64::MAX);
        let (reply, pin) =
            (stream.reply(namespace, wanted, true, batch), cursor_pin(caller, stream.open_shards()));
        if let (Some(pin), Some(_)) = (&pin, &stream.ownership_filter) {
            pin.shield(&stream.open_shards());
        }
        let cursor =
            Cursor { namespace: namespace.to_owned(), source: Source::Merged(Box::new(stream)), pin };
        Ok(relabel(reply, self.cursors.insert(cursor, wanted, caller)?, namespace))
    }
}

/// The filter for the proxy to apply, if any. `find` is what the shards were sent, and already has an
/// ownership filter if the collection may have orphans.
fn ownership_filter(caller: &Caller, namespace: &Namespace, find: &DocBuf) -> Option<OwnershipFilter> {
    let table = &caller.pin?.table;
    let collection = table.collection(namespace).filter(|own| !own.record.may_have_orphans)?;
    can_be_filtered_by_proxy(find.doc(), &collection.pattern).then(|| OwnershipFilter {
        routes: caller.cluster.routes.clone(),
        table: table.clone(),
        collection: collection.clone(),
    })
}

/// The pin for a new cursor. A transaction's cursors need none, since they end with it and its pins cover
/// them.
fn cursor_pin(caller: &Caller, shards: ShardSet) -> Option<Pin> {
    caller.pin.filter(|_| caller.transaction.is_none()).cloned().inspect(|pin| pin.narrow(shards))
}

/// Waits while the catalog moves, and gives its replica set with the last seal.
async fn unsealed(cluster: &Arc<Cluster>) -> Result<(Arc<Backend>, i64)> {
    let lifted = cluster.catalog.await_unsealed().await?;
    cluster.reload().await?;
    Ok((cluster.backend(ShardId::CATALOG)?, lifted))
}
