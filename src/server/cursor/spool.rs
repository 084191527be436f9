//! One temporary file for the documents that all cursors have read ahead.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::core::wire::{Doc, batches};

const BLOCK_BYTES: usize = 16 * 1024;
/// A page is read again for each batch that takes from it, so that an idle cursor keeps nothing in memory.
const PAGE_BYTES: usize = 128 * 1024;

/// The temporary file. It has no name, so it goes with its last page or with the process. Its methods block.
pub struct Spool {
    file: File,
    blocks: Mutex<Blocks>,
    is_broken: AtomicBool,
}

#[derive(Default)]
struct Blocks {
    count: usize,
    free: Vec<usize>,
}

/// A run of whole documents in the file, back to back. Dropping the page frees its blocks.
pub struct Page {
    spool: Arc<Spool>,
    blocks: Vec<usize>,
    pub size: usize,
    /// The page's bytes, if they couldn't be written to the file.
    unwritten: Option<Bytes>,
}

impl Spool {
    pub fn new(file: File) -> Arc<Spool> {
        Arc::new(Spool { file, blocks: Mutex::default(), is_broken: false.into() })
    }

    /// How many more bytes the file may take. After a failed write that is 0, which bounds the pages in
    /// memory.
    pub fn room(&self, limit: usize) -> usize {
        let blocks = self.blocks.lock();
        let used = (blocks.count - blocks.free.len()) * BLOCK_BYTES;
        if self.is_broken.load(Relaxed) { 0 } else { limit.saturating_sub(used) }
    }

    /// Stores a batch. This must not fail, since the shard won't give these documents again, so a page that
    /// can't be written stays in memory.
    pub fn store(self: &Arc<Self>, batch: Doc) -> Vec<Page> {
        let documents: Vec<&[u8]> = batch.docs().map(Doc::bytes).collect();
        batches(&documents, PAGE_BYTES, |bytes| bytes.len()).map(|run| self.write(run.concat())).collect()
    }

    fn write(self: &Arc<Self>, bytes: Vec<u8>) -> Page {
        let blocks: Vec<_> = bytes.chunks(BLOCK_BYTES).map(|_| self.blocks.lock().take()).collect();
        let mut pieces = bytes.chunks(BLOCK_BYTES).zip(&blocks);
        let written = pieces.try_for_each(|(piece, &block)| self.file.write_all_at(piece, offset(block)));
        if let Err(error) = &written
            && !self.is_broken.swap(true, Relaxed)
        {
            tracing::warn!(%error, "can't write the temporary file, so moves wait for cursors; check TMPDIR");
        }
        Page {
            spool: self.clone(),
            blocks,
            size: bytes.len(),
            unwritten: written.err().map(|_| bytes.into()),
        }
    }
}

impl Blocks {
    fn take(&mut self) -> usize {
        self.free.pop().unwrap_or_else(|| {
            self.count += 1;
            self.count - 1
        })
    }
}

impl Page {
    pub fn read(&self) -> io::Result<Bytes> {
        if let Some(bytes) = &self.unwritten {
            return Ok(bytes.clone());
        }
        let mut bytes = vec![0; self.size];
        for (piece, &block) in bytes.chunks_mut(BLOCK_BYTES).zip(&self.blocks) {
            self.spool.file.read_exact_at(piece, offset(block))?;
        }
        Ok(bytes.into())
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        self.spool.blocks.lock().free.append(&mut self.blocks);
    }
}

fn offset(block: usize) -> u64 {
    block as u64 * BLOCK_BYTES as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::wire::{DocBuf, List};

    const LIMIT: usize = 10 << 20;

    /// Documents from a few bytes to several pages, and their bytes back to back.
    fn batch(letter: &str) -> (DocBuf, Vec<u8>) {
        let documents =
            [0, 300_000, 17, 70_000, 70_000, 16_384].map(|size| raw! { "v" => letter.repeat(size) });
        let bytes = documents.iter().flat_map(|document| document.bytes().to_vec()).collect();
        (documents.iter().collect::<List>().into_doc(), bytes)
    }

    fn read(pages: &[Page]) -> Vec<u8> {
        pages.iter().flat_map(|page| page.read().unwrap()).collect()
    }

    #[test]
    fn freed_blocks_are_used_again_and_spoil_no_other_page() {
        let spool = Spool::new(tempfile::tempfile().unwrap());
        let [a, b, c] = ["a", "b", "c"].map(batch);
        let (first, second) = (spool.store(a.0.doc()), spool.store(b.0.doc()));
        let (room, blocks) = (spool.room(LIMIT), spool.blocks.lock().count);
        assert!(read(&first) == a.1 && room <= LIMIT - a.1.len() - b.1.len());
        drop(first);
        let third = spool.store(c.0.doc());
        assert!(read(&second) == b.1 && read(&third) == c.1);
        assert_eq!((spool.room(LIMIT), spool.blocks.lock().count), (room, blocks));
    }

    #[test]
    fn a_file_that_takes_no_write_loses_nothing_and_has_no_room() {
        let named = tempfile::NamedTempFile::new().unwrap();
        let (spool, (documents, bytes)) = (Spool::new(File::open(named.path()).unwrap()), batch("a"));
        assert!(read(&spool.store(documents.doc())) == bytes);
        assert_eq!(spool.room(LIMIT), 0);
    }
}
