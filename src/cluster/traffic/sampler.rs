//! Keeps an even sample of the statements on each collection, in bounded memory.
//!
//! Each statement draws a lot between 0 and 1, and those with the lowest are kept. Once a sample is
//! full, nearly every statement costs one draw and one comparison. A transaction's writes share
//! their lot, and so are kept together.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::samples::{Period, Sample};
use super::shape::{Shape, equalities};
use super::statement::{Kind, Statement, entries, is_ordered_batch, joins, namespace_in_bulk};
use crate::cluster::auth::User;
use crate::cluster::catalog::Catalog;
use crate::core::command::{Command, CommandId};
use crate::core::error::Result;
use crate::core::key::{Key, KeySet, hash};
use crate::core::routing::{Collection, Namespace, Table, is_internal};
use crate::core::wire::Doc;
use crate::support::settings::Settings;
use crate::support::worker;

pub const PERIOD: Duration = Duration::from_secs(5);
const NAMESPACES_MAX: usize = 256;
/// The most samples of each kind for one collection and period, over all threads. Each thread has room for at
/// least `THREAD_SAMPLES_MIN`.
const SAMPLES_MAX: usize = 256;
const THREAD_SAMPLES_MIN: usize = 16;
/// The most samples that all proxies together store in a period, which bounds the catalog's oplog traffic.
const STORED_MAX: usize = 1024;
const STORED_MIN: usize = 64;
const TRANSACTION_SAMPLES_MAX: usize = 8;
const DIGESTS_MAX: usize = 4;
const KEY_BYTES_MAX: usize = 256;

/// The time is read lazily, since most commands leave no sample.
type Now = LazyCell<bson::DateTime>;

pub struct Sampler {
    /// One stripe for each worker thread, or none if sampling is off.
    stripes: Vec<Stripe>,
    room: usize,
    /// When the period began. The task that ends a period keeps this locked until the samples are stored.
    began: tokio::sync::Mutex<bson::DateTime>,
}

#[repr(align(128))]
struct Stripe(Mutex<(SmallRng, HashMap<Namespace, Watched>)>);

struct Watched {
    /// The sharded collection whose key the samples use.
    collection: Option<Arc<Collection>>,
    kinds: [Reservoir; Kind::ALL.len()],
}

/// Holds a sample of every statement whose lot was below `bar`.
struct Reservoir {
    bar: f64,
    drawn: Vec<(f64, Sample)>,
}

impl Sampler {
    pub fn new(settings: &Settings) -> Self {
        let stripe = |_| Stripe(Mutex::new((SmallRng::from_rng(&mut rand::rng()), HashMap::new())));
        Sampler {
            stripes: (0..=settings.threads).filter(|_| settings.sample_traffic).map(stripe).collect(),
            // Each thread gets twice its equal part, since clients are seldom spread evenly over the threads.
            room: (2 * SAMPLES_MAX / settings.threads).clamp(THREAD_SAMPLES_MIN, SAMPLES_MAX),
            began: bson::DateTime::now().into(),
        }
    }

    /// Samples a command that is about to run. `namespace` is the first that it touches.
    pub fn see(&self, command: &Command, user: Option<&User>, namespace: Option<&Namespace>, table: &Table) {
        // All statements of a command get the same time, since the order within a batch shows no trend.
        let now = Now::new(bson::DateTime::now);
        match (Kind::of(command.id), namespace) {
            (Some(kind), Some(namespace)) => {
                self.offer(command, user, (namespace, kind), table, &now, entries(command));
                let mut joined = Vec::new();
                if command.id == CommandId::Aggregate {
                    joins(namespace.collection(), command.body.array("pipeline"), &mut joined);
                }
                for (name, entry) in &joined {
                    let namespace = Namespace::new(namespace.database(), name);
                    self.offer(command, user, (&namespace, kind), table, &now, [entry.doc()].into_iter());
                }
            }
            _ if command.id == CommandId::BulkWrite => {
                let infos = command.documents("nsInfo").unwrap_or_default();
                for entry in entries(command) {
                    let kind = if entry.has("insert") { Kind::Insert } else { Kind::Change };
                    if let Some(namespace) = namespace_in_bulk(&infos, entry) {
                        self.offer(command, user, (&namespace, kind), table, &now, [entry].into_iter());
                    }
                }
            }
            _ => {}
        }
    }

