import time

import pytest
from pymongo import DeleteMany, DeleteOne, InsertOne, UpdateMany, UpdateOne, WriteConcern
from pymongo.errors import BulkWriteError, DuplicateKeyError, WriteError
from samples import COUNT, contents, ids, key_of, reading, readings

INCREMENT = {"$inc": {"n": 1}}


def errors_of(refusal):
    return [(error["index"], error["code"]) for error in refusal.value.details["writeErrors"]]


def test_inserted_documents_come_back_once(filled):
    assert contents(filled) == readings()
    with pytest.raises(DuplicateKeyError):
        filled.insert_one(reading(250))


def test_update_replace_and_delete_by_key(filled):
    result = filled.update_one(key_of(5), INCREMENT)
    assert (result.matched_count, result.modified_count) == (1, 1)
    result = filled.update_one(key_of(5), {"$set": {"n": 1}})
    assert (result.matched_count, result.modified_count) == (1, 0)
    assert filled.replace_one(key_of(160), reading(160, n=9)).modified_count == 1
    assert filled.delete_one(key_of(290)).deleted_count == 1
    assert filled.delete_one(key_of(290)).deleted_count == 0
    assert contents(filled, {"n": {"$gt": 0}}) == [reading(5, n=1), reading(160, n=9)]
    assert ids(filled) == [k for k in range(COUNT) if k != 290]


def test_update_and_delete_by_id_alone(filled):
    spread = [3, 151, 299]
    for k in spread:
        result = filled.update_one({"_id": k}, INCREMENT)
        assert (result.matched_count, result.modified_count) == (1, 1)
    assert contents(filled, {"n": 1}) == [reading(k, n=1) for k in spread]
    for k in spread:
        assert filled.delete_one({"_id": k}).deleted_count == 1
        assert filled.update_one({"_id": k}, INCREMENT).matched_count == 0
    assert ids(filled) == [k for k in range(COUNT) if k not in spread]


def test_upsert_by_key_inserts_then_updates(empty):
    for k in (3, 151, 299):
        change = {**INCREMENT, "$setOnInsert": {"_id": k}}
        assert empty.update_one(key_of(k), change, upsert=True).upserted_id == k
        assert empty.update_one(key_of(k), change, upsert=True).matched_count == 1
        assert empty.find_one(key_of(k))["n"] == 2
    assert ids(empty) == [3, 151, 299]


def test_update_many_and_delete_many_sum_over_shards(filled):
    result = filled.update_many({"rank": {"$lt": 120}}, INCREMENT)
    assert (result.matched_count, result.modified_count) == (120, 120)
    assert filled.delete_many({"n": 0}).deleted_count == COUNT - 120
    assert ids(filled) == [document["_id"] for document in readings() if document["rank"] < 120]


def test_an_ordered_insert_stops_at_its_first_error(empty):
    empty.insert_many([reading(151), reading(2)])
    with pytest.raises(BulkWriteError) as refusal:
        empty.insert_many(reading(k) for k in (1, 250, 151, 3, 2, 260))
    assert errors_of(refusal) == [(2, 11000)]
    assert refusal.value.details["nInserted"] == 2
    assert ids(empty) == [1, 2, 151, 250]


def test_an_unordered_insert_reports_every_error(empty):
    empty.insert_many([reading(151), reading(2)])
    with pytest.raises(BulkWriteError) as refusal:
        empty.insert_many((reading(k) for k in (1, 250, 151, 3, 2, 260)), ordered=False)
    assert errors_of(refusal) == [(2, 11000), (4, 11000)]
    assert refusal.value.details["nInserted"] == 4
    assert ids(empty) == [1, 2, 3, 151, 250, 260]


@pytest.mark.parametrize("ordered", [True, False], ids=["ordered", "unordered"])
def test_update_errors_and_upserts_keep_the_clients_indexes(filled, ordered):
    filled.update_many({"k": {"$in": [151, 4]}}, {"$set": {"text": "a"}})
    type_mismatch = {"$inc": {"text": 1}}
    updates = [
        UpdateOne(key_of(250), INCREMENT),
        UpdateOne(key_of(-1), {"$set": {"_id": -1}}, upsert=True),
        UpdateOne(key_of(151), type_mismatch),
        UpdateOne(key_of(500), {"$set": {"_id": 500}}, upsert=True),
        UpdateOne(key_of(4), type_mismatch),
        UpdateOne(key_of(5), INCREMENT),
    ]
    with pytest.raises(BulkWriteError) as refusal:
        filled.bulk_write(updates, ordered=ordered)
    upserts = [(u["index"], u["_id"]) for u in refusal.value.details["upserted"]]
    assert errors_of(refusal) == ([(2, 14)] if ordered else [(2, 14), (4, 14)])
    assert sorted(upserts) == ([(1, -1)] if ordered else [(1, -1), (3, 500)])
    assert ids(filled, {"n": 1}) == ([250] if ordered else [5, 250])


def test_a_mixed_bulk_runs_in_order(empty):
    result = empty.bulk_write(
        [
            *(InsertOne(reading(k)) for k in (1, 151, 250, 251)),
            UpdateOne({"_id": 250}, INCREMENT),
            UpdateMany({}, INCREMENT),
            UpdateOne(key_of(1), {"$mul": {"n": 10}}),
            DeleteOne(key_of(251)),
            DeleteMany({"n": 1}),
        ]
    )
    assert (result.inserted_count, result.modified_count, result.deleted_count) == (4, 6, 2)
    assert contents(empty) == [reading(1, n=10), reading(250, n=2)]


def test_an_array_is_refused_as_a_key(ranged):
    ranged.insert_one(reading(1))
    with pytest.raises(WriteError):
        ranged.insert_one({"_id": 2, "k": [1, 101]})
    with pytest.raises(WriteError):
        ranged.update_one({"k": 1}, {"$set": {"k": [1, 101]}})
    assert contents(ranged) == [reading(1)]


def test_unacknowledged_writes_arrive_and_get_no_reply(empty, connect):
    # One connection, so a stray reply would be taken for the answer to the next command.
    with connect(maxPoolSize=1) as client:
        same = client[empty.database.name][empty.name]
        silent = same.with_options(write_concern=WriteConcern(w=0))
        assert not silent.insert_many(readings(), ordered=False).acknowledged
        wait_for(lambda: contents(same) == readings())
        silent.insert_one(reading(1))
        silent.update_many({}, INCREMENT)
        wait_for(lambda: same.count_documents({"n": 1}) == COUNT)
        silent.delete_many({})
        wait_for(lambda: same.count_documents({}) == 0)


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the write never showed"
        time.sleep(0.02)
