//! What a proxy sees of its own work: counts, metrics, and samples of the traffic and the data.

pub mod census;
pub mod documents;
pub mod evidence;
mod metrics;
mod sampler;
pub mod shape;
mod statement;
mod totals;
pub mod traffic;

pub use metrics::{Metrics, Reach};
pub use sampler::Sampler;
pub use totals::Totals;

/// As `12%`.
pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}
