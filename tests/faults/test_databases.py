"""A database that is full, locked, damaged, lost or read-only."""

import os
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest
from click.testing import CliRunner
from sqlalchemy import make_url, text

from quantum.cli.main import main
from quantum.db import engines
from quantum.db.database import Database
from quantum.errors import ConfigError, ServiceUnavailable
from tests.support.disks import full, on_a_small_disk, read_only
from tests.support.postgres import Postgres
from tests.support.servers import Cloud, ServerProcess
from tests.support.waiting import wait_for


def refused_start(folder, words):
    with pytest.raises(ConfigError, match=words), Cloud(folder):
        pass


def names(cloud):
    return sorted(network["name"] for network in cloud.api.list("network"))


def create_until_refused(cloud, words):
    """The names of the networks that were acknowledged."""
    made = []

    def create():
        for number in range(2000):
            made.append(cloud.api.create("network", name=f"{number:0255}")["name"])

    with pytest.raises(ServiceUnavailable, match=words):
        create()
    return made


def create_once_it_can(cloud, name):
    def created():
        with suppress(ServiceUnavailable):
            return cloud.api.create("network", name=name)

    wait_for(created, "the server to carry on")


def db(*arguments):
    return CliRunner().invoke(main, ["db", *map(str, arguments)], catch_exceptions=False).output


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    with Cloud(tmp_path_factory.mktemp("stopped")) as cloud:
        cloud.port(cloud.network("10.0.0.0/24", name="first"))
    with closing(sqlite3.connect(cloud.folder / "quantum.db")) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return cloud.folder


@pytest.fixture
def state(stopped, tmp_path):
    return copy(stopped, tmp_path / "state")


def copy(stopped, folder):
    return shutil.copytree(stopped, folder, ignore=shutil.ignore_patterns("*-wal", "*-shm"))


def overwrite_a_table(path, table):
    """Its first page. A table that is empty has no other."""
    with closing(sqlite3.connect(path)) as connection:
        query = "SELECT rootpage, page_size FROM sqlite_master, pragma_page_size WHERE name = ?"
        page, size = connection.execute(query, [table]).fetchone()
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xa5" * size)


def test_sqlite_on_a_full_disk_refuses_writes_and_loses_none(stopped, tmp_path, caplog):
    def work():
        with Cloud(state := copy(stopped, tmp_path / "state")) as cloud:
            cloud.network(name="before")
            with full(tmp_path):
                made = create_until_refused(cloud, "its disk is full.* Free some space")
                assert names(cloud) == [*made, "before", "first"]
                assert "is full" in db("backup", tmp_path / "backup", "--state-dir", state)
            assert not list(tmp_path.glob("*backup*")) + list(tmp_path.glob(".quantum*"))
            cloud.network(name="later")
        with full(tmp_path):
            refused_start(state, "Free some space")
            refused_start(tmp_path / "new", "Free some space")
        with Cloud(state) as cloud:
            assert names(cloud) == [*made, "before", "first", "later"]

    on_a_small_disk(tmp_path, work)
    assert "Free some space there. (database or disk is full)" in caplog.text


def test_sqlite_on_a_read_only_disk_does_not_start(stopped, tmp_path):
    def work():
        state = copy(stopped, tmp_path / "state")
        with read_only(tmp_path):
            refused_start(state, r"quantum\.db: .* write to")
        with Cloud(state) as cloud:
            assert names(cloud) == ["first"]

    on_a_small_disk(tmp_path, work)


def test_a_locked_sqlite_is_read_and_is_written_again_once_it_is_free(state, monkeypatch):
    def impatient(*arguments, **options):
        return sqlite3.connect(*arguments, **options | {"timeout": 0.3})

    monkeypatch.setattr(sqlite3.dbapi2, "connect", impatient)

    @contextmanager
    def locked():
        with closing(sqlite3.connect(state / "quantum.db", timeout=60)) as holder:
            holder.execute("BEGIN IMMEDIATE")
            yield

    with locked():
        refused_start(state, "database is locked.*end the program that holds the lock")
    with Cloud(state) as cloud:
        with locked(), ThreadPoolExecutor(12) as threads:
            body = {"network": {"name": "never"}}
            posts = [threads.submit(cloud.http, "POST", "/v2.0/networks", body) for _ in range(12)]
            assert names(cloud) == ["first"]
            for answer in (post.result() for post in posts):
                assert (answer.status, "locked for too long" in answer.message) == (503, True)
        create_once_it_can(cloud, "later")
        assert names(cloud) == ["first", "later"]


