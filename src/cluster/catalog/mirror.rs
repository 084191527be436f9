//! A shard's *mirror* of the catalog, from which a lost catalog is [rebuilt](super::rebuild).
//!
//! It is a log. An entry has either all the routing, or what has changed since the entry that it names. Entries are
//! numbered by fencing tokens and never changed, so a leader that was replaced can add only old facts.

use std::collections::BTreeMap;

use bson::{RawDocumentBuf, doc};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::Xxh3;

use super::identity::IDENTITY;
use super::{Catalog, named, routing_in, union};
use crate::cluster::backend::Backend;
use crate::core::command::majority;
use crate::core::error::{Error, Result};
use crate::core::routing::OWN_DATABASE;
use crate::core::routing::records::{CATALOG_FORMAT, binary};
use crate::core::wire::{Doc, DocBuf, read_record};

pub const MIRROR: &str = "catalogMirror";
/// These change without a new routing version, and are small, so each entry has them whole.
pub(super) const WHOLE: [&str; 3] = ["settings", "profilers", "jobs"];
const PAGE_BYTES: usize = 4 << 20;
/// A log starts anew once its changes are this much larger than its first entry.
const SLACK_BYTES: usize = 256 << 10;

/// What a leader has stored on one shard.
#[derive(Default)]
pub struct Mirror {
    last: Option<i64>,
    version: i64,
    digest: u64,
    /// How many bytes of changes the log takes before it starts anew.
    room: usize,
}

/// A part of an entry.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    #[serde(rename = "_id")]
    id: String,
    format: i32,
    entry: i64,
    pages: usize,
    after: Option<i64>,
    is_partial: bool,
    version: i64,
    rows: bson::Binary,
}

pub(super) struct Entry {
    after: Option<i64>,
    pub is_partial: bool,
    pub version: i64,
    pub rows: Vec<RawDocumentBuf>,
}

impl Mirror {
    /// Adds what has changed in the catalog, and gives the routing version that the shard then has.
    pub async fn update(&mut self, catalog: &Catalog, shard: &Backend, token: i64) -> Result<i64> {
        let (after, known) = if self.room > 0 { (self.last, self.version) } else { (None, 0) };
        let all =
            ["version", "formerShards", IDENTITY, "settings", "profilers"].map(|name| union(name, doc! {}));
        let some = [
            union("jobs", doc! { "finished": null, "started": true }),
            union("junctures", doc! { "version": { "$gt": known } }),
        ];
        let (rows, is_partial) = catalog.rows_since(known, &[&all[..], &some].concat()).await?;
        let (version, mut digest) = (routing_in(&rows)?.version, Xxh3::new());
        WHOLE.iter().flat_map(|name| named(&rows, name)).for_each(|record| digest.update(record.as_bytes()));
        // A new primary's snapshot may be older than one that we have seen.
        if version < self.version || (version, digest.digest()) == (self.version, self.digest) {
            return Ok(self.version);
        }
        let bytes = Vec::from_iter(rows.iter().map(|row| row.as_bytes())).concat();
        let (format, pages) = (CATALOG_FORMAT, bytes.len().div_ceil(PAGE_BYTES));
        for (index, part) in bytes.chunks(PAGE_BYTES).enumerate() {
            let (id, rows) = (format!("{}.{index:06}", prefix(token)), binary(part.to_vec()));
            let page = Page { id, format, entry: token, pages, after, is_partial, version, rows };
            let documents = list![DocBuf::from(bson::serialize_to_raw_document_buf(&page)?)];
            let insert = raw! { "insert" => MIRROR, "documents" => documents, "writeConcern" => majority() };
            shard.run(OWN_DATABASE, insert).await?;
        }
        let room =
            if after.is_some() { self.room.saturating_sub(bytes.len()) } else { bytes.len() + SLACK_BYTES };
        *self = Mirror { last: Some(token), version, digest: digest.digest(), room };
        if after.is_none() {
            let older = raw! { "q" => raw! { "_id" => raw! { "$lt" => prefix(token) } }, "limit" => 0 };
            shard.run(OWN_DATABASE, raw! { "delete" => MIRROR, "deletes" => list![older] }).await?;
        }
        Ok(version)
    }
}

/// The ids sort as the tokens do.
fn prefix(token: i64) -> String {
    format!("{token:020}")
}

/// The entries that lead to the latest routing which the shard has whole, oldest first.
pub(super) async fn read(shard: &Backend) -> Result<Vec<Entry>> {
    let find = raw! { "find" => MIRROR, "sort" => raw! { "_id" => 1 }, "hint" => "_id_" };
    let mut pages = Vec::new();
    for stored in shard.read(OWN_DATABASE, find).await? {
        super::check_up_to(stored.doc().int("format").unwrap_or(0) as i32, CATALOG_FORMAT)?;
        pages.push(read_record::<Page>(stored.bytes())?);
    }
    let mut entries = BTreeMap::new();
    for pages in pages.chunk_by(|a, b| a.entry == b.entry) {
        let Page { entry, after, is_partial, version, .. } = pages[0];
        if pages.len() == pages[0].pages && after.is_none_or(|after| entries.contains_key(&after)) {
            let rows = split(&Vec::from_iter(pages.iter().map(|page| &page.rows.bytes[..])).concat())?;
            entries.insert(entry, Entry { after, is_partial, version, rows });
        }
    }
    let mut next =
        entries.iter().max_by_key(|(token, entry)| (entry.version, **token)).map(|(token, _)| *token);
    let mut chain = Vec::new();
    while let Some(entry) = next.and_then(|token| entries.remove(&token)) {
        next = entry.after;
        chain.push(entry);
    }
    chain.reverse();
    Ok(chain)
}

fn split(mut bytes: &[u8]) -> Result<Vec<RawDocumentBuf>> {
    let mut rows = Vec::new();
    while !bytes.is_empty() {
        let row =
            Doc::at(bytes).ok_or_else(|| Error::internal("a mirror of the catalog is damaged"))?.bytes();
        rows.push(RawDocumentBuf::from_bytes(row.to_vec())?);
        bytes = &bytes[row.len()..];
    }
    Ok(rows)
}
