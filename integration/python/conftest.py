"""Fixtures for any router with three shards, found through MONGODB_URI."""

import os
import uuid

import pytest
from bson import Int64
from pymongo import MongoClient
from pymongo.uri_parser import parse_uri
from samples import chunks_of, readings

# Each layout is a shard key and the points that cut it into one chunk per shard.
LAYOUTS = {
    "unsharded": (None, []),
    "hashed": ({"k": "hashed"}, []),
    "ranged": ({"k": 1}, [{"k": 100}, {"k": 200}]),
    "compound": ({"at.zone": 1, "k": 1}, [{"at.zone": 0, "k": 150}, {"at.zone": 1, "k": 150}]),
    "compound-hashed": (
        {"at.zone": 1, "k": "hashed"},
        [{"at.zone": 1, "k": Int64(0)}, {"at.zone": 2, "k": Int64(0)}],
    ),
}


@pytest.fixture(scope="session")
def connect():
    def connect(**options):
        return MongoClient(os.environ["MONGODB_URI"], socketTimeoutMS=60_000, **options)

    return connect


@pytest.fixture(scope="session")
def client(connect):
    with connect() as client:
        yield client


@pytest.fixture(scope="session")
def first_router(connect):
    """A client that keeps to one router, should the URI name several."""
    first = parse_uri(os.environ["MONGODB_URI"])["nodelist"][0]
    with connect(server_selector=lambda known: [r for r in known if r.address == first]) as client:
        yield client


@pytest.fixture(scope="session")
def shards(client):
    names = sorted(shard["_id"] for shard in client.admin.command("listShards")["shards"])
    assert len(names) >= 3, "this suite needs three shards"
    return names[:3]


@pytest.fixture(scope="session")
def new_database(client, shards):
    made = []

    def new_database():
        made.append(f"pymongo_{uuid.uuid4().hex[:12]}")
        client.admin.command("enableSharding", made[-1], primaryShard=shards[0])
        return client[made[-1]]

    yield new_database
    for name in made:
        client.drop_database(name)


@pytest.fixture(scope="session")
def db(new_database):
    return new_database()


@pytest.fixture(scope="session")
def new_collection(client, db, shards):
    def new_collection(layout, database=db):
        collection = database[f"{layout}_{uuid.uuid4().hex[:8]}"]
        namespace = collection.full_name
        key, cuts = LAYOUTS[layout]
        if key is None:
            return database.create_collection(collection.name)
        client.admin.command("shardCollection", namespace, key=key)
        for cut in cuts:
            client.admin.command("split", namespace, middle=cut)
        for chunk, shard in zip(chunks_of(collection), shards if cuts else []):
            bounds = [chunk["min"], chunk["max"]]
            client.admin.command(
                "moveChunk", namespace, bounds=bounds, to=shard, _waitForDelete=True
            )
        assert {chunk["shard"] for chunk in chunks_of(collection)} >= set(shards)
        return collection

    return new_collection


@pytest.fixture(scope="session")
def emptied(new_collection):
    """Spreading a collection takes a while, so tests that change only documents share one."""
    made = {}

    def emptied(layout):
        if layout not in made:
            made[layout] = new_collection(layout)
        made[layout].delete_many({})
        return made[layout]

    return emptied


@pytest.fixture(params=LAYOUTS)
def empty(request, emptied):
    return emptied(request.param)


@pytest.fixture
def filled(empty):
    empty.insert_many(readings())
    return empty


@pytest.fixture
def ranged(emptied):
    return emptied("ranged")
