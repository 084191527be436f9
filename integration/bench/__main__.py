"""Prints a table of the median time of each kind of work, and fails if two answers differ."""

from __future__ import annotations

import argparse
import re
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.clusters import Document, Servers, Setup
from bench.kind import Kind, canonical
from bench.reads import JOINS, PIPELINES, QUERIES
from bench.shop import Shop
from bench.writes import OTHERS, WRITES
from processes import unwind_on_signals

KINDS = [*QUERIES, *PIPELINES, *JOINS, *WRITES, *OTHERS]
SETUPS = [Setup("open"), Setup("TLS", is_secured=True), Setup("3 members", members=3)]
# A kind gets the least number of turns, and then more until the time or the most is reached.
SECONDS, TURNS = 2.0, (3, 300)


@dataclass(frozen=True)
class Row:
    name: str
    plain: float
    mongos: float
    shardgate: float

    @property
    def share(self) -> float:
        return self.shardgate / self.mongos

    def __str__(self) -> str:
        times = [
            f"{own:.2f}" if own < 10 else f"{own:,.0f}"
            for own in (self.plain, self.mongos, self.shardgate)
        ]
        return f"| {self.name} | {' | '.join(times)} | {self.share:.2f} |"


def measure(kind: Kind, shops: list[Shop], suffix: str) -> Row:
    """The contenders take turns, in a changing order. The first turn isn't counted."""
    times: dict[str, list[float]] = {shop.contender.name: [] for shop in shops}
    end = time.monotonic() + SECONDS
    for turn in range(TURNS[1] + 1):
        answers = {}
        for shop in shops[turn % 3 :] + shops[: turn % 3]:
            if kind.prepare:
                kind.prepare(shop, turn)
            began = time.perf_counter()
            answer = kind.run(shop, turn)
            times[shop.contender.name].append((time.perf_counter() - began) * 1000)
            answers[shop.contender.name] = answer
        expected = canonical(answers["plain"], kind.is_ordered)
        for name, answer in answers.items():
            if answer != answers["plain"] and canonical(answer, kind.is_ordered) != expected:
                sys.exit(f"{kind.name}: {name} gave {answer!s:.500}, not {answers['plain']!s:.500}")
        if turn >= TURNS[0] and time.monotonic() > end:
            break
    return Row(kind.name + suffix, **{name: median(own[1:]) for name, own in times.items()})


def check_contents(shops: list[Shop]) -> None:
    """The writes must have left the same documents, apart from the ids that the driver made."""
    for name, counter in [
        ("users", "visits"),
        ("orders", "edits"),
        ("accounts", "cents"),
        ("events", "device"),
        ("entries", "cents"),
    ]:
        totals: list[Document] = [
            {"$group": {"_id": f"${counter}", "n": {"$sum": 1}}},
            {"$sort": {"_id": 1}},
        ]
        plain, *others = [list(shop.db[name].aggregate(totals)) for shop in shops]
        if any(own != plain for own in others):
            sys.exit(f"the writes have left {name} different")


def run(setup: Setup, kinds: list[Kind], program: Path) -> list[Row]:
    with ExitStack() as stack:
        servers = Servers(stack, setup)
        contenders = [servers.plain(), servers.mongos(), servers.shardgate(program)]
        shops, rows = [Shop(stack, own) for own in contenders], []
        for shop in shops:
            shop.fill()
        for kind in kinds:
            rows.append(measure(kind, shops, "" if setup == SETUPS[0] else f", {setup.name}"))
            print(rows[-1], flush=True)
        check_contents(shops)
        return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="time only the kinds that match"
    )
    parser.add_argument("--setup", choices=[own.name for own in SETUPS], help="use only this setup")
    default = Path(__file__).resolve().parents[2] / "target/release/shardgate"
    parser.add_argument("--shardgate", type=Path, default=default, metavar="FILE")
    options, rows = parser.parse_args(), []
    unwind_on_signals()
    print("| Work | Plain set, ms | mongos, ms | shardgate, ms | Of mongos |")
    print("|---|---:|---:|---:|---:|")
    for setup in SETUPS:
        kinds = [own for own in KINDS if own.is_everywhere or setup == SETUPS[0]]
        kinds = [own for own in kinds if re.search(options.only, own.name)]
        if kinds and options.setup in (None, setup.name):
            rows += run(setup, kinds, options.shardgate)
    if not rows:
        sys.exit("no kind matches")
    routed = [row.share for row in rows if row.plain <= row.mongos / 2] or [float("nan")]
    worst = max(rows, key=lambda row: row.share)
    print(f"\nThe median of all {len(rows)} rows is {median(row.share for row in rows):.2f}.")
    print(f"In {len(routed)}, a plain set takes at most half of mongos's time.")
    print(f"The median of those is {median(routed):.2f}.")
    print(f"{sum(row.share > 1 for row in rows)} are slower than mongos.")
    print(f"The worst is {worst.share:.2f}: {worst.name}.")


main()
