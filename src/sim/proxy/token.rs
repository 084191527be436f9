//! Mirrors `jobs/token.rs`.
//!
//! A batch reads a snapshot, and commits only if nobody has since written the token or one of its
//! documents. mongod would make the other writer wait, or have the batch killed, to the same end.

use std::rc::Rc;

use super::Proxy;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::core::wire::Timestamp;
use crate::sim::model::{Checkpoint, Concern, Data, Event, Id, Marks, Member, Role, refusal};
use crate::sim::world::Safeguard;

pub struct FencedSession {
    proxy: Rc<Proxy>,
    shard: ShardId,
    key: (Id, Role),
    token: i64,
    pub claimed: Timestamp,
}

pub struct Batch {
    pub snapshot: Data,
    term: usize,
    temporary: Option<i64>,
    checkpoint: Option<Checkpoint>,
}

impl FencedSession {
    pub async fn claim(proxy: &Rc<Proxy>, shard: ShardId, key: (Id, Role), token: i64) -> Result<Self> {
        let raise = move |member: &Rc<Member>| {
            if member.latest().data.tokens.get(&key) < Some(&token) {
                member.write(Event::Nothing, |data| _ = Rc::make_mut(&mut data.tokens).insert(key, token));
            }
            Ok(member.latest().time)
        };
        let claimed = proxy.link(shard).run(Concern::Majority, raise).await?;
        Ok(FencedSession { proxy: proxy.clone(), shard, key, token, claimed })
    }

    pub async fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        let (key, time) = (self.key, self.claimed);
        let read = move |member: &Rc<Member>| {
            Ok(member.majority(Some(time), 0)?.0.data.checkpoints.get(&key).cloned())
        };
        self.proxy.link(self.shard).run(Concern::Local, read).await
    }

    pub async fn save(&self, checkpoint: Checkpoint) -> Result<Timestamp> {
        self.commit(Batch { checkpoint: Some(checkpoint), ..self.begin(None).await? }, Vec::new()).await
    }

    pub async fn begin(&self, temporary: Option<i64>) -> Result<Batch> {
        self.proxy.reach("batch", self.shard).await;
        let begin = move |member: &Rc<Member>| {
            Ok(Batch {
                snapshot: member.latest().data.clone(),
                term: member.term,
                temporary,
                checkpoint: None,
            })
        };
        self.proxy.link(self.shard).run(Concern::Local, begin).await
    }

    pub async fn commit(&self, batch: Batch, writes: Vec<(Id, Option<Marks>)>) -> Result<Timestamp> {
        let (link, world, key) = (self.proxy.link(self.shard), self.proxy.world.clone(), self.key);
        let is_fenced = world.has(Safeguard::Token);
        let ids: Vec<Id> = writes.iter().map(|(id, _)| *id).collect();
        let is_ours = batch.snapshot.tokens.get(&key) == Some(&self.token);
        let (temporary, checkpoint) = (batch.temporary, batch.checkpoint.clone());
        let check = Rc::new(move |member: &Rc<Member>| {
            let (old, new) = (&batch.snapshot, &member.latest().data);
            let (before, after) = (old.holding(temporary)?, new.holding(temporary)?);
            let is_untouched = ids.iter().all(|id| before.get(id) == after.get(id))
                && (!is_fenced || old.tokens.get(&key) == new.tokens.get(&key));
            if member.term == batch.term && is_untouched { Ok(()) } else { Err(conflict()) }
        });
        let statements = check.clone();
        link.run(Concern::Local, move |member| statements(member)).await?;
        if is_fenced && !is_ours {
            world.count("fenced batches");
            return Err(Error::new(Code::CONFLICTING_OPERATION, "another mover has taken over the range"));
        }
        let commit = move |member: &Rc<Member>| {
            check(member)?;
            note!(world, "{member} commits the batch {writes:?}");
            let Some(temporary) = temporary else {
                let saved = checkpoint.map(|checkpoint| (key, checkpoint));
                return Ok(member.put(writes, |data| Rc::make_mut(&mut data.checkpoints).extend(saved)));
            };
            Ok(member.write(Event::Nothing, |data| {
                let copies = Rc::make_mut(&mut data.temporary_collections).entry(temporary).or_default();
                for (id, marks) in writes {
                    copies.remove(&id);
                    copies.extend(marks.map(|marks| (id, marks)));
                }
            }))
        };
        let committed = link.run(Concern::Majority, commit).await;
        committed
            .map_err(|_| Error::new(Code::HOST_UNREACHABLE, "a batch may or may not have been committed"))
    }
}

fn conflict() -> Error {
    let reply = refusal(Code::WRITE_CONFLICT).to_reply();
    Error::from_shard(reply.doc().with("errorLabels", list!["TransientTransactionError"]))
}
