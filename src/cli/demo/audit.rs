//! Compares what the writers were told with what the shards hold, read without the proxy.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use bson::{Document, doc};
use comfy_table::presets::UTF8_FULL_CONDENSED;
use comfy_table::{CellAlignment, Table};
use futures_util::TryStreamExt;
use indicatif::HumanCount;
use mongodb::{Client, Collection};
use shardgate::dev::ReplicaSet;

use super::writers::{LOADED, Ledger};
use super::{COLLECTION, Chunk, DATABASE};

pub struct Audit {
    shards: Vec<Shard>,
    counted_by_proxy: u64,
    ledger: Ledger,
}

struct Shard {
    name: String,
    chunks: usize,
    readings: Vec<Stored>,
}

#[derive(Clone, Copy, serde::Deserialize)]
struct Stored {
    #[serde(rename = "_id")]
    id: i64,
    revision: i64,
}

impl Audit {
    pub(super) async fn take(
        sets: &[ReplicaSet],
        chunks: &[Chunk],
        through_proxy: &Collection<Document>,
        ledger: Ledger,
    ) -> Result<Self> {
        let mut shards = Vec::new();
        for set in sets {
            shards.push(Shard {
                name: set.name().to_owned(),
                chunks: chunks.iter().filter(|chunk| chunk.shard == set.name()).count(),
                readings: stored(set).await.with_context(|| format!("can't read {}", set.name()))?,
            });
        }
        Ok(Self { shards, counted_by_proxy: through_proxy.count_documents(doc! {}).await?, ledger })
    }

    /// Checks each reading, because in totals a lost write and a doubled one would cancel out.
    pub fn verdict(&self) -> Result<()> {
        let mut unseen = self.ledger.revisions.clone();
        for Stored { id, revision } in self.found() {
            let Some(acknowledged) = unseen.remove(&id) else {
                bail!("reading {id} is stored more often than it was written");
            };
            ensure!(
                revision == acknowledged,
                "reading {id} shows {revision} updates of {acknowledged} acknowledged"
            );
        }
        if let Some(id) = unseen.keys().min() {
            bail!("acknowledged readings are missing: {} in all, the first being {id}", unseen.len());
        }
        let (counted, stored) = (self.counted_by_proxy, self.found().count() as u64);
        ensure!(counted == stored, "the proxy counts {counted} readings, but the shards hold {stored}");
        Ok(())
    }

    fn found(&self) -> impl Iterator<Item = Stored> {
        self.shards.iter().flat_map(|shard| &shard.readings).copied()
    }

    fn distribution(&self) -> Table {
        let total = self.found().count().max(1) as f64;
        let rows = self.shards.iter().map(|Shard { name, chunks, readings }| {
            let share = format!("{:.1}%", 100.0 * readings.len() as f64 / total);
            [name.clone(), chunks.to_string(), count(readings.len() as u64), share]
        });
        table(["Shard", "Chunks", "Documents", "Share"], rows)
    }

    fn writes(&self) -> Table {
        let acknowledged =
            totals(self.ledger.revisions.iter().map(|(&id, &revision)| Stored { id, revision }));
        let found = totals(self.found());
        let rows = ["Loaded before", "Inserts during moves", "Updates during moves"].into_iter().enumerate();
        let rows = rows.map(|(n, kind)| [kind.to_owned(), count(acknowledged[n]), count(found[n])]);
        table(["Writes", "Acknowledged", "Found"], rows)
    }
}

impl fmt::Display for Audit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.distribution(), self.writes())
    }
}

async fn stored(set: &ReplicaSet) -> Result<Vec<Stored>> {
    let readings =
        Client::with_uri_str(set.tool_uri()).await?.database(DATABASE).collection::<Stored>(COLLECTION);
    Ok(readings.find(doc! {}).projection(doc! { "revision": 1 }).await?.try_collect().await?)
}

/// How many readings were loaded, how many inserted later, and how many updates they show.
fn totals(readings: impl Iterator<Item = Stored>) -> [u64; 3] {
    readings.fold([0; 3], |[loaded, inserted, updates], Stored { id, revision }| {
        [
            loaded + u64::from(id < LOADED),
            inserted + u64::from(id >= LOADED),
            updates + revision.unsigned_abs(),
        ]
    })
}

fn count(n: u64) -> String {
    HumanCount(n).to_string()
}

fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Table {
    let mut table = Table::new();
    table.load_style(UTF8_FULL_CONDENSED.with_rounded_corners());
    table.set_header(header).add_rows(rows);
    table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Readings 1 and 2 were acknowledged, with one update each.
    fn verdict(shards: [&[(i64, i64)]; 2], counted_by_proxy: u64) -> Result<(), String> {
        let shards = shards.map(|readings| Shard {
            name: "rs".into(),
            chunks: 1,
            readings: readings.iter().map(|&(id, revision)| Stored { id, revision }).collect(),
        });
        let ledger = Ledger { revisions: [(1, 1), (2, 1)].into(), ..Ledger::default() };
        Audit { shards: shards.into(), counted_by_proxy, ledger }.verdict().map_err(|error| error.to_string())
    }

    #[test]
    fn only_an_exact_match_passes() {
        assert_eq!(verdict([&[(1, 1)], &[(2, 1)]], 2), Ok(()));
        assert!(verdict([&[(1, 1)], &[]], 1).unwrap_err().contains("missing"));
        assert!(verdict([&[(1, 1)], &[(1, 1)]], 2).unwrap_err().contains("more often"));
        assert!(verdict([&[(1, 0)], &[(2, 2)]], 2).unwrap_err().contains("0 updates of 1"));
        assert!(verdict([&[(1, 1)], &[(2, 1)]], 3).unwrap_err().contains("the proxy counts 3"));
    }
}
