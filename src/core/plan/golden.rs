//! Pins the plan, or the refusal, for each kind of command.
//!
//! Each file in `golden/` lists commands as JSON, one a line; the `.snap` beside it has their plans.
//! After a deliberate change, run the tests with `INSTA_UPDATE=always` and read the difference.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use bson::Uuid;
use bson::oid::ObjectId;

use super::{Planned, plan};
use crate::core::command::Command;
use crate::core::routing::fixture::{MemoryCatalog, json};
use crate::core::routing::records::{Bounds, OrphanRangeRecord, ViewRecord};
use crate::core::routing::{Namespace, ShardId, Table};
use crate::core::wire::Message;

/// The database `db` lives on rs0 (`shard0`), and `elsewhere` on rs1.
pub fn cluster() -> MemoryCatalog {
    let mut catalog = MemoryCatalog::new();
    let (ranged, cut) = (r#"{"k": 1}"#, [r#"{"k": 100}"#]);
    catalog.shard("db.ranged", ranged, &cut, |_| {});
    catalog.shard("db.hashed", r#"{"k": "hashed"}"#, &[r#"{"k": {"$numberLong": "0"}}"#], |_| {});
    catalog.shard("db.byId", r#"{"_id": 1}"#, &[r#"{"_id": 100}"#], |_| {});
    let cuts = [r#"{"a": "m", "b.c": 0}"#, r#"{"a": "m", "b.c": 10}"#];
    catalog.shard("db.compound", r#"{"a": 1, "b.c": 1}"#, &cuts, |_| {});
    catalog.shard("db.collated", ranged, &[r#"{"k": "a"}"#], |record| {
        record.default_collation = Some(json(r#"{"locale": "en", "strength": 2}"#));
    });
    let upper = Bounds { min: json(cut[0]), max: json(r#"{"k": {"$maxKey": 1}}"#) };
    let id = ObjectId::from_bytes([0; 12]);
    // The upper chunk has just moved from rs0, where session 0 had reached transaction number 5.
    catalog.shard("db.moving", ranged, &cut, |record| {
        record.may_have_orphans = true;
        let bounds = upper.clone();
        record.orphaned.push(OrphanRangeRecord {
            untouched: record.timestamp,
            problem: None,
            doubted: false,
            former: None,
            left: None,
            id,
            shard: ShardId(0),
            bounds,
            job: None,
            since: 1,
            token: None,
            documents: 7,
        });
    });
    catalog.shard("db.held", ranged, &cut, |_| {});
    catalog.commit(|change| {
        let moving = change.table.sharded(&Namespace::new("db", "moving")).unwrap().record.uuid;
        change.put_retries(moving, ShardId(0), &[(Uuid::from_bytes([0; 16]), 5)]);
        change.block(id, &Namespace::new("db", "held"), Some(upper));
        let view = |name: &str, options| ViewRecord { name: name.to_owned(), options: json(options) };
        let over_sharded = view("view", r#"{"viewOn": "ranged", "pipeline": [{"$project": {"k": 0}}]}"#);
        change
            .put_views("db", vec![over_sharded, view("plainView", r#"{"viewOn": "plain", "pipeline": []}"#)]);
        change.put_database("elsewhere", "rs1".to_owned(), Vec::new());
    });
    catalog
}

fn describe(line: &str, table: &Table) -> String {
    let body = json(line);
    let body = body.doc().with("$db", body.doc().str("$db").unwrap_or("db"));
    let message = Message { body, sequences: Vec::new() };
    match Command::parse(&message).and_then(|command| plan(&command, table, &|| Some(25))) {
        Err(error) => format!("{error:?}"),
        Ok(Planned { plan, access, is_blocked, .. }) => {
            let kind = if access.writes { "writes" } else { "reads" };
            let held = if is_blocked { "; waits for a hold" } else { "" };
            let expires = if access.must_expire { "; expires" } else { "" };
            format!("{plan:?}\n  {kind} {:?} on {:?}{held}{expires}", access.namespaces, access.shards)
        }
    }
}

pub fn lists() -> Vec<PathBuf> {
    let files =
        std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src/core/plan/golden")).unwrap();
    let mut lists: Vec<_> = files
        .map(|file| file.unwrap().path())
        .filter(|path| path.extension().is_some_and(|end| end == "jsonl"))
        .collect();
    assert!(!lists.is_empty());
    lists.sort();
    lists
}

#[test]
fn plans_match_their_golden_files() {
    let catalog = cluster();
    for path in lists() {
        let mut plans = String::new();
        for line in std::fs::read_to_string(&path).unwrap().lines() {
            writeln!(plans, "{line}\n  {}\n", describe(line, &catalog.table)).unwrap();
        }
        insta::with_settings!({ snapshot_path => "golden", prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!(path.file_stem().unwrap().to_str().unwrap(), plans);
        });
    }
}
