//! Saves one moment of the cluster.
//!
//! No snapshot lasts as long as a large backup. So the collections are scanned as they are, while a change stream
//! notes what changes. Then each *round* picks a time, and reads the documents that have changed until then as they
//! were at that time. The first round that needs no other read is the last, and its time is the backup's.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use futures_util::future::{LocalBoxFuture, join_all, try_join_all};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use mongodb::Client;
use tokio::task::spawn_blocking;

use super::changes::{Changes, Follower};
use super::data_file::{DataFile, digest};
use super::folder::{Folder, path_of};
use super::inventory;
use super::manifest::{Entry, Manifest, Summary};
use super::remote::{Cursor, Remote, pause_after, retrying};
use crate::core::error::{Code, Error};
use crate::core::plan::{SLICE, Slice};
use crate::core::routing::Namespace;
use crate::core::wire::{Doc, DocBuf, List, Timestamp, Value};

/// So many collections are read at once, each from up to so many of its shards.
const PARALLEL: usize = 4;
/// After so many attempts, a collection is read by one cursor, which no change of routing can refuse.
const SLICED_ATTEMPTS_MAX: u32 = 3;
/// Most small collections fit in it. A full one of 16 MiB would keep the shard, the proxy and the backup from
/// working at the same time.
const FIRST_BATCH: i32 = 2000;
const ROUNDS_MAX: usize = 40;
/// MongoDB 8.0 is the first that reads capped collections at a snapshot.
const WIRE_VERSION_8_0: i64 = 25;

pub struct Backup {
    pub client: Client,
    pub to: PathBuf,
    /// It counts bytes.
    pub progress: ProgressBar,
}

struct Dump<'a> {
    remote: Remote<'a>,
    folder: &'a Folder,
    progress: &'a ProgressBar,
    has_capped_snapshots: bool,
    entries: BTreeMap<Namespace, Entry>,
    /// The files, by the collections that they are read from.
    files: RefCell<BTreeMap<Namespace, DataFile>>,
}

/// A time at which no commit is torn, and the shards of that time.
#[derive(Clone)]
struct Moment {
    time: Timestamp,
    shards: Option<Vec<u8>>,
}

impl Backup {
    // As an `async fn`, it would be compiled again in each crate that awaits it.
    #[inline(never)]
    pub fn run(&self) -> LocalBoxFuture<'_, Result<Summary>> {
        Box::pin(async move {
            let (remote, folder, progress) =
                (Remote(&self.client), Folder::create(&self.to)?, &self.progress);
            let hello = remote.admin(raw! { "hello" => 1 }).await?;
            let has_capped_snapshots = hello.doc().int("maxWireVersion") >= Some(WIRE_VERSION_8_0);
            let (entries, files) = Default::default();
            let mut dump = Dump { remote, folder: &folder, progress, has_capped_snapshots, entries, files };
            let manifest = dump.run().await?;
            let is_late = |entry: &&Entry| entry.options().flag("capped") && !has_capped_snapshots;
            let notes = manifest.collections.iter().filter(is_late).map(|entry| {
                let name = &entry.namespace;
                format!("{name} was read just after the backup's time, since MongoDB before 8.0 has no snapshots of capped collections.")
            });
            let summary = Summary::of(manifest.time, manifest.collections.iter(), notes.collect());
            folder.finish(&manifest).context("can't finish the backup's files")?;
            Ok(summary)
        })
    }
}

