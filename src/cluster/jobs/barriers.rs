//! The namespaces that a job's barrier must cover.

use crate::cluster::fence::{Awaited, Barrier};
use crate::core::plan::reached_from;
use crate::core::routing::{Namespace, ShardId, Table};

/// Makes a barrier for a namespace. It covers the views over it too, since a proxy that didn't know them
/// yet pinned only their names.
pub fn barrier(
    table: &Table,
    version: i64,
    namespace: &Namespace,
    shard: ShardId,
    awaited: Awaited,
) -> Barrier {
    let namespaces = views_over(table, namespace).chain([namespace.clone()]).collect();
    Barrier { shard, version, namespaces, awaited }
}

/// Gives the listed views that may read a namespace.
pub fn views_over(table: &Table, namespace: &Namespace) -> impl Iterator<Item = Namespace> {
    let views = table.database(namespace.database()).map_or(&[][..], |database| &database.views);
    let views = views.iter().map(|view| Namespace::new(namespace.database(), &view.name));
    views.filter(|view| reached_from(table, view).map_or(true, |reached| reached.contains(namespace)))
}
