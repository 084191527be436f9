"""The groups of PyMongo's tests, and how to run one."""

from __future__ import annotations

import json
import os
import signal
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from conformance.haproxy import load_balancers
from processes import running
from setup import install

INTEGRATION = Path(__file__).resolve().parent.parent
TEST_SECONDS_MAX = 120


@dataclass(frozen=True)
class Group:
    name: str
    modules: tuple[str, ...]
    percent_min: int
    sharded: bool = False
    load_balanced: bool = False

    def run(
        self, uri: str, log: Path, only: list[str] | None = None, on_mongos: bool = False
    ) -> dict[str, str]:
        """Returns the outcome of each test that ran: passed, failed or skipped."""
        plugins = ["routers_plugin", "sharding_plugin"] if self.sharded else ["routers_plugin"]
        with ExitStack() as stack, log.open("w") as output:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            outcomes, wanted = Path(scratch, "outcomes.json"), Path(scratch, "only.json")
            command = [
                sys.executable,
                "-m",
                "pytest",
                "-v",
                "--tb=short",
                "--override-ini=addopts=",
            ]
            command += [f"--timeout={TEST_SECONDS_MAX}", f"--outcomes={outcomes}", "--durations=10"]
            command += [f"-pconformance.{plugin}" for plugin in plugins]
            command += [f"test/test_{module}.py" for module in self.modules]
            if only is not None:
                wanted.write_text(json.dumps(only))
                command.append(f"--only={wanted}")
            env = {**os.environ, "MONGODB_URI": uri, "PYTHONPATH": str(INTEGRATION)}
            if self.load_balanced:
                # mongos takes a load balancer's connections only with the PROXY protocol.
                env |= stack.enter_context(load_balancers(uri, sends_header=on_mongos))
            tests = install.pymongo_tests()
            with running(command, stdout=output, stop=signal.SIGINT, env=env, cwd=tests) as pytest:
                status = pytest.wait()
            # 1 means that tests failed; anything else, that pytest didn't get through them.
            if status not in (0, 1) or not outcomes.exists():
                sys.exit(f"pytest stopped early with status {status}; see {log}")
            return dict(json.loads(outcomes.read_text()))


CRUD = ("crud_unified", "crud_v1", "collection", "cursor", "bulk", "client_bulk_write")
TRANSACTIONS = ("transactions", "transactions_unified")
GROUPS = (
    Group("crud", CRUD, 98),
    Group("sessions", ("session", "sessions_unified", "causal_consistency"), 95),
    Group("retryable-reads", ("retryable_reads", "retryable_reads_unified"), 95),
    Group("retryable-writes", ("retryable_writes", "retryable_writes_unified"), 95),
    Group("transactions", TRANSACTIONS, 95),
    Group("change-streams", ("change_stream",), 95),
    Group("load-balancer", ("load_balancer",), 100, load_balanced=True),
    Group("crud-sharded", CRUD, 95, sharded=True),
    Group("transactions-sharded", TRANSACTIONS, 95, sharded=True),
    Group("change-streams-sharded", ("change_stream",), 95, sharded=True),
)
