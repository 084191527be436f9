//! Opens change streams, and finds the documents that have moved from under them.

use futures_util::future::BoxFuture;

use super::Router;
use crate::cluster::session::Caller;
use crate::core::command::Command;
use crate::core::error::{Result, succeeded};
use crate::core::plan::watch::Order;
use crate::core::routing::Namespace;
use crate::core::wire::{DocBuf, Message, Value};
use crate::server::cursor::{Cursor, Source, relabel};
use crate::server::watch::{Finder, Watch};

impl Router {
    pub(super) async fn watch(&self, caller: &Caller<'_>, order: Order) -> Result<DocBuf> {
        let command = caller.command;
        let namespace =
            command.namespace().unwrap_or_else(|| Namespace::new(command.database, "$cmd.aggregate"));
        let (mut watch, wanted) = (
            caller.in_time(Watch::open(caller, order, self.tails.clone())).await?,
            rand::random_range(1..i64::MAX),
        );
        let reply = watch.first_reply(namespace.as_str(), wanted);
        let cursor =
            Cursor { namespace: namespace.to_string(), source: Source::Changes(Box::new(watch)), pin: None };
        Ok(relabel(reply, self.cursors.insert(cursor, wanted, caller)?, namespace.as_str()))
    }
}

impl Finder for Router {
    fn find<'a>(
        &'a self,
        caller: &'a Caller<'a>,
        namespace: &'a Namespace,
        id: Value<'a>,
    ) -> BoxFuture<'a, Result<Option<DocBuf>>> {
        Box::pin(async move {
            let body = raw! {
                "find" => namespace.collection(), "filter" => raw! { "_id" => raw! { "$eq" => id } }, "limit" => 2,
                "singleBatch" => true, "readConcern" => raw! { "level" => "majority" }, "$db" => namespace.database(),
            };
            let message = Message { body, sequences: Vec::new() };
            let command = Command::parse(&message)?;
            let reply = succeeded(self.outside_transaction(&Caller { command: &command, ..*caller }).await?)?;
            // Documents on different shards may share an `_id`, and then we can't tell which is meant.
            Ok(match Vec::from_iter(reply.doc().cursor_batch().docs())[..] {
                [found] => Some(reply.share(found)),
                _ => None,
            })
        })
    }
}
