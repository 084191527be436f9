//! Exchanges the cluster time with one replica set, and signs it with that set's own key.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use hmac::{Hmac, KeyInit, Mac};
use sha1::Sha1;
use subtle::ConstantTimeEq;

use super::Backend;
use super::account::explain_refusal;
use super::clock::{ClusterClock, wall_seconds};
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result};
use crate::core::wire::{Builder, Doc, DocBuf, Encode, Timestamp, kind, pack, unpack};
use crate::support::clock::Moment;

/// mongod signs a time with these bits set, so one signature serves for 65,536 increments.
const SIGNED_TOGETHER: u64 = 0xFFFF;
/// mongod makes each key months before it uses it.
const KEYS_KEPT: Duration = Duration::from_secs(600);
const LOCK_FAILED: Code = Code(107, "LockFailed");
const LOCK_PAUSE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub struct Gossip {
    /// A replica set that isn't in the cluster has none, and is told no time.
    clock: OnceLock<Arc<ClusterClock>>,
    keys: ArcSwapOption<Keys>,
    /// A whole `$clusterTime` with the last signature, and the times that the signature serves for.
    signature: ArcSwap<(u64, Option<DocBuf>)>,
    /// The set's highest time that the clock didn't follow.
    ahead: AtomicU64,
    /// A majority of the set has every write up to this time, and no later write can have an earlier one.
    reached: AtomicU64,
    /// By how many seconds the primary's wall clock is ahead of the proxy's.
    wall_lead: AtomicI64,
    /// This is held while a note is written, so that one note serves all who wait.
    noting: tokio::sync::Mutex<()>,
}

struct Keys {
    read: Moment,
    /// In the order of their expiry. A set without access control has none, and takes any signature.
    all: Vec<Key>,
}

struct Key {
    id: i64,
    expires: Timestamp,
    secret: Vec<u8>,
}

impl Key {
    fn parse(record: Doc) -> Option<Key> {
        let (expires, secret) = (record.get("expiresAt")?.as_timestamp()?, record.get("key")?.as_binary()?.1);
        Some(Key { id: record.int("_id")?, expires, secret: secret.to_vec() })
    }

    fn hash(&self, time: Timestamp) -> Option<[u8; 20]> {
        let signer = Hmac::<Sha1>::new_from_slice(&self.secret).ok()?;
        Some(signer.chain_update((pack(time) | SIGNED_TOGETHER).to_le_bytes()).finalize().into_bytes().into())
    }
}

/// A `$clusterTime`, with another time in its first field. Every request has one, so it is copied and not built.
struct Retimed<'a>(&'a DocBuf, Timestamp);

impl Encode for Retimed<'_> {
    fn encode(&self, out: &mut Vec<u8>) -> Option<u8> {
        // The time follows the document's length, and the field's type and name.
        let at = out.len() + 4 + 1 + c"clusterTime".count_bytes() + 1;
        out.extend_from_slice(self.0.bytes());
        out[at..at + 8].copy_from_slice(&pack(self.1).to_le_bytes());
        Some(kind::DOCUMENT)
    }
}

/// Whether a set says by this code that it hasn't made a signature, as when its data has been replaced.
pub(super) fn is_unknown_key(code: i64) -> bool {
    matches!(code, 204 | 207 | 211)
}

impl Gossip {
    /// Adds `$clusterTime` to a command for the set, or to a reply for a client. It adds nothing before the
    /// set's keys are known, which is also before the proxy has a lease on it.
    pub fn stamp(&self, message: &mut Builder) {
        let Some(time) = self.now() else { return };
        let (range, last) = (pack(time) | SIGNED_TOGETHER, self.signature.load());
        let mut put = |signed: &DocBuf| _ = message.put("$clusterTime", Retimed(signed, time));
        match &**last {
            (signed, Some(signature)) if *signed == range => put(signature),
            _ => self.sign(time).iter().for_each(put),
        }
    }

    /// The cluster time, or the set's own if that is too far ahead for the others.
    pub fn now(&self) -> Option<Timestamp> {
        Some(self.clock.get()?.now().max(unpack(self.ahead.load(Relaxed))))
    }

    #[cold]
    fn sign(&self, time: Timestamp) -> Option<DocBuf> {
        let keys = self.keys.load_full()?;
        let (hash, id) = match keys.all.iter().find(|key| key.expires > time) {
            Some(key) => (key.hash(time)?, key.id),
            None if keys.all.is_empty() => ([0; 20], 0),
            None => return None,
        };
        let signature =
            raw! { "clusterTime" => time, "signature" => raw! { "hash" => &hash[..], "keyId" => id } };
        self.signature.store(Arc::new((pack(time) | SIGNED_TOGETHER, Some(signature.clone()))));
        Some(signature)
    }

    /// Whether the set, or a proxy with its key, has signed this time.
    pub fn has_signed(&self, time: Timestamp, signature: Doc) -> bool {
        let given = signature.get("hash").and_then(|hash| hash.as_binary()).map_or(&[][..], |(_, hash)| hash);
        let is_signer = |key: &Key| {
            signature.int("keyId") == Some(key.id)
                && key.hash(time).is_some_and(|own| own[..].ct_eq(given).into())
        };
        self.keys.load().as_ref().is_some_and(|keys| keys.all.is_empty() || keys.all.iter().any(is_signer))
    }

