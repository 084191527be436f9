//! Samples of the clients' statements, which the balancer, the advisor and the doctor judge by.

pub mod evidence;
mod sampler;
pub mod samples;
pub mod shape;
mod statement;

pub use sampler::Sampler;

/// Formats a fraction as a percentage, such as `12%`.
pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}
