//! A client's command on its way to a modelled shard.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::Arc;

use super::shard::ModelShard;
use super::{Proxy, Retry};
use crate::cluster::fence::{Fence, LeasedShard, Pin};
use crate::cluster::session::delivery::{Replay, Request, deliver, outlast_write};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::core::wire::Timestamp;
use crate::sim::model::{Concern, FIRST_TIME, INTERRUPTED_BY_STEP_DOWN, Member, NOT_PRIMARY, Reply, Socket};
use crate::sim::world::Safeguard;

type Serve<T> = Box<dyn FnOnce(Reply<T>, Rc<Socket>)>;

pub enum Kind<T> {
    /// A read that goes on with a cursor names the member that has it.
    Read(Option<Rc<Member>>),
    /// The function tells whether an answer came from the history of a retryable write.
    Write(Option<Retry>, fn(&T) -> bool),
    /// A client's write in a transaction.
    Statement,
    /// A command by which a transaction is prepared or ended.
    Own,
}

struct Exchange<'a, T> {
    proxy: &'a Rc<Proxy>,
    shard: Arc<LeasedShard<ModelShard>>,
    pin: Option<&'a Pin>,
    kind: Kind<T>,
    serve: Cell<Option<Serve<T>>>,
    /// The term of the member that has run the command.
    term: Rc<Cell<i64>>,
    /// The answer, from when it arrives until it has passed the lease check.
    unchecked: RefCell<Option<Result<T>>>,
}

impl Proxy {
    /// `serve` runs on the shard, if and when the command arrives.
    pub(super) async fn exchange<T: Clone + 'static>(
        self: &Rc<Self>,
        (shard, pin): (ShardId, Option<&Pin>),
        kind: Kind<T>,
        serve: impl FnOnce(Reply<T>, Rc<Socket>) + 'static,
    ) -> Result<T> {
        let (shard, serve) = (self.fence.shard(shard)?, Cell::new(Some(Box::new(serve) as Serve<T>)));
        let exchange = Exchange {
            proxy: self,
            shard,
            pin,
            kind,
            serve,
            term: Rc::default(),
            unchecked: RefCell::default(),
        };
        let delivered = deliver(&exchange).await;
        if delivered.as_ref().is_err_and(|error| error.is(Code::INCOMPLETE_HISTORY)) {
            self.world.count("retries refused");
        }
        match exchange.unchecked.take() {
            Some(answer) if !self.world.has(Safeguard::LeaseCheckOnReply) => answer,
            _ => delivered?,
        }
    }
}

impl<T> Exchange<'_, T> {
    /// No sweep is older than the term 0, so the checks of terms pass it.
    fn shown(&self, term: i64) -> i64 {
        if self.proxy.world.has(Safeguard::TermCheck) { term } else { 0 }
    }
}

impl<T: Clone + 'static> Request for Exchange<'_, T> {
    type Shard = ModelShard;
    type Prepared = ();
    type Connection = Rc<Socket>;
    type Receipt = (usize, Weak<Socket>);
    type Reply = Result<T>;
    type Answer = Result<T>;

    fn fence(&self) -> &Fence<ModelShard> {
        &self.proxy.fence
    }

    fn shard(&self) -> &LeasedShard<ModelShard> {
        &self.shard
    }

    fn pin(&self) -> Option<&Pin> {
        self.pin
    }

    fn is_write(&self) -> bool {
        matches!(self.kind, Kind::Write(..) | Kind::Statement)
    }

    fn in_transaction(&self) -> bool {
        matches!(self.kind, Kind::Statement)
    }

    async fn in_time<U>(&self, wait: impl Future<Output = Result<U>>) -> Result<U> {
        wait.await
    }

    async fn prepare(&self) -> Result<()> {
        Ok(())
    }

    async fn connect(&self, name: &Arc<str>) -> Result<Rc<Socket>> {
        let link = self.proxy.link(self.shard.id);
        Ok(match &self.kind {
            Kind::Read(Some(member)) => link.connect(member, name),
            _ => link.connect(&link.primary().await?, name),
        })
    }

    fn term_of(&self, socket: &Rc<Socket>) -> i64 {
        self.shown(socket.member.election())
    }

    fn receipt(&self, socket: &Rc<Socket>) -> Self::Receipt {
        (socket.member.node, Rc::downgrade(socket))
    }

    async fn send(&self, (): (), socket: &mut Rc<Socket>) -> Result<Result<T>> {
        // A pause here falls between the last lease check and the command.
        self.proxy.reach(if self.is_write() { "write" } else { "read" }, self.shard.id).await;
        let (link, carried) = (self.proxy.link(self.shard.id), socket.clone());
        let serve = self.serve.take().expect("a command is sent once");
        let term = self.term.clone();
        let serve = move |reply: Reply<T>| {
            term.set(reply.member.election());
            serve(reply, carried);
        };
        match link.send(socket.member.clone(), serve).await {
            Err(error) if !error.is_from_shard() => Err(error),
            reply => {
                link.idle.borrow_mut().push(socket.clone());
                Ok(reply)
            }
        }
    }

    fn keep_pin(&self, receipt: &Self::Receipt, _: &Arc<str>, pin: Pin) {
        let ((node, socket), shard) = (receipt.clone(), self.shard.id);
        self.proxy.spawn(async move |proxy| {
            let is_over = || {
                let socket = socket.clone();
                let is_over =
                    move |primary: &Rc<Member>| Ok(primary.node != node || socket.strong_count() == 0);
                proxy.link(shard).run(Concern::Local, is_over)
            };
            outlast_write(&proxy.fence.clock, pin, is_over).await;
        });
    }

    fn receive(&self, reply: Result<T>, _: Self::Receipt) -> Result<Result<T>> {
        let is_state_change = |error: &Error| error.is(NOT_PRIMARY) || error.is(INTERRUPTED_BY_STEP_DOWN);
        if self.is_write() && reply.as_ref().is_err_and(is_state_change) {
            self.shard.sweeps.shake();
        }
        self.unchecked.replace(Some(reply.clone()));
        Ok(reply)
    }

    fn term_in(&self, answer: &Result<T>) -> Option<i64> {
        (answer.is_ok() && self.proxy.world.has(Safeguard::VouchingOnReply))
            .then(|| self.shown(self.term.get()))
    }

    fn accept(&self, answer: &Result<T>) -> Result<Option<Replay>> {
        self.unchecked.take();
        let is_replay = matches!((&self.kind, answer), (Kind::Write(Some(_), is_replayed), Ok(answer)) if is_replayed(answer));
        // Each of the model's writes has one statement.
        Ok(is_replay.then_some(Replay { has_written_more: false, is_batch: false }))
    }

    async fn last_write_time(&self) -> Result<Option<Timestamp>> {
        let Kind::Write(Some(Retry { client, number }), _) = self.kind else { return Ok(None) };
        let heeds_redos = self.proxy.world.has(Safeguard::ReplayCheckAfterRedo);
        let read = move |member: &Rc<Member>| {
            let data = &member.latest().data;
            if !heeds_redos && data.gate.revoked.is_empty() {
                return Ok(Some(FIRST_TIME));
            }
            Ok(data.sessions.get(&client).filter(|last| last.number == number).map(|last| last.time))
        };
        self.proxy.link(self.shard.id).run(Concern::Local, read).await
    }
}
