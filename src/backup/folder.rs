//! A backup's folder, in mongodump's layout.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bson::Bson;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use xxhash_rust::xxh3::xxh3_128;

use super::manifest::{Entry, MANIFEST, Manifest};
use crate::core::routing::Namespace;
use crate::core::wire::{List, Value};

/// No database can have this name, so mongorestore too refuses a folder that has it.
const UNFINISHED: &str = ".unfinished";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
/// A longer name would be too long for a file with its ending. mongorestore takes a name of just this length, with
/// `SHORTENED` in it, as a sign to look for the real one in the metadata.
const STEM_MAX: usize = 238;
const STEM_KEPT: usize = 208;
const SHORTENED: &str = "%24";

/// A backup that is being written. Dropping it removes what is unfinished.
pub struct Folder {
    root: PathBuf,
    pub work: PathBuf,
    _lock: File,
}

impl Folder {
    /// The folder must be new or empty, apart from what a crashed backup has left.
    pub fn create(root: &Path) -> Result<Folder> {
        private_folder(root).with_context(|| format!("can't create {}", root.display()))?;
        let (lock, work) = (File::open(root)?, root.join(UNFINISHED));
        // Some network file systems can't lock a folder. The backup's files are still each created only once.
        let is_taken = matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock));
        ensure!(!is_taken, "another backup is being written to {}; choose another folder", root.display());
        for entry in fs::read_dir(root)? {
            ensure!(
                matches!(entry?.file_name().to_str(), Some(UNFINISHED | "lost+found")),
                "{} is not empty, and a backup overwrites nothing; choose a new folder",
                root.display()
            );
        }
        if work.exists() {
            fs::remove_dir_all(&work)?;
        }
        private_folder(&work).with_context(|| format!("can't write in {}", root.display()))?;
        Ok(Folder { root: root.to_owned(), work, _lock: lock })
    }

    /// Writes the metadata, and puts the databases in their places. The manifest comes last.
    pub fn finish(self, manifest: &Manifest) -> Result<()> {
        for entry in &manifest.collections {
            write_durably(
                &path_of(&self.work, &entry.namespace, "metadata.json"),
                metadata(entry)?.as_bytes(),
            )?;
        }
        for database in fs::read_dir(&self.work)?.collect::<io::Result<Vec<_>>>()? {
            File::open(database.path())?.sync_all()?;
            if fs::read_dir(database.path())?.next().is_some() {
                fs::rename(database.path(), self.root.join(database.file_name()))?;
            }
        }
        let (root, last) = (File::open(&self.root)?, self.work.join(MANIFEST));
        write_durably(&last, manifest.encode()?.bytes())?;
        root.sync_all()?;
        fs::rename(last, self.root.join(MANIFEST))?;
        fs::remove_dir_all(&self.work)?;
        Ok(root.sync_all()?)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // If some databases are already in their places, the sign that the backup is unfinished must stay.
        if fs::read_dir(&self.root).is_ok_and(|entries| entries.count() == 1) {
            let _ = fs::remove_dir_all(&self.work);
        }
    }
}

pub fn path_of(root: &Path, namespace: &Namespace, ending: &str) -> PathBuf {
    let mut stem = utf8_percent_encode(namespace.collection(), ESCAPED).to_string();
    if stem.len() > STEM_MAX {
        // mongorestore refuses a name with half of an escape.
        let kept = stem[STEM_KEPT - 2..STEM_KEPT].find('%').map_or(STEM_KEPT, |at| STEM_KEPT - 2 + at);
        stem = format!("{}{SHORTENED}{:032x}", &stem[..kept], xxh3_128(stem.as_bytes()));
        stem.truncate(STEM_MAX);
    }
    root.join(namespace.database()).join(format!("{stem}.{ending}"))
}

/// Only its owner can read the file, since a backup has all the data and the users' credentials. Two names that a
/// file system takes for one are an error.
pub fn new_file(path: &Path) -> io::Result<File> {
    path.parent().map_or(Ok(()), private_folder)?;
    let file = OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(path);
    file.map_err(|error| io::Error::new(error.kind(), format!("can't create {}: {error}", path.display())))
}

fn private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = new_file(path)?;
    file.write_all(bytes)?;
    file.sync_all()
}

/// Only mongorestore reads this. The manifest has the same as BSON, which no field's name can make ambiguous.
fn metadata(entry: &Entry) -> Result<String> {
    let uuid = entry.listed.doc().doc("info").and_then(|info| info.get("uuid")).and_then(Value::as_uuid);
    let metadata = raw! {
        "options" => entry.options(), "indexes" => List::from_iter(&entry.indexes),
        "uuid" => uuid.map(|uuid| hex::encode(uuid.bytes())), "collectionName" => entry.namespace.collection(),
        "type" => entry.kind(),
    };
    Ok(Bson::Document(metadata.doc().decode()?).into_canonical_extjson().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_collection_gets_a_file_of_its_own_within_its_databases_folder() {
        let name = |name: &str| path_of(Path::new("b"), &Namespace::new("db", name), "bson");
        assert_eq!(name("../a b+é"), Path::new("b/db/..%2Fa%20b%2B%C3%A9.bson"));
        let [one, other] = ["1", "2"].map(|last| name(&("é".repeat(100) + last)));
        assert_ne!(one, other);
        assert_eq!(one.file_stem().unwrap().len(), STEM_MAX);
    }
}
