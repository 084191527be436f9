import pytest
from bson import Decimal128, Int64
from pymongo.errors import CursorNotFound, OperationFailure
from samples import COUNT, contents, ids, key_of, reading, readings

QUERIES = [
    ({"k": 7}, lambda k: k == 7),
    (key_of(250), lambda k: k == 250),
    ({"_id": 199}, lambda k: k == 199),
    ({"at.zone": 1}, lambda k: k % 3 == 1),
    ({"k": {"$in": [1, 100, 299, 1000]}}, lambda k: k in (1, 100, 299)),
    ({"k": {"$in": []}}, lambda k: False),
    ({"k": {"$gte": 100, "$lte": 200}}, lambda k: 100 <= k <= 200),
    ({"k": {"$gt": 99, "$lt": 100}}, lambda k: False),
    ({"k": {"$ne": 1}}, lambda k: k != 1),
    ({"$and": [{"k": 150}, {"n": 0}]}, lambda k: k == 150),
    ({"$or": [{"k": 1}, {"_id": 222}]}, lambda k: k in (1, 222)),
    ({"at.zone": 0, "k": {"$gte": 140}}, lambda k: k % 3 == 0 and k >= 140),
]


def test_filters_find_and_count_the_same_documents(filled):
    for query, matches in QUERIES:
        expected = [k for k in range(COUNT) if matches(k)]
        assert ids(filled, query) == expected, query
        assert filled.count_documents(query) == len(expected), query
        assert filled.database.command("count", filled.name, query=query)["n"] == len(expected)


def test_equal_numbers_of_any_type_find_the_same_key(filled):
    for k in (101.0, Int64(101), Decimal128("101")):
        assert filled.find_one({"k": k, "at.zone": 2}) == reading(101)


def test_a_missing_key_is_null(filled):
    filled.insert_many([{"_id": -2}, {"_id": -1, "k": None, "at": {"zone": None}}])
    assert ids(filled, {"k": None, "at.zone": None}) == [-2, -1]


def test_counts_skip_and_limit_over_all_shards(filled):
    assert filled.estimated_document_count() == COUNT
    for window, expected in [({"skip": 250}, 50), ({"limit": 120}, 120), ({"skip": 400}, 0)]:
        assert filled.count_documents({}, **window) == expected
        assert filled.database.command("count", filled.name, **window)["n"] == expected
    assert filled.count_documents({}, skip=290, limit=20) == 10


def test_sorted_merge_with_skip_limit_and_small_batches(filled):
    by_rank = sorted(readings(), key=lambda document: document["rank"])
    for skip, limit, batch in [(0, 0, 7), (0, 1, 0), (95, 110, 3), (290, 50, 1), (400, 0, 2)]:
        for direction in (1, -1):
            found = filled.find(skip=skip, limit=limit, batch_size=batch).sort("rank", direction)
            assert list(found) == by_rank[::direction][skip:][: limit or None]


def test_sort_on_two_fields_that_the_projection_hides(filled):
    found = filled.find({}, {"_id": 1}, batch_size=11).sort([("at.zone", -1), ("rank", 1)])
    expected = sorted(readings(), key=lambda document: (-document["at"]["zone"], document["rank"]))
    assert list(found) == [{"_id": document["_id"]} for document in expected]


def test_sort_on_arrays_and_mixed_types(ranged):
    values = {1: [1, 9], 101: 5, 2: None, 202: [], 3: "a"}
    ranged.insert_many([*(reading(k, v=v) for k, v in values.items()), reading(103)])
    for direction, expected in [(1, [202, 2, 103, 1, 101, 3]), (-1, [3, 1, 101, 2, 103, 202])]:
        assert [d["_id"] for d in ranged.find().sort([("v", direction), ("_id", 1)])] == expected


def test_unsorted_skip_and_limit_apply_once(filled):
    found = [document["_id"] for document in filled.find(skip=120, limit=150, batch_size=13)]
    assert len(found) == len(set(found)) == 150
    assert len(list(filled.find(skip=120))) == COUNT - 120


def test_batches_keep_their_size_and_a_killed_cursor_is_gone(filled, first_router):
    db = first_router[filled.database.name]
    with first_router.start_session() as session:
        first = db.command("find", filled.name, sort={"k": 1}, batchSize=4, session=session)
        assert first["cursor"]["firstBatch"] == readings()[:4]
        cursor = first["cursor"]["id"]
        more = {"getMore": cursor, "collection": filled.name, "batchSize": 2}
        assert db.command(more, session=session)["cursor"]["nextBatch"] == readings()[4:6]
        killed = db.command("killCursors", filled.name, cursors=[cursor], session=session)
        assert killed["cursorsKilled"] == [cursor]
        with pytest.raises(CursorNotFound):
            db.command(more, session=session)


def test_a_bad_filter_keeps_the_servers_error(filled):
    with pytest.raises(OperationFailure) as refusal:
        contents(filled, {"n": {"$nonsense": 1}})
    assert refusal.value.code == 2
