"""A real sharded cluster with the shape of `shardgate dev`, as the peer to compare with."""

from __future__ import annotations

import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pymongo import MongoClient

from processes import await_listening, free_port, running
from setup import install

SHARDS = ("rs0", "rs1", "rs2")


@contextmanager
def mongos_cluster(load_balanced: bool) -> Iterator[str]:
    """Yields a URI that names two routers, at their ports for load balancers if so asked."""
    with ExitStack() as stack:
        data = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shardgate-mongos-")))
        catalog = start_set(stack, data / "catalog", "--configsvr")
        shards = [start_set(stack, data / name, "--shardsvr") for name in SHARDS]
        routers, balanced = [], []
        for _ in range(2):
            port = free_port()
            options = [f"--setParameter=loadBalancerPort={port}"] if load_balanced else []
            routers.append(start(stack, "mongos", "--configdb", catalog, *options))
            balanced.append(f"127.0.0.1:{port}")
        with MongoClient[dict[str, Any]](routers[0]) as client:
            for shard in shards:
                client.admin.command("addShard", shard)
            client.admin.command("balancerStop")
        yield f"mongodb://{','.join(balanced if load_balanced else routers)}/"


def start_set(stack: ExitStack, folder: Path, role: str) -> str:
    folder.mkdir()
    name = folder.name
    storage = ["--dbpath", str(folder), "--wiredTigerCacheSizeGB", "0.25"]
    prompt_cleanup = "--setParameter=orphanCleanupDelaySecs=0"
    # mongos holds each change event back until every idle shard has written something later.
    prompt_events = "--setParameter=periodicNoopIntervalSecs=1"
    options = ["--replSet", name, *storage, prompt_cleanup, prompt_events]
    address = start(stack, "mongod", role, *options)
    with MongoClient[dict[str, Any]](address, directConnection=True) as client:
        client.admin.command(
            "replSetInitiate", {"_id": name, "members": [{"_id": 0, "host": address}]}
        )
    return f"{name}/{address}"


def start(stack: ExitStack, program: str, *options: str) -> str:
    port = free_port()
    common = ["--port", str(port), "--nounixsocket", "--setParameter=enableTestCommands=1"]
    command = [str(install.mongodb() / program), *options, *common]
    # The data is thrown away, and a clean shutdown lingers for 15 seconds.
    child = stack.enter_context(running(command, stdout=subprocess.DEVNULL, stop=signal.SIGKILL))
    await_listening(child, port)
    return f"127.0.0.1:{port}"
