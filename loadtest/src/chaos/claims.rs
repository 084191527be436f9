//! Clients that race for a few names, as `_id`s and as values of a unique index, and take them between shards.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bson::{Document, doc};
use mongodb::Client;
use mongodb::options::ReturnDocument;
use rand::Rng;
use tokio::time::{Instant, sleep, timeout};

use super::clients::{HANG, Worker};
use super::data::{CLAIMS, KEYS};
use super::history::{Claim, Event, Outcome, Span, WriteKind};
use super::outcomes::{is_duplicate, judge};
use crate::verdict;

/// The even ones are claimed as `_id`s, and the odd ones as values.
const NAMES: i64 = 4;
const REST_MS: u64 = 600;
const HOPS_MAX: i64 = 2;
/// A dead proxy's locks last until the shards' limit on a transaction's lifetime.
const FREE_LIMIT: Duration = Duration::from_secs(120);

fn document(name: i64, write: i64, key: i64) -> Document {
    let mut document = doc! { "_id": write + NAMES, "k": key, "write": write, "hops": 0_i64 };
    document.insert(if name % 2 == 0 { "_id" } else { "name" }, name);
    document
}

impl Worker {
    pub async fn contend(mut self, rest_factor: u64) -> Result<()> {
        // The writes of this client that may have left a document. One with an unknown outcome may yet land.
        let mut unsure = Vec::new();
        while !self.workload.stop.is_cancelled() {
            let claim = timeout(HANG, self.claim(&mut unsure)).await.context("a claim hangs")?;
            self.workload.recorder.record(Event::Claim(claim))?;
            if !unsure.is_empty() {
                let _ = CLAIMS.on(&self.client).delete_many(doc! { "write": { "$in": &unsure } }).await;
            }
            sleep(Duration::from_millis(self.rng.random_range(0..REST_MS * rest_factor))).await;
        }
        Ok(())
    }

    async fn claim(&mut self, unsure: &mut Vec<i64>) -> Claim {
        let (name, write, claims) =
            (self.rng.random_range(0..NAMES), self.workload.next_write(), CLAIMS.on(&self.client));
        let (mut claim, new) = (
            Claim { name, write, ..Claim::default() },
            document(name, write, self.rng.random_range(0..KEYS)),
        );
        if let Err(error) = claims.insert_one(&new).await {
            claim.is_refused = is_duplicate(&error);
            unsure.extend(matches!(judge(WriteKind::Insert, &error), Outcome::Unknown(_)).then_some(write));
            return claim;
        }
        let (start, filter) = (self.workload.recorder.now(), doc! { "_id": &new["_id"], "write": write });
        let mut is_sure = true;
        for hop in 1..=self.rng.random_range(0..=HOPS_MAX) {
            let change = doc! { "$set": { "k": self.rng.random_range(0..KEYS) }, "$inc": { "hops": 1_i64 } };
            let Ok(after) = claims
                .find_one_and_update(filter.clone(), change)
                .return_document(ReturnDocument::After)
                .await
            else {
                is_sure = false;
                break;
            };
            claim.hops += 1;
            if after.as_ref().and_then(|after| after.get_i64("hops").ok()) != Some(hop) {
                claim.surprise = Some(format!("its change {hop} of the key gave {after:?}"));
            }
        }
        claim.held = Some(self.workload.recorder.since(start));
        match claims.delete_one(filter).await {
            Ok(done) if done.deleted_count == 0 => claim.surprise = Some("its delete found nothing".into()),
            result => is_sure &= result.is_ok(),
        }
        unsure.extend((!is_sure).then_some(write));
        claim
    }
}

/// Once the faults are over, each name must have one holder at most, and then be free for anyone.
pub async fn check_free(client: &Client) -> Result<()> {
    let (claims, deadline) = (CLAIMS.on(client), Instant::now() + FREE_LIMIT);
    for name in 0..NAMES {
        let filter = doc! { "$or": [{ "_id": name }, { "name": name }] };
        let holders = claims.delete_many(filter).await?.deleted_count;
        ensure!(holders <= 1, "the name {name} ends with {holders} holders");
        let taking = claims.insert_one(document(name, -1 - NAMES - name, 0)).into_future();
        tokio::time::timeout_at(deadline, taking)
            .await
            .with_context(|| format!("the name {name} stays blocked"))??;
    }
    Ok(())
}

/// Each is a name that two clients held at once, or a document that its holder found changed.
fn violations(claims: &[Claim]) -> Vec<String> {
    let mut tenures: BTreeMap<i64, Vec<(Span, i64)>> = BTreeMap::new();
    let mut found = Vec::new();
    for claim in claims {
        tenures.entry(claim.name).or_default().extend(claim.held.map(|span| (span, claim.write)));
        found.extend(claim.surprise.as_ref().map(|what| format!("the claim {}: {what}", claim.write)));
    }
    for (name, mut all) in tenures {
        all.sort_by_key(|(span, _)| span.start);
        for pair in all.windows(2).filter(|pair| pair[1].0.start < pair[0].0.end) {
            found.push(format!("the claims {} and {} both held the name {name}", pair[0].1, pair[1].1));
        }
    }
    found
}

/// Returns whether the promises were kept, and put to the test.
pub fn print(claims: &[Claim]) -> bool {
    let count = |is_counted: fn(&Claim) -> bool| claims.iter().filter(|claim| is_counted(claim)).count();
    let (won, refused) = (count(|own| own.held.is_some()), count(|own| own.is_refused));
    let (hops, violations) = (claims.iter().map(|own| own.hops).sum::<usize>(), violations(claims));
    println!(
        "Claims of a name: {}, with {won} won and {refused} refused as duplicates; key changes: {hops}",
        claims.len()
    );
    violations.iter().for_each(|violation| println!("  {violation}"));
    let is_kept = violations.is_empty() && won > 0 && refused > 0;
    println!("No name had two holders, and each key change took effect once: {}", verdict(is_kept));
    is_kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tenures_of_one_name_that_overlap_are_violations() {
        let held = |name, start, end| Claim { name, held: Some(Span { start, end }), ..Claim::default() };
        assert_eq!(violations(&[held(0, 5, 9), held(0, 1, 5), held(1, 2, 7)]).len(), 0);
        assert_eq!(violations(&[held(0, 4, 9), held(0, 1, 5), held(1, 2, 7)]).len(), 1);
    }
}
