"""The two load balancers that PyMongo's tests of `loadBalanced=true` expect."""

from __future__ import annotations

import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from pymongo.uri_parser import parse_uri

from processes import await_listening, free_port, running

COMMON = """
global
    maxconn 1000
defaults
    mode tcp
    balance roundrobin
    timeout connect 5s
    timeout client 30m
    timeout server 30m
"""


@contextmanager
def load_balancers(uri: str, sends_header: bool) -> Iterator[dict[str, str]]:
    """Yields the tests' environment. One port leads to the first router, and one to all."""
    haproxy = shutil.which("haproxy") or sys.exit("Install haproxy, and put it on the PATH")
    option = "send-proxy-v2" if sends_header else ""
    routers = parse_uri(uri)["nodelist"]
    servers = [f"    server r{port} {host}:{port} {option}\n" for host, port in routers]
    single, multi = free_port(), free_port()
    with tempfile.NamedTemporaryFile("w") as config:
        config.write(COMMON)
        for port, own in ((single, servers[:1]), (multi, servers)):
            config.writelines([f"listen on{port}\n    bind 127.0.0.1:{port}\n", *own])
        config.flush()
        with running([haproxy, "-db", "-f", config.name]) as child:
            await_listening(child, multi)
            yield {
                "TEST_LOAD_BALANCER": "1",
                "SINGLE_MONGOS_LB_URI": f"mongodb://127.0.0.1:{single}/?loadBalanced=true",
                "MULTI_MONGOS_LB_URI": f"mongodb://127.0.0.1:{multi}/?loadBalanced=true",
                "MONGODB_URI": f"mongodb://127.0.0.1:{single},127.0.0.1:{multi}/",
            }
