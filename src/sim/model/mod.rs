//! What stands in for mongod and for the network.

mod data;
mod network;
mod replica_set;
mod statement;

pub use data::{
    Catalog, Data, Id, KEYS, Mark, Marks, Role, Session, collection_of, ids_of, key_of, namespace_of,
    owner_of,
};
pub use network::{Concern, Link, Reply, Weather};
pub use replica_set::{Event, Member, ReplicaSet, Socket, refusal};
pub use statement::{Statement, Written};
