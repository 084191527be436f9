//! Requests from one proxy to one replica set. A request that has left may arrive after its sender
//! has given up, or has died.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use super::{Member, ReplicaSet, Socket, refusal};
use crate::core::error::{Code, Error, Result};
use crate::core::wire::Timestamp;
use crate::sim::executor::{Executor, MILLISECOND, Process, SECOND, TaskId, Time};
use crate::sim::world::{Safeguard, World};

pub const NOT_PRIMARY: Code = Code(10107, "NotWritablePrimary");
pub const INTERRUPTED_BY_STEP_DOWN: Code = Code(11602, "InterruptedDueToReplStateChange");
const PATIENCE: Time = 30 * SECOND;

/// How many messages in a thousand are lost, and how many are slow.
#[derive(Default)]
pub struct Weather {
    pub lost: Cell<u64>,
    pub slow: Cell<u64>,
}

pub struct Link {
    pub set: Rc<ReplicaSet>,
    /// The member that the proxy takes for the primary. It sees no later one.
    pub known: RefCell<Rc<Member>>,
    pub cut_until: Cell<Time>,
    /// Holds up the next request.
    pub next_delay: Cell<Time>,
    pub idle: RefCell<Vec<Rc<Socket>>>,
    /// The highest cluster time that any reply has shown the proxy.
    cluster_time: Rc<Cell<Timestamp>>,
    carries_time: bool,
    executor: Rc<Executor>,
    process: Rc<Process>,
    weather: Rc<Weather>,
}

/// What an answer waits for.
#[derive(Clone, Copy, PartialEq)]
pub enum Concern {
    Local,
    /// It waits for the member's latest write, so a deposed primary can confirm a write that changed nothing.
    Majority,
    /// It waits for a write made after the read.
    Linearizable,
}

/// A reply with its member's cluster time, or a broken connection.
type Arrival<T> = (Time, Option<Timestamp>, Result<T>);

/// The member's end of a request.
pub struct Reply<T> {
    pub member: Rc<Member>,
    link: Rc<Link>,
    task: TaskId,
    slot: Rc<RefCell<Option<Arrival<T>>>>,
}

impl Weather {
    pub fn calm(&self) {
        self.lost.set(0);
        self.slow.set(0);
    }
}

impl Link {
    pub fn new(
        world: &World,
        process: &Rc<Process>,
        cluster_time: &Rc<Cell<Timestamp>>,
        set: &Rc<ReplicaSet>,
    ) -> Rc<Self> {
        Rc::new(Link {
            set: set.clone(),
            known: RefCell::new(set.primary()),
            cut_until: Cell::new(0),
            next_delay: Cell::new(0),
            idle: RefCell::default(),
            cluster_time: cluster_time.clone(),
            carries_time: world.has(Safeguard::OneClock),
            executor: world.executor.clone(),
            process: process.clone(),
            weather: world.weather.clone(),
        })
    }

    pub fn has_primary(&self) -> bool {
        !self.known.borrow().current().has_stepped_down()
    }

    /// Waits out a failover.
    pub async fn primary(&self) -> Result<Rc<Member>> {
        let began = self.executor.now();
        while !self.has_primary() {
            if self.executor.now() > began + PATIENCE {
                return Err(Error::new(Code::NO_SUCH_MEMBER, "no primary"));
            }
            self.executor.sleep(self.executor.roll(MILLISECOND..400 * MILLISECOND)).await;
        }
        Ok(self.known.borrow().clone())
    }

    /// The members that the proxy sees, primary or not.
    pub fn servers(&self) -> Vec<Rc<Member>> {
        self.set.members.borrow()[..=self.known.borrow().term].to_vec()
    }

    pub fn connect(&self, member: &Rc<Member>, name: &Arc<str>) -> Rc<Socket> {
        let mut idle = self.idle.borrow_mut();
        let found = idle.iter().position(|socket| socket.name == *name && socket.member.term == member.term);
        found.map_or_else(|| member.accept(name), |index| idle.swap_remove(index))
    }

