//! A database to run many cases on: its collections, their keys and chunks, and its views.

use std::fmt;

use bson::{Bson, Document, RawDocumentBuf, doc};

use super::case::show;
use super::compare::Likeness;
use super::data::{ID_BASES, Palette, value_at};
use super::dice::Dice;

/// `c` is sharded, `d` mostly is, `u` and `out` aren't. `v` is a view on `c`, and `w` a view that reaches it.
pub struct Layout {
    pub database: String,
    pub primary: usize,
    pub palette: Palette,
    pub tables: Vec<Table>,
    pub views: Vec<Document>,
    /// Whether `c` has a text and a geospatial index.
    pub searchable: bool,
    pub pause: Option<Pause>,
}

pub struct Table {
    pub name: &'static str,
    pub collation: Option<Document>,
    /// Change them by [`Layout::fill`], which keeps `encoded` in step.
    pub documents: Vec<Document>,
    pub encoded: Vec<RawDocumentBuf>,
    pub indexes: Vec<Document>,
    pub key: Option<Document>,
    pub splits: Vec<Document>,
    /// The shard of each chunk, in key order.
    pub owners: Vec<usize>,
}

/// A move of one chunk of `c`, which stands still while the cases run.
#[derive(Clone, Copy, Debug)]
pub struct Pause {
    pub chunk: usize,
    pub to: usize,
    pub committed: bool,
}

pub fn collation(dice: &mut Dice) -> Document {
    dice.pick(&[
        doc! { "locale": "en", "strength": 2 },
        doc! { "locale": "en", "strength": 1 },
        doc! { "locale": "en", "numericOrdering": true },
    ])
}

impl Layout {
    pub fn new(prefix: &str, seed: u64) -> Self {
        let dice = &mut Dice::seeded(seed);
        let palette = Palette::new(dice);
        let default = dice.one_in(4).then(|| collation(dice));
        let mut tables = Vec::new();
        let shapes =
            [("c", 0, 36, true), ("d", 1, 20, !dice.one_in(4)), ("u", 2, 12, false), ("out", 0, 4, false)];
        for (name, base, size, sharded) in shapes {
            let documents: Vec<_> = (0..size).map(|at| palette.document(dice, ID_BASES[base] + at)).collect();
            let collation = default.clone().filter(|_| name == "c" || !dice.one_in(3));
            let mut table = Table {
                name,
                collation,
                encoded: encode(&documents),
                documents,
                indexes: vec![],
                key: None,
                splits: vec![],
                owners: vec![],
            };
            if sharded {
                table.shard(dice, &palette);
            }
            tables.push(table);
        }

        let searchable = dice.one_in(3);
        let indexes = &mut tables[0].indexes;
        indexes.push(doc! { "key": { "n": 1 }, "name": "by_n" });
        if dice.one_in(3) {
            indexes.push(
                doc! { "key": dice.pick(&[doc! { "g": 1, "n": -1 }, doc! { "a": 1 }]), "name": "extra" },
            );
        }
        if seed % 2 == 1 {
            indexes.push(doc! { "key": { "mail": 1 }, "name": "mail", "unique": true, "sparse": true });
        }
        if searchable {
            indexes
                .push(doc! { "key": { "t": "text" }, "name": "words", "collation": { "locale": "simple" } });
            indexes.push(doc! { "key": { "loc": "2dsphere" }, "name": "places" });
        }
        let pause = dice.one_in(3).then(|| {
            let chunk = dice.below(tables[0].owners.len());
            Pause { chunk, to: (tables[0].owners[chunk] + 1 + dice.below(2)) % 3, committed: dice.one_in(2) }
        });
        let views = views(dice, default, !palette.extremes);
        Self {
            database: format!("{prefix}_{seed}"),
            primary: dice.below(3),
            palette,
            tables,
            views,
            searchable,
            pause,
        }
    }

    /// The collection of this name. Views and unknown names give `c`, whose documents are the ones to aim at.
    pub fn table(&self, name: &str) -> &Table {
        self.tables.iter().find(|table| table.name == name).unwrap_or(&self.tables[0])
    }

    /// Gives a collection other documents, and returns those that it had.
    pub fn fill(&mut self, name: &str, documents: Vec<Document>) -> Vec<Document> {
        let table = self.tables.iter_mut().find(|table| table.name == name).unwrap();
        table.encoded = encode(&documents);
        std::mem::replace(&mut table.documents, documents)
    }
}

