//! `config.settings`, which clients write themselves. A validator keeps out what couldn't take effect.

use std::ops::RangeInclusive;
use std::time::Duration;

use bson::{RawDocumentBuf, doc};
use futures_util::TryStreamExt;

use super::{Catalog, UNLIMITED};
use crate::core::error::Result;
use crate::core::routing::records::CollectionRecord;
use crate::core::wire::{Doc, DocBuf};

pub const CHUNK_MEGABYTES: RangeInclusive<i64> = 1..=1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Balancing {
    pub is_on: bool,
    /// The first and the last minute of the day in which chunks may move.
    pub window: Option<(u32, u32)>,
    pub chunk_bytes: i64,
    pub splits: bool,
    pub merges: bool,
    pub moves_jumbo: bool,
    /// The limit on the rate of all copying together.
    pub bytes_per_second: Option<f64>,
    pub lag_max: Duration,
}

impl Catalog {
    pub async fn balancing(&self) -> Result<Balancing> {
        let found = self
            .database()
            .collection::<RawDocumentBuf>("settings")
            .find(doc! {})
            .max_time(UNLIMITED)
            .await?;
        Ok(Balancing::of(&found.map_ok(DocBuf::from).try_collect::<Vec<_>>().await?))
    }

    pub async fn set_balancer(&self, is_on: bool) -> Result<()> {
        self.durably(|| self.switch_balancer(is_on)).await
    }

    async fn switch_balancer(&self, is_on: bool) -> Result<()> {
        let settings = self.collection("settings");
        let mode = doc! { "$set": { "mode": if is_on { "full" } else { "off" }, "stopped": !is_on } };
        // Forget the time of the last round, so that the time spent stopped isn't reported as a fault.
        self.collection("balancer").update_one(doc! {}, doc! { "$unset": { "at": 1 } }).await?;
        for (id, update) in [("automerge", doc! { "$set": { "enabled": is_on } }), ("balancer", mode)] {
            settings.update_one(doc! { "_id": id }, update).upsert(true).await?;
        }
        Ok(())
    }
}

impl Balancing {
    fn of(settings: &[DocBuf]) -> Self {
        let named = |id| {
            settings.iter().map(DocBuf::doc).find(|doc| doc.str("_id") == Some(id)).unwrap_or(Doc::EMPTY)
        };
        let number = |doc: Doc, field| doc.get(field).and_then(|value| value.as_f64());
        let is_enabled = |id| !named(id).has("enabled") || named(id).flag("enabled");
        let balancer = named("balancer");
        let minute = |end| {
            let (hour, minute) = balancer.doc("activeWindow")?.str(end)?.split_once(':')?;
            Some(hour.parse::<u32>().ok()? * 60 + minute.parse::<u32>().ok()?)
        };
        let lag_seconds = number(balancer, "maxLagSeconds").unwrap_or(10.0);
        Balancing {
            is_on: !balancer.flag("stopped") && balancer.str("mode") != Some("off"),
            window: minute("start").zip(minute("stop")),
            chunk_bytes: (number(named("chunksize"), "value").unwrap_or(128.0).max(1.0) * f64::from(1 << 20))
                as i64,
            splits: is_enabled("autosplit"),
            merges: is_enabled("automerge"),
            moves_jumbo: balancer.flag("attemptToBalanceJumboChunks"),
            bytes_per_second: number(balancer, "maxBytesPerSecond").filter(|&rate| rate > 0.0),
            lag_max: Duration::try_from_secs_f64(lag_seconds).unwrap_or(Duration::MAX),
        }
    }

    pub fn chunk_bytes_of(&self, collection: &CollectionRecord) -> i64 {
        collection.max_chunk_size_bytes.unwrap_or(self.chunk_bytes)
    }

    /// Whether the window includes this minute. Both ends count, and a window may span midnight.
    pub fn is_open_at(&self, minute: u32) -> bool {
        self.window.is_none_or(|(start, stop)| match start <= stop {
            true => (start..=stop).contains(&minute),
            false => minute >= start || minute <= stop,
        })
    }
}

/// The validator of `settings`. mongod shows the `description` of the rule that a write breaks.
pub(super) fn rules() -> DocBuf {
    let flag = raw! { "bsonType" => "bool", "description" => "must be true or false" };
    let amount =
        raw! { "bsonType" => "number", "minimum" => 0, "description" => "must be a number, 0 or more" };
    let time = raw! { "bsonType" => "string", "pattern" => "^([01]?[0-9]|2[0-3]):[0-5][0-9]\\z" };
    let window = raw! {
        "bsonType" => "object", "required" => list!["start", "stop"], "properties" => raw! { "start" => &time, "stop" => &time },
        "description" => "must be like {start: '23:00', stop: '06:00'}, with two different times",
    };
    let size = raw! {
        "bsonType" => "number", "minimum" => *CHUNK_MEGABYTES.start(), "maximum" => *CHUNK_MEGABYTES.end(),
        "description" => "the chunk size must be 1 to 1024, in MB",
    };
    let fields = raw! {
        "_id" => raw! { "enum" => list!["balancer", "chunksize", "autosplit", "automerge"] },
        "value" => size, "activeWindow" => window, "mode" => raw! { "enum" => list!["full", "off"] },
        "stopped" => &flag, "enabled" => &flag, "attemptToBalanceJumboChunks" => &flag,
        "maxBytesPerSecond" => &amount, "maxLagSeconds" => &amount,
    };
    let differ =
        raw! { "$ne" => list![raw! { "$ifNull" => list!["$activeWindow.start", 0] }, "$activeWindow.stop"] };
    raw! { "$jsonSchema" => raw! { "properties" => fields }, "$expr" => differ }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::routing::fixture::json;

    #[test]
    fn a_window_may_go_over_midnight() {
        let open = |start, stop| {
            let window =
                format!(r#"{{"_id": "balancer", "activeWindow": {{"start": "{start}", "stop": "{stop}"}}}}"#);
            let settings = Balancing::of(&[json(&window)]);
            (0..24).filter(|hour| settings.is_open_at(hour * 60)).collect::<Vec<_>>()
        };
        assert_eq!(open("22:30", "2:00"), [0, 1, 2, 23]);
        assert_eq!(open("09:00", "11:59"), [9, 10, 11]);
    }
}