    /// Runs a command on the primary.
    pub async fn run<T: 'static>(
        self: &Rc<Self>,
        concern: Concern,
        command: impl FnOnce(&Rc<Member>) -> Result<T> + 'static,
    ) -> Result<T> {
        self.run_on(self.primary().await?, concern, command).await
    }

    /// Runs a command that only a primary takes.
    pub fn run_on<T: 'static>(
        self: &Rc<Self>,
        member: Rc<Member>,
        concern: Concern,
        command: impl FnOnce(&Rc<Member>) -> Result<T> + 'static,
    ) -> impl Future<Output = Result<T>> {
        self.send(member, move |reply| reply.run_as_primary(concern, command))
    }

    /// Like [`Link::run`], and gives up after `limit`.
    pub async fn run_within<T: 'static>(
        self: &Rc<Self>,
        limit: Duration,
        concern: Concern,
        command: impl FnOnce(&Rc<Member>) -> Result<T> + 'static,
    ) -> Result<T> {
        let result = self.process.timeout(limit, self.run(concern, command)).await;
        result.unwrap_or_else(|| Err(Error::new(Code::EXCEEDED_TIME_LIMIT, "no answer in time")))
    }

    /// `serve` runs if and when the request arrives.
    pub async fn send<T: 'static>(
        self: &Rc<Self>,
        member: Rc<Member>,
        serve: impl FnOnce(Reply<T>) + 'static,
    ) -> Result<T> {
        let (executor, slot) = (&self.executor, Rc::new(RefCell::new(None)));
        let mut reply = Reply { member, link: self.clone(), task: executor.current(), slot: slot.clone() };
        let arrival = self.transit().map(|arrival| arrival + self.next_delay.take());
        // The connection may break while the request is still on its way.
        if arrival.is_none_or(|arrival| arrival > executor.now() + 50 * MILLISECOND && executor.chance(50)) {
            reply.break_off();
        }
        if let Some(arrival) = arrival {
            let carried = self.carries_time.then(|| self.cluster_time.get());
            executor.at(arrival, move || {
                reply.member = reply.member.current();
                carried.inspect(|time| reply.member.hear(*time));
                serve(reply);
            });
        }
        poll_fn(|_| match slot.borrow_mut().take_if(|(time, ..)| *time <= executor.now()) {
            Some((_, heard, result)) => {
                heard.inspect(|heard| self.cluster_time.set(self.cluster_time.get().max(*heard)));
                Poll::Ready(result)
            }
            None => Poll::Pending,
        })
        .await
    }

    /// When a message that is sent now arrives.
    fn transit(&self) -> Option<Time> {
        let (executor, weather) = (&self.executor, &self.weather);
        let delay = match executor.roll(0..1000) {
            luck if luck < weather.lost.get() => return None,
            luck if luck < weather.lost.get() + weather.slow.get() => MILLISECOND << executor.roll(3..14),
            luck => 100 + luck,
        };
        Some(executor.now().max(self.cut_until.get()) + delay)
    }
}

impl<T: 'static> Reply<T> {
    pub fn run_as_primary(self, concern: Concern, command: impl FnOnce(&Rc<Member>) -> Result<T>) {
        if self.member.has_stepped_down() {
            return self.give(Err(refusal(NOT_PRIMARY)));
        }
        let result = command(&self.member);
        let executor = self.link.executor.clone();
        let committed = match concern {
            Concern::Majority if result.is_ok() => self.member.commit_time(),
            Concern::Linearizable if result.is_ok() => self.member.next_commit_time(),
            _ => return self.give(result),
        };
        executor.at(committed, move || {
            if committed <= self.member.deposed.get() {
                return self.give(result);
            }
            let executor = self.link.executor.clone();
            executor.at(self.member.steps_down.get(), move || self.give(Err(refusal(NOT_PRIMARY))));
        });
    }

    pub fn give(self, result: Result<T>) {
        match self.link.transit() {
            Some(arrival) => self.deliver(arrival, Some(self.member.cluster_time()), result),
            None => self.break_off(),
        }
    }

    fn break_off(&self) {
        let executor = &self.link.executor;
        let noticed = executor.now() + (MILLISECOND << executor.roll(0..13));
        self.deliver(noticed, None, Err(Error::new(Code::HOST_UNREACHABLE, "the connection broke")));
    }

    fn deliver(&self, arrival: Time, time: Option<Timestamp>, result: Result<T>) {
        let mut slot = self.slot.borrow_mut();
        if slot.as_ref().is_none_or(|(other, ..)| arrival < *other) {
            *slot = Some((arrival, time, result));
            self.link.executor.wake_at(arrival, self.task);
        }
    }
}
