//! The proxy as a black box, in front of real `mongod` processes.

mod harness;

mod admin;
mod aggregate;
mod audit;
mod backends;
mod catalog_outage;
mod commands;
mod ddl;
mod ddl_races;
mod ddl_rename;
mod differential;
mod driver;
mod failover;
mod hard_cases;
mod introspection;
mod lagging_reads;
mod late_writes;
mod move_crashes;
mod move_deletes;
mod move_failures;
mod move_guards;
mod moves;
mod moves_under_load;
mod reads;
mod restart;
mod sessions;
mod strays;
mod targeting;
mod versions;
mod wire;
