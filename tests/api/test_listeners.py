import json
import os

import pytest
from sqlalchemy import make_url

from tests.support.servers import ServerProcess
from tests.support.waiting import wait_for


@pytest.fixture
def config(tmp_path):
    return f"listeners = diary\n[diary]\nfolder = {tmp_path}\n"


@pytest.fixture
def diary(tmp_path):
    """Waits until the listener has caught up, and gives what it has written."""

    def read(api, pids=False):
        done = {"id": "diary", "behind": 0, "resyncing": False, "error": ""}
        wait_for(lambda: api.get("listener", "diary") == done, "the listener to catch up")
        lines = (tmp_path / "heard").read_text().splitlines()
        return [json.loads(line)[0 if pids else 1 :] for line in lines]

    return read


def reason(cloud, port):
    return cloud.api.get("port", port["id"])["status_reason"]


def test_it_hears_committed_changes_in_order(cloud, diary):
    cloud.host("host1"), cloud.host("host2")
    assert diary(cloud.api) == [["resync", [], 0]]
    network = cloud.network(name="n")
    assert (
        cloud.http(
            "POST", "/v2.0/networks", {"networks": [{}, {"provider:segmentation_id": 0}]}
        ).status
        == 400
    )
    a, b = cloud.port(network, "host1", name="a"), cloud.port(network, "host1", name="b")
    cloud.api.update("port", a["id"], {"binding:host_id": "host2"})
    cloud.api.delete("port", b["id"])
    assert diary(cloud.api)[1:] == [
        ["Network", "created", "n"],
        ["Port", "created", "a"],
        ["PortArrived", "a", "host1", 100, True],
        ["Port", "created", "b"],
        ["PortArrived", "b", "host1", 100, False],
        ["Port", "updated", "a"],
        ["PortLeft", "a", "host1", 100, False],
        ["PortArrived", "a", "host2", 100, True],
        ["PortLeft", "b", "host1", 100, True],
        ["Port", "deleted", "b"],
    ]


def test_a_failing_listener_holds_new_ports_and_misses_nothing(cloud, diary, tmp_path):
    host = cloud.host("host1")
    diary(cloud.api)
    (tmp_path / "fail").touch()
    port = cloud.port(cloud.network(name="n"), "host1", name="p")
    host.sync()
    wait_for(lambda: "'diary', which is failing: out of ink" in reason(cloud, port))
    assert cloud.api.get("port", port["id"])["status"] == "DOWN"
    assert cloud.api.get("listener", "diary")["error"] == "out of ink"
    cloud.restart()
    (tmp_path / "fail").unlink()
    assert [line[0] for line in diary(cloud.api)[:4]] == [
        "resync",
        "Network",
        "Port",
        "PortArrived",
    ]
    assert cloud.api.get("port", port["id"])["status"] == "ACTIVE"


def test_it_can_hold_a_port_and_let_it_go(cloud, diary):
    host = cloud.host("host1")
    diary(cloud.api)
    port = cloud.port(cloud.network(), "host1", name="hold")
    host.sync()
    diary(cloud.api)
    assert reason(cloud, port) == "Held by the listener 'diary': on hold"
    cloud.api.update("port", port["id"], name="release")
    wait_for(lambda: cloud.api.get("port", port["id"])["status"] == "ACTIVE")


def test_disabling_it_ends_its_holds(cloud, diary, tmp_path):
    host = cloud.host("host1")
    (tmp_path / "fail").touch()
    port = cloud.port(cloud.network(), "host1")
    host.sync()
    assert "diary" in reason(cloud, port)
    cloud.config = cloud.config.partition("listeners")[0]
    cloud.restart()
    assert cloud.api.get("port", port["id"])["status"] == "ACTIVE"
    assert cloud.api.list("listener") == []


def test_it_or_an_admin_can_ask_for_everything_again(cloud, diary, tmp_path):
    cloud.host("host1")
    diary(cloud.api)
    cloud.port(cloud.network(name="n"), "host1")
    diary(cloud.api)
    (tmp_path / "again").touch()
    wait_for(lambda: diary(cloud.api)[-1] == ["resync", ["n"], 1])
    cloud.api.request("PUT", "/listeners/diary/resync", reply=object)
    assert diary(cloud.api)[-2:] == [["resync", ["n"], 1]] * 2


def test_one_server_runs_it_and_another_takes_over(tmp_path, new_store, config, diary):
    store = new_store()
    if "database" not in store:
        store += f"database = sqlite:///{tmp_path}/shared.db\n"
    with ServerProcess(tmp_path / "first", store + config) as first:
        diary(first.api)
        with ServerProcess(tmp_path / "second", store + config) as second:
            for number, server in enumerate([first, second] * 3):
                server.api.create("network", name=str(number))
            diary(second.api)
            first.kill()
            second.api.create("network", name="6")
            heard = [(line[0], line[-1]) for line in diary(second.api, pids=True)[1:]]
    pids = [first.process.pid] * 6 + [second.process.pid]
    assert heard == [(pid, str(number)) for number, pid in enumerate(pids)]


def test_a_server_that_lost_the_listener_cannot_rewind_it(tmp_path, postgres, config, diary):
    url = postgres.new_database()
    store = f"[server]\ndatabase = {url}\nlog_level = debug\n{config}"
    with ServerProcess(tmp_path / "first", store) as first:
        diary(first.api)
        with ServerProcess(tmp_path / "second", store) as second:
            os.mkfifo(tmp_path / "stall")
            first.api.create("network", name="0")
            wait_for((tmp_path / "stalled").exists)
            with postgres.connect(make_url(url).database) as connection:
                connection.execute(
                    "SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_database d ON "
                    "d.oid = database WHERE locktype = 'advisory' AND datname = current_database()"
                )
            second.api.request("POST", "/networks", {"networks": [{}] * 5}, reply=object)
            diary(second.api)
            (tmp_path / "stalled").write_text("go on")
            wait_for(lambda: "run elsewhere" in first.log.read_text())
            second.api.create("network", name="last")
            assert [line[-1] for line in diary(second.api)[1:]] == ["0", *[""] * 5, "0", "last"]
