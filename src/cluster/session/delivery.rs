//! The checks around each command that is sent to a shard for a client. The simulator runs them too.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use super::replay;
use crate::cluster::fence::access::ShardAccess;
use crate::cluster::fence::doubts::Ticket;
use crate::cluster::fence::{Fence, LeasedShard, Pin};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::ShardId;
use crate::core::wire::Timestamp;
use crate::support::clock::Clock;
use crate::support::future::outlined;

const PROBE_WAIT: Duration = Duration::from_secs(5);
const PROBE_PAUSE: Duration = Duration::from_millis(200);

/// One command for one shard. [`deliver`] calls the steps in the order in which they stand here.
pub trait Request {
    type Shard: ShardAccess;
    /// What must be learnt before a connection is taken.
    type Prepared;
    type Connection;
    /// Identifies a connection on its server, after the connection itself has been dropped.
    type Receipt;
    type Reply;
    type Answer;

    fn fence(&self) -> &Fence<Self::Shard>;

    fn shard(&self) -> &LeasedShard<Self::Shard>;

    fn pin(&self) -> Option<&Pin>;

    fn is_write(&self) -> bool;

    fn in_transaction(&self) -> bool;

    /// Ends `wait` at the client's time limit.
    async fn in_time<T>(&self, wait: impl Future<Output = Result<T>>) -> Result<T>;

    async fn prepare(&self) -> Result<Self::Prepared>;

    /// The connection must have `name` as its `appName`, by which a barrier finds its operations.
    async fn connect(&self, name: &Arc<str>) -> Result<Self::Connection>;

    /// The last election term in which the member is known to have been the primary.
    fn term_of(&self, connection: &Self::Connection) -> i64;

    fn receipt(&self, connection: &Self::Connection) -> Self::Receipt;

    /// Fails only if no reply comes. A shard's own error is a reply.
    async fn send(&self, prepared: Self::Prepared, connection: &mut Self::Connection) -> Result<Self::Reply>;

    /// Starts [`outlast_write`] as a task of its own, for a write that got no reply.
    fn keep_pin(&self, receipt: &Self::Receipt, name: &Arc<str>, pin: Pin);

    /// Takes a reply whose lease is yet to be checked.
    fn receive(&self, reply: Self::Reply, receipt: Self::Receipt) -> Result<Self::Answer>;

    /// The term in which a write has run, or a later one. A write that has failed as a whole may give none.
    fn term_in(&self, answer: &Self::Answer) -> Option<i64>;

    /// Takes note of an answer that came under the lease. Tells if it replays a write to a sharded collection.
    fn accept(&self, answer: &Self::Answer) -> Result<Option<Replay>>;

    /// Gives the time of this request's last write on the shard, unless its session has gone on to another.
    async fn last_write_time(&self) -> Result<Option<Timestamp>>;
}

/// An answer that a shard has given, at least in part, from the history of a retryable write.
pub struct Replay {
    /// Whether this attempt also ran statements that the earlier ones had not.
    pub has_written_more: bool,
    /// Whether it has replayed more than one statement.
    pub is_batch: bool,
}

/// Sends the command once, and gives its answer only if the lease has held from before it went out.
pub async fn deliver<R: Request>(request: &R) -> Result<R::Answer> {
    let prepare = || async { Ok((request.prepare().await?, connect(request).await?)) };
    // The future is pinned here so that it isn't copied into each wrapper.
    let (prepared, (mut connection, name, ticket)) = request.in_time(pin!(prepare())).await?;
    let receipt = request.receipt(&connection);
    let pin = request.pin().filter(|_| request.is_write());
    let mut unanswered = Unanswered { request, receipt: &receipt, name: &name, pin };
    let reply = request.send(prepared, &mut connection).await?;
    unanswered.pin = None;
    drop((unanswered, connection));
    let answer = request.receive(reply, receipt)?;
    if !request.shard().still_holds(&name, request.fence().failover_wait).await {
        let cause = format!("this proxy lost its lease on the shard {}", request.shard().name());
        return Err(Error::new(Code::HOST_UNREACHABLE, format!("{cause}, so the outcome is unknown")));
    }
    if let Some((ticket, term)) = ticket.zip(request.term_in(&answer))
        && !request.shard().honours(ticket, term)
    {
        let (shard, wait) = (request.shard(), request.fence().failover_wait);
        outlined(|| shard.vouch_for(ticket, term, request.pin(), request.in_transaction(), wait)).await?;
    }
    if let Some(replayed) = request.accept(&answer)? {
        outlined(|| replay::check(request, replayed)).await.map_err(Error::without_labels)?;
    }
    Ok(answer)
}

/// Taking a connection can outlast the lease, so the lease is checked on both sides of that. A write also gets
/// its ticket, which depends on the member that the connection leads to.
async fn connect<R: Request>(request: &R) -> Result<(R::Connection, Arc<str>, Option<Ticket>)> {
    let (shard, wait) = (request.shard(), request.fence().failover_wait);
    loop {
        let name = shard.admit(request.pin(), wait).await?;
        let connection = request.connect(&name).await?;
        if !shard.still_holds(&name, wait).await {
            continue;
        }
        if !request.is_write() || shard.id == ShardId::CATALOG {
            return Ok((connection, name, None));
        }
        let term = request.term_of(&connection);
        if let Some(ticket) = shard.ticket(term, request.pin()) {
            return Ok((connection, name, Some(ticket)));
        }
        drop(connection);
        let unsent =
            |cause| Error::new(Code::EXCEEDED_TIME_LIMIT, format!("{cause}, so nothing was sent to it"));
        outlined(|| shard.await_ticket(term, request.pin(), true, wait)).await.map_err(unsent)?;
    }
}

/// A write in flight. Unless its reply comes, its pin outlives the request.
struct Unanswered<'a, R: Request> {
    request: &'a R,
    receipt: &'a R::Receipt,
    name: &'a Arc<str>,
    pin: Option<&'a Pin>,
}

impl<R: Request> Drop for Unanswered<'_, R> {
    fn drop(&mut self) {
        if let Some(pin) = self.pin {
            self.request.keep_pin(self.receipt, self.name, pin.clone());
        }
    }
}

/// mongod finishes a write after its connection breaks, so the pin stays until `is_over` finds the
/// connection gone there, or another process as the primary.
pub async fn outlast_write<F>(clock: &impl Clock, _pin: Pin, is_over: impl Fn() -> F)
where
    F: Future<Output = Result<bool>>,
{
    while !matches!(clock.timeout(PROBE_WAIT, is_over()).await, Some(Ok(true))) {
        clock.sleep(PROBE_PAUSE).await;
    }
}
