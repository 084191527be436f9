//! Stands in for the code that keeps a move's outdated copy from causing a false duplicate on a write's own shard.

use std::rc::Rc;

use super::Proxy;
use super::exchange::Kind;
use crate::cluster::fence::Pin;
use crate::core::error::{Code, Result};
use crate::core::routing::ShardId;
use crate::sim::model::{
    Concern, Data, Ending, Id, Member, Name, Reply, Value, holders_of, namespace_of, owner_of, transient,
    value_of,
};
use crate::sim::world::Safeguard;

impl Proxy {
    /// Fails with a transient error if an outdated copy may have caused a duplicate of the value.
    pub(super) async fn doubt(
        self: &Rc<Self>,
        (shard, pin): (ShardId, &Pin),
        collection: Id,
        value: Value,
    ) -> Result<()> {
        let has_orphans = pin.table.sharded(&namespace_of(collection))?.is_orphaned_on(shard);
        if !has_orphans || !self.world.has(Safeguard::DoubtingCopies) {
            return Ok(());
        }
        let holder = move |data: &Data| holders_of(&data.documents, value).next();
        if let Some(id) = self.look((shard, pin), Concern::Local, holder).await? {
            let (owner, original) =
                (owner_of(&pin.table, id), move |data: &Data| value_of(data.documents.get(&id)?));
            if owner == shard || self.look((owner, pin), Concern::Local, original).await? == Some(value) {
                return Ok(());
            }
            let name = Name { session: self.new_session(), number: 1 };
            let commits = self.refresh((shard, pin), name, id).await.is_ok();
            // If this fails, so will the next attempt, which tries again.
            if self.end(shard, name, if commits { Ending::COMMIT } else { Ending::ABORT }).await.is_ok()
                && commits
            {
                self.world.count("refreshed copies");
            }
        }
        Err(transient(Code::NO_SUCH_TRANSACTION))
    }

    /// Replaces the copy by what its owner has now, in a transaction under the proxy's own account.
    async fn refresh(self: &Rc<Self>, (shard, pin): (ShardId, &Pin), name: Name, id: Id) -> Result<()> {
        let (link, lifetime) = (self.link(shard), self.world.lifetime);
        self.reach("refresh", shard).await;
        // The original is read while the copy is locked, or this could undo what the mover has just written.
        let lock = move |member: &Rc<Member>| {
            member.begin(name, lifetime)?;
            member.within(name, |open| {
                let exists = open.document(id).is_some();
                open.documents.extend(exists.then_some((id, None)));
                Ok(exists)
            })
        };
        if !link.run(Concern::Local, lock).await? {
            return Err(transient(Code::NO_SUCH_TRANSACTION));
        }
        let read = move |data: &Data| data.documents.get(&id).cloned();
        let original = self.look((owner_of(&pin.table, id), pin), Concern::Linearizable, read).await?;
        note!(self.world, "{self} makes the copy of document {id} on {shard:?} {original:?}");
        let replace =
            move |member: &Rc<Member>| member.within(name, |open| Ok(open.documents.insert(id, original)));
        link.run(Concern::Local, replace).await.map(drop)
    }

    /// Reads under the lease, outside any transaction.
    async fn look<T: Clone + 'static>(
        self: &Rc<Self>,
        (shard, pin): (ShardId, &Pin),
        concern: Concern,
        read: impl FnOnce(&Data) -> T + 'static,
    ) -> Result<T> {
        let serve =
            move |reply: Reply<T>, _| reply.run_as_primary(concern, |member| Ok(read(&member.latest().data)));
        self.exchange((shard, Some(pin)), Kind::Read(None), serve).await
    }
}
