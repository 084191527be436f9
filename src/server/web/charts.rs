//! The chunk map and the heat map, as SVG. Neither grows with the number of chunks.

use std::time::Duration;

use maud::{Markup, html};

use super::overview::{Chosen, HEAT_SPAN};
use crate::cluster::traffic::samples::{Traffic, ago};
use crate::core::routing::{Chunk, Collection, ShardId, Table};
use crate::core::shell;

const LEFT: f64 = 190.0;
const WIDTH: f64 = 900.0;
const COLUMNS_MAX: usize = 300;
const LANE: f64 = 24.0;
const ROW: f64 = 13.0;
const LABEL_CHARACTERS: usize = 27;
/// The time that a column covers. It is two sampling periods, so that a column doesn't flicker with their
/// edges.
const STEP: Duration = Duration::from_secs(10);
const STEPS_MIN: usize = 12;

/// The class that gives a shard its colour.
pub fn colour(shard: ShardId) -> String {
    format!("s{}", shard.0 % 8)
}

/// One lane for each shard, with the chunks in key order. Where a column has several, its shade is that shard's share of them.
pub fn chunk_map(table: &Table, collection: &Collection) -> Markup {
    let chunks: Vec<&Chunk> = collection.chunks.all().collect();
    let columns: Vec<_> = chunks.chunks(chunks.len().div_ceil(COLUMNS_MAX)).collect();
    let (width, height) = (WIDTH / columns.len() as f64, LANE * table.shards().len() as f64);
    let (gap, show) = (if width > 6.0 { 1.5 } else { 0.0 }, |key| shell::key(&collection.pattern, key));
    let is_incoming = |chunk: &Chunk, shard| {
        collection.orphaned.iter().any(|own| {
            own.record.job.is_some() && own.record.shard == shard && own.range.contains(&chunk.range.min)
        })
    };
    html! { svg #chunks viewBox={ "0 0 " (LEFT + WIDTH) " " (height + 18.0) } role="img" aria-label="The chunks of each shard, in key order" {
        @for (lane, shard) in table.shards().iter().enumerate() {
            @let (id, top) = (shard.number, LANE * lane as f64);
            text x=(LEFT - 8.0) y=(top + 15.0) text-anchor="end" { (short(&shard.name)) }
            rect.track x=(LEFT) y=(top) width=(WIDTH) height=(LANE - 4.0) {}
            @for (at, column) in columns.iter().enumerate() {
                @let (own, x) = (column.iter().filter(|chunk| chunk.shard == id), LEFT + width * at as f64);
                @let (count, is_jumbo) = (own.clone().count(), own.clone().any(|chunk| chunk.marks.is_jumbo));
                @if count > 0 {
                    rect.(colour(id)).jumbo[is_jumbo] x=(tenths(x)) y=(top) width=(tenths(width - gap + 0.05)) height=(LANE - 4.0) fill-opacity=(tenths(0.2 + 0.8 * count as f64 / column.len() as f64)) {
                        title { @if column.len() > 1 { (count) " of the " (column.len()) " chunks " } "from " (clipped(&show(&column[0].range.min))) " to " (clipped(&show(&column[column.len() - 1].range.max))) @if is_jumbo { ", jumbo" } }
                    }
                }
                @if column.iter().any(|chunk| is_incoming(chunk, id)) {
                    rect.incoming x=(tenths(x)) y=(top) width=(tenths(width.max(3.0))) height=(LANE - 4.0) { title { "A chunk is moving here" } }
                }
            }
        }
        text x=(LEFT) y=(height + 12.0) { "lowest keys" }
        text x=(LEFT + WIDTH) y=(height + 12.0) text-anchor="end" { "highest keys" }
    } }
}

