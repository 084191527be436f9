"""A pytest plugin that points PyMongo's tests at MONGODB_URI and records which of them pass."""

from __future__ import annotations

import importlib
import json
import os
import socket
import sys
from pathlib import Path
from typing import Any

import pytest
from pymongo.uri_parser import parse_uri

ROUTERS: list[tuple[str, int]] = parse_uri(os.environ["MONGODB_URI"])["nodelist"]
outcomes: dict[str, str] = {}


def refuse_other_addresses(event: str, arguments: tuple[Any, ...]) -> None:
    """Some tests name made-up hosts, or a default port where a user's own server may be."""
    if event == "socket.gethostbyname" or (
        event == "socket.getaddrinfo" and arguments[:2] not in ROUTERS
    ):
        raise socket.gaierror(socket.EAI_NONAME, f"{arguments[0]} is not a router under test")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--outcomes", type=Path, help="write each test's outcome to this JSON file")
    parser.addoption("--only", type=Path, help="run only the tests that this JSON file lists")


def pytest_load_initial_conftests() -> None:
    sys.addaudithook(refuse_other_addresses)
    os.environ["DB_IP"], os.environ["DB_PORT"] = ROUTERS[0][0], str(ROUTERS[0][1])
    context = importlib.import_module("test").client_context
    # The tests look for a second router on the next port; ours are on any free ports.
    connect = context._connect
    context._connect = lambda *at, **options: connect(*at, **options) if at in ROUTERS else None
    context.init()
    context.mongoses = list(ROUTERS)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if only := config.getoption("only"):
        wanted = set(json.loads(only.read_text()))
        items[:] = [item for item in items if item.nodeid in wanted]


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    # A test reports its set-up, each subtest, its body and its clean-up; any failure stands.
    if report.failed or (report.when == "call" and outcomes.get(report.nodeid) != "failed"):
        outcomes[report.nodeid] = report.outcome


def pytest_sessionfinish(session: pytest.Session) -> None:
    session.config.getoption("outcomes").write_text(json.dumps(outcomes, indent=0))
