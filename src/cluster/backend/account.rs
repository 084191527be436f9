//! Checks what the proxy's account may do on a replica set.

use super::Backend;
use crate::cluster::auth::{Privileges, Resource};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::Namespace;
use crate::core::wire::Doc;

/// The actions that the account needs, by resource. `docs/adopting.md` lists the same ones as a role.
const ON_CLUSTER: &str = "getCmdLineOpts getDefaultRWConcern getParameter inprog killAnyCursor killAnySession killop listDatabases";
const ON_EVERY_DATABASE: &str = "bypassDocumentValidation changeStream collMod collStats createCollection createIndex \
    createRole dbStats dropCollection dropIndex dropRole find grantRole insert listCollections listIndexes remove \
    renameCollectionSameDB revokeRole setAuthenticationRestriction update viewUser";
const ON_NAMESPACES: [(&str, &str); 6] = [
    // mongod requires `convertToCapped` to create a capped collection.
    ("_shardgate.bell", "convertToCapped"),
    ("admin.system.users", "find insert remove update"),
    ("admin.system.roles", "find"),
    ("config.transactions", "find"),
    ("config", "grantRole"),
    ("local", "grantRole"),
];

/// Checks that the set enforces access control if and only if the proxy has an account, and that the account
/// has the privileges that the proxy needs.
pub async fn check_account(backend: &Backend) -> Result<()> {
    let refuse = |cause: String| Err(Error::new(Code::UNAUTHORIZED, cause));
    let account = match (backend.account(), backend.requires_login().await?) {
        (None, false) => return Ok(()),
        (None, true) => {
            return refuse(
                "it requires authentication; give the proxy an account, as mongodb://USER:PASSWORD@HOST"
                    .into(),
            );
        }
        (Some(_), false) => {
            return refuse(
                "it doesn't enforce access control, so it would let any user do anything; run it with --keyFile or \
                 --auth, or give the proxy no account"
                    .into(),
            );
        }
        (Some(account), true) => account,
    };
    let status = backend.run("admin", raw! { "connectionStatus" => 1, "showPrivileges" => true }).await?;
    let granted = Privileges::new(
        status.doc().doc("authInfo").unwrap_or(Doc::EMPTY).array("authenticatedUserPrivileges"),
    );
    let lack = |actions: &str, resource: Resource, place: &str| {
        let missing: Vec<_> = actions.split(' ').filter(|action| !granted.allow(action, resource)).collect();
        (!missing.is_empty()).then(|| format!("{} on {place}", missing.join(", ")))
    };
    // A job that can't see the shard's load still paces itself by its batches' times.
    if !granted.allow("serverStatus", Resource::Cluster) {
        tracing::warn!(
            set = backend.name,
            "moves can't see this shard's cache, and so run slower and yield less to clients; grant the account \
             serverStatus on the cluster"
        );
    }
    let profile = Namespace::new("", "system.profile");
    let unseeing = [
        lack("enableProfiler", Resource::Data(&Namespace::everything()), "every database"),
        lack("find dropCollection", Resource::Data(&profile), "system.profile"),
    ];
    if let Some(lacks) = unseeing.into_iter().flatten().reduce(|a, b| format!("{a}, and {b}")) {
        tracing::warn!(
            set = backend.name,
            "moves can't see this shard's direct clients; grant the account {lacks}"
        );
    }
    let mut lacks = vec![
        lack(ON_CLUSTER, Resource::Cluster, "the cluster"),
        lack(ON_EVERY_DATABASE, Resource::Data(&Namespace::everything()), "every database"),
    ];
    for (name, actions) in ON_NAMESPACES {
        lacks.push(lack(actions, Resource::Data(&Namespace::of_database(name)), name));
    }
    match Vec::from_iter(lacks.into_iter().flatten()).join("; ") {
        lacks if lacks.is_empty() => Ok(()),
        lacks => refuse(format!(
            "the account {}@{} lacks {lacks}; grant it these, or the role root",
            account.name, account.database
        )),
    }
}
