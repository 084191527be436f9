//! An application on the official Rust driver, with its default settings.

use bson::{Document, doc};
use futures_util::TryStreamExt;
use mongodb::error::ErrorKind;
use mongodb::options::{ReturnDocument, WriteConcern};
use mongodb::{Collection, IndexModel};
use serde::{Deserialize, Serialize};

use crate::harness::{Db, driver_code, eventually, ids, number, run, shared};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Reading {
    #[serde(rename = "_id")]
    id: i64,
    device: i64,
    value: i64,
}

fn reading(id: i64) -> Reading {
    Reading { id, device: id % 30, value: id * 7 % 300 }
}

/// 300 readings, ten for each device, spread by the device's hash.
async fn fixture(name: &str) -> (Db, Collection<Reading>) {
    let db = shared().await.db(name).await;
    db.shard("readings", doc! { "device": "hashed" }).await;
    let readings = db.database().collection("readings");
    assert_eq!(readings.insert_many((0..300).map(reading)).await.unwrap().inserted_ids.len(), 300);
    (db, readings)
}

#[test]
fn reads_are_merged_skipped_limited_and_counted() {
    run(async {
        let (_, readings) = fixture("driver_reads").await;
        assert_eq!(readings.find_one(doc! { "_id": 42 }).await.unwrap(), Some(reading(42)));
        assert_eq!(readings.find_one(doc! { "device": 99 }).await.unwrap(), None);

        let mut expected: Vec<_> = (0..300).map(reading).collect();
        expected.sort_by_key(|reading| -reading.value);
        for (skip, limit) in [(0, 0), (0, 1), (25, 120), (290, 50), (300, 5)] {
            let find = readings.find(doc! {}).sort(doc! { "value": -1 }).batch_size(17);
            let found: Vec<_> = find.skip(skip).limit(limit).await.unwrap().try_collect().await.unwrap();
            let take = if limit == 0 { 300 } else { limit as usize };
            assert_eq!(found, Vec::from_iter(expected.iter().skip(skip as usize).take(take).cloned()));
        }

        assert_eq!(readings.estimated_document_count().await.unwrap(), 300);
        assert_eq!(readings.count_documents(doc! { "value": { "$lt": 100 } }).await.unwrap(), 100);
        assert_eq!(readings.count_documents(doc! {}).skip(280).limit(50).await.unwrap(), 20);
        assert_eq!(readings.distinct("device", doc! {}).await.unwrap().len(), 30);
        let sum = doc! { "$group": { "_id": null, "total": { "$sum": "$value" } } };
        let total = readings.aggregate([sum]).await.unwrap().try_next().await.unwrap().unwrap();
        assert_eq!(number(&total, "total"), (0..300).sum::<i64>());
    });
}

#[test]
fn writes_work_with_the_key_and_by_id_alone() {
    run(async {
        let (db, readings) = fixture("driver_writes").await;
        let set = |value: i64| doc! { "$set": { "value": value } };
        assert_eq!(readings.update_one(doc! { "device": 3 }, set(-1)).await.unwrap().modified_count, 1);
        assert_eq!(readings.update_one(doc! { "_id": 4 }, set(-1)).await.unwrap().modified_count, 1);
        let done = readings.update_many(doc! { "device": { "$lt": 5 } }, set(-1)).await.unwrap();
        assert_eq!((done.matched_count, done.modified_count), (50, 48));

        let changed = Reading { value: 1000, ..reading(7) };
        assert_eq!(readings.replace_one(doc! { "_id": 7 }, &changed).await.unwrap().modified_count, 1);
        let bump = readings.find_one_and_update(doc! { "_id": 7 }, doc! { "$inc": { "value": 1 } });
        assert_eq!(bump.return_document(ReturnDocument::After).await.unwrap().unwrap().value, 1001);
        let done = readings.update_one(doc! { "_id": 300, "device": 0 }, set(5)).upsert(true).await.unwrap();
        assert_eq!(done.upserted_id, Some(300.into()));

        assert_eq!(readings.delete_one(doc! { "_id": 7 }).await.unwrap().deleted_count, 1);
        assert_eq!(readings.delete_one(doc! { "device": 8 }).await.unwrap().deleted_count, 1);
        assert_eq!(readings.delete_many(doc! { "value": -1 }).await.unwrap().deleted_count, 50);
        assert_eq!(db.placement("readings").await.concat().len(), 249);
    });
}

