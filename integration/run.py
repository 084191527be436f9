"""Runs a command with MONGODB_URI naming a throw-away cluster: `run.py COMMAND...`.

When MONGODB_URI is already set, the command runs against that, and nothing is started.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

from processes import START_SECONDS_MAX, await_listening, free_port, running, unwind_on_signals
from setup import install

SHARDGATE = Path(__file__).resolve().parent.parent / "target/debug/shardgate"


def start_cluster(stack: ExitStack, options: list[str]) -> tuple[str, str]:
    """Returns the URIs of the proxy and of the first shard."""
    env = {**os.environ, "MONGO_BIN": str(install.mongodb())}
    command = [str(SHARDGATE), "dev", *options]
    cluster = stack.enter_context(running(command, stdout=subprocess.PIPE, env=env))
    assert cluster.stdout
    impatience = threading.Timer(START_SECONDS_MAX, cluster.terminate)
    impatience.start()
    first_shard = ""
    try:
        for line in cluster.stdout:
            if line.startswith("rs0: "):
                first_shard = line.split()[1]
            elif line.startswith("mongodb://"):
                return line.strip(), first_shard
    finally:
        impatience.cancel()
    sys.exit("`shardgate dev` ended without printing the proxy's URI")


def add_proxy(stack: ExitStack, uri: str, first_shard: str) -> str:
    port = free_port()
    command = [str(SHARDGATE), "serve", "--listen", f"127.0.0.1:{port}", "--backend", first_shard]
    await_listening(stack.enter_context(running(command, stdout=subprocess.DEVNULL)), port)
    return uri.replace("mongodb://", f"mongodb://127.0.0.1:{port},")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--test-commands", action="store_true", help="allow fail points")
    parser.add_argument("--two-proxies", action="store_true", help="name two proxies in the URI")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if not options.command:
        parser.error("name a command to run")
    unwind_on_signals()
    with ExitStack() as stack:
        uri = os.environ.get("MONGODB_URI")
        if not uri:
            if not SHARDGATE.exists():
                sys.exit(f"{SHARDGATE} is missing: run `cargo build`, or set MONGODB_URI")
            dev_options = ["--test-commands"] if options.test_commands else []
            uri, first_shard = start_cluster(stack, dev_options)
            if options.two_proxies:
                uri = add_proxy(stack, uri, first_shard)
        suite = running(options.command, env={**os.environ, "MONGODB_URI": uri})
        return stack.enter_context(suite).wait()


if __name__ == "__main__":
    sys.exit(main())
