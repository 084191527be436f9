"""MongoDB's command-line tools, found on PATH, on sharded collections."""

import json
import os
import subprocess

import bson
import pytest
from samples import COUNT, chunks_of, contents, reading, readings

from run import SHARDGATE


def run(tool, *arguments):
    command = [tool, "--uri", os.environ["MONGODB_URI"], *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def naming(collection):
    return ["--db", collection.database.name, "--collection", collection.name]


def test_dump_and_restore_a_database(new_database, new_collection, tmp_path):
    db = new_database()
    sharded, plain = (new_collection(layout, db) for layout in ("hashed", "unsharded"))
    for collection in (sharded, plain):
        collection.insert_many(readings())
    sharded.create_index("rank")
    db.create_collection("first", viewOn=sharded.name, pipeline=[{"$match": {"k": {"$lt": 9}}}])
    indexes = sharded.index_information()

    run("mongodump", "--db", db.name, "--out", tmp_path)
    dumped = bson.decode_all((tmp_path / db.name / f"{sharded.name}.bson").read_bytes())
    assert sorted(dumped, key=lambda document: document["_id"]) == readings()

    # Into a collection that is sharded beforehand, as a restore of a large one is done.
    copy = new_database()
    db.client.admin.command("shardCollection", f"{copy.name}.{sharded.name}", key={"k": "hashed"})
    renaming = ["--nsFrom", f"{db.name}.*", "--nsTo", f"{copy.name}.*"]
    run("mongorestore", "--stopOnError", *renaming, tmp_path)
    assert contents(copy[sharded.name]) == contents(copy[plain.name]) == readings()
    assert copy[sharded.name].index_information() == indexes
    assert contents(copy.first) == readings()[:9]

    # A dump doesn't hold the shard key, so dropping first leaves the collection unsharded.
    sharded.update_many({}, {"$set": {"n": 1}})
    run("mongorestore", "--stopOnError", "--drop", tmp_path)
    assert contents(sharded) == readings()
    assert chunks_of(sharded) == []
    findings = db.client.admin.command("diagnoseCluster")["findings"]
    (finding,) = (own for own in findings if own.get("ns") == sharded.full_name)
    assert f'sh.shardCollection("{sharded.full_name}", {{k: "hashed"}}' in finding["cure"]


def test_restore_users_and_then_indexes(new_database, new_collection, tmp_path):
    db = new_database()
    collection = new_collection("ranged", db)
    collection.insert_many(readings())
    collection.create_index([("k", 1), ("rank", 1)], unique=True)
    db.command("createRole", "reader", privileges=[], roles=["read"])
    db.command("createUser", "ann", pwd="pencil", roles=["reader"])
    indexes = collection.index_information()
    run("mongodump", "--db", db.name, "--dumpDbUsersAndRoles", "--out", tmp_path)
    db.command("dropUser", "ann")
    db.command("createUser", "bob", pwd="pencil", roles=[])

    run("mongorestore", "--db", db.name, "--drop", "--restoreDbUsersAndRoles", tmp_path / db.name)
    assert [user["user"] for user in db.command("usersInfo")["users"]] == ["ann"]
    assert (contents(collection), collection.index_information()) == (readings(), indexes)
    db.command("dropUser", "ann")
    db.command("dropRole", "reader")


def test_mongorestore_loads_a_backup_unless_it_is_unfinished(
    new_database, new_collection, tmp_path
):
    db, copy = new_database(), new_database()
    sharded, odd, long = new_collection("hashed", db), db["é/ +%"], db["é/" * 40]
    for collection in (sharded, odd, long):
        collection.insert_many(readings())
    sharded.create_index("rank", partialFilterExpression={"k": {"$gt": bson.Int64(5)}})
    db.create_collection("first", viewOn=sharded.name, pipeline=[{"$match": {"k": {"$lt": 9}}}])
    db.create_collection("series", timeseries={"timeField": "at"})
    db.series.insert_one({"_id": 1, "at": bson.DatetimeMS(0)})
    backup = [SHARDGATE, "backup", "--uri", os.environ["MONGODB_URI"], "--to", tmp_path]
    subprocess.run(backup, check=True, timeout=120)

    names = ["--nsInclude", f"{db.name}.*", "--nsFrom", f"{db.name}.*", "--nsTo", f"{copy.name}.*"]
    (tmp_path / ".unfinished").mkdir()
    with pytest.raises(AssertionError, match="unfinished"):
        run("mongorestore", *names, tmp_path)
    (tmp_path / ".unfinished").rmdir()
    run("mongorestore", "--stopOnError", *names, tmp_path)
    assert contents(copy[sharded.name]) == contents(copy[odd.name]) == readings()
    assert contents(copy[long.name]) == readings()
    assert copy[sharded.name].index_information() == sharded.index_information()
    assert (contents(copy.first), contents(copy.series)) == (readings()[:9], contents(db.series))


def test_export_sorted_and_import(emptied, tmp_path):
    source, target, file = emptied("ranged"), emptied("hashed"), tmp_path / "readings.json"
    source.insert_many(readings())
    run("mongoexport", *naming(source), "--sort", '{"rank": 1}', "--out", file)
    exported = [json.loads(line) for line in file.read_text().splitlines()]
    assert exported == sorted(readings(), key=lambda document: document["rank"])
    run("mongoimport", *naming(target), "--stopOnError", file)
    assert contents(target) == readings()


def test_export_a_page_as_csv(ranged):
    ranged.insert_many(readings())
    page = ["--query", '{"at.zone": 0}', "--sort", '{"k": 1}', "--skip", 32, "--limit", 3]
    printed = run("mongoexport", *naming(ranged), *page, "--type", "csv", "--fields", "k,n")
    assert printed.split() == ["k,n", "96,0", "99,0", "102,0"]


@pytest.mark.parametrize("mode", ["upsert", "merge"])
def test_import_upserts_by_id_alone(emptied, tmp_path, mode):
    collection, file = emptied("hashed"), tmp_path / "changes.json"
    collection.insert_many(readings()[:10])
    changed = [reading(k, n=1) for k in range(5, 20)]
    file.write_text("\n".join(map(json.dumps, changed)))
    run("mongoimport", *naming(collection), "--stopOnError", "--mode", mode, file)
    assert contents(collection) == readings()[:5] + changed
    assert all(collection.find_one({"k": k}) for k in range(20))


def test_mongofiles_puts_and_gets(new_database, tmp_path):
    db = new_database()
    db.client.admin.command("shardCollection", f"{db.name}.fs.chunks", key={"files_id": "hashed"})
    original, fetched = tmp_path / "original", tmp_path / "fetched"
    original.write_bytes(os.urandom(1_000_000))
    run("mongofiles", "--db", db.name, "--local", original, "put", "photo")
    run("mongofiles", "--db", db.name, "--local", fetched, "get", "photo")
    assert fetched.read_bytes() == original.read_bytes()


def test_mongostat_sees_a_router_that_counts_inserts(ranged, first_router):
    def inserted():
        fields = "opcounters.insert=inserted,repl,conn"
        (row,) = json.loads(run("mongostat", "--json", "--rowcount", 1, "-o", fields)).values()
        assert row["repl"] == "RTR" and int(row["conn"]) > 0
        return int(row["inserted"])

    before = inserted()
    first_router[ranged.database.name][ranged.name].insert_many(readings())
    assert inserted() >= before + COUNT
