//! Keeps the proxies' own account through a restore of users and roles.
//!
//! mongorestore puts a dump's users and roles into two collections, and `_mergeAuthzCollections` with `drop` makes
//! the stored ones equal to those. A dump that lacks the account, or has an older password or role, would lock
//! out every proxy. So the present account and its roles are put among them while the command runs.

use crate::cluster::context::Cluster;
use crate::cluster::session::Caller;
use crate::core::command::CommandId;
use crate::core::error::{Code, Error, Result};
use crate::core::routing::Namespace;
use crate::core::wire::{DocBuf, List};
use crate::server::authorization::{Directory, Rules, fresh_privileges};

/// The collections that we have added to, each with a filter for what we added.
#[derive(Default)]
pub struct Kept(Vec<(Namespace, DocBuf)>);

impl Kept {
    /// Adds the account and its roles to a restore's collections, and does nothing for any other command.
    /// [`Kept::remove`] must follow, also after an error.
    pub async fn add(&mut self, caller: &Caller<'_>) -> Result<()> {
        let Caller { cluster, command, .. } = *caller;
        if command.id != CommandId::MergeAuthzCollections {
            return Ok(());
        }
        let (users, roles) = (source(caller, "tempUsersCollection")?, source(caller, "tempRolesCollection")?);
        let backend = cluster.default_backend()?;
        let (Some(account), Some(user), true) = (backend.account(), caller.user, command.body.flag("drop"))
        else {
            return Ok(());
        };
        // mongod checks these privileges too, but only after we have put the account's credentials where this
        // user can read them.
        let privileges = &*fresh_privileges(user, cluster, command.name).await?;
        Rules { user, privileges, command }.declared()?;
        let own = Directory::look_up(cluster, &account.database, &account.name).await?.unwrap_or_default();
        let inherited = own.doc().array("inheritedRoles").docs();
        let role_ids =
            inherited.filter_map(|role| Some(format!("{}.{}", role.str("db")?, role.str("role")?)));
        let user_ids = list![format!("{}.{}", account.database, account.name)];
        for (target, stored, ids) in
            [(users, "system.users", user_ids), (roles, "system.roles", role_ids.collect())]
        {
            let Some(target) = target else { continue };
            // A restore of one database changes no user or role of another.
            let database = command.body.str("db").filter(|name| !name.is_empty());
            let filter = raw! { "_id" => raw! { "$in" => ids }, "db" => database };
            let present = backend.read("admin", raw! { "find" => stored, "filter" => &filter }).await?;
            let put = |own: &DocBuf| raw! { "q" => raw! { "_id" => own.doc().get("_id") }, "u" => own, "upsert" => true };
            if !present.is_empty() {
                let updates: List = present.iter().map(put).collect();
                self.0.push((target.clone(), filter));
                backend.run("admin", raw! { "update" => target.collection(), "updates" => updates }).await?;
            }
        }
        Ok(())
    }

    /// mongorestore drops the collections in the end, so a failure here needn't fail the restore.
    pub async fn remove(self, cluster: &Cluster) {
        if let Err(error) = self.delete(cluster).await {
            tracing::error!(%error, "can't take the proxy's account out of a restore's temporary collections; drop them");
        }
    }

    async fn delete(self, cluster: &Cluster) -> Result<()> {
        for (target, filter) in self.0 {
            let deletes = list![raw! { "q" => filter, "limit" => 0 }];
            cluster
                .default_backend()?
                .run("admin", raw! { "delete" => target.collection(), "deletes" => deletes })
                .await?;
        }
        Ok(())
    }
}

/// Reads the name of a source collection. It must be in `admin`, since only that database is sure to be whole
/// on the shard that runs the command.
fn source(caller: &Caller, field: &str) -> Result<Option<Namespace>> {
    let Some(name) = caller.command.body.str(field).filter(|name| !name.is_empty()) else { return Ok(None) };
    let namespace = Namespace::parse(name)?;
    if namespace.database() != "admin" || namespace.collection().starts_with("system.") {
        let cure =
            format!("{field} must name an ordinary collection of the database admin, as admin.tempusers is");
        return Err(Error::new(Code::BAD_VALUE, cure));
    }
    Ok(Some(namespace))
}
