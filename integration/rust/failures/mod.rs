//! Failovers, outages, crashes and restores of shards, proxies and the catalog.

pub mod bad_jobs;
pub mod catalog_growth;
pub mod catalog_outage;
pub mod failover;
pub mod identity;
pub mod job_crashes;
pub mod news;
pub mod old_layouts;
mod outages;
pub mod restart;
pub mod upgrade;
