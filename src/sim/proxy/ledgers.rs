//! Gives the real commit protocol and the real resolver their modelled shards.

use std::rc::Rc;
use std::time::Duration;

use super::Proxy;
use super::redo::ModelRedo;
use super::scan::parse;
use super::shard::ModelShard;
use crate::cluster::catalog::Origin;
use crate::cluster::commit::access::{Ended, Ledgers, Rewrite};
use crate::cluster::commit::change::Change;
use crate::cluster::fence::Fence;
use crate::cluster::fence::access::FenceOwner;
use crate::cluster::fence::ledger::{Branch, Intent, commit_of};
use crate::core::error::Result;
use crate::core::routing::{Namespace, ShardId};
use crate::core::wire::{DocBuf, Timestamp, ValueBuf};
use crate::sim::model::{Concern, Ending, Event, KEYS, Member, Name, Reply, namespace_of, store};
use crate::sim::world::{Safeguard, Violation};

/// The clients' sessions are below this number, and the stand-ins and those of redos from it on.
const OWN_SESSIONS: i64 = 1000;

pub struct ModelLedgers<'a>(pub &'a Rc<Proxy>);

pub fn branch(shard: ShardId, name: Name) -> Branch {
    Branch { shard, envelope: raw! { "session" => name.session, "number" => name.number } }
}

fn name_of(branch: &Branch) -> Name {
    let field = |name| branch.envelope.doc().int(name).expect("a branch names its transaction");
    Name { session: field("session"), number: field("number") }
}

impl Proxy {
    pub(super) fn new_session(&self) -> i64 {
        OWN_SESSIONS + self.world.serial() as i64
    }

    /// Ends a transaction under the proxy's own account, which needs no lease.
    pub(super) async fn end(&self, shard: ShardId, name: Name, ending: Ending) -> Result<Ended> {
        let link = self.link(shard);
        let ended = link.send(link.primary().await?, move |reply| reply.end(name, ending)).await;
        let verb = if ending.commits { "commits" } else { "aborts" };
        note!(self.world, "{self} {verb} {name:?} on {shard:?}: {ended:?}");
        ended
    }
}

