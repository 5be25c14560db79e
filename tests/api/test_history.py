"""Pruning the change log, restoring a backup, and outages."""

import shutil
from contextlib import closing

import pytest

from quantum.config import Config
from quantum.server.settings import read_settings
from tests.support.protocol import linux_host, report, said, watch
from tests.support.receivers import Receiver
from tests.support.routing import SINGLE, Pretender, agents_of, new_router, public
from tests.support.waiting import wait_for

HOOKS = "[webhooks]\nallowed_addresses = 127.0.0.1\n"


def kept(cloud):
    return [seq for (seq,) in cloud.sql("SELECT seq FROM changes ORDER BY seq")]


def age(cloud, seconds):
    """Make it as if all that the store knows of the time were this much longer ago."""
    times = {"agents": ("heard_at", "steady_since"), "pulse": ("seen_at", "away_from", "back_at")}
    for table, columns in times.items():
        cloud.sql(f"UPDATE {table} SET " + ", ".join(f"{c} = {c} - {seconds}" for c in columns))


@pytest.fixture
def config(request, tmp_path):
    return getattr(request, "param", "").format(folder=tmp_path)


@pytest.mark.parametrize(
    "config",
    ["keep_changes_seconds = 1\nlisteners = diary\n[diary]\nfolder = {folder}\n" + HOOKS],
    indirect=True,
    ids=["pruned"],
)
def test_the_log_is_kept_for_listeners_up_to_a_bound_and_not_for_agents(cloud, tmp_path):
    def listener():
        return cloud.api.get("listener", "diary")

    def dropped():
        return [cloud.api.get("webhook", each["id"])["events_dropped_at"] for each in hooks]

    linux_host(cloud, "host1")
    network, late = cloud.network(), watch(cloud, "host1").cursor
    port = cloud.port(network, "host1")
    wait_for(lambda: not (listener()["behind"] or listener()["resyncing"]))
    with closing(Receiver()) as receiver:
        (tmp_path / "fail").touch()
        cloud.network(name="unheard")
        first_unheard = kept(cloud)[-1]
        hooks = [
            cloud.api.create("webhook", url=receiver.url, project_id=project)
            for project in ("admin", "idle")
        ]
        cloud.network(name="unsent")
        first_unsent = kept(cloud)[-1]
        cloud.api.create("network", project_id="other")
        cloud.sql(f"INSERT INTO answers VALUES ('old', 1, '', NULL), ('new', {2**40}, '', NULL)")
        fresh = watch(cloud, "host1").cursor

        wait_for(lambda: watch(cloud, "host1", late).complete, "the log to be pruned")
        assert [each.id for each in watch(cloud, "host1", late).ports] == [port["id"]]
        assert not watch(cloud, "host1", fresh).complete
        wait_for(lambda: cloud.sql("SELECT id FROM answers") == [("new",)], "old answers to go")

        # Just the first of the listener's changes passes the bound.
        wait_for(lambda: kept(cloud)[0] == first_unheard, "pruning to stop at the listener")
        assert not listener()["resyncing"]
        cloud.sql(f"UPDATE changes SET at = '2000' WHERE seq = {first_unheard}")
        wait_for(lambda: kept(cloud)[0] > first_unheard, "the listener to be left behind")
        assert listener()["resyncing"]
        (tmp_path / "fail").unlink()
        wait_for(lambda: '"resync", ["", "", "unheard"' in (tmp_path / "heard").read_text())

        assert first_unsent in kept(cloud)
        assert dropped() == [None, None]
        cloud.sql("UPDATE changes SET at = '2000'")
        wait_for(lambda: len(kept(cloud)) == 1, "all but the latest to go")
        assert [bool(each) for each in dropped()] == [True, False]
        receiver.listen()
        cloud.network(name="later")
        cloud.api.request("PUT", f"/webhooks/{hooks[0]['id']}/resume", reply=object)
        assert receiver.until("network.created", "later") == [("network.created", "later")]


@pytest.mark.parametrize("config", [HOOKS], indirect=True, ids=["hooks"])
def test_a_restore_is_noticed_however_far_the_log_has_grown_again(cloud, request):
    url, file = read_settings(Config(cloud.config), cloud.folder).database, "quantum.db"
    postgres = request.getfixturevalue("postgres") if url else None
    linux_host(cloud, "host1")
    network = cloud.network()
    with closing(Receiver().listen()) as receiver:
        cloud.api.create("webhook", url=receiver.url, events=["port.created"])
        early = watch(cloud, "host1").cursor
        with cloud.stopped():
            backup = (
                postgres.dump(url) if url else shutil.copy(cloud.folder / file, cloud.folder / "b")
            )
        cloud.port(network, "host1", name="undone")
        receiver.until("port.created", "undone")
        cursor = watch(cloud, "host1").cursor
        with cloud.stopped():
            postgres.restore(url, backup) if url else shutil.copy(backup, cloud.folder / file)

        made = set()
        for name in ("as far", "further", None):
            update = watch(cloud, "host1", cursor)
            assert (update.complete, {port.id for port in update.ports}) == (True, made)
            if name:
                made.add(cloud.port(network, "host1", name=name)["id"])
        assert not watch(cloud, "host1", early).complete
        receiver.until("port.created", "further")
        assert len({each.headers["webhook-id"] for each in receiver.heard}) == 3


def test_an_outage_is_not_held_against_the_hosts(cloud):
    def alive():
        return sorted(each["host"] for each in cloud.api.list("agent", alive=True))

    linux_host(cloud, "dead")
    cloud.sql("UPDATE agents SET heard_at = heard_at - 100")
    Pretender(cloud, "net1", network_host=True)
    outside, inside = public(cloud), cloud.network("10.0.0.0/24")
    router = new_router(cloud.api, outside, inside, **SINGLE)
    Pretender(cloud, "net2", network_host=True)
    for _ in range(2):  # The second comes before net1 has had its time.
        with cloud.stopped():
            age(cloud, 1000)
        assert alive() == ["net1", "net2"]
        report(cloud, "net2")
        cloud.sql("UPDATE agents SET steady_since = 0")
        report(cloud, "net2")
        assert list(agents_of(cloud.api, router)) == ["net1"]

    def given_up():
        cloud.sql("UPDATE pulse SET back_at = back_at - 30")
        report(cloud, "net2")
        return list(agents_of(cloud.api, router)) == ["net2"]

    wait_for(given_up, "net1's time to run out")
    assert alive() == ["net2"]


def test_a_report_that_comes_after_a_later_one_changes_nothing(common):
    linux_host(common, "host1")
    port = common.port(common.network(), "host1")
    (bound,) = watch(common, "host1").ports
    report(common, "host1", number=8, ports=said(bound, True))
    for number in (7, 8):
        report(common, "host1", number=number, ports=said(bound, False, "No tap yet."))
        assert common.api.get("port", port["id"])["status"] == "ACTIVE"
    report(common, "host1", number=9, ports=said(bound, False, "No tap now."))
    assert common.api.get("port", port["id"])["status"] == "DOWN"
    assert common.http("POST", "/v2.0/hosts/host1/reports", {"number": 2**63}).status == 400
