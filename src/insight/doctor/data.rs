//! Faults that show in the documents' keys.

use super::{Examined, Finding};
use crate::cluster::traffic::percent;
use crate::core::error::{Error, Result};
use crate::core::shell;
use crate::insight::sampling::documents::Source;
use crate::insight::sampling::histogram::{DOCUMENTS_MIN, KeyHistogram, MISSING_MAX};

const DOCUMENTS: usize = 1000;

pub async fn check(examined: &Examined<'_>, source: &Source<'_>) -> Result<Vec<Finding>> {
    let (pattern, mut findings) = (&examined.collection.pattern, Vec::from_iter(jumbo_chunks(examined)));
    let sample = source.sample(DOCUMENTS, Some(pattern.projection().doc())).await?;
    if sample.len() < DOCUMENTS_MIN {
        return Ok(findings);
    }
    let (histogram, key) = (KeyHistogram::of(pattern, &sample, source.size().documents), examined.key());
    let sampled = format!("{} sampled documents", sample.len());
    let refine = format!(
        "Add a field with many values to the key, by refineCollectionShardKey, or reshard. {}",
        examined.advise()
    );
    if histogram.missing >= MISSING_MAX {
        findings.push(examined.finding(
            "null-keys",
            format!("Many documents lack the key {key}, and pile up under null."),
            format!(
                "{} is null or missing in {} of {sampled}.",
                pattern.fields()[0].path,
                percent(histogram.missing)
            ),
            format!("Reshard by a field that all of them have. {}", examined.advise()),
        ));
    }
    if histogram.has_too_few_values(examined.shards) {
        let problem = format!("The key {key} has too few values to be spread evenly.");
        findings.push(examined.finding(
            "few-values",
            problem,
            format!("{sampled} have {} values between them.", histogram.values_in_sample),
            refine,
        ));
    } else if let Some(huge) = histogram.huge_value(examined.shards) {
        // The value is shown as in a chunk's bound, hashed if the key is, since the user may have no right to
        // see more.
        let value = examined
            .show(&pattern.key_from_values(&Vec::from_iter(huge.key.values())).map_err(Error::internal)?);
        let problem = "One value of the key has much of the data, and no split can divide it.";
        findings.push(examined.finding(
            "huge-value",
            problem,
            format!("{value} is in {} of {sampled}.", percent(huge.share)),
            refine,
        ));
    }
    Ok(findings)
}

fn jumbo_chunks(examined: &Examined) -> Option<Finding> {
    let mut jumbos = examined.collection.chunks.all().filter(|chunk| chunk.marks.is_jumbo);
    let (count, first) = (jumbos.clone().count(), jumbos.next()?);
    let (start, shard) =
        (shell::key(&examined.collection.pattern, &first.range.min), examined.table.shard_name(first.shard));
    Some(examined.finding(
        "jumbo-chunks",
        "Some chunks have outgrown the chunk size with a single key value, so they neither split nor move.",
        format!(
            "{count} of {} are marked jumbo; the first starts at {start}, on {shard}.",
            examined.collection.chunks.count()
        ),
        format!(
            "Add a field with many values to the key, by refineCollectionShardKey. {}",
            examined.advise()
        ),
    ))
}
