"""Queries, pipelines and joins."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta

from bench.clusters import Document
from bench.kind import Kind, pick
from bench.shop import CATEGORIES, ORDERS, PRODUCTS, START, USERS, Shop, order_id


def user(turn: int) -> int:
    return pick(turn, 1, USERS)[0]


def days(turn: int, count: float) -> Document:
    """A day has 1,440 orders."""
    first = START + timedelta(days=turn % 30)
    return {"placed": {"$gte": first, "$lt": first + timedelta(days=count)}}


def pipeline(
    name: str,
    collection: str,
    stages: Callable[[int], list[Document]],
    is_ordered: bool = False,
    is_everywhere: bool = False,
) -> Kind:
    def run(shop: Shop, turn: int) -> object:
        return list(shop.db[collection].aggregate(stages(turn)))

    return Kind(name, run, is_ordered=is_ordered, is_everywhere=is_everywhere)


def grouping(name: str, by: object, count: float, **totals: Document) -> Kind:
    return pipeline(
        name, "orders", lambda t: [{"$match": days(t, count)}, {"$group": {"_id": by, **totals}}]
    )


def join(source: str, local: str, foreign: str, *stages: Document) -> Document:
    spec = {"from": source, "localField": local, "foreignField": foreign, "as": source}
    return {"$lookup": {**spec, **({"pipeline": list(stages)} if stages else {})}}


def ids(turn: int, count: int, among: int = USERS) -> Document:
    return {"$match": {"_id": {"$in": pick(turn, count, among)}}}


def walk(start: str, source: str, target: str) -> Document:
    fields = {"startWith": start, "connectFromField": source, "connectToField": target}
    return {"$graphLookup": {"from": "categories", **fields, "as": "found", "depthField": "depth"}}


NEWEST: list[Document] = [{"$sort": {"placed": -1}}, {"$limit": 3}]
SUM = {"$sum": "$cents"}
RUNNING = {"total": {**SUM, "window": {"documents": ["unbounded", "current"]}}}
BY_EXPRESSION = {
    "$lookup": {
        "from": "orders",
        "let": {"id": "$_id"},
        "pipeline": [{"$match": {"$expr": {"$eq": ["$user", "$$id"]}}}, {"$project": {"cents": 1}}],
        "as": "orders",
    }
}

QUERIES = [
    Kind("Find by key", lambda s, t: s.db.users.find_one({"_id": user(t)}), is_everywhere=True),
    Kind(
        "Find by `_id`, not the key",
        lambda s, t: s.db.orders.find_one({"_id": order_id(pick(t, 1, ORDERS)[0])}),
    ),
    Kind(
        "Find by another index",
        lambda s, t: s.db.users.find_one({"email": f"u{user(t)}@example.com"}),
    ),
    Kind("Find in an unsharded collection", lambda s, t: s.db.countries.find_one({"_id": t % 40})),
    Kind(
        "Find by `$in` of 500 keys",
        lambda s, t: list(s.db.users.find(ids(t, 500)["$match"])),
        is_ordered=False,
    ),
    Kind(
        "Top 20 of all shards",
        lambda s, t: list(s.db.orders.find(days(t, 30)).sort("placed").limit(20)),
        is_everywhere=True,
    ),
    Kind(
        "Page 100 of a sort",
        lambda s, t: list(s.db.orders.find(days(t, 30)).sort("placed").skip(2000).limit(20)),
    ),
    Kind(
        "Sorted scan of 43,000",
        lambda s, t: list(s.db.orders.find(days(t, 30), {"cents": 1}).sort("placed")),
    ),
    Kind(
        "Scan of 1,440 in batches of 20",
        lambda s, t: list(s.db.orders.find(days(t, 1)).batch_size(20)),
        is_ordered=False,
    ),
    Kind("Find in a view", lambda s, t: list(s.db.paid.find({"user": user(t)})), is_ordered=False),
    Kind("Count by a filter", lambda s, t: s.db.orders.count_documents(days(t, 0.1))),
    Kind("Estimated count", lambda s, t: s.db.orders.estimated_document_count()),
    Kind("Distinct", lambda s, t: s.db.orders.distinct("product", days(t, 0.2)), is_ordered=False),
    Kind(
        "Text search",
        lambda s, t: list(s.db.products.find({"$text": {"$search": f"item{t % 100}"}})),
        is_ordered=False,
    ),
]

PIPELINES = [
    pipeline(
        "`$group` for one user",
        "orders",
        lambda t: [{"$match": {"user": user(t)}}, {"$group": {"_id": "$state", "n": SUM}}],
    ),
    grouping("`$group` of 140 into 5", "$state", 0.1, n=SUM),
    grouping("`$group` of 43,000 into 5", "$state", 30, n=SUM, mean={"$avg": "$cents"}),
    grouping("`$group` into 2,000", "$product", 30, n=SUM),
    pipeline(
        "`$group` into 100,000", "orders", lambda t: [{"$group": {"_id": "$number", "n": SUM}}]
    ),
    grouping("`$group` by the key", "$user", 30, n=SUM),
    grouping("`$group` with `$push`", "$product", 10, all={"$push": "$number"}),
    grouping(
        "`$group` with `$topN`",
        "$state",
        30,
        top={"$topN": {"n": 3, "sortBy": {"placed": -1}, "output": "$number"}},
    ),
    grouping("`$group` with `$stdDevPop`", "$state", 30, spread={"$stdDevPop": "$cents"}),
    grouping("`$group` with `$addToSet`", "$state", 10, all={"$addToSet": "$product"}),
    pipeline(
        "Top 10 groups",
        "orders",
        lambda t: [
            {"$match": days(t, 10)},
            {"$group": {"_id": "$product", "n": SUM}},
            {"$sort": {"n": -1, "_id": 1}},
            {"$limit": 10},
        ],
        True,
    ),
    pipeline(
        "`$unwind` and `$sortByCount`",
        "orders",
        lambda t: [{"$match": days(t, 3)}, {"$unwind": "$tags"}, {"$sortByCount": "$tags"}],
    ),
    pipeline(
        "`$bucket`",
        "orders",
        lambda t: [
            {"$match": days(t, 3)},
            {"$bucket": {"groupBy": "$cents", "boundaries": [0, 1000, 10_000, 100_000]}},
        ],
        True,
    ),
    pipeline(
        "`$bucketAuto`",
        "orders",
        lambda t: [{"$match": days(t, 3)}, {"$bucketAuto": {"groupBy": "$number", "buckets": 5}}],
        True,
    ),
    pipeline(
        "`$facet` of a page and a count",
        "orders",
        lambda t: [{"$match": days(t, 3)}, {"$facet": {"page": NEWEST, "all": [{"$count": "n"}]}}],
        True,
    ),
    pipeline(
        "`$setWindowFields` by the key",
        "orders",
        lambda t: [
            {"$match": days(t, 10)},
            {
                "$setWindowFields": {
                    "partitionBy": "$user",
                    "sortBy": {"placed": 1},
                    "output": RUNNING,
                }
            },
            {"$project": {"total": 1}},
        ],
        True,
    ),
    pipeline(
        "`$setWindowFields` over all",
        "orders",
        lambda t: [
            {"$match": days(t, 3)},
            {"$setWindowFields": {"sortBy": {"placed": 1}, "output": RUNNING}},
            {"$project": {"total": 1}},
        ],
        True,
    ),
    pipeline(
        "`$sort` by a computed field",
        "orders",
        lambda t: [
            {"$match": days(t, 3)},
            {"$project": {"rank": {"$multiply": ["$number", -1]}}},
            {"$sort": {"rank": 1}},
        ],
        True,
    ),
    pipeline(
        "`$unionWith`",
        "orders",
        lambda t: [
            {"$match": days(t, 0.05)},
            {"$unionWith": {"coll": "users", "pipeline": [ids(t, 20)]}},
        ],
    ),
    pipeline(
        "`$geoNear`",
        "products",
        lambda t: [
            {
                "$geoNear": {
                    "near": {"type": "Point", "coordinates": [t % 9, 1]},
                    "distanceField": "m",
                }
            },
            {"$limit": 10},
        ],
        True,
    ),
    Kind("`$sample`", lambda s, t: len(list(s.db.orders.aggregate([{"$sample": {"size": 20}}])))),
]

JOINS = [
    pipeline(
        "`$lookup` for one user",
        "users",
        lambda t: [ids(t, 1), join("orders", "_id", "user")],
        is_everywhere=True,
    ),
    pipeline(
        "`$lookup` for 2,000 users",
        "users",
        lambda t: [ids(t, 2000), join("orders", "_id", "user")],
    ),
    pipeline(
        "`$lookup` of the newest 3, for 200",
        "users",
        lambda t: [ids(t, 200), join("orders", "_id", "user", *NEWEST)],
    ),
    pipeline(
        "`$lookup` of a sum, for 200",
        "users",
        lambda t: [ids(t, 200), join("orders", "_id", "user", {"$group": {"_id": None, "n": SUM}})],
    ),
    pipeline("`$lookup` by `$expr`, for 200", "users", lambda t: [ids(t, 200), BY_EXPRESSION]),
    pipeline(
        "`$lookup` by another field, for 20",
        "products",
        lambda t: [ids(t, 20, PRODUCTS), join("orders", "_id", "product", *NEWEST)],
    ),
    pipeline(
        "`$lookup` in an unsharded collection",
        "users",
        lambda t: [ids(t, 50), join("countries", "country", "_id")],
    ),
    pipeline(
        "`$lookup` in a `$lookup`, for one user",
        "users",
        lambda t: [ids(t, 1), join("orders", "_id", "user", join("products", "product", "_id"))],
    ),
    pipeline(
        "`$lookup`, then `$group`",
        "orders",
        lambda t: [
            {"$match": days(t, 2)},
            join("users", "user", "_id"),
            {"$unwind": "$users"},
            {"$group": {"_id": "$users.country", "n": SUM}},
        ],
    ),
    pipeline(
        "`$graphLookup` of ancestors",
        "categories",
        lambda t: [ids(t, 1, CATEGORIES), walk("$parent", "parent", "_id")],
    ),
    pipeline(
        "`$graphLookup` of descendants",
        "categories",
        lambda t: [ids(t, 1, 13), walk("$_id", "_id", "parent")],
    ),
    pipeline(
        "Co-located `$lookup` for one",
        "accounts",
        lambda t: [ids(t, 1, USERS // 5), join("entries", "_id", "account")],
    ),
    pipeline(
        "Co-located `$lookup` for 500",
        "accounts",
        lambda t: [ids(t, 500, USERS // 5), join("entries", "_id", "account")],
    ),
]
