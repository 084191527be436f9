//! Decides which shard's event comes next, and whether it is real. No I/O.

use std::collections::VecDeque;
use std::sync::Arc;

use super::shard_events::ShardEvents;
use crate::core::plan::watch::token::{Position, Token};
use crate::core::routing::{Namespace, OrderingEvent, OrderingPoint, ShardId, Table};
use crate::core::wire::{DocBuf, Timestamp};

pub struct Merge {
    scope: Namespace,
    pub table: Arc<Table>,
    /// Each shard's events, sorted by shard id.
    pub sources: Vec<ShardEvents>,
    /// The ordering points from the first that some shard's stream hasn't passed, up to the table's version.
    ordering_points: VecDeque<OrderingPoint>,
    pub ordering_points_seen: usize,
    /// Whether the cluster has only ever been its first replica set. The stream then uses that set's own
    /// resume tokens, which work with or without a proxy.
    pub is_plain: bool,
    pub is_invalidated: bool,
    /// The time of the last event.
    time: Timestamp,
}

impl Merge {
    pub fn new(scope: Namespace, table: Arc<Table>, sources: Vec<ShardEvents>) -> Merge {
        let (ordering_points, time) = (VecDeque::new(), Timestamp { time: 0, increment: 0 });
        Merge {
            scope,
            table,
            sources,
            ordering_points,
            ordering_points_seen: 0,
            is_plain: false,
            is_invalidated: false,
            time,
        }
    }

    pub fn learn(&mut self, table: Arc<Table>, ordering_points: Vec<OrderingPoint>) {
        self.table = table;
        for ordering_point in
            ordering_points.into_iter().filter(|ordering_point| ordering_point.scope.overlaps(&self.scope))
        {
            self.is_plain = false;
            self.ordering_points_seen += 1;
            let place = |shard: &ShardId| {
                (
                    self.sources.binary_search_by_key(shard, |shard_events| shard_events.shard),
                    ordering_point.time_on(*shard),
                )
            };
            match &ordering_point.event {
                OrderingEvent::Join { shard } => match place(shard) {
                    (Err(at), Some(time)) => {
                        self.sources.insert(at, ShardEvents::new(*shard, Some(Position::just_after(time))))
                    }
                    // What the set did before it joined is not the cluster's.
                    (Ok(at), Some(time))
                        if self.sources[at].position.is_some() && !self.sources[at].has_passed(time) =>
                    {
                        self.sources[at].position = Some(Position::just_after(time))
                    }
                    _ => {}
                },
                OrderingEvent::Leave { shard, host } => {
                    if let (Ok(at), Some(time)) = place(shard) {
                        self.sources[at].left = Some((host.clone(), time));
                    }
                }
                _ => {}
            }
            self.ordering_points.push_back(ordering_point);
        }
    }

    /// The earliest event that needn't wait, if there is one.
    pub fn peek(&mut self) -> Option<(ShardId, DocBuf)> {
        if self.is_invalidated {
            return None;
        }
        self.sources.iter_mut().for_each(ShardEvents::settle);
        self.forget_passed();
        let heads =
            self.sources.iter().filter_map(|shard_events| Some((shard_events.shard, shard_events.head()?)));
        let free = heads.filter(|&(shard, (time, _))| !self.must_wait(shard, time));
        free.min_by_key(|(_, (time, _))| *time).map(|(shard, (_, event))| (shard, event.clone()))
    }

    /// Whether an event must wait. It waits for all ordering points up to its shard's last one before it,
    /// since a document may have come by way of another shard. It never waits for a later ordering point, so
    /// no two shards' streams wait for each other.
    fn must_wait(&self, shard: ShardId, time: Timestamp) -> bool {
        let own =
            self.ordering_points.iter().enumerate().filter_map(|(at, own)| Some((at, own.time_on(shard)?)));
        let open = self.ordering_points.iter().position(|ordering_point| !self.is_passed(ordering_point));
        open.is_some_and(|open| own.take_while(|(_, own)| *own < time).any(|(at, _)| at >= open))
    }

