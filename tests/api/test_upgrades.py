"""Servers and agents of different releases, side by side."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from quantum.db import engines, migrate
from quantum.db.database import Database
from quantum.errors import ServerOutdated
from quantum.model.hoststate import PROTOCOL, PROTOCOL_HEADER
from tests.support.protocol import report, said, watch
from tests.support.servers import Cloud
from tests.support.waiting import wait_for

HOST = {
    "name": "h",
    "hypervisor": "a",
    "switch": "b",
    "vif_type": "tap",
    "uplinks": {"physnet1": "e"},
}
MIGRATION = "revision = '{}'\ndown_revision = {!r}\ndef upgrade(): pass\n"


def test_an_older_agent_is_served_and_a_newer_one_is_told_why_not(common):
    def register(headers):
        return common.http("PUT", "/v2.0/hosts/h", HOST, headers=headers)

    def shown():
        return common.api.list("agent")[0]["configurations"]["protocol"]

    assert (register({PROTOCOL_HEADER: str(PROTOCOL)}).status, shown()) == (200, PROTOCOL)
    report(common, "h", number=5)
    assert (register({}).status, shown()) == (200, 1)
    port = common.port(common.network(), "h")
    report(common, "h", ports=said(watch(common, "h").ports[0], True))
    assert common.api.get("port", port["id"])["status"] == "ACTIVE"

    newer = {PROTOCOL_HEADER: str(PROTOCOL + 1)}
    for method, path in (("PUT", ""), ("GET", "/state"), ("POST", "/reports")):
        answer = common.http(method, f"/v2.0/hosts/h{path}", {"ports": "new"}, headers=newer)
        assert answer.error == (503, "ServerOutdated")
        assert "Upgrade the servers first" in answer.message
    assert {register({PROTOCOL_HEADER: bad}).status for bad in ("0", "x", "9" * 99)} == {400}


@pytest.mark.parametrize("config", ["plugins = basic_vlan, cluster\n"])
def test_a_running_server_refuses_a_schema_that_is_no_longer_its_own(cloud):
    for table in ("alembic_version", "alembic_version_cluster"):
        ((own,),) = cloud.sql(f"SELECT version_num FROM {table}")
        cloud.sql(f"UPDATE {table} SET version_num = '9999'")
        for ask in (cloud.api.create, cloud.api.list):
            with pytest.raises(ServerOutdated, match=r"9999.*Upgrade this server"):
                ask("network")
        cloud.sql(f"UPDATE {table} SET version_num = '{own}'")
        assert cloud.api.list("network") == []


def test_an_upgrade_waits_for_the_work_that_an_older_server_has_begun(tmp_path, postgres):
    url = engines.parse_url(postgres.new_database())
    old, new, begun = Database(url), Database(url), threading.Event()
    (tmp_path / "one.py").write_text(MIGRATION.format("one", None))
    old.keep_to(old.write(lambda tx: migrate.upgrade(tx, {"mine": tmp_path})))
    (tmp_path / "two.py").write_text(MIGRATION.format("two", "one"))
    waiting = text(
        "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'alembic_version'::regclass"
    )

    def slow(tx):
        begun.set()
        wait_for(lambda: tx.first(waiting), "the upgrade to wait")

    with ThreadPoolExecutor() as pool:
        working = pool.submit(old.write, slow)
        assert begun.wait(30)
        new.write(lambda tx: migrate.upgrade(tx, {"mine": tmp_path}))
        working.result()
    with pytest.raises(ServerOutdated, match="'one' to 'two'"):
        old.read(lambda tx: None)
    old.close(), new.close()


def test_servers_tell_the_time_by_the_database(tmp_path, postgres, monkeypatch):
    with Cloud(tmp_path, f"[server]\ndatabase = {postgres.new_database()}") as cloud:
        cloud.host("host1")
        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda: 4e9)
            network = cloud.network()
        assert network["created_at"] < "2096"