#[test]
fn batch_errors_carry_the_clients_indexes() {
    run(async {
        let (_, readings) = fixture("driver_batches").await;
        for (ordered, first, expected, total) in [(true, 300, vec![2], 302), (false, 400, vec![2, 4], 306)] {
            let batch = [first, first + 1, 5, first + 2, 16, first + 3].map(reading);
            let error = readings.insert_many(batch).ordered(ordered).await.unwrap_err();
            let ErrorKind::InsertMany(failure) = *error.kind else { panic!("{error}") };
            let errors = failure.write_errors.unwrap();
            assert_eq!(Vec::from_iter(errors.iter().map(|error| error.index)), expected);
            assert!(errors.iter().all(|error| error.code == 11000));
            assert_eq!(readings.count_documents(doc! {}).await.unwrap(), total);
        }
    });
}

#[test]
fn a_dropped_cursor_is_closed_on_the_shards() {
    run(async {
        let (db, readings) = fixture("driver_cursor").await;
        let cursor = readings.find(doc! {}).sort(doc! { "_id": 1 }).batch_size(2).await.unwrap();
        assert!(db.open_cursors("readings").await > 0);
        drop(cursor);
        eventually("the shards' cursors are closed", async || db.open_cursors("readings").await == 0).await;
    });
}

#[test]
fn indexes_are_made_listed_and_dropped() {
    run(async {
        let (db, readings) = fixture("driver_indexes").await;
        readings.create_index(IndexModel::builder().keys(doc! { "value": 1 }).build()).await.unwrap();
        let mut names = readings.list_index_names().await.unwrap();
        names.sort();
        assert_eq!(names, ["_id_", "device_hashed", "value_1"]);
        readings.drop_index("value_1").await.unwrap();
        assert_eq!(readings.list_index_names().await.unwrap().len(), 2);
        assert!(db.client.list_database_names().await.unwrap().contains(&db.name));
        readings.drop().await.unwrap();
        assert!(db.database().list_collection_names().await.unwrap().is_empty());
    });
}

#[test]
fn unsharded_collections_and_their_transactions_work_as_they_do_directly() {
    run(async {
        let db = shared().await.db("driver_unsharded").await;
        let (accounts, ledger) = (db.collection("accounts"), db.collection("ledger"));
        accounts.insert_one(doc! { "_id": 1, "balance": 10 }).await.unwrap();
        db.database().create_collection("ledger").await.unwrap();
        assert_eq!(driver_code(&accounts.insert_one(doc! { "_id": 1 }).await.unwrap_err()), Some(11000));

        let mut session = db.client.start_session().await.unwrap();
        for (entry, commit) in [(1, false), (2, true)] {
            session.start_transaction().write_concern(WriteConcern::majority()).await.unwrap();
            let withdraw = doc! { "$inc": { "balance": -3 } };
            accounts.update_one(doc! { "_id": 1 }, withdraw).session(&mut session).await.unwrap();
            ledger.insert_one(doc! { "_id": entry }).session(&mut session).await.unwrap();
            assert_eq!(ledger.count_documents(doc! {}).session(&mut session).await.unwrap(), 1);
            assert_eq!(ledger.count_documents(doc! {}).await.unwrap(), 0);
            let ended =
                if commit { session.commit_transaction().await } else { session.abort_transaction().await };
            ended.unwrap();
        }
        assert_eq!(db.stored(0, "accounts").await, [doc! { "_id": 1, "balance": 7 }]);
        assert_eq!(ids(&db.stored(0, "ledger").await), [2]);

        let mut changes = ledger.watch().await.unwrap().with_type::<Document>();
        ledger.insert_one(doc! { "_id": 3 }).await.unwrap();
        let event = changes.try_next().await.unwrap().unwrap();
        assert_eq!(event.get_document("documentKey").unwrap(), &doc! { "_id": 3 });
    });
}
