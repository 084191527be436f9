"""Times backup and restore beside mongodump and mongorestore, which must be on the PATH."""

from __future__ import annotations

import argparse
import os
import random
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from bench.clusters import Contender, Document, Servers, Setup
from processes import unwind_on_signals

BATCH = 10_000
TOTALS: list[Document] = [{"$group": {"_id": None, "n": {"$sum": 1}, "cents": {"$sum": "$cents"}}}]


def prepare(contender: Contender) -> None:
    """mongorestore keeps no shard key, so it too needs this."""
    if contender.is_sharded:
        contender.client.admin.command("shardCollection", "shop.orders", key={"user": "hashed"})


def fill(contender: Contender, count: int) -> None:
    prepare(contender)
    chance, orders = random.Random(1), contender.client.shop.orders
    for _ in range(count // BATCH):
        batch = [
            {
                "user": chance.randrange(100_000),
                "cents": chance.randrange(10_000),
                "note": chance.randbytes(200).hex(),
            }
            for _ in range(BATCH)
        ]
        orders.insert_many(batch, ordered=False)
    orders.create_index("cents")


def timed(command: list[str]) -> tuple[float, float]:
    """Gives the seconds, and the peak memory in MB."""
    began = time.perf_counter()
    tool = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(tool.pid, 0)
    if status:
        sys.exit(f"{command[:2]} failed")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def commands(contender: Contender, program: Path, folder: Path) -> dict[str, list[str]]:
    uri = ["--uri", contender.uri]
    if contender.name == "shardgate":
        return {
            "Backup": [str(program), "backup", *uri, "--to", str(folder)],
            "Restore": [str(program), "restore", *uri, "--from", str(folder)],
        }
    return {
        "Backup": ["mongodump", "--quiet", *uri, "--db", "shop", "--out", str(folder)],
        "Restore": ["mongorestore", "--quiet", "--stopOnError", *uri, str(folder)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench.backups", description=__doc__)
    parser.add_argument("--documents", type=int, default=500_000)
    parser.add_argument("--rounds", type=int, default=3)
    default = Path(__file__).resolve().parents[2] / "target/release/shardgate"
    parser.add_argument("--shardgate", type=Path, default=default, metavar="FILE")
    options = parser.parse_args()
    figures: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    unwind_on_signals()
    with ExitStack() as stack:
        servers = Servers(stack, Setup("open"))
        contenders = [servers.plain(), servers.mongos(), servers.shardgate(options.shardgate)]
        for contender in contenders:
            fill(contender, options.documents)
        expected = list(contenders[0].client.shop.orders.aggregate(TOTALS))
        for contender in contenders * options.rounds:
            folder, orders = servers.folder / "backup", contender.client.shop.orders
            for work, command in commands(contender, options.shardgate, folder).items():
                if work == "Restore":
                    orders.drop()
                    if contender.name == "mongos":
                        prepare(contender)
                figures[work, contender.name].append(timed(command))
            shutil.rmtree(folder)
            if list(orders.aggregate(TOTALS)) != expected:
                sys.exit(f"{contender.name} has restored other documents")
    print("| Work | Plain set, s | mongos, s | shardgate, s | Of mongos | Peak memory, MB |")
    print("|---|---:|---:|---:|---:|---:|")
    for work in ("Backup", "Restore"):
        times = [median(own for own, _ in figures[work, each.name]) for each in contenders]
        memory = max(own for _, own in figures[work, "shardgate"])
        cells = [*(f"{own:.2f}" for own in (*times, times[2] / times[1])), f"{memory:.0f}"]
        print(f"| {work} | {' | '.join(cells)} |")


main()
