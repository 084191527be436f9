"""Starts the three contenders. Each stops with its `ExitStack`."""

from __future__ import annotations

import secrets
import signal
import subprocess
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pymongo import MongoClient

from processes import START_SECONDS_MAX, await_listening, free_port, running
from setup import install

Document = dict[str, Any]
SHARDS = 3
USER, PASSWORD = "bench", "bench"


@dataclass(frozen=True)
class Setup:
    name: str
    members: int = 1
    is_secured: bool = False


@dataclass
class Contender:
    name: str
    uri: str
    client: MongoClient[Document]

    @property
    def is_sharded(self) -> bool:
        return self.name != "plain"


class Servers:
    def __init__(self, stack: ExitStack, setup: Setup) -> None:
        self.stack, self.setup, self.programs = stack, setup, install.mongodb()
        self.folder = Path(stack.enter_context(TemporaryDirectory()))
        self.pem = self.folder / "server.pem"
        self.options = f"tls=true&tlsCAFile={self.pem}&" if setup.is_secured else ""
        self.login = f"{USER}:{PASSWORD}@" if setup.is_secured else ""
        self.security = self._make_secrets() if setup.is_secured else []

    def plain(self) -> Contender:
        name, hosts = self._replica_set("plain").split("/")
        return self._contender("plain", hosts, f"replicaSet={name}")

    def mongos(self) -> Contender:
        config = self._replica_set("config", "--configsvr", members=1)
        shards = [self._replica_set(f"ms{n}", "--shardsvr") for n in range(SHARDS)]
        address = self._server("mongos", "--configdb", config)
        self._add_user(address)
        return self._with_shards(self._contender("mongos", address), shards)

    def shardgate(self, program: Path) -> Contender:
        shards, port = [self._replica_set(f"rs{n}") for n in range(SHARDS)], free_port()
        name, hosts = shards[0].split("/")
        backend = f"mongodb://{self.login}{hosts}/?{self.options}replicaSet={name}"
        command = [str(program), "serve", "--listen", f"127.0.0.1:{port}", "--backend", backend]
        command += ["--drain-ms", "0", "--slow-ms", "60000"]
        if self.setup.is_secured:
            command += ["--tls-certificate-key-file", str(self.pem)]
        proxy = self.stack.enter_context(running(command, stdout=subprocess.DEVNULL))
        await_listening(proxy, port)
        return self._with_shards(self._contender("shardgate", f"127.0.0.1:{port}"), shards[1:])

    def _make_secrets(self) -> list[str]:
        """The one certificate is its own authority."""
        key, shared = self.folder / "key.pem", self.folder / "keyfile"
        request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=bench"]
        request += ["-addext", "subjectAltName=IP:127.0.0.1"]
        request += ["-addext", "basicConstraints=critical,CA:FALSE"]
        subprocess.run(
            [*request, "-keyout", key, "-out", self.pem], check=True, capture_output=True
        )
        self.pem.write_text(self.pem.read_text() + key.read_text())
        shared.write_text(secrets.token_hex(32))
        shared.chmod(0o600)
        tls = ["--tlsMode", "requireTLS", "--tlsCertificateKeyFile", str(self.pem)]
        tls += ["--tlsCAFile", str(self.pem), "--tlsAllowConnectionsWithoutCertificates"]
        return [*tls, "--keyFile", str(shared)]

    def _server(self, program: str, *arguments: str) -> str:
        port = free_port()
        command = [str(self.programs / program), "--port", str(port), "--bind_ip", "127.0.0.1"]
        command += ["--nounixsocket", "--setParameter", "diagnosticDataCollectionEnabled=false"]
        command += [*self.security, *arguments]
        server = running(command, stdout=subprocess.DEVNULL, stop=signal.SIGKILL)
        await_listening(self.stack.enter_context(server), port)
        return f"127.0.0.1:{port}"

    def _replica_set(self, name: str, *role: str, members: int | None = None) -> str:
        """Gives its seed, once the first member is the primary."""
        hosts = []
        for member in range(members or self.setup.members):
            data = self.folder / f"{name}-{member}"
            data.mkdir()
            storage = ["--dbpath", str(data), "--wiredTigerCacheSizeGB", "1"]
            hosts.append(self._server("mongod", "--replSet", name, *storage, *role))
        listed = [{"_id": n, "host": host, "priority": int(n == 0)} for n, host in enumerate(hosts)]
        with self._direct(hosts[0]) as first:
            first.admin.command("replSetInitiate", {"_id": name, "members": listed})
            deadline = time.monotonic() + START_SECONDS_MAX
            while not first.admin.command("hello")["isWritablePrimary"]:
                assert time.monotonic() < deadline, f"{name} has no primary"
                time.sleep(0.05)
        if not role:
            self._add_user(hosts[0])
        return f"{name}/{','.join(hosts)}"

    def _direct(self, address: str, login: str = "") -> MongoClient[Document]:
        return MongoClient(f"mongodb://{login}{address}/?{self.options}directConnection=true")

    def _add_user(self, address: str) -> None:
        if not self.setup.is_secured:
            return
        with self._direct(address) as anyone:
            anyone.admin.command("createUser", USER, pwd=PASSWORD, roles=["root"])
        with self._direct(address, self.login) as root:
            everything = [{"resource": {"anyResource": True}, "actions": ["anyAction"]}]
            root.admin.command("createRole", "all", privileges=everything, roles=[])
            root.admin.command("grantRolesToUser", USER, roles=["all"])

    def _contender(self, name: str, hosts: str, option: str = "appName=bench") -> Contender:
        uri = f"mongodb://{self.login}{hosts}/?{self.options}{option}"
        client: MongoClient[Document] = MongoClient(uri)
        return Contender(name, uri, self.stack.enter_context(client))

    def _with_shards(self, router: Contender, seeds: list[str]) -> Contender:
        for seed in seeds:
            router.client.admin.command("addShard", seed)
        router.client.admin.command("balancerStop")
        return router
