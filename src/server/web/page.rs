//! The status page. maud escapes every value, so users' names and keys stay text.

use indicatif::{HumanBytes, HumanCount};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::charts::{chunk_map, colour, heat_map, per_second};
use super::overview::{Chosen, Overview};
use crate::cluster::traffic::percent;
use crate::cluster::traffic::samples::{Traffic, by_shape, weight_of};
use crate::core::error::Result;
use crate::core::shell;
use crate::core::wire::{Doc, DocBuf};
use crate::insight::commits::InDoubt;
use crate::insight::doctor::Diagnosis;

const RELOAD_SECONDS: u32 = 10;
const SHAPES_SHOWN: usize = 10;

pub fn render(overview: &Overview, is_paused: bool) -> String {
    let name = overview.chosen.as_ref().map(|chosen| chosen.namespace.as_str());
    let page = html! { (DOCTYPE) html lang="en" {
        head {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width, initial-scale=1";
            @if !is_paused { meta http-equiv="refresh" content=(RELOAD_SECONDS); }
            link rel="icon" href="data:,";
            title { "shardgate" }
            style { (PreEscaped(include_str!("page.css"))) }
        }
        body {
            header {
                h1 { "shardgate" }
                span.dim { (env!("CARGO_PKG_VERSION")) " · " (chrono::Local::now().format("%H:%M:%S %:z")) }
                form {
                    @if let Some(name) = name { input type="hidden" name="ns" value=(name); }
                    @if is_paused { button { "Resume" } } @else { button name="paused" { "Pause" } }
                }
            }
            section #findings { h2 { "Doctor" } (part(&overview.diagnosis, |diagnosis| findings(diagnosis, &overview.leases))) }
            @if !overview.doubts.is_empty() { section #doubts { h2 { "Commits in doubt" } (doubts(&overview.doubts)) } }
            div.pair {
                section #shards { h2 { "Shards" } (shards(overview)) }
                section #jobs { h2 { "Balancer and jobs" } (part(&overview.status, |status| jobs(status.doc()))) }
            }
            section #collection {
                form.tabs {
                    @if is_paused { input type="hidden" name="paused"; }
                    @for own in &overview.collections { button.chosen[Some(own.as_str()) == name] name="ns" value=(own) { (own) } }
                }
                @match &overview.chosen {
                    Some(chosen) => (collection(overview, chosen)),
                    None => p.dim { "No collection is sharded, and none has had traffic in the last 10 minutes." },
                }
            }
        }
    } };
    page.into_string()
}

fn part<T>(read: &Result<T>, show: impl FnOnce(&T) -> Markup) -> Markup {
    read.as_ref().map_or_else(|error| unknown(&error.to_string()), show)
}

fn unknown(cause: &str) -> Markup {
    html! { p.bad { "Not known just now: " (cause) } }
}

/// `leases` are read last, and so can show an outage that began after the diagnosis.
fn findings(diagnosis: &Diagnosis, leases: &[bool]) -> Markup {
    html! {
        @if diagnosis.findings.is_empty() {
            @if leases.contains(&false) { p.bad { "A shard has just gone out of reach. Reload for the cause." } }
            @else { p.good { "All clear." } }
        }
        @for finding in &diagnosis.findings {
            article {
                p { span.tag { (finding.kind) } " " @if let Some(ns) = &finding.ns { b { (ns) } ": " } (prose(&finding.problem)) }
                p.dim { (prose(&finding.evidence)) }
                p { (prose(&finding.cure)) }
            }
        }
        @if !diagnosis.unchecked.is_empty() {
            details.dim { summary { "Not judged: " (diagnosis.unchecked.len()) } @for note in &diagnosis.unchecked { p { (note) } } }
        }
    }
}

/// Renders text, with the parts between backticks set as code.
fn prose(text: &str) -> Markup {
    html! { @for (at, part) in text.split('`').enumerate() { @if at % 2 == 1 { code { (part) } } @else { (part) } } }
}

fn doubts(doubts: &[InDoubt]) -> Markup {
    html! { table {
        tr { th { "Shard" } th.n { "Commits" } th { "Collections" } th.n { "For" } th { "Deciding shard" } th { "Waits for" } }
        @for own in doubts {
            tr {
                td { (own.shard) }
                td.n { (own.commits()) }
                td { (own.collections()) }
                td.n { (own.age.as_secs()) " s" }
                td { (own.decider) }
                td.bad { (own.waits_for.as_deref().unwrap_or_default()) }
            }
        }
    } }
}

