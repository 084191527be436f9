//! `keepOldLayout`, `undoReshardCollection`, `releaseOldLayout`, and the old layouts in `clusterStatus`.

use std::sync::Arc;

use super::{Request, ok};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::records::CATALOG_FORMAT;
use crate::core::routing::{Collection, Namespace, zones};
use crate::core::task::{OldLayout, Task};
use crate::core::wire::{DocBuf, List};

impl Request<'_> {
    /// Reads the option `keepOldLayout` of `reshardCollection`.
    pub(super) fn old_layout_wish(
        &self,
        original: &Collection,
        is_needless: bool,
        joins_group: bool,
    ) -> Result<OldLayout> {
        let is_draining = |shard| self.table.check_open(shard).is_err();
        let problem = match self.switch("keepOldLayout")? {
            None | Some(false) => return Ok(OldLayout::Drop),
            // An older leader would ignore the option, and drop the old layout.
            _ if self.table.format < CATALOG_FORMAT => {
                "needs every proxy upgraded; upgrade or stop the older ones, which `shardgate status` lists"
            }
            _ if is_needless => "has nothing to keep, since the collection has this key already",
            _ if joins_group => {
                "can't go with colocateWith, since a group moves as one; run setColocation after the release"
            }
            _ if original.shards_with_copy().iter().any(is_draining) => {
                "would keep data on a draining shard; finish its removal first, or run stopShardDraining"
            }
            _ => return Ok(OldLayout::Keep),
        };
        Err(Error::new(Code::INVALID_OPTIONS, format!("keepOldLayout {problem}")))
    }

    pub(super) async fn undo_reshard(&self) -> Result<DocBuf> {
        let namespace = self.namespace()?;
        let keeper = self.old_layout(&namespace)?.record.made_by;
        // The old zones come back too, and a shard may have left one of them meanwhile.
        if let Some(Task::Reshard(spec)) =
            self.cluster.catalog.unfinished_job(keeper).await?.map(|job| job.task)
        {
            let is_empty = |zone: &&str| !self.table.shards().iter().any(|shard| shard.takes(Some(zone)));
            if let Some(zone) = spec.zones.iter().flatten().map(|zone| zone.tag.as_str()).find(is_empty) {
                return Err(zones::not_found(zone));
            }
        }
        self.job(namespace, Task::UndoReshard { keeper }).await
    }

    pub(super) async fn release_old_layout(&self) -> Result<DocBuf> {
        let namespace = self.namespace()?;
        let reply = self.cluster.catalog.cancel_job(self.old_layout(&namespace)?.record.made_by).await?;
        if reply.ok_or_else(|| not_kept(&namespace))?.doc().flag("ok") {
            let cause = format!("it is too late: {namespace} has gone back to its old layout");
            return Err(Error::new(Code::CONFLICTING_OPERATION, cause));
        }
        self.cluster.reload().await.and(Ok(ok()))
    }

    pub(super) async fn old_layouts(&self) -> Result<List> {
        let mut all = Vec::from_iter(self.table.old_layouts());
        if all.is_empty() {
            return Ok(List::new());
        }
        all.sort_by_key(|(namespace, _)| *namespace);
        let reports =
            self.cluster.catalog.progress_of(all.iter().map(|(_, old)| old.record.made_by).collect()).await?;
        let row = |(namespace, old): (&Namespace, &Arc<Collection>)| {
            let (keeper, now) = (old.record.made_by, bson::DateTime::now());
            let report = reports.iter().find(|report| report.job == keeper);
            let caught_up = report.and_then(|report| report.caught_up).unwrap_or(keeper.timestamp());
            raw! {
                "ns" => namespace.as_str(), "key" => &old.record.key,
                "secondsKept" => now.saturating_duration_since(keeper.timestamp()).as_secs() as i64,
                "secondsBehind" => now.saturating_duration_since(caught_up).as_secs() as i64,
                "problem" => report.and_then(|report| report.problem.as_ref()).map(|(_, problem)| problem),
            }
        };
        Ok(all.into_iter().map(row).collect())
    }

    fn old_layout(&self, namespace: &Namespace) -> Result<&Arc<Collection>> {
        self.table.old_layout_of(namespace).ok_or_else(|| not_kept(namespace))
    }
}

fn not_kept(namespace: &Namespace) -> Error {
    let cure = "only a resharding with --keep-old, or keepOldLayout: true, keeps one, from its swap on";
    Error::new(Code::NO_RESHARDING, format!("no old layout of {namespace} is kept; {cure}"))
}
