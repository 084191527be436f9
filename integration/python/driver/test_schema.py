import pytest
from pymongo.errors import DuplicateKeyError, OperationFailure
from samples import COUNT, chunks_of, contents, ids, reading, readings


@pytest.mark.parametrize("layout", ["unsharded", "hashed"])
def test_an_index_is_built_on_every_shard_and_dropped(new_collection, layout):
    collection = new_collection(layout)
    collection.insert_many(readings())
    name = collection.create_index("rank")
    assert collection.index_information()[name]["key"] == [("rank", 1)]
    # A hint fails on any shard that lacks the index.
    assert len(list(collection.find().hint(name))) == COUNT
    collection.drop_index(name)
    assert name not in collection.index_information()
    for k in range(10):
        with pytest.raises(OperationFailure):
            collection.find_one({"k": k}, hint=name)


def test_a_unique_index_holds_on_any_field(new_collection):
    collection = new_collection("hashed")
    collection.create_index("mail", unique=True)
    collection.insert_many(reading(k, mail=f"m{k}") for k in range(10))
    for k in range(10):
        with pytest.raises(DuplicateKeyError) as refusal:
            collection.insert_one(reading(100, mail=f"m{k}"))
        assert refusal.value.details["keyValue"] == {"mail": f"m{k}"}


def test_a_unique_index_may_start_with_the_key(new_collection):
    collection = new_collection("hashed")
    collection.create_index(["k", "rank"], unique=True)
    collection.insert_many(readings())
    for k in range(10):
        with pytest.raises(DuplicateKeyError):
            collection.insert_one(reading(k, _id=-1))


def test_existing_documents_are_sharded_in_place(client, new_collection, shards):
    collection = new_collection("unsharded")
    collection.insert_many(readings())
    collection.create_index("k")
    client.admin.command("shardCollection", collection.full_name, key={"k": 1})
    assert [chunk["shard"] for chunk in chunks_of(collection)] == [shards[0]]
    assert contents(collection) == readings()


def test_drop_reaches_every_shard(client, new_collection):
    collection = new_collection("hashed")
    collection.insert_many(readings())
    collection.drop()
    assert collection.name not in collection.database.list_collection_names()
    assert chunks_of(collection) == []
    # Spreading it again would bring back whatever a shard had kept.
    client.admin.command("shardCollection", collection.full_name, key={"k": "hashed"})
    collection.insert_one(reading(1))
    assert ids(collection) == [1]


def test_drop_database_reaches_every_shard(client, new_database, new_collection):
    db = new_database()
    collections = [new_collection(layout, db) for layout in ("hashed", "unsharded")]
    for collection in collections:
        collection.insert_many(readings())
    assert db.name in client.list_database_names()
    client.drop_database(db)
    assert db.name not in client.list_database_names()
    assert client.config.databases.find_one({"_id": db.name}) is None
    client.admin.command("shardCollection", collections[0].full_name, key={"k": "hashed"})
    assert [ids(collection) for collection in collections] == [[], []]
