//! Plans the golden commands with parts swapped, dropped, repeated or of the wrong type.

use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::golden::{cluster, lists};
use super::plan;
use crate::core::command::Command;
use crate::core::routing::fixture::{MemoryCatalog, json};
use crate::core::wire::{Builder, Doc, DocBuf, Element, Message, Value};

const ODD_VALUES: &str = r#"{
    "": null, "$": "$", ".": "", "0": -1, "a.": {"$numberLong": "9223372036854775807"}, "$and": {"$numberDouble": "NaN"},
    "$in": [], "$match": {}, "$": [[]], "é": "é.$", "k": {"$numberLong": "-9223372036854775808"}, "$sort": [{}],
    "_id": {"$minKey": 1}, "from": 1e300, "$replaceRoot": {"newRoot": "$a"}, "$project": {"a": {"b": 0}}
}"#;

static CATALOG: LazyLock<MemoryCatalog> = LazyLock::new(cluster);
static COMMANDS: LazyLock<Vec<DocBuf>> = LazyLock::new(|| {
    let texts = lists().into_iter().map(|path| std::fs::read_to_string(path).unwrap());
    let commands = texts.flat_map(|text| Vec::from_iter(text.lines().map(json)));
    commands.map(|own| own.doc().with("$db", own.doc().str("$db").unwrap_or("db"))).collect()
});

/// The fields at every depth, each before those within it.
fn fields(doc: Doc<'_>) -> Vec<Element<'_>> {
    doc.iter()
        .flat_map(|field| [field].into_iter().chain(inner(field.value).map(fields).unwrap_or_default()))
        .collect()
}

fn inner(value: Value<'_>) -> Option<Doc<'_>> {
    value.as_doc().or(value.as_array())
}

/// Changes the field that [`fields`] gives after `skip` others.
fn altered(doc: Doc, skip: &mut isize, way: u8, other: Element) -> DocBuf {
    let mut all = Builder::new();
    for field in doc {
        *skip -= 1;
        match (*skip, way, inner(field.value)) {
            (-1, 0, _) => &mut all,
            (-1, 1, _) => all.put(other.name, field.value),
            (-1, 2, _) => all.extend([field, other]),
            (-1, 3, _) => all.extend([field, field]),
            (-1, ..) => all.put(field.name, other.value),
            (.., Some(within)) => {
                let within = altered(within, skip, way, other);
                all.put(field.name, Value { kind: field.value.kind, bytes: within.bytes() })
            }
            _ => all.extend([field]),
        };
    }
    all.finish()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(6), ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_command_gets_a_plan_or_a_refusal_with_a_cause(
        command: Index,
        damage in prop::collection::vec((any::<Index>(), 0u8..7, any::<Option<Index>>(), any::<Index>()), 1..4),
    ) {
        let (mut body, odd) = (command.get(&COMMANDS).clone(), json(ODD_VALUES));
        for (place, way, source, part) in damage {
            let others = fields(source.map_or(&odd, |source| source.get(&COMMANDS)).doc());
            let mut skip = place.index(fields(body.doc()).len().max(1)) as isize;
            body = altered(body.doc(), &mut skip, way, *part.get(&others));
        }
        let message = Message { body, sequences: Vec::new() };
        if let Err(error) = Command::parse(&message).and_then(|command| plan(&command, &CATALOG.table, &|| Some(25))) {
            prop_assert!(!error.to_string().is_empty() && error.to_reply().doc().int("code") != Some(1), "{message:?}: {error}");
        }
    }
}
