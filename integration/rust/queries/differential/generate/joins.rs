//! `$lookup`, `$graphLookup` and `$unionWith`, from and into any collection or view.

use bson::doc;

use super::Generator;
use super::pipelines::Stream;

impl<'a> Generator<'a> {
    /// `depth` is how many more joins may nest inside this one.
    pub fn join(&mut self, stream: &mut Stream<'a>, depth: usize) {
        let sources = ["c", "c", "c", "d", "d", "d", "u", "u", "absent", "v", "w"];
        let from = self.dice.pick(&sources[..if self.may_join_views { 11 } else { 9 }]);
        match self.dice.below(8) {
            0..3 => self.lookup_by_field(stream, from),
            3..5 => self.lookup_by_pipeline(stream, from, depth),
            5 => self.graph_lookup(stream, from),
            // A transaction refuses `$unionWith`.
            _ if self.case.is_transaction() => self.lookup_by_field(stream, from),
            _ => self.union(stream, from, depth),
        }
    }

    /// No empty array meets a missing field, since mongod's two query engines disagree on whether they match.
    fn fields(&mut self) -> (&'static str, &'static str) {
        self.dice.pick(&[
            ("r", "_id"),
            ("r", "_id"),
            ("k", "k"),
            ("g", "g"),
            ("_id", "r"),
            ("a", "_id"),
            ("k", "o.p"),
        ])
    }

    fn lookup_by_field(&mut self, stream: &mut Stream, from: &str) {
        let ((local, foreign), name) = (self.fields(), self.name("set"));
        stream.stages.push(doc! {
            "$lookup": { "from": from, "localField": local, "foreignField": foreign, "as": &name }
        });
        if self.dice.one_in(3) {
            let unwind =
                doc! { "path": format!("${name}"), "preserveNullAndEmptyArrays": self.dice.one_in(2) };
            stream.stages.push(doc! { "$unwind": unwind });
            if self.dice.one_in(3) {
                stream.stages.push(doc! { "$match": { format!("{name}.n"): { "$gte": self.value("n") } } });
            }
            stream.identity.push(format!("{name}._id"));
            stream.ordered = false;
        }
    }

    fn lookup_by_pipeline(&mut self, stream: &mut Stream, from: &str, depth: usize) {
        let mut inner = Stream::of(self.layout.table(from));
        let mut lookup = doc! { "from": from };
        match self.dice.below(3) {
            0 => {
                let (local, foreign) = self.fields();
                lookup.extend(doc! { "localField": local, "foreignField": foreign });
            }
            1 => {
                let field = self.dice.pick(&["$k", "$g", "$n"]);
                lookup.insert("let", doc! { "outer": field });
                inner.stages.push(doc! { "$match": { "$expr": { "$eq": [field, "$$outer"] } } });
            }
            _ => inner.stages.push(doc! { "$match": { "n": { "$lt": self.dice.between(0, 4) } } }),
        }
        self.inner_stages(&mut inner, depth);
        if self.dice.one_in(4) {
            self.summarize(&mut inner, false);
        } else {
            // Whole documents at every level would make for large answers and a slow test.
            inner.stages.push(doc! { "$unset": ["t", "loc", "items", "v", "o", "a", "x"] });
        }
        lookup.extend(doc! { "as": self.name(inner.array_prefix()), "pipeline": inner.stages });
        stream.stages.push(doc! { "$lookup": lookup });
    }

    fn graph_lookup(&mut self, stream: &mut Stream, from: &str) {
        let (local, foreign) = self.dice.pick(&[("r", "_id"), ("n", "j")]);
        let mut graph = doc! {
            "from": from,
            "startWith": format!("${local}"),
            "connectFromField": local,
            "connectToField": foreign,
            "as": self.name("set"),
        };
        self.maybe(2, &mut graph, "maxDepth", |g| g.dice.between(0, 2));
        self.maybe(2, &mut graph, "depthField", |_| "depth");
        self.maybe(3, &mut graph, "restrictSearchWithMatch", |g| doc! { "n": { "$gte": g.value("n") } });
        stream.stages.push(doc! { "$graphLookup": graph });
    }

    fn union(&mut self, stream: &mut Stream, from: &str, depth: usize) {
        let mut inner = Stream::of(self.layout.table(from));
        self.inner_stages(&mut inner, depth);
        let side = self.name("side");
        // Both sides may hold the same documents, so one of them is marked.
        if inner.stages.is_empty() {
            stream.stages.extend([doc! { "$set": { &side: 1 } }, doc! { "$unionWith": from }]);
        } else {
            inner.stages.push(doc! { "$set": { &side: 1 } });
            stream.stages.push(doc! { "$unionWith": { "coll": from, "pipeline": inner.stages } });
        }
        stream.identity.extend(inner.identity.into_iter().skip(1).chain([side]));
        stream.ordered = false;
    }

    fn inner_stages(&mut self, inner: &mut Stream<'a>, depth: usize) {
        self.stages(inner, 2);
        if depth > 0 && self.dice.one_in(4) {
            self.join(inner, depth - 1);
        }
    }
}
