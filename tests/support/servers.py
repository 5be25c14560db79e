"""Servers to test against, on each database, and raw HTTP to reach them."""

import http.client
import json
import os
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import pytest
from sqlalchemy import NullPool, create_engine

from quantum.client import Client
from quantum.config import Config
from quantum.db import engines, migrate
from quantum.db.database import Database
from quantum.server.settings import read_settings
from quantum.statedir import StateFolder
from quantum.testing import Sandbox
from tests.support.postgres import Postgres
from tests.support.quotas import roomy

PARTS = Path(__file__).with_name("parts")


class Answer(NamedTuple):
    status: int
    body: Any
    headers: Any

    @property
    def error(self):
        return self.status, self.body["NeutronError"]["type"]

    @property
    def message(self):
        return self.body["NeutronError"]["message"]


def call(url, token, method, path, body=None, headers=None):
    """One request, with nothing in between. A body of bytes, or an iterator of them, goes as is."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    try:
        sent = json.dumps(body).encode() if isinstance(body, dict | list) else body
        connection.request(method, path, sent, {"X-Auth-Token": token, **(headers or {})})
        response = connection.getresponse()
        return Answer(response.status, json.loads(response.read() or "null"), response.headers)
    finally:
        connection.close()


class Cloud(Sandbox):
    def _start(self):
        given, self.config = self.config, roomy(self.config)
        try:
            super()._start()
        finally:
            self.config = given

    @property
    def admin_token(self):
        return (self.folder / "admin.token").read_text().strip()

    def http(self, method, path, body=None, *, token=None, headers=None):
        token = self.admin_token if token is None else token
        return call(self.api.url, token, method, path, body, headers)

    def sql(self, statement):
        """Go behind the server's back. It gives any rows."""
        named = read_settings(Config(self.config), self.folder).database
        engine = create_engine(named or f"sqlite:///{self.folder}/quantum.db", poolclass=NullPool)
        with engine.begin() as connection:
            result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

    @contextmanager
    def stopped(self):
        self._stop()
        try:
            yield
        finally:
            self._start()

    def token(self, project=None, role="member", **fields):
        owner = {"project_id": project} if project else {}
        return self.api.create("token", role=role, **owner, **fields)["secret"]

    def network(self, *cidrs, client=None, subnet=None, **fields):
        """A network with a subnet for each CIDR, as the API shows it afterwards."""
        client = client or self.api
        network = client.create("network", fields)
        for cidr in cidrs:
            version = 6 if ":" in cidr else 4
            client.create("subnet", subnet, network_id=network["id"], cidr=cidr, ip_version=version)
        return client.get("network", network["id"])

    def port(self, network, host=None, **fields):
        bound = {"binding:host_id": host} if host else {}
        return self.api.create("port", bound, network_id=network["id"], **fields)


def same_store(cloud, config):
    """`config`, for a second server on a cloud's database."""
    if "database =" in config:
        return config
    return config.replace("[server]", f"[server]\ndatabase = sqlite:///{cloud.folder}/quantum.db")


def addresses(port):
    return [fixed["ip_address"] for fixed in port["fixed_ips"]]


def environment(**more):
    """For a child process: none of the user's own settings, and the tests' plugins installed."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("QUANTUM_", "OS_"))}
    return {**kept, "PYTHONPATH": str(PARTS), **{k: str(v) for k, v in more.items()}}


def quantum(*arguments, input=None, **env):
    command = [sys.executable, "-m", "quantum", *map(str, arguments)]
    return subprocess.run(
        command, env=environment(**env), input=input, capture_output=True, text=True, timeout=120
    )


class ServerProcess:
    """`quantum server`, as a process of its own."""

    def __init__(self, folder, config="", listen="127.0.0.1:0"):
        folder.mkdir(parents=True, exist_ok=True)
        self.state, self.log = folder / "state", folder / "log"
        self.config = folder / "server.conf"
        self.config.write_text(roomy(config))
        self._listen = listen

    def __enter__(self):
        options = ["--config", self.config, "--state-dir", self.state, "--listen", self._listen]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "quantum", "server", *options],
                env=environment(),
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        line = self.process.stdout.readline()
        assert "http" in line, self.log.read_text()
        self.url = line.split()[-1]
        self.token = (self.state / "admin.token").read_text().strip()
        certificate = self.state / "server.crt"
        self.api = Client(self.url, self.token, ca=certificate if certificate.exists() else None)
        return self

    def __exit__(self, *exception):
        self.api.close()
        self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def store_kind(request):
    return request.param


@pytest.fixture(scope="module")
def new_store(request, store_kind):
    """Gives the start of a config whose database is new."""
    if store_kind == "sqlite":
        return lambda: "[server]\n"
    server = request.getfixturevalue("postgres")
    return lambda: f"[server]\ndatabase = {server.new_database()}\n"


@pytest.fixture
def config():
    """What follows `[server]`. A module overrides it."""
    return ""


@pytest.fixture(scope="session")
def blank(request, tmp_path_factory):
    """Gives a database with only the schema. To migrate takes longer than most tests do."""

    @cache
    def on(kind):
        if kind == "sqlite":
            url = engines.sqlite_url(tmp_path_factory.mktemp("blank") / "quantum.db")
        else:
            url = engines.parse_url(request.getfixturevalue("postgres").new_database())
        with closing(Database(url)) as database:
            database.write(lambda tx: migrate.upgrade(tx, {}))
        return url

    return on


@pytest.fixture
def cloud(request, tmp_path, store_kind, blank, config):
    folder, store = StateFolder(tmp_path / "state"), "[server]\n"
    if store_kind == "sqlite":
        folder.make()
        shutil.copy(blank(store_kind).database, folder.database)
    else:
        url = request.getfixturevalue("postgres").new_database(like=blank(store_kind))
        store += f"database = {url}\n"
    with Cloud(folder.path, store + config) as cloud:
        yield cloud


@pytest.fixture(scope="module")
def common(tmp_path_factory, new_store):
    """One server for all of a module's tests that do not mind each other."""
    with Cloud(tmp_path_factory.mktemp("common"), new_store()) as cloud:
        yield cloud
