"""`quantum db`."""

import base64
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from sqlalchemy import MetaData, create_engine, make_url, select

from quantum.cli.main import main
from quantum.config import Config
from quantum.db import tables
from quantum.errors import ConfigError
from quantum.model.hoststate import HostState
from quantum.server.assembly import Assembly
from quantum.server.settings import read_settings
from quantum_plugins.cluster import Cluster
from tests.support.protocol import orders, watch
from tests.support.routing import SINGLE, Pretender, new_floating, new_router, public
from tests.support.servers import Cloud
from tests.support.v1 import Tenant

CONFIG = "plugins = basic_vlan, cluster\n[webhooks]\nallowed_addresses = 127.0.0.1\n"
UNFILLED = {"answers", "backlog", "holds", "listeners", "questions"}
ODD = "tab\t 'quote' \\N \\. \"é\" 😀\nline"
LATER = """
import sqlalchemy as sa
from alembic import op

revision, down_revision = "0002", "0001"

def upgrade():
    key, text = sa.Column("id", sa.Integer, primary_key=True), sa.Column("text", sa.JSON)
    op.bulk_insert(op.create_table("notes", key, text), [{"text": "first"}])
"""


def db(*arguments, input=None, fails=None):
    result = CliRunner().invoke(main, ["db", *map(str, arguments)], input, catch_exceptions=False)
    assert result.exit_code == (1 if fails else 0), result.output
    assert (fails or "") in result.output
    return result.output


def answers(cloud, token):
    """All that the API tells an admin, a member and a host."""
    paths = [each["links"][0]["href"] for each in cloud.http("GET", "/v2.0").body["resources"]]
    paths = [path.removeprefix(cloud.api.url) for path in paths]
    others = ("clusters", "quotas", "quotas/red/details", "network-ip-availabilities")
    paths += [f"/v2.0/{name}" for name in (*others, "auto-allocation-defaults")]
    found = {
        (path, who): cloud.http("GET", path, token=who)[:2]
        for path in paths
        for who in (None, token)
    }
    assert all(found[path, None][0] == 200 for path in paths)
    assert len(found["/v2.0/ports", token][1]["ports"]) > 2
    return found, HostState().updated(watch(cloud, "host1"))


def rows(url):
    engine, schema = create_engine(url), MetaData()
    try:
        with engine.connect() as connection:
            schema.reflect(connection)
            found = {name: connection.execute(select(t)).all() for name, t in schema.tables.items()}
    finally:
        engine.dispose()
    return {name: sorted(map(repr, each)) for name, each in found.items()}


def sql(folder, script):
    with closing(sqlite3.connect(folder / "quantum.db")) as connection:
        connection.executescript(script)


def config_file(folder, text):
    (folder / "server.conf").write_text(text)
    return f"--config={folder / 'server.conf'}"


@pytest.fixture(scope="module")
def populated(tmp_path_factory):
    """A stopped server's state folder, with every kind of resource, and what that server said."""
    config = f"agent_down_seconds = 3600\n{CONFIG}"
    with Cloud(tmp_path_factory.mktemp("populated"), f"[server]\n{config}") as cloud:
        api, red, token = cloud.api, cloud.client("red"), cloud.token("red")
        host, plugger = Pretender(cloud, "host1", network_host=True), cloud.host("host2")
        api.update("cluster", "east", hosts=["host1"])
        api.update("quota", "red", port=77)
        outside = public(cloud, is_default=True)
        cloud.http(
            "PUT",
            "/v2.0/auto-allocation-defaults",
            {"auto_allocation_defaults": {"network_name": "mine"}},
        )
        assert cloud.http("GET", "/v2.0/auto-allocated-topology/blue").status == 200
        pool = red.create("subnetpool", prefixes=["10.8.0.0/16"], default_prefixlen=24)
        network = cloud.network("10.0.0.0/24", "fd00::/64", client=red, name=ODD, tags=["a", ODD])
        red.create(
            "subnet", network_id=red.create("network")["id"], ip_version=4, subnetpool_id=pool["id"]
        )
        pairs = [{"ip_address": "10.0.0.99"}]
        port = cloud.port(network, "host1", project_id="red", allowed_address_pairs=pairs)
        cloud.port(network, project_id="red", ip_allocation="deferred")
        api.delete("port", cloud.port(network, project_id="red")["id"])
        new_router(red, outside, network, **SINGLE)
        new_floating(red, outside, port)
        old = Tenant(api.url, token, "red")
        assert old.plug(old.port(old.network()), "Vif 1").status == 204
        host.says()
        vif = {"instance": "web", "host": "host2", "network_id": network["id"]}
        vif["user_data"] = base64.b64encode(bytes(range(256))).decode()
        with ThreadPoolExecutor() as threads:
            plug = threads.submit(api.create, "vif", vif)
            orders(cloud, "host2", "plug")
            plugger.sync()
            plug.result()
        red.create("webhook", url="http://127.0.0.1:9/", events=["router.deleted"])
        said = answers(cloud, token)
    return SimpleNamespace(folder=cloud.folder, config=config, token=token, said=said)


