import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from samples import COUNT, chunks_of, contents, ids, readings


def move(collection, k, shard, **options):
    admin = collection.database.client.admin
    admin.command("moveChunk", collection.full_name, find={"k": k}, to=shard, **options)


def test_writes_count_once_while_a_chunk_moves(new_collection, shards):
    collection = new_collection("ranged")
    collection.insert_many(readings())
    moved = threading.Event()

    def until_moved(values):
        return itertools.takewhile(lambda _: not moved.is_set(), values)

    def increment(field):
        acknowledged = Counter()
        for k in until_moved(itertools.cycle(range(90, 210))):
            assert collection.update_one({field: k}, {"$inc": {"n": 1}}).modified_count == 1
            acknowledged[k] += 1
        return acknowledged

    def insert():
        numbers = until_moved(itertools.count(COUNT))
        return [collection.insert_one({"_id": i, "k": 150.5, "n": 0}).inserted_id for i in numbers]

    def scan():
        for _ in until_moved(itertools.count()):
            assert ids(collection, {"_id": {"$lt": COUNT}}) == list(range(COUNT))

    with ThreadPoolExecutor(4) as pool:
        by_key, by_id = pool.submit(increment, "k"), pool.submit(increment, "_id")
        inserts, scans = pool.submit(insert), pool.submit(scan)
        try:
            for shard in (shards[0], shards[2], shards[1]):
                move(collection, 150, shard, _waitForDelete=True)
                assert chunks_of(collection)[1]["shard"] == shard
        finally:
            moved.set()

    scans.result()
    assert by_key.result() and by_id.result() and inserts.result()
    assert ids(collection) == [*range(COUNT), *inserts.result()]
    found = Counter({document["_id"]: document["n"] for document in collection.find()})
    assert +found == by_key.result() + by_id.result()


def test_an_open_cursor_outlives_a_move(new_collection, shards):
    collection = new_collection("ranged")
    collection.insert_many(readings())
    move(collection, 250, shards[0], _waitForDelete=True)
    cursor = collection.find(batch_size=10).sort("k")
    first = next(cursor)
    move(collection, 150, shards[2])
    assert collection.count_documents({}) == COUNT
    assert [first, *cursor] == readings()
    assert contents(collection) == readings()
