//! Logs, on stderr.

use std::io::{self, IsTerminal};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Format {
    Text,
    /// One object on each line
    Json,
}

pub fn start(default: LevelFilter, format: Format) {
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::builder().with_default_directive(default.into()).from_env_lossy())
        .with_writer(io::stderr);
    match format {
        Format::Text => logs.with_ansi(io::stderr().is_terminal()).init(),
        Format::Json => logs.json().flatten_event(true).init(),
    }
}