@pytest.fixture
def state(populated, tmp_path):
    return shutil.copytree(populated.folder, tmp_path / "state")


def test_a_copy_on_postgresql_has_every_row_and_gives_the_same_answers(populated, state, postgres):
    url, before = postgres.new_database(), rows(f"sqlite:///{state}/quantum.db")
    assert before.keys() > tables.metadata.tables.keys()
    assert {name for name in before if not before[name]} <= UNFILLED
    said = db("copy", "-", "--state-dir", state, input=f"\ufeff{url}\r\n")
    assert f"Copied {sum(map(len, before.values()))} rows" in said
    assert rows(url) == before == rows(f"sqlite:///{state}/quantum.db")
    db("copy", url, "--state-dir", state, fails="is not empty")
    with Cloud(state, f"[server]\ndatabase = {url}\n{populated.config}") as cloud:
        assert answers(cloud, populated.token) == populated.said
        held = [each["provider:segmentation_id"] for each in cloud.api.list("network")]
        assert cloud.network()["provider:segmentation_id"] == max(held) + 1


def test_a_copy_is_refused_while_any_server_has_the_source(populated, state, postgres, tmp_path):
    url, store = postgres.new_database(), f"[server]\ndatabase = sqlite:///{state}/quantum.db\n"
    with Cloud(tmp_path / "elsewhere", store + populated.config):
        db("copy", url, "--state-dir", state, fails="Stop the server")
    assert rows(url) == {}


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ("CREATE TABLE strangers (id)", "would be lost: strangers"),
        ("UPDATE alembic_version_cluster SET version_num = '0000'", "quantum db upgrade"),
        ("DELETE FROM clusters", "did not take the table cluster_hosts"),
    ],
)
def test_a_copy_that_cannot_be_whole_leaves_nothing(state, postgres, damage, words):
    url = postgres.new_database()
    sql(state, damage)
    db("copy", url, "--state-dir", state, fails=words)
    assert rows(url) == {}


def test_a_plugins_upgrade_is_all_or_nothing_and_its_new_table_copies(
    state, postgres, tmp_path, monkeypatch
):
    folder = shutil.copytree(Cluster.migrations, tmp_path / "migrations")
    monkeypatch.setattr(Cluster, "migrations", folder)
    (folder / "0002_notes.py").write_text(f"{LATER}    op.execute('SELECT * FROM absent')\n")
    before = rows(f"sqlite:///{state}/quantum.db")
    db("upgrade", "--state-dir", state, fails="absent")
    assert rows(f"sqlite:///{state}/quantum.db") == before
    (folder / "0002_notes.py").write_text(LATER)
    said = db("upgrade", "--state-dir", state)
    assert said == "Quantum: already at 0001.\nPlugin cluster: upgraded from 0001 to 0002.\n"

    sql(state, "INSERT INTO notes VALUES (7, NULL), (8, 'null')")
    db("copy", url := postgres.new_database(), "--state-dir", state)
    with postgres.connect(make_url(url).database) as connection:
        connection.execute("INSERT INTO notes (text) VALUES ('1')")
        found = connection.execute("SELECT id, CAST(text AS text) FROM notes ORDER BY id")
        assert found.fetchall() == [(1, '"first"'), (7, None), (8, "null"), (9, "1")]

    (folder / "0002_notes.py").unlink()
    db("upgrade", "--state-dir", state, fails="newer release of the plugin 'cluster'")


def test_a_backup_taken_amid_writes_restores_to_one_moment(new_store, tmp_path):
    store, file, stop = new_store(), tmp_path / "it's a 100% ?backup", threading.Event()
    with Cloud(tmp_path / "state", store + CONFIG) as cloud, ThreadPoolExecutor() as threads:
        network, token = cloud.network("10.0.0.0/16"), cloud.token("admin")
        cloud.api.update("cluster", "east", hosts=["host1"])

        def write():
            while not stop.is_set():
                cloud.port(network)

        first, writer = cloud.port(network), threads.submit(write)
        try:
            db("backup", file, "--state-dir", cloud.folder, config_file(tmp_path, store))
        finally:
            stop.set()
        writer.result()
        late = cloud.port(network)
    assert file.stat().st_mode & 0o777 == 0o600
    server = ["--state-dir", cloud.folder, config_file(tmp_path, store)]
    db("backup", file, *server, fails="exists already")
    db("restore", file, *server, fails="is not empty" if "database" in store else "Stop the server")

    store = new_store()
    server = ["--state-dir", tmp_path / "new", config_file(tmp_path, store)]
    (cut := tmp_path / "cut").write_bytes(file.read_bytes()[:-5000])
    db("restore", cut, *server, fails="othing was")
    db("restore", file, *server)
    with Cloud(tmp_path / "new", store + CONFIG) as cloud:
        ports = cloud.http("GET", "/v2.0/ports", token=token).body["ports"]
        assert {first["id"], late["id"]} & {port["id"] for port in ports} == {first["id"]}
        used = cloud.http("GET", "/v2.0/quotas/admin/details").body["quota"]["port"]["used"]
        taken = cloud.http("GET", f"/v2.0/network-ip-availabilities/{network['id']}").body
        assert used == len(ports) == taken["network_ip_availability"]["used_ips"]
        assert cloud.api.get("cluster", "east")["hosts"] == ["host1"]
        assert cloud.port(network)["fixed_ips"] not in [port["fixed_ips"] for port in ports]


