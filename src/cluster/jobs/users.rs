//! Keeps every shard's users and roles like those of the oldest one.
//!
//! A shard's own users stay. It has a list of those that were copied, so that only these are dropped.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use crate::cluster::auth::scram;
use crate::cluster::backend::Backend;
use crate::cluster::context::Cluster;
use crate::core::command::majority;
use crate::core::error::{Code, Error, Result, succeeded};
use crate::core::routing::{Namespace, OWN_DATABASE};
use crate::core::task::Task;
use crate::core::wire::{Doc, DocBuf, List, ValueBuf};

const COPIED: &str = "copiedUsers";
const REVIEW_PERIOD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Role,
    User,
}

/// An entry is known by its kind and its `_id`, which is `database.name`.
type Name = (Kind, String);

/// A replica set's stored users and roles.
pub struct Roster(BTreeMap<Name, DocBuf>);

/// How a shard differs from the oldest one.
pub struct Difference<'a> {
    target: &'a Backend,
    present: Roster,
    changed: Vec<(&'a Name, DocBuf)>,
    unlisted: Vec<&'a Name>,
    dropped: Vec<Name>,
}

impl Roster {
    pub async fn read(backend: &Backend) -> Result<Roster> {
        let mut all = BTreeMap::new();
        for (kind, collection) in [(Kind::Role, "system.roles"), (Kind::User, "system.users")] {
            let found = backend.read("admin", raw! { "find" => collection }).await?;
            all.extend(
                found.into_iter().filter_map(|own| Some(((kind, own.doc().str("_id")?.to_owned()), own))),
            );
        }
        Ok(Roster(all))
    }

    /// `source` is the set that this roster was read from.
    pub async fn compare<'a>(&'a self, source: &Backend, target: &'a Backend) -> Result<Difference<'a>> {
        let present = Roster::read(target).await?;
        // An account that only the target has must be neither replaced nor dropped, or the proxy would be locked out.
        let apart = target.account().filter(|_| target.has_other_account_than(source));
        let apart = apart.map(|own| (Kind::User, format!("{}.{}", own.database, own.name)));
        let is_shared = |name: &Name| Some(name) != apart.as_ref();
        let listed = copied_to(target).await?;
        let mut changed = Vec::new();
        for (name, wanted) in self.0.iter().filter(|(name, _)| is_shared(name)) {
            let (found, doc) = (present.0.get(name).map(DocBuf::doc), wanted.doc());
            let wanted = match found {
                Some(own) if is_account(target, doc) => {
                    let kept = doc.with("authenticationRestrictions", own.get("authenticationRestrictions"));
                    kept.doc().with("userId", own.get("userId"))
                }
                // Another id logs the user's connections out, and it may be another proxy's account.
                Some(own) if listed.contains(name) => doc.with("userId", own.get("userId")),
                _ => wanted.clone(),
            };
            if !found.is_some_and(|found| is_alike(name.0, found, wanted.doc())) {
                changed.push((name, wanted));
            }
        }
        let unlisted = self.0.keys().filter(|name| is_shared(name) && !listed.contains(name)).collect();
        let dropped =
            listed.into_iter().filter(|name| is_shared(name) && !self.0.contains_key(name)).collect();
        Ok(Difference { target, present, changed, unlisted, dropped })
    }
}

