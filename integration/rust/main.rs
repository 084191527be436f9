//! The proxy as a black box, in front of real `mongod` processes.

mod harness;

mod constraints;
mod deploying;
mod failures;
mod moving;
mod operating;
mod protocol;
mod queries;
mod schema;
mod transactions;
