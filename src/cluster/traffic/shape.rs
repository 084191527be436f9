//! A statement without its values: the names of its fields, and its operators.

use super::statement::Statement;
use crate::core::wire::{Builder, Doc, DocBuf, Element, List, Value, ValueBuf, kind};

const FIELDS_MAX: usize = 16;
const CLAUSES_MAX: usize = 4;
const DEPTH_MAX: usize = 2;
const NAME_BYTES_MAX: usize = 100;
const FILTER_BYTES_MAX: usize = 1024;
/// The number of values that [`Shape::filled`] puts into an `$in` that had several.
const LIST_LENGTH: usize = 3;

/// A document `{op, filter, sort, changes, replaces, upsert, multi, collated, ordered, join}`, without the fields that don't
/// apply.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shape(pub DocBuf);

impl Shape {
    pub fn of(statement: &Statement) -> Shape {
        if statement.operation == "insert" {
            return Shape(raw! { "op" => "insert", "ordered" => statement.is_ordered.then_some(true) });
        }
        let (options, update) = (statement.options, statement.update);
        let filter =
            Some(mask(statement.filter, 0)).filter(|filter| filter.bytes().len() <= FILTER_BYTES_MAX);
        let sort = options.doc("sort").map(|sort| {
            fields(sort, |field| ValueBuf::new(if field.value.as_f64() < Some(0.0) { -1 } else { 1 }))
        });
        let replaces = update.and_then(Value::as_doc).is_some_and(|update| !is_operator(update));
        let collation = options.doc("collation").and_then(|collation| collation.str("locale"));
        Shape(raw! {
            "op" => statement.operation, "filter" => filter.unwrap_or_else(|| raw! { "$long" => "?" }), "sort" => sort,
            "changes" => update.filter(|_| !replaces).map(changed_paths), "replaces" => replaces.then_some(true),
            "upsert" => options.flag("upsert").then_some(true), "multi" => statement.is_multi().then_some(true),
            "collated" => collation.map(|locale| locale != "simple"), "ordered" => statement.is_ordered.then_some(true),
            "join" => statement.join.filter(|join| join.bytes().len() <= FILTER_BYTES_MAX),
        })
    }

    pub fn operation(&self) -> &str {
        self.0.doc().str("op").unwrap_or_default()
    }

    pub fn filter(&self) -> Doc<'_> {
        self.0.doc().doc("filter").unwrap_or(Doc::EMPTY)
    }

    pub fn is(&self, flag: &str) -> bool {
        self.0.doc().flag(flag)
    }

    /// For a read by a join: the collection that joins, its path, and the path here that equals it.
    pub fn join(&self) -> Option<(&str, &str, &str)> {
        let (join, own) = (self.0.doc().doc("join")?, self.filter().first()?.name);
        Some((join.str("collection")?, join.str("path")?, str::from_utf8(own).ok()?))
    }

    /// Whether it takes the first of its matches, as the workers of a queue do.
    pub fn is_claim(&self) -> bool {
        self.operation() == "findAndModify" && self.0.doc().doc("sort").is_some_and(|sort| !sort.is_empty())
    }

    /// Whether the statement names a collation other than `simple`, or `None` if it uses the collection's.
    pub fn is_collated(&self) -> Option<bool> {
        self.0.doc().get("collated")?.as_bool()
    }

    /// Whether the update writes this path, a path inside it, or a path that contains it.
    pub fn changes(&self, path: &str) -> bool {
        let mut changed = self.0.doc().array("changes").values().filter_map(Value::as_str);
        changed.any(|own| own.split('.').zip(path.split('.')).all(|(a, b)| a == b))
    }

    /// The filter with its placeholders replaced. `value` is called with the path and the position in a list.
    pub fn filled<'v>(&self, value: &impl Fn(&str, usize) -> Value<'v>) -> DocBuf {
        fill(self.filter(), value)
    }

    /// The shape as text, such as `find {tenant: ?} sort {placed: -1}`.
    pub fn text(&self) -> String {
        let doc = self.0.doc();
        let parts = [("filter", " "), ("sort", " sort "), ("changes", " changes ")];
        let parts = parts.iter().filter_map(|(name, label)| Some(format!("{label}{:?}", doc.get(name)?)));
        let flags =
            ["replaces", "upsert", "multi", "collated", "ordered"].into_iter().filter(|flag| doc.flag(flag));
        let text: String = parts.chain(flags.map(|flag| format!(", {flag}"))).collect();
        let joined =
            doc.doc("join").and_then(|join| join.str("collection")).map(|from| format!("join from {from}"));
        format!("{}{}", joined.as_deref().unwrap_or(self.operation()), text.replace('"', ""))
    }
}

/// The paths that a filter holds equal to one value, with those values.
pub fn equalities(filter: Doc<'_>) -> Vec<(&str, Value<'_>)> {
    let clauses = filter.array("$and").docs().take(CLAUSES_MAX);
    let conditions = [filter].into_iter().chain(clauses).flat_map(|clause| clause.iter().take(FIELDS_MAX));
    let equal = conditions
        .filter(|field| field.name.len() <= NAME_BYTES_MAX && !field.name.starts_with(b"$"))
        .filter_map(|field| {
            let value = match field.value.as_doc().filter(|operators| is_operator(*operators)) {
                Some(operators) => operators.get("$eq")?,
                None => field.value,
            };
            Some((str::from_utf8(field.name).ok()?, value)).filter(|_| value.kind != kind::REGEX)
        });
    equal.collect()
}

