//! Loads a backup into a cluster.
//!
//! Each collection is filled under a *staging* name, and they all get their own names only in the end. So no client
//! sees half of one, and what is to be overwritten stays until its replacement is whole.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::LocalBoxFuture;
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use mongodb::Client;
use tokio::task::spawn_blocking;

use super::folder::path_of;
use super::load::Load;
use super::manifest::{Entry, Manifest, Summary};
use super::placement::Placement;
use super::remote::Remote;
use super::verification::verify;
use crate::core::key::Key;
use crate::core::routing::Namespace;
use crate::core::wire::DocBuf;

const STAGING_PREFIX: &str = "shardgate.restore.";
const PARALLEL: usize = 4;

pub struct Restore {
    pub client: Client,
    pub from: PathBuf,
    /// A database, or a `database.collection`.
    pub only: Option<String>,
    /// Replace the collections and settings that the cluster already has.
    pub overwrite: bool,
    /// Check the backup and the cluster, and change nothing.
    pub dry_run: bool,
    /// It counts bytes.
    pub progress: ProgressBar,
}

impl Restore {
    // As an `async fn`, it would be compiled again in each crate that awaits it.
    #[inline(never)]
    pub fn run(&self) -> LocalBoxFuture<'_, Result<Summary>> {
        Box::pin(self.restore())
    }

    async fn restore(&self) -> Result<Summary> {
        let (remote, manifest) = (Remote(&self.client), Manifest::read(&self.from)?);
        let scope = self.only.as_deref().map_or_else(Namespace::everything, Namespace::of_database);
        let entries =
            Vec::from_iter(manifest.collections.iter().filter(|entry| scope.overlaps(&entry.namespace)));
        ensure!(
            self.only.as_ref().is_none_or(|only| !only.is_empty() && !entries.is_empty()),
            "the backup has no {:?}",
            scope.as_str()
        );
        let placement = Placement::new(remote, &manifest.layout).await?;
        let (databases, present) = self.survey(&entries).await?;
        let zone_members = placement.zone_members(&scope)?;
        let loads = loads(remote, &entries, &placement)?;
        let cuts = self.verify(&loads, &placement).await?;
        let mut summary = Summary::of(manifest.time, entries.iter().copied(), Vec::new());
        if self.dry_run {
            return Ok(summary);
        }
        for left in present.keys().filter(|name| name.collection().starts_with(STAGING_PREFIX)) {
            remote.drop(left).await?;
        }
        for command in zone_members {
            remote.admin(command).await?;
        }
        placement.place_databases(&databases).await?;
        let (staged, direct): (Vec<_>, Vec<_>) =
            loads.iter().partition(|load| load.name != load.entry.namespace);
        let filled = async {
            self.fill(&staged, &cuts, &placement).await?;
            // Clients may have made collections in the meantime.
            anyhow::Ok(self.survey(&entries).await?.1)
        };
        let present = match filled.await {
            Ok(present) => present,
            Err(error) => {
                // If this fails too, the next restore drops them.
                for load in &staged {
                    let Ok(()) = remote.drop(&load.name).await else { break };
                }
                return Err(error.context("no collection was restored or replaced"));
            }
        };
        let unfinished = "only a part of the backup is in place; run the restore again with --overwrite";
        self.publish(&staged, &direct, &present).await.context(unfinished)?;
        placement.put_other_zones(&scope).await.context(unfinished)?;
        summary.problems.extend(loads.iter().flat_map(Load::problems));
        if self.only.is_none() {
            let kept = placement.put_settings(self.overwrite).await.context(unfinished)?.join(", ");
            let note =
                format!("The cluster keeps its own settings for {kept}, which differ from the backup's.");
            summary.notes.extend((!kept.is_empty()).then_some(note));
        }
        Ok(summary)
    }

    /// Gives the databases that are new to the cluster, and what it has in the others. Fails if that is in the way.
    async fn survey<'e>(
        &self,
        entries: &[&'e Entry],
    ) -> Result<(BTreeSet<&'e str>, BTreeMap<Namespace, DocBuf>)> {
        let (remote, mut present) = (Remote(&self.client), BTreeMap::new());
        let mut databases = BTreeSet::from_iter(entries.iter().map(|entry| entry.namespace.database()));
        for database in remote.databases().await? {
            if databases.remove(database.as_str()) {
                present.extend(remote.collections(&database).await?);
            }
        }
        // A restored collection also replaces the zones that wait under its name.
        let zones = remote.config("tags").await?;
        let zoned = BTreeSet::from_iter(zones.iter().filter_map(|zone| zone.doc().str("ns")));
        let is_taken = |name: &Namespace| present.contains_key(name) || zoned.contains(name.as_str());
        let mut taken = entries.iter().filter(|entry| !entry.is_of_accounts() && is_taken(&entry.namespace));
        if let Some(first) = taken.next().filter(|_| !self.overwrite) {
            let others = match taken.count() {
                0 => String::new(),
                count => format!(" and {count} more of the backup's collections"),
            };
            bail!(
                "the cluster already has {}{others}, or zones for it; restore other collections with --only, or add --overwrite to replace \
                 these and lose what they hold now",
                first.namespace
            );
        }
        Ok((databases, present))
    }

    /// Checks every file, and gives the keys at which each collection is to be cut.
    async fn verify(
        &self,
        loads: &[Load<'_>],
        placement: &Placement<'_>,
    ) -> Result<BTreeMap<Namespace, Vec<Key>>> {
        self.begin("verifying", loads.iter());
        let check = async |load: &Load<'_>| {
            let (entry, progress) = (load.entry, self.progress.clone());
            let Some(expected) = entry.contents else { return Ok((load.name.clone(), Vec::new())) };
            let path = path_of(&self.from, &entry.source(), "bson");
            let cut = load
                .key
                .clone()
                .map(|key| (placement.parts(entry, &key), key))
                .filter(|(parts, _)| *parts > 1);
            let check =
                move || verify(&path, expected, cut.as_ref().map(|(parts, key)| (key, *parts)), &progress);
            anyhow::Ok((load.name.clone(), spawn_blocking(check).await??))
        };
        stream::iter(loads).map(&check).buffer_unordered(PARALLEL).try_collect().await
    }

    async fn fill(
        &self,
        loads: &[&Load<'_>],
        cuts: &BTreeMap<Namespace, Vec<Key>>,
        placement: &Placement<'_>,
    ) -> Result<()> {
        self.begin("loading", loads.iter().copied());
        let mut groups: BTreeMap<_, Vec<&Load>> = BTreeMap::new();
        for load in loads {
            let group = placement.sharded(load.entry).and_then(|record| record.get("colocation"));
            groups.entry(group.map_or(load.name.as_str().as_bytes(), |id| id.bytes)).or_default().push(load);
        }
        let failed = |load: &Load| format!("can't restore {}", load.entry.namespace);
        let fill = async |group: &[&Load<'_>]| {
            // The largest member comes first, and the others take its chunks.
            let is_alone = self.only.as_deref() == Some(group[0].entry.namespace.as_str());
            let fellow = if is_alone { placement.fellow(group[0].entry).await? } else { None };
            for (place, load) in group.iter().enumerate() {
                let model = if place == 0 { fellow.as_ref() } else { Some(&group[0].name) };
                let cuts = if model.is_none() { &cuts[&load.name][..] } else { &[] };
                load.create().await.with_context(|| failed(load))?;
                placement.place(load.entry, &load.name, cuts, model).await.with_context(|| failed(load))?;
            }
            for load in group {
                load.fill(&self.from, &self.progress).await.with_context(|| failed(load))?;
            }
            for load in group {
                placement.settle(load.entry, &load.name).await.with_context(|| failed(load))?;
            }
            anyhow::Ok(())
        };
        stream::iter(groups.values()).map(|group| fill(group)).buffer_unordered(PARALLEL).try_collect().await
    }

    /// Gives the staged collections their names, and restores what can't be renamed.
    async fn publish(
        &self,
        staged: &[&Load<'_>],
        direct: &[&Load<'_>],
        present: &BTreeMap<Namespace, DocBuf>,
    ) -> Result<()> {
        let remote = Remote(&self.client);
        self.begin("putting in place", direct.iter().copied());
        let (accounts, collections): (Vec<&&Load>, Vec<_>) =
            staged.iter().partition(|load| load.entry.is_of_accounts());
        for Load { name, entry, .. } in collections {
            let to = &entry.namespace;
            if present.get(to).is_some_and(|old| old.doc().str("type") != Some("collection")) {
                remote.drop(to).await?;
            }
            let rename = raw! { "renameCollection" => name.as_str(), "to" => to.as_str(), "dropTarget" => self.overwrite };
            remote.write("admin", rename).await.with_context(|| format!("can't rename {name} to {to}"))?;
        }
        for load in direct {
            let restore = async {
                match (present.contains_key(&load.name), load.name.collection()) {
                    // MongoDB 6.0 can't drop this one.
                    (true, name @ "system.js") => {
                        let all = raw! { "q" => raw! {}, "limit" => 0 };
                        remote
                            .write(load.name.database(), raw! { "delete" => name, "deletes" => list![all] })
                            .await?;
                    }
                    (true, _) => {
                        remote.drop(&load.name).await?;
                        load.create().await?;
                    }
                    (false, _) => load.create().await?,
                }
                load.fill(&self.from, &self.progress).await
            };
            restore.await.with_context(|| format!("can't restore {}", load.name))?;
        }
        if !accounts.is_empty() {
            let staged = |name| {
                accounts
                    .iter()
                    .find(|load| load.entry.namespace.collection() == name)
                    .map(|load| load.name.as_str())
            };
            // Without `drop`, the users and roles that the cluster has stay as they are, so nobody is locked out.
            let merge = raw! {
                "_mergeAuthzCollections" => 1, "tempUsersCollection" => staged("system.users"),
                "tempRolesCollection" => staged("system.roles"), "db" => "", "drop" => false,
            };
            let merged = remote.write("admin", merge).await;
            for load in &accounts {
                remote.drop(&load.name).await?;
            }
            merged.context("can't restore the users and roles")?;
        }
        Ok(())
    }

    fn begin<'l>(&self, step: &'static str, loads: impl Iterator<Item = &'l Load<'l>>) {
        self.progress.reset();
        self.progress.set_length(loads.map(|load| load.entry.bytes().unsigned_abs()).sum());
        self.progress.set_message(step);
    }
}

/// The work for each entry, the largest first.
fn loads<'a>(remote: Remote<'a>, entries: &[&'a Entry], placement: &Placement) -> Result<Vec<Load<'a>>> {
    let (run, mut loads) = (rand::random::<u32>(), Vec::new());
    // The cluster has its own version of the users' schema.
    for (number, &entry) in
        entries.iter().filter(|entry| entry.namespace.as_str() != "admin.system.version").enumerate()
    {
        let is_system = entry.namespace.collection().starts_with("system.") && !entry.is_of_accounts();
        let name = match entry.kind() == "collection" && !is_system {
            true => {
                Namespace::new(entry.namespace.database(), &format!("{STAGING_PREFIX}{run:08x}.{number}"))
            }
            false => entry.namespace.clone(),
        };
        let aside =
            Namespace::new(entry.namespace.database(), &format!("shardgate.duplicates.{run:08x}.{number}"));
        let (set_aside, refusals) = Default::default();
        loads.push(Load { remote, entry, name, key: placement.key(entry)?, aside, set_aside, refusals });
    }
    loads.sort_by_key(|load| -load.entry.bytes());
    Ok(loads)
}
