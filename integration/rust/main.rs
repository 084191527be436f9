//! The proxy as a black box, in front of real `mongod` processes.

mod harness;

mod admin;
mod aggregate;
mod backends;
mod ddl;
mod ddl_rename;
mod differential;
mod driver;
mod failover;
mod hard_cases;
mod introspection;
mod move_guards;
mod moves;
mod moves_under_load;
mod reads;
mod restart;
mod sessions;
mod strays;
mod targeting;
mod wire;
