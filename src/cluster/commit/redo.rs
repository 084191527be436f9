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
use crate::core::error::{Code, Error, Result};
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
    /// The documents that came after the intent with nobody told, and that may have taken its unique values.
    intruders: BTreeMap<Namespace, BTreeSet<ValueBuf>>,
    /// The documents that the shard refuses even so.
    refused: BTreeSet<(Namespace, ValueBuf)>,
}

/// One document of an attempt.
struct Step<'a> {
    change: &'a Change,
    current: Option<DocBuf>,
    wanted: Option<DocBuf>,
}

/// Versions of one collection's documents, for the operator.
type Saved = Vec<(Origin, DocBuf)>;

/// The writes to one collection since the intent, by `_id`.
type Rewrites = BTreeMap<ValueBuf, Vec<Rewrite>>;

struct Redo<'a, L> {
    ledgers: &'a L,
    intent: &'a Intent,
    lessons: Lessons,
}

/// Gives true once a majority has the redo, and false if the intent has gone or has its marker.
pub async fn redo(ledgers: &impl Ledgers, intent: &Intent) -> Result<bool> {
    let mut redo = Redo { ledgers, intent, lessons: Lessons::default() };
    loop {
        if let Some(is_redone) = redo.attempt().await? {
            return Ok(is_redone);
        }
    }
}

