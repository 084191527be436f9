//! Stands in for the code in `execute` that runs a write of a unique value as implicit transactions. The plan, the
//! choice of shards to probe and the confirmation of their terms are the real ones.

use std::rc::Rc;

use futures_util::future::join_all;

use super::exchange::Kind;
use super::requests::{filter, write_command};
use super::{FAILOVER_WAIT, Proxy, Transaction};
use crate::cluster::commit::probes::{Probed, shards_to_probe};
use crate::cluster::fence::Pin;
use crate::core::error::{Code, Result};
use crate::core::routing::ShardId;
use crate::core::wire::DocBuf;
use crate::sim::executor::{MILLISECOND, Time};
use crate::sim::history::Write;
use crate::sim::model::{
    KEYS, Mark, Marks, Name, Open, Value, after_write, namespace_of, transient, value_of, with_value,
};
use crate::sim::world::Safeguard;

/// This is longer than a real proxy's, since a wait for a dead rival's lock would take long to simulate.
const PAUSE_MAX: Time = 800 * MILLISECOND;

/// An insert or an increment that also sets its document's value, or unsets it.
#[derive(Clone, Debug)]
pub struct Take {
    pub write: Write,
    pub mark: Mark,
    pub value: Option<Value>,
}

#[derive(Debug, PartialEq)]
pub enum Taken {
    /// It has committed, and has replaced what these earlier writes made of the document.
    After(Vec<Mark>),
    Duplicate,
    Unmatched,
}

struct Attempt<'a> {
    proxy: &'a Rc<Proxy>,
    transaction: &'a Transaction,
    pin: &'a Pin,
    shard: ShardId,
    take: &'a Take,
}

impl Proxy {
    /// Runs the write again while rivals are in its way. After an error the outcome is unknown.
    pub async fn take(self: &Rc<Self>, take: &Take) -> Result<Taken> {
        let (world, collection) = (&self.world, take.write.ids().start / KEYS);
        let body = match world.has(Safeguard::GuardedPlan) {
            true => take.command(),
            // A delete takes no value, so its plan waits only for a critical section on its own range.
            false => write_command(&Write::Delete(take.write.ids().start)),
        };
        let (pin, routed) = self.route(collection, body).await?;
        let (shard, until, mut pause) =
            (routed.parts[0].shard, world.now() + 2 * world.lifetime, MILLISECOND);
        loop {
            let transaction = Transaction::new(self, Name { session: self.new_session(), number: 1 }, None);
            transaction.first.set(Some(shard));
            transaction.pins.borrow_mut().insert(collection, pin.clone());
            let outcome =
                Attempt { proxy: self, transaction: &transaction, pin: &pin, shard, take }.run().await;
            transaction.abandon().await;
            match outcome {
                Err(error) if error.is(Code::WRITE_CONFLICT) || error.is(Code::NO_SUCH_TRANSACTION) => {
                    note!(world, "{self} has aborted w{}: {error}", take.mark);
                    if world.now() >= until {
                        return Err(error);
                    }
                }
                outcome => return outcome,
            }
            world.count("writes run again");
            world.sleep(world.roll(0..pause)).await;
            pause = PAUSE_MAX.min(pause * 2);
        }
    }
}

impl Take {
    fn command(&self) -> DocBuf {
        let Write::Increment(id) = self.write else { return write_command(&self.write) };
        let change = match self.value {
            Some(value) => raw! { "$set" => raw! { "v" => value as i64 } },
            None => raw! { "$unset" => raw! { "v" => 1 } },
        };
        let update = raw! { "q" => filter(&self.write.ids()), "u" => change };
        raw! { "update" => (id / KEYS).to_string(), "updates" => list![update] }
    }
}

impl Attempt<'_> {
    async fn run(&self) -> Result<Taken> {
        let (world, value, mut probed) = (&self.proxy.world, self.take.value, Probed::default());
        let probes_first = !world.has(Safeguard::ProbeAfterWrite);
        if probes_first && self.probe_others(&mut probed).await? {
            return Ok(Taken::Duplicate);
        }
        let old = match self.write().await {
            Ok(Some(old)) => old,
            Ok(None) => return Ok(Taken::Unmatched),
            Err(error) => {
                let value = value.filter(|_| error.is(Code::DUPLICATE_KEY)).ok_or(error)?;
                self.proxy.doubt((self.shard, self.pin), self.take.write.ids().start / KEYS, value).await?;
                return Ok(Taken::Duplicate);
            }
        };
        if !probes_first && value != value_of(&old) && self.probe_others(&mut probed).await? {
            return Ok(Taken::Duplicate);
        }
        // A client's own transaction can take its time here, and elections then have room to happen.
        if !world.is_calm.get() && world.chance(20) {
            world.sleep(MILLISECOND << world.roll(3..12)).await;
        }
        self.commit(probed).await?;
        Ok(Taken::After(old.to_vec()))
    }

    /// Gives the document as it was, or `None` if the write matches nothing.
    async fn write(&self) -> Result<Option<Marks>> {
        let (Take { write, mark, value }, proxy) = (self.take.clone(), self.proxy);
        note!(proxy.world, "{proxy} sends w{mark} to {:?} by v{}", self.shard, self.pin.table.version);
        let statement = move |open: &mut Open| {
            let id = write.ids().start;
            let old = open.document(id).cloned().unwrap_or_default();
            let Some(Some(new)) = after_write(&write, mark, |id| open.document(id))? else { return Ok(None) };
            open.documents.insert(id, Some(with_value(&new, value)));
            Ok(Some(old))
        };
        Ok(self.transaction.run((self.shard, Some(self.pin)), Kind::Statement, statement).await?.0)
    }

    /// Tells whether another shard has the value.
    async fn probe_others(&self, probed: &mut Probed) -> Result<bool> {
        let (world, written) = (&self.proxy.world, [self.shard]);
        let Some(value) = self.take.value.filter(|_| world.has(Safeguard::Probe)) else { return Ok(false) };
        let collection = self.pin.table.sharded(&namespace_of(self.take.write.ids().start / KEYS))?;
        let shards = Vec::from_iter(shards_to_probe(collection, &written));
        let probe = |shard: &ShardId| self.proxy.probe((*shard, self.pin), collection, value);
        let mut has_collided = false;
        for (shard, answer) in shards.iter().zip(join_all(shards.iter().map(probe)).await) {
            let (collides, term) = answer?;
            probed.note(*shard, if world.has(Safeguard::ProbedTerm) { term } else { 0 });
            has_collided |= collides;
        }
        Ok(has_collided)
    }

    async fn commit(&self, probed: Probed) -> Result<()> {
        let (proxy, world, mark) = (self.proxy, &self.proxy.world, self.take.mark);
        if !matches!(proxy.process.timeout(FAILOVER_WAIT, probed.confirm(&proxy.fence)).await, Some(Ok(()))) {
            world.count("unconfirmed probes");
            return Err(transient(Code::NO_SUCH_TRANSACTION));
        }
        proxy.reach("commit implicit", self.shard).await;
        if let Some(value) = self.take.value {
            world.history.borrow_mut().claim(mark, value);
        }
        if self.transaction.commit().await? {
            return Ok(());
        }
        world.history.borrow_mut().end_claims(&[mark], world.now());
        Err(transient(Code::NO_SUCH_TRANSACTION))
    }
}
