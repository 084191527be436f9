//! What drivers, tools and backends expect of a connection.

pub mod backends;
pub mod driver;
pub mod limits;
pub mod overload;
pub mod security;
pub mod stable_api;
pub mod starvation;
pub mod tools;
pub mod versions;
pub mod wire;
