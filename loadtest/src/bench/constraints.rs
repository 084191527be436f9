//! What the constraints across shards add to a write.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bson::oid::ObjectId;
use bson::{RawBson, doc, rawdoc};

use super::cluster::Cluster;
use super::data::{self, DATABASE};
use super::figures::{markdown, median, rounded};
use super::wire::Connection;

const SHARDS: [usize; 2] = [3, 20];
const BATCHES: [i64; 2] = [1, 100];
const LENGTH: Duration = Duration::from_secs(5);

/// Each has a collection with the constraint and one without, which have the same indexes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Constraint {
    UniqueIndex,
    StringId,
    NewObjectId,
}

pub async fn run(program: &Path) -> Result<()> {
    let mut rows = Vec::new();
    for shards in SHARDS {
        let cluster = Cluster::shardgate(program, shards).await?;
        let mut connection = Connection::open(&cluster.address).await?;
        let mut row = |what: String, [without, with]: [f64; 2]| {
            rows.push([shards.to_string(), what, rounded(without), rounded(with), rounded(with / without)]);
        };
        for constraint in [Constraint::UniqueIndex, Constraint::StringId, Constraint::NewObjectId] {
            let (names, mut stored) = (constraint.create(&cluster).await?, 0);
            let make = |at: i64| {
                let id: RawBson = if constraint == Constraint::StringId {
                    format!("id{at}").into()
                } else {
                    ObjectId::new().into()
                };
                rawdoc! { "_id": id, "k": at, "mail": format!("user{at}@example.com"), "n": 0, "text": "x".repeat(200) }
            };
            for batch in BATCHES {
                let insert = async |name: &str, turn: i64| {
                    let first = stored + turn * batch;
                    data::insert_with(&mut connection, name, first..first + batch, make, false).await
                };
                let (times, turns) = latencies(&names, insert).await?;
                stored += turns * batch;
                row(format!("{constraint:?}, insert of {batch}"), times);
            }
            let update = async |name: &str, turn: i64| {
                data::update_where(&mut connection, name, rawdoc! { "k": turn % stored }).await
            };
            let (times, turns) = latencies(&names, update).await?;
            row(format!("{constraint:?}, update of another field"), times);
            for name in &names {
                data::audit(&cluster.client, name, stored, turns.cast_unsigned()).await?;
            }
        }
    }
    println!("{}", markdown(["Shards", "Write", "Without, ms", "With, ms", "Ratio"], rows));
    Ok(())
}

impl Constraint {
    async fn create(self, cluster: &Cluster) -> Result<[String; 2]> {
        let names = ["without", "with"].map(|suffix| format!("{self:?}_{suffix}"));
        for (name, is_on) in names.iter().zip([false, true]) {
            let shard = doc! { "shardCollection": data::namespace(name), "key": { "k": "hashed" }, "uniqueIds": is_on };
            cluster.admin(shard).await?;
            let index = doc! { "key": { "mail": 1 }, "name": "mail", "unique": is_on && self == Constraint::UniqueIndex };
            cluster
                .client
                .database(DATABASE)
                .run_command(doc! { "createIndexes": name, "indexes": [index] })
                .await?;
        }
        Ok(names)
    }
}

/// The median for each collection in milliseconds, and the number of turns. The collections take turns, so that the
/// machine's speed cancels out.
async fn latencies(
    names: &[String; 2],
    mut write: impl AsyncFnMut(&str, i64) -> Result<()>,
) -> Result<([f64; 2], i64)> {
    let (mut times, mut turns, end) = ([Vec::new(), Vec::new()], 0, Instant::now() + LENGTH);
    while Instant::now() < end {
        for (name, times) in names.iter().zip(&mut times) {
            let began = Instant::now();
            write(name, turns).await?;
            times.push(began.elapsed().as_secs_f64() * 1e3);
        }
        turns += 1;
    }
    let [without, with] = times.map(|own| median(&own).context("no write was timed"));
    Ok(([without?, with?], turns))
}
