//! Runs a repair's inserts as its client's own, so that they are routed, held and authorized like any other.

use futures_util::future::BoxFuture;

use super::Router;
use crate::audit::Client;
use crate::command::Command;
use crate::command::majority;
use crate::error::{Result, fully_succeeded};
use crate::plan::REPAIR_COMMENT;
use crate::routing::Namespace;
use crate::session::Caller;
use crate::wire::{Doc, Message, Sequence};

pub struct Operator<'a> {
    pub router: &'a Router,
    pub caller: &'a Caller<'a>,
}

impl Client for Operator<'_> {
    fn insert<'a>(&'a self, namespace: &'a Namespace, document: Doc<'a>) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let body = raw! { "insert" => namespace.collection(), "writeConcern" => majority(),
            "comment" => REPAIR_COMMENT, "$db" => namespace.database() };
            let message = Message { body, sequences: vec![Sequence::new("documents", [document])] };
            let command = Command::parse(&message)?;
            let reply =
                self.router.outside_transaction(&Caller { command: &command, ..*self.caller }).await?;
            fully_succeeded(reply).map(drop)
        })
    }
}
