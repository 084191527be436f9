//! `find`, `count` and `distinct`, and commands that any server must reject.

use bson::{Bson, Document, bson, doc};

use super::Generator;
use crate::queries::differential::case::Order;
use crate::queries::differential::data::WORDS;

impl Generator<'_> {
    pub fn find(&mut self) {
        let source = self.source();
        let mut find = doc! { "find": source };
        self.maybe_let(&mut find);
        find.insert("filter", self.filter(self.layout.table(source)));
        self.maybe_collation(&mut find);
        if self.dice.one_in(3) {
            self.project(&mut find);
        }
        if source == "c" && self.dice.one_in(6) {
            self.steer(&mut find);
        }
        let mut order = Order::Ties;
        // Ties are settled by asking again, which couldn't see a transaction's own writes.
        if self.dice.below(4) > 0 || self.case.is_transaction() {
            let mut sort = if self.dice.one_in(8) {
                doc! {}
            } else {
                self.sort()
            };
            if sort.is_empty() || self.dice.one_in(2) || self.case.is_transaction() {
                sort.insert("_id", self.direction());
                order = Order::Total;
            }
            find.insert("sort", sort);
        }
        self.page(&mut find);
        // Shards share no stored order, so the proxy refuses to pick documents by it.
        if find.get("hint") == Some(&bson!({ "$natural": -1 })) && !find.contains_key("sort") {
            for option in ["skip", "limit", "singleBatch"] {
                find.remove(option);
            }
        }
        self.harmless_options(&mut find);
        self.push(find, order);
    }

    /// `$text` and `$near`, where the layout has the indexes for them.
    pub fn search(&mut self) {
        if !self.layout.searchable {
            self.case.kind = "find";
            return self.find();
        }
        let mut filter = if self.dice.one_in(2) {
            self.filter(self.layout.table("c"))
        } else {
            doc! {}
        };
        let mut find = doc! { "find": "c" };
        let order = if self.dice.one_in(2) {
            filter.extend(self.text());
            let score = doc! { "score": { "$meta": "textScore" } };
            self.maybe(2, &mut find, "projection", |_| score.clone());
            self.maybe(2, &mut find, "sort", |_| score.clone());
            Order::Ties
        } else {
            let mut near = doc! { "$geometry": self.point() };
            self.maybe(3, &mut near, "$maxDistance", |_| 500_000);
            filter.insert("loc", doc! { self.dice.pick(&["$near", "$nearSphere"]): near });
            self.maybe(3, &mut find, "projection", |_| doc! { "n": 1 });
            Order::Total
        };
        find.insert("filter", filter);
        self.page(&mut find);
        self.push(find, order);
    }

    pub fn text(&mut self) -> Document {
        doc! { "$text": { "$search": format!("{} {}", self.dice.pick(WORDS), self.dice.pick(WORDS)) } }
    }

    pub fn point(&mut self) -> Document {
        doc! { "type": "Point", "coordinates": [self.dice.between(0, 10), self.dice.between(0, 10)] }
    }

    pub fn count(&mut self) {
        let source = self.source();
        let mut query = self.filter(self.layout.table(source));
        if query.is_empty() && self.layout.pause.is_some() {
            // With no filter the count is an estimate, which may be off during a move.
            query.insert("_id", doc! { "$exists": true });
        }
        let mut count = doc! { "count": source, "query": query };
        self.maybe_collation(&mut count);
        self.maybe(4, &mut count, "skip", |g| g.dice.between(0, 20));
        // On a view, mongod fails a count whose limit is 0, which elsewhere means none.
        let least = if matches!(source, "v" | "w") { 1 } else { -5 };
        self.maybe(4, &mut count, "limit", |g| g.dice.between(least, 20));
        if source == "c" {
            self.maybe(8, &mut count, "hint", |g| g.dice.pick(&["by_n", "_id_"]));
        }
        self.push(count, Order::Total);
    }

    pub fn distinct(&mut self) {
        let source = self.source();
        let key = self.dice.pick(&["g", "k", "v", "x", "a", "o", "o.p", "items.s", "v.z", "_id", "nowhere"]);
        self.variables = false;
        let mut distinct =
            doc! { "distinct": source, "key": key, "query": self.filter(self.layout.table(source)) };
        self.maybe_collation(&mut distinct);
        self.push(distinct, Order::Total);
    }

    /// Each mistake comes with a filter, so that it must be reported however few shards that leaves.
    pub fn invalid(&mut self) {
        let filter = self.filter(self.layout.table("c"));
        let with = |mut command: Document, mistake: Document| {
            command.extend(mistake);
            command
        };
        let find = |mistake| with(doc! { "find": "c", "filter": &filter }, mistake);
        let stage =
            |stage: Bson| doc! { "aggregate": "c", "pipeline": [{ "$match": &filter }, stage], "cursor": {} };
        let update =
            |change: Bson| doc! { "update": "c", "updates": [{ "q": &filter, "u": change, "multi": true }] };
        let unknown = with(filter.clone(), doc! { "m": { "$nonsense": 1 } });
        let command = self.dice.pick(&[
            find(doc! { "filter": &unknown }),
            find(doc! { "skip": -1 }),
            find(doc! { "limit": -1 }),
            find(doc! { "sort": { "n": 2 } }),
            find(doc! { "projection": { "n": 1, "g": 0 } }),
            find(doc! { "collation": { "locale": "nowhere" } }),
            find(doc! { "nonsense": 1 }),
            doc! { "count": "c", "query": &unknown },
            doc! { "distinct": "c", "key": "g", "query": &unknown },
            doc! { "delete": "c", "deletes": [{ "q": &unknown, "limit": 0 }] },
            doc! { "findAndModify": "c", "query": &filter },
            doc! { "insert": "v", "documents": [{ "k": 1 }] },
            doc! { "insert": "c", "documents": [] },
            stage(bson!({ "$nonsense": 1 })),
            stage(bson!({ "$limit": 0 })),
            stage(bson!({ "$sort": {} })),
            stage(bson!({ "$group": { "total": { "$sum": 1 } } })),
            stage(bson!({ "$group": { "_id": null, "total": { "$nonsense": 1 } } })),
            stage(bson!({ "$count": "$n" })),
            stage(bson!({ "$lookup": { "from": "d" } })),
            stage(bson!({ "$replaceWith": "$t" })),
            update(bson!({ "$set": { "m": 1 }, "$inc": { "m": 1 } })),
            update(bson!({ "$nonsense": { "m": 1 } })),
            update(bson!({ "m": 1 })),
        ]);
        self.will_write("c");
        self.push(command, Order::Any);
    }

    /// Each inclusion has a field that no index covers, since a covered read shows missing fields as null.
    pub fn projection(&mut self) -> Document {
        self.dice.pick(&[
            doc! { "x": 1 },
            doc! { "_id": 0, "x": 1, "g": 1 },
            doc! { "_id": 0 },
            doc! { "k": 0, "v": 0, "o": 0, "n": 0 },
            doc! { "o.q": 1, "items.s": 1 },
            doc! { "a": { "$slice": 1 }, "t": 0 },
            doc! { "n": "$g", "k": "$x", "twice": { "$multiply": ["$n", 2] } },
        ])
    }

    fn project(&mut self, find: &mut Document) {
        let projection = match self.dice.below(10) {
            8 if find["find"] == "c".into() => doc! { "items": { "$elemMatch": { "q": { "$gte": 2 } } } },
            9 if find["find"] == "c".into() => {
                let table = self.layout.table("c");
                let mut filter = if self.dice.one_in(2) {
                    table.key_of(self.existing(table))
                } else {
                    doc! {}
                };
                filter.insert("items.q", doc! { "$gte": self.value("items.q") });
                find.insert("filter", filter);
                doc! { "items.$": 1 }
            }
            _ => self.projection(),
        };
        find.insert("projection", projection);
    }

    /// A hint, perhaps with bounds on its index or only that index's keys.
    fn steer(&mut self, find: &mut Document) {
        let key = self.layout.table("c").key.clone().map_or("by_n".into(), Bson::from);
        let hint =
            self.dice.pick(&["by_n".into(), "by_n".into(), "_id_".into(), bson!({ "$natural": -1 }), key]);
        if hint == "by_n".into() {
            let low = self.dice.between(0, 10);
            self.maybe(2, find, "min", |_| doc! { "n": low });
            self.maybe(2, find, "max", |g| doc! { "n": low + g.dice.between(1, 10) });
            self.maybe(5, find, "returnKey", |_| true);
        }
        find.insert("hint", hint);
    }

    fn page(&mut self, find: &mut Document) {
        self.maybe(4, find, "skip", |g| g.dice.between(0, 12));
        self.maybe(3, find, "limit", |g| g.dice.between(0, 12));
        self.maybe(4, find, "batchSize", |g| g.dice.between(0, 8));
        self.maybe(12, find, "singleBatch", |_| true);
    }

    fn harmless_options(&mut self, find: &mut Document) {
        if !self.case.is_transaction() && self.dice.one_in(5) {
            find.extend(self.dice.pick(&[
                doc! { "maxTimeMS": 600_000 },
                doc! { "allowPartialResults": true },
                doc! { "allowDiskUse": true },
                doc! { "noCursorTimeout": true },
                doc! { "comment": { "why": "none" } },
                doc! { "readConcern": { "level": "local" } },
                doc! { "readConcern": { "level": "snapshot" } },
                doc! { "$readPreference": { "mode": "secondaryPreferred" } },
            ]));
        }
    }
}
