"""Writes, transactions, streams, logins and DDL."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from pymongo import DeleteOne, MongoClient, ReturnDocument, UpdateOne
from pymongo.client_session import ClientSession
from pymongo.collection import Collection

from bench.clusters import Document
from bench.kind import Kind, pick
from bench.reads import SUM, days, user
from bench.shop import ORDERS, USERS, Shop, order_id

WORKERS, JOBS = 32, 200
VISIT, EDIT = {"$inc": {"visits": 1}}, {"$inc": {"edits": 1}}
ACCOUNTS = USERS // 5


def events(turn: int, count: int) -> list[Document]:
    return [
        {"device": device, "turn": turn, "text": "x" * 100} for device in pick(turn, count, USERS)
    ]


def insert(collection: Collection[Document], turn: int, count: int, ordered: bool) -> int:
    return len(collection.insert_many(events(turn, count), ordered=ordered).inserted_ids)


def update(
    collection: Collection[Document], ids: list[object], change: Document, ordered: bool
) -> int:
    writes = [UpdateOne({"_id": own}, change) for own in ids]
    return collection.bulk_write(writes, ordered=ordered).modified_count


def orders(turn: int, count: int) -> list[object]:
    return [order_id(number) for number in pick(turn, count, ORDERS)]


def add_jobs(shop: Shop, turn: int) -> None:
    shop.db.jobs.delete_many({})
    shop.db.jobs.insert_many(
        [{"_id": n, "due": n * 7 % JOBS, "taken": None} for n in range(JOBS)], ordered=False
    )


def claim_jobs(shop: Shop, turn: int) -> list[int]:
    def work(worker: int) -> list[int]:
        taken, mark = [], {"$set": {"taken": worker}}
        while job := shop.db.jobs.find_one_and_update({"taken": None}, mark, sort=[("due", 1)]):
            taken.append(job["_id"])
        return taken

    with ThreadPoolExecutor(WORKERS) as pool:
        return sorted(job for taken in pool.map(work, range(WORKERS)) for job in taken)


def transfer(shop: Shop, turn: int) -> object:
    def work(session: ClientSession) -> list[int]:
        change = {"$inc": {"cents": 1}}
        accounts = pick(turn, 2, ACCOUNTS)
        return [
            shop.db.accounts.update_one({"_id": own}, change, session=session).modified_count
            for own in accounts
        ]

    with shop.client.start_session() as session:
        return session.with_transaction(work)


def book(shop: Shop, turn: int) -> object:
    def work(session: ClientSession) -> object:
        account = pick(turn, 1, ACCOUNTS)[0]
        shop.db.entries.insert_one({"account": account, "cents": 5}, session=session)
        return shop.db.accounts.find_one_and_update(
            {"_id": account}, {"$inc": {"cents": 5}}, session=session
        )

    with shop.client.start_session() as session:
        return session.with_transaction(work)


def read_in_snapshot(shop: Shop, turn: int) -> object:
    with shop.client.start_session(snapshot=True) as session:
        return [
            shop.db.users.find_one({"_id": own}, session=session) for own in pick(turn, 3, USERS)
        ]


def await_event(shop: Shop, turn: int) -> object:
    with shop.db.users.watch(max_await_time_ms=10) as stream:
        shop.db.users.update_one({"_id": user(turn)}, VISIT)
        return next(stream)["documentKey"]


def log_in(shop: Shop, turn: int) -> object:
    client: MongoClient[Document] = MongoClient(shop.contender.uri)
    with client:
        return client.shop.users.find_one({"_id": user(turn)})


def build_index(shop: Shop, turn: int) -> None:
    shop.db.users.drop_index(shop.db.users.create_index("country"))


def shard_and_drop(shop: Shop, turn: int) -> None:
    shop.shard("scratch", "_id")
    shop.db.scratch.drop()


def write_totals(shop: Shop, turn: int, stage: Document) -> object:
    shop.db.orders.aggregate(
        [{"$match": days(turn, 3)}, {"$group": {"_id": "$user", "spent": SUM}}, stage]
    )
    return shop.db.totals.count_documents({}), shop.db.users.find_one({"_id": user(turn)})


WRITES = [
    Kind(
        "Insert one",
        lambda s, t: s.db.events.insert_one(events(t, 1)[0]).acknowledged,
        is_everywhere=True,
    ),
    Kind(
        "Insert one with a chosen `_id`, not the key",
        lambda s, t: s.db.events.insert_one({"_id": f"e{t}", "device": t}).inserted_id,
    ),
    Kind(
        "Insert 1,000, unordered",
        lambda s, t: insert(s.db.events, t, 1000, False),
        is_everywhere=True,
    ),
    Kind("Insert 100, ordered", lambda s, t: insert(s.db.events, t, 100, True), is_everywhere=True),
    Kind(
        "Insert 100, ordered, not retryable", lambda s, t: insert(s.unretried.events, t, 100, True)
    ),
    Kind(
        "Update by key",
        lambda s, t: s.db.users.update_one({"_id": user(t)}, VISIT).modified_count,
        is_everywhere=True,
    ),
    Kind(
        "Update by `_id`, not the key",
        lambda s, t: s.db.orders.update_one({"_id": orders(t, 1)[0]}, EDIT).modified_count,
    ),
    Kind(
        "Update by another index",
        lambda s, t: (
            s.db.users.update_one({"email": f"u{user(t)}@example.com"}, VISIT).modified_count
        ),
    ),
    Kind(
        "Upsert by key",
        lambda s, t: s.db.users.update_one({"_id": -1 - t}, VISIT, upsert=True).upserted_id,
    ),
    Kind(
        "`findAndModify` by key",
        lambda s, t: s.db.users.find_one_and_update(
            {"_id": user(t)}, VISIT, return_document=ReturnDocument.AFTER
        ),
    ),
    Kind(
        "`updateMany` of 140",
        lambda s, t: s.db.orders.update_many(days(t, 0.1), EDIT).modified_count,
    ),
    Kind(
        "200 updates by key, unordered",
        lambda s, t: update(s.db.users, [*pick(t, 200, USERS)], VISIT, False),
    ),
    Kind(
        "200 updates by key, ordered",
        lambda s, t: update(s.db.users, [*pick(t, 200, USERS)], VISIT, True),
        is_everywhere=True,
    ),
    Kind(
        "200 updates by `_id`, unordered",
        lambda s, t: update(s.db.orders, orders(t, 200), EDIT, False),
        is_everywhere=True,
    ),
    Kind(
        "200 updates by `_id`, ordered",
        lambda s, t: update(s.db.orders, orders(t, 200), EDIT, True),
    ),
    Kind(
        "200 deletes by key, unordered",
        lambda s, t: (
            s.db.jobs.bulk_write(
                [DeleteOne({"_id": n}) for n in range(JOBS)], ordered=False
            ).deleted_count
        ),
        add_jobs,
    ),
    Kind("32 workers claim 200 jobs", claim_jobs, add_jobs, is_everywhere=True),
    Kind(
        "Poll an empty queue",
        lambda s, t: s.db.jobs.find_one_and_update({"taken": -1}, VISIT, sort=[("due", 1)]),
    ),
    Kind("`$out`", lambda s, t: write_totals(s, t, {"$out": "totals"})),
    Kind(
        "`$merge` into a sharded collection", lambda s, t: write_totals(s, t, {"$merge": "users"})
    ),
]

OTHERS = [
    Kind("Transaction on two accounts", transfer, is_everywhere=True),
    Kind("Co-located transaction", book, is_everywhere=True),
    Kind("Three reads in a snapshot", read_in_snapshot),
    Kind("Open a stream, and await an event", await_event),
    Kind("Connect and read", log_in, is_everywhere=True),
    Kind(
        "List collections and indexes",
        lambda s, t: (
            "users" in s.db.list_collection_names(),
            sorted(s.db.users.index_information()),
        ),
    ),
    Kind("Create and drop an index", build_index),
    Kind("Shard and drop a collection", shard_and_drop),
]