    fn offer<'a>(
        &self,
        command: &Command,
        user: Option<&User>,
        (namespace, kind): (&Namespace, Kind),
        table: &Table,
        now: &Now,
        entries: impl Iterator<Item = Doc<'a>>,
    ) {
        let Some(Stripe(stripe)) = self.stripes.get(worker::current()) else { return };
        let (random, all) = &mut *stripe.lock();
        // What a shard will refuse must not steer the balancer or the advisor.
        let is_allowed = LazyCell::new(|| {
            user.is_none_or(|user| {
                kind.actions().iter().any(|action| user.privileges.load().allow_on(action, namespace))
            })
        });
        let watched = match all.get_mut(namespace) {
            Some(watched) => watched,
            None => {
                if all.len() >= NAMESPACES_MAX
                    || is_internal(namespace.database())
                    || namespace.as_str().len() > KEY_BYTES_MAX
                    || !*is_allowed
                {
                    return;
                }
                all.entry(namespace.clone()).or_insert_with(|| Watched::new(None))
            }
        };
        let transaction = (command.in_transaction && kind != Kind::Read).then(|| {
            let mut hasher = DefaultHasher::new();
            (command.session(), command.txn_number).hash(&mut hasher);
            (hasher.finish() >> 1) as i64
        });
        for entry in entries {
            let lot = transaction.map_or_else(|| random.random(), |id| id as f64 / i64::MAX as f64);
            let reservoir = &watched.kinds[kind as usize];
            if lot >= reservoir.bar {
                continue;
            }
            let own = reservoir.drawn.iter().filter(|(_, sample)| sample.transaction == transaction);
            if !*is_allowed || (transaction.is_some() && own.count() >= TRANSACTION_SAMPLES_MAX) {
                return;
            }
            let collection = table.collection(namespace).filter(|own| !own.record.unsplittable);
            if !has_same_key(collection, watched.collection.as_ref()) {
                *watched = Watched::new(collection.cloned());
            }
            let Some(statement) = Statement::new(command.id, entry) else { continue };
            let statement =
                Statement { is_ordered: kind != Kind::Read && is_ordered_batch(command), ..statement };
            let reservoir = &mut watched.kinds[kind as usize];
            reservoir.drawn.push((
                lot,
                Sample { transaction, ..sample(&statement, kind, **now, collection.map(|own| &**own)) },
            ));
            // Building a sample is the costly part. Halving lowers the bar early, so fewer are built in vain.
            if reservoir.drawn.len() > self.room {
                reservoir.keep(self.room / 2);
            }
        }
    }

    /// Stores the samples at the end of each period, for as long as it is polled.
    pub async fn report(&self, catalog: &Catalog, table: impl Fn() -> Arc<Table>) {
        loop {
            tokio::time::sleep(PERIOD).await;
            if let Err(error) = self.store(catalog, &table()).await {
                tracing::debug!(%error, "can't store the samples of the traffic");
            }
        }
    }

    /// Ends the period, and puts its samples where all proxies can read them.
    pub async fn store(&self, catalog: &Catalog, table: &Table) -> Result<()> {
        let mut began = self.began.lock().await;
        let (mut all, until) = (self.take(table), bson::DateTime::now());
        let from = std::mem::replace(&mut *began, until);
        if all.is_empty() {
            return Ok(());
        }
        let budget = (STORED_MAX / catalog.live_proxies().await?.max(1)).max(STORED_MIN);
        share_out(all.values_mut().flat_map(|watched| &mut watched.kinds).collect(), budget);
        let period = |(namespace, watched): (Namespace, Watched)| {
            let weighted = |Reservoir { bar, drawn }| {
                drawn
                    .into_iter()
                    .map(move |(_, sample): (f64, Sample)| Sample { weight: 1.0 / bar, ..sample })
            };
            let samples = watched.kinds.into_iter().flat_map(weighted).collect();
            Period { namespace, from, until, collection: watched.collection, samples }.to_record()
        };
        catalog.put_traffic(all.into_iter().map(period).collect()).await
    }

    fn take(&self, table: &Table) -> HashMap<Namespace, Watched> {
        let mut all: HashMap<Namespace, Watched> = HashMap::new();
        for (namespace, watched) in
            self.stripes.iter().flat_map(|stripe| std::mem::take(&mut stripe.0.lock().1))
        {
            let collection = table.collection(&namespace).filter(|own| !own.record.unsplittable);
            if has_same_key(collection, watched.collection.as_ref()) {
                let sum = all.entry(namespace).or_insert_with(|| Watched::new(collection.cloned()));
                for (sum, part) in sum.kinds.iter_mut().zip(watched.kinds) {
                    sum.bar = sum.bar.min(part.bar);
                    sum.drawn.extend(part.drawn);
                    sum.keep(SAMPLES_MAX);
                }
            }
        }
        all
    }
}

impl Watched {
    fn new(collection: Option<Arc<Collection>>) -> Self {
        Watched { collection, kinds: Kind::ALL.map(|_| Reservoir { bar: 1.0, drawn: Vec::new() }) }
    }
}

impl Reservoir {
    /// Lowers the bar until at most `count` samples are below it, and drops the others.
    fn keep(&mut self, count: usize) {
        if self.drawn.len() > count {
            let (_, (first_out, _), _) = self.drawn.select_nth_unstable_by(count, |a, b| a.0.total_cmp(&b.0));
            self.bar = self.bar.min(*first_out);
        }
        self.drawn.retain(|(lot, _)| *lot < self.bar);
    }
}

/// Cuts each reservoir to an equal part of the budget. What the small ones don't use goes to the others.
fn share_out(mut reservoirs: Vec<&mut Reservoir>, mut budget: usize) {
    reservoirs.sort_by_key(|reservoir| reservoir.drawn.len());
    for (left, reservoir) in (1..=reservoirs.len()).rev().zip(reservoirs) {
        reservoir.keep((budget / left).max(1));
        budget = budget.saturating_sub(reservoir.drawn.len());
    }
}

