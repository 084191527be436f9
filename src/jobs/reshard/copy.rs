//! Copies from every shard of a collection to the shards of its draft.

use std::collections::BTreeMap;
use std::sync::Arc;

use bson::Uuid;
use futures_util::future::{join_all, try_join_all};

use super::super::Size;
use super::super::changes::Changes;
use super::super::collections::key_of;
use super::super::mover::compare::{Comparison, DONOR, RECIPIENT, without_expired};
use super::super::mover::recipient::Recipient;
use super::super::mover::rounds::{Outcome, Work};
use super::super::mover::scan::Scan;
use crate::backend::Backend;
use crate::error::{Code, Error, Result};
use crate::fence::Fence;
use crate::key::Key;
use crate::routing::{Collection, Namespace, ShardId};
use crate::wire::{DocBuf, Timestamp, ValueBuf};

pub struct Copy {
    /// What the scans have copied since this was last taken.
    pub copied: Size,
    namespace: Namespace,
    draft: Arc<Collection>,
    donors: Vec<Donor>,
    recipients: BTreeMap<ShardId, Recipient>,
    /// One for each donor.
    copying: Vec<Scan>,
    verifying: Option<Reading>,
}

struct Donor {
    backend: Arc<Backend>,
    uuid: Uuid,
    changes: Changes,
    has_marker: bool,
}

/// A comparison of all shards' documents, by `_id`.
struct Reading {
    /// Those that haven't ended.
    streams: Vec<Stream>,
    comparison: Comparison,
}

struct Stream {
    side: usize,
    scan: Scan,
    time: Timestamp,
    last: Option<Key>,
}

type Parts = BTreeMap<ShardId, Vec<DocBuf>>;

impl Copy {
    /// It reads even the shards without a chunk: whatever they have would be lost in the switch.
    pub async fn begin(fence: &Fence, original: &Collection, draft: &Arc<Collection>) -> Result<Copy> {
        let namespace = original.namespace().clone();
        let claim = async |shard| {
            let (whole, record) = (draft.pattern.full_range(), &draft.record);
            let recipient =
                Recipient::claim(fence, draft, shard, whole, record.made_by, record.version).await?;
            Ok::<_, Error>((shard, recipient))
        };
        let follow = async |shard| {
            let backend = fence.backend(shard)?;
            let changes = Changes::start(backend.clone(), namespace.clone()).await?;
            Ok::<_, Error>(Donor { backend, uuid: original.uuid_on(shard)?, changes, has_marker: false })
        };
        let recipients = try_join_all(draft.chunks.owners().iter().map(claim)).await?.into_iter().collect();
        let donors = try_join_all(original.homes().iter().map(follow)).await?;
        let copying = donors.iter().map(|donor| donor.scan(&namespace, None)).collect();
        Ok(Copy {
            copied: Size::default(),
            namespace,
            draft: draft.clone(),
            donors,
            recipients,
            copying,
            verifying: None,
        })
    }

    pub async fn perform(&mut self, work: Work) -> Result<Outcome> {
        match work {
            Work::Copy => return self.copy().await,
            Work::Mark => {
                self.donors.iter_mut().for_each(|donor| donor.has_marker = false);
                try_join_all(self.donors.iter_mut().map(|donor| donor.changes.mark())).await?;
            }
            Work::ReadChanges => return self.read_changes().await,
            Work::Verify => return self.verify().await,
            Work::Recheck(ids) => return self.recheck(&ids).await.map(Outcome::Differing),
            Work::Sync(ids) => match self.sync(&ids).await {
                Err(error) if error.is(Code::DUPLICATE_KEY) => return Ok(Outcome::Collided(error)),
                result => result?,
            },
            Work::Evict(ids) => self.replace(&ids, Parts::new()).await?,
            // The switch reads what it must record.
            Work::Conclude => {}
        }
        Ok(Outcome::Done)
    }

    async fn copy(&mut self) -> Result<Outcome> {
        let Some(parts) = next_parts(&mut self.copying, &self.donors, &self.draft).await? else {
            return Ok(Outcome::Copied { dirty: Vec::new(), is_last: true });
        };
        self.copied = parts.values().map(|part| Size::counting(part)).sum();
        let adding = self
            .recipients
            .iter_mut()
            .filter_map(|(shard, recipient)| Some(recipient.add(parts.get(shard)?)));
        let dirty = join_all(adding).await.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(Outcome::Copied { dirty: dirty.concat(), is_last: false })
    }

