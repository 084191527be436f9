//! The results, as text and as a page.

mod chart;
mod page;

use comfy_table::presets::UTF8_FULL_CONDENSED;
use comfy_table::{CellAlignment, Table};
use serde::Serialize;

use super::Args;
use super::tally::Figures;
use super::trial::Trial;

const COLUMNS: [&str; 8] =
    ["Target", "Operation", "Per second", "p50 ms", "p99 ms", "p99.9 ms", "Worst ms", "Errors"];
/// Of this machine's cores. Above it, the figures may be about this program.
const BUSY_SHARE: f64 = 0.7;

#[derive(Serialize)]
pub struct Report {
    workload: String,
    documents: i64,
    connections: u32,
    rate: Option<u32>,
    seconds: u32,
    seed: u64,
    cores: usize,
    pub trials: Vec<Trial>,
}

impl Report {
    pub fn new(args: &Args, trials: Vec<Trial>) -> Report {
        let Args { documents, connections, rate, seconds, seed, .. } = *args;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Report { workload: args.workload.clone(), documents, connections, rate, seconds, seed, cores, trials }
    }

    pub fn text(&self) -> String {
        let mut table = Table::new();
        table
            .load_style(UTF8_FULL_CONDENSED.with_rounded_corners())
            .set_header(COLUMNS)
            .add_rows(self.rows());
        table
            .column_iter_mut()
            .skip(2)
            .take(5)
            .for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        format!("{}: {}\n{table}\n{}", self.workload, self.conditions(), self.notes().join("\n"))
    }

    fn conditions(&self) -> String {
        let pace = self
            .rate
            .map_or_else(|| "a closed loop".to_owned(), |rate| format!("{rate} operations a second"));
        format!(
            "{} documents, {} connections, {pace}, {} s, seed {}",
            self.documents, self.connections, self.seconds, self.seed
        )
    }

    fn rows(&self) -> Vec<[String; 8]> {
        let mut rows = Vec::new();
        for trial in &self.trials {
            let total = (trial.operations.len() > 1).then_some(("all", &trial.total));
            let each = trial.operations.iter().map(|(name, figures)| (name.as_str(), figures));
            for (at, (name, figures)) in total.into_iter().chain(each).enumerate() {
                rows.push(row(if at == 0 { &trial.label } else { "" }, name, figures));
            }
        }
        rows
    }

    /// One for each trial.
    fn notes(&self) -> Vec<String> {
        let note = |trial: &Trial| {
            let served =
                trial.shards.iter().map(|(shard, seconds)| (shard, seconds.iter().flatten().sum::<i64>()));
            let all = served.clone().map(|(_, count)| count).sum::<i64>().max(1) as f64;
            let shares = Vec::from_iter(
                served.map(|(shard, count)| format!("{shard} {:.0}%", count as f64 * 100.0 / all)),
            );
            let mut parts = Vec::from_iter(
                (shares.len() > 1).then(|| format!("Requests went to {}.", shares.join(", "))),
            );
            parts.extend(trial.events.iter().map(|event| match &event.error {
                None => format!(
                    "The {} at {:.0} s took {:.1} s.",
                    event.what,
                    event.began_s,
                    event.ended_s - event.began_s
                ),
                Some(error) => format!("The {} at {:.0} s FAILED: {error}.", event.what, event.began_s),
            }));
            parts.extend(
                (trial.unsent > 0)
                    .then(|| format!("The rate was NOT kept: {} operations were never sent.", trial.unsent)),
            );
            parts.extend(
                trial
                    .verified_writes
                    .map(|writes| format!("All {writes} acknowledged writes are there, once.")),
            );
            parts.extend(trial.own_cores.map(|used| {
                let warning =
                    if used > BUSY_SHARE * self.cores as f64 { ", so it may be the bottleneck" } else { "" };
                format!("This program used {used:.2} of {} cores{warning}.", self.cores)
            }));
            format!("{}: {}", trial.label, parts.join(" "))
        };
        self.trials.iter().map(note).collect()
    }
}

fn row(label: &str, name: &str, figures: &Figures) -> [String; 8] {
    let [p50, p99, p999, max] = [figures.p50_ms, figures.p99_ms, figures.p999_ms, figures.max_ms]
        .map(|ms| if figures.succeeded == 0 { "-".to_owned() } else { format!("{ms:.2}") });
    let errors =
        Vec::from_iter(figures.errors.iter().map(|(kind, count)| format!("{kind} ({count})"))).join(", ");
    let errors = if errors.is_empty() { "none".to_owned() } else { errors };
    [label.to_owned(), name.to_owned(), format!("{:.0}", figures.per_second), p50, p99, p999, max, errors]
}
