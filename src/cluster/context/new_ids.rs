//! Tells the `_id`s that no shard can have, so that the commonest insert needs no probe.
//!
//! An ObjectId starts with the second in which it was made. One that has only just been made is new, unless
//! this proxy has seen it already.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::core::command::{Command, CommandId};
use crate::core::plan::unique::is_of_id;
use crate::core::routing::Namespace;
use crate::core::routing::records::RETRY_WINDOW_MS;
use crate::core::wire::{Doc, Value, kind, upserted};

/// The most by which a new ObjectId's time may differ from this proxy's.
const NEW_SECONDS: i64 = 2;
/// An ObjectId from a clock that is further ahead will pass for new later, so it is remembered until then.
const AHEAD_SECONDS_MAX: i64 = 60;

/// From best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sighting {
    New,
    /// Some shard may have it.
    Old,
    /// An insert without a probe is taking it to some shard, where a probe might not meet it yet.
    InFlight,
}

#[derive(Default)]
pub struct RecentIds {
    hasher: RandomState,
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    /// Ids from before this second have been forgotten. It never goes back, even if the clock does.
    floor: i64,
    /// For each second, a hash of each id with its collection, and the insert that first had it.
    by_second: BTreeMap<i64, HashMap<u64, Weak<()>>>,
}

/// One command's answer to whether its `_id`s are new, which holds however often it is planned.
pub struct Claim<'a> {
    ids: &'a RecentIds,
    /// The answer, once there is one. Its token lives as long as the insert runs without probes.
    flight: Mutex<Option<Option<Arc<()>>>>,
}

impl RecentIds {
    /// Remembers the ids, and gives the worst that is known of any.
    pub fn see<'v>(&self, namespace: &Namespace, ids: impl Iterator<Item = Value<'v>>) -> Sighting {
        self.see_at(now(), namespace, ids, &Weak::new())
    }

    fn see_at<'v>(
        &self,
        now: i64,
        namespace: &Namespace,
        ids: impl Iterator<Item = Value<'v>>,
        flight: &Weak<()>,
    ) -> Sighting {
        let (salt, mut seen) = (self.hasher.hash_one(namespace.as_str()), self.seen.lock());
        if now - NEW_SECONDS > seen.floor {
            seen.forget_before(now - NEW_SECONDS);
        }
        let see = |id: Value| {
            let Some((second, rest)) = parts(id) else { return Sighting::Old };
            let is_kept = (seen.floor..=now + AHEAD_SECONDS_MAX).contains(&second);
            if !is_kept && !seen.by_second.contains_key(&second) {
                return Sighting::Old;
            }
            match seen.by_second.entry(second).or_default().entry(rest ^ salt) {
                Entry::Occupied(first) if first.get().strong_count() > 0 => Sighting::InFlight,
                Entry::Vacant(place) if is_kept => {
                    place.insert(flight.clone());
                    if second <= now + NEW_SECONDS { Sighting::New } else { Sighting::Old }
                }
                _ => Sighting::Old,
            }
        };
        ids.map(see).max().unwrap_or(Sighting::New)
    }

    /// Remembers the `_id`s that a shard has made for upserts, which look new too.
    pub fn see_reply(&self, command: &Command, reply: Doc) {
        if matches!(command.id, CommandId::Update | CommandId::FindAndModify)
            && upserted(reply).next().is_some()
            && let Some(namespace) = command.namespace()
        {
            self.see(&namespace, upserted(reply));
        }
    }

    pub fn claim(&self) -> Claim<'_> {
        Claim { ids: self, flight: Mutex::new(None) }
    }
}

impl Seen {
    #[cold]
    fn forget_before(&mut self, floor: i64) {
        self.floor = floor;
        for (_, ids) in self.by_second.range_mut(..floor) {
            ids.retain(|_, flight| flight.strong_count() > 0);
        }
        self.by_second.retain(|_, ids| !ids.is_empty());
    }
}

impl Claim<'_> {
    /// A document without an `_id` will be given a new one.
    pub fn are_new(&self, namespace: &Namespace, documents: &mut dyn Iterator<Item = Doc>) -> bool {
        let claim = || {
            let (flight, ids) = (Arc::new(()), documents.filter_map(|document| document.get("_id")));
            (self.ids.see_at(now(), namespace, ids, &Arc::downgrade(&flight)) == Sighting::New)
                .then_some(flight)
        };
        self.flight.lock().get_or_insert_with(claim).is_some()
    }

    /// Takes the answer back, since the insert is to run with probes, which would otherwise wait for the insert itself.
    pub fn withdraw(&self) {
        *self.flight.lock() = Some(None);
    }

    /// Takes the answer back, if the reply shows that an `_id` wasn't new. Tells whether it has.
    pub fn is_refuted_by(&self, reply: Doc) -> bool {
        let mut flight = self.flight.lock();
        let is_refuted = matches!(*flight, Some(Some(_))) && reply.array("writeErrors").docs().any(is_of_id);
        is_refuted && flight.replace(None).is_some()
    }
}

/// Whether an earlier attempt at inserting these documents may have taken their `_id`s for new.
pub fn may_have_been_new<'d>(documents: impl Iterator<Item = Doc<'d>>) -> bool {
    let earliest = now() - 2 * RETRY_WINDOW_MS / 1000;
    documents
        .filter_map(|own| own.get("_id"))
        .all(|id| parts(id).is_some_and(|(second, _)| second >= earliest))
}

fn now() -> i64 {
    bson::DateTime::now().timestamp_millis() / 1000
}

/// An ObjectId's second, and the rest of it.
fn parts(id: Value) -> Option<(i64, u64)> {
    let (second, rest) = id.bytes.split_first_chunk().filter(|_| id.kind == kind::OBJECT_ID)?;
    Some((u32::from_be_bytes(*second).into(), u64::from_be_bytes(rest.try_into().ok()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: i64 = 1000;

    fn see(ids: &RecentIds, now: i64, name: &str, second: i64, flight: &Weak<()>) -> Sighting {
        let bytes = [&(second as u32).to_be_bytes()[..], &[7; 8]].concat();
        let id = Value { kind: kind::OBJECT_ID, bytes: &bytes };
        ids.see_at(now, &Namespace::new("d", name), [id].into_iter(), flight)
    }

    #[test]
    fn an_id_is_new_once_in_each_collection_and_only_near_its_time() {
        let (ids, none) = (RecentIds::default(), Weak::new());
        let sightings = [("a", 0), ("a", 0), ("b", 0), ("a", -2), ("a", -3), ("a", 3)];
        let are_new = sightings.map(|(name, age)| see(&ids, NOW, name, NOW + age, &none) == Sighting::New);
        assert_eq!(are_new, [true, false, true, true, false, false]);
        assert_eq!(see(&ids, NOW + 3, "a", NOW + 3, &none), Sighting::Old, "it was seen while it was ahead");
        assert_eq!(see(&ids, NOW, "a", NOW, &none), Sighting::Old, "the clock has gone back");
    }

    #[test]
    fn an_id_is_remembered_until_its_insert_has_ended() {
        let (ids, flight) = (RecentIds::default(), Arc::new(()));
        assert_eq!(see(&ids, NOW, "a", NOW, &Arc::downgrade(&flight)), Sighting::New);
        assert_eq!(see(&ids, NOW + 30, "a", NOW, &Weak::new()), Sighting::InFlight);
        drop(flight);
        assert_eq!(see(&ids, NOW + 31, "a", NOW, &Weak::new()), Sighting::Old);
        assert!(ids.seen.lock().by_second.is_empty());
    }
}
