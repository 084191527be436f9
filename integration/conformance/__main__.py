"""Runs PyMongo's own tests against MONGODB_URI, and compares with those that pass on mongos."""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pymongo

from conformance.groups import GROUPS, INTEGRATION, Group
from conformance.mongos import mongos_cluster
from processes import unwind_on_signals
from setup import install

LOGS = INTEGRATION.parent / "target/conformance"


def passed(outcomes: dict[str, str]) -> set[str]:
    return {test for test, outcome in outcomes.items() if outcome == "passed"}


def baseline_file(group: Group) -> Path:
    mongos = shutil.which("mongos", path=install.mongodb())
    if not mongos:
        sys.exit(f"{install.mongodb()} holds no mongos to compare with. Unset MONGO_BIN.")
    release = subprocess.check_output([mongos, "--version"], text=True).splitlines()[0]
    inputs = repr((release, pymongo.version, group.modules, group.sharded))
    digest = hashlib.sha256(inputs.encode()).hexdigest()[:12]
    return install.CACHE / "conformance" / f"{group.name}-{digest}.json"


def baseline(group: Group) -> list[str]:
    """The group's tests that pass on mongos. Measured once, then kept in the cache."""
    file = baseline_file(group)
    if not file.exists():
        print(f"{group.name}: finding the tests that pass on mongos", flush=True)
        with mongos_cluster(group.load_balanced) as uri:
            tests = passed(group.run(uri, LOGS / f"{group.name}.mongos.log", on_mongos=True))
        if not tests:
            sys.exit(f"No test passed on mongos; see {LOGS}")
        file.parent.mkdir(exist_ok=True)
        partial = file.with_suffix(".partial")
        partial.write_text(json.dumps(sorted(tests), indent=0))
        partial.rename(file)
    return list(json.loads(file.read_text()))


def compare(group: Group, uri: str) -> tuple[int, int]:
    """Returns how many tests pass here, of how many. One that skips itself counts as failed."""
    expected = baseline(group)
    log = LOGS / f"{group.name}.log"
    print(f"{group.name}: running {len(expected)} tests; the log is {log}", flush=True)
    outcomes = group.run(uri, log, only=expected)
    missed = sorted(set(expected) - passed(outcomes))
    for test in missed:
        print(f"  {outcomes.get(test, 'not run')}: {test}")
    return len(expected) - len(missed), len(expected)


def main() -> int:
    groups = {group.name: group for group in GROUPS}
    parser = argparse.ArgumentParser(prog="conformance", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(groups)}; all by default")
    names = parser.parse_args().groups or list(groups)
    if unknown := set(names) - set(groups):
        parser.error(f"no group is named {', '.join(unknown)}; choose from {', '.join(groups)}")
    uri = os.environ.get("MONGODB_URI") or sys.exit("Set MONGODB_URI, or run `make conformance`")
    unwind_on_signals()
    LOGS.mkdir(parents=True, exist_ok=True)
    results = {groups[name]: compare(groups[name], uri) for name in names}

    print(f"\n{'group':<24}{'pass here':>10}{'on mongos':>11}{'share':>8}{'needed':>8}")
    short = False
    for group, (here, total) in results.items():
        verdict = "ok" if 100 * here >= group.percent_min * total else "TOO FEW"
        short |= verdict != "ok"
        shares = f"{here / total:>8.1%}{group.percent_min:>7}%"
        print(f"{group.name:<24}{here:>10}{total:>11}{shares}  {verdict}")
    return int(short)


if __name__ == "__main__":
    sys.exit(main())
