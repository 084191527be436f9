//! What is refused because of an old layout, and what keeps a collection from going back to one.

use std::sync::Arc;

use crate::core::error::{Code, Error, Result};
use crate::core::routing::{Collection, Namespace, ShardId, Table};

/// The refusal of other work on a collection whose old layout is kept.
pub fn in_the_way(namespace: &Namespace) -> Error {
    let cause = format!(
        "the old layout of {namespace} is being kept, and meanwhile its indexes, options, name and chunks can't change"
    );
    Error::new(Code::CONFLICTING_OPERATION, format!("{cause}; {}", ways_out(namespace)))
}

pub fn ways_out(namespace: &Namespace) -> String {
    format!("go back to it with `shardgate reshard {namespace} --undo`, or let it go with --release")
}

/// Refuses to drain a shard that couldn't be emptied, since it has a part of either layout.
pub fn check_may_drain(table: &Table, shard: ShardId) -> Result<()> {
    let has_part = |(name, old): &(&Namespace, &Arc<Collection>)| {
        table.collection(name).into_iter().chain([*old]).any(|layout| layout.copy_on(shard).is_some())
    };
    table.old_layouts().find(has_part).map_or(Ok(()), |(name, _)| Err(in_the_way(name)))
}

pub(super) fn check_no_direct_client(collection: &Collection) -> Result<()> {
    if !collection.has_direct_clients() {
        return Ok(());
    }
    let cause = format!("{} keeps its key, since clients use it around the proxy", collection.namespace());
    let cure = "stop those that `shardgate status` names, or run `shardgate moves --allow-direct-clients`";
    Err(Error::new(Code::CONFLICTING_OPERATION, format!("{cause}; {cure}")))
}

pub(super) fn in_quarantine(namespace: &Namespace) -> Error {
    let cause = format!(
        "{namespace} keeps its key, since a proxy that has lost its lease could still deliver writes"
    );
    Error::new(Code::CONFLICTING_OPERATION, format!("{cause}; kill the frozen proxy, and undo again"))
}

/// Adds the cure to an error that keeps an old layout from catching up.
pub fn with_cure(error: &Error, namespace: &Namespace) -> Error {
    let cause = if error.is(Code::HISTORY_LOST) {
        format!(
            "can never catch up, since an oplog no longer has the changes that it lacks; run `shardgate reshard \
             {namespace} --release`, and to go back, reshard by the old key"
        )
    } else if error.is(Code::SHARD_KEY_NOT_FOUND) {
        "can't hold a document, and falls behind until you change or delete that document".to_owned()
    } else {
        return error.clone();
    };
    Error::new(Code::OPERATION_FAILED, format!("the old layout of {namespace} {cause}. The cause: {error}"))
}
