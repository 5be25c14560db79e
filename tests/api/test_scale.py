"""What keeps the server's work in step with the change, and the benchmark that measures it."""

import asyncio
import http.client
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from msgspec.structs import replace

from benchmarks import scale
from benchmarks.scale.blocks import Shape, as_guest
from benchmarks.scale.truth import Truth
from quantum.api.v2 import hosts
from quantum.core import backlog, outages, scopes
from quantum.core.context import Context
from quantum.model.filters import Members
from quantum.model.hoststate import HostState
from quantum_agents import server
from tests.support.protocol import linux_host, parked, report, said, watch
from tests.support.routing import SINGLE, Pretender, new_router
from tests.support.servers import Cloud
from tests.support.waiting import wait_for


@pytest.fixture
def cloud(tmp_path):
    with Cloud(tmp_path / "state", "[server]\nagent_down_seconds = 3000") as cloud:
        yield cloud


def test_the_simulated_cloud_runs_and_every_host_ends_in_step(tmp_path, postgres):
    shape = Shape(hosts=8, network_hosts=2, spread=4, projects=2, guests=4)
    work = scale.measure(tmp_path, postgres, shape, pairs=4, rounds=1, idle_seconds=0)
    figures = asyncio.run(work)
    assert (figures.agents, figures.networks) == (10, 16)
    assert (figures.small.ports, figures.large.ports) == (16, 64)
    assert [storm.errors for storm in figures.storms.values()] == [0, 0, 0]
    assert len(scale.as_report(figures).verdicts) == 6


def test_the_simulator_notices_each_part_that_a_host_lacks(cloud):
    host, truth = Pretender(cloud, "host1", port_filter=True), Truth()
    truth.add(as_guest(cloud.port(cloud.network("10.0.0.0/24"), "host1", dns_name="web")))
    state = host.state
    assert truth.faults("host1", state) == []
    for part in ("ports", "networks", "peers", "groups", "members"):
        lacking = replace(state, **{part: Members() if part == "members" else {}})
        assert part in truth.faults("host1", lacking)


def test_a_watch_does_not_read_again_all_that_its_host_follows(cloud, monkeypatch):
    linux_host(cloud, "keeper", network_host=True, port_filter=True)
    state, reads, read = HostState().updated(watch(cloud, "keeper")), [], scopes.read
    monkeypatch.setattr(scopes, "read", lambda *given: reads.append(1) or read(*given))

    def catch_up():
        nonlocal state
        state = state.updated(watch(cloud, "keeper", state.cursor))

    for _ in range(3):
        network = cloud.network("10.0.0.0/24")
        catch_up()
        own = cloud.port(network, "keeper")
        catch_up()
        cloud.port(network)
        catch_up()
    cloud.api.delete("port", own["id"])
    catch_up()
    assert not reads
    assert (len(state.networks), len(state.peers), len(state.members)) == (3, 8, 5)
    assert state == HostState().updated(watch(cloud, "keeper"))
    assert reads == [1]


def test_a_watch_that_follows_its_answer_waits_unread_and_misses_nothing(cloud, monkeypatch):
    monkeypatch.setattr(hosts, "_AT_ONCE_SECONDS", 600)
    monkeypatch.setattr(hosts, "MAX_WAIT_SECONDS", 600)
    linux_host(cloud, "host1")
    token, network = cloud.api.create("token", role="agent", hosts=["host1"]), cloud.network()
    looks, look = [], hosts.hosts.watch
    monkeypatch.setattr(hosts.hosts, "watch", lambda *given: looks.append(1) or look(*given))

    def ask(cursor, secret=token["secret"]):
        return cloud.http("GET", f"/v2.0/hosts/host1/state?wait=600&cursor={cursor}", token=secret)

    cursor = ask("").body["cursor"]
    between = cloud.port(network, "host1")
    update = ask(cursor).body
    assert [port["id"] for port in update["ports"]] == [between["id"]]
    with ThreadPoolExecutor() as threads:
        looks.clear()
        waiting = threads.submit(ask, update["cursor"])
        wait_for(lambda: parked(cloud), "the watch to wait")
        assert not looks
        assert ask(update["cursor"], "another").status == 401
        cloud.api.delete("token", token["id"])
        cloud.port(network, "host1")
        assert waiting.result().status == 401


