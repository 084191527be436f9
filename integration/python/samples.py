"""Documents that reach every shard under each of the suite's keys, and ways to look at them."""

from __future__ import annotations

from typing import Any

from pymongo.collection import Collection

Document = dict[str, Any]
COUNT = 300


def key_of(k: int) -> Document:
    """A filter that names the whole shard key, whichever it is."""
    return {"k": k, "at.zone": k % 3}


def reading(k: int, **changes: Any) -> Document:
    # `rank` is unique and jumps between shards, so a sort on it has to merge.
    return {"_id": k, "k": k, "at": {"zone": k % 3}, "rank": k * 107 % COUNT, "n": 0, **changes}


def readings() -> list[Document]:
    return [reading(k) for k in range(COUNT)]


def contents(collection: Collection[Document], query: Document | None = None) -> list[Document]:
    return sorted(collection.find(query), key=lambda document: document["_id"])


def ids(collection: Collection[Document], query: Document | None = None) -> list[int]:
    return [document["_id"] for document in contents(collection, query)]


def chunks_of(collection: Collection[Document]) -> list[Document]:
    config = collection.database.client.config
    entry = config.collections.find_one({"_id": collection.full_name})
    return list(config.chunks.find({"uuid": entry["uuid"]}).sort("min")) if entry else []
