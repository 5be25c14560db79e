import sqlite3
import threading
from wsgiref.simple_server import make_server

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine, text
from sqlalchemy.exc import IntegrityError

from quantum.client import Client
from quantum.config import Config
from quantum.db import engines, tables
from quantum.db.database import Database
from quantum.errors import ConfigError, ServiceUnavailable, Unreachable
from quantum.server.settings import read_settings
from quantum.testing import Sandbox
from quantum.wsgi import create_app
from tests.support.postgres import Postgres
from tests.support.servers import Cloud, ServerProcess, same_store
from tests.support.waiting import wait_for


@pytest.fixture
def sql(cloud):
    settings = read_settings(Config(cloud.config), cloud.folder)
    engine = create_engine(settings.database or f"sqlite:///{settings.folder.database}")
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        yield connection
    engine.dispose()


def test_the_migrations_make_the_declared_schema(sql):
    assert compare_metadata(MigrationContext.configure(sql), tables.metadata) == []


def test_a_newer_schema_is_refused(cloud, sql):
    sql.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with (
        pytest.raises(ConfigError, match=r"newer release.*9999"),
        Sandbox(cloud.folder.with_name("other"), same_store(cloud, cloud.config)),
    ):
        pass


def test_the_database_itself_keeps_vlans_macs_and_addresses_unique(cloud, sql):
    network = cloud.network("10.0.0.0/24")
    cloud.network(), cloud.port(network), cloud.port(network)
    for table, column in [
        ("segments", "claim"),
        ("ports", "mac_address"),
        ("addresses", "ip_address"),
    ]:
        with pytest.raises(IntegrityError):
            sql.execute(text(f"UPDATE {table} SET {column} = 'same'"))


def test_no_token_is_stored(cloud, sql):
    secrets = [cloud.admin_token[-48:], cloud.token("blue")[-48:]]
    stored = str([sql.execute(table.select()).all() for table in tables.metadata.tables.values()])
    assert "blue" in stored
    assert not [secret for secret in secrets if secret in stored]


def test_a_killed_server_keeps_what_it_acknowledged_and_nothing_in_part(tmp_path, new_store):
    config, made = new_store(), []
    with ServerProcess(tmp_path, config) as server:
        network = server.api.create("network")
        server.api.create("subnet", network_id=network["id"], cidr="10.0.0.0/16", ip_version=4)
        body = {"ports": [{"network_id": network["id"]}] * 10}

        def create():
            with pytest.raises(Unreachable):  # noqa: PT012
                for _ in range(5000):
                    made.extend(server.api.request("POST", "/ports", body, reply=dict)["ports"])

        (writer := threading.Thread(target=create)).start()
        wait_for(lambda: len(made) >= 50)
        server.kill()
        writer.join()
    with ServerProcess(tmp_path, config) as server:
        kept = server.api.list("port")
        assert len(kept) in (len(made), len(made) + 10)
        assert all(port in kept for port in made)
        following = server.api.create("port", network_id=network["id"])["fixed_ips"][0][
            "ip_address"
        ]
        assert following == "10.0.{}.{}".format(*divmod(len(kept) + 2, 256))


def test_a_database_that_is_away_gives_503_and_service_returns(tmp_path):
    with Postgres() as postgres:
        config = f"[server]\ndatabase = {postgres.new_database()}"
        with Cloud(tmp_path, config) as cloud:
            network = cloud.network()
            postgres.stop()
            with pytest.raises(ServiceUnavailable, match="database"):
                cloud.network()
            with (
                pytest.raises(ConfigError, match="Cannot use the database"),
                Cloud(tmp_path / "other", config),
            ):
                pass
            postgres.start()
            assert cloud.api.list("network") == [network]
            postgres.stop(), postgres.start()
            assert cloud.api.list("network") == [network]


def test_a_file_that_is_no_database_is_left_as_it_is(tmp_path):
    (tmp_path / "quantum.db").write_text("someone's notes" * 100)
    with (
        pytest.raises(ConfigError, match=r"quantum\.db: file is not a database"),
        Sandbox(tmp_path),
    ):
        pass
    assert (tmp_path / "quantum.db").read_text() == "someone's notes" * 100


def test_sqlite_commits_durably_in_files_that_only_their_owner_reads(tmp_path):
    with Cloud(tmp_path / "state") as cloud:
        database = cloud._serving._server.config.app._app.service.database
        assert database.read(lambda tx: tx.scalar(text("PRAGMA synchronous"))) == 2
        assert {path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")} == {0}
    connection = sqlite3.connect(tmp_path / "state/quantum.db")
    assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    connection.close()


def test_the_app_runs_under_another_wsgi_server(tmp_path):
    (tmp_path / "server.conf").write_text("[server]\nstate_dir = state\n")
    with make_server("127.0.0.1", 0, create_app(tmp_path / "server.conf")) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            token = (tmp_path / "state/admin.token").read_text()
            api = Client(f"http://127.0.0.1:{server.server_port}", token)
            assert [api.create("network")] == api.list("network")
            host = {"name": "h", "hypervisor": "a", "switch": "b", "vif_type": "tap"}
            api.request("PUT", "/hosts/h", host, reply=dict)
            first = api.request("GET", "/hosts/h/state", reply=dict)
            query = {"cursor": first["cursor"], "wait": 0.05}
            assert not api.request("GET", "/hosts/h/state", query=query, reply=dict)["complete"]
        finally:
            server.shutdown()


def test_a_server_that_freezes_in_a_transaction_does_not_stop_the_others(tmp_path, postgres):
    url = postgres.new_database()
    frozen = Database(engines.parse_url(url))
    with Cloud(tmp_path, f"[server]\ndatabase = {url}") as cloud:
        network = cloud.network()

        def freeze(tx):
            tx.lock(f"network:{network['id']}")
            cloud.api.update("network", network["id"], name="got through")
            tx.run(text("SELECT 1"))

        with pytest.raises(ServiceUnavailable):
            frozen.write(freeze)
        assert cloud.api.get("network", network["id"])["name"] == "got through"
    frozen.close()


def test_a_read_keeps_the_statements_that_postgresql_has_prepared(postgres):
    database = Database(engines.parse_url(postgres.new_database()))
    count = text("SELECT count(*) FROM pg_prepared_statements")
    try:
        assert [database.read(lambda tx: tx.scalar(count)) for _ in range(10)][-1] > 0
    finally:
        database.close()