fn shards(overview: &Overview) -> Markup {
    let status = overview.status.as_ref().map_or(Doc::EMPTY, DocBuf::doc);
    html! { table {
        tr { th { "Shard" } th { "State" } th.n { "Chunks" } th.n { "Sharded data" } th { "Zones" } th { "Members" } }
        @for (shard, is_leased) in overview.table.shards().iter().zip(&overview.leases) {
            @let parts = status.array("collections").docs().flat_map(|own| own.array("shards").docs()).filter(|part| part.str("shard") == Some(&shard.name));
            @let sum = |field| parts.clone().map(|part| part.int(field).map(i64::unsigned_abs)).sum::<Option<u64>>().filter(|_| !status.is_empty());
            @let state = status.array("shards").docs().find(|own| own.str("name") == Some(&shard.name)).unwrap_or(Doc::EMPTY);
            tr {
                td { i.dot.(colour(shard.number)) {} (shard.name) }
                td {
                    @if *is_leased { span.good { "up" } } @else { span.bad { "down" } }
                    @if shard.draining { ", draining" }
                    @if let Some(lag @ 3..) = state.int("lagSeconds") { ", " (lag) " s of lag" }
                    @if state.has("clockProblem") { ", " span.bad { "clock ahead" } }
                }
                td.n { @if let Some(chunks) = sum("chunks") { (HumanCount(chunks)) } }
                td.n { @if let Some(bytes) = sum("bytes") { (HumanBytes(bytes)) } }
                td { (shard.tags.join(", ")) }
                td.dim { (shard.host.split_once('/').map_or("", |(_, members)| members).replace(',', ", ")) }
            }
        }
    } }
}

fn jobs(status: Doc) -> Markup {
    if let Some(problem) = status.str("catalogProblem") {
        return unknown(problem);
    }
    let (balancer, jobs) = (status.doc("balancer").unwrap_or(Doc::EMPTY), status.array("jobs"));
    let bytes = |doc: Doc, field| doc.int(field).map(i64::unsigned_abs);
    html! {
        p {
            "The balancer is "
            @if !balancer.flag("on") { "stopped" } @else if !balancer.flag("inWindow") { "waiting for its window" } @else if balancer.flag("working") { "at work" } @else { "idle" }
            ". " span.dim { "Chunk size " (HumanBytes(bytes(balancer, "chunkBytes").unwrap_or(0))) @if let Some(window) = balancer.str("window") { ", window " (window) } "." }
        }
        @if jobs.is_empty() { p.dim { "No job is running." } }
        @for job in jobs.docs() {
            @let (copied, total, command) = (bytes(job, "bytesCopied").unwrap_or(0), bytes(job, "approxBytesToCopy"), job.doc("command").unwrap_or(Doc::EMPTY));
            div.job {
                p {
                    (job.str("desc").unwrap_or_default()) " " b { (job.str("ns").unwrap_or_default()) }
                    @if let Some(from) = command.str("fromShard") { " from " (from) }
                    @if let Some(to) = command.str("toShard").or(command.str("to")) { " to " (to) }
                }
                progress value=[total.map(|_| copied)] max=[total] {}
                span.dim { " " (job.str("step").unwrap_or_default()) ", " (HumanBytes(copied)) @if let Some(total) = total { " of " (HumanBytes(total)) } }
            }
        }
    }
}

fn collection(overview: &Overview, chosen: &Chosen) -> Markup {
    html! {
        @match &chosen.collection {
            Some(collection) => {
                h2 { "Chunks " span.dim {
                    (HumanCount(collection.chunks.count() as u64)) " by " code { (shell::pattern(&chosen.pattern)) }
                    @if collection.record.balance_by_load { ", balanced by load" }
                } }
                div.wide { (chunk_map(&overview.table, collection)) }
            }
            None => p { "It isn't sharded, so its heat is shown by " code { "_id" } ". " code { "shardgate advise " (shell::argument(chosen.namespace.as_str())) } " proposes keys." },
        }
        h2 { "Heat " span.dim { "by key and time; the rows hold about equally many documents" } }
        (part(&chosen.traffic, |traffic| html! {
            @if traffic.samples.is_empty() { p.dim { "No traffic in the last 10 minutes." } } @else {
                div.wide { (heat_map(&overview.table, chosen, traffic)) }
                h2 { "Top query shapes " span.dim { "of the last 10 minutes, on all proxies" } }
                (shapes(traffic))
            }
        }))
    }
}

fn shapes(traffic: &Traffic) -> Markup {
    let total = weight_of(&traffic.samples);
    html! { table #shapes {
        tr { th { "Shape" } th.n { "Share" } th.n { "Per second" } th.n { "Shards each" } }
        @for own in by_shape(&traffic.samples).iter().take(SHAPES_SHOWN) {
            tr {
                td { code { (own.shape.text()) } }
                td.n { (percent(own.weight / total)) }
                td.n { (per_second(own.weight / traffic.seconds.max(1.0))) }
                td.n.bad[own.shards >= 1.5] { (format!("{:.1}", own.shards)) }
            }
        }
    } }
}
