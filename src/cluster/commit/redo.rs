//! Writes a decided transaction's documents on a shard that has lost the transaction.
//!
//! A document is normally as the transaction found it. If it isn't, the redo overwrites it only when no client
//! can have been told of the other write. Otherwise it merges the two, or saves its own version for the operator.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::access::{Ledgers, Put, RedoTransaction, Rewrite};
use super::change::Change;
use crate::cluster::catalog::Origin;
use crate::cluster::fence::access::ShardAccess;
use crate::cluster::fence::ledger::{Intent, Overwrite};
use crate::core::error::Result;
use crate::core::routing::Namespace;
use crate::core::wire::{DOCUMENT_BYTES_MAX, DocBuf, ValueBuf};

/// No proxy acknowledges a write that comes this long after an open intent. It is the time after which proxies
/// hold such writes back, with room for a slow clock, and less than the transaction had left to live.
const UNACKNOWLEDGED_AFTER: Duration = Duration::from_secs(7);

/// What earlier attempts at a redo have shown.
#[derive(Default)]
struct Lessons {
    /// The documents have traded unique values, so all the old ones must go before any new one comes.
    deletes_first: bool,
    /// The documents that the shard refuses, as when another has taken a unique value since.
    refused: BTreeSet<(Namespace, ValueBuf)>,
}

/// One document of an attempt.
struct Step<'a> {
    change: &'a Change,
    current: Option<DocBuf>,
    wanted: Option<DocBuf>,
}

/// Gives true once a majority has the redo, and false if the intent has gone or has its marker.
pub async fn redo(ledgers: &impl Ledgers, intent: &Intent) -> Result<bool> {
    let mut lessons = Lessons::default();
    loop {
        if let Some(is_redone) = attempt(ledgers, intent, &mut lessons).await? {
            return Ok(is_redone);
        }
    }
}

/// Gives `None` if it has failed, and has learnt from that.
async fn attempt(ledgers: &impl Ledgers, intent: &Intent, lessons: &mut Lessons) -> Result<Option<bool>> {
    let shard = ledgers.fence().shard(intent.own.shard)?;
    ledgers.reach("redo", shard.id, &intent.namespaces).await;
    let Some((mut transaction, changes)) = ledgers.begin_redo(intent).await? else { return Ok(Some(false)) };
    let (mut rewrites, mut saves) = (None, Vec::new());
    for changes in changes.chunk_by(|a, b| a.namespace == b.namespace) {
        let (namespace, ids) =
            (&changes[0].namespace, Vec::from_iter(changes.iter().map(|own| own.id.clone())));
        let by_id = |found: DocBuf| Some((found.doc().get("_id")?.to_buf(), found));
        let mut found =
            BTreeMap::from_iter(transaction.read(namespace, &ids).await?.into_iter().filter_map(by_id));
        let (mut steps, mut saved) = (Vec::new(), Vec::new());
        for change in changes {
            let current = found.remove(&change.id);
            let wanted = if lessons.refused.contains(&(namespace.clone(), change.id.clone())) {
                None
            } else if change.is_based_on(current.as_ref()) {
                Some(change.new.clone())
            } else {
                if rewrites.is_none() {
                    rewrites = Some(index(ledgers.rewrites(intent).await?.unwrap_or_default()));
                }
                let own = rewrites.as_ref().and_then(|all| all.get(&(namespace.clone(), change.id.clone())));
                // Direct clients may rightly use other collections, and nothing holds their writes back.
                let is_fenced = ledgers.fence().routes.table().collection(namespace).is_some();
                reconcile(
                    intent,
                    change,
                    current.as_ref(),
                    own.map_or(&[], Vec::as_slice),
                    is_fenced,
                    &mut saved,
                )
            };
            match wanted {
                Some(wanted) => steps.push(Step { change, current, wanted }),
                None => saved.push(unapplied(change)),
            }
        }
        let (puts, origins) = puts(&steps, lessons.deletes_first);
        if let Some((at, error)) = transaction.write(namespace, &puts).await? {
            tracing::warn!(shard = shard.name(), %namespace, %error, "a shard refuses a document of a redo");
            let refused = (namespace.clone(), origins[at].id.clone());
            let is_new =
                !std::mem::replace(&mut lessons.deletes_first, true) || lessons.refused.insert(refused);
            return if is_new { Ok(None) } else { Err(error) };
        }
        saves.push((namespace, saved));
    }
    let has =
        |origins: &[Origin]| saves.iter().flat_map(|(_, saved)| saved).any(|(own, _)| origins.contains(own));
    let overwrite = Overwrite { id: intent.id.clone(), from: intent.time, until: ledgers.now() };
    let record = has(&[Origin::Overwritten]).then(|| overwrite.record()).transpose()?;
    for (namespace, saved) in saves.iter().filter(|(_, saved)| !saved.is_empty()) {
        // If this attempt has been aborted, `rewrites` may have shown it what came after another's redo.
        transaction.read(namespace, &[changes[0].id.clone()]).await?;
        ledgers.save(shard.id, namespace, saved).await?;
    }
    // The alarm comes before the commit, since the commit's reply may be lost and no later attempt would raise it.
    if has(&[Origin::Unapplied, Origin::UnappliedDelete]) {
        ledgers.count("conflicted");
        tracing::error!(
            shard = shard.name(),
            namespaces = ?intent.namespaces,
            "a committed transaction lacks some of its writes, since other writes took its documents after the shard \
             had lost it; `shardgate saved` has its versions"
        );
    }
    ledgers.reach("commit redo", shard.id, &intent.namespaces).await;
    transaction.commit(record).await?;
    ledgers.count("redone");
    Ok(Some(true))
}

