//! `authenticationRestrictions`. A shard sees only the proxy's address, so we check the client's.

use std::net::IpAddr;

use crate::core::wire::{Doc, Value};
use crate::support::network::Network;

/// `user` is as `usersInfo` shows it. The user's own list, and that of each role, must have an entry that passes.
pub fn admits(user: Doc, client: IpAddr, server: IpAddr) -> bool {
    let passes = |entry: Doc| {
        [("clientSource", client), ("serverAddress", server)].into_iter().all(|(field, address)| {
            !entry.has(field) || entry.array(field).values().any(|range| contains(range, address))
        })
    };
    let inherited = user.array("inheritedAuthenticationRestrictions").values().filter_map(Value::as_array);
    // mongod nests the user's own list in some versions.
    let own = user.array("authenticationRestrictions");
    let own = own.first().and_then(|first| first.value.as_array()).unwrap_or(own);
    inherited.chain([own]).all(|list| list.is_empty() || list.docs().any(passes))
}

fn contains(range: Value, address: IpAddr) -> bool {
    range.as_str().unwrap_or_default().parse::<Network>().is_ok_and(|range| range.contains(address))
}