    async fn read_changes(&mut self) -> Result<Outcome> {
        let behind = self.donors.iter_mut().filter(|donor| !donor.has_marker);
        let dirty = try_join_all(behind.map(Donor::read_dirty)).await?.concat();
        Ok(Outcome::Changed { dirty, has_marker: self.donors.iter().all(|donor| donor.has_marker) })
    }

    async fn sync(&mut self, ids: &[ValueBuf]) -> Result<()> {
        let mut scans: Vec<Scan> =
            self.donors.iter().map(|donor| donor.scan(&self.namespace, Some(ids))).collect();
        let mut stale = ids;
        while let Some(parts) = next_parts(&mut scans, &self.donors, &self.draft).await? {
            self.replace(std::mem::take(&mut stale), parts).await?;
        }
        Ok(())
    }

    /// Any recipient may have a stale copy, since the new key can change. A failure on one cuts no
    /// other's batch short, and a collision is the least of the failures.
    async fn replace(&mut self, stale: &[ValueBuf], parts: Parts) -> Result<()> {
        let writes = self
            .recipients
            .iter_mut()
            .map(|(shard, recipient)| recipient.replace(stale, parts.get(shard).map_or(&[], Vec::as_slice)));
        let errors = join_all(writes).await.into_iter().filter_map(Result::err);
        errors.min_by_key(|error| error.is(Code::DUPLICATE_KEY)).map_or(Ok(()), Err)
    }

    async fn verify(&mut self) -> Result<Outcome> {
        let mut reading = self.verifying.take().unwrap_or_else(|| self.reading(None));
        if !reading.advance().await? {
            return Ok(Outcome::Differing(reading.comparison.differing()));
        }
        self.verifying = Some(reading);
        Ok(Outcome::Done)
    }

    async fn recheck(&self, ids: &[ValueBuf]) -> Result<Vec<ValueBuf>> {
        let mut reading = self.reading(Some(ids));
        while reading.advance().await? {}
        let mut differing = reading.comparison.differing();
        for donor in &self.donors {
            for recipient in self.recipients.values() {
                let original = (&*donor.backend, &self.namespace, donor.changes.time);
                differing = without_expired(differing, original, recipient).await?;
            }
        }
        Ok(differing)
    }

    fn reading(&self, ids: Option<&[ValueBuf]>) -> Reading {
        let originals =
            self.donors.iter().map(|donor| (DONOR, donor.scan(&self.namespace, ids), donor.changes.time));
        let copies = self
            .recipients
            .values()
            .map(|to| (RECIPIENT, Scan::by_id(&to.backend, self.draft.namespace(), to.uuid, ids), to.time));
        let streams =
            copies.chain(originals).map(|(side, scan, time)| Stream { side, scan, time, last: None });
        Reading { streams: streams.collect(), comparison: Comparison::default() }
    }
}

impl Donor {
    fn scan(&self, namespace: &Namespace, ids: Option<&[ValueBuf]>) -> Scan {
        Scan::by_id(&self.backend, namespace, self.uuid, ids)
    }

    async fn read_dirty(&mut self) -> Result<Vec<ValueBuf>> {
        let dirty;
        (dirty, self.has_marker) = self.changes.read_dirty().await?;
        Ok(dirty)
    }
}

impl Reading {
    /// Reads on where it is furthest behind, so that few documents wait for their match. False at the end.
    async fn advance(&mut self) -> Result<bool> {
        let Some(index) = (0..self.streams.len()).min_by_key(|&index| &self.streams[index].last) else {
            return Ok(false);
        };
        let stream = &mut self.streams[index];
        match stream.scan.next(stream.time).await? {
            Some(documents) => {
                stream.last = documents.last().and_then(|last| last.doc().get("_id")).map(Key::of);
                self.comparison.add(stream.side, &documents);
            }
            None => drop(self.streams.remove(index)),
        }
        Ok(true)
    }
}

/// The next batch of each donor, by its new owner. `None` after the last.
async fn next_parts(scans: &mut [Scan], donors: &[Donor], draft: &Collection) -> Result<Option<Parts>> {
    let reads = scans.iter_mut().zip(donors).map(|(scan, donor)| scan.next(donor.changes.time));
    let batches = try_join_all(reads).await?;
    let (has_any, mut parts) = (batches.iter().any(Option::is_some), Parts::new());
    for (batch, donor) in batches.into_iter().zip(donors) {
        for document in batch.into_iter().flatten() {
            let key = key_of(&draft.pattern, document.doc(), &donor.backend)?;
            parts.entry(draft.chunks.owner(&key)).or_default().push(document);
        }
    }
    Ok(has_any.then_some(parts))
}
