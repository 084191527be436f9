//! Checks a collection's file against the manifest, and finds where to cut its keys.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;

use super::data_file::Tally;
use super::documents::Documents;
use super::manifest::Contents;
use crate::core::key::{Key, KeyPattern};

/// With so many keys, each of a few shards gets its share to within a few percent.
const SAMPLES: f64 = 4096.0;

/// Gives the keys that cut the documents into so many parts of about equal size.
pub fn verify(
    path: &Path,
    expected: Contents,
    cut: Option<(&KeyPattern, usize)>,
    progress: &ProgressBar,
) -> Result<Vec<Key>> {
    let (mut tally, mut samples) = (Tally::default(), Vec::new());
    let mut read = || {
        let mut documents = Documents::new(File::open(path)?);
        while let Some(document) = documents.next()? {
            tally.add(document);
            // A larger document is more likely to be taken, so all samples stand for equally many bytes.
            let chance = SAMPLES * document.bytes().len() as f64 / expected.bytes as f64;
            if let Some((pattern, _)) = cut.filter(|_| rand::random::<f64>() < chance)
                && document.validate().is_ok()
            {
                samples.extend(pattern.key_of(document));
            }
        }
        ensure!(tally.contents() == expected, "it differs from what the backup wrote");
        Ok(())
    };
    read().with_context(|| format!("{} is damaged or missing, so nothing was restored", path.display()))?;
    progress.inc(expected.bytes.unsigned_abs());
    samples.sort();
    let parts = cut.map_or(1, |(_, parts)| parts);
    let mut cuts =
        Vec::from_iter((1..parts).filter_map(|part| samples.get(samples.len() * part / parts).cloned()));
    cuts.dedup();
    cuts.retain(|cut| Some(cut) > samples.first() && !cut.is_max());
    Ok(cuts)
}
