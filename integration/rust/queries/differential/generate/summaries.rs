//! Stages that turn many documents into few. Their fields are named as the comparer expects.

use bson::{Bson, Document, bson, doc};

use super::Generator;
use super::filters::SCALARS;
use super::pipelines::Stream;

impl<'a> Generator<'a> {
    /// Ends a pipeline. Only an `outermost` one gets facets and joins.
    pub fn summarize(&mut self, stream: &mut Stream<'a>, outermost: bool) {
        let (stage, ordered) = match self.dice.below(if outermost { 18 } else { 16 }) {
            0..10 => return self.group(stream, outermost),
            10 | 11 => (doc! { "$count": "count" }, true),
            12 => {
                stream.stages.push(doc! { "$sortByCount": format!("${}", self.dice.pick(SCALARS)) });
                return self.after_group(stream, outermost);
            }
            13 => {
                let mut bucket = doc! { "groupBy": "$n", "boundaries": [0, 5, 12], "default": "other" };
                bucket.insert("output", self.totals(stream));
                (doc! { "$bucket": bucket }, true)
            }
            14 => {
                stream.ordered = false;
                let (by, buckets) = (self.dice.pick(&["$n", "$g"]), self.dice.between(1, 5));
                let output = self.totals(stream);
                (doc! { "$bucketAuto": { "groupBy": by, "buckets": buckets, "output": output } }, true)
            }
            15 => {
                stream.stages.push(doc! { "$match": { "n": { "$type": "number" } } });
                stream.stages.push(doc! { "$project": { "anyN": "$n" } });
                (doc! { "$densify": { "field": "anyN", "range": { "step": 3, "bounds": "full" } } }, false)
            }
            _ => (doc! { "$facet": self.facets(stream) }, true),
        };
        stream.stages.push(stage);
        stream.ordered = ordered;
    }

    fn facets(&mut self, stream: &Stream<'a>) -> Document {
        let mut facets = Document::new();
        for _ in 0..=self.dice.below(3) {
            let mut facet = Stream { stages: vec![doc! { "$unset": "loc" }], ..stream.clone() };
            self.stages(&mut facet, 1);
            match self.dice.below(6) {
                0..3 => self.summarize(&mut facet, false),
                3 => self.join(&mut facet, 0),
                _ => {}
            }
            facets.insert(self.name(facet.array_prefix()), facet.stages);
        }
        facets
    }

    fn group(&mut self, stream: &mut Stream<'a>, outermost: bool) {
        let field = Bson::from(format!("${}", self.dice.pick(SCALARS)));
        let key = Bson::from(format!("${}", stream.table.key_fields()[0]));
        let parity = bson!({ "$mod": ["$n", 2] });
        // A bare array as `_id` would sort by one element, and so leave ties.
        let (pair, any) = (bson!({ "a": &field, "b": "$j" }), bson!({ "v": "$v" }));
        let id = self.dice.pick(&[Bson::Null, "$g".into(), field.clone(), field, key, pair, any, parity]);
        let mut group = doc! { "_id": id };
        group.extend(self.totals(stream));
        stream.stages.push(doc! { "$group": group });
        self.after_group(stream, outermost);
    }

    fn totals(&mut self, stream: &Stream) -> Document {
        let mut totals = doc! { "count": self.dice.pick(&[doc! { "$sum": 1 }, doc! { "$count": {} }]) };
        for _ in 0..self.dice.below(4) {
            let (name, accumulator) = self.accumulator(stream);
            totals.insert(name, accumulator);
        }
        totals
    }

    fn accumulator(&mut self, stream: &Stream) -> (&'static str, Document) {
        let input = self.dice.pick(&["$g", "$v", "$k", "$x", "$n"]);
        let few = doc! { "input": input, "n": 2 };
        match self.dice.below(if stream.ordered { 16 } else { 11 }) {
            0 => ("sum", doc! { "$sum": "$n" }),
            1 => ("mean", doc! { "$avg": "$n" }),
            2 | 3 => ("near", doc! { self.dice.pick(&["$sum", "$avg"]): "$x" }),
            4 => ("nearSpread", doc! { self.dice.pick(&["$stdDevPop", "$stdDevSamp"]): "$n" }),
            5 => ("any", doc! { self.dice.pick(&["$min", "$max"]): input }),
            6 => ("anyFew", doc! { self.dice.pick(&["$minN", "$maxN"]): few }),
            7 => ("setAny", doc! { "$addToSet": input }),
            8 => ("set", doc! { "$push": input }),
            9 => {
                let operator = self.dice.pick(&["$top", "$bottom", "$topN", "$bottomN"]);
                let sort = doc! { self.dice.pick(SCALARS): self.direction() };
                let mut top = doc! { "sortBy": self.total(stream, sort), "output": input };
                top.extend(operator.ends_with('N').then(|| ("n".to_owned(), 2.into())));
                ("top", doc! { operator: top })
            }
            10 => ("median", doc! { "$median": { "input": "$n", "method": "approximate" } }),
            11 | 12 => ("end", doc! { self.dice.pick(&["$first", "$last"]): input }),
            13 => ("list", doc! { "$push": input }),
            14 => ("ends", doc! { self.dice.pick(&["$firstN", "$lastN"]): few }),
            _ => ("merged", doc! { "$mergeObjects": "$o" }),
        }
    }

    /// Goes on with only those fields whose values are exact.
    fn after_group(&mut self, stream: &mut Stream<'a>, outermost: bool) {
        (stream.identity, stream.ordered) = (vec!["_id".to_owned()], false);
        if self.dice.one_in(4) {
            stream.stages.push(doc! { "$match": { "count": { "$gte": self.dice.between(1, 4) } } });
        }
        match self.dice.below(10) {
            0..4 => {}
            4..8 => {
                let sort = doc! { self.dice.pick(&["_id", "count", "sum", "mean"]): self.direction() };
                self.sort_and_page(stream, sort);
            }
            8 if outermost => {
                let from = self.dice.pick(&["c", "d", "u"]);
                let lookup =
                    doc! { "from": from, "localField": "count", "foreignField": "n", "as": "setJoined" };
                stream.stages.push(doc! { "$lookup": lookup });
            }
            _ => stream.stages.push(doc! { "$group": { "_id": "$count", "groups": { "$sum": 1 } } }),
        }
    }
}
