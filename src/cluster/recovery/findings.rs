//! What an inspection has found, in sentences for the operator.

use std::sync::Arc;

use super::inspection::Inspection;
use crate::core::routing::{Collection, Namespace, Table};

impl Inspection {
    pub fn findings(&self) -> Vec<String> {
        let mut findings = Vec::new();
        match (&self.mirrored, self.moved_from()) {
            (Some(mirrored), _) => findings.push(format!(
                "The catalog is rebuilt on {} from a mirror with {} shards and {} collections. The mirror has no saved \
                 documents and no changelog.",
                self.members,
                mirrored.table.shards().len(),
                mirrored.table.collections().count()
            )),
            (None, Some(old)) => findings
                .push(format!("The catalog was written on {old}, and is now on another replica set, {}.", self.members)),
            (None, None) => {}
        }
        findings.extend(
            self.in_flux
                .iter()
                .map(|scope| format!("A job was changing {scope}, and may have gone further.")),
        );
        findings.extend((!self.ahead.is_empty()).then(|| {
            format!("The catalog is from the past: a later one was seen by {}.", self.ahead.join(", "))
        }));
        for shard in &self.shards {
            let name = &shard.record.name;
            findings.extend(shard.is_unlisted.then(|| format!("The shard {name} has been added since.")));
            let replaced = self.replaced.iter().filter(|(_, on)| *on == shard.record.number);
            findings.extend(replaced.map(|(lost, _)| format!("{lost} was dropped or replaced on {name}.")));
            findings
                .extend(shard.has_moved().then(|| format!("The shard {name} is now at {}.", shard.members)));
            findings.extend(
                shard
                    .is_behind()
                    .then(|| format!("The shard {name} is from the past: {}.", shard.gate.age())),
            );
        }
        findings.extend(self.estranged().map(|shard| {
            format!("The shard {} and the catalog are from either side of a recovery.", shard.record.name)
        }));
        findings.extend(self.absent.iter().map(|address| format!("Nothing answers at {address}.")));
        findings.extend(self.losses.iter().cloned());
        findings
    }

    /// Says which old layouts a recovery would give up.
    pub fn old_layouts(&self, table: &Table) -> Vec<String> {
        let is_due = self.needs_new_id() || self.has_loss();
        let ends = |(name, old): &(&Namespace, &Arc<Collection>)| {
            is_due && table.collection(name).is_none_or(|new| !self.spares(old, new))
        };
        let sentence = |(name, old): (&Namespace, &Arc<Collection>)| {
            format!(
                "The resharding of {name} can no longer be undone. Its old layout stays on the shards as {}, since it may \
                 have the last copies of documents. Drop it there when you no longer need it.",
                old.namespace()
            )
        };
        table.old_layouts().filter(ends).map(sentence).collect()
    }
}
