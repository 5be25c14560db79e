"""What a real agent tells those on call."""

import re
from functools import partial
from types import SimpleNamespace

import pytest

from quantum_agents.lag import Lag
from tests.support.metrics import Scrape
from tests.support.servers import call
from tests.support.waiting import wait_for


def test_a_request_is_followed_from_the_servers_log_to_the_agents(lab, host, red):
    def logged(machine, request_id, words):
        lines = machine.daemon.log.read_text().splitlines()
        return any(request_id in line and words in line for line in lines)

    def change(method, path, body=None):
        answer = call(lab.api.url, admin, method, f"/v2.0{path}", body)
        return answer.body, answer.headers["x-openstack-request-id"]

    admin = (lab.server.state_dir / "admin.token").read_text().strip()
    bound = {"network_id": red["id"], "binding:host_id": host.name}
    made, making = change("POST", "/ports", {"port": bound})
    port_id = made["port"]["id"]
    wait_for(lambda: logged(host, making, f"Port {port_id}: "), "the port's standing")
    _, deleting = change("DELETE", f"/ports/{port_id}")
    wait_for(lambda: logged(host, deleting, "has news of"), "the deletion")
    assert logged(lab.server, making, "POST '/v2.0/ports' 201")
    assert not logged(lab.hosts[1], making, "")

    own = re.search(r"qt_\w+", host.config.read_text())[0]
    logs = host.agent.log.read_text() + lab.server.daemon.log.read_text()
    assert own[-48:] not in logs
    assert admin[-48:] not in logs


@pytest.mark.ovs
def test_an_agent_that_cannot_reach_its_switch_lags_until_it_can(lab, host, red):
    def lag():
        return Scrape(lab.api.url, token)("agent_lag_seconds", host=host.name)

    token = lab.api.create("token", role="monitor")["secret"]
    host.part("ovsdb-server").stop()
    lab.api.create("port", {"binding:host_id": host.name}, network_id=red["id"])
    wait_for(lambda: lag() > 0.2, "the lag to show")
    host.part("ovsdb-server").start()
    wait_for(lambda: lag() < 0.2, "the lag to end")


def test_lag_is_the_age_of_the_oldest_thing_undone(monkeypatch):
    now, lag = [100], Lag()
    monkeypatch.setattr("quantum_agents.lag.time", SimpleNamespace(monotonic=lambda: now[0]))
    deaf, well = partial(lag.watched, well=False), partial(lag.watched, well=True)
    steps = [
        *((lag.heard, 1), (lag.heard, 2), (lag.applied, 3), (lag.taken, 4), (lag.applied, 4)),
        *((lag.taken, 5), (lag.applied, 0), (deaf, 1), (deaf, 2), (well, 0)),
    ]
    for step, expected in steps:
        step()
        now[0] += 1
        assert lag.seconds == expected
