//! What a workload stores and does. Each document follows from its number, so any reply can be checked.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, bail, ensure};
use bson::{Bson, Document, doc};
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde::Deserialize;

use super::keys::Keys;

/// Counts a document's updates.
pub const COUNTER: &str = "n";
const BUILT_IN: [(&str, &str); 10] = [
    ("ycsb-a", include_str!("../../workloads/ycsb-a.toml")),
    ("ycsb-b", include_str!("../../workloads/ycsb-b.toml")),
    ("ycsb-c", include_str!("../../workloads/ycsb-c.toml")),
    ("ycsb-d", include_str!("../../workloads/ycsb-d.toml")),
    ("ycsb-e", include_str!("../../workloads/ycsb-e.toml")),
    ("ycsb-f", include_str!("../../workloads/ycsb-f.toml")),
    ("readings", include_str!("../../workloads/readings.toml")),
    ("orders", include_str!("../../workloads/orders.toml")),
    ("top-k", include_str!("../../workloads/top-k.toml")),
    ("group", include_str!("../../workloads/group.toml")),
];
const TEXT_BYTES_MAX: usize = 1 << 20;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    /// The shard key, unless `--key` gives others.
    pub key: Option<String>,
    #[serde(default)]
    pub keys: Keys,
    #[serde(default)]
    fields: BTreeMap<String, Field>,
    pub operations: Vec<Operation>,
    #[serde(skip)]
    pub seed: u64,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case", deny_unknown_fields)]
enum Field {
    Uniform {
        values: u64,
    },
    /// The value 0 has this share of the documents.
    Skewed {
        values: u64,
        share: f64,
    },
    Rising {},
    Text {
        bytes: usize,
    },
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Operation {
    pub kind: Kind,
    #[serde(default = "one")]
    pub weight: u32,
    /// The fields that its filter names, or that it groups by.
    #[serde(default)]
    pub by: Vec<String>,
    pub sort: Option<String>,
    #[serde(default = "one")]
    pub limit: u32,
    #[serde(default = "one")]
    pub batch: u32,
    #[serde(default)]
    pub unordered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Read,
    Update,
    ReadUpdate,
    Insert,
    Scan,
    Top,
    Group,
}

impl Workload {
    /// By the name of a built-in one, or from a file.
    pub fn load(name: &str) -> Result<Workload> {
        if let Some((_, text)) = BUILT_IN.iter().find(|(own, _)| *own == name) {
            return Workload::parse(text);
        }
        let names = BUILT_IN.map(|(name, _)| name).join(", ");
        let text = fs::read_to_string(name)
            .with_context(|| format!("{name} is no readable file, and not one of {names}"))?;
        Workload::parse(&text).context(name.to_owned())
    }

    fn parse(text: &str) -> Result<Workload> {
        let workload: Workload = toml::from_str(text)?;
        for (name, field) in &workload.fields {
            let is_free = !["", "_id", COUNTER].contains(&name.as_str()) && !name.contains(['.', '$', '\0']);
            ensure!(
                is_free,
                "a field can't be named {name:?}: _id and {COUNTER} are taken, and a name has no . or $"
            );
            match *field {
                Field::Uniform { values: 0 } | Field::Skewed { values: 0 | 1, .. } => {
                    bail!("{name} needs more values")
                }
                Field::Skewed { share, .. } if !(0.0..=1.0).contains(&share) => {
                    bail!("the share of {name} must be from 0 to 1")
                }
                Field::Text { bytes } if bytes > TEXT_BYTES_MAX => {
                    bail!("{name} can have up to {TEXT_BYTES_MAX} bytes")
                }
                _ => {}
            }
        }
        ensure!(
            workload.operations.iter().any(|own| own.weight > 0),
            "it needs an operation with a weight above 0"
        );
        for (number, operation) in (1..).zip(&workload.operations) {
            workload.check(operation).with_context(|| format!("operation {number}"))?;
        }
        Ok(workload)
    }