    pub(super) fn forget_keys(&self) {
        self.keys.store(None);
        self.signature.store(Arc::default());
    }

    /// Takes the time from a reply.
    pub(super) fn hear(&self, time: Timestamp) {
        if self.clock.get().is_some_and(|clock| !clock.advance(time)) {
            self.ahead.fetch_max(pack(time), Relaxed);
        }
    }

    pub(super) fn hear_wall_clock(&self, time: bson::DateTime) {
        self.wall_lead.store(time.timestamp_millis() / 1000 - wall_seconds(), Relaxed);
    }

    pub(super) fn hear_majority(&self, time: Timestamp) {
        self.reached.fetch_max(pack(time), Relaxed);
    }

    pub fn wall_lead(&self) -> i64 {
        self.wall_lead.load(Relaxed)
    }

    /// A time up to which a majority of the set has every write.
    pub fn reached(&self) -> Timestamp {
        unpack(self.reached.load(Relaxed))
    }
}

impl Backend {
    pub fn gossip(&self) -> &Gossip {
        &self.topology.gossip
    }

    /// From now on the set's replies advance `clock`, and commands to the set carry its time.
    pub fn share_clock(&self, clock: &Arc<ClusterClock>) {
        self.gossip().clock.get_or_init(|| clock.clone());
    }

    /// Reads the keys that the set signs times with, unless they are known.
    pub async fn learn_keys(&self) -> Result<()> {
        let (gossip, read) = (self.gossip(), Moment::now());
        if gossip.keys.load().as_ref().is_some_and(|keys| read.since(keys.read) < KEYS_KEPT) {
            return Ok(());
        }
        let mut all = Vec::new();
        if self.account().is_some() {
            let records = match self.read("admin", raw! { "find" => "system.keys", "hint" => "_id_" }).await {
                Ok(records) => records,
                Err(error) => return Err(explain_refusal(self, error).await),
            };
            all.extend(records.iter().filter_map(|record| Key::parse(record.doc())));
            all.sort_by_key(|key| key.expires);
            if all.last().is_none_or(|last| Some(last.expires) <= gossip.now()) {
                let cause = format!("{} has yet to make a key for signing the cluster time", self.name);
                return Err(Error::new(Code::HOST_UNREACHABLE, cause));
            }
        }
        gossip.keys.store(Some(Arc::new(Keys { read, all })));
        Ok(())
    }

    /// Fails if the set's time is so far ahead that the other shards don't follow it. Its writes then have no
    /// place in an order or a snapshot with theirs.
    pub fn check_clock(&self) -> Result<()> {
        let (gossip, name) = (self.gossip(), &self.name);
        let ahead = unpack(gossip.ahead.load(Relaxed));
        let Some(clock) = gossip.clock.get().filter(|clock| !clock.advance(ahead)) else { return Ok(()) };
        Err(Error::new(
            Code::CLOCK_SKEW,
            format!(
                "the cluster time of the shard {name} is {} s further ahead than max_clock_skew_ms allows, so it \
                 shares no transaction, snapshot or change stream with other shards; correct the clocks of its \
                 members, and then wait that long or raise the setting",
                clock.excess(ahead)
            ),
        ))
    }

    /// Returns once a majority has a write at or after `time`, which must not be ahead of the cluster time. An
    /// idle set gets there only by writing, so this writes a note to its oplog.
    pub async fn reach(&self, time: Timestamp) -> Result<()> {
        let gossip = self.gossip();
        if gossip.reached() >= time {
            return Ok(());
        }
        let _alone = gossip.noting.lock().await;
        self.learn_keys().await?;
        if gossip.now() < Some(time) {
            return Err(Error::internal("no note can take a shard beyond the cluster time"));
        }
        while gossip.reached() < time {
            self.write_note().await?;
        }
        Ok(())
    }

    /// Awaits a linearizable read of the set. mongod leaves that to the journal's next flush, which is up to 100 ms away
    /// on an idle set, so this has it flush by a write.
    pub async fn hurry<T>(&self, read: impl Future<Output = T>) -> T {
        let flushing = async {
            for pause in [1, 5, 25] {
                tokio::time::sleep(Duration::from_millis(pause)).await;
                let _ = self.write_note().await;
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            result = read => result,
            never = flushing => never,
        }
    }

    /// Writes a note to the oplog, and gives the reply once a majority has it.
    pub async fn write_note(&self) -> Result<DocBuf> {
        let data = raw! { "msg" => "shardgate advances the cluster time" };
        let note =
            raw! { "appendOplogNote" => 1, "data" => data, "writeConcern" => majority(), "$replData" => 1 };
        loop {
            match self.run("admin", note.clone()).await {
                Ok(reply) => {
                    reply.doc().operation_time().into_iter().for_each(|own| self.gossip().hear_majority(own));
                    return Ok(reply);
                }
                Err(error) if error.is(LOCK_FAILED) => tokio::time::sleep(LOCK_PAUSE).await,
                Err(error) => return Err(explain_refusal(self, error).await),
            }
        }
    }
}
