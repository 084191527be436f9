//! Stands in for the statements by which another shard's index judges a value.

use std::rc::Rc;

use super::Proxy;
use super::exchange::Kind;
use crate::cluster::fence::Pin;
use crate::core::error::{Code, Result};
use crate::core::routing::{Collection, ShardId};
use crate::sim::model::{
    Concern, Id, Member, Name, Open, Reply, Socket, Value, holders_of, owner_of, refusal, with_value,
};
use crate::sim::world::Safeguard;

/// No client's document has this `_id`.
const PROBE: Id = Id::MAX;

impl Proxy {
    /// Inserts the value in a transaction that never commits. Tells whether it collides, and the shard's term.
    pub(super) async fn probe(
        self: &Rc<Self>,
        (shard, pin): (ShardId, &Pin),
        collection: &Collection,
        value: Value,
    ) -> Result<(bool, i64)> {
        let (name, lifetime) = (Name { session: self.new_session(), number: 1 }, self.world.lifetime);
        let clears = collection.is_orphaned_on(shard) && self.world.has(Safeguard::ClearingOrphans);
        self.reach("probe", shard).await;
        if clears {
            self.clear_orphans((shard, pin), name, value).await?;
        }
        let insert = move |member: &Rc<Member>| {
            if !clears {
                member.begin(name, lifetime)?;
            }
            let copy = Some(with_value(&[], Some(value)));
            let inserted = member.within(name, |open| Ok(open.documents.insert(PROBE, copy)));
            // The insert ends with a sure duplicate, which aborts the transaction.
            let _ = member.within::<()>(name, |_| Err(refusal(Code::DUPLICATE_KEY)));
            match inserted {
                Err(error) if !error.is(Code::DUPLICATE_KEY) => Err(error),
                inserted => Ok((inserted.is_err(), member.election())),
            }
        };
        let serve = move |reply: Reply<(bool, i64)>, _| reply.run_as_primary(Concern::Local, insert);
        let answer = self.exchange((shard, Some(pin)), Kind::Statement, serve).await;
        note!(self.world, "{self} probes {shard:?} for the value {value}: {answer:?}");
        self.world.count(match &answer {
            Ok((false, _)) => "probes that passed",
            Ok((true, _)) => "probes that met a duplicate",
            Err(error) if error.is(Code::WRITE_CONFLICT) => "probes that met a rival",
            Err(_) => "probes that failed",
        });
        answer
    }

    /// Starts the probe's transaction by deleting the holders that the shard doesn't own by the pin's table.
    async fn clear_orphans(
        self: &Rc<Self>,
        (shard, pin): (ShardId, &Pin),
        name: Name,
        value: Value,
    ) -> Result<()> {
        let (world, table) = (self.world.clone(), pin.table.clone());
        let serve = move |reply: Reply<()>, socket: Rc<Socket>| {
            let delete = |open: &mut Open| {
                open.app = Some(socket.name.clone());
                for id in
                    holders_of(&open.snapshot.documents, value).filter(|id| owner_of(&table, *id) != shard)
                {
                    world.count("orphans that a probe cleared");
                    open.documents.insert(id, None);
                }
                Ok(())
            };
            reply.run_as_primary(Concern::Local, |member| {
                member.begin(name, world.lifetime)?;
                member.within(name, delete)
            });
        };
        self.exchange((shard, Some(pin)), Kind::Statement, serve).await
    }
}
