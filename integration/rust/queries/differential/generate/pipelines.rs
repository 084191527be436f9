//! Aggregations, and the stages that keep documents in the collections' shape.

use bson::{Document, doc};

use super::Generator;
use crate::queries::differential::case::Order;
use crate::queries::differential::layout::Table;

/// A pipeline under construction, with what is known of its output.
#[derive(Clone)]
pub struct Stream<'a> {
    pub table: &'a Table,
    pub stages: Vec<Document>,
    /// Fields that together tell its documents apart, and so make any sort total.
    pub identity: Vec<String>,
    pub ordered: bool,
}

impl<'a> Stream<'a> {
    pub fn of(table: &'a Table) -> Self {
        Self { table, stages: Vec::new(), identity: vec!["_id".to_owned()], ordered: false }
    }

    /// The start of the name for an array of its documents, which tells the comparer whether order counts.
    pub fn array_prefix(&self) -> &'static str {
        if self.ordered { "list" } else { "set" }
    }
}

impl<'a> Generator<'a> {
    pub fn aggregate(&mut self, mut join: bool, mut summarize: bool) {
        if self.layout.palette.extremes {
            (join, summarize) = (false, false);
            self.case.kind = if self.case.is_transaction() { self.case.kind } else { "aggregate" };
        }
        let source = if join && self.dice.one_in(4) { "u" } else { self.source() };
        let mut command = doc! { "aggregate": source };
        self.maybe_let(&mut command);
        self.maybe_collation(&mut command);
        let mut stream = Stream::of(self.layout.table(source));
        let inherits = !command.contains_key("collation");
        self.may_join_views = inherits && stream.table.collation == self.layout.table("v").collation;
        if join && !self.case.is_transaction() && self.dice.one_in(15) {
            command.insert("aggregate", 1);
            self.may_join_views = inherits && self.layout.table("v").collation.is_none();
            stream.stages.push(doc! { "$documents": { "$literal": &stream.table.documents[..4] } });
        } else if source == "c" && self.layout.searchable && self.dice.one_in(6) {
            self.search_stage(&mut stream);
        } else if source == "c" {
            self.maybe(20, &mut command, "hint", |_| "by_n");
        }
        self.stages(&mut stream, if join || summarize { 2 } else { 4 });
        if join {
            self.join(&mut stream, 1);
            self.stages(&mut stream, 1);
        }
        let summarize = summarize || join && self.dice.one_in(4);
        if summarize {
            self.summarize(&mut stream, true);
        }
        let mut order = if stream.ordered { Order::Total } else { Order::Any };
        if !self.case.is_transaction() && !stream.ordered && self.dice.one_in(10) {
            let size = self.dice.between(1, 8);
            stream
                .stages
                .push(self.dice.pick(&[doc! { "$limit": size }, doc! { "$sample": { "size": size } }]));
            order = Order::Subset;
        }
        let mut cursor = doc! {};
        self.maybe(5, &mut cursor, "batchSize", |g| g.dice.between(0, 8));
        self.maybe(10, &mut command, "allowDiskUse", |_| true);
        command.extend(doc! { "pipeline": stream.stages, "cursor": cursor });
        self.push(command, order);
    }

    /// `$out` and `$merge`.
    pub fn store(&mut self) {
        let source = self.dice.pick(&["c", "c", "d", "u"]);
        let mut stream = Stream::of(self.layout.table(source));
        stream.stages.push(doc! { "$match": self.filter(stream.table) });
        let into = self.dice.pick(&["out", "out", "d", "c"]);
        if into == "out" && self.dice.one_in(2) {
            stream.stages.push(doc! { "$group": { "_id": "$j", "count": { "$sum": 1 } } });
        } else {
            stream.stages.push(doc! { "$set": { "m": self.value("m") } });
        }
        let sum = bson::bson!([{ "$set": { "m": { "$add": ["$n", "$$new.m"] } } }]);
        let when_matched = ["merge".into(), "replace".into(), "keepExisting".into(), sum];
        stream.stages.push(if into == "out" && self.dice.one_in(3) {
            doc! { "$out": into }
        } else {
            doc! { "$merge": {
                "into": into,
                "whenMatched": self.dice.pick(&when_matched),
                "whenNotMatched": self.dice.pick(&["insert", "insert", "discard"]),
            } }
        });
        self.will_write(into);
        let merge = stream.stages.last().and_then(|stage| stage.get_document("$merge").ok());
        self.case.any_field_order = merge.is_some_and(|merge| merge["whenMatched"] == "merge".into());
        let command =
            doc! { "aggregate": source, "pipeline": stream.stages, "cursor": {}, "writeConcern": { "w": 1 } };
        self.push(command, Order::Total);
    }