    fn is_passed(&self, ordering_point: &OrderingPoint) -> bool {
        self.sources.iter().all(|shard_events| {
            ordering_point.time_on(shard_events.shard).is_none_or(|time| shard_events.has_passed(time))
        })
    }

    /// Forgets the ordering points that every shard has passed. They go a whole routing version at a time,
    /// since a resume token records only the version.
    fn forget_passed(&mut self) {
        while let Some(version) = self.ordering_points.front().map(|first| first.version) {
            let group =
                self.ordering_points.iter().take_while(|ordering_point| ordering_point.version == version);
            if !group.clone().all(|ordering_point| self.is_passed(ordering_point)) {
                return;
            }
            for ordering_point in self.ordering_points.drain(..group.count()) {
                if let OrderingEvent::Leave { shard, .. } = ordering_point.event {
                    self.sources.retain(|shard_events| shard_events.shard != shard);
                }
            }
        }
    }

    pub fn advance(&mut self, shard: ShardId) {
        self.time = self.head_time(shard).unwrap_or(self.time);
        self.shard_events(shard).into_iter().for_each(ShardEvents::advance);
    }

    /// Whether the shard was the database's primary shard at its next event. The other shards' DDL events are
    /// hidden: they come from jobs, or repeat what the client asked for once.
    pub fn was_primary(&self, shard: ShardId, database: &str) -> bool {
        let (time, name) = (self.head_time(shard), Namespace::of_database(database));
        let later =
            self.ordering_points.iter().filter(|own| own.scope.overlaps(&name) && own.time_on(shard) >= time);
        let mut former = later.filter_map(|ordering_point| match &ordering_point.event {
            OrderingEvent::Primary { from, except } if !except.iter().any(|other| other == database) => {
                Some(*from)
            }
            _ => None,
        });
        former.next().unwrap_or_else(|| self.table.primary(database)) == shard
    }

    /// Whether the shard's next event may be from a job that has the collection in a critical section, or
    /// that has ended since.
    pub fn is_within_job(&self, shard: ShardId, namespace: &Namespace) -> bool {
        let time = self.head_time(shard);
        self.table.critical_sections_on(namespace).next().is_some()
            || self
                .ordering_points
                .iter()
                .any(|own| own.scope.overlaps(namespace) && own.time_on(shard) >= time)
    }

    /// Call before advancing past a hidden event of this type.
    pub fn hide(&mut self, shard: ShardId, kind: &str) {
        let invalidates = match kind {
            "drop" | "rename" => !self.scope.is_database(),
            kind => kind == "dropDatabase" && self.scope != Namespace::everything(),
        };
        let time = self.head_time(shard).filter(|_| invalidates);
        self.shard_events(shard).into_iter().for_each(|shard_events| shard_events.muted = time);
    }

    /// Returns whether an `invalidate` event ends the stream. Call this before advancing past that event.
    pub fn invalidate(&mut self, shard: ShardId) -> bool {
        let time = self.head_time(shard);
        self.is_invalidated =
            self.shard_events(shard).is_some_and(|shard_events| shard_events.muted.take() != time);
        self.is_plain &= self.is_invalidated;
        self.is_invalidated
    }

    /// Whether a document that the shard no longer finds may be elsewhere.
    pub fn may_have_moved(&self, shard: ShardId, namespace: &Namespace) -> bool {
        self.table.collection(namespace).is_some()
            || self.table.primary(namespace.database()) != shard
            || !self.ordering_points.is_empty()
    }

    /// Whether the stream can't go on without this shard.
    pub fn needs(&self, shard: ShardId) -> bool {
        let mut watched = self.table.collections().filter(|own| own.namespace().overlaps(&self.scope));
        self.scope == Namespace::everything()
            || self.table.primary(self.scope.database()) == shard
            || watched.any(|own| own.copy_on(shard).is_some())
            || self.ordering_points.iter().any(|ordering_point| ordering_point.time_on(shard).is_some())
    }

