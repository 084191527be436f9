//! `shardgate backup` and `shardgate restore`.

use std::collections::BTreeSet;
use std::fs;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bson::{DateTime, Document, Timestamp, doc};

use super::{assert_balanced, open_bank, under_transfers};
use crate::harness::{Cluster, Db, code, ids, number, only, run};
use crate::operating::operator::{json, says, shardgate};

const ODD_NAME: &str = "é/../a b%";

/// Gives `shop` one of each thing that a backup must keep.
async fn furnish(db: &Db) {
    db.admin(doc! { "addShardToZone": "rs1", "zone": "EU" }).await;
    let (min, max) = (doc! { "country": "DE" }, doc! { "country": "DF" });
    db.admin(doc! { "updateZoneKeyRange": db.ns("zoned"), "min": min, "max": max, "zone": "EU" }).await;
    db.shard("zoned", doc! { "country": 1 }).await;
    db.insert("zoned", ["DE", "US"].map(|country| doc! { "_id": country, "country": country })).await;

    let validator = doc! { "mail": { "$type": "string" } };
    db.ok(doc! { "create": "users", "collation": { "locale": "en", "strength": 2 }, "validator": validator })
        .await;
    let by_key = doc! { "key": { "k": 1 }, "name": "by_key", "collation": { "locale": "simple" } };
    db.ok(doc! { "createIndexes": "users", "indexes": [by_key] }).await;
    db.ranged("users", "k", &[50]).await;
    db.insert("users", (0..90).map(|id| doc! { "_id": id, "k": id, "mail": format!("m{id}") })).await;
    db.ok(
        doc! { "insert": "users", "documents": [{ "_id": 90, "k": 90 }], "bypassDocumentValidation": true },
    )
    .await;
    db.ok(doc! { "createIndexes": "users", "indexes": [{ "key": { "mail": 1 }, "name": "mail", "unique": true }] }).await;
    db.admin(doc! { "setUniqueIds": db.ns("users"), "uniqueIds": true }).await;
    db.admin(
        doc! { "shardCollection": db.ns("orders"), "key": { "user": 1 }, "colocateWith": db.ns("users") },
    )
    .await;
    db.insert("orders", (0..90).map(|id| doc! { "_id": id, "user": id })).await;
    db.admin(
        doc! { "configureCollectionBalancing": db.ns("users"), "chunkSize": 7, "enableBalancing": false },
    )
    .await;

    db.ok(doc! { "create": "few", "viewOn": "users", "pipeline": [{ "$match": { "k": { "$lt": 3 } } }], "collation": { "locale": "en", "strength": 2 } }).await;
    db.ok(doc! { "create": "log", "capped": true, "size": 4096 }).await;
    db.insert("log", [3, 1, 2].map(|id| doc! { "_id": id })).await;
    db.ok(doc! { "create": "series", "timeseries": { "timeField": "at", "metaField": "of" } }).await;
    db.ok(doc! { "create": "clustered", "clusteredIndex": { "key": { "_id": 1 }, "unique": true } }).await;
    db.insert("clustered", [doc! { "_id": 1 }]).await;
    db.insert("system.js", [doc! { "_id": "one", "value": 1 }]).await;
    let large = doc! { "_id": 2, "pad": "x".repeat(16 * 1024 * 1024 - 24) };
    db.insert(ODD_NAME, [doc! { "_id": 1, "inner": { "at": Timestamp { time: 0, increment: 0 } } }]).await;
    db.collection(ODD_NAME).insert_one(large).await.unwrap();
    db.insert("away", [doc! { "_id": 1 }]).await;
    db.admin(doc! { "moveCollection": db.ns("away"), "toShard": "rs1" }).await;
    db.ok(doc! { "createRole": "clerk", "privileges": [], "roles": ["read"] }).await;
    db.ok(doc! { "createUser": "ana", "pwd": "pencil", "roles": ["clerk"] }).await;
    db.set("chunksize", doc! { "value": 33 }).await;
}

