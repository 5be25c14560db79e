"""Files that Quantum wrote itself, after a disk has had its way with them."""

import base64
import json
import sqlite3
from contextlib import closing

import pytest
from hypothesis import example
from hypothesis import strategies as st

from quantum.db import backups
from quantum.errors import ConfigError
from quantum.model import HostBridge
from quantum.statedir import StateFolder
from quantum_agents.dhcp.book import Book
from quantum_agents.gateway.installation import Installation
from quantum_agents.remote.cables import Cables
from quantum_agents.service import Surroundings
from quantum_agents.store import Store
from quantum_agents.takeover import keeper, watchdog
from tests.formats import frozen
from tests.support.fuzzing import fuzz, mutated, only


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return frozen.thaw_folder(frozen.FORMATS[-1], tmp_path_factory.mktemp("sound") / "format")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged")


def damage(data, source, folder):
    (folder / source.name).write_bytes(data.draw(mutated(source.read_bytes())))


@fuzz(data=st.data())
def test_an_agents_state(sound, folder, data):
    damage(data, sound / "agent/state.jsonl", folder)
    store = Store(folder, "host1", "ovs br-int")
    with only(ConfigError):
        assert (store.read() is None) == bool(store.problem)


@fuzz(data=st.data(), examples=40)
def test_the_small_files(sound, folder, data):
    for name in ("agent/format", "agent/takeover/br100.record", "remote-agent/pulled.json"):
        damage(data, sound / name, folder)
    damage(data, sound / "server/server.json", folder)
    book = b'{"owners":{"10.0.0.2":["p","m"]},"held":{"10.0.0.2":["10.0.0.2",9,"m","*",["p","m"]]}}'
    (folder / "book.json").write_bytes(data.draw(mutated(book)))
    (folder / "settled.json").write_bytes(data.draw(mutated(b'{"number":1,"source":"10.0.0.1"}')))
    for read in (Store(folder, "")._format, Cables(folder).open, StateFolder(folder).address):
        with only(ConfigError):
            read()
    with only():
        keeper.Keeper(folder, bool)._read(HostBridge(name="br100", interface="eth0"))
        Installation("quantum-router-1", folder, Surroundings("host1", folder, *[None] * 5))
        (leases := Book(folder, 3600)).read()
        list(leases.news())


@fuzz(data=st.data(), part=st.sampled_from(["raw_addresses", "raw_routes", "json"]))
def test_a_takeovers_journal(sound, folder, data, part):
    source = sound / "agent/takeover/pending.json"
    journal = json.loads(source.read_text())
    if part in (held := journal["holdings"]):
        raw = data.draw(mutated(*map(base64.b64decode, held[part])))
        held[part] = [base64.b64encode(raw).decode()]
        (folder / source.name).write_text(json.dumps(journal))
    else:
        damage(data, source, folder)
    holdings = None
    with only(OSError):
        holdings = watchdog._claim(folder).holdings
    with only():
        for route in holdings.routes if holdings else ():
            route.moved(holdings.device, 7).encode(), route.uses(7), str(route)


@pytest.fixture(scope="module")
def backup_file(sound):
    return frozen.thaw_sqlite(frozen.FORMATS[-1], sound / "backup")


@fuzz(page=st.integers(0, 400), at=st.integers(0, 4095), noise=st.binary(max_size=64), examples=20)
@example(page=1, at=3, noise=b"\1")
def test_a_backup_is_restored_sound_or_not_at_all(backup_file, folder, page, at, noise):
    backup = backup_file.read_bytes()
    start, target = (page * 4096 + at) % len(backup), folder / "quantum.db"
    rest = backup[start + len(noise) :] if noise else b""
    (folder / "backup").write_bytes(backup[:start] + noise + rest)
    target.unlink(missing_ok=True)
    with only(ConfigError):
        backups.restore_sqlite(folder / "backup", target)
    if target.exists():
        with closing(sqlite3.connect(target)) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
