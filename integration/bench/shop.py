"""The data of a small shop, which is the same on every contender."""

from __future__ import annotations

import random
from collections.abc import Iterable
from contextlib import ExitStack
from datetime import datetime, timedelta
from typing import Any

from bson import ObjectId
from pymongo import GEOSPHERE, TEXT, MongoClient

from bench.clusters import Contender, Document

USERS, ORDERS, PRODUCTS, CATEGORIES = 10_000, 100_000, 2000, 1000
WORDS = ["red", "green", "blue", "wool", "steel", "oak", "small", "large", "light", "heavy"]
STATES = ["new", "paid", "sent", "done", "void"]
START = datetime(2020, 1, 1)

# Each has its key, and how many chunks it starts with. Different counts keep their chunks apart.
LAYOUTS = {
    "users": ("_id", 3),
    "orders": ("user", 6),
    "products": ("_id", 9),
    "categories": ("_id", 3),
    "events": ("device", 3),
    "jobs": ("_id", 3),
    "accounts": ("_id", 3),
}
INDEXES: dict[str, list[list[tuple[str, Any]]]] = {
    "users": [[("email", 1)]],
    "orders": [[("user", 1), ("placed", -1)], [("placed", 1)], [("product", 1)]],
    "products": [[("title", TEXT)], [("place", GEOSPHERE)]],
    "categories": [[("parent", 1)]],
    "jobs": [[("taken", 1), ("due", 1)]],
    "entries": [[("account", 1)]],
}


def order_id(number: int) -> ObjectId:
    return ObjectId(f"{0x5E000000 + number:08x}{number:016x}")


class Shop:
    def __init__(self, stack: ExitStack, contender: Contender) -> None:
        self.contender, self.client = contender, contender.client
        self.db = self.client.shop
        unretried: MongoClient[Document] = MongoClient(contender.uri, retryWrites=False)
        self.unretried = stack.enter_context(unretried).shop

    def shard(self, name: str, key: str, **options: Any) -> None:
        """A plain set gets the same index."""
        if self.contender.is_sharded:
            self.client.admin.command(
                "shardCollection", f"shop.{name}", key={key: "hashed"}, **options
            )
        else:
            self.db[name].create_index([(key, "hashed")])

    def fill(self) -> None:
        for name, (key, chunks) in LAYOUTS.items():
            self.shard(name, key, numInitialChunks=chunks)
        is_ours = self.contender.name == "shardgate"
        self.shard("entries", "account", **({"colocateWith": "shop.accounts"} if is_ours else {}))
        for name, documents in contents().items():
            self.db[name].insert_many(documents, ordered=False)
        for name, indexes in INDEXES.items():
            for index in indexes:
                self.db[name].create_index(index)
        self.db.create_collection("paid", viewOn="orders", pipeline=[{"$match": {"state": "paid"}}])


def contents() -> dict[str, Iterable[Document]]:
    draw = random.Random(1)
    return {
        "users": [
            {
                "_id": n,
                "email": f"u{n}@example.com",
                "country": n % 40,
                "visits": 0,
                "about": "x" * 120,
            }
            for n in range(USERS)
        ],
        "orders": [
            {
                "_id": order_id(n),
                "number": n,
                "user": draw.randrange(USERS),
                "product": draw.randrange(PRODUCTS),
                "state": draw.choice(STATES),
                "cents": draw.randrange(100, 100_000),
                "placed": START + timedelta(seconds=n * 7919 % ORDERS * 60),
                "tags": draw.sample(WORDS, 3),
                "edits": 0,
            }
            for n in range(ORDERS)
        ],
        "products": [
            {
                "_id": n,
                "title": " ".join(draw.sample(WORDS, 2)) + f" item{n % 100}",
                "category": draw.randrange(CATEGORIES),
                "place": [draw.uniform(-10, 10), draw.uniform(-10, 10)],
            }
            for n in range(PRODUCTS)
        ],
        "categories": [
            {"_id": n, "parent": (n - 1) // 3 if n else None} for n in range(CATEGORIES)
        ],
        "countries": [{"_id": n, "name": f"country {n}"} for n in range(40)],
        "accounts": [{"_id": n, "cents": 0} for n in range(USERS // 5)],
        "entries": [
            {"_id": order_id(n), "account": n % (USERS // 5), "cents": n} for n in range(USERS)
        ],
    }
