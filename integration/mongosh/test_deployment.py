"""Other makers' SCRAM and server monitoring, on a secured replica set of this file's own."""

import os
import subprocess
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote

import pytest
from pymongo import MongoClient
from pymongo.errors import AutoReconnect

from processes import await_listening, free_port, running
from run import SHARDGATE
from setup import install

# SCRAM escapes the first two signs, and only SCRAM-SHA-256 normalizes the password.
USER, PASSWORD = "zoë=,", "pä\u00adss \u2168 密码"


def until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def grant_what_it_asks_for(account, home):
    """Even root lacks privileges that the proxy needs, so its first start prints a command."""
    command = [SHARDGATE, "serve", "--listen=127.0.0.1:0", f"--backend={account}"]
    start = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert start.returncode == 1 and "impersonate" in start.stderr, start.stderr
    grant = start.stderr.split("run this in mongosh as root: ")[1].splitlines()[0]
    env = {
        **os.environ,
        "HOME": str(home),
        "MONGOSH_GLOBAL_CONFIG_FILE_FOR_TESTING": str(Path(__file__).with_name("settings.yaml")),
    }
    subprocess.run(
        ["mongosh", account, "--quiet", "--eval", grant], env=env, timeout=120, check=True
    )


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("secured"), free_port()
    (folder / "key").write_text(os.urandom(16).hex())
    (folder / "key").chmod(0o600)
    command = [install.mongodb() / "mongod", "--replSet=rs0", f"--port={port}", "--nounixsocket"]
    command += [f"--dbpath={folder}", f"--keyFile={folder / 'key'}", "--wiredTigerCacheSizeGB=0.25"]
    with running(command, stdout=subprocess.DEVNULL) as mongod:
        await_listening(mongod, port)
        host = f"127.0.0.1:{port}"
        with MongoClient(host, directConnection=True) as client:
            members = [{"_id": 0, "host": host}]
            client.admin.command("replSetInitiate", {"_id": "rs0", "members": members})
            until(lambda: client.admin.command("hello")["isWritablePrimary"])
            client.admin.command("createUser", USER, pwd=PASSWORD, roles=["root"])
        with MongoClient(host, username=USER, password=PASSWORD) as client:
            client.admin.command("createUser", "proxy", pwd=PASSWORD, roles=["root"])
        account = f"mongodb://proxy:{quote(PASSWORD)}@{host}/?replicaSet=rs0"
        grant_what_it_asks_for(account, folder)
        yield account
        mongod.kill()


def serve(stack, backend, port):
    command = [SHARDGATE, "serve", f"--listen=127.0.0.1:{port}", f"--backend={backend}"]
    proxy = stack.enter_context(running(command, stdout=subprocess.PIPE))
    assert proxy.stdout.readline().startswith("mongodb://")
    return proxy


def uri(*ports):
    hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
    return f"mongodb://{quote(USER)}:{quote(PASSWORD)}@{hosts}/"


def test_pymongo_and_mongosh_log_in_by_either_mechanism(backend, mongosh, monkeypatch):
    with ExitStack() as stack:
        serve(stack, backend, port := free_port())
        for options in ("", "?authMechanism=SCRAM-SHA-1", "?authMechanism=SCRAM-SHA-256"):
            with MongoClient(uri(port) + options) as client:
                status = client.admin.command("connectionStatus")["authInfo"]
                assert status["authenticatedUsers"] == [{"user": USER, "db": "admin"}]
        # With SCRAM-SHA-1, mongosh can't log in to any server under a name that needs escaping.
        plain = uri(port).replace(quote(USER), "proxy")
        monkeypatch.setenv("MONGODB_URI", plain + "?authMechanism=SCRAM-SHA-1")
        assert "rs0" in mongosh("--quiet", "--eval", "sh.status()")
        monkeypatch.setenv("MONGODB_URI", f"mongodb://127.0.0.1:{port}/admin")
        script = "try { db.c.findOne() } catch (error) { print(error.code) }; "
        script += f"db.auth({USER!r}, {PASSWORD!r}); print(db.c.countDocuments())"
        assert mongosh("--quiet", "--eval", script).split() == ["13", "0"]


def test_pymongo_fails_no_sent_request_in_a_rolling_restart(backend):
    ports, stop, outcome = [free_port(), free_port()], threading.Event(), []
    options = {"retryWrites": False, "retryReads": False, "localThresholdMS": 10_000}
    options |= {"heartbeatFrequencyMS": 500, "minPoolSize": 2}
    with ExitStack() as stack:
        proxies = [serve(stack, backend, port) for port in ports]
        writing = stack.enter_context(MongoClient(uri(*ports), **options))
        counters = writing.d.counters

        def write():
            written = unsent = 0
            while not stop.is_set():
                try:
                    counters.update_one({"_id": 0}, {"$inc": {"n": 1}}, upsert=True)
                    written += 1
                except AutoReconnect as error:
                    # The driver heard of the stop after choosing the proxy, and sent nothing.
                    assert "connection pool paused" in str(error)
                    unsent += 1
            assert unsent <= len(ports)
            outcome.append(written)

        def is_used(port):
            assert writer.is_alive()
            with MongoClient(uri(port)) as client:
                return client.admin.command("serverStatus")["opcounters"]["update"] > 50

        writer = threading.Thread(target=write)
        writer.start()
        stack.callback(stop.set)
        for index, port in enumerate(ports):
            until(lambda: all(map(is_used, ports)))
            proxies[index].terminate()
            assert proxies[index].wait(60) == 0
            proxies[index] = serve(stack, backend, port)
        stop.set()
        writer.join(60)
        assert outcome == [counters.find_one()["n"]]
        # Once the proxies are gone, it would wait 30 s for one to end its sessions on.
        writing.close()