def test_whole_states_take_turns_and_those_who_left_lose_theirs(cloud, monkeypatch):
    linux_host(cloud, "host1")
    cursor, go, reads, read = watch(cloud, "host1").cursor, threading.Event(), [], scopes.read
    uvicorn = cloud._serving._server

    def slow_read(*given):
        reads.append(1)
        assert go.wait(120)
        return read(*given)

    def ask():
        link = http.client.HTTPConnection(urlsplit(cloud.api.url).netloc, timeout=120)
        link.request("GET", "/v2.0/hosts/host1/state", headers={"X-Auth-Token": cloud.admin_token})
        return link

    def queued():
        return len(uvicorn.config.app._queues["whole states"]._waiters or ())

    monkeypatch.setattr(scopes, "read", slow_read)
    monkeypatch.setattr(hosts, "_MOST_QUEUING_SECONDS", 600)
    with closing(ask()) as first:
        wait_for(lambda: reads, "the first to be served")
        crowd = [ask() for _ in range(8)]
        wait_for(lambda: queued() == 8, "the crowd to queue")
        with closing(ask()) as last:
            wait_for(lambda: queued() == 9, "the last to queue")
            assert len(cloud.api.list("agent")) == 1
            assert not watch(cloud, "host1", cursor).complete
            gone = {link.sock.getsockname() for link in crowd}
            for link in crowd:
                link.close()
            connections = uvicorn.server_state.connections
            wait_for(lambda: not gone & {c.client for c in connections.copy()}, "the crowd to go")
            go.set()
            assert (first.getresponse().status, last.getresponse().status) == (200, 200)
    assert len(reads) == 2


def test_a_whole_state_whose_turn_comes_too_late_is_refused(cloud, monkeypatch):
    linux_host(cloud, "host1")
    cursor = watch(cloud, "host1").cursor
    monkeypatch.setattr(hosts, "_MOST_QUEUING_SECONDS", 0)
    assert cloud.http("GET", "/v2.0/hosts/host1/state").error == (503, "ServiceUnavailable")
    assert not watch(cloud, "host1", cursor).complete


def test_an_agent_that_restarts_with_no_news_locks_no_network(cloud, monkeypatch):
    linux_host(cloud, "host1")
    network, locked = cloud.network(), set()
    cloud.port(network, "host1")
    (port,) = watch(cloud, "host1").ports
    report(cloud, "host1", ports=said(port, True))
    monkeypatch.setattr(Context, "lock_networks", lambda ctx, *ids: locked.update(ids))
    linux_host(cloud, "host1")
    report(cloud, "host1", ports=said(port, True))
    assert not locked
    report(cloud, "host1", ports=said(port, False))
    assert locked == {network["id"]}


def test_a_lost_network_hosts_work_moves_a_little_at_a_time(tmp_path, new_store, monkeypatch):
    monkeypatch.setattr(backlog, "AT_ONCE", 2)
    monkeypatch.setattr(outages, "beat_seconds", lambda patience: 0.2)
    with Cloud(tmp_path / "state", new_store() + "agent_down_seconds = 3000") as cloud:
        lost = Pretender(cloud, "net1", network_host=True)
        for _ in range(5):
            network = cloud.network("10.0.0.0/24")
            new_router(cloud.api, **SINGLE)
        heir = Pretender(cloud, "net2", network_host=True)
        assert (len(lost.state.ports), len(lost.state.routers)) == (5, 5)
        bystander = Pretender(cloud, "host1")
        cloud.port(network, "host1"), bystander.catch_up()
        cloud.sql("UPDATE agents SET steady_since = 0")
        cloud.sql("UPDATE agents SET heard_at = 0 WHERE host = 'net1'")
        report(cloud, "net2")
        wait_for(lambda: not cloud.sql("SELECT 1 FROM backlog"), "upkeep to move the rest")
        assert (len(heir.state.ports), len(heir.state.routers)) == (5, 5)
        assert (lost.state.ports, lost.state.routers) == ({}, {})
        assert not bystander.catch_up().names_anything
        moved = cloud.sql(
            "SELECT count(DISTINCT network_id), count(DISTINCT router_id) FROM changes "
            "WHERE topic = 'host:net2' GROUP BY mark"
        )
        assert [max(each) for each in zip(*moved, strict=True)] == [2, 2]


def test_agents_that_return_together_do_not_stay_together(monkeypatch):
    for phase in (0, 0.25, 0.5):
        monkeypatch.setattr(server, "random", SimpleNamespace(random=lambda phase=phase: phase))
        pace = server.Pace()
        for now in (1000.5, 1003, 1009.9):
            monkeypatch.setattr(server, "time", SimpleNamespace(monotonic=lambda now=now: now))
            seconds = pace.seconds(10)
            assert 0 < seconds <= 10
            assert (now + seconds) % 10 == pytest.approx(phase * 10, abs=0.01)
