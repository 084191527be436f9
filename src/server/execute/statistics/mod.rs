//! Asks several shards about themselves, and sums up their replies.

mod databases;
mod orphans;
mod rows;
mod sizes;

use futures_util::future::join_all;

use crate::cluster::session::{Caller, Purpose};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::{Statistics, Summary};
use crate::core::routing::{ShardId, Table};
use crate::core::wire::{Builder, DOCUMENT_BYTES_MAX, Doc, DocBuf, List};

/// Each shard's reply, without its times.
struct Replies<'a> {
    caller: &'a Caller<'a>,
    table: &'a Table,
    parts: Vec<(ShardId, DocBuf)>,
}

pub async fn run(caller: &Caller<'_>, statistics: Statistics) -> Result<DocBuf> {
    let purpose = match statistics.summary {
        // These go to the primaries, so that an opid means one operation, and in a lane that clients'
        // ordinary requests can't fill.
        Summary::Operations | Summary::Kill(_) => Purpose::Release,
        _ => Purpose::Read,
    };
    let ask = async |(shard, body): &(ShardId, DocBuf)| {
        let reply = caller.ask(*shard, body.doc(), purpose).await?;
        Ok((*shard, reply.doc().without(&["$clusterTime", "operationTime"]).finish()))
    };
    let parts = join_all(statistics.parts.iter().map(ask)).await.into_iter().collect::<Result<_>>()?;
    let table = caller.pin.map_or_else(|| caller.cluster.table(), |pin| pin.table.clone());
    let replies = Replies { caller, table: &table, parts };
    match statistics.summary {
        Summary::Databases => replies.databases().await,
        Summary::Database => replies.database().await,
        Summary::Collection { namespace, scale } => replies.collection(&namespace, scale).await,
        Summary::Validation(namespace) => replies.validation(table.sharded(&namespace)?).await,
        Summary::DataSize => Ok(replies.data_size()),
        Summary::ByShard => Ok(replies.first_and_each()),
        Summary::Operations => replies.operations(),
        Summary::Kill(id) => {
            let shard = replies.parts.first().map(|(shard, _)| table.shard_name(*shard));
            Ok(raw! { "shard" => shard, "shardid" => id, "ok" => 1.0 })
        }
    }
}

impl Replies<'_> {
    fn docs(&self) -> impl Iterator<Item = Doc<'_>> + Clone {
        self.parts.iter().map(|(_, reply)| reply.doc())
    }

    fn first(&self) -> Doc<'_> {
        self.docs().next().unwrap_or(Doc::EMPTY)
    }

    fn sum(&self, name: &str) -> i64 {
        self.docs().filter_map(|reply| reply.int(name)).sum()
    }

    fn by_shard(&self) -> DocBuf {
        let mut all = Builder::new();
        for (shard, reply) in &self.parts {
            all.put(self.table.shard_name(*shard), reply);
        }
        all.finish()
    }

    fn first_and_each(&self) -> DocBuf {
        let freed = self.first().has("bytesFreed").then(|| self.sum("bytesFreed"));
        self.first().with("bytesFreed", freed).doc().with("raw", self.by_shard())
    }

    fn operations(&self) -> Result<DocBuf> {
        let all: List = self.docs().flat_map(|reply| reply.cursor_batch().docs()).collect();
        if all.size() > DOCUMENT_BYTES_MAX || self.docs().any(|reply| reply.cursor_id() != 0) {
            let message = "the operations don't fit in one reply; add a filter, or use the stage $currentOp";
            return Err(Error::new(Code::TOO_LARGE, message));
        }
        Ok(raw! { "inprog" => all, "ok" => 1.0 })
    }
}
