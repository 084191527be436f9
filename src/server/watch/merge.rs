//! Decides which shard's event comes next, and whether it is real. No I/O.

use std::collections::VecDeque;
use std::sync::Arc;

use super::shard_events::ShardEvents;
use crate::core::plan::watch::token::{Cut, Position, Token};
use crate::core::routing::records::CATALOG_FORMAT;
use crate::core::routing::{Namespace, OrderingEvent, OrderingPoint, ShardId, ShardSet, Table};
use crate::core::wire::{DocBuf, Timestamp, unpack};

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
    /// The shards that may have something that is watched. The others' events wait for these.
    needed: ShardSet,
    /// The client has had the events up to here.
    pub cut: Cut,
}

impl Merge {
    pub fn new(scope: Namespace, table: Arc<Table>, sources: Vec<ShardEvents>) -> Merge {
        Merge {
            scope,
            table,
            sources,
            ordering_points: VecDeque::new(),
            ordering_points_seen: 0,
            is_plain: false,
            is_invalidated: false,
            needed: ShardSet::default(),
            cut: Cut::before(unpack(0)),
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
                        self.sources[at].start_at(Position::just_after(time))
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
        self.forget_passed();
        self.find_needed();
    }

    /// The earliest event, once no shard can have an earlier one.
    pub fn peek(&mut self) -> Option<(ShardId, DocBuf)> {
        self.sources.iter_mut().for_each(ShardEvents::settle);
        if self.forget_passed() {
            self.find_needed();
        }
        let (time, shard, event) = self.earliest()?;
        self.in_the_way(time, shard).next().is_none().then(|| (shard, event.clone()))
    }

    /// The time of the earliest event, with the shards that have yet to pass it.
    pub fn awaited(&self) -> Option<(Timestamp, ShardSet)> {
        let (time, shard, _) = self.earliest()?;
        Some((time, self.in_the_way(time, shard).collect()))
    }

    fn earliest(&self) -> Option<(Timestamp, ShardId, &DocBuf)> {
        let heads = self.sources.iter().filter(|own| !self.is_invalidated && !self.is_held(own));
        let heads = heads.filter_map(|own| own.head().map(|(time, event)| (time, own.shard, event)));
        heads.min_by_key(|(time, shard, _)| (*time, *shard))
    }

    fn in_the_way(&self, time: Timestamp, shard: ShardId) -> impl Iterator<Item = ShardId> {
        let earlier = self.open_sources().filter(move |own| (own.frontier(), own.shard) < (time, shard));
        earlier.filter(move |own| own.shard != shard && !self.is_held(own)).map(|own| own.shard)
    }

    fn open_sources(&self) -> impl Iterator<Item = &ShardEvents> {
        self.sources.iter().filter(|own| self.needs(own.shard) && !own.has_ended())
    }

    /// Before all proxies carried the cluster time, a write on a move's recipient could have an earlier time
    /// than the last one on its donor. Such an event waits for all ordering points up to its shard's last one
    /// before it, since a document may have come by way of another shard. It never waits for a later ordering
    /// point, so no two shards' streams wait for each other.
    fn is_held(&self, source: &ShardEvents) -> bool {
        let is_unclocked =
            |own: &&OrderingPoint| self.table.format < CATALOG_FORMAT || own.version < self.table.upgraded;
        let unclocked = self.ordering_points.iter().take_while(is_unclocked);
        let Some(open) = unclocked.clone().position(|own| !self.is_passed(own)) else { return false };
        let own = unclocked.enumerate().filter_map(|(at, own)| Some((at, own.time_on(source.shard)?)));
        source
            .head()
            .is_some_and(|(time, _)| own.take_while(|(_, own)| *own < time).any(|(at, _)| at >= open))
    }

    fn is_passed(&self, ordering_point: &OrderingPoint) -> bool {
        self.sources.iter().all(|shard_events| {
            ordering_point.time_on(shard_events.shard).is_none_or(|time| shard_events.has_passed(time))
        })
    }

    /// Forgets the ordering points that every shard has passed. They go a whole routing version at a time,
    /// since a resume token of format 1 records only the version. Tells whether any has gone.
    fn forget_passed(&mut self) -> bool {
        let before = self.ordering_points.len();
        while let Some(version) = self.ordering_points.front().map(|first| first.version) {
            let group =
                self.ordering_points.iter().take_while(|ordering_point| ordering_point.version == version);
            if !group.clone().all(|ordering_point| self.is_passed(ordering_point)) {
                break;
            }
            for ordering_point in self.ordering_points.drain(..group.count()) {
                if let OrderingEvent::Leave { shard, .. } = ordering_point.event {
                    self.sources.retain(|shard_events| shard_events.shard != shard);
                }
            }
        }
        self.ordering_points.len() < before
    }

    /// Moves past the shard's next event. If the client is to get it, gives its resume token.
    pub fn advance(&mut self, shard: ShardId, is_shown: bool) -> Option<DocBuf> {
        let source = self.shard_events(shard)?;
        let (time, own) =
            source.head().and_then(|(time, event)| Some((time, event.doc().doc("_id")?.to_buf())))?;
        source.advance();
        if !is_shown {
            return None;
        }
        if !self.cut.is_after(time, shard) {
            self.cut = Cut { time, event: Some((shard, own)) };
        }
        Some(self.token_at_cut(Some(shard)))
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
        self.needed.contains(shard)
    }

    fn find_needed(&mut self) {
        let mut needed = ShardSet::from_iter([self.table.primary(self.scope.database())]);
        if self.scope == Namespace::everything() {
            needed.extend(self.sources.iter().map(|own| own.shard));
        }
        let within = self
            .scope
            .is_database()
            .then(|| self.table.collections().filter(|own| own.namespace().overlaps(&self.scope)));
        for collection in within.into_iter().flatten().chain(self.table.collection(&self.scope)) {
            needed.extend(collection.shards_with_copy().iter());
        }
        needed.extend(self.ordering_points.iter().flat_map(|own| &own.times).map(|(shard, _)| *shard));
        self.needed = needed;
    }

    /// The token after all that the client has had, which also moves on while nothing happens.
    pub fn token(&mut self) -> DocBuf {
        let frontier = self.open_sources().map(ShardEvents::frontier).min();
        if let Some(time) = frontier.filter(|time| *time > self.cut.time && !self.is_invalidated) {
            self.cut = Cut::before(time);
        }
        self.token_at_cut(None)
    }

    /// `last` is the shard of the event that the token is for.
    fn token_at_cut(&self, last: Option<ShardId>) -> DocBuf {
        if let ([ShardEvents { position: Some(Position::After(token)), .. }], true) =
            (&self.sources[..], self.is_plain)
        {
            return token.clone();
        }
        // While older proxies run, a stream may be resumed on one of them.
        let version = self.ordering_points.front().map_or(self.table.version, |first| first.version - 1);
        let version = (self.table.format < CATALOG_FORMAT).then_some(version);
        let is_at_cut = |own: &ShardEvents| {
            let is_behind =
                self.needs(own.shard) && !own.has_ended() && self.cut.is_after(own.frontier(), own.shard);
            let is_ahead = own.exception.is_some_and(|time| time >= self.cut.time);
            let is_cut_here = self.cut.event.as_ref().is_some_and(|(shard, _)| *shard == own.shard);
            is_cut_here || !(is_behind || is_ahead || last == Some(own.shard))
        };
        let apart = self.sources.iter().filter(|own| version.is_some() || !is_at_cut(own));
        let positions = apart.filter_map(|own| Some((own.shard, own.resume_position()?))).collect();
        Token { cut: self.cut.clone(), positions, version, is_invalidation: self.is_invalidated }.encode()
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
    use crate::core::plan::watch::token::time_of;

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

        /// In a catalog of format 1, shards' clocks are unrelated, and a recipient's time may be from long before the migration commit.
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
                    let reached = log.front().map_or(1000, |(next, _)| next - 1);
                    merge.sources[shard].receive(Fetched { reader: None, events, token: token(reached), is_at_end: log.is_empty() });
                }
                while let Some((shard, event)) = merge.peek() {
                    let count = &mut seen[event.doc().int("d").unwrap() as usize];
                    *count += 1;
                    prop_assert_eq!(event.doc().int("n"), Some(i64::from(*count)));
                    merge.advance(shard, true);
                }
            }
            prop_assert_eq!(seen, writes);
        }

        /// The stream is resumed from each token that it gives.
        #[test]
        fn events_come_in_the_order_of_their_times_and_each_token_resumes_after_its_own(
            writes in prop::collection::btree_set((1u32..20, 0..SHARDS), 0..30),
            answers in prop::collection::vec((0..SHARDS, 0usize..4), 0..60),
        ) {
            let mut table = Table::default();
            table.format = CATALOG_FORMAT;
            let table = Arc::new(table);
            let (mut cut, mut seen, mut tokens) = (Cut::before(at(0)), Vec::new(), Vec::new());
            let mut answers = answers.into_iter().chain((0..SHARDS).cycle().map(|shard| (shard, 2)));
            while seen.len() < writes.len() {
                let positions = Vec::from_iter((0..SHARDS).map(|shard| cut.position_of(ShardId(shard as u16))));
                let mut logs = Vec::from_iter(positions.iter().enumerate().map(|(shard, position)| {
                    let first = position.time().increment + u32::from(matches!(position, Position::After(_)));
                    VecDeque::from_iter(writes.iter().filter(|own| own.1 == shard && own.0 >= first).map(|own| own.0))
                }));
                let sources = positions.into_iter().enumerate().map(|(shard, own)| ShardEvents::new(ShardId(shard as u16), Some(own)));
                let mut merge = Merge::new(Namespace::everything(), table.clone(), sources.collect());
                merge.learn(table.clone(), Vec::new());
                let (shard, event) = loop {
                    let (shard, size) = answers.next().unwrap();
                    if merge.sources[shard].is_hungry() {
                        let log = &mut logs[shard];
                        let events = Vec::from_iter(log.drain(..size.min(log.len())).map(|time| raw! { "_id" => token(time) }));
                        let reached = log.front().map_or(1000, |next| next - 1);
                        merge.sources[shard].receive(Fetched { reader: None, events, token: token(reached), is_at_end: true });
                    }
                    if let Some(next) = merge.peek() {
                        break next;
                    }
                };
                seen.push((time_of(event.doc().doc("_id").unwrap()).unwrap().increment, usize::from(shard.0)));
                let own = merge.advance(shard, true).unwrap();
                let resumed = if seen.len() % 2 == 0 { own.clone() } else { merge.token() };
                let resumed = Token::decode(resumed.doc()).unwrap().unwrap();
                prop_assert_eq!(resumed.positions, []);
                cut = resumed.cut;
                tokens.push(own.doc().str("_data").unwrap().to_owned());
            }
            prop_assert_eq!(seen, Vec::from_iter(writes));
            prop_assert!(tokens.is_sorted_by(|a, b| a < b));
        }
    }
}
