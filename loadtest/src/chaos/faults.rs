//! Breaks things, one or two at a time, and lets the moves recover in between.

use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use shardgate::dev::{Interception, Relay};
use tokio::time::{Instant, sleep, sleep_until};

use super::data::{CLAIMS, SHARDED, Table};
use super::history::FaultKind::{self, *};
use super::history::{Event, Fault, Recorder, seconds};
use super::testbed::Testbed;
use super::{PROXIES, SHARDS, stalls};

/// Dealt out in a shuffled order, again and again, so that a short run has most of them.
const ROUNDS: [&[FaultKind]; 14] = [
    &[KillProxy],
    &[KillProxy],
    &[KillProxy],
    &[PauseProxy],
    &[PauseProxy],
    &[StepDown],
    &[StepDown, CutClients],
    &[KillPrimary],
    &[CutClients, CutShard],
    &[DelayToProxy, CutShard],
    &[DelayToShard],
    &[DelayToShard, KillProxy],
    &[PauseProxy, StepDown],
    &[KillPrimary, KillProxy],
];
/// Found in updates, inserts and commits: the clients', the mover's and the catalog's.
const REQUESTS: [&str; 7] = ["$push", "$push", "multi", "insert", COMMIT, INTENT, ".decision"];
const COMMIT: &str = "commitTransaction";
/// A field that only the intent of a commit on several shards has.
const INTENT: &str = "decider";
const RECOVERY_LIMIT: Duration = Duration::from_secs(90);

pub struct Faults<'a> {
    pub testbed: &'a Testbed,
    pub recorder: &'a Recorder,
}

impl Faults<'_> {
    pub async fn run(&self, duration: Duration, mut rng: SmallRng) -> Result<()> {
        let (end, mut deck) = (Instant::now() + duration, Vec::new());
        self.await_moves().await?;
        while Instant::now() < end {
            if deck.is_empty() {
                deck.extend(ROUNDS);
                deck.shuffle(&mut rng);
            }
            let round = deck.remove(0);
            rest(&mut rng, 1000..3000).await;
            let faults = round.iter().map(|kind| self.inflict(*kind, SmallRng::from_rng(&mut rng)));
            futures_util::future::try_join_all(faults).await?;
            self.await_moves().await?;
        }
        Ok(())
    }

    async fn inflict(&self, kind: FaultKind, mut rng: SmallRng) -> Result<()> {
        let Testbed { proxies, shards, .. } = self.testbed;
        let is_on_proxy = matches!(kind, KillProxy | PauseProxy | CutClients | DelayToProxy);
        let target = rng.random_range(0..if is_on_proxy { PROXIES } else { SHARDS });
        rest(&mut rng, 0..1500).await;
        let relays =
            if is_on_proxy { std::slice::from_ref(&proxies[target].relay) } else { shards[target].relays() };
        let is_aimed = matches!(kind, StepDown | KillPrimary) && rng.random_bool(0.7);
        let _commits = if is_aimed { hold_commit(relays).await } else { Vec::new() };
        let (start, began) = (self.recorder.now(), Instant::now());
        eprintln!("{:7.1} s  {kind:?} {target}", seconds(start));
        let mut outcome = Ok(());
        match kind {
            KillProxy | PauseProxy => outcome = self.silence(kind, target, &mut rng).await,
            StepDown => outcome = shards[target].step_down().await,
            KillPrimary => outcome = self.kill_primary(target, &mut rng).await,
            CutClients => cut(relays, "", &mut rng).await,
            // The members' own connections stay.
            CutShard => cut(relays, "shardgate", &mut rng).await,
            DelayToProxy | DelayToShard => delay(relays, &mut rng).await,
        }
        self.recorder.record(Event::Fault(Fault { kind, target, span: self.recorder.since(start) }))?;
        if kind.silences_a_proxy() {
            sleep_until(began + Duration::from_micros(stalls::LIMIT)).await;
        }
        outcome.with_context(|| format!("{kind:?} {target}"))
    }

    async fn silence(&self, kind: FaultKind, target: usize, rng: &mut SmallRng) -> Result<()> {
        let proxy = &self.testbed.proxies[target];
        let mut slot = proxy.process.lock().await;
        let mut process = slot.take().context("the proxy isn't running")?;
        if let Some(status) = process.exit_status()? {
            bail!("the proxy had ended by itself ({status})");
        }
        if kind == PauseProxy {
            process.pause()?;
            // Always past its lease, and mostly until moves have passed it by.
            rest(rng, 6000..20_000).await;
            process.resume()?;
        } else {
            drop(process);
            rest(rng, 0..18_000).await;
            process = proxy.spawn().await?;
        }
        *slot = Some(process);
        Ok(())
    }

    async fn kill_primary(&self, target: usize, rng: &mut SmallRng) -> Result<()> {
        let set = &self.testbed.shards[target];
        let primary = set.primary().await?;
        primary.kill();
        rest(rng, 0..8000).await;
        primary.restart().await?;
        set.primary().await.map(drop)
    }

    /// Waits until a chunk of each collection has moved.
    async fn await_moves(&self) -> Result<()> {
        let (since, deadline) = (bson::DateTime::now(), Instant::now() + RECOVERY_LIMIT);
        loop {
            let migrations = self.testbed.migrations(since, self.recorder).await.unwrap_or_default();
            let has_moved = |table: Table| migrations.iter().any(|own| own.namespace == table.namespace());
            if SHARDED.into_iter().chain([CLAIMS]).all(has_moved) {
                return Ok(());
            }
            ensure!(Instant::now() < deadline, "moves stand still, {RECOVERY_LIMIT:?} after the last fault");
            sleep(Duration::from_millis(250)).await;
        }
    }
}

