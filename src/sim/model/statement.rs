//! How a shard runs a client's write, always with the concern `majority`.

use std::ops::Range;
use std::rc::Rc;

use super::{Concern, Id, Mark, Marks, Member, Reply, Session, Socket, owner_of, refusal, twin_of};
use crate::core::error::{Code, Result};
use crate::core::routing::ShardId;
use crate::sim::clients::queue_return;
use crate::sim::executor::{MILLISECOND, Time};
use crate::sim::history::Write;
use crate::sim::proxy::Retry;
use crate::sim::world::World;

pub struct Statement {
    /// `None` is a probe, which only replays.
    pub write: Option<Write>,
    pub mark: Mark,
    pub retry: Option<Retry>,
    /// The ranges that the ownership filter passes, if there is one.
    pub owned: Option<Vec<Range<Id>>>,
}

/// A shard's answer, with what only the checks may know.
#[derive(Clone, Copy, Default)]
pub struct Written {
    pub has_matched: bool,
    pub is_replayed: bool,
    /// The write changed a document that the shard didn't own.
    pub is_misplaced: bool,
    /// When the member that answered was deposed, if it had been.
    pub deposed: Option<Time>,
}

impl Statement {
    pub fn serve(self, world: Rc<World>, reply: Reply<Written>, socket: Rc<Socket>) {
        let member = reply.member.clone();
        let is_slow =
            |write: &Write| matches!(write, Write::IncrementAll(_)) || member.is_locked(write.ids().start);
        let Some(write) = self.write.clone().filter(is_slow) else {
            return reply.run_as_primary(Concern::Majority, |member| {
                Ok(self.run(&world, member, &socket)?.on(member))
            });
        };
        world.outside.clone().spawn(async move {
            let result = match write {
                Write::IncrementAll(ids) => self.increment_all(&world, &member, &socket, ids).await,
                _ => self.run_after_lock(&world, &member, &socket, write.ids().start).await,
            };
            reply.run_as_primary(Concern::Majority, |member| Ok(result?.on(member)));
        });
    }

    fn run(&self, world: &World, member: &Member, socket: &Socket) -> Result<Written> {
        let data = &member.latest().data;
        if let Some(retry) = self.retry
            && let Some(last) = data.sessions.get(&retry.client).filter(|last| last.number >= retry.number)
        {
            note!(world, "{member} has run w{} before", self.mark);
            return match last.number == retry.number {
                true => Ok(Written { has_matched: true, is_replayed: true, ..Written::default() }),
                false => Err(refusal(Code::TRANSACTION_TOO_OLD)),
            };
        }
        let Some(write) = &self.write else { return Ok(Written::default()) };
        let id = write.ids().start;
        let marks = after_write(write, self.mark, |id| data.documents.get(&id))?;
        Ok(marks.map_or_else(Written::default, |marks| self.put(world, member, socket, id, marks)))
    }

    async fn run_after_lock(
        &self,
        world: &World,
        member: &Member,
        socket: &Socket,
        id: Id,
    ) -> Result<Written> {
        world.count("writes that waited for a lock");
        let operation = member.start(&socket.name);
        member.await_lock(|| member.is_locked(id) && !operation.is_killed.get()).await?;
        if operation.is_killed.get() || member.has_stepped_down() {
            return Err(refusal(Code::INTERRUPTED));
        }
        self.run(world, member, socket)
    }

    /// It yields between documents, and goes on if its connection breaks.
    async fn increment_all(
        &self,
        world: &World,
        member: &Member,
        socket: &Socket,
        mut rest: Range<Id>,
    ) -> Result<Written> {
        let (operation, mut written) = (member.start(&socket.name), Written::default());
        let is_owned =
            |id: &Id| self.owned.as_ref().is_none_or(|owned| owned.iter().any(|ids| ids.contains(id)));
        let pace = MILLISECOND << world.roll(0..8);
        while !operation.is_killed.get() && !member.has_stepped_down() {
            let next = member.latest().data.documents_in(rest.clone()).find(|(id, _)| is_owned(id));
            let Some((id, marks)) = next else { return Ok(written) };
            if member.is_locked(id) {
                member.await_lock(|| member.is_locked(id)).await?;
                continue;
            }
            written = written.and(self.put(world, member, socket, id, Some(with_mark(&marks, self.mark))));
            rest.start = id + 1;
            world.sleep(world.roll(0..pace)).await;
        }
        Err(refusal(Code::INTERRUPTED))
    }

    fn put(&self, world: &World, member: &Member, socket: &Socket, id: Id, marks: Option<Marks>) -> Written {
        let time = member.next_time();
        note!(world, "{member} runs w{} at {time}: document {id} is now {marks:?}", self.mark);
        member.put(vec![(id, marks)], |data| {
            if let Some(Retry { client, number }) = self.retry {
                Rc::make_mut(&mut data.sessions).insert(client, Session { number, time });
            }
        });
        let is_misplaced = usize::from(owner_of(&world.table(), id).0) != member.set;
        if !member.latest().data.gate.proxies.contains_key(&*socket.name) {
            world.count("late writes");
            world.history.borrow_mut().ran_late(self.mark);
            if is_misplaced && self.retry.is_some() {
                world.spring_traps("late write", &world.any_proxy());
                queue_return(world, id, ShardId(member.set as u16));
            }
        }
        Written { has_matched: true, is_misplaced, ..Written::default() }
    }
}

impl Written {
    pub fn and(self, other: Written) -> Written {
        Written {
            has_matched: self.has_matched || other.has_matched,
            is_replayed: self.is_replayed || other.is_replayed,
            is_misplaced: self.is_misplaced || other.is_misplaced,
            deposed: self.deposed.into_iter().chain(other.deposed).min(),
        }
    }

    fn on(self, member: &Member) -> Written {
        Written { deposed: Some(member.deposed.get()).filter(|&time| time != Time::MAX), ..self }
    }
}

/// What a write of one document leaves of it, or `None` if the write matches nothing.
pub fn after_write<'a>(
    write: &Write,
    mark: Mark,
    document: impl Fn(Id) -> Option<&'a Marks>,
) -> Result<Option<Option<Marks>>> {
    match (write, document(write.ids().start)) {
        (Write::Insert(id), None) if document(twin_of(*id)).is_none() => Ok(Some(Some([mark].into()))),
        (Write::Insert(_), _) => Err(refusal(Code::DUPLICATE_KEY)),
        (_, None) => Ok(None),
        (Write::Delete(_), Some(_)) => Ok(Some(None)),
        (_, Some(marks)) => Ok(Some(Some(with_mark(marks, mark)))),
    }
}

fn with_mark(marks: &Marks, mark: Mark) -> Marks {
    marks.iter().copied().chain([mark]).collect()
}