    pub fn token(&self) -> DocBuf {
        let positions: Vec<_> = self
            .sources
            .iter()
            .filter_map(|shard_events| Some((shard_events.shard, shard_events.position.clone()?)))
            .collect();
        if let ([(_, Position::After(token))], true) = (&positions[..], self.is_plain) {
            return token.clone();
        }
        let time =
            positions.iter().map(|(_, position)| position.time()).min().unwrap_or(self.time).max(self.time);
        let version = self.ordering_points.front().map_or(self.table.version, |first| first.version - 1);
        Token { version, positions, is_invalidation: self.is_invalidated }.encode(time)
    }

    fn head_time(&self, shard: ShardId) -> Option<Timestamp> {
        Some(self.sources.iter().find(|shard_events| shard_events.shard == shard)?.head()?.0)
    }

    fn shard_events(&mut self, shard: ShardId) -> Option<&mut ShardEvents> {
        self.sources.iter_mut().find(|shard_events| shard_events.shard == shard)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::reader::Fetched;
    use super::*;

    const SHARDS: usize = 3;
    const DOCUMENTS: usize = 4;

    fn at(increment: u32) -> Timestamp {
        Timestamp { time: 1, increment }
    }

    fn token(time: u32) -> DocBuf {
        raw! { "_data" => format!("8200000001{time:08X}2B") }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2048, rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

        /// Shards' clocks are unrelated, and a recipient's time may be from long before the migration commit.
        #[test]
        fn each_documents_events_keep_their_order_however_the_shards_answer(
            mut clocks in [1u32..50, 1u32..50, 1u32..50],
            steps in prop::collection::vec((0..DOCUMENTS, prop::option::weighted(0.4, (0..SHARDS, 0u32..9))), 0..60),
            answers in prop::collection::vec((0..SHARDS, 0usize..4), 0..60),
        ) {
            let (mut owners, mut writes) = ([0; DOCUMENTS], [0; DOCUMENTS]);
            let (mut logs, mut ordering_points) = (vec![VecDeque::new(); SHARDS], Vec::new());
            for (document, moved) in steps {
                let from = owners[document];
                clocks[from] += 1;
                match moved.filter(|(to, _)| *to != from) {
                    Some((to, age)) => {
                        let times = [(from, clocks[from]), (to, clocks[to].saturating_sub(age))];
                        let times = times.map(|(shard, time)| (ShardId(shard as u16), at(time))).to_vec();
                        let version = ordering_points.len() as i64 + 1;
                        ordering_points.push(OrderingPoint { version, scope: Namespace::everything(), times, event: OrderingEvent::Data {} });
                        owners[document] = to;
                    }
                    None => {
                        writes[document] += 1;
                        let event = raw! { "_id" => token(clocks[from]), "d" => document as i32, "n" => writes[document] };
                        logs[from].push_back((clocks[from], event));
                    }
                }
            }
            let sources = (0..SHARDS).map(|shard| ShardEvents::new(ShardId(shard as u16), Some(Position::From(at(0)))));
            let mut merge = Merge::new(Namespace::everything(), Arc::default(), sources.collect());
            merge.learn(Arc::default(), ordering_points);
            let mut seen = [0; DOCUMENTS];
            for (shard, size) in answers.into_iter().chain((0..SHARDS).cycle().take(600).map(|shard| (shard, 2))) {
                if merge.sources[shard].is_hungry() {
                    let log = &mut logs[shard];
                    let events = log.drain(..size.min(log.len())).map(|(_, event)| event).collect();
                    let reached = log.front().map_or(clocks[shard], |(next, _)| next - 1);
                    merge.sources[shard].receive(Fetched { reader: None, events, token: token(reached) });
                }
                while let Some((shard, event)) = merge.peek() {
                    let count = &mut seen[event.doc().int("d").unwrap() as usize];
                    *count += 1;
                    prop_assert_eq!(event.doc().int("n"), Some(i64::from(*count)));
                    merge.advance(shard);
                }
            }
            prop_assert_eq!(seen, writes);
        }
    }
}
