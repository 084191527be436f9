//! Faults that show in the documents' keys.

use super::{Finding, Patient};
use crate::cluster::traffic::percent;
use crate::core::error::{Error, Result};
use crate::core::shell;
use crate::insight::sampling::census::{Census, DOCUMENTS_MIN, MISSING_MAX};
use crate::insight::sampling::documents::Source;

const DOCUMENTS: usize = 1000;

pub async fn check(patient: &Patient<'_>, source: &Source<'_>) -> Result<Vec<Finding>> {
    let (pattern, mut findings) = (&patient.collection.pattern, Vec::from_iter(jumbo_chunks(patient)));
    let sample = source.sample(DOCUMENTS, Some(pattern.projection().doc())).await?;
    if sample.len() < DOCUMENTS_MIN {
        return Ok(findings);
    }
    let (census, key) = (Census::of(pattern, &sample, source.size().documents), patient.key());
    let sampled = format!("{} sampled documents", sample.len());
    let refine = format!(
        "Add a field with many values to the key, by refineCollectionShardKey, or reshard. {}",
        patient.advise()
    );
    if census.missing >= MISSING_MAX {
        findings.push(patient.finding(
            "null-keys",
            format!("Many documents lack the key {key}, and pile up under null."),
            format!(
                "{} is null or missing in {} of {sampled}.",
                pattern.fields()[0].path,
                percent(census.missing)
            ),
            format!("Reshard by a field that all of them have. {}", patient.advise()),
        ));
    }
    if census.has_too_few_values(patient.shards) {
        let problem = format!("The key {key} has too few values to be spread evenly.");
        findings.push(patient.finding(
            "few-values",
            problem,
            format!("{sampled} have {} values between them.", census.values_in_sample),
            refine,
        ));
    } else if let Some(huge) = census.huge_value(patient.shards) {
        // The doctor's reader needn't have the right to see more of a key than chunks' bounds show.
        let value = patient
            .show(&pattern.key_from_values(&Vec::from_iter(huge.key.values())).map_err(Error::internal)?);
        let problem = "One value of the key has much of the data, and no split can divide it.";
        findings.push(patient.finding(
            "huge-value",
            problem,
            format!("{value} is in {} of {sampled}.", percent(huge.share)),
            refine,
        ));
    }
    Ok(findings)
}

fn jumbo_chunks(patient: &Patient) -> Option<Finding> {
    let mut jumbos = patient.collection.chunks.all().filter(|chunk| chunk.marks.is_jumbo);
    let (count, first) = (jumbos.clone().count(), jumbos.next()?);
    let (start, shard) =
        (shell::key(&patient.collection.pattern, &first.range.min), patient.table.shard_name(first.shard));
    Some(patient.finding(
        "jumbo-chunks",
        "Some chunks have outgrown the chunk size with a single key value, so they neither split nor move.",
        format!(
            "{count} of {} are marked jumbo; the first starts at {start}, on {shard}.",
            patient.collection.chunks.count()
        ),
        format!("Add a field with many values to the key, by refineCollectionShardKey. {}", patient.advise()),
    ))
}