    pub fn stages(&mut self, stream: &mut Stream<'a>, most: usize) {
        for _ in 0..self.dice.below(most + 1) {
            match self.dice.below(20) {
                0..6 => stream.stages.push(doc! { "$match": self.filter(stream.table) }),
                6..11 => {
                    let sort = self.sort();
                    self.sort_and_page(stream, sort);
                }
                11..15 => self.reshape(stream),
                15 | 16 => {
                    let index = self.name("index");
                    stream.stages.push(doc! { "$unwind": {
                        "path": self.dice.pick(&["$a", "$items", "$v"]),
                        "includeArrayIndex": &index,
                        "preserveNullAndEmptyArrays": self.dice.one_in(2),
                    } });
                    stream.identity.push(index);
                }
                17 | 18 => self.window(stream),
                _ => {
                    stream.stages.push(doc! { "$sample": { "size": 100_000 } });
                    stream.ordered = false;
                }
            }
        }
    }

    /// Completes a sort with the stream's identity.
    pub fn total(&mut self, stream: &Stream, mut sort: Document) -> Document {
        // After `$unwind`, whether the 2 in `v: [{z: 1}, 2]` sorts as a null depends on mongod's plan.
        if stream.stages.iter().any(|stage| stage.contains_key("$unwind")) {
            sort.remove("v.z");
        }
        for field in &stream.identity {
            sort.entry(field.clone()).or_insert(self.direction());
        }
        sort
    }

    pub fn sort_and_page(&mut self, stream: &mut Stream, sort: Document) {
        stream.stages.push(doc! { "$sort": self.total(stream, sort) });
        stream.ordered = true;
        for _ in 0..self.dice.below(3) {
            stream
                .stages
                .push(doc! { self.dice.pick(&["$limit", "$limit", "$skip"]): self.dice.between(1, 12) });
        }
    }

    fn search_stage(&mut self, stream: &mut Stream<'a>) {
        if self.dice.one_in(2) {
            stream.stages.push(doc! { "$match": self.text() });
            if self.dice.one_in(2) {
                self.sort_and_page(stream, doc! { "score": { "$meta": "textScore" } });
            }
            stream.stages.push(doc! { "$set": { "score": { "$meta": "textScore" } } });
        } else {
            let mut near = doc! { "near": self.point(), "distanceField": "distance" };
            self.maybe(2, &mut near, "query", |g| g.filter(stream.table));
            self.maybe(3, &mut near, "maxDistance", |_| 500_000);
            stream.stages.push(doc! { "$geoNear": near });
            stream.ordered = true;
        }
    }

    /// Several of these drop or overwrite a shard key or a sort key, which later stages must notice.
    fn reshape(&mut self, stream: &mut Stream) {
        let mut kept = doc! { "n": 1, "g": 1, "x": 1, "a": 1, "r": 1 };
        kept.extend(stream.identity.iter().map(|field| (field.clone(), 1.into())));
        let low = if self.variables { "$$low".into() } else { self.value("n") };
        let stage = self.dice.pick(&[
            doc! { "$project": kept },
            doc! { "$project": { "t": 0, "loc": 0, "k": 0 } },
            doc! { "$unset": ["o.p", "n"] },
            doc! { "$set": { "k": "$n" } },
            doc! { "$set": { "o.p": "$g", "n": { "$subtract": [19, { "$ifNull": ["$n", 0] }] } } },
            doc! { "$addFields": { "high": { "$gt": ["$n", low] }, "kind": { "$type": "$v" } } },
            doc! { "$replaceWith": { "$mergeObjects": ["$$ROOT", { "k": "$j" }] } },
            doc! { "$replaceRoot": { "newRoot": { "$mergeObjects": [{ "g": "b" }, "$$ROOT"] } } },
            doc! { "$redact": { "$cond": [{ "$eq": ["$j", 1] }, "$$PRUNE", "$$KEEP"] } },
        ]);
        self.case.any_field_order |= stage.contains_key("$set");
        stream.stages.push(stage);
    }

    fn window(&mut self, stream: &mut Stream) {
        let field = self.dice.pick(&["n", "j"]);
        let total = self.total(stream, doc! { field: 1 });
        let running = doc! { "documents": ["unbounded", "current"] };
        let (sort, output) = self.dice.pick(&[
            (total.clone(), doc! { "$sum": "$n", "window": running }),
            (total.clone(), doc! { "$shift": { "output": "$_id", "by": 1 } }),
            (total.clone(), doc! { "$push": "$n", "window": { "documents": [-1, 1] } }),
            (doc! { field: 1 }, doc! { "$rank": {} }),
            (doc! { field: -1 }, doc! { "$count": {} }),
        ]);
        let mut window = doc! { "sortBy": sort, "output": { self.name("window"): output } };
        self.maybe(2, &mut window, "partitionBy", |g| g.dice.pick(&["$g", "$k"]));
        let fill = doc! { "sortBy": total, "output": { "n": { "method": "locf" }, "g": { "value": "a" } } };
        let fills = self.dice.one_in(5);
        self.case.any_field_order |= fills;
        stream.stages.push(if fills {
            doc! { "$fill": fill }
        } else {
            doc! { "$setWindowFields": window }
        });
        stream.ordered = false;
    }
}
