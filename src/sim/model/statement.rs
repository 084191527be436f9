//! How a shard runs a client's write, always with the concern `majority`.

use std::ops::Range;
use std::rc::Rc;

use super::{Concern, Id, Mark, Marks, Member, Reply, Session, Socket, owner_of, refusal};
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
        match self.write.clone() {
            Some(Write::IncrementAll(ids)) => {
                world.outside.clone().spawn(async move {
                    let result = self.increment_all(&world, &socket, ids).await;
                    reply.run_as_primary(Concern::Majority, |member| Ok(result?.on(member)));
                });
            }
            _ => reply.run_as_primary(Concern::Majority, |member| Ok(self.run(&world, &socket)?.on(member))),
        }
    }

    fn run(&self, world: &World, socket: &Socket) -> Result<Written> {
        let data = &socket.member.latest().data;
        if let Some(retry) = self.retry
            && let Some(last) = data.sessions.get(&retry.client).filter(|last| last.number >= retry.number)
        {
            note!(world, "{} has run w{} before", socket.member, self.mark);
            return match last.number == retry.number {
                true => Ok(Written { has_matched: true, is_replayed: true, ..Written::default() }),
                false => Err(refusal(Code::TRANSACTION_TOO_OLD)),
            };
        }
        let Some(write) = &self.write else { return Ok(Written::default()) };
        let id = write.ids().start;
        let marks = match (write, data.documents.get(&id)) {
            (Write::Insert(_), None) => Some([self.mark].into()),
            (Write::Insert(_), Some(_)) => return Err(refusal(Code::DUPLICATE_KEY)),
            (_, None) => return Ok(Written::default()),
            (Write::Delete(_), Some(_)) => None,
            (_, Some(marks)) => Some(self.added_to(marks)),
        };
        Ok(self.put(world, socket, id, marks))
    }

    /// It yields between documents, and goes on if its connection breaks.
    async fn increment_all(&self, world: &World, socket: &Socket, mut rest: Range<Id>) -> Result<Written> {
        let (member, mut written) = (&socket.member, Written::default());
        let operation = member.start(&socket.name);
        let is_owned =
            |id: &Id| self.owned.as_ref().is_none_or(|owned| owned.iter().any(|ids| ids.contains(id)));
        let pace = MILLISECOND << world.roll(0..8);
        while !operation.is_killed.get() && !member.has_stepped_down() {
            let next = member.latest().data.documents_in(rest.clone()).find(|(id, _)| is_owned(id));
            let Some((id, marks)) = next else { return Ok(written) };
            written = written.and(self.put(world, socket, id, Some(self.added_to(&marks))));
            rest.start = id + 1;
            world.sleep(world.roll(0..pace)).await;
        }
        Err(refusal(Code::INTERRUPTED))
    }

    fn added_to(&self, marks: &Marks) -> Marks {
        marks.iter().copied().chain([self.mark]).collect()
    }

    fn put(&self, world: &World, socket: &Socket, id: Id, marks: Option<Marks>) -> Written {
        let (member, time) = (&socket.member, socket.member.next_time());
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
