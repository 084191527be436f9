//! Stands in for a client's transaction in `session`: its pins, its sessions, and its statements.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::Proxy;
use super::commit::commit_id;
use super::exchange::Kind;
use super::requests::write_command;
use super::scan::document;
use super::snapshots::{is_paused, set_switch};
use crate::cluster::commit::access::Ended;
use crate::cluster::commit::change::Change;
use crate::cluster::commit::protocol::{Commit, Statements};
use crate::cluster::fence::Pin;
use crate::cluster::fence::ledger::{Decision, Intent, marker_id};
use crate::cluster::session::rerouted;
use crate::core::error::{Code, Result};
use crate::core::plan::Access;
use crate::core::routing::{ShardId, Table};
use crate::core::wire::{DocBuf, ValueBuf};
use crate::sim::history::Write;
use crate::sim::model::{
    Concern, Ending, Event, Id, KEYS, Mark, Member, Name, Open, Reply, Socket, after_write, namespace_of,
    store, transient,
};
use crate::sim::world::{SHARDS, Safeguard};
use crate::support::clock::Moment;

type Prepared = (Commit, Vec<Intent>);

pub struct Transaction {
    pub proxy: Rc<Proxy>,
    /// The client's name for it, which the first shard sees.
    pub name: Name,
    /// The session on the other shards.
    pub(super) stand_in: i64,
    pub(super) first: Cell<Option<ShardId>>,
    /// Until when each shard keeps it, at least.
    pub(super) participants: RefCell<BTreeMap<ShardId, Moment>>,
    pub(super) phase: Cell<Phase>,
    /// There is one pin for each collection, and all are of the first statement's table.
    pub(super) pins: RefCell<BTreeMap<Id, Pin>>,
    pub(super) joint: RefCell<Option<Rc<Prepared>>>,
    pub(super) preparing: tokio::sync::Mutex<()>,
    /// Without [`Safeguard::StartedDecider`], this starts the decider's transaction after the intents are stored.
    late_decision: Cell<Option<DocBuf>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Phase {
    Open,
    Committing,
    Aborted,
}

impl Transaction {
    /// `last` is the session's last transaction. If it ran on this proxy, this one takes its place.
    pub fn new(proxy: &Rc<Proxy>, name: Name, last: Option<Rc<Transaction>>) -> Rc<Self> {
        let last = last.filter(|last| Rc::ptr_eq(&last.proxy, proxy));
        let reused = last.as_ref().filter(|last| last.has_ended()).map(|last| last.stand_in);
        let transaction = Rc::new(Transaction {
            proxy: proxy.clone(),
            name,
            stand_in: reused.unwrap_or_else(|| proxy.new_session()),
            first: Cell::new(None),
            participants: RefCell::default(),
            phase: Cell::new(Phase::Open),
            pins: RefCell::default(),
            joint: RefCell::default(),
            preparing: tokio::sync::Mutex::default(),
            late_decision: Cell::default(),
        });
        last.into_iter().for_each(|last| last.abandon_after(Duration::ZERO));
        transaction.clone().abandon_after(transaction.lifetime() + Duration::from_secs(1));
        transaction
    }

    /// Tells whether the write has matched a document.
    pub async fn write(&self, write: Write, mark: Mark) -> Result<bool> {
        let (id, world) = (write.ids().start, &self.proxy.world);
        let (shard, pin) = self.route(id / KEYS, write_command(&write)).await?;
        let other = || ShardId(world.roll(0..SHARDS as u64) as u16);
        let first = if world.has(Safeguard::StartedDecider) { shard } else { other() };
        self.first.set(self.first.get().or(Some(first)));
        note!(world, "{} sends w{mark} to {shard:?} in {:?}", self.proxy, self.name_on(shard));
        let statement = move |open: &mut Open| {
            let marks = after_write(&write, mark, |id| open.document(id))?;
            open.documents.extend(marks.clone().map(|marks| (id, marks)));
            Ok(marks.is_some())
        };
        Ok(self.run((shard, Some(&pin)), Kind::Statement, statement).await?.0)
    }

    /// Only the first statement waits out a critical section, and the others go by its table.
    async fn route(&self, collection: Id, body: DocBuf) -> Result<(ShardId, Pin)> {
        let pinned = self.pins.borrow().values().next().map(|pin| pin.table.clone());
        let refused = || rerouted(&[namespace_of(collection)]);
        let (table, routed): (Arc<Table>, _) = match pinned {
            Some(table) => {
                (table.clone(), self.proxy.route_by(&table, collection, body.doc())?.ok_or_else(refused)?)
            }
            None => {
                self.proxy.route(collection, body).await.map(|(pin, routed)| (pin.table.clone(), routed))?
            }
        };
        if self.phase.get() != Phase::Open {
            return Err(transient(Code::NO_SUCH_TRANSACTION));
        }
        let mut pins = self.pins.borrow_mut();
        let pin = match pins.remove(&collection) {
            Some(pin) => pin,
            None => {
                let is_unfiltered = !table.sharded(&namespace_of(collection))?.record.may_have_orphans;
                let whole =
                    Access { shards: table.shard_ids(), is_unfiltered, must_expire: false, ..routed.access };
                self.proxy.fence.routes.pin(table, whole).ok_or_else(refused)?
            }
        };
        Ok((routed.parts[0].shard, pins.entry(collection).or_insert(pin).clone()))
    }