impl<L: Ledgers> Redo<'_, L> {
    /// Gives `None` if it has failed, and has learnt from that.
    async fn attempt(&mut self) -> Result<Option<bool>> {
        let (ledgers, intent) = (self.ledgers, self.intent);
        let shard = ledgers.fence().shard(intent.own.shard)?;
        ledgers.reach("redo", shard.id, &intent.namespaces).await;
        let Some((mut transaction, changes)) = ledgers.begin_redo(intent).await? else {
            return Ok(Some(false));
        };
        let mut saves = Vec::new();
        for changes in changes.chunk_by(|a, b| a.namespace == b.namespace) {
            let namespace = &changes[0].namespace;
            let mut saved = self.delete_intruders(&mut transaction, namespace).await?;
            let steps = self.plan(&mut transaction, changes, &mut saved).await?;
            let (puts, origins) = puts(&steps, self.lessons.deletes_first);
            if let Some((at, error)) = transaction.write(namespace, &puts).await? {
                tracing::warn!(shard = shard.name(), %namespace, %error, "a shard refuses a document of a redo");
                return if self.learn(changes, origins[at], &error).await? { Ok(None) } else { Err(error) };
            }
            saves.push((&changes[0], saved));
        }
        let has = |origins: &[Origin]| {
            saves.iter().flat_map(|(_, saved)| saved).any(|(own, _)| origins.contains(own))
        };
        let overwrite = Overwrite { id: intent.id.clone(), from: intent.time, until: ledgers.now() };
        let record = has(&[Origin::Overwritten]).then(|| overwrite.record()).transpose()?;
        for (Change { namespace, id, .. }, saved) in saves.iter().filter(|(_, saved)| !saved.is_empty()) {
            // This read fails if the attempt has been aborted. It may then have seen writes from after another's redo.
            transaction.read(namespace, std::slice::from_ref(id)).await?;
            ledgers.save(shard.id, namespace, saved).await?;
        }
        // The alarm comes before the commit, since the commit's reply may be lost and no later attempt would raise it.
        if has(&[Origin::Unapplied, Origin::UnappliedDelete]) {
            ledgers.count("conflicted");
            tracing::error!(
                shard = shard.name(),
                namespaces = ?intent.namespaces,
                "a committed transaction lacks some of its writes, since other writes took its documents after the \
                 shard had lost it; `shardgate saved` has its versions"
            );
        }
        ledgers.reach("commit redo", shard.id, &intent.namespaces).await;
        transaction.commit(record).await?;
        ledgers.count("redone");
        Ok(Some(true))
    }

    async fn delete_intruders(&self, transaction: &mut L::Redo, namespace: &Namespace) -> Result<Saved> {
        let Some(ids) = self.lessons.intruders.get(namespace) else { return Ok(Saved::new()) };
        let found = by_id(transaction.read(namespace, &Vec::from_iter(ids.iter().cloned())).await?);
        match transaction.write(namespace, &Vec::from_iter(found.keys().cloned().map(Put::Delete))).await? {
            Some((_, error)) => Err(error),
            None => Ok(found.into_values().map(|version| (Origin::Overwritten, version)).collect()),
        }
    }

    /// Decides what becomes of each document of one collection.
    async fn plan<'c>(
        &self,
        transaction: &mut L::Redo,
        changes: &'c [Change],
        saved: &mut Saved,
    ) -> Result<Vec<Step<'c>>> {
        let (namespace, ids) =
            (&changes[0].namespace, Vec::from_iter(changes.iter().map(|own| own.id.clone())));
        let mut found = by_id(transaction.read(namespace, &ids).await?);
        let is_as_found = changes.iter().all(|change| change.is_based_on(found.get(&change.id)));
        let rewrites = if is_as_found { Rewrites::new() } else { self.rewrites(namespace).await? };
        let mut steps = Vec::new();
        for change in changes {
            let current = found.remove(&change.id);
            let wanted = if self.lessons.refused.contains(&(namespace.clone(), change.id.clone())) {
                None
            } else if change.is_based_on(current.as_ref()) || (current.is_none() && change.new.is_none()) {
                Some(change.new.clone())
            } else if rewrites.get(&change.id).is_some_and(|own| self.are_unacknowledged(own)) {
                let version = current.clone().unwrap_or_else(|| raw! { "_id" => &change.id });
                saved.push((Origin::Overwritten, version));
                Some(change.new.clone())
            } else {
                let merged = current.as_ref().and_then(|current| change.merged_into(current.doc()));
                merged.filter(|merged| merged.bytes().len() <= DOCUMENT_BYTES_MAX).map(Some)
            };
            match wanted {
                Some(wanted) => steps.push(Step { change, current, wanted }),
                None => saved.push(unapplied(change)),
            }
        }
        Ok(steps)
    }

    /// Takes the next remedy after the shard has refused one of these changes. Gives false if none is left.
    async fn learn(&mut self, changes: &[Change], refused: &Change, error: &Error) -> Result<bool> {
        if !std::mem::replace(&mut self.lessons.deletes_first, true) {
            return Ok(true);
        }
        // The shard doesn't say which document has the value, so all go that no client has been told of.
        if error.is(Code::DUPLICATE_KEY) {
            let mut rewrites = self.rewrites(&refused.namespace).await?;
            changes.iter().for_each(|change| _ = rewrites.remove(&change.id));
            rewrites.retain(|_, own| own[0].is_insert && self.are_unacknowledged(own));
            let known = self.lessons.intruders.entry(refused.namespace.clone()).or_default();
            if rewrites.keys().any(|id| !known.contains(id)) {
                known.extend(rewrites.into_keys());
                return Ok(true);
            }
        }
        Ok(self.lessons.refused.insert((refused.namespace.clone(), refused.id.clone())))
    }

    /// Gives none if the shard can't tell any more, so that no write is taken for unacknowledged.
    async fn rewrites(&self, namespace: &Namespace) -> Result<Rewrites> {
        let (all, mut rewrites) =
            (self.ledgers.rewrites(self.intent).await?.unwrap_or_default(), Rewrites::new());
        for own in all.into_iter().filter(|own| own.namespace == *namespace) {
            rewrites.entry(own.id.clone()).or_default().push(own);
        }
        Ok(rewrites)
    }

    /// Whether no client can have been told of any of these writes.
    fn are_unacknowledged(&self, rewrites: &[Rewrite]) -> bool {
        let table = self.ledgers.fence().routes.table();
        rewrites.iter().all(|own| {
            // Nothing holds back the writes of direct clients, which may rightly use the unlisted collections.
            let is_fenced =
                table.collection(&own.namespace).is_some_and(|listed| !listed.has_direct_clients());
            // A transaction's writes are checked when it makes them, and logged only when it commits. One whose
            // check fails is aborted, so each that is in the oplog counts as acknowledged, however late.
            is_fenced
                && !own.in_transaction
                && (own.term > self.intent.term || own.delay >= UNACKNOWLEDGED_AFTER)
        })
    }
}

fn by_id(documents: Vec<DocBuf>) -> BTreeMap<ValueBuf, DocBuf> {
    documents.into_iter().filter_map(|own| Some((own.doc().get("_id")?.to_buf(), own))).collect()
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
                let marked = current.as_ref().filter(|_| change.is_relocated);
                deletes.extend(marked.map(|_| (Put::Mark(change.id.clone()), *change)));
                deletes.extend(current.as_ref().map(|_| (Put::Delete(change.id.clone()), *change)));
                inserts.extend(wanted.clone().map(|wanted| (Put::Insert(wanted), *change)));
            }
        }
    }
    deletes.into_iter().chain(updates).chain(inserts).unzip()
}