fn has_same_key(a: Option<&Arc<Collection>>, b: Option<&Arc<Collection>>) -> bool {
    a.map(|own| (own.record.uuid, &own.pattern)) == b.map(|own| (own.record.uuid, &own.pattern))
}

fn sample(statement: &Statement, kind: Kind, at: bson::DateTime, collection: Option<&Collection>) -> Sample {
    let Statement { filter, options, .. } = *statement;
    // A join's filter has no real values.
    let is_join = statement.join.is_some();
    let equal = if kind == Kind::Insert || is_join { Vec::new() } else { equalities(filter) };
    let id = if kind == Kind::Insert {
        filter.get("_id")
    } else {
        equal.iter().find(|(path, _)| *path == "_id").map(|(_, id)| *id)
    };
    let id = id.filter(|id| id.bytes.len() <= KEY_BYTES_MAX);
    let (key, is_exact, shards) = match collection {
        None => (id.map(Key::of), id.is_some(), 1),
        Some(collection) if kind == Kind::Insert => (collection.pattern.key_of(filter).ok(), true, 1),
        Some(collection) => {
            let keys = KeySet::of_filter(
                filter,
                &collection.pattern,
                collection.is_simple(options.doc("collation")),
            );
            let shards = collection.chunks.owners_of(&keys).len();
            let start = keys
                .intervals()
                .first()
                .map(|first| first.low.clone())
                .filter(|start| shards == 1 && !start.is_min());
            (start, keys.single().is_some(), shards)
        }
    };
    let key = key.filter(|key| {
        !is_join && key.values().map(|value| value.bytes.len()).sum::<usize>() <= KEY_BYTES_MAX
    });
    let digests = equal.iter().filter(|_| id.is_none()).take(DIGESTS_MAX).map(|(_, value)| hash(*value));
    Sample {
        shape: Shape::of(statement),
        kind,
        at,
        weight: 1.0,
        is_exact: is_exact && key.is_some(),
        key,
        shards,
        id: id.map(|id| id.to_buf()),
        digests: digests.collect(),
        transaction: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::wire::{DocBuf, List, Message};

    fn see(sampler: &Sampler, body: DocBuf) {
        let message = Message { body: body.doc().with("$db", "d"), sequences: Vec::new() };
        let command = Command::parse(&message).unwrap();
        sampler.see(&command, None, command.namespace().as_ref(), &Table::default());
    }

    fn sampler() -> Sampler {
        let mut settings = Settings::new("");
        settings.threads = 1;
        let sampler = Sampler::new(&settings);
        sampler.stripes[0].0.lock().0 = SmallRng::seed_from_u64(1);
        sampler
    }

    #[test]
    fn a_flood_is_sampled_evenly_and_hides_no_quiet_kind() {
        let sampler = sampler();
        for batch in 0..100 {
            let documents: List = (0..500).map(|id| raw! { "_id" => batch * 500 + id }).collect();
            see(&sampler, raw! { "insert" => "c", "documents" => documents });
            see(&sampler, raw! { "find" => "c" });
        }
        let [reads, inserts, _] = &sampler.take(&Table::default())[&Namespace::new("d", "c")].kinds;
        let count = inserts.drawn.len();
        assert_eq!((reads.drawn.len(), reads.bar), (100, 1.0));
        assert!((SAMPLES_MAX / 2..=SAMPLES_MAX).contains(&count));
        assert!((40_000.0..60_000.0).contains(&(count as f64 / inserts.bar)), "{}", inserts.bar);
        let early = inserts
            .drawn
            .iter()
            .filter(|(_, sample)| sample.id.as_ref().unwrap().value().as_int() < Some(25_000));
        assert!((38..62).contains(&(100 * early.count() / count)));
    }

    #[test]
    fn the_samples_of_one_command_have_one_time() {
        let sampler = sampler();
        let documents: List = (0..100_000).map(|id| raw! { "_id" => id }).collect();
        see(&sampler, raw! { "insert" => "c", "documents" => documents });
        let [_, inserts, _] = &sampler.take(&Table::default())[&Namespace::new("d", "c")].kinds;
        let first = inserts.drawn[0].1.at;
        assert!(inserts.drawn.len() > 1 && inserts.drawn.iter().all(|(_, sample)| sample.at == first));
    }

    #[test]
    fn names_and_the_budget_are_bounded() {
        let sampler = sampler();
        for name in 0..1000 {
            (0..if name == 0 { 900 } else { 3 })
                .for_each(|_| see(&sampler, raw! { "find" => name.to_string() }));
        }
        let mut all = sampler.take(&Table::default());
        share_out(all.values_mut().flat_map(|watched| &mut watched.kinds).collect(), 800);
        let count = |name| all[&Namespace::new("d", name)].kinds[0].drawn.len();
        assert_eq!((all.len(), count("7"), count("0")), (NAMESPACES_MAX, 3, 800 - 3 * (NAMESPACES_MAX - 1)));
    }
}
