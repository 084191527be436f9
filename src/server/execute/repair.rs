//! Runs a repair's inserts as its client's own, so that routing, critical sections and authorization apply.

use futures_util::future::BoxFuture;

use super::Router;
use crate::cluster::session::Caller;
use crate::core::command::{Command, majority};
use crate::core::error::{Result, fully_succeeded};
use crate::core::plan::REPAIR_COMMENT;
use crate::core::routing::Namespace;
use crate::core::wire::{Doc, Message, Sequence};
use crate::insight::check::Client;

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
