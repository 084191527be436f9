//! The counters of connections, traffic and operations that `serverStatus` reports.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::core::command::{Command, CommandId};
use crate::core::wire::{Doc, DocBuf};
use crate::support::clock::Moment;

/// Connections count in different stripes, so that threads seldom share a cache line.
const STRIPES: usize = 32;

pub struct Totals {
    started: Moment,
    opened: AtomicI64,
    closed: AtomicI64,
    stripes: [Traffic; STRIPES],
}

#[derive(Default)]
#[repr(align(128))]
pub struct Traffic {
    insert: AtomicI64,
    query: AtomicI64,
    update: AtomicI64,
    delete: AtomicI64,
    get_more: AtomicI64,
    command: AtomicI64,
    requests: AtomicI64,
    bytes_in: AtomicI64,
    bytes_out: AtomicI64,
}

/// Counts a connection as open until dropped.
pub struct OpenConnection<'a>(&'a Totals);

impl Totals {
    pub fn new() -> Self {
        Totals { started: Moment::now(), opened: 0.into(), closed: 0.into(), stripes: Default::default() }
    }

    pub fn connection(&self) -> OpenConnection<'_> {
        self.opened.fetch_add(1, Relaxed);
        OpenConnection(self)
    }

    pub fn traffic(&self, connection: i32) -> &Traffic {
        &self.stripes[connection as usize % STRIPES]
    }

    pub fn uptime(&self) -> Duration {
        Moment::now().since(self.started)
    }

    /// The counting sections of `serverStatus`.
    pub fn sections(&self) -> [(&'static str, DocBuf); 3] {
        let Totals { opened, closed, stripes, .. } = self;
        let sum = |of: fn(&Traffic) -> &AtomicI64| {
            stripes.iter().map(|stripe| of(stripe).load(Relaxed)).sum::<i64>()
        };
        let (closed, opened) = (closed.load(Relaxed), opened.load(Relaxed));
        let operations = raw! {
            "insert" => sum(|of| &of.insert), "query" => sum(|of| &of.query), "update" => sum(|of| &of.update),
            "delete" => sum(|of| &of.delete), "getmore" => sum(|of| &of.get_more), "command" => sum(|of| &of.command),
        };
        let network = raw! {
            "bytesIn" => sum(|of| &of.bytes_in), "bytesOut" => sum(|of| &of.bytes_out), "numRequests" => sum(|of| &of.requests),
        };
        let connections = raw! { "current" => (opened - closed) as i32, "totalCreated" => opened };
        [("connections", connections), ("network", network), ("opcounters", operations)]
    }
}

impl Traffic {
    pub fn received(&self, bytes: usize) {
        self.requests.fetch_add(1, Relaxed);
        self.bytes_in.fetch_add(bytes as i64, Relaxed);
    }

    pub fn sent(&self, bytes: usize) {
        self.bytes_out.fetch_add(bytes as i64, Relaxed);
    }

    /// As on mongod, a write counts once for each of its documents or statements.
    pub fn count(&self, command: &Command) {
        let batch = || {
            let name = command.spec().batch_field.unwrap_or_default();
            let sequences = command.sequences.iter().filter(move |sequence| sequence.name == name);
            sequences.flat_map(|sequence| sequence.docs()).chain(command.body.array(name).docs())
        };
        let (counter, count) = match command.id {
            CommandId::Find => (&self.query, 1),
            CommandId::GetMore => (&self.get_more, 1),
            CommandId::Insert => (&self.insert, batch().count()),
            CommandId::Update => (&self.update, batch().count()),
            CommandId::Delete => (&self.delete, batch().count()),
            CommandId::BulkWrite => return batch().for_each(|operation| self.count_in_bulk(operation)),
            _ => (&self.command, 1),
        };
        counter.fetch_add(count as i64, Relaxed);
    }

    fn count_in_bulk(&self, operation: Doc) {
        let counter = match operation.first().map(|kind| kind.name) {
            Some(b"insert") => &self.insert,
            Some(b"update") => &self.update,
            _ => &self.delete,
        };
        counter.fetch_add(1, Relaxed);
    }
}

impl Drop for OpenConnection<'_> {
    fn drop(&mut self) {
        self.0.closed.fetch_add(1, Relaxed);
    }
}
