//! One HTML page, with no script and no other file.

use maud::{DOCTYPE, PreEscaped, html};

use super::chart::{Line, chart};
use super::{COLUMNS, Report};
use crate::run::tally::Figures;
use crate::run::trial::Trial;

const STYLE: &str = "
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h1, h2 { margin-bottom: .2rem; overflow-wrap: anywhere }
.wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; text-align: left }
:is(th, td):nth-child(n+3):nth-child(-n+7) { text-align: right }
tr:has(td:first-child:not(:empty)) { border-top: 1px solid #8886; font-weight: 600 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(28rem, 100%), 1fr)); gap: 1.5rem 2rem }
figure { margin: 0 } figcaption { font-weight: 600 }
svg text { fill: currentColor; font-size: 12px; opacity: .75 }
.legend span { margin-right: 1rem; display: inline-block }
.legend i { display: inline-block; width: .8rem; height: .8rem; margin-right: .3rem; border-radius: 2px }
";

impl Report {
    pub fn page(&self) -> String {
        let across = |title, of: fn(&Figures) -> Option<f64>| {
            let line = |trial: &Trial| Line {
                name: trial.label.clone(),
                values: trial.seconds.iter().map(of).collect(),
                events: trial
                    .events
                    .iter()
                    .map(|event| (event.what.clone(), event.began_s, event.ended_s))
                    .collect(),
            };
            chart(title, &Vec::from_iter(self.trials.iter().map(line)))
        };
        let by_shard = |trial: &Trial| {
            let line = |(shard, seconds): (&String, &Vec<Option<i64>>)| Line {
                name: shard.clone(),
                values: seconds.iter().map(|served| served.map(|served| served as f64)).collect(),
                events: Vec::new(),
            };
            chart(&trial.label, &Vec::from_iter(trial.shards.iter().map(line)))
        };
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (self.workload) " - shardgate-load" }
                    style { (PreEscaped(STYLE)) }
                }
                body {
                    h1 { (self.workload) }
                    p { (self.conditions()) }
                    div.wide { table {
                        tr { @for column in COLUMNS { th { (column) } } }
                        @for row in self.rows() { tr { @for cell in row { td { (cell) } } } }
                    } }
                    ul { @for note in self.notes() { li { (note) } } }
                    h2 { "Over time" }
                    div.charts {
                        (across("Operations per second", |second| Some(second.per_second)))
                        (across("Median latency, ms", |second| (second.succeeded > 0).then_some(second.p50_ms)))
                        (across("99th percentile, ms", |second| (second.succeeded > 0).then_some(second.p99_ms)))
                        (across("Worst latency, ms", |second| (second.succeeded > 0).then_some(second.max_ms)))
                        @if self.trials.iter().any(|trial| trial.total.failed() > 0) {
                            (across("Errors per second", |second| Some(second.failed() as f64)))
                        }
                    }
                    h2 { "Requests per second on each shard" }
                    div.charts { @for trial in &self.trials { (by_shard(trial)) } }
                }
            }
        };
        page.into_string()
    }
}
