//! Authorizes the plans that the shards can't, because they never see the user's own command.

use crate::cluster::session::Caller;
use crate::core::command::{Command, CommandId};
use crate::core::error::{Code, Error, Result};
use crate::core::plan::{Access, Ending, Plan, Rows};
use crate::core::routing::{Namespace, ShardId, Table};
use crate::core::wire::{Doc, List};
use crate::server::authorization::{Rules, fresh_privileges};

/// Whether the shards' own checks aren't enough. They are enough for ordinary reads and writes.
pub fn is_needed(caller: &Caller, plan: &Plan, access: &Access) -> bool {
    let is_native = match plan {
        Plan::Forward(_) => !is_rewritten_read(plan),
        Plan::Scatter(_) | Plan::Write(_) | Plan::Count(_) | Plan::Distinct(_) | Plan::Watch(_) => true,
        _ => false,
    };
    caller.shard_user().is_some() && (!is_native || access.shards.contains(ShardId::CATALOG))
}

/// Whether shards get pipelines of our making, which may name other collections than the client did.
fn is_rewritten_read(plan: &Plan) -> bool {
    match plan {
        Plan::Aggregate(plan) => {
            matches!(plan.ending, Ending::Cursor { .. } | Ending::Count | Ending::Distinct)
        }
        Plan::Forward(forward) => forward.cursor_namespace.is_some() && forward.shard != ShardId::CATALOG,
        _ => false,
    }
}

pub async fn authorize(caller: &Caller<'_>, table: &Table, plan: &Plan<'_>, access: &Access) -> Result<()> {
    let Some(user) = caller.user else { return Ok(()) };
    let (command, reads_catalog) = (caller.command, access.shards.contains(ShardId::CATALOG));
    let database = Namespace::of_database(command.database);
    match plan {
        _ if reads_catalog => {}
        Plan::Aggregate(_) if !is_rewritten_read(plan) => {}
        Plan::Aggregate(_) | Plan::Explain(_) | Plan::Forward(_)
            if access.namespaces.iter().any(|name| table.view(name).is_some()) => {}
        Plan::Admin | Plan::AnalyzeKey | Plan::Job(..) | Plan::DropFirst(_) | Plan::Replace(_) => {}
        Plan::GatherRows(Rows::Distribution | Rows::Catalog) => {}
        _ => return Ok(()),
    }
    let privileges = &*fresh_privileges(user, caller.cluster, command.name).await?;
    let rules = Rules { user, privileges, command };
    match plan {
        _ if reads_catalog => {
            rules.catalog()?;
            // Some stages need more than `find`, so a shard checks the pipeline as this user.
            if command.id == CommandId::Aggregate {
                explain(caller, table, command.body.without(&["explain"]).finish().doc()).await?;
            }
            Ok(())
        }
        Plan::Admin | Plan::AnalyzeKey => rules.declared(),
        Plan::Job(namespace, _) => {
            rules.declared_on(namespace)?;
            check_view(caller, table, &rules, namespace).await
        }
        Plan::Replace(target) => rules.on("insert remove", target),
        Plan::DropFirst(_) => rules.declared_on(&database),
        Plan::GatherRows(Rows::Distribution) => rules.on_cluster("shardedDataDistribution"),
        Plan::GatherRows(_) if command.database == "admin" => {
            rules.on_cluster("listClusterCatalog").or_else(|_| rules.on_cluster("listShards"))
        }
        Plan::GatherRows(_) => rules.on("listCollections", &database),
        _ => rules.views(table).and(rules.output()),
    }
}

/// A view must not let the user who defines it read data that this user couldn't read before.
async fn check_view(caller: &Caller<'_>, table: &Table, rules: &Rules<'_>, view: &Namespace) -> Result<()> {
    let body = caller.command.body;
    if !(body.has("viewOn") || body.has("pipeline")) || !rules.privileges.allow_on("find", view) {
        return Ok(());
    }
    let source = body
        .str("viewOn")
        .ok_or_else(|| Error::new(Code::INVALID_OPTIONS, "give viewOn with the pipeline"))?;
    let stages = body.array("pipeline");
    let read =
        raw! { "aggregate" => source, "pipeline" => stages.values().collect::<List>(), "cursor" => raw! {} };
    explain(caller, table, read.doc()).await
}

/// Whether a rewritten read may run under the proxy's account. A user with rights only to single collections
/// or views can't read a view's source or a temporary collection, which the rewritten read may name.
/// A shard must first confirm that it would let the user run the original command.
pub async fn may_elevate(caller: &Caller<'_>, table: &Table, plan: &Plan<'_>) -> bool {
    let (Some(user), Command { database, body, subject, .. }) = (caller.shard_user(), caller.command) else {
        return false;
    };
    let first = body.array("pipeline").docs().next().unwrap_or(Doc::EMPTY);
    let is_report = ["$collStats", "$indexStats", "$planCacheStats"].iter().any(|name| first.has(name));
    let mut views =
        table.database(database).into_iter().flat_map(|own| &own.views).map(|view| view.options.doc());
    !user.privileges.load().allow_on("find", &Namespace::of_database(database))
        && is_rewritten_read(plan)
        && !is_report
        && subject.as_str().is_some()
        && caller.transaction.is_none()
        // `$$USER_ROLES` would give the roles of the proxy's account instead of the user's.
        && !(body.mentions("USER_ROLES") || views.any(|view| view.mentions("USER_ROLES")))
        && explain(caller, table, *body).await.is_ok()
}

/// Has a shard authorize a command without running it: mongod checks the same privileges for an `explain`.
async fn explain(caller: &Caller<'_>, table: &Table, command: Doc<'_>) -> Result<()> {
    caller.plan_only(table.primary(caller.command.database), command, Doc::EMPTY).await
}
