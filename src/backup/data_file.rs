//! One collection's documents, while they are brought up to date.
//!
//! A changed document is *cancelled* by its `_id`, and its new version is appended. A log beside the file has a
//! digest of the `_id` for each document and each cancellation. In the end, the cancelled documents are cut out.

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::documents::{BUFFER_BYTES, Documents};
use super::folder::new_file;
use super::manifest::Contents;
use crate::core::wire::{Doc, Value, kind};

/// The most cancellations that are in memory at once, which take about 70 MB.
const CANCELLED_MAX: u64 = 1_500_000;
/// After so many more bytes, the file is written to the disk in the background, so that little is left for the end.
const SYNC_BYTES: u64 = 16 << 20;
/// This bit of a log's entry marks a cancellation.
const CANCELS: u128 = 1;

/// It keeps no file open, since a cluster may have thousands of collections.
pub struct DataFile {
    path: PathBuf,
    log: PathBuf,
    tally: Tally,
    cancelled: u64,
    unsynced_bytes: u64,
    syncing: Option<JoinHandle<io::Result<()>>>,
}

/// Sums up the documents of a file.
#[derive(Default)]
pub struct Tally {
    documents: i64,
    bytes: i64,
    hash: Xxh3,
}

impl Tally {
    pub fn add(&mut self, document: Doc) {
        self.documents += 1;
        self.bytes += document.bytes().len() as i64;
        self.hash.update(document.bytes());
    }

    pub fn contents(&self) -> Contents {
        Contents { documents: self.documents, bytes: self.bytes, checksum: self.hash.digest().cast_signed() }
    }
}

impl DataFile {
    pub fn create(path: PathBuf) -> io::Result<DataFile> {
        let log = path.with_extension("ids");
        new_file(&path).and(new_file(&log))?;
        Ok(DataFile { path, log, tally: Tally::default(), cancelled: 0, unsynced_bytes: 0, syncing: None })
    }

    pub fn remove(self) -> io::Result<()> {
        fs::remove_file(self.path).and(fs::remove_file(self.log))
    }

    pub fn clear(&mut self) -> io::Result<()> {
        (self.tally, self.cancelled) = Default::default();
        File::create(&self.path).and(File::create(&self.log)).map(drop)
    }