/// All that a client can tell of a collection, other than its placement.
async fn description(db: &Db, name: &str) -> (Document, Vec<Document>, Option<Document>) {
    let listed = db.query(doc! { "listCollections": 1, "filter": { "name": name } }).await.remove(0);
    let mut indexes = if name == "few" { Vec::new() } else { db.query(doc! { "listIndexes": name }).await };
    indexes.sort_by_key(|index| index.get_str("name").unwrap().to_owned());
    let fields = ["key", "unique", "uniqueIds", "noBalance", "maxChunkSizeBytes", "unsplittable"];
    (only(&listed, &["type", "options"]), indexes, db.listing(name).await.map(|own| only(&own, &fields)))
}

#[test]
fn a_backup_under_transfers_and_moves_restores_onto_more_shards() {
    run(async {
        let (old, new) = tokio::join!(Cluster::start(&[1, 1]), Cluster::start(&[1, 1, 1]));
        let (bank, shop, folder) = (old.db("bank").await, old.db("shop").await, tempfile::tempdir().unwrap());
        tokio::join!(open_bank(&bank), furnish(&shop));
        // One chunk stays on rs1, so the accounts are on both shards wherever the moving one is.
        bank.split("accounts", doc! { "branch": 150 }).await;
        let (path, is_saved) = (folder.path().join("backup"), AtomicBool::new(false));
        let (backup, restore) =
            (format!("backup --to {}", path.display()), format!("restore --from {}", path.display()));
        let saving = async {
            let summary = json(&bank, &backup).await;
            is_saved.store(true, Relaxed);
            summary
        };
        // Each reading is in the series before it is among the ticks.
        let recording = async {
            for tick in (0..).take_while(|tick| *tick < 3 || !is_saved.load(Relaxed)) {
                shop.insert("series", [doc! { "_id": tick, "at": DateTime::now(), "of": tick % 3 }]).await;
                shop.insert("ticks", [doc! { "_id": tick }]).await;
                shop.ok(doc! { "delete": "ticks", "deletes": [{ "q": { "_id": tick - 2 }, "limit": 1 }] })
                    .await;
            }
        };
        let moving = async {
            for to in (0..).take_while(|_| !is_saved.load(Relaxed)) {
                bank.move_key("accounts", doc! { "branch": 150 }, to % 2).await;
            }
        };
        shop.insert("series", [doc! { "_id": -1, "at": DateTime::now() }]).await;
        shop.insert("ticks", [doc! { "_id": -1 }]).await;
        let (summary, (), ()) =
            under_transfers(&bank, async { tokio::join!(saving, recording, moving) }).await;
        says(&bank, &backup, 1, "is not empty").await;

        let (bank, copy) = (new.shards.db(&new.proxy, "bank").await, new.shards.db(&new.proxy, "shop").await);
        let file = path.join("bank/accounts.bson");
        let whole = fs::read(&file).unwrap();
        let mut flipped = whole.clone();
        flipped[whole.len() - 2] ^= 1;
        for damaged in [&flipped[..], &whole[..whole.len() - 1], &[]] {
            fs::write(&file, damaged).unwrap();
            says(&bank, &restore, 1, "accounts.bson is damaged").await;
        }
        fs::write(&file, whole).unwrap();
        says(&bank, &format!("restore --from {}", folder.path().display()), 1, "unfinished backup").await;
        says(&bank, &format!("{restore} --only bank.nothing"), 1, "the backup has no").await;
        says(&bank, &format!("{restore} --dry-run"), 0, "nothing was changed").await;
        assert_eq!(bank.query(doc! { "listCollections": 1 }).await, []);

        // This is what a restore that was killed leaves.
        bank.insert("shardgate.restore.0.0", [doc! {}]).await;
        assert_eq!(json(&bank, &restore).await["documents"], summary["documents"]);
        assert_eq!(bank.query(doc! { "listCollections": 1 }).await.len(), 2);
        assert_balanced(&bank).await;
        let (series, ticks) =
            (ids(&copy.find("series", doc! {}).await), ids(&copy.find("ticks", doc! {}).await));
        let last = *ticks.last().unwrap();
        assert!(
            ticks.len() <= 3 && [last, last + 1].contains(series.last().unwrap()),
            "{ticks:?} {series:?}"
        );
        assert_eq!(series, Vec::from_iter(-1..series.len() as i64 - 1));
        for name in ["zoned", "users", "orders", "few", "log", "clustered", "system.js", ODD_NAME, "away"] {
            assert_eq!(description(&copy, name).await, description(&shop, name).await);
            assert!(copy.find(name, doc! {}).await == shop.find(name, doc! {}).await, "{name}");
        }
        assert_eq!(description(&copy, "series").await, description(&shop, "series").await);
        assert_eq!(ids(&copy.query(doc! { "find": "log" }).await), [3, 1, 2]);
        for (db, name, least) in [(&bank, "accounts", 30), (&bank, "transfers", 0), (&copy, "users", 15)] {
            assert!(db.counts(name).await.iter().all(|count| *count >= least), "{name}");
            assert_eq!(BTreeSet::from_iter(db.owners(name).await).len(), 3);
        }
        let group = async |name| copy.listing(name).await.unwrap().get_object_id("colocation").unwrap();
        assert_eq!(
            (group("orders").await, copy.owners("orders").await),
            (group("users").await, copy.owners("users").await)
        );
        assert_eq!(copy.stored(1, "zoned").await[0].get_str("country").unwrap(), "DE");
        assert_eq!(copy.config("tags", doc! {}).await[0].get_str("ns").unwrap(), "shop.zoned");
        assert_eq!(number(&copy.config("settings", doc! { "_id": "chunksize" }).await[0], "value"), 33);
        assert_eq!(
            code(&copy.reply(doc! { "insert": "users", "documents": [{ "k": 89, "mail": "M1" }] }).await),
            Some(11000)
        );
        let user =
            copy.direct(2).run_command(doc! { "usersInfo": "ana", "showPrivileges": true }).await.unwrap();
        assert!(user.to_string().contains("\"read\""), "{user}");

        bank.ok(doc! { "delete": "accounts", "deletes": [{ "q": {}, "limit": 0 }] }).await;
        copy.insert("orders", [doc! { "_id": 1000, "user": 1 }]).await;
        says(&bank, &restore, 1, "already has bank.accounts").await;
        says(&bank, &format!("{restore} --only bank.accounts --overwrite"), 0, "200 documents").await;
        assert_balanced(&bank).await;
        assert_eq!(copy.find("orders", doc! {}).await.len(), 91);
        for only in ["shop.orders", "shop"] {
            says(&bank, &format!("{restore} --only {only} --overwrite"), 0, "Restored").await;
            assert_eq!(
                (copy.find("orders", doc! {}).await.len(), group("orders").await),
                (90, group("users").await)
            );
        }
        says(&bank, "check", 0, "").await;

        // A direct client has got around a global index, and the two documents with one `_id` will share a shard.
        let twins = old.db("twins").await;
        twins.ranged("c", "k", &[1]).await;
        twins.insert("c", [doc! { "_id": 1, "k": 0, "u": 0 }, doc! { "_id": 1, "k": 1, "u": 1 }]).await;
        twins.ok(doc! { "createIndexes": "c", "indexes": [{ "key": { "u": 1 }, "name": "u", "unique": true }] }).await;
        twins.insert("c", (2..30).map(|id| doc! { "_id": id, "k": id, "u": id })).await;
        twins.direct(1).collection("c").insert_one(doc! { "_id": 30, "k": 30, "u": 0 }).await.unwrap();
        twins.direct(0).collection("c").insert_one(doc! { "_id": 31, "k": -1, "u": 29 }).await.unwrap();
        let path = folder.path().join("twins");
        json(&twins, &format!("backup --to {}", path.display())).await;
        let (exit, text) = shardgate(&bank, &format!("restore --from {} --only twins", path.display())).await;
        assert!(
            exit == 3
                && text.contains("twins.c lacks the index")
                && text.contains("twins.c lacks 1 documents"),
            "{text}"
        );
        let aside = text.split_once("They are in twins.").unwrap().1.split_once(',').unwrap().0;
        let twins = new.shards.db(&new.proxy, "twins").await;
        assert_eq!(twins.find(aside, doc! { "document._id": 1 }).await.len(), 1);
        assert_eq!(twins.find("c", doc! {}).await.len(), 31);
    });
}
