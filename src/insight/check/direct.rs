//! Text for mongosh that reaches a replica set itself, around the proxy.

use crate::cluster::backend::Backend;
use crate::core::routing::Namespace;
use crate::core::shell::string;

/// A mongosh expression for the database, over a new connection to the replica set.
pub fn database_on(set: &Backend, namespace: &Namespace) -> String {
    let mut hosts: Vec<String> = set.servers().iter().map(|server| server.address.to_string()).collect();
    hosts.sort();
    let uri = format!("mongodb://{}/?replicaSet={}", hosts.join(","), set.name);
    format!("Mongo({}).getDB({})", string(&uri), string(namespace.database()))
}

pub fn collection_on(set: &Backend, namespace: &Namespace) -> String {
    format!("{}.getCollection({})", database_on(set, namespace), string(namespace.collection()))
}
