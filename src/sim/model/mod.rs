//! What stands in for mongod and for the network.

mod data;
mod network;
mod replica_set;
mod statement;
mod transactions;
mod values;

pub use data::{
    Catalog, Data, Id, KEYS, Mark, Marks, Role, Session, collection_of, ids_of, key_of, namespace_of,
    owner_of, store, twin_of,
};
pub use network::{Concern, INTERRUPTED_BY_STEP_DOWN, Link, NOT_PRIMARY, Reply, Weather};
pub use replica_set::{Event, FIRST_TIME, Member, ReplicaSet, Socket, refusal};
pub use statement::{Statement, Written, after_write};
pub use transactions::{Ending, Name, Open, Transactions, transient};
pub use values::{Value, has_duplicate, holders_of, value_of, values_in, with_value};
