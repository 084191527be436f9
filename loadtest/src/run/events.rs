//! What is done to the cluster in the middle of a run.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bson::{Document, doc};
use serde::Serialize;
use tokio::time::{Instant, sleep_until};

use super::target::Target;

#[derive(Clone, Debug)]
pub struct Event {
    pub at: Duration,
    /// `None` moves a chunk.
    command: Option<Document>,
}

#[derive(Serialize)]
pub struct Happened {
    /// Without its fields, which may hold secrets.
    pub what: String,
    pub began_s: f64,
    pub ended_s: f64,
    pub error: Option<String>,
}

impl FromStr for Event {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Event> {
        let form = r#"write it as '10s move', '10s add-shard NAME/HOST:PORT' or '10s {"balancerStart": 1}'"#;
        let (time, what) = text.trim().split_once(' ').context(form)?;
        let at = time
            .trim_end_matches('s')
            .parse()
            .ok()
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let command = match what.trim() {
            "move" => None,
            what if what.starts_with('{') => Some(serde_json::from_str(what)?),
            what => match what.strip_prefix("add-shard ") {
                Some(seed) => Some(doc! { "addShard": seed.trim() }),
                None => bail!(form),
            },
        };
        Ok(Event { at: at.context(form)?, command })
    }
}

impl Event {
    /// `start` is the end of the warm-up.
    pub async fn happen(&self, target: &Target, start: Instant) -> Happened {
        sleep_until(start + self.at).await;
        let began_s = start.elapsed().as_secs_f64();
        let (what, outcome) = match &self.command {
            None => ("move".to_owned(), target.move_chunk().await),
            Some(command) => (
                command.keys().next().cloned().unwrap_or_default(),
                target.admin(command.clone()).await.map(drop),
            ),
        };
        Happened {
            what,
            began_s,
            ended_s: start.elapsed().as_secs_f64(),
            error: outcome.err().map(|error| format!("{error:#}")),
        }
    }
}