impl Difference<'_> {
    fn is_empty(&self) -> bool {
        self.changed.is_empty() && self.unlisted.is_empty() && self.dropped.is_empty()
    }

    /// The fields of `addShard`'s reply that name what the set had of its own under the same names.
    pub fn replaced(&self) -> DocBuf {
        let of = |kind| {
            let names = self.changed.iter().map(|(name, _)| *name);
            let names: List = names
                .filter(|name| name.0 == kind && self.present.0.contains_key(name))
                .map(|name| &name.1)
                .collect();
            (!names.is_empty()).then_some(names)
        };
        raw! { "replacedUsers" => of(Kind::User), "replacedRoles" => of(Kind::Role) }
    }

    /// Does all that it can, and gives the first failure.
    pub async fn apply(&self) -> Result<()> {
        for names in self.unlisted.chunks(1000) {
            let add = |name: &&Name| raw! { "q" => entry(name), "u" => entry(name), "upsert" => true };
            self.run(
                OWN_DATABASE,
                raw! { "update" => COPIED, "updates" => names.iter().map(add).collect::<List>() },
            )
            .await?;
        }
        let mut outcome = Ok(());
        for name in self.dropped.iter().filter(|name| name.0 == Kind::User) {
            outcome = outcome.and(self.remove(name).await);
        }
        // Rights come before they go, or the proxy's account could lose the right to finish.
        let roles = self.copy_roles().await;
        for (name, user) in self.changed.iter().filter(|(name, _)| name.0 == Kind::User) {
            if roles.is_ok() || !is_account(self.target, user.doc()) {
                outcome = outcome.and(self.copy(name, user.doc()).await);
            }
        }
        roles?;
        for name in self.dropped.iter().filter(|name| name.0 == Kind::Role) {
            outcome = outcome.and(self.remove(name).await);
        }
        outcome
    }

    async fn copy_roles(&self) -> Result<()> {
        let roles = self.changed.iter().filter(|(name, _)| name.0 == Kind::Role);
        let (old, new): (Vec<_>, Vec<_>) = roles.partition(|(name, _)| self.present.0.contains_key(name));
        let mut outcome = Ok(());
        // A role may inherit from one that comes later.
        for (name, role) in &new {
            let create =
                raw! { "createRole" => role.doc().get("role"), "privileges" => list![], "roles" => list![] };
            outcome = outcome.and(self.run(database_of(name), create).await);
        }
        for (name, role) in new.into_iter().chain(old) {
            outcome = outcome.and(self.copy(name, role.doc()).await);
        }
        outcome
    }

    async fn copy(&self, name: &Name, wanted: Doc<'_>) -> Result<()> {
        self.put(name, wanted).await.map_err(|error| match error.is_transient() {
            true => error,
            false => Error::new(
                Code::OPERATION_FAILED,
                format!("can't copy {} to {}: {error}", name.1, self.target.name),
            ),
        })
    }

    async fn put(&self, name: &Name, wanted: Doc<'_>) -> Result<()> {
        if name.0 == Kind::Role {
            let list = |field| wanted.array(field).values().collect::<List>();
            let update = raw! {
                "updateRole" => wanted.get("role"), "privileges" => list("privileges"), "roles" => list("roles"),
                "authenticationRestrictions" => list("authenticationRestrictions"),
            };
            return self.run(database_of(name), update).await;
        }
        // Only this command gives a set without users the index and the schema version that they need.
        if self.target.account().is_none() && !self.present.0.contains_key(name) {
            let password = (database_of(name) != "$external").then(scram::nonce);
            self.run(
                database_of(name),
                raw! { "createUser" => wanted.get("user"), "pwd" => password, "roles" => list![] },
            )
            .await?;
        }
        let replace = raw! { "q" => raw! { "_id" => &name.1 }, "u" => wanted, "upsert" => true };
        self.run("admin", raw! { "update" => "system.users", "updates" => list![replace] }).await
    }

    async fn remove(&self, name: &Name) -> Result<()> {
        let delete = |collection, filter| raw! { "delete" => collection, "deletes" => list![raw! { "q" => filter, "limit" => 1 }] };
        match (name.0, self.present.0.get(name)) {
            (_, None) => {}
            (Kind::Role, Some(role)) => {
                self.run(database_of(name), raw! { "dropRole" => role.doc().get("role") }).await?
            }
            (Kind::User, Some(_)) => {
                self.run("admin", delete("system.users", raw! { "_id" => &name.1 })).await?
            }
        }
        self.run(OWN_DATABASE, delete(COPIED, entry(name))).await
    }

    async fn run(&self, database: &str, command: DocBuf) -> Result<()> {
        self.target.run(database, command.doc().with("writeConcern", majority())).await.map(drop)
    }
}

async fn copied_to(shard: &Backend) -> Result<BTreeSet<Name>> {
    let listed = shard.read(OWN_DATABASE, raw! { "find" => COPIED }).await?;
    Ok(listed.iter().filter_map(|entry| name_in(entry.doc())).collect())
}