fn index(rewrites: Vec<Rewrite>) -> BTreeMap<(Namespace, ValueBuf), Vec<Rewrite>> {
    let mut all: BTreeMap<_, Vec<_>> = BTreeMap::new();
    rewrites
        .into_iter()
        .for_each(|own| all.entry((own.namespace.clone(), own.id.clone())).or_default().push(own));
    all
}

/// Decides what becomes of a document that `rewrites` have changed. `None` leaves it as it is.
fn reconcile(
    intent: &Intent,
    change: &Change,
    current: Option<&DocBuf>,
    rewrites: &[Rewrite],
    is_fenced: bool,
    saved: &mut Vec<(Origin, DocBuf)>,
) -> Option<Option<DocBuf>> {
    // A transaction's writes are checked when it makes them, and logged only when it commits. One whose check
    // fails is aborted, so each that is in the oplog counts as acknowledged, however late.
    let is_unacknowledged = |own: &Rewrite| {
        is_fenced && !own.in_transaction && (own.term > intent.term || own.delay >= UNACKNOWLEDGED_AFTER)
    };
    match (rewrites, current) {
        (_, None) if change.new.is_none() => Some(None),
        ([_, ..], _) if rewrites.iter().all(is_unacknowledged) => {
            saved.push((
                Origin::Overwritten,
                current.cloned().unwrap_or_else(|| raw! { "_id" => &change.id }),
            ));
            Some(change.new.clone())
        }
        _ => change
            .merged_into(current?.doc())
            .filter(|merged| merged.bytes().len() <= DOCUMENT_BYTES_MAX)
            .map(Some),
    }
}

fn unapplied(change: &Change) -> (Origin, DocBuf) {
    match &change.new {
        Some(new) => (Origin::Unapplied, new.clone()),
        None => (Origin::UnappliedDelete, raw! { "_id" => &change.id }),
    }
}

/// The writes of an attempt, each with the change that it comes from. Updates in place are tried first, since
/// change streams then show what the client did.
fn puts<'a>(steps: &[Step<'a>], deletes_first: bool) -> (Vec<Put>, Vec<&'a Change>) {
    let (mut deletes, mut updates, mut inserts) = (Vec::new(), Vec::new(), Vec::new());
    for Step { change, current, wanted } in steps {
        match (current, wanted) {
            (Some(_), Some(wanted)) if !deletes_first => updates.push((Put::Update(wanted.clone()), *change)),
            _ => {
                deletes.extend(current.as_ref().map(|_| (Put::Delete(change.id.clone()), *change)));
                inserts.extend(wanted.clone().map(|wanted| (Put::Insert(wanted), *change)));
            }
        }
    }
    deletes.into_iter().chain(updates).chain(inserts).unzip()
}