DAMAGE = {
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:-50_000]), "malformed"),
    "a page": (lambda path: overwrite_a_table(path, "floating_ips"), "malformed"),
    "its head": (lambda path: path.write_bytes(b"x" * 99 + path.read_bytes()), "not a database"),
    "emptied": (lambda path: path.write_bytes(b""), "missing or empty"),
    "deleted": (lambda path: path.unlink(), "missing or empty"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_sqlite_stops_the_start_and_is_left_as_it_is(state, name):
    damage, words = DAMAGE[name]
    damage(state / "quantum.db")

    def files():
        kept = (path for path in state.iterdir() if not path.name.endswith(("-wal", "-shm")))
        return {path.name: path.read_bytes() for path in kept}

    before = files()
    refused_start(state, f"{words}.*`quantum db restore`")
    assert files() == before


def test_the_mends_for_a_lost_sqlite_work(state, stopped):
    (state / "quantum.db").unlink()
    assert "Restored" in db("restore", stopped / "quantum.db", "--state-dir", state)
    with Cloud(state) as cloud:
        assert names(cloud) == ["first"]
    for path in (*state.glob("quantum.db*"), state / "server.json"):
        path.unlink(missing_ok=True)
    with Cloud(state) as cloud:
        assert names(cloud) == []


def test_once_damage_has_been_met_no_write_is_acknowledged(state):
    database = Database(engines.sqlite_url(state / "quantum.db"))
    rename = text("UPDATE networks SET name = :name")
    with closing(database):
        database.write(lambda tx: tx.run(rename, name="sound"))
        database.close()  # Its connections have the pages as they were.
        overwrite_a_table(state / "quantum.db", "floating_ips")
        with pytest.raises(ServiceUnavailable, match=r"it is damaged.*quantum db restore"):
            database.read(lambda tx: tx.all(text("SELECT * FROM floating_ips")))
        with pytest.raises(ServiceUnavailable, match="it is damaged"):
            database.write(lambda tx: tx.run(rename, name="doomed"))
        assert database.read(lambda tx: tx.scalar(text("SELECT name FROM networks"))) == "sound"


@pytest.mark.parametrize("name", ["quantum.db", "quantum.db-wal"])
def test_no_write_is_acknowledged_into_a_file_that_has_gone(state, name):
    with Cloud(state) as cloud:
        (state / name).rename(state / "aside")
        assert create_until_refused(cloud, "deleted or replaced. Put that back") == []
        assert not (state / name).exists()
        (state / "aside").rename(state / name)
        cloud.network(name="later")
    with Cloud(state) as cloud:
        assert names(cloud) == ["first", "later"]


def test_a_server_whose_log_was_deleted_saves_it_as_it_stops(state, tmp_path):
    with ServerProcess(tmp_path, "[server]\nagent_down_seconds = 3600") as server:
        server.api.create("network", name="logged")
        (state / "quantum.db-wal").unlink()
        assert create_until_refused(server, "SIGTERM") == []
        server.process.terminate()
        assert server.process.wait(60) == 0
    with Cloud(state) as cloud:
        assert names(cloud) == ["first", "logged"]


def test_postgresql_that_is_read_only_or_damaged_says_so(tmp_path, postgres):
    url = postgres.new_database()
    config, name = f"[server]\ndatabase = {url}", make_url(url).database

    def change(setting):
        with postgres.connect() as connection:
            connection.execute(f"ALTER DATABASE {name} SET {setting}")

    with Cloud(tmp_path / "state", config) as cloud:
        cloud.network(name="first")
        change("default_transaction_read_only = on")
        with postgres.connect() as connection:  # As when a standby is reached in its place.
            ending = "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity"
            connection.execute(f"{ending} WHERE datname = %s", [name])
        assert create_until_refused(cloud, "it is read-only.*name the primary") == []
        assert names(cloud) == ["first"]
        with pytest.raises(ConfigError, match="name the primary"), Cloud(tmp_path / "2", config):
            pass
        change("default_transaction_read_only = off")
        create_once_it_can(cloud, "later")

        with postgres.connect(name) as connection:  # What it raises for a page that is invalid.
            connection.execute("""
                CREATE FUNCTION bad_page() RETURNS trigger LANGUAGE plpgsql
                    AS 'BEGIN RAISE data_corrupted; END';
                CREATE TRIGGER bad BEFORE INSERT ON networks EXECUTE FUNCTION bad_page()""")
        assert create_until_refused(cloud, "it is damaged.*quantum db restore") == []
        assert names(cloud) == ["first", "later"]


def test_postgresql_that_fills_its_disk_or_crashes_loses_nothing(tmp_path):
    server = Postgres()

    def work():
        server.start()  # Again, so that it sees the disk.
        shutil.chown(disk, "postgres")
        url = server.new_database()
        with Cloud(tmp_path, f"[server]\ndatabase = {url}") as cloud:
            with server.connect(make_url(url).database) as connection:
                connection.execute(f"CREATE TABLESPACE small LOCATION '{disk}'")
                connection.execute("ALTER TABLE networks SET TABLESPACE small")
            cloud.network(name="before")
            with full(disk):
                made = create_until_refused(cloud, "its disk is full. Free some space")
                assert names(cloud) == [*made, "before"]
            cloud.network(name="later")
            assert names(cloud) == [*made, "before", "later"]

            with ThreadPoolExecutor() as threads:
                writing = threads.submit(create_until_refused, cloud, "database")
                wait_for(lambda: len(names(cloud)) > len(made) + 5, "some writes")
                os.kill(server.pid, signal.SIGQUIT)  # It ends at once, and writes nothing more.
                server.stop()
            server.start()
            acknowledged = len(made) + 2 + len(writing.result())
            assert len(names(cloud)) in (acknowledged, acknowledged + 1)

    with server:
        server.stop()
        (disk := server.folder / "small").mkdir()
        on_a_small_disk(disk, work, mib=1)
