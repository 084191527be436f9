//! The steps by which a transaction's own proxy commits it on several shards.

use std::time::Duration;

use futures_util::future::{join, join_all, try_join_all};

use super::access::Ledgers;
use super::change::Change;
use super::resolver::{self, Verdict};
use crate::cluster::fence::access::ShardAccess;
use crate::cluster::fence::ledger::{Branch, Decision, Intent};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Namespace, ShardId};
use crate::support::clock::Clock;

/// A shard must keep a transaction for this long after its intent is stored. By then every proxy holds back the
/// writes to its collections, so the lifetime limit can't let one in ahead of the redo.
pub const LIFETIME_LEFT_MIN: Duration = Duration::from_secs(8);
/// A reader that has asked commits to wait may have died, so none waits longer.
const PAUSE_MAX: Duration = Duration::from_millis(250);
const PAUSE_POLL: Duration = Duration::from_millis(2);

/// The statements of a commit. Each goes under the lease, as a client's does.
pub trait Statements {
    /// Reads, in the transaction, what it has changed on the shard. Also gives the term in which it did.
    async fn read_changes(&self, shard: ShardId) -> Result<(Vec<Change>, i64)>;

    /// Stores the intent outside the transaction, waits for a majority, and gives the shard's term. If a reader
    /// has asked commits to wait it gives `None` instead, unless it `insists`.
    async fn store_intent(&self, intent: &Intent, changes: &[u8], insists: bool) -> Result<Option<i64>>;

    /// Writes the marker in the transaction, and gives the shard's term.
    async fn write_marker(&self, intent: &Intent) -> Result<i64>;

    /// Writes the decision in the decider's transaction.
    async fn write_decision(&self, decision: &Decision) -> Result<()>;

    /// How long the shard will keep the transaction, at least.
    fn lifetime_left(&self, shard: ShardId) -> Duration;

    /// Commits the decider's transaction, and waits for a majority.
    async fn commit_decider(&self) -> Result<()>;
}

/// One transaction's commit.
pub struct Commit {
    pub id: String,
    pub decider: Branch,
    pub participants: Vec<Branch>,
    /// All that the transaction has used.
    pub namespaces: Vec<Namespace>,
}

impl Commit {
    /// Makes sure that each participant can commit, whatever happens to it. After an error nothing has
    /// committed, and the caller aborts the transaction.
    pub async fn prepare(&self, ledgers: &impl Ledgers, statements: &impl Statements) -> Result<Vec<Intent>> {
        let read = async |own: &Branch| {
            ledgers.reach("read writes", own.shard, &self.namespaces).await;
            statements.read_changes(own.shard).await
        };
        // An abort ends only a transaction that has started, so no resolver may find an intent before the
        // decider has its decision.
        let reading = try_join_all(self.participants.iter().map(read));
        let (written, decided) = join(reading, statements.write_decision(&self.decision())).await;
        let prepare = |(own, written)| self.prepare_on(ledgers, statements, own, written);
        let intents = join_all(self.participants.iter().zip(decided.and(written)?).map(prepare)).await;
        if intents.iter().any(Result::is_err) {
            // Only this proxy ever commits a decider, so the intents are void.
            intents
                .iter()
                .flatten()
                .for_each(|intent| resolver::spend(ledgers, intent.own.shard, intent.record_ids()));
        }
        intents.into_iter().collect()
    }

    async fn prepare_on(
        &self,
        ledgers: &impl Ledgers,
        statements: &impl Statements,
        own: &Branch,
        (changes, term): (Vec<Change>, i64),
    ) -> Result<Intent> {
        let shard = ledgers.fence().shard(own.shard)?;
        let mut namespaces = Vec::from_iter(changes.iter().map(|change| change.namespace.clone()));
        namespaces.dedup();
        let intent = Intent {
            id: self.id.clone(),
            own: own.clone(),
            decider: self.decider.clone(),
            proxy: shard.name_prefix(),
            term,
            time: ledgers.now(),
            namespaces,
        };
        ledgers.reach("store intent", own.shard, &self.namespaces).await;
        let (changes, clock) = (Change::encode(&changes), shard.clock());
        let began = clock.now();
        let stored = loop {
            match statements.store_intent(&intent, &changes, clock.now().since(began) >= PAUSE_MAX).await? {
                Some(stored) => break stored,
                None => clock.sleep(PAUSE_POLL).await,
            }
        };
        ledgers.reach("write marker", own.shard, &self.namespaces).await;
        // The marker also shows that the transaction still had its locks when a majority had the intent.
        let marked = statements.write_marker(&intent).await.and_then(|marked| {
            match statements.lifetime_left(own.shard) {
                _ if (stored, marked) != (term, term) => Err(Error::new(
                    Code::NO_SUCH_TRANSACTION,
                    format!("the shard {} has a new primary", shard.name()),
                )),
                left if left < LIFETIME_LEFT_MIN => Err(too_old(shard.name())),
                _ => Ok(()),
            }
        });
        marked.inspect_err(|_| resolver::spend(ledgers, own.shard, intent.record_ids())).and(Ok(intent))
    }

    /// Commits the decider, and then the others. Gives false if the transaction has been aborted instead.
    /// After an error the outcome is unknown, and this may be called again.
    pub async fn conclude(
        &self,
        ledgers: &impl Ledgers,
        statements: &impl Statements,
        intents: &[Intent],
    ) -> Result<bool> {
        ledgers.reach("commit decider", self.decider.shard, &self.namespaces).await;
        let is_decided = match statements.commit_decider().await {
            Ok(()) => true,
            Err(_) => self.is_decided(ledgers).await?,
        };
        self.follow(ledgers, intents, is_decided).await.and(Ok(is_decided))
    }

    /// Ends the decider's transaction, and tells whether it had committed.
    pub async fn is_decided(&self, ledgers: &impl Ledgers) -> Result<bool> {
        match resolver::patiently(ledgers, || resolver::verdict(ledgers, &self.id, &self.decider)).await? {
            Verdict::Pending(_) | Verdict::Finished => Ok(true),
            Verdict::Aborted => Ok(false),
            Verdict::Forgotten => {
                Err(Error::new(Code::TRANSACTION_TOO_OLD, "this session has started a later transaction"))
            }
        }
    }

    async fn follow(&self, ledgers: &impl Ledgers, intents: &[Intent], is_decided: bool) -> Result<()> {
        let follow = async |intent: &Intent| match is_decided {
            true => resolver::patiently(ledgers, || resolver::apply(ledgers, intent)).await,
            // Whoever sweeps that shard does this later, if it fails now.
            false => resolver::discard(ledgers, intent).await.or(Ok(())),
        };
        join_all(intents.iter().map(follow)).await.into_iter().collect::<Result<()>>()?;
        if is_decided {
            ledgers.reach("forget", self.decider.shard, &self.namespaces).await;
            resolver::spend(ledgers, self.decider.shard, [self.decision().record_id()]);
        }
        Ok(())
    }

    fn decision(&self) -> Decision {
        Decision {
            id: self.id.clone(),
            participants: self.participants.iter().map(|own| own.shard).collect(),
        }
    }
}

fn too_old(shard: &str) -> Error {
    let seconds = LIFETIME_LEFT_MIN.as_secs();
    Error::new(
        Code::NO_SUCH_TRANSACTION,
        format!(
            "a transaction that writes on several shards must commit {seconds} s before the \
             transactionLifetimeLimitSeconds of the shard {shard}; make it shorter, or raise that limit"
        ),
    )
}
