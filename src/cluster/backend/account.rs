//! Checks what the proxy's account may do on a replica set.

use serde_json::json;

use super::Backend;
use crate::cluster::auth::{Account, Privileges, Resource};
use crate::core::error::{Code, Error, Result};
use crate::core::routing::Namespace;
use crate::core::wire::Doc;

const GRANTED_ROLE: &str = "shardgateExtra";

/// The actions that the account needs, by resource. `docs/adopting.md` lists the same ones as a role.
const ON_CLUSTER: &str = "appendOplogNote getCmdLineOpts getDefaultRWConcern getParameter impersonate inprog \
    killAnyCursor killAnySession killop listDatabases";
const ON_EVERY_DATABASE: &str = "bypassDocumentValidation changeStream collMod collStats createCollection createIndex \
    createRole dbStats dropCollection dropIndex dropRole find grantRole insert listCollections listIndexes remove \
    renameCollectionSameDB revokeRole setAuthenticationRestriction update viewUser";
const ON_NAMESPACES: [(&str, &str); 8] = [
    // mongod requires `convertToCapped` to create a capped collection.
    ("_shardgate.bell", "convertToCapped"),
    ("admin.system.users", "find insert remove update"),
    ("admin.system.roles", "find"),
    ("admin.system.keys", "find"),
    ("local.oplog.rs", "find"),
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
    let missing = |actions: &'static str, resource: Resource| {
        Vec::from_iter(actions.split(' ').filter(|action| !granted.allow(action, resource)))
    };
    let lack = |actions: &'static str, resource: Resource, place: &str| {
        let missing = missing(actions, resource);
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
    let named = ON_NAMESPACES.map(|(name, actions)| (Namespace::of_database(name), actions));
    let everything = Namespace::everything();
    let needs = [
        (ON_CLUSTER, Resource::Cluster, "the cluster"),
        (ON_EVERY_DATABASE, Resource::Data(&everything), "every database"),
    ];
    let needs = needs
        .into_iter()
        .chain(named.iter().map(|(name, actions)| (*actions, Resource::Data(name), name.as_str())));
    let (mut lacks, mut privileges) = (Vec::new(), Vec::new());
    for (actions, resource, place) in
        needs.filter(|(actions, resource, _)| !missing(actions, *resource).is_empty())
    {
        lacks.extend(lack(actions, resource, place));
        let pattern = match resource {
            Resource::Cluster => json!({ "cluster": true }),
            Resource::Data(name) => json!({ "db": name.database(), "collection": name.collection() }),
        };
        privileges.push(json!({ "resource": pattern, "actions": missing(actions, resource) }));
    }
    if lacks.is_empty() {
        return Ok(());
    }
    let grant = grant_command(account, &privileges.into());
    let (name, database, lacks) = (&account.name, &account.database, lacks.join("; "));
    refuse(format!(
        "the account {name}@{database} lacks {lacks}. To grant these, run this in mongosh as root: {grant}"
    ))
}

/// A line for mongosh. It works whether or not an earlier one has made the role.
fn grant_command(account: &Account, privileges: &serde_json::Value) -> String {
    let (name, database, role) = (json!(account.name), json!(account.database), json!(GRANTED_ROLE));
    format!(
        "admin = db.getSiblingDB(\"admin\"); \
         admin.getRole({role}) || admin.createRole({{role: {role}, privileges: [], roles: []}}); \
         admin.grantPrivilegesToRole({role}, {privileges}); \
         db.getSiblingDB({database}).grantRolesToUser({name}, [{{role: {role}, db: \"admin\"}}])"
    )
}

/// If the set has refused a command for want of a privilege, gives the error that says how to grant it.
pub(super) async fn explain_refusal(backend: &Backend, error: Error) -> Error {
    match error.is(Code::UNAUTHORIZED) {
        true => check_account(backend).await.err().unwrap_or(error),
        false => error,
    }
}
