"""What a released server stored opens whole. docs/development.md says how a format is added."""

import json
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from click.testing import CliRunner
from sqlalchemy import MetaData, NullPool, create_engine, func, select

from quantum import statedir
from quantum.cli.main import main
from quantum.config import Config
from quantum.core import answers
from quantum.db import tables
from quantum.errors import ConfigError
from quantum.server.settings import read_settings
from quantum_agents import store
from tests.formats import frozen
from tests.support.servers import Cloud

each_format = pytest.mark.parametrize("format", frozen.FORMATS, ids=lambda path: path.name)
MEND = (
    "A released migration never changes: add a new one. If this one has not been released, run "
    f"`scripts/as-root.sh .venv/bin/python -m tests.formats.make {frozen.FORMATS[-1].name}`."
)


def connect(config, folder):
    url = read_settings(Config(config), folder).database or f"sqlite:///{folder}/quantum.db"
    return create_engine(url, poolclass=NullPool).connect()


def db(*arguments):
    return CliRunner().invoke(main, ["db", *map(str, arguments)], catch_exceptions=False).output


@each_format
def test_no_released_migration_has_changed(format):
    assert frozen.lost(frozen.recorded(format, "migrations.json"), frozen.migrations()) == [], MEND


def test_all_that_this_release_writes_is_frozen():
    latest = frozen.FORMATS[-1]
    assert frozen.recorded(latest, "migrations.json").keys() == frozen.migrations().keys()
    assert frozen.recorded(latest, "server/server.json")["format"] == statedir.FORMAT
    assert frozen.recorded(latest, "agent/format") == store.FORMAT


@each_format
@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_it_opens_whole(format, database, tmp_path, request, monkeypatch):
    monkeypatch.setattr(answers, "KEPT_SECONDS", 3e9)
    postgres = request.getfixturevalue("postgres") if database == "postgresql" else None
    config = frozen.thaw_server(format, state := tmp_path / "state", postgres)
    recorded = frozen.recorded(format, "api.json")
    tokens = recorded["tokens"]
    with closing(connect(config, state)) as connection:
        (stored := MetaData()).reflect(connection)
        counts = {n: select(func.count()).select_from(t) for n, t in stored.tables.items()}
        assert [name for name in counts if not connection.scalar(counts[name])] == []

    with Cloud(state, config) as cloud:
        with closing(connect(config, state)) as connection:
            core = {"include_name": lambda name, kind, _: kind != "table" or "cluster" not in name}
            context = MigrationContext.configure(connection, opts=core)
            assert compare_metadata(context, tables.metadata) == [], MEND
        assert cloud.admin_token == tokens["admin"]
        found = {
            role: {path: frozen.answer(cloud, path, tokens[role]) for path in paths}
            for role, paths in recorded["answers"].items()
        }
        lost = frozen.lost(recorded["answers"], found)
        assert not lost, "\n".join(lost)
        for key, repeat in recorded["repeats"].items():
            how = {"token": tokens["member"], "headers": {"Idempotency-Key": key}}
            assert [*cloud.http("POST", "/v2.0/networks", repeat["body"], **how)[:2]] == repeat[
                "answer"
            ]

        api = cloud.api
        (old,) = api.list("port", name="hold")
        new = cloud.port({"id": old["network_id"]}, "host1", project_id="red")
        taken = [each["fixed_ips"][0] for each in api.list("port") if each["fixed_ips"]]
        assert taken.count(new["fixed_ips"][0]) == 1
        vlans = [network.get("provider:segmentation_id") for network in api.list("network")]
        assert cloud.network("10.0.0.0/24")["provider:segmentation_id"] not in vlans
        assert api.update("port", old["id"], name="n")["revision_number"] > old["revision_number"]
        api.delete("port", old["id"])


def test_a_backup_restores_and_one_from_a_newer_release_is_not_served(tmp_path):
    backup = frozen.thaw_sqlite(frozen.FORMATS[0], tmp_path / "backup")
    assert "Restored" in db("restore", backup, "--state-dir", tmp_path / "old")
    assert "Plugin cluster" in db("upgrade", "--state-dir", tmp_path / "old")
    with closing(connect(f"[server]\ndatabase = sqlite:///{backup}", tmp_path)) as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
        connection.commit()
    db("restore", backup, "--state-dir", tmp_path / "new")
    with pytest.raises(ConfigError, match=r"newer release.*9999"), Cloud(tmp_path / "new"):
        pass


def test_a_newer_releases_state_folder_is_refused_and_left_as_it_is(tmp_path):
    newer = json.dumps({"format": statedir.FORMAT + 1, "url": ["another shape"]})
    (tmp_path / "server.json").write_text(newer)
    with pytest.raises(ConfigError, match="newer release has used"), Cloud(tmp_path):
        pass
    assert "newer release has used" in db("upgrade", "--state-dir", tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"server.json": newer}