impl Ledgers for ModelLedgers<'_> {
    type Shard = ModelShard;
    type Redo = ModelRedo;

    fn fence(&self) -> &Fence<ModelShard> {
        &self.0.fence
    }

    async fn reload(&self) -> Result<()> {
        self.0.load_routing().await.map(drop)
    }

    fn now(&self) -> Timestamp {
        self.0.cluster_time.get()
    }

    async fn reach(&self, step: &'static str, shard: ShardId, _: &[Namespace]) {
        note!(self.0.world, "{} is about to {step} on {shard:?}", self.0);
        self.0.reach(step, shard).await;
    }

    async fn commit(&self, branch: &Branch) -> Result<Ended> {
        let if_committed = self.0.world.majority_for(Safeguard::MajorityForParticipant);
        self.0.end(branch.shard, name_of(branch), Ending { if_committed, ..Ending::COMMIT }).await
    }

    async fn abort(&self, branch: &Branch) -> Result<Ended> {
        let name = name_of(branch);
        if name.session < OWN_SESSIONS && !self.0.world.has(Safeguard::EndingTheDecider) {
            let commits = self.0.link(branch.shard).set.primary().latest().data.commits.clone();
            if commits.get(&name.session) < Some(&name.number) {
                return Ok(Ended::Aborted);
            }
        }
        self.0.end(branch.shard, name, Ending::ABORT).await
    }

    /// Each record's delete is a write of its own, so a failover can keep some and lose the rest.
    async fn forget(&self, shard: ShardId, record_ids: &[String]) -> Result<()> {
        let (link, world, mut ids) = (self.0.link(shard), self.0.world.clone(), record_ids.to_vec());
        ids.sort_by_key(|id| commit_of(id) != id);
        let serve = move |reply: Reply<()>| {
            world.outside.clone().spawn(async move {
                let member = reply.member.clone();
                for id in ids {
                    if let Err(error) = member.await_lock(|| member.is_record_locked(&id)).await {
                        return reply.give(Err(error));
                    }
                    if member.latest().data.ledger.contains_key(&id) && !member.has_stepped_down() {
                        note!(world, "{member} deletes the record {id}");
                        member.write(Event::Nothing, |data| store(&mut data.ledger, [(id, None)]));
                    }
                }
                reply.run_as_primary(Concern::Local, |_| Ok(()));
            });
        };
        link.send(link.primary().await?, serve).await
    }

    async fn begin_redo(&self, intent: &Intent) -> Result<Option<(ModelRedo, Vec<Change>)>> {
        if !self.0.world.has(Safeguard::Redo) {
            return self.forget(intent.own.shard, &intent.record_ids()).await.and(Ok(None));
        }
        ModelRedo::begin(self.0, intent).await
    }

    async fn rewrites(&self, intent: &Intent) -> Result<Option<Vec<Rewrite>>> {
        let (id, time) = (intent.id.clone(), intent.time);
        let tells_inserts = self.0.world.has(Safeguard::DeletingIntruders);
        let tells_transactions = self.0.world.has(Safeguard::SparingTransactions);
        let read = move |member: &Rc<Member>| {
            let oplog = member.oplog_after(time);
            let mut entries = oplog.iter().skip_while(|entry| !entry.data.ledger.contains_key(&id));
            let Some(stored) = entries.next() else { return Ok(None) };
            let mut before = &stored.data.documents;
            let mut rewrites = Vec::new();
            for entry in entries {
                let before = std::mem::replace(&mut before, &entry.data.documents);
                let (Event::Changed(ids) | Event::Committed(ids)) = &entry.event else { continue };
                rewrites.extend(ids.iter().map(|id| Rewrite {
                    namespace: namespace_of(id / KEYS),
                    id: ValueBuf::new(*id),
                    term: entry.election,
                    delay: Duration::from_micros(entry.written - stored.written),
                    is_insert: tells_inserts && !before.contains_key(id),
                    in_transaction: tells_transactions && matches!(entry.event, Event::Committed(_)),
                }));
            }
            Ok(Some(rewrites))
        };
        self.0.link(intent.own.shard).run(Concern::Local, read).await
    }

    /// Only a shard that has aborted a prepared transaction without an election may leave a redo with a conflict.
    async fn save(&self, shard: ShardId, _: &Namespace, versions: &[(Origin, DocBuf)]) -> Result<()> {
        let (proxy, world) = (self.0, &self.0.world);
        let stored = proxy.link(shard).set.primary().latest().data.documents.clone();
        let mut unapplied = Vec::new();
        for (origin, version) in versions {
            let (id, marks) = parse(version.doc());
            note!(world, "{proxy} saves document {id} as {origin:?}: {marks:?}");
            if *origin == Origin::Overwritten {
                world.count("overwritten writes");
                continue;
            }
            if !world.history.borrow().is_exposed(id) {
                world.violate(Violation::NeedlessConflict, format!("a redo can't write document {id}"));
            }
            let saved = (*origin == Origin::Unapplied).then_some(&marks);
            unapplied.extend(world.history.borrow().unapplied(id, saved, stored.get(&id)));
        }
        proxy.catalog().run(Concern::Majority, |member| Ok(member.write(Event::Nothing, |_| {}))).await?;
        proxy.unapplied.borrow_mut().extend(unapplied);
        Ok(())
    }

    fn count(&self, outcome: &'static str) {
        note!(self.0.world, "{} counts a commit as {outcome}", self.0);
        self.0.world.count(match outcome {
            "committed" => "stalled commits finished",
            "aborted" => "stalled commits aborted",
            other => other,
        });
        if outcome == "conflicted" {
            self.0
                .unapplied
                .take()
                .into_iter()
                .for_each(|mark| self.0.world.history.borrow_mut().excuse(mark));
        }
    }
}
