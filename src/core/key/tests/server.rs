//! Compares this module's answers with a real mongod's, on seeded random input.

use std::collections::BTreeSet;
use std::time::Duration;

use bson::RawDocumentBuf;
use mongodb::error::ErrorKind;
use mongodb::{Client, Database};

use super::generate::Generator;
use super::pattern;
use crate::core::key::pattern::holds_db_pointer;
use crate::core::key::{
    Key, KeyError, KeyPattern, KeyRange, KeySet, compare, equality, hash, ownership_expr, ownership_expr_over,
};
use crate::core::wire::{Doc, DocBuf, List, Value, ValueBuf};
use crate::dev::ReplicaSet;

const DOCUMENTS: i32 = 200;

/// `KEY_TEST_ROUNDS=50` searches further, with one more seed for each round.
#[tokio::test]
async fn keys_agree_with_mongod() {
    let rounds = std::env::var("KEY_TEST_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    let set = ReplicaSet::start("rs0", 1).await.unwrap();
    let client = Client::with_uri_str(set.uri()).await.unwrap();
    for seed in 0..rounds {
        println!("seed {seed}");
        let round = async {
            let mut round = Round::load(client.database(&format!("keys{seed}")), seed).await;
            round.check_order_and_hash().await;
            round.check_index_order().await;
            round.check_projections().await;
            round.check_targeting().await;
            round.check_upserts().await;
            round.check_ownership().await;
        };
        tokio::time::timeout(Duration::from_secs(120), round).await.unwrap();
    }
}

fn patterns() -> [KeyPattern; 8] {
    [
        raw! { "k" => 1 },
        raw! { "k" => "hashed" },
        raw! { "a.b" => 1 },
        raw! { "a" => "hashed" },
        raw! { "k" => 1, "j" => 1 },
        raw! { "k" => "hashed", "a.b" => 1 },
        raw! { "a.b" => 1, "j" => "hashed", "k" => 1 },
        raw! { "a.c.0" => 1, "a.b" => "hashed" },
    ]
    .map(pattern)
}

fn collation(is_simple: bool) -> Option<DocBuf> {
    (!is_simple).then(|| raw! { "locale" => "en", "strength" => 1, "numericOrdering" => true })
}

struct Round {
    database: Database,
    generator: Generator,
    /// The collection `c`; a document's `_id` is its index.
    documents: Vec<DocBuf>,
}

impl Round {
    async fn load(database: Database, seed: u64) -> Round {
        let mut generator = Generator::new(seed);
        let documents = (0..DOCUMENTS).map(|id| generator.document(id)).collect();
        let round = Round { database, generator, documents };
        let insert = raw! { "insert" => "c", "documents" => round.documents.iter().collect::<List>() };
        assert_eq!(round.run(insert).await.unwrap().doc().int("n"), Some(DOCUMENTS.into()));
        let index = raw! { "key" => raw! { "k" => 1 }, "name" => "k" };
        round.run(raw! { "createIndexes" => "c", "indexes" => list![index] }).await.unwrap();
        round
    }

    async fn check_order_and_hash(&mut self) {
        let values = std::iter::repeat_with(|| self.generator.value(2));
        let values: Vec<_> = values.filter(|value| !holds_db_pointer(value.value())).take(200).collect();
        let each = |body| raw! { "$map" => raw! { "input" => raw! { "$literal" => values.iter().collect::<List>() }, "in" => body } };
        let row = raw! { "$let" => raw! { "vars" => raw! { "a" => "$$this" }, "in" => each(raw! { "$cmp" => list!["$$a", "$$this"] }) } };
        let answers =
            raw! { "orders" => each(row), "hashes" => each(raw! { "$toHashedIndexKey" => "$$this" }) };
        let answers = self
            .aggregate(list![raw! { "$limit" => 1 }, raw! { "$project" => answers }], true)
            .await
            .unwrap();
        let answers = answers.doc().docs().next().unwrap();
        let (orders, hashes) = (answers.array("orders"), answers.array("hashes"));
        assert_eq!(orders.iter().count(), values.len());
        for ((a, row), expected) in values.iter().zip(orders.values()).zip(hashes.values()) {
            assert_eq!(Some(hash(a.value())), expected.as_int(), "{a:?}");
            for (b, expected) in values.iter().zip(row.as_array().unwrap().values()) {
                assert_eq!(
                    Some(compare(a.value(), b.value()) as i64),
                    expected.as_int(),
                    "{a:?} against {b:?}"
                );
            }
        }
    }

    async fn check_index_order(&self) {
        let sorted = raw! { "find" => "c", "sort" => raw! { "k" => 1 }, "batchSize" => DOCUMENTS + 1 };
        let sorted = self.batch(sorted).await.unwrap();
        let values = sorted.doc().docs().filter_map(|doc| doc.get("k")).filter(|k| k.as_array().is_none());
        let values: Vec<_> = values.collect();
        assert!(values.len() > 100);
        for pair in values.windows(2) {
            assert!(compare(pair[0], pair[1]).is_le(), "{pair:?}");
        }
    }

    async fn check_projections(&self) {
        for pattern in patterns() {
            let projected = self.find(raw! {}, pattern.projection(), true).await.unwrap();
            let keys: Vec<_> = projected.doc().docs().map(|doc| pattern.key_of(doc).ok()).collect();
            assert_eq!(keys, self.keys(&pattern), "{pattern:?}");
        }
    }

    async fn check_targeting(&mut self) {
        let patterns = patterns().map(|pattern| (self.keys(&pattern), pattern));
        let mut narrowed_matches = 0;
        for turn in 0..1000 {
            let (filter, is_simple) = (self.generator.filter(&self.documents, 2), turn % 3 > 0);
            let Ok(matches) = self.matches(&filter, is_simple, turn % 2 == 0).await else { continue };
            for (keys, pattern) in &patterns {
                let set = KeySet::of_filter(filter.doc(), pattern, is_simple);
                let is_narrowed = set.intervals() != KeySet::all(pattern).intervals();
                for key in matches.iter().filter_map(|&id| keys[id].as_ref()) {
                    let fits = set.contains(key) && set.single().is_none_or(|single| single == key);
                    assert!(
                        fits,
                        "{filter:?} matches {key:?}, outside {set:?}; {pattern:?}, simple: {is_simple}"
                    );
                    narrowed_matches += usize::from(is_narrowed);
                }
            }
        }
        assert!(narrowed_matches > 500, "only {narrowed_matches} matches were put to the test");
    }

    async fn check_upserts(&mut self) {
        let filters: Vec<_> = (0..600).map(|_| self.generator.filter(&self.documents, 2)).collect();
        let upsert = |(id, filter): (usize, &DocBuf)| {
            let update = raw! { "$set" => raw! { "x" => id as i32 } };
            raw! { "q" => filter.doc().with("_id", id as i32), "u" => update, "upsert" => true }
        };
        let updates: List = filters.iter().enumerate().map(upsert).collect();
        self.run(raw! { "update" => "upserted", "updates" => updates, "ordered" => false }).await.unwrap();
        let upserted = self.batch(raw! { "find" => "upserted", "batchSize" => 1000 }).await.unwrap();
        let mut predictions = 0;
        for document in upserted.doc().docs() {
            let filter = &filters[document.int("x").unwrap() as usize];
            for path in ["k", "a", "a.b", "a.c.0"] {
                let Some(value) = equality(filter.doc(), path) else { continue };
                let pattern = pattern(raw! { path => "hashed" });
                assert_eq!(pattern.key_from_values(&[value]), pattern.key_of(document), "{filter:?}");
                predictions += 1;
            }
        }
        assert!(predictions > 50, "only {predictions} values were put to the test");
    }

    async fn check_ownership(&mut self) {
        let mut answered = 0;
        for pattern in patterns() {
            let keys = self.keys(&pattern);
            for (turn, edges) in [0, 1, 3, 25, 250].into_iter().flat_map(|n| [n; 4]).enumerate() {
                let is_simple = turn % 4 < 2;
                let ranges = self.ranges(&pattern, edges, is_simple);
                let filter = raw! { "$expr" => self.ownership(&pattern, &ranges, is_simple) };
                let owned = self.matches(&filter, is_simple, turn % 2 == 0).await.unwrap();
                for (id, key) in keys.iter().enumerate().filter_map(|(id, key)| Some((id, key.as_ref()?))) {
                    let expected = ranges.iter().any(|range| range.contains(key));
                    assert_eq!(
                        owned.contains(&id),
                        expected,
                        "{key:?} in {ranges:?}; {pattern:?}, simple: {is_simple}"
                    );
                    answered += 1;
                }
            }
        }
        assert!(answered > 10_000, "only {answered} keys were put to the test");
    }

    /// Builds the ownership expression by one of its two functions, picked at random.
    fn ownership(&mut self, pattern: &KeyPattern, ranges: &[KeyRange], is_simple: bool) -> DocBuf {
        if self.generator.below(2) == 0 {
            return ownership_expr(pattern, ranges, is_simple).unwrap();
        }
        let computed = |path: &str| raw! { "$let" => raw! { "vars" => raw! { "key" => "$$ROOT" }, "in" => format!("$$key.{path}") } };
        let values: Vec<_> =
            pattern.fields().iter().map(|field| ValueBuf::new(computed(&field.path))).collect();
        ownership_expr_over(pattern, &values, ranges, is_simple).unwrap()
    }

    /// Every other stretch between up to `edges` bounds, most of which are keys of documents.
    fn ranges(&mut self, pattern: &KeyPattern, edges: usize, is_simple: bool) -> Vec<KeyRange> {
        let KeyRange { min, max } = pattern.full_range();
        let mut bounds = BTreeSet::from([min.clone(), max]);
        for _ in 0..edges {
            let Ok(key) = pattern.key_of(self.generator.pick(&self.documents).doc()) else { continue };
            let mut bound = pattern.bound_doc(&key);
            if self.generator.below(4) == 0 {
                let field = self.generator.pick(pattern.fields());
                bound = bound.doc().with(&field.path, self.generator.pick(&[Value::MIN_KEY, Value::MAX_KEY]));
            }
            let bound = pattern.parse_bound(bound.doc()).unwrap();
            let below = [KeyRange { min: min.clone(), max: bound.clone() }];
            if !matches!(ownership_expr(pattern, &below, is_simple), Err(KeyError::CollatedBound { .. })) {
                bounds.insert(bound);
            }
        }
        let bounds: Vec<_> = bounds.into_iter().skip(self.generator.below(2)).collect();
        bounds.chunks_exact(2).map(|pair| KeyRange { min: pair[0].clone(), max: pair[1].clone() }).collect()
    }

    /// Each document's key, indexed by `_id`. It is `None` for a document that the proxy would have refused.
    fn keys(&self, pattern: &KeyPattern) -> Vec<Option<Key>> {
        self.documents.iter().map(|document| pattern.key_of(document.doc()).ok()).collect()
    }

    /// The ids that match. A `$group` takes the filter to mongod's other query engine.
    async fn matches(
        &self,
        filter: &DocBuf,
        is_simple: bool,
        groups: bool,
    ) -> Result<BTreeSet<usize>, String> {
        let found = if groups {
            let group = raw! { "$group" => raw! { "_id" => "$_id" } };
            self.aggregate(list![raw! { "$match" => filter }, group], is_simple).await?
        } else {
            self.find(filter.clone(), raw! { "_id" => 1 }, is_simple).await?
        };
        Ok(found.doc().docs().map(|doc| doc.int("_id").unwrap() as usize).collect())
    }

    async fn find(&self, filter: DocBuf, projection: DocBuf, is_simple: bool) -> Result<DocBuf, String> {
        self.batch(raw! {
            "find" => "c", "filter" => filter, "projection" => projection,
            "collation" => collation(is_simple), "batchSize" => DOCUMENTS + 1,
        })
        .await
    }

    async fn aggregate(&self, pipeline: List, is_simple: bool) -> Result<DocBuf, String> {
        self.batch(raw! {
            "aggregate" => "c", "pipeline" => pipeline,
            "collation" => collation(is_simple), "cursor" => raw! { "batchSize" => DOCUMENTS + 1 },
        })
        .await
    }

    /// A cursor command's first batch, byte for byte, or the server's refusal.
    async fn batch(&self, command: DocBuf) -> Result<DocBuf, String> {
        let command = RawDocumentBuf::from_bytes(command.bytes().to_vec()).unwrap();
        match self.database.run_raw_cursor_command(command).batch().await {
            Ok(mut batches) => {
                let batch = futures_util::StreamExt::next(&mut batches).await.unwrap().unwrap();
                Ok(Doc::at(batch.doc_slices().unwrap().as_bytes()).unwrap().to_buf())
            }
            Err(error) if matches!(*error.kind, ErrorKind::Command(_)) => Err(error.to_string()),
            Err(error) => panic!("{error}"),
        }
    }

    async fn run(&self, command: DocBuf) -> mongodb::error::Result<DocBuf> {
        let command = RawDocumentBuf::from_bytes(command.bytes().to_vec()).unwrap();
        Ok(DocBuf::try_from(&self.database.run_raw_command(command).await?).unwrap())
    }
}
