//! The connections of drivers that have `loadBalanced=true`.
//!
//! Such a driver can't choose a proxy. It keeps each cursor and transaction on the connection that began it, and
//! so can never end them once that connection is lost. It monitors no proxy either, and so hears that one is
//! stopping only when it sends a request.

use std::io;
use std::sync::{Arc, Weak};

use futures_util::future::join_all;

use super::connection::is_read;
use super::hello::is_hello;
use crate::cluster::auth::User;
use crate::cluster::session::Transaction;
use crate::core::command::{Command, CommandId};
use crate::core::error::{Code, Error};
use crate::core::wire::{Doc, DocBuf};
use crate::server::execute::{Router, of_error};

/// The cursors and transactions that one connection has begun. Some of them may have ended.
#[derive(Default)]
pub struct Opened {
    cursors: Vec<i64>,
    transactions: Vec<Weak<Transaction>>,
}

impl Opened {
    pub fn note(&mut self, router: &Router, command: &Command, user: Option<&Arc<User>>, reply: Doc) {
        let cursor = reply.cursor_id();
        if cursor != 0 && command.id != CommandId::GetMore {
            push(&mut self.cursors, cursor, |id| router.cursors.is_open(*id));
        }
        if command.starts_transaction
            && let Some(begun) = router.transaction_of(command, user)
        {
            let is_open = |own: &Weak<Transaction>| own.upgrade().is_some_and(|own| own.is_open());
            push(&mut self.transactions, Arc::downgrade(&begun), is_open);
        }
    }

    pub async fn end(self, router: &Router) {
        let transactions = Vec::from_iter(self.transactions.iter().filter_map(Weak::upgrade));
        tokio::join!(
            join_all(self.cursors.iter().map(|id| router.cursors.abandon(*id))),
            join_all(transactions.iter().map(|own| own.abandon_unless_committing(&router.cluster)))
        );
    }
}

/// Sends the driver to another proxy, if it would send this command again. It then also drops its idle
/// connections to this one, so the commands that it wouldn't send again go elsewhere without ever failing.
///
/// A read gets no reply but a closed connection, since Node's driver retries any other error of a `find` on the
/// same connection.
#[cold]
pub fn send_away(command: &Command) -> io::Result<Option<DocBuf>> {
    if command.starts_transaction || command.is_retryable_write() {
        let error = Error::new(Code::SHUTTING_DOWN, "this proxy is stopping, so this was not run; try again");
        Ok(Some(of_error(&error, command)))
    } else if is_read(command) && !is_hello(command) && !command.in_transaction {
        Err(io::ErrorKind::ConnectionAborted.into())
    } else {
        Ok(None)
    }
}

/// Forgets those that have ended only when the list is full, so that a request seldom has to look.
fn push<T>(list: &mut Vec<T>, new: T, is_open: impl FnMut(&T) -> bool) {
    if list.len() == list.capacity() {
        list.retain(is_open);
        list.reserve(list.len());
    }
    list.push(new);
}