    /// The shard that the recovery token names.
    pub fn decider(&self) -> ShardId {
        self.first.get().expect("the transaction has written")
    }

    pub(super) fn name_on(&self, shard: ShardId) -> Name {
        if self.first.get() == Some(shard) { self.name } else { Name { session: self.stand_in, ..self.name } }
    }

    fn has_ended(&self) -> bool {
        self.phase.get() != Phase::Open && self.pins.borrow().is_empty() && self.joint.borrow().is_none()
    }

    fn lifetime(&self) -> Duration {
        Duration::from_micros(self.proxy.world.lifetime)
    }

    /// Runs a statement, which starts the transaction if the shard is new to it. Also gives the shard's term.
    pub(super) async fn run<T: Clone + 'static>(
        &self,
        (shard, pin): (ShardId, Option<&Pin>),
        kind: Kind<(T, i64)>,
        statement: impl FnOnce(&mut Open) -> Result<T> + 'static,
    ) -> Result<(T, i64)> {
        let (name, lifetime) = (self.name_on(shard), self.proxy.world.lifetime);
        let starts = !self.participants.borrow().contains_key(&shard);
        self.participants.borrow_mut().entry(shard).or_insert(self.proxy.process.now() + self.lifetime());
        let serve = move |reply: Reply<(T, i64)>, socket: Rc<Socket>| {
            let statement = |open: &mut Open| {
                open.app = Some(socket.name.clone());
                statement(open)
            };
            reply.run_as_primary(Concern::Local, |member| {
                if starts {
                    member.begin(name, lifetime)?;
                }
                Ok((member.within(name, statement)?, member.election()))
            });
        };
        self.proxy.exchange((shard, pin), kind, serve).await
    }

    async fn insert(&self, shard: ShardId, record: DocBuf) -> Result<i64> {
        Ok(self.run((shard, None), Kind::Own, |open| open.insert_record(record)).await?.1)
    }
}

impl Statements for Transaction {
    async fn read_changes(&self, shard: ShardId) -> Result<(Vec<Change>, i64)> {
        let change = |open: &Open, id: Id| {
            let [old, new] =
                [open.snapshot.documents.get(&id), open.document(id)].map(|marks| Some(document(id, marks?)));
            Change::between(&namespace_of(id / KEYS), &ValueBuf::new(id), old.as_ref().map(DocBuf::doc), new)
        };
        let read = self
            .run((shard, None), Kind::Own, move |open| {
                Ok(open.documents.keys().filter_map(|id| change(open, *id)).collect())
            })
            .await?;
        if !self.proxy.world.has(Safeguard::MarkerAfterIntent) {
            self.insert(shard, raw! { "_id" => marker_id(&commit_id(self.name)) }).await?;
        }
        Ok(read)
    }

    async fn store_intent(&self, intent: &Intent, changes: &[u8], insists: bool) -> Result<Option<i64>> {
        let (id, record) = (intent.id.clone(), intent.record()?.doc().with("changes", changes));
        let concern = self.proxy.world.majority_for(Safeguard::MajorityForIntent);
        let store = move |member: &Rc<Member>| {
            if is_paused(member) && !insists {
                return Ok(None);
            }
            set_switch(member, false);
            member.write(Event::Nothing, |data| store(&mut data.ledger, [(id, Some(record))]));
            Ok(Some(member.election()))
        };
        self.proxy
            .exchange((intent.own.shard, None), Kind::Own, move |reply, _| {
                reply.run_as_primary(concern, store)
            })
            .await
    }

    async fn write_marker(&self, intent: &Intent) -> Result<i64> {
        match self.proxy.world.has(Safeguard::MarkerAfterIntent) {
            true => self.insert(intent.own.shard, raw! { "_id" => marker_id(&intent.id) }).await,
            false => Ok(intent.term),
        }
    }

    async fn write_decision(&self, decision: &Decision) -> Result<()> {
        if !self.participants.borrow().contains_key(&self.decider()) {
            self.late_decision.set(Some(decision.record()?));
            return Ok(());
        }
        self.insert(self.decider(), decision.record()?).await.map(drop)
    }

    fn lifetime_left(&self, shard: ShardId) -> Duration {
        match self.proxy.world.has(Safeguard::LifetimeMargin) {
            true => self.participants.borrow()[&shard].since(self.proxy.process.now()),
            false => Duration::MAX,
        }
    }

    async fn commit_decider(&self) -> Result<()> {
        if let Some(decision) = self.late_decision.take() {
            self.insert(self.decider(), decision).await?;
        }
        self.check_leases().await?;
        let if_committed = self.proxy.world.majority_for(Safeguard::MajorityForDecision);
        match self.proxy.release(self.decider(), self.name, Ending { if_committed, ..Ending::COMMIT }).await?
        {
            Ended::Committed => Ok(()),
            _ => Err(transient(Code::NO_SUCH_TRANSACTION)),
        }
    }
}
