"""Starts and stops each server that is measured. Each gets a folder that does not exist yet."""

import os
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import ON_DISK, BenchError
from tests.support.postgres import Postgres
from tests.support.quotas import roomy

PEER_SCRIPT = Path(__file__).with_name("peer-neutron.sh")


class Server(NamedTuple):
    url: str
    headers: Mapping[str, str]  # What makes a caller its admin.
    api_pid: int
    database_pid: int | None = None

    @property
    def pids(self) -> list[int]:
        return [pid for pid in (self.api_pid, self.database_pid) if pid]


@contextmanager
def neutron(folder: Path, installation: Path) -> Iterator[Server]:
    environment = {**os.environ, "PYTHON": sys.executable}
    try:
        start: list[str | Path] = [PEER_SCRIPT, "start", folder, installation]
        url = subprocess.check_output(start, env=environment, text=True).strip()
        admin = {"X-Project-Id": uuid.uuid4().hex, "X-User-Id": "bench", "X-Roles": "admin"}
        api, database = (int((folder / name).read_text()) for name in ("api.pid", "db.pid"))
        yield Server(url, admin, api, database)
    finally:
        subprocess.run([PEER_SCRIPT, "stop", folder], check=True)


@contextmanager
def quantum(folder: Path, database: str | None = None, sections: str = "") -> Iterator[Server]:
    """`quantum server` with its default settings, but for quotas: those are on, and set high."""
    folder.mkdir()
    config, log, state = folder / "server.conf", folder / "server.log", folder / "state"
    config.write_text(roomy((f"[server]\ndatabase = {database}\n" if database else "") + sections))
    command = [sys.executable, "-m", "quantum", "server", f"--config={config}"]
    command += [f"--state-dir={state}", "--listen=127.0.0.1:0"]
    with (
        log.open("w") as stderr,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as server,
    ):
        try:
            if not (ready := server.stdout and server.stdout.readline()):
                raise BenchError(f"Quantum did not start:\n{log.read_text()}")
            token = (state / "admin.token").read_text().strip()
            yield Server(ready.split()[-1], {"X-Auth-Token": token}, server.pid)
        finally:
            server.terminate()


@contextmanager
def quantum_on_postgresql(folder: Path) -> Iterator[Server]:
    # Beside the folder, not in it: under root, PostgreSQL runs as a user who may not enter there.
    with Postgres(ON_DISK, durable=True) as postgres:
        with postgres.connect() as connection:
            for setting in ("fsync", "synchronous_commit"):
                if connection.execute(f"SHOW {setting}").fetchone() != ("on",):
                    raise BenchError(f"PostgreSQL's {setting} is off, so commits are not durable.")
        with quantum(folder, postgres.new_database()) as server:
            yield server._replace(database_pid=postgres.pid)