/// Holds back the first commit that follows an intent. That is mostly the commit of a decided transaction, which
/// a failover then takes from the shard. Few failovers would hit that moment by chance.
async fn hold_commit(relays: &[Relay]) -> Vec<Interception> {
    drop(hold_next(relays, INTENT).await);
    hold_next(relays, COMMIT).await
}

/// Returns when one of the relays holds such a request, or none has come for a while.
async fn hold_next(relays: &[Relay], text: &str) -> Vec<Interception> {
    let requests = Vec::from_iter(relays.iter().map(|relay| relay.intercept(text)));
    let caught = futures_util::future::select_all(requests.iter().map(|request| Box::pin(request.caught())));
    let _ = tokio::time::timeout(Duration::from_secs(3), caught).await;
    requests
}

/// Between the cuts, some requests get through and lose only their replies.
async fn cut(relays: &[Relay], name: &str, rng: &mut SmallRng) {
    for _ in 0..rng.random_range(1..5) {
        relays.iter().for_each(|relay| relay.cut(name));
        let text = REQUESTS.choose(rng).unwrap();
        let unanswered = relays.iter().map(async |relay| {
            let request = relay.intercept(text);
            request.hang_up();
            let _ = tokio::time::timeout(Duration::from_secs(1), request.caught()).await;
        });
        futures_util::future::join_all(unanswered).await;
        rest(rng, 0..500).await;
    }
}

/// Some requests arrive after their senders have given up, retried, or lost their leases.
async fn delay(relays: &[Relay], rng: &mut SmallRng) {
    let mut held = Vec::new();
    for _ in 0..6 {
        let (text, hangs_up) = (REQUESTS.choose(rng).unwrap(), rng.random_bool(0.6));
        for request in relays.iter().map(|relay| relay.intercept(text)) {
            if hangs_up {
                request.hang_up();
            }
            held.push(request);
        }
        rest(rng, 0..300).await;
    }
    rest(rng, 1000..16_000).await;
}

async fn rest(rng: &mut SmallRng, milliseconds: Range<u64>) {
    sleep(Duration::from_millis(rng.random_range(milliseconds))).await;
}