fn encode(documents: &[Document]) -> Vec<RawDocumentBuf> {
    documents.iter().map(|document| document.try_into().unwrap()).collect()
}

/// Each keeps `_id` unique. Some hide the shard key, or put another value under its name.
fn views(dice: &mut Dice, collation: Option<Document>, joins: bool) -> Vec<Document> {
    let join =
        |from| doc! { "$lookup": { "from": from, "localField": "r", "foreignField": "_id", "as": "setR" } };
    let v = dice.pick(
        &[
            vec![],
            vec![doc! { "$match": { "n": { "$gte": 5 } } }],
            vec![doc! { "$unset": ["k", "o"] }],
            vec![doc! { "$set": { "k": "$n", "j": "$o.q" } }],
            vec![doc! { "$sort": { "n": -1, "_id": 1 } }, doc! { "$limit": 15 }],
            vec![join("d")],
        ][..5 + usize::from(joins)],
    );
    let w = dice.pick(
        &[
            ("v", vec![doc! { "$match": { "j": { "$ne": 1 } } }]),
            ("u", vec![doc! { "$unionWith": "c" }]),
            ("u", vec![join("c")]),
        ][..2 + usize::from(joins)],
    );
    let create = |(name, (on, pipeline))| {
        let mut create = doc! { "create": name, "viewOn": on, "pipeline": pipeline };
        create.extend(collation.clone().map(|collation| ("collation".to_owned(), collation.into())));
        create
    };
    [("v", ("c", v)), ("w", w)].map(create).into()
}

impl Table {
    /// The key's fields. Cases treat an unsharded collection as if its key were `k`.
    pub fn key_fields(&self) -> Vec<&str> {
        self.key.as_ref().map_or(vec!["k"], |key| key.keys().map(String::as_str).collect())
    }

    /// A filter on the whole key of this document.
    pub fn key_of(&self, document: &Document) -> Document {
        self.key_fields().into_iter().map(|field| (field.to_owned(), value_at(document, field))).collect()
    }

    fn shard(&mut self, dice: &mut Dice, palette: &Palette) {
        let keys = [
            doc! { "k": 1 },
            doc! { "k": 1 },
            doc! { "k": "hashed" },
            doc! { "k": 1, "j": 1 },
            doc! { "k": 1, "_id": 1 },
            doc! { "j": 1, "k": "hashed" },
            doc! { "k": "hashed", "j": 1 },
            doc! { "o.p": 1 },
            doc! { "o.p": "hashed" },
            doc! { "_id": "hashed" },
            doc! { "_id": 1 },
        ];
        // Under a default collation, shards couldn't keep `_id` unique even as the key.
        let key = dice.pick(&keys[..keys.len() - 2 * usize::from(self.collation.is_some())]);
        if key != doc! { "_id": 1 } {
            self.indexes.push(doc! { "key": &key, "name": "key", "collation": { "locale": "simple" } });
        }
        for _ in 0..dice.between(2, 4) {
            let near = dice.pick(&self.documents);
            let bound = |(field, kind): (&String, &Bson)| {
                let value = match kind {
                    Bson::String(_) => Bson::Int64(i64::from(dice.between(-6, 6)) << 60),
                    _ if dice.one_in(4) => palette.value(dice, field),
                    _ => value_at(&near, field),
                };
                (field.clone(), value)
            };
            let split: Document = key.iter().map(bound).collect();
            let outermost = split.values().any(|value| matches!(value, Bson::MinKey | Bson::MaxKey));
            let same = |other| Likeness::default().by_value().documents(other, &split);
            if !outermost && !self.splits.iter().any(same) {
                self.splits.push(split);
            }
        }
        let first = dice.below(3);
        self.owners =
            (0..=self.splits.len()).map(|at| (first + at + usize::from(dice.one_in(4))) % 3).collect();
        self.key = Some(key);
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "  primary: rs{}, paused move of c: {:?}", self.primary, self.pause)?;
        for table in &self.tables {
            let Table { name, key, splits, owners, collation, indexes, .. } = table;
            let indexes: Vec<_> = indexes.iter().map(|index| index["key"].clone()).collect();
            let setup = doc! { "key": key, "splits": splits, "collation": collation, "indexes": indexes };
            writeln!(out, "  {name}: {}, owners {owners:?}", show(&setup.into()))?;
            for document in &table.documents {
                writeln!(out, "    {}", show(&document.into()))?;
            }
        }
        self.views.iter().try_for_each(|view| writeln!(out, "  {}", show(&view.into())))
    }
}