def test_bad_input_is_explained_and_makes_nothing(state, tmp_path, postgres, monkeypatch):
    nowhere, file, url = tmp_path / "nowhere", tmp_path / "file", postgres.new_database()
    for command in (["backup", file], ["upgrade"], ["copy", url]):
        db(*command, "--state-dir", nowhere, fails="Cannot find the database")
    db("backup", nowhere / "file", "--state-dir", state, fails="Cannot write")
    assert not nowhere.exists()
    for target in ("mysql://u:hunter2@h/d", f"sqlite:///{file}", ""):
        assert "hunter2" not in db("copy", target, "--state-dir", state, fails="target must be")
    db("copy", url.replace("@/", "@/absent"), "--state-dir", state, fails="Cannot use")
    with postgres.connect() as connection:
        connection.execute("CREATE ROLE powerless LOGIN")
    powerless = url.replace("//quantum@", "//powerless@")
    db("copy", powerless, "--state-dir", state, fails="permission denied")
    db("restore", file, "--state-dir", nowhere, fails="Cannot read")
    db("restore", state / "admin.token", "--state-dir", nowhere, fails="is no backup")
    (nowhere / "quantum.db-wal").touch()
    db("restore", state / "quantum.db", "--state-dir", nowhere, fails="quantum.db-wal exists")

    on_postgres = config_file(tmp_path, f"[server]\ndatabase = {url}")
    db("restore", state / "quantum.db", on_postgres, fails="quantum db copy")
    db("copy", url, on_postgres, fails="line 2")
    db("backup", file, on_postgres, fails="no tables")
    assert db("upgrade", on_postgres) == "Quantum: upgraded from nothing to 0001.\n"
    monkeypatch.setenv("PATH", str(nowhere))
    db("backup", file, on_postgres, fails="pg_dump is not installed")
    assert {path.name for path in tmp_path.iterdir()} == {"nowhere", "server.conf", "state"}


def test_a_forgotten_config_never_leads_to_the_sqlite_file_that_was_left(state, postgres, tmp_path):
    db("copy", url := postgres.new_database(), "--state-dir", state)
    with Cloud(state, f"[server]\ndatabase = {url}\n{CONFIG}"):
        pass
    file, token = tmp_path / "file", (state / "admin.token").read_text()
    for command in (["db", "backup", str(file)], ["db", "upgrade"], ["token", "reset-admin"]):
        result = CliRunner().invoke(main, [*command, f"--state-dir={state}"])
        assert (result.exit_code, "Give that --config" in result.output) == (1, True), command
    with pytest.raises(ConfigError, match="Give that --config"):
        Assembly(Config(), read_settings(Config(), state))
    assert (file.exists(), (state / "admin.token").read_text()) == (False, token)
    db("backup", file, "--state-dir", state, config_file(tmp_path, "[server]"))


def test_a_database_that_cannot_hold_every_name_is_refused(state, postgres, tmp_path):
    with postgres.connect() as connection:
        options = "ENCODING LATIN1 LOCALE 'C' LOCALE_PROVIDER libc TEMPLATE template0"
        connection.execute(f"CREATE DATABASE latin {options}")
    url = f"postgresql+psycopg://quantum@/latin?host={postgres.folder}"
    server = ["--state-dir", state, config_file(tmp_path, f"[server]\ndatabase = {url}")]
    (dump := tmp_path / "dump").write_bytes(b"PGDMP")
    db("copy", url, "--state-dir", state, fails="encoding LATIN1")
    db("upgrade", *server, fails="encoding LATIN1")
    db("restore", dump, *server, fails="encoding LATIN1")
    with pytest.raises(ConfigError, match="LATIN1"), Cloud(state, f"[server]\ndatabase = {url}"):
        pass
    assert rows(url) == {}


def test_an_at_sign_in_a_password_is_explained_and_not_shown(state, tmp_path):
    url = f"postgresql://quantum:my@hunter2@localhost/absent?host={tmp_path}"
    config = config_file(tmp_path, f"[server]\ndatabase = {url}")
    for command in (["copy", url], ["upgrade", config]):
        assert "hunter2" not in db(*command, "--state-dir", state, fails="%40")


@pytest.mark.parametrize("command", ["backup", "restore"])
def test_a_dash_is_not_taken_for_a_files_name(state, command, monkeypatch):
    monkeypatch.chdir(state)
    result = CliRunner().invoke(main, ["db", command, "-", f"--state-dir={state}"])
    assert (result.exit_code, "Name a file" in result.output) == (2, True)
