//! Decides which shard's event comes next, and whether it is real. No I/O.

use std::collections::VecDeque;
use std::sync::Arc;

use super::feed::Feed;
use crate::core::plan::watch::token::{Position, Token};
use crate::core::routing::{Juncture, Namespace, Passage, ShardId, Table};
use crate::core::wire::{DocBuf, Timestamp};

pub struct Merge {
    scope: Namespace,
    pub table: Arc<Table>,
    /// In the order of their shards.
    pub feeds: Vec<Feed>,
    /// Up to the table's version, from the first that some feed hasn't passed.
    junctures: VecDeque<Juncture>,
    pub junctures_seen: usize,
    /// The cluster has only ever been its first replica set, whose own tokens then serve, with or
    /// without a proxy.
    pub is_plain: bool,
    pub is_invalidated: bool,
    /// That of the last event.
    time: Timestamp,
}

impl Merge {
    pub fn new(scope: Namespace, table: Arc<Table>, feeds: Vec<Feed>) -> Merge {
        let (junctures, time) = (VecDeque::new(), Timestamp { time: 0, increment: 0 });
        Merge {
            scope,
            table,
            feeds,
            junctures,
            junctures_seen: 0,
            is_plain: false,
            is_invalidated: false,
            time,
        }
    }

    pub fn learn(&mut self, table: Arc<Table>, junctures: Vec<Juncture>) {
        self.table = table;
        for juncture in junctures.into_iter().filter(|juncture| juncture.scope.overlaps(&self.scope)) {
            self.is_plain = false;
            self.junctures_seen += 1;
            let place = |shard: &ShardId| {
                (self.feeds.binary_search_by_key(shard, |feed| feed.shard), juncture.time_on(*shard))
            };
            match &juncture.event {
                Passage::Join { shard } => match place(shard) {
                    (Err(at), Some(time)) => {
                        self.feeds.insert(at, Feed::new(*shard, Some(Position::just_after(time))))
                    }
                    // What the set did before it joined is not the cluster's.
                    (Ok(at), Some(time))
                        if self.feeds[at].position.is_some() && !self.feeds[at].has_passed(time) =>
                    {
                        self.feeds[at].position = Some(Position::just_after(time))
                    }
                    _ => {}
                },
                Passage::Leave { shard, host } => {
                    if let (Ok(at), Some(time)) = place(shard) {
                        self.feeds[at].left = Some((host.clone(), time));
                    }
                }
                _ => {}
            }
            self.junctures.push_back(juncture);
        }
    }

    /// The earliest event that needn't wait, if there is one.
    pub fn peek(&mut self) -> Option<(ShardId, DocBuf)> {
        if self.is_invalidated {
            return None;
        }
        self.feeds.iter_mut().for_each(Feed::settle);
        self.forget_passed();
        let heads = self.feeds.iter().filter_map(|feed| Some((feed.shard, feed.head()?)));
        let free = heads.filter(|&(shard, (time, _))| !self.must_wait(shard, time));
        free.min_by_key(|(_, (time, _))| *time).map(|(shard, (_, event))| (shard, event.clone()))
    }

    /// It waits for all junctures up to its shard's last, since a document may have come by way of another
    /// shard. An event from before a juncture never waits for a later one, so no two feeds wait for each other.
    fn must_wait(&self, shard: ShardId, time: Timestamp) -> bool {
        let own = self.junctures.iter().enumerate().filter_map(|(at, own)| Some((at, own.time_on(shard)?)));
        let open = self.junctures.iter().position(|juncture| !self.is_passed(juncture));
        open.is_some_and(|open| own.take_while(|(_, own)| *own < time).any(|(at, _)| at >= open))
    }

    fn is_passed(&self, juncture: &Juncture) -> bool {
        self.feeds.iter().all(|feed| juncture.time_on(feed.shard).is_none_or(|time| feed.has_passed(time)))
    }

    /// A whole version at a time, as a token counts them.
    fn forget_passed(&mut self) {
        while let Some(version) = self.junctures.front().map(|first| first.version) {
            let group = self.junctures.iter().take_while(|juncture| juncture.version == version);
            if !group.clone().all(|juncture| self.is_passed(juncture)) {
                return;
            }
            for juncture in self.junctures.drain(..group.count()) {
                if let Passage::Leave { shard, .. } = juncture.event {
                    self.feeds.retain(|feed| feed.shard != shard);
                }
            }
        }
    }

    pub fn advance(&mut self, shard: ShardId) {
        self.time = self.head_time(shard).unwrap_or(self.time);
        self.feed(shard).into_iter().for_each(Feed::advance);
    }

    /// Whether the shard was the database's primary shard at its next event. The other shards' copies
    /// of a collection are made and dropped without a client's asking, or repeat what it asked once.
    pub fn was_primary(&self, shard: ShardId, database: &str) -> bool {
        let (time, name) = (self.head_time(shard), Namespace::of_database(database));
        let later =
            self.junctures.iter().filter(|own| own.scope.overlaps(&name) && own.time_on(shard) >= time);
        let mut former = later.filter_map(|juncture| match &juncture.event {
            Passage::Primary { from, except } if !except.iter().any(|other| other == database) => Some(*from),
            _ => None,
        });
        former.next().unwrap_or_else(|| self.table.primary(database)) == shard
    }

