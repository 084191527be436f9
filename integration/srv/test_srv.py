"""A backend that is named by `mongodb+srv`.

The driver asks only the name servers in /etc/resolv.conf. So `make test-srv` runs this in
namespaces of its own, where that file names the mock below, and where loopback is the only network.
"""

import os
import socket
import struct
import subprocess
import threading
from contextlib import ExitStack

import pytest
from pymongo import MongoClient

from conformance.mongos import start
from processes import running
from run import SHARDGATE

A, TXT, SRV = 1, 16, 33


def labels(*texts):
    return b"".join(bytes([len(text)]) + text.encode() for text in texts)


def encoded(name):
    return labels(*name.split("."), "")


def answer(query, records):
    end = query.index(0, 12) + 1
    (kind,) = struct.unpack_from("!H", query, end)
    found = [data for name, own, data in records if (encoded(name), own) == (query[12:end], kind)]
    header = query[:2] + struct.pack("!5H", 0x8580, 1, len(found), 0, 0)
    rows = (struct.pack("!3HIH", 0xC00C, kind, 1, 60, len(data)) + data for data in found)
    return header + query[12 : end + 4] + b"".join(rows)


@pytest.fixture
def records(tmp_path):
    """The mock name server's records, as (name, kind, data)."""
    assert socket.if_nameindex() == [(1, "lo")], "run this by `make test-srv`"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    (tmp_path / "resolv.conf").write_text("nameserver 127.0.0.1\n")
    subprocess.run(["mount", "--bind", tmp_path / "resolv.conf", "/etc/resolv.conf"], check=True)
    records = []
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind(("127.0.0.1", 53))

    def serve():
        while True:
            query, sender = server.recvfrom(512)
            server.sendto(answer(query, records), sender)

    threading.Thread(target=serve, daemon=True).start()
    return records


def secured_set(stack, folder):
    """Has the proxy's account in the database `ops`. Returns the member's address."""
    folder.mkdir()
    (folder / "key").write_text(os.urandom(16).hex())
    (folder / "key").chmod(0o600)
    options = [f"--replSet={folder.name}", f"--dbpath={folder}", f"--keyFile={folder / 'key'}"]
    address = start(stack, "mongod", *options, "--wiredTigerCacheSizeGB=0.25")
    with MongoClient(address, directConnection=True) as client:
        members = [{"_id": 0, "host": address}]
        client.admin.command("replSetInitiate", {"_id": folder.name, "members": members})
    with MongoClient(address, replicaSet=folder.name) as client:
        client.admin.command("createUser", "root", pwd="pencil", roles=["root"])
    with MongoClient(address, username="root", password="pencil") as client:
        client.ops.command(
            "createUser", "proxy", pwd="s3cret", roles=[{"role": "__system", "db": "admin"}]
        )
    return address


def test_the_records_give_the_hosts_the_sets_name_and_every_shards_auth_source(records, tmp_path):
    def command(name):
        backend = f"mongodb+srv://proxy:s3cret@{name}/?tls=false"
        return [SHARDGATE, "serve", "--listen=127.0.0.1:0", f"--backend={backend}"]

    with ExitStack() as stack:
        first, second = (secured_set(stack, tmp_path / name) for name in ("rs0", "rs1"))
        target = struct.pack("!3H", 0, 0, int(first.split(":")[1])) + encoded("db1.shop.test")
        records += [
            ("_mongodb._tcp.rs0.shop.test", SRV, target),
            ("_mongodb._tcp.rs0.other.test", SRV, target),
            ("rs0.shop.test", TXT, labels("replicaSet=rs0&authSource=ops")),
            ("db1.shop.test", A, socket.inet_aton("127.0.0.1")),
        ]
        proxy = stack.enter_context(running(command("rs0.shop.test"), stdout=subprocess.PIPE))
        uri = proxy.stdout.readline().strip()
        with MongoClient(uri, username="root", password="pencil") as client:
            client.admin.command("addShard", f"rs1/{second}")
            client.admin.command("enableSharding", "shop", primaryShard="rs1")
            client.shop.orders.insert_one({"_id": 1})
        with MongoClient(second, username="root", password="pencil") as client:
            assert list(client.shop.orders.find()) == [{"_id": 1}]

    for name, cause in (("none.shop.test", "can't look up"), ("rs0.other.test", "does not match")):
        failed = subprocess.run(command(name), capture_output=True, text=True, timeout=60)
        assert failed.returncode == 1 and cause in failed.stderr, failed.stderr
        assert "s3cret" not in failed.stderr
