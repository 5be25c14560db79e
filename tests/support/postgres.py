"""A private PostgreSQL server, reached by a Unix socket alone."""

import os
import shutil
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg
from sqlalchemy import make_url

from tests.support.waiting import wait_for


def _programs():
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda p: int(p.parts[-3]))
    assert found, "PostgreSQL is not installed. `make test` installs it."
    return found[-1].parent


class Postgres:
    """A context manager. With `durable`, commits wait for the disk, as they do by default."""

    def __init__(self, parent=None, *, durable=False):
        self._parent = parent
        self._options = [] if durable else ["-c", "fsync=off", "-c", "autovacuum=off"]
        # PostgreSQL refuses to run as root.
        self._as_owner = {"user": "postgres", "group": "postgres"} if os.geteuid() == 0 else {}

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="quantum-pg-", dir=self._parent))
        if self._as_owner:
            shutil.chown(self.folder, **self._as_owner)
        # A linguistic collation, as real servers have: it sorts unlike SQLite.
        locale = ["--locale=C.UTF-8", "--locale-provider=icu", "--icu-locale=en-US"]
        initdb = [_programs() / "initdb", "data", "-U", "quantum", "-A", "trust", "-N", *locale]
        try:
            subprocess.run(
                initdb, cwd=self.folder, check=True, capture_output=True, **self._as_owner
            )
            self.start()
        except BaseException:
            shutil.rmtree(self.folder)
            raise
        return self

    def __exit__(self, *exception):
        self.stop(signal.SIGQUIT)  # With no checkpoint.
        shutil.rmtree(self.folder)

    @property
    def pid(self):
        return self._process.pid

    def start(self):
        command = [_programs() / "postgres", "-D", "data", "-k", self.folder, "-h", ""]
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [*command, *self._options], cwd=self.folder, stderr=log, **self._as_owner
            )
        wait_for(self._answers, "PostgreSQL to start")

    def stop(self, how=signal.SIGINT):
        self._process.send_signal(how)
        self._process.wait(60)

    def connect(self, database="postgres"):
        return psycopg.connect(
            host=str(self.folder), user="quantum", dbname=database, autocommit=True
        )

    def new_database(self, like=None):
        """The URL of a new database: an empty one, or a copy of the one at the URL `like`."""
        name = f"q{uuid.uuid4().hex}"
        template = make_url(like).database if like else "template1"
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return f"postgresql+psycopg://quantum@/{name}?host={self.folder}"

    def dump(self, url):
        return self._tool("pg_dump", "--format=custom", f"--dbname={make_url(url).database}")

    def restore(self, url, dump):
        self._tool("pg_restore", "--clean", "-1", f"--dbname={make_url(url).database}", input=dump)

    def _tool(self, name, *arguments, input=None):
        command = [_programs() / name, "-h", self.folder, "-U", "quantum", *arguments]
        return subprocess.run(command, input=input, stdout=subprocess.PIPE, check=True).stdout

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()
        try:
            self.connect().close()
        except psycopg.OperationalError:
            return False
        return True
