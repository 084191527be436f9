"""A pytest plugin that shards on hashed `_id` every collection that PyMongo's tests make.

The driver calls listeners in the thread that runs the command, so a collection is sharded just
before its first write, or just after `create`. One that a transaction creates stays unsharded,
since nothing else can see it before the commit.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import pytest
from pymongo import MongoClient, monitoring
from pymongo.errors import OperationFailure, PyMongoError

from conformance.routers_plugin import ROUTERS

CREATING = ("insert", "update", "findAndModify", "createIndexes")
REMOVING = ("drop", "dropDatabase", "renameCollection")
# What no router shards: system databases, capped collections, bad names, views.
UNSHARDABLE_CODES = (20, 72, 73, 166)


class Sharder(monitoring.CommandListener):
    def __init__(self) -> None:
        self.routers = [MongoClient[dict[str, Any]](*address) for address in ROUTERS]
        self.seen: set[str] = set()
        self.creating: dict[int, str] = {}
        self.failures: list[str] = []
        self.sharded_count = 0

    def started(self, event: monitoring.CommandStartedEvent) -> None:
        name, command = event.command_name, event.command
        if "autocommit" in command:
            return
        if name in REMOVING:
            self.seen.clear()
        elif name == "create":
            self.creating[event.request_id] = f"{event.database_name}.{command[name]}"
        else:
            for namespace in written(name, event.database_name, command):
                self.shard(namespace)

    def succeeded(self, event: monitoring.CommandSucceededEvent) -> None:
        if namespace := self.creating.pop(event.request_id, None):
            self.shard(namespace)

    def failed(self, event: monitoring.CommandFailedEvent) -> None:
        self.creating.pop(event.request_id, None)

    def shard(self, namespace: str) -> None:
        if namespace in self.seen:
            return
        self.seen.add(namespace)
        try:
            self.routers[0].admin.command(
                "shardCollection", namespace, key={"_id": "hashed"}, collation={"locale": "simple"}
            )
            self.sharded_count += 1
            # A mongos that hasn't heard from the shards since would open transactions at a time
            # before the collection existed, and abort them.
            database, name = namespace.split(".", 1)
            for router in self.routers:
                router[database].command("count", name)
        except PyMongoError as error:
            if not (isinstance(error, OperationFailure) and error.code in UNSHARDABLE_CODES):
                self.failures.append(f"{namespace}: {error}")


def written(name: str, database: str, command: Mapping[str, Any]) -> list[str]:
    if name == "bulkWrite":
        return [entry["ns"] for entry in command["nsInfo"]]
    return [f"{database}.{command[name]}"] if name in CREATING else []


# Made before it is registered, so that it doesn't hear its own commands.
sharder = Sharder()
monitoring.register(sharder)


@pytest.fixture(autouse=True)
def collections_were_sharded() -> Iterator[None]:
    """The driver swallows a listener's errors, and a test must not pass by staying unsharded."""
    yield
    failures, sharder.failures = sharder.failures, []
    assert not failures, f"shardCollection failed: {failures}"


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    terminalreporter.write_line(f"shardCollection succeeded {sharder.sharded_count} times")


def pytest_unconfigure() -> None:
    for router in sharder.routers:
        router.close()