fn mask(filter: Doc, depth: usize) -> DocBuf {
    fields(filter, |field| match (field.name, field.value.as_doc(), field.value.as_array()) {
        (b"$and" | b"$or" | b"$nor", _, Some(clauses)) if depth < DEPTH_MAX => ValueBuf::new(
            clauses.docs().take(CLAUSES_MAX).map(|clause| mask(clause, depth + 1)).collect::<List>(),
        ),
        ([b'$', ..], ..) => ValueBuf::new("?"),
        (_, Some(operators), _) if is_operator(operators) => ValueBuf::new(fields(operators, mask_operand)),
        _ if field.value.kind == kind::REGEX => ValueBuf::new(raw! { "$regex" => "?" }),
        _ => ValueBuf::new("?"),
    })
}

fn mask_operand(operator: Element) -> ValueBuf {
    match operator.value.as_array().filter(|_| operator.name == b"$in") {
        Some(values) if values.iter().nth(1).is_some() => ValueBuf::new(list!["?", "..."]),
        Some(_) => ValueBuf::new(list!["?"]),
        None => ValueBuf::new("?"),
    }
}

fn fill<'v>(masked: Doc, value: &impl Fn(&str, usize) -> Value<'v>) -> DocBuf {
    fields(masked, |field| {
        let path = str::from_utf8(field.name).unwrap_or_default();
        let operand = |operator: Element| match operator.value.as_array().map(|listed| listed.iter().count())
        {
            Some(1) => ValueBuf::new(list![value(path, 0)]),
            Some(_) => ValueBuf::new((0..LIST_LENGTH).map(|at| value(path, at)).collect::<List>()),
            None => value(path, 0).to_buf(),
        };
        match (field.value.as_array(), field.value.as_doc()) {
            (Some(clauses), _) => {
                ValueBuf::new(clauses.docs().map(|clause| fill(clause, value)).collect::<List>())
            }
            (_, Some(operators)) => ValueBuf::new(fields(operators, operand)),
            _ => value(path, 0).to_buf(),
        }
    })
}

/// The paths that an update's operators or pipeline stages write. Array indexes become `?`, like other
/// values.
fn changed_paths(update: Value) -> List {
    let stages = update.as_array().unwrap_or(Doc::EMPTY).docs();
    let operators = update
        .as_doc()
        .into_iter()
        .chain(stages)
        .flatten()
        .filter(|operator| operator.name != b"$setOnInsert");
    let paths = operators.filter_map(|operator| operator.value.as_doc()).flatten().take(FIELDS_MAX);
    let paths =
        paths.filter_map(|field| str::from_utf8(field.name).ok().filter(|path| path.len() <= NAME_BYTES_MAX));
    paths
        .map(|path| {
            Vec::from_iter(path.split('.').map(|part| if part.parse::<u64>().is_ok() { "?" } else { part }))
                .join(".")
        })
        .collect()
}

fn fields(doc: Doc, value: impl Fn(Element) -> ValueBuf) -> DocBuf {
    let mut builder = Builder::new();
    for field in doc
        .iter()
        .take(FIELDS_MAX)
        .filter(|field| field.name.len() <= NAME_BYTES_MAX && str::from_utf8(field.name).is_ok())
    {
        builder.put(field.name, value(field));
    }
    builder.finish()
}

fn is_operator(doc: Doc) -> bool {
    doc.first().is_some_and(|first| first.name.starts_with(b"$"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::command::CommandId;
    use crate::core::routing::fixture::json;

    fn shape(command: &str, entry: &str) -> Shape {
        Shape::of(&Statement::new(CommandId::of(command), json(entry).doc()).unwrap())
    }

    #[test]
    fn no_value_is_kept() {
        for (command, entry, text) in [
            ("insert", r#"{"secret": "secret"}"#, "insert"),
            (
                "find",
                r#"{"filter": {"a": {"secret": 1}, "b": {"$in": [1, 2, 3], "$not": {"$gt": "secret"}}}, "sort": {"c": -7}}"#,
                "find {a: ?, b: {$in: [?, ...], $not: ?}} sort {c: -1}",
            ),
            (
                "aggregate",
                r#"{"pipeline": [{"$match": {"$or": [{"a": ["secret"]}, {"$expr": {"$eq": ["$a", "secret"]}}]}}]}"#,
                "aggregate {$or: [{a: ?}, {$expr: ?}]}",
            ),
            (
                "update",
                r#"{"q": {"a": "secret"}, "u": {"$set": {"b.17.c": "secret"}, "$setOnInsert": {"d": 1}}, "upsert": true}"#,
                "update {a: ?} changes [b.?.c], upsert",
            ),
            ("update", r#"{"q": {}, "u": {"secret": 1}}"#, "update {}, replaces"),
            ("delete", r#"{"q": {"$where": "secret"}, "limit": 0}"#, "delete {$where: ?}, multi"),
            (
                "bulkWrite",
                r#"{"update": 0, "filter": {"a": 1}, "updateMods": [{"$set": {"b": "secret"}}]}"#,
                "update {a: ?} changes [b]",
            ),
        ] {
            let shape = shape(command, entry);
            assert_eq!(shape.text(), text);
            assert!(!shape.0.doc().mentions("secret"));
        }
    }

    #[test]
    fn a_filled_shape_is_a_filter_again() {
        let shape = shape("count", r#"{"query": {"$or": [{"a": 9}, {"b": {"$in": [8, 9], "$gt": 9}}]}}"#);
        let values = [0, 1, 2].map(ValueBuf::new);
        let filled = shape.filled(&|_, at| values[at].value());
        assert_eq!(format!("{filled:?}"), "{$or: [{a: 0}, {b: {$in: [0, 1, 2], $gt: 0}}]}");
    }
}
