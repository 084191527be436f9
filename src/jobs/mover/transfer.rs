//! The reads on the donor and the writes on the recipient that make up one copy.

use std::sync::Arc;

use bson::Uuid;
use bson::oid::ObjectId;

use super::super::changes::Changes;
use super::super::retries::sessions_to_record;
use super::super::{KeyIndex, Size};
use super::compare::{Comparison, DONOR, RECIPIENT, without_expired};
use super::recipient::Recipient;
use super::rounds::{Outcome, Work};
use super::scan::Scan;
use super::steps::Move;
use crate::backend::Backend;
use crate::error::{Code, Error, Result};
use crate::fence::Fence;
use crate::routing::ShardId;
use crate::wire::ValueBuf;

pub struct Transfer {
    /// What the scan has copied since this was last taken.
    pub copied: Size,
    donor: Arc<Backend>,
    donor_uuid: Uuid,
    copying: Scan,
    /// Of the donor and of the recipient.
    verifying: [Scan; 2],
    comparison: Comparison,
    changes: Changes,
    recipient: Recipient,
}

impl Transfer {
    pub async fn begin(
        fence: &Fence,
        order: &Move,
        from: ShardId,
        range_id: ObjectId,
        token: i64,
    ) -> Result<Self> {
        let (namespace, to) = (&order.namespace, order.spec.to);
        let collection = fence.table().sharded(namespace)?.clone();
        let range = order.spec.bounds.range(&collection.pattern)?;
        let (donor, donor_uuid) = (fence.backend(from)?, collection.uuid_on(from)?);
        let recipient = Recipient::claim(fence, &collection, to, range.clone(), range_id, token).await?;
        let changes = Changes::start(donor.clone(), namespace.clone()).await?;
        let theirs = KeyIndex::on(fence, &collection, from).await?;
        let ours = KeyIndex::on(fence, &collection, to).await?;
        let original = || Scan::new(&donor, namespace, theirs.scans(&range, donor_uuid));
        let copy = Scan::new(&recipient.backend, namespace, ours.scans(&range, recipient.uuid));
        let (copying, verifying) = (original(), [original(), copy]);
        let (copied, comparison) = Default::default();
        Ok(Transfer { copied, donor, donor_uuid, copying, verifying, comparison, changes, recipient })
    }

    pub async fn perform(&mut self, work: Work) -> Result<Outcome> {
        match work {
            Work::Copy => self.copy().await,
            Work::Mark => self.changes.mark().await.and(Ok(Outcome::Done)),
            Work::ReadChanges => self.read_changes().await,
            Work::Verify => self.verify().await,
            Work::Recheck(ids) => self.recheck(&ids).await.map(Outcome::Differing),
            Work::Sync(ids) => match self.sync(&ids).await {
                Err(error) if error.is(Code::DUPLICATE_KEY) => Ok(Outcome::Collided(error)),
                result => result.and(Ok(Outcome::Done)),
            },
            Work::Evict(ids) => self.recipient.replace(&ids, &[]).await.and(Ok(Outcome::Done)),
            Work::Conclude => self.conclude().await,
        }
    }

    async fn copy(&mut self) -> Result<Outcome> {
        let Some(documents) = self.copying.next(self.changes.time).await? else {
            return Ok(Outcome::Copied { dirty: Vec::new(), is_last: true });
        };
        if self.recipient.in_range(&documents, &self.donor)?.len() != documents.len() {
            return Err(Error::internal(
                "the donor's index and the proxy disagree on which keys are in the chunk",
            ));
        }
        self.copied = Size::counting(&documents);
        Ok(Outcome::Copied { dirty: self.recipient.add(&documents).await?, is_last: false })
    }

    async fn read_changes(&mut self) -> Result<Outcome> {
        let (dirty, has_marker) = self.changes.read_dirty().await?;
        Ok(Outcome::Changed { dirty, has_marker })
    }

    async fn verify(&mut self) -> Result<Outcome> {
        let times = [self.changes.time, self.recipient.time];
        for side in self.comparison.turns() {
            if let Some(documents) = self.verifying[side].next(times[side]).await? {
                self.comparison.add(side, &documents);
                return Ok(Outcome::Done);
            }
        }
        Ok(Outcome::Differing(std::mem::take(&mut self.comparison).differing()))
    }

    async fn recheck(&self, ids: &[ValueBuf]) -> Result<Vec<ValueBuf>> {
        let (recipient, namespace) = (&self.recipient, self.recipient.collection.namespace());
        let mut comparison = Comparison::default();
        for (side, backend, uuid, time) in [
            (RECIPIENT, &recipient.backend, recipient.uuid, recipient.time),
            (DONOR, &self.donor, self.donor_uuid, self.changes.time),
        ] {
            let mut scan = Scan::by_id(backend, namespace, uuid, Some(ids));
            while let Some(documents) = scan.next(time).await? {
                comparison.add(side, &recipient.in_range(&documents, backend)?);
            }
        }
        without_expired(comparison.differing(), (&self.donor, namespace, self.changes.time), recipient).await
    }

    async fn conclude(&self) -> Result<Outcome> {
        let sessions = sessions_to_record(&self.donor).await?;
        let (documents, floor) = (self.recipient.documents, self.recipient.time);
        Ok(Outcome::Concluded { documents, floor, marked: self.changes.marked, sessions })
    }

    async fn sync(&mut self, ids: &[ValueBuf]) -> Result<()> {
        let mut scan =
            Scan::by_id(&self.donor, self.recipient.collection.namespace(), self.donor_uuid, Some(ids));
        let mut stale = ids;
        while let Some(documents) = scan.next(self.changes.time).await? {
            let documents = self.recipient.in_range(&documents, &self.donor)?;
            self.recipient.replace(std::mem::take(&mut stale), &documents).await?;
        }
        Ok(())
    }
}
