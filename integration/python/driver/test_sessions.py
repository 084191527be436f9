import pytest
from bson import Int64
from pymongo.errors import DuplicateKeyError, OperationFailure
from samples import contents, ids, key_of, reading, readings

INCREMENT = {"$inc": {"n": 1}}


@pytest.fixture
def accounts(emptied):
    accounts = emptied("unsharded")
    accounts.insert_many([reading(1), reading(2)])
    return accounts


@pytest.fixture
def session(client):
    with client.start_session() as session:
        yield session


def test_a_causal_session_reads_its_writes(empty, session):
    for k in (1, 151, 299):
        empty.insert_one(reading(k), session=session)
        assert session.operation_time and session.cluster_time
        assert empty.find_one({"_id": k}, session=session) == reading(k)


@pytest.mark.parametrize("query", [key_of(151), {"_id": 151}], ids=["by-key", "by-id"])
def test_a_retried_update_applies_once(filled, connect, query):
    update = {"update": filled.name, "updates": [{"q": query, "u": INCREMENT}]}
    # A client of its own, since the driver doesn't know that this session's number is used.
    with connect() as client, client.start_session() as session:
        for _ in range(2):
            reply = client[filled.database.name].command(
                {**update, "txnNumber": Int64(1)}, session=session
            )
            assert (reply["n"], reply["nModified"]) == (1, 1)
    assert contents(filled, {"n": {"$ne": 0}}) == [reading(151, n=1)]


def test_a_retried_insert_batch_applies_once(empty, connect):
    documents = [reading(k) for k in (1, 151, 299, 2)]
    insert = {"insert": empty.name, "documents": documents, "txnNumber": Int64(1)}
    with connect() as client, client.start_session() as session:
        for _ in range(2):
            reply = client[empty.database.name].command(insert, session=session)
            assert (reply["n"], reply.get("writeErrors")) == (4, None)
    assert ids(empty) == [1, 2, 151, 299]


def test_a_transaction_shows_only_once_committed(accounts, new_collection, session):
    ledger = new_collection("unsharded")
    with session.start_transaction():
        accounts.update_many({}, INCREMENT, session=session)
        ledger.insert_one({"_id": 1}, session=session)
        assert [d["n"] for d in accounts.find(batch_size=1, session=session)] == [1, 1]
        assert (ids(accounts, {"n": 1}), ids(ledger)) == ([], [])
    assert (ids(accounts, {"n": 1}), ids(ledger)) == ([1, 2], [1])


def test_a_transaction_on_every_shard_commits_whole(filled, new_collection, session):
    outbox = new_collection("unsharded")
    with session.start_transaction():
        filled.delete_one(key_of(299), session=session)
        changed = filled.update_many({}, INCREMENT, session=session).modified_count
        outbox.insert_one({"_id": 1}, session=session)
        assert filled.count_documents({"n": 1}, session=session) == changed
        assert (contents(filled), ids(outbox)) == (readings(), [])
    assert (contents(filled), ids(outbox)) == ([reading(k, n=1) for k in range(299)], [1])


def test_a_failed_write_aborts_its_transaction_on_every_shard(filled, session):
    def deposit(session):
        filled.update_many({}, INCREMENT, session=session)
        filled.insert_one(reading(151), session=session)

    with pytest.raises(DuplicateKeyError):
        session.with_transaction(deposit)
    assert contents(filled) == readings()


def test_a_snapshot_session_keeps_to_one_moment_on_every_shard(filled, client):
    with client.start_session(snapshot=True) as session:
        assert filled.find_one(key_of(1), session=session) == reading(1)
        filled.update_many({}, INCREMENT)
        assert list(filled.find(sort=[("_id", 1)], session=session)) == readings()


def test_a_commit_can_be_repeated(accounts, session):
    session.start_transaction()
    accounts.update_one({"_id": 1}, INCREMENT, session=session)
    session.commit_transaction()
    session.commit_transaction()
    assert contents(accounts) == [reading(1, n=1), reading(2)]


def test_an_aborted_transaction_leaves_nothing(accounts, session):
    session.start_transaction()
    accounts.delete_many({}, session=session)
    session.abort_transaction()
    assert accounts.update_many({}, INCREMENT).modified_count == 2


def test_a_failed_write_aborts_its_transaction(accounts, session):
    session.start_transaction()
    accounts.insert_one(reading(3), session=session)
    with pytest.raises(DuplicateKeyError):
        accounts.insert_one(reading(1), session=session)
    with pytest.raises(OperationFailure) as refusal:
        session.commit_transaction()
    assert refusal.value.code == 251
    assert ids(accounts) == [1, 2]


def test_a_write_conflict_is_labelled_transient(accounts, client, session):
    with session.start_transaction(), client.start_session() as rival:
        accounts.update_one({"_id": 1}, INCREMENT, session=session)
        rival.start_transaction()
        with pytest.raises(OperationFailure) as conflict:
            accounts.update_one({"_id": 1}, INCREMENT, session=rival)
    assert conflict.value.code == 112
    assert conflict.value.has_error_label("TransientTransactionError")
    assert accounts.find_one(1)["n"] == 1