    /// Whether the shard's next event may be from a job that still holds the collection, or has ended since.
    pub fn is_within_job(&self, shard: ShardId, namespace: &Namespace) -> bool {
        let time = self.head_time(shard);
        self.table.holds_on(namespace).next().is_some()
            || self.junctures.iter().any(|own| own.scope.overlaps(namespace) && own.time_on(shard) >= time)
    }

    /// Call before advancing past a hidden event of this type.
    pub fn hide(&mut self, shard: ShardId, kind: &str) {
        let invalidates = match kind {
            "drop" | "rename" => !self.scope.is_database(),
            kind => kind == "dropDatabase" && self.scope != Namespace::everything(),
        };
        let time = self.head_time(shard).filter(|_| invalidates);
        self.feed(shard).into_iter().for_each(|feed| feed.muted = time);
    }

    /// Call before advancing past an invalidation. Gives whether it ends the stream.
    pub fn invalidate(&mut self, shard: ShardId) -> bool {
        let time = self.head_time(shard);
        self.is_invalidated = self.feed(shard).is_some_and(|feed| feed.muted.take() != time);
        self.is_plain &= self.is_invalidated;
        self.is_invalidated
    }

    /// Whether a document that the shard no longer finds may be elsewhere.
    pub fn may_have_moved(&self, shard: ShardId, namespace: &Namespace) -> bool {
        self.table.collection(namespace).is_some()
            || self.table.primary(namespace.database()) != shard
            || !self.junctures.is_empty()
    }

    /// Whether the stream can't go on without this shard.
    pub fn needs(&self, shard: ShardId) -> bool {
        let mut watched = self.table.collections().filter(|own| own.namespace().overlaps(&self.scope));
        self.scope == Namespace::everything()
            || self.table.primary(self.scope.database()) == shard
            || watched.any(|own| own.home(shard).is_some())
            || self.junctures.iter().any(|juncture| juncture.time_on(shard).is_some())
    }

    pub fn token(&self) -> DocBuf {
        let positions: Vec<_> =
            self.feeds.iter().filter_map(|feed| Some((feed.shard, feed.position.clone()?))).collect();
        if let ([(_, Position::After(token))], true) = (&positions[..], self.is_plain) {
            return token.clone();
        }
        let time =
            positions.iter().map(|(_, position)| position.time()).min().unwrap_or(self.time).max(self.time);
        let version = self.junctures.front().map_or(self.table.version, |first| first.version - 1);
        Token { version, positions, is_invalidation: self.is_invalidated }.encode(time)
    }

    fn head_time(&self, shard: ShardId) -> Option<Timestamp> {
        Some(self.feeds.iter().find(|feed| feed.shard == shard)?.head()?.0)
    }

    fn feed(&mut self, shard: ShardId) -> Option<&mut Feed> {
        self.feeds.iter_mut().find(|feed| feed.shard == shard)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::tap::Fetched;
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

        /// Shards' clocks are unrelated, and a recipient's time may be from long before the flip.
        #[test]
        fn each_documents_events_keep_their_order_however_the_shards_answer(
            mut clocks in [1u32..50, 1u32..50, 1u32..50],
            steps in prop::collection::vec((0..DOCUMENTS, prop::option::weighted(0.4, (0..SHARDS, 0u32..9))), 0..60),
            answers in prop::collection::vec((0..SHARDS, 0usize..4), 0..60),
        ) {
            let (mut owners, mut writes) = ([0; DOCUMENTS], [0; DOCUMENTS]);
            let (mut logs, mut junctures) = (vec![VecDeque::new(); SHARDS], Vec::new());
            for (document, moved) in steps {
                let from = owners[document];
                clocks[from] += 1;
                match moved.filter(|(to, _)| *to != from) {
                    Some((to, age)) => {
                        let times = [(from, clocks[from]), (to, clocks[to].saturating_sub(age))];
                        let times = times.map(|(shard, time)| (ShardId(shard as u16), at(time))).to_vec();
                        let version = junctures.len() as i64 + 1;
                        junctures.push(Juncture { version, scope: Namespace::everything(), times, event: Passage::Data {} });
                        owners[document] = to;
                    }
                    None => {
                        writes[document] += 1;
                        let event = raw! { "_id" => token(clocks[from]), "d" => document as i32, "n" => writes[document] };
                        logs[from].push_back((clocks[from], event));
                    }
                }
            }
            let feeds = (0..SHARDS).map(|shard| Feed::new(ShardId(shard as u16), Some(Position::From(at(0)))));
            let mut merge = Merge::new(Namespace::everything(), Arc::default(), feeds.collect());
            merge.learn(Arc::default(), junctures);
            let mut seen = [0; DOCUMENTS];
            for (shard, size) in answers.into_iter().chain((0..SHARDS).cycle().take(600).map(|shard| (shard, 2))) {
                if merge.feeds[shard].is_hungry() {
                    let log = &mut logs[shard];
                    let events = log.drain(..size.min(log.len())).map(|(_, event)| event).collect();
                    let reached = log.front().map_or(clocks[shard], |(next, _)| next - 1);
                    merge.feeds[shard].receive(Fetched { tap: None, events, token: token(reached) });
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