    /// Returns how many bytes were added.
    pub fn append<'d>(&mut self, documents: impl Iterator<Item = Doc<'d>>) -> io::Result<u64> {
        let (mut file, mut log, before) = (appending(&self.path)?, appending(&self.log)?, self.tally.bytes);
        for document in documents {
            self.tally.add(document);
            file.write_all(document.bytes())?;
            log.write_all(&digest(document.get("_id").unwrap_or(Value::NULL)).to_le_bytes())?;
        }
        let (file, added) = (file.into_inner()?, (self.tally.bytes - before).unsigned_abs());
        self.unsynced_bytes += added;
        if self.unsynced_bytes >= SYNC_BYTES && self.syncing.as_ref().is_none_or(JoinHandle::is_finished) {
            self.await_sync()?;
            (self.syncing, self.unsynced_bytes) =
                (Some(thread::Builder::new().spawn(move || file.sync_data())?), 0);
        }
        log.flush().and(Ok(added))
    }

    /// The system reports a failed write only once, so the last sync can't stand for this one.
    fn await_sync(&mut self) -> io::Result<()> {
        let Some(syncing) = self.syncing.take() else { return Ok(()) };
        syncing.join().map_err(|_| io::Error::other("the thread that writes it to the disk has failed"))?
    }

    /// Cancels the documents with these digests that have been appended so far.
    pub fn cancel(&mut self, digests: impl Iterator<Item = u128>) -> io::Result<()> {
        let mut log = appending(&self.log)?;
        for digest in digests {
            self.cancelled += 1;
            log.write_all(&(digest | CANCELS).to_le_bytes())?;
        }
        log.flush()
    }

    /// Cuts out the cancelled documents, and returns once the file is on the disk.
    pub fn finish(self) -> io::Result<Contents> {
        self.finish_within(CANCELLED_MAX)
    }

    fn finish_within(mut self, cancelled_max: u64) -> io::Result<Contents> {
        self.await_sync()?;
        let file = OpenOptions::new().write(true).open(&self.path)?;
        if self.cancelled > 0 {
            let dead = self.dead(self.cancelled.div_ceil(cancelled_max))?;
            // The writer never overtakes the reader, so the file needs no second copy.
            let (mut old, mut new) =
                (Documents::new(File::open(&self.path)?), BufWriter::with_capacity(BUFFER_BYTES, &file));
            let mut place = 0;
            self.tally = Tally::default();
            while let Some(document) = old.next()? {
                if dead[place / 8] & (1 << (place % 8)) == 0 {
                    self.tally.add(document);
                    new.write_all(document.bytes())?;
                }
                place += 1;
            }
            new.flush()?;
            file.set_len(self.tally.bytes.unsigned_abs())?;
        }
        file.sync_all().and(fs::remove_file(&self.log)).and(Ok(self.tally.contents()))
    }

    /// A bit for each document, which is set if it was cancelled. The digests are taken in so many parts.
    fn dead(&self, parts: u64) -> io::Result<Vec<u8>> {
        let mut dead = vec![0; self.tally.documents as usize / 8 + 1];
        for part in 0..parts {
            let mut last = HashMap::new();
            self.read_log(|entry, place| {
                if entry & CANCELS != 0 && (entry >> 64) as u64 % parts == part {
                    last.insert((entry & !CANCELS).to_le_bytes(), place);
                }
            })?;
            self.read_log(|entry, place| {
                if last.get(&entry.to_le_bytes()).is_some_and(|cancelled| place < *cancelled) {
                    dead[place / 8] |= 1 << (place % 8);
                }
            })?;
        }
        Ok(dead)
    }

    /// Gives each entry, with the number of documents before it.
    fn read_log(&self, mut visit: impl FnMut(u128, usize)) -> io::Result<()> {
        let (mut log, mut entry, mut place) =
            (BufReader::with_capacity(BUFFER_BYTES, File::open(&self.log)?), [0; 16], 0);
        while !log.fill_buf()?.is_empty() {
            log.read_exact(&mut entry)?;
            let entry = u128::from_le_bytes(entry);
            visit(entry, place);
            place += usize::from(entry & CANCELS == 0);
        }
        Ok(())
    }
}

fn appending(path: &PathBuf) -> io::Result<BufWriter<File>> {
    Ok(BufWriter::with_capacity(BUFFER_BYTES / 4, OpenOptions::new().append(true).open(path)?))
}

/// Whole numbers have one digest whatever their type, since a replacement may change that.
pub fn digest(id: Value) -> u128 {
    let digest = match (id.as_int(), id.as_doc()) {
        (Some(number), _) => xxh3_128(&number.to_le_bytes()).wrapping_add(u128::from(kind::INT64) << 8),
        (_, Some(fields)) => {
            let mut all = Xxh3::new();
            for field in fields {
                all.update(field.name);
                all.update(&digest(field.value).to_le_bytes());
            }
            all.digest128()
        }
        _ => xxh3_128(id.bytes).wrapping_add(u128::from(id.kind) << 8),
    };
    digest & !CANCELS
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::core::wire::ValueBuf;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() })]

        #[test]
        fn the_last_version_of_each_document_remains(
            changes in prop::collection::vec((0..30, prop::option::of(0usize..100_000)), 0..60),
            cancelled_max in 1u64..50,
        ) {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("c.bson");
            let (mut file, mut expected) = (DataFile::create(path.clone()).unwrap(), BTreeMap::new());
            for (id, size) in changes {
                file.cancel([digest(ValueBuf::new(f64::from(id)).value())].into_iter()).unwrap();
                expected.remove(&i64::from(id));
                if let Some(document) = size.map(|size| raw! { "_id" => id, "pad" => "x".repeat(size) }) {
                    file.append([document.doc()].into_iter()).unwrap();
                    expected.insert(i64::from(id), document);
                }
            }
            let contents = file.finish_within(cancelled_max).unwrap();
            let (mut documents, mut tally) = (Documents::new(File::open(path).unwrap()), Tally::default());
            while let Some(document) = documents.next().unwrap() {
                tally.add(document);
                prop_assert!(expected.remove(&document.int("_id").unwrap()) == Some(document.to_buf()));
            }
            prop_assert!(expected.is_empty());
            prop_assert_eq!(contents, tally.contents());
        }
    }
}