/// Draws the statements per second for each key range and time step. Statements without a key go in the last
/// row.
pub fn heat_map(table: &Table, chosen: &Chosen, traffic: &Traffic) -> Markup {
    let (now, step) = (ago(Duration::ZERO).timestamp_millis(), STEP.as_millis() as i64);
    let age = |at: bson::DateTime| ((now - at.timestamp_millis()).max(0) / step) as usize;
    let oldest = traffic.samples.first().map_or(0, |first| age(first.at));
    let (steps, rows) =
        ((oldest + 1).clamp(STEPS_MIN, (HEAT_SPAN.as_secs() / STEP.as_secs()) as usize), &chosen.rows);
    let mut rates = vec![vec![0.0; steps]; rows.len() + 1];
    for sample in traffic.samples.iter().filter(|sample| age(sample.at) < steps) {
        let row =
            sample.key.as_ref().map_or(rows.len(), |key| rows[1..].partition_point(|start| start <= key));
        rates[row][steps - 1 - age(sample.at)] += sample.weight / STEP.as_secs_f64();
    }
    let most = rates.iter().flatten().fold(0.0, |most: f64, rate| most.max(*rate));
    let (width, height) = (WIDTH / steps as f64, ROW * rates.len() as f64 + 6.0);
    let owner = |row: usize| Some(chosen.collection.as_ref()?.chunks.owner(rows.get(row)?));
    let name = |row: usize| match rows.get(row) {
        Some(start) if chosen.shows_keys => clipped(&shell::key(&chosen.pattern, start)),
        Some(_) => format!("from {}% of the _ids", 100 * row / rows.len()),
        None => "no single place".to_owned(),
    };
    html! { svg #heat viewBox={ "0 0 " (LEFT + WIDTH) " " (height + 18.0) } role="img" aria-label="The load on each range of keys, over time" {
        @for (row, rates) in rates.iter().enumerate() {
            @let top = ROW * row as f64 + if row == rows.len() { 6.0 } else { 0.0 };
            @let name = name(row);
            text.small x=(LEFT - 14.0) y=(top + 10.0) text-anchor="end" { (short(&name)) title { (name) } }
            @if let Some(shard) = owner(row) { rect.(colour(shard)) x=(LEFT - 9.0) y=(top) width="6" height=(ROW - 1.0) { title { "It starts on " (table.shard_name(shard)) } } }
            rect.track x=(LEFT) y=(top) width=(WIDTH) height=(ROW - 1.0) {}
            @for (at, rate) in rates.iter().enumerate().filter(|(_, rate)| **rate > 0.0) {
                rect.heat x=(tenths(LEFT + width * at as f64)) y=(top) width=(tenths(width - 0.5)) height=(ROW - 1.0) fill-opacity=(format!("{:.2}", 0.08 + 0.92 * (rate / most).sqrt())) {
                    title { (per_second(*rate)) " a second" }
                }
            }
        }
        text x=(LEFT) y=(height + 13.0) { (tenths(steps as f64 * STEP.as_secs_f64() / 60.0)) " minutes ago" }
        text x=(LEFT + WIDTH / 2.0) y=(height + 13.0) text-anchor="middle" { "strongest: " (per_second(most)) " statements a second" }
        text x=(LEFT + WIDTH) y=(height + 13.0) text-anchor="end" { "now" }
    } }
}

pub fn per_second(rate: f64) -> String {
    format!("{rate:.0$}", usize::from(rate < 10.0))
}

fn tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

fn short(text: &str) -> String {
    cut(text, LABEL_CHARACTERS)
}

fn clipped(text: &str) -> String {
    cut(text, 200)
}

/// Shortens text by cutting out its middle, since neighbouring keys often start alike.
fn cut(text: &str, most: usize) -> String {
    let mut characters = Vec::from_iter(text.chars());
    if characters.len() > most {
        characters.splice(most / 2..characters.len() - most / 2, ['…']);
    }
    String::from_iter(characters)
}

#[cfg(test)]
mod tests {
    use bson::oid::ObjectId;

    use super::*;
    use crate::core::routing::Namespace;
    use crate::core::routing::fixture::{MemoryCatalog, json};
    use crate::core::routing::records::{Bounds, OrphanRangeRecord};

    #[test]
    fn each_chunk_of_a_moving_range_is_marked_and_no_neighbour() {
        let (mut catalog, cuts) = (MemoryCatalog::new(), [r#"{"k": 1}"#, r#"{"k": 2}"#, r#"{"k": 3}"#]);
        catalog.shard("db.c", r#"{"k": 1}"#, &cuts, |record| {
            record.orphaned.push(OrphanRangeRecord {
                id: ObjectId::new(),
                shard: ShardId(0),
                bounds: Bounds { min: json(cuts[0]), max: json(cuts[2]) },
                job: Some(ObjectId::new()),
                since: 2,
                token: Some(2),
                documents: 0,
                untouched: bson::Timestamp { time: 0, increment: 0 },
                doubted: false,
                former: None,
                left: None,
                problem: None,
            });
        });
        let map = chunk_map(&catalog.table, catalog.table.sharded(&Namespace::new("db", "c")).unwrap());
        assert_eq!(map.into_string().matches("A chunk is moving here").count(), 2);
    }
}