impl Dump<'_> {
    async fn run(&mut self) -> Result<Manifest> {
        let (mut keys, mut last) = (inventory::layout(self.remote).await?.keys(), self.pick().await?);
        let mut follower = Follower::new(self.remote, &self.folder.work, last.time)?;
        self.progress.set_message("copying");
        let listed = inventory::entries(self.remote).await?;
        follower.during(self.survey(listed, last.time, &BTreeSet::new(), &BTreeSet::new())).await?;
        self.progress.set_message("catching up");
        let mut obstacle = String::new();
        for _ in 0..ROUNDS_MAX {
            let (layout, moment) = (inventory::layout(self.remote).await?, self.pick().await?);
            follower.until(moment.time).await?;
            let mut changes = follower.take()?;
            let (replaced, mut redefined) =
                (std::mem::take(&mut changes.replaced), std::mem::take(&mut changes.redefined));
            // No event shows the index that resharding builds.
            let known = std::mem::replace(&mut keys, layout.keys());
            redefined.extend(keys.difference(&known).map(|(name, _)| name.clone()));
            let listed = inventory::entries(self.remote).await?;
            let mut cause = match redefined.first() {
                Some(name) => Some(format!("{name} was created, dropped or altered")),
                None if moment.shards != last.shards => Some("shards were added or removed".to_owned()),
                None => self.overlooked(&listed).map(|name| format!("{name} was created or dropped")),
            };
            let round = async {
                let too_old = self.read_again(changes, &replaced, moment.time).await?;
                if cause.is_some() {
                    return self.survey(listed, moment.time, &replaced, &redefined).await.and(Ok(cause));
                }
                if too_old.is_some() { Ok(too_old) } else { self.read_whole(moment.time).await }
            };
            cause = follower.during(round).await?;
            if cause.is_none() {
                // A snapshot of a collection that has since lost its name would show only a part of it.
                let later = follower.until(self.pick().await?.time).await?;
                let lost = later.replaced.iter().find(|name| self.entries.contains_key(*name));
                cause = lost.map(|name| format!("{name} was dropped or renamed"));
            }
            match cause {
                Some(cause) => (obstacle, last) = (cause, moment),
                None => return Ok(Manifest { time: moment.time, collections: self.finish().await?, layout }),
            }
        }
        bail!(
            "no backup was made, since the cluster had no calm moment in {ROUNDS_MAX} tries. In the last, {obstacle}. Try at \
             a quieter time, or back up the replica sets, with `shardgate restore-point`"
        )
    }

    async fn pick(&self) -> Result<Moment> {
        let reply = retrying(async || self.remote.admin(raw! { "pickSnapshotTime" => 1 }).await).await?;
        let time = reply
            .doc()
            .get("atClusterTime")
            .and_then(Value::as_timestamp)
            .context("the proxy gave no time")?;
        Ok(Moment { time, shards: reply.doc().get("shardNumbers").map(|all| all.bytes.to_vec()) })
    }

    /// A collection that has come or gone with no event: in `admin`, or by a rollback of what the last survey saw.
    fn overlooked(&self, listed: &[Entry]) -> Option<Namespace> {
        let listed = BTreeSet::from_iter(listed.iter().map(|entry| &entry.namespace));
        listed.symmetric_difference(&self.entries.keys().collect()).next().map(|name| (*name).clone())
    }

    /// Takes the collections as they were `listed` after `since`, and scans those that are new or replaced.
    async fn survey(
        &mut self,
        listed: Vec<Entry>,
        since: Timestamp,
        replaced: &BTreeSet<Namespace>,
        redefined: &BTreeSet<Namespace>,
    ) -> Result<()> {
        let (remote, mut known) = (self.remote, std::mem::take(&mut self.entries));
        for mut entry in listed {
            entry.indexes =
                match known.remove(&entry.namespace).filter(|_| !redefined.contains(&entry.namespace)) {
                    Some(old) => old.indexes,
                    None if entry.kind() == "view" => Vec::new(),
                    None => inventory::indexes(remote, &entry.namespace).await?,
                };
            self.entries.insert(entry.namespace.clone(), entry);
        }
        let stored = Vec::from_iter(self.entries.values().filter(|entry| entry.kind() != "view"));
        let kept = BTreeSet::from_iter(
            stored.iter().filter(|own| !replaced.contains(&own.namespace)).map(|own| own.source()),
        );
        self.files
            .borrow_mut()
            .extract_if(.., |name, _| !kept.contains(name))
            .try_for_each(|(_, file)| file.remove())?;
        let new = Vec::from_iter(
            stored.into_iter().filter(|entry| !self.files.borrow().contains_key(&entry.source())),
        );
        for entry in &new {
            let file = DataFile::create(path_of(&self.folder.work, &entry.source(), "bson"))?;
            self.files.borrow_mut().insert(entry.source(), file);
        }
        let scans =
            new.into_iter().filter(|entry| !is_read_whole(entry)).map(|entry| self.scan(entry, after(since)));
        stream::iter(scans).buffer_unordered(PARALLEL).try_collect().await
    }

    /// Replaces the file's documents with all of the collection's.
    async fn scan(&self, entry: &Entry, concern: DocBuf) -> Result<()> {
        let (source, mut attempts, mut tries) = (entry.source(), 0, 0);
        let find =
            raw! { "find" => source.collection(), "readConcern" => concern, "batchSize" => FIRST_BATCH };
        loop {
            attempts += 1;
            let slices = match attempts <= SLICED_ATTEMPTS_MAX && !is_read_whole(entry) {
                true => inventory::slices(self.remote, &source, PARALLEL).await?,
                false => Vec::new(),
            };
            match self.copy(&source, &find, &slices).await {
                Ok(()) => return Ok(()),
                Err(error) if error.is(Code::STALE_ROUTING) && !slices.is_empty() => {}
                Err(error) => {
                    pause_after(error, &mut tries).await.with_context(|| format!("can't read {source}"))?
                }
            }
        }
    }

    /// Makes one attempt at a scan, with a cursor for each slice, or with one if there are no slices.
    async fn copy(&self, source: &Namespace, find: &DocBuf, slices: &[Slice]) -> Result<(), Error> {
        self.with_file(source, DataFile::clear)?;
        let sliced = slices.iter().map(|slice| find.doc().with(SLICE, slice.encode()));
        let finds = Vec::from_iter(sliced.chain(slices.is_empty().then(|| find.clone())));
        // All are awaited, since a cursor that nobody kills would hold up range deletions.
        let opened = join_all(finds.iter().map(|find| self.remote.open(source.database(), find))).await;
        let append = async |mut cursor: Cursor| {
            while let Some(batch) = cursor.next().await? {
                self.progress.inc(self.with_file(source, |file| file.append(batch.documents()))?);
            }
            Ok(())
        };
        try_join_all(opened.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter().map(append))
            .await
            .map(drop)
    }

    /// Reads the changed documents at `time`. Says why, if some had to be read at a later time.
    async fn read_again(
        &self,
        changes: Changes,
        replaced: &BTreeSet<Namespace>,
        time: Timestamp,
    ) -> Result<Option<String>> {
        let followed =
            self.entries.values().filter(|own| !is_read_whole(own) && !replaced.contains(&own.namespace));
        let followed = BTreeSet::from_iter(followed.filter(|own| own.kind() != "view").map(Entry::source));
        let (mut groups, mut too_old) = (changes.into_groups()?, None);
        while let Some(group) = groups.next()? {
            let Some(source) = followed.get(group.str("ns").unwrap_or_default()) else { continue };
            let mut tries = 0;
            // A read without a snapshot could miss a document that an update is taking to another shard.
            while let Err(error) =
                self.replace(source, group.array("ids"), at(too_old.is_none().then_some(time))).await
            {
                let error = match has_no_snapshot(&error) {
                    true => {
                        too_old = Some(format!("{source} couldn't be read at a snapshot: {error}"));
                        Error::new(Code::EXCEEDED_TIME_LIMIT, error.to_string())
                    }
                    false => error,
                };
                pause_after(error, &mut tries).await.with_context(|| format!("can't read {source}"))?;
            }
        }
        Ok(too_old)
    }

    async fn replace(&self, source: &Namespace, ids: Doc<'_>, concern: DocBuf) -> Result<(), Error> {
        let mut cancelled = HashSet::<u128>::from_iter(ids.values().map(digest));
        self.with_file(source, |file| file.cancel(cancelled.iter().copied()))?;
        let filter = raw! { "_id" => raw! { "$in" => List::from_iter(ids.values()) } };
        let find = raw! { "find" => source.collection(), "filter" => filter, "readConcern" => concern, "batchSize" => i32::MAX };
        let mut cursor = self.remote.open(source.database(), &find).await?;
        while let Some(batch) = cursor.next().await? {
            // Under a collation, the shard also finds `_id`s that are written differently.
            let found = batch.documents().filter_map(|document| document.get("_id")).map(digest);
            let others = found.filter(|found| cancelled.insert(*found));
            self.with_file(source, |file| file.cancel(others).and_then(|()| file.append(batch.documents())))?;
        }
        Ok(())
    }

    /// Reads the collections that can't be brought up to date. Says why, if `time` has become too old for that.
    async fn read_whole(&self, time: Timestamp) -> Result<Option<String>> {
        for entry in self.entries.values().filter(|entry| is_read_whole(entry) && entry.kind() != "view") {
            let has_snapshots = self.has_capped_snapshots || !entry.options().flag("capped");
            match self.scan(entry, if has_snapshots { at(Some(time)) } else { after(time) }).await {
                Err(error) if error.downcast_ref().is_some_and(has_no_snapshot) => {
                    return Ok(Some(format!("{error:#}")));
                }
                scanned => scanned?,
            }
        }
        Ok(None)
    }

    fn with_file<T>(
        &self,
        source: &Namespace,
        work: impl FnOnce(&mut DataFile) -> std::io::Result<T>,
    ) -> Result<T, Error> {
        let mut files = self.files.borrow_mut();
        let file = files.get_mut(source).ok_or_else(|| Error::internal("a collection has no file"))?;
        work(file).map_err(|error| Error::internal(format!("can't write its file: {error}")))
    }

    async fn finish(&mut self) -> Result<Vec<Entry>> {
        self.progress.set_message("finishing the files");
        let (entries, mut files) = (std::mem::take(&mut self.entries), self.files.take());
        let finish = |entry: Entry| {
            let file = files.remove(&entry.source());
            async move {
                let contents = spawn_blocking(|| file.map(DataFile::finish).transpose()).await?;
                let contents =
                    contents.with_context(|| format!("can't write the file of {}", entry.namespace))?;
                Ok(Entry { contents, ..entry })
            }
        };
        stream::iter(entries.into_values()).map(finish).buffered(PARALLEL).try_collect().await
    }
}

/// No change stream reports on `admin`, and a capped collection must keep its order.
fn is_read_whole(entry: &Entry) -> bool {
    entry.namespace.database() == "admin" || entry.options().flag("capped")
}

fn has_no_snapshot(error: &Error) -> bool {
    error.is(Code::SNAPSHOT_TOO_OLD) || error.is(Code::SNAPSHOT_UNAVAILABLE)
}

fn after(time: Timestamp) -> DocBuf {
    raw! { "level" => "majority", "afterClusterTime" => time }
}

/// Without a time, the proxy picks a new one.
fn at(time: Option<Timestamp>) -> DocBuf {
    raw! { "level" => "snapshot", "atClusterTime" => time }
}