pub async fn copy_to_all(cluster: &Cluster) -> Result<()> {
    let (table, source) = (cluster.table(), cluster.default_backend()?);
    let roster = Roster::read(&source).await?;
    let copy = async |shard| roster.compare(&source, &*cluster.backend(shard)?).await?.apply().await;
    join_all(table.shards().iter().skip(1).map(|shard| copy(shard.number))).await.into_iter().collect()
}

/// A shard that becomes the oldest says who exists, so its own users would get into the whole cluster.
pub async fn check_may_inherit(heir: &Backend) -> Result<()> {
    let (copied, own) = (copied_to(heir).await?, Roster::read(heir).await?);
    let private = own.0.iter().filter(|(name, user)| {
        name.0 == Kind::User && !copied.contains(name) && !is_account(heir, user.doc())
    });
    match Vec::from_iter(private.map(|(name, _)| name.1.as_str())).join(", ") {
        names if names.is_empty() || heir.account().is_none() => Ok(()),
        names => Err(Error::new(
            Code::ILLEGAL_OPERATION,
            format!(
                "logins would go by {}, whose own users {names} could then use the whole cluster; create users of those names \
                 through a proxy, or drop them there if no client logs in with them",
                heir.name
            ),
        )),
    }
}

/// The leader runs this to make up for a proxy that died after a user command, and for commands sent around the
/// proxies.
pub async fn keep_users_alike(cluster: Arc<Cluster>) {
    loop {
        sleep(REVIEW_PERIOD).await;
        if let Err(error) = review(&cluster).await {
            tracing::warn!(%error, "can't bring the shards' users and roles into line");
        }
    }
}

async fn review(cluster: &Cluster) -> Result<()> {
    let table = cluster.table();
    let backends =
        table.shards().iter().map(|shard| cluster.backend(shard.number)).collect::<Result<Vec<_>>>()?;
    let Some((source, others)) =
        backends.split_first().filter(|(first, others)| first.has_primary() && !others.is_empty())
    else {
        return Ok(());
    };
    let roster = Roster::read(source).await?;
    for target in others.iter().filter(|target| target.has_primary()) {
        if !roster.compare(source, target).await?.is_empty() {
            let job = cluster.catalog.run_job(Namespace::of_database(OWN_DATABASE), Task::CopyUsers {});
            return succeeded(job.await?).map(drop);
        }
    }
    Ok(())
}

/// mongod stores a role in an order of its own.
fn is_alike(kind: Kind, a: Doc, b: Doc) -> bool {
    let set = |doc: Doc, field| {
        doc.array(field).values().map(|value| value.to_buf()).collect::<BTreeSet<ValueBuf>>()
    };
    let grants = |role: Doc| -> BTreeSet<_> {
        let privileges = role.array("privileges").docs();
        privileges
            .flat_map(|own| {
                set(own, "actions")
                    .into_iter()
                    .map(move |action| (own.get("resource").map(|value| value.to_buf()), action))
            })
            .collect()
    };
    match kind {
        Kind::User => a == b,
        Kind::Role => {
            grants(a) == grants(b)
                && ["roles", "authenticationRestrictions"]
                    .into_iter()
                    .all(|field| set(a, field) == set(b, field))
        }
    }
}

fn is_account(backend: &Backend, user: Doc) -> bool {
    backend.account().is_some_and(|own| own.is(user.str("db"), user.str("user")))
}

fn database_of(name: &Name) -> &str {
    name.1.split('.').next().unwrap_or_default()
}

fn entry((kind, name): &Name) -> DocBuf {
    raw! { "_id" => raw! { if *kind == Kind::Role { "role" } else { "user" } => name } }
}

/// Whether this user of a shard is a copy of one on the oldest shard.
pub async fn is_copied_user(shard: &Backend, database: &str, name: &str) -> Result<bool> {
    let find = raw! { "find" => COPIED, "filter" => entry(&(Kind::User, format!("{database}.{name}"))) };
    Ok(!shard.read(OWN_DATABASE, find).await?.is_empty())
}

fn name_in(entry: Doc) -> Option<Name> {
    let field = entry.doc("_id")?.first()?;
    Some((if field.name == b"role" { Kind::Role } else { Kind::User }, field.value.as_str()?.to_owned()))
}