    fn check(&self, operation: &Operation) -> Result<()> {
        let Operation { kind, by, sort, limit, batch, unordered, .. } = operation;
        for name in by.iter().chain(sort) {
            let is_number = self.fields.get(name).is_some_and(|field| !matches!(field, Field::Text { .. }));
            ensure!(is_number, "{name:?} must be one of [fields], and not a text");
        }
        ensure!(
            (1..=10_000).contains(limit) && (1..=10_000).contains(batch),
            "limit and batch are from 1 to 10,000"
        );
        ensure!(sort.is_some() == (*kind == Kind::Top), "a top needs sort, and nothing else takes it");
        ensure!(*limit == 1 || matches!(kind, Kind::Top | Kind::Scan), "only a top or a scan takes limit");
        ensure!(
            (*batch == 1 && !unordered) || *kind == Kind::Insert,
            "only an insert takes batch and unordered"
        );
        ensure!(
            by.is_empty() || !matches!(kind, Kind::Insert | Kind::Scan),
            "an insert or a scan takes no by"
        );
        ensure!(by.len() == 1 || *kind != Kind::Group, "a group needs one field in by");
        Ok(())
    }

    pub fn has_field(&self, name: &str) -> bool {
        name == "_id" || self.fields.contains_key(name)
    }

    /// As it is inserted.
    pub fn document(&self, id: i64) -> Document {
        let mut document = doc! { "_id": id, COUNTER: 0_i64 };
        document.extend(self.fields.keys().map(|name| (name.clone(), self.value(name, id))));
        document
    }

    pub fn value(&self, name: &str, id: i64) -> Bson {
        let salt = name.bytes().fold(self.seed, |salt, byte| salt.wrapping_mul(31).wrapping_add(byte.into()));
        let mut random = SmallRng::seed_from_u64(salt.rotate_left(32) ^ id.cast_unsigned());
        match self.fields.get(name) {
            None | Some(Field::Rising {}) => id.into(),
            Some(Field::Uniform { values }) => random.random_range(0..*values).cast_signed().into(),
            Some(Field::Skewed { share, .. }) if random.random_bool(*share) => 0_i64.into(),
            Some(Field::Skewed { values, .. }) => random.random_range(1..*values).cast_signed().into(),
            Some(Field::Text { bytes }) => Alphanumeric.sample_string(&mut random, *bytes).into(),
        }
    }

    /// Of a field that isn't a text.
    pub fn number(&self, name: &str, id: i64) -> i64 {
        self.value(name, id).as_i64().unwrap_or_default()
    }
}

impl Operation {
    pub fn name(&self) -> String {
        let kind = match self.kind {
            Kind::Read => "read".to_owned(),
            Kind::Update => "update".to_owned(),
            Kind::ReadUpdate => "read and update".to_owned(),
            Kind::Insert => format!("insert {}", self.batch),
            Kind::Scan => format!("scan up to {}", self.limit),
            Kind::Top => format!("top {}", self.limit),
            Kind::Group => "group".to_owned(),
        };
        if self.by.is_empty() { kind } else { format!("{kind} by {}", self.by.join(", ")) }
    }
}

fn one() -> u32 {
    1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_workload_has_documents_of_about_250_bytes() {
        for (name, _) in BUILT_IN {
            let size = Workload::load(name).unwrap().document(7).to_vec().unwrap().len();
            assert!((245..=255).contains(&size), "{name}: {size}");
        }
    }

    #[test]
    fn the_huge_tenant_has_its_share_and_a_seed_changes_the_values() {
        let mut orders = Workload::load("orders").unwrap();
        let huge = (0..10_000).filter(|&id| orders.number("tenant", id) == 0).count();
        assert!((4800..5200).contains(&huge), "{huge}");
        let first = orders.document(1);
        assert_eq!(orders.document(1), first);
        orders.seed = 1;
        assert_ne!(orders.document(1), first);
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, expected) in [
            ("[[operations]]\nkind = 'reed'", "line 2"),
            ("[[operations]]\nkind = 'read'\nby = ['k']", "operation 1: \"k\" must be one of [fields]"),
            ("[[operations]]\nkind = 'top'", "needs sort"),
            ("[[operations]]\nkind = 'read'\nweight = 0", "a weight above 0"),
            ("[[operations]]\nkind = 'read'\nbatch = 5", "only an insert"),
            ("fields.n = { kind = 'rising' }\n[[operations]]\nkind = 'read'", "can't be named \"n\""),
            (
                "fields.a = { kind = 'skewed', values = 5, share = 50 }\n[[operations]]\nkind = 'read'",
                "from 0 to 1",
            ),
        ] {
            let error = format!("{:#}", Workload::parse(text).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }
}
