//! Change streams on a collection of which only one shard is written.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bson::rawdoc;
use futures_util::future::try_join_all;
use tokio::time::{sleep, timeout};

use super::cluster::Cluster;
use super::data;
use super::wire::Connection;

const WATCHED: &str = "watched";
const DOCUMENTS: i64 = 1000;
/// The events span the 10 s after which an idle mongod writes by itself, which is what mongos waits for.
const EVENTS: usize = 20;
const EVENT_GAP: Duration = Duration::from_millis(530);
const IDLE_STREAMS: usize = 300;
const IDLE_WARM_UP: Duration = Duration::from_secs(3);
/// Each round has one of those writes.
const IDLE_ROUND: Duration = Duration::from_secs(10);
const IDLE_ROUNDS: usize = 2;
const EVENT_WAIT: Duration = Duration::from_secs(90);

/// A collection to watch.
pub struct Watched<'a> {
    cluster: &'a Cluster,
    /// Documents of the first shard.
    ids: Vec<i64>,
}

/// A stream on a connection of its own. Like a driver by default, it lets the server choose how long to wait.
struct Stream {
    connection: Connection,
    cursor: i64,
}

impl<'a> Watched<'a> {
    pub async fn new(cluster: &'a Cluster) -> Result<Self> {
        cluster.spread(WATCHED, DOCUMENTS).await?;
        let ids = cluster.pairs(WATCHED).await?.iter().take(EVENTS).map(|pair| pair[0]).collect();
        Ok(Watched { cluster, ids })
    }

    /// Gives the milliseconds from sending each of some updates until its event arrives.
    pub async fn delays(&self) -> Result<Vec<f64>> {
        let mut stream = Stream::open(self.cluster).await?;
        let mut writer = Connection::open(&self.cluster.address).await?;
        let writing = async {
            let mut sent = Vec::new();
            for id in &self.ids {
                sleep(EVENT_GAP).await;
                sent.push(Instant::now());
                data::update(&mut writer, WATCHED, *id).await?;
            }
            Ok(sent)
        };
        let (sent, arrived) = tokio::try_join!(writing, stream.receive(&self.ids))?;
        stream.close().await?;
        Ok(arrived.iter().zip(sent).map(|(arrived, sent)| (*arrived - sent).as_secs_f64() * 1e3).collect())
    }

    /// Gives, for each round, the shards' milliseconds of CPU a second while many streams wait.
    pub async fn idle_costs(&self) -> Result<Vec<f64>> {
        let mut streams = Vec::new();
        for _ in 0..IDLE_STREAMS {
            streams.push(Stream::open(self.cluster).await?);
        }
        let measuring = async {
            sleep(IDLE_WARM_UP).await;
            let mut costs = Vec::new();
            for _ in 0..IDLE_ROUNDS {
                let (before, began) = (self.cluster.shards_cpu_time()?, Instant::now());
                sleep(IDLE_ROUND).await;
                costs
                    .push((self.cluster.shards_cpu_time()? - before).div_duration_f64(began.elapsed()) * 1e3);
            }
            // A stream that has stopped listening would cost nothing, so each must get this event.
            data::update(&mut Connection::open(&self.cluster.address).await?, WATCHED, self.ids[0]).await?;
            Ok(costs)
        };
        let waiting = try_join_all(streams.iter_mut().map(|stream| stream.receive(&self.ids[..1])));
        let (costs, _) = tokio::try_join!(measuring, waiting)?;
        try_join_all(streams.into_iter().map(Stream::close)).await?;
        Ok(costs)
    }
}

impl Stream {
    async fn open(cluster: &Cluster) -> Result<Self> {
        let mut connection = Connection::open(&cluster.address).await?;
        let watch = rawdoc! { "aggregate": WATCHED, "pipeline": [{ "$changeStream": {} }], "cursor": {} };
        let cursor = connection.read(watch).await?.get_document("cursor")?.get_i64("id")?;
        Ok(Stream { connection, cursor })
    }

    /// Fails unless the next events are those of these documents. Gives the time at which each arrived.
    async fn receive(&mut self, ids: &[i64]) -> Result<Vec<Instant>> {
        let receiving = async {
            let mut arrived = Vec::new();
            while arrived.len() < ids.len() {
                let reply =
                    self.connection.read(rawdoc! { "getMore": self.cursor, "collection": WATCHED }).await?;
                for event in reply.get_document("cursor")?.get_array("nextBatch")? {
                    let event = event?.as_document().context("an event isn't a document")?;
                    let id = event.get_document("documentKey")?.get_i64("_id")?;
                    ensure!(ids.get(arrived.len()) == Some(&id), "an unexpected event: {event:?}");
                    arrived.push(Instant::now());
                }
            }
            Ok(arrived)
        };
        timeout(EVENT_WAIT, receiving).await.context("an event never came")?
    }

    async fn close(mut self) -> Result<()> {
        self.connection.read(rawdoc! { "killCursors": WATCHED, "cursors": [self.cursor] }).await.map(drop)
    }
}
