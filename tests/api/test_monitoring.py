"""Metrics, health and readiness, and what the server logs."""

import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from click.testing import CliRunner

from quantum.api.openapi import template
from quantum.cli.main import main
from tests.support.metrics import Scrape
from tests.support.protocol import linux_host, parked, report, said, watch
from tests.support.receivers import Receiver
from tests.support.servers import Cloud, ServerProcess, call, same_store
from tests.support.waiting import wait_for

CONFIG = """
[basic_vlan]
vlan_ranges = physnet1:100:199
[webhooks]
allowed_addresses = 127.0.0.1
"""


@pytest.fixture(scope="module")
def common(tmp_path_factory, new_store):
    with Cloud(tmp_path_factory.mktemp("common"), new_store() + CONFIG) as cloud:
        cloud.monitor = cloud.token(role="monitor")
        yield cloud


@pytest.fixture
def scrape(common):
    return lambda: Scrape(common.api.url, common.monitor)


def app_of(cloud):
    return cloud._serving._server.config.app._app


def test_only_a_monitor_or_an_admin_reads_the_metrics(common):
    def run(*words):
        return CliRunner().invoke(main, ["token", "create", f"--state-dir={common.folder}", *words])

    for token in (run("--role=monitor").output.strip(), common.admin_token):
        assert Scrape(common.api.url, token)("segment_ids") == 100
    others = [common.token("red"), common.token(role="agent", hosts=["h"]), "", "qt_guess"]
    refused = [common.http("GET", "/metrics", token=token).status for token in others]
    assert refused == [403, 403, 401, 401]
    assert "no --project" in run("--role=monitor", "--project=red").output
    with_project = {"token": {"role": "monitor", "project_id": "red"}}
    assert common.http("POST", "/v2.0/tokens", with_project).status == 400


def test_requests_are_counted_by_route_and_no_caller_can_add_a_series(common, scrape):
    def be_odd(number):
        common.http("GET", f"/v2.0/ports/{number}")
        common.http("GET", f"/nowhere/{number}")
        common.http(("PATCH", "OPTIONS")[number % 2], "/v2.0/networks")
        common.network(f"10.{number}.0.0/24", client=common.client(f"project{number}"))

    be_odd(0)
    scrape()
    before = scrape()
    be_odd(1)
    after = scrape()
    assert after.series == before.series
    missing = {"method": "GET", "route": "/v2.0/ports/{id}"}
    for name, labels, more in (
        ("requests_total", {**missing, "status": "404"}, 1),
        ("request_seconds_count", missing, 1),
        ("requests_total", {"method": "other", "route": "other"}, 2),
    ):
        assert after(name, **labels) - before(name, **labels) == more


def test_a_request_that_waits_counts_once_and_is_not_timed(common, scrape):
    linux_host(common, "waiter")
    cursor, route = watch(common, "waiter").cursor, {"route": "/v2.0/hosts/{host}/state"}
    before = scrape()
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(watch, common, "waiter", cursor, 25)
        wait_for(lambda: parked(common))
        made = {"port": {"network_id": common.network()["id"], "binding:host_id": "waiter"}}
        request_id = common.http("POST", "/v2.0/ports", made).headers["x-openstack-request-id"]
        update = waiting.result()
    after = scrape()
    assert after("requests_total", **route) == before("requests_total", **route) + 1
    assert after("request_seconds_count", **route) == before("request_seconds_count", **route)
    assert update.request_ids == (request_id,)
    assert [port.request_id for port in watch(common, "waiter").ports] == [request_id]


def test_each_stage_of_wiring_is_timed_once_from_the_binding(common, scrape):
    def timed(part="count"):
        found = scrape()
        return [found(f"port_wiring_seconds_{part}", stage=each) for each in ("ready", "wired")]

    linux_host(common, "wirer")
    common.port(common.network(), "wirer")
    common.sql("UPDATE bindings SET unwired_since = unwired_since - 1000")
    (port,), before = watch(common, "wirer").ports, scrape()
    report(common, "wirer", ports=said(port, False, "No uplink."))
    assert timed() == [0, 0]
    report(common, "wirer", ports=said(port, False, "No tap.", ready=True))
    assert timed() == [1, 0]
    for wired in (True, False, True):
        report(common, "wirer", ports=said(port, wired))
    assert timed() == [1, 1]
    assert 0 < timed("sum")[0] < 1000 < timed("sum")[1] < 2000
    common.port(common.network(), "no-such-host")
    after = scrape()
    states = ("active", "down", "binding_failed")
    assert [after("ports", state=s) - before("ports", state=s) for s in states] == [1, -1, 1]


def test_an_agents_lag_is_its_own_word_and_then_its_silence(common, scrape):
    def standing():
        found = scrape()
        return [found(f"agent_{name}", host="slow") for name in ("up", "lag_seconds", "problems")]

    linux_host(common, "slow")
    report(common, "slow", lag=7.5, problems=["No carrier."])
    assert standing() == [1, 7.5, 1]
    report(common, "slow", lag=-1, problems=[])
    assert standing() == [1, 0, 0]
    common.sql("UPDATE agents SET heard_at = heard_at - 1010 WHERE host = 'slow'")
    assert standing() == [0, pytest.approx(1000, abs=100), 0]
    common.api.delete("agent", common.api.list("agent", host="slow")[0]["id"])
    assert standing() == [None] * 3


def test_every_server_says_what_is_left(common, scrape, tmp_path):
    before, off = scrape(), {"enable_dhcp": False}
    shared = common.network("192.0.2.0/28", "2001:db8::/64", subnet=off, shared=True)
    common.port(shared)
    common.port(shared, fixed_ips=[{"ip_address": "192.0.2.1"}])  # It is in no pool.
    common.port(common.network("10.0.0.0/30", subnet=off))
    with Cloud(tmp_path / "second", same_store(common, common.config)) as second:
        for found in (scrape(), Scrape(second.api.url, common.monitor)):
            assert found("addresses", cidr="192.0.2.0/28", network_id=shared["id"]) == 13
            assert found("addresses_free", cidr="192.0.2.0/28") == 12
            assert found("addresses_free", cidr="2001:db8::/64") == pytest.approx(2**64)
            assert found("addresses", cidr="10.0.0.0/30") is None
            assert found("project_subnets_full") == before("project_subnets_full") + 1
            vlans = {"network_type": "vlan", "physical_network": "physnet1", "range": "100:199"}
            assert found("segment_ids_free", **vlans) == before("segment_ids_free") - 2
    assert found("requests_total", route="/v2.0/ports") is None, "each counts its own requests"


def test_a_failing_webhook_shows_until_it_is_mended(common, scrape):
    def states():
        found = scrape()
        return [found("webhooks", state=state) for state in ("healthy", "failing", "failed")]

    with closing(Receiver()) as receiver:
        common.api.create("webhook", url=receiver.url, events=["network.created"])
        assert (states(), scrape()("webhook_failures_total")) == ([1, 0, 0], 0)
        common.network()
        wait_for(lambda: states() == [0, 1, 0] and scrape()("webhook_failures_total"))
        receiver.listen()
        wait_for(lambda: states() == [1, 0, 0])
    common.sql("UPDATE webhooks SET status = 'FAILED', failures = 9")
    assert states() == [0, 0, 1]


def test_the_manual_names_each_metric_and_no_other(scrape):
    page = (Path(__file__).parents[2] / "docs/monitoring.md").read_text()
    named = set(re.findall(r"\bquantum_\w+", page))
    served = {each.name for each in scrape().families if each.name.startswith("quantum_")}
    assert {re.sub("_(total|bucket)$", "", name) for name in named} == served


def test_a_server_that_cannot_use_its_database_is_alive_but_not_ready(common):
    def statuses():
        return [common.http("GET", path, token="").status for path in ("/healthz", "/readyz")]

    assert statuses() == [200, 200]
    ((revision,),) = common.sql("SELECT version_num FROM alembic_version")
    common.sql("UPDATE alembic_version SET version_num = 'later'")
    try:
        assert statuses() == [200, 503]
    finally:
        common.sql(f"UPDATE alembic_version SET version_num = '{revision}'")
    assert statuses() == [200, 200]


def test_a_server_whose_readers_all_hang_is_still_alive(common):
    server, over = common._serving._server, threading.Event()
    readers, loop = server.config.app._pools["read"], server._door._loop
    try:
        for _ in range(readers.size):
            asyncio.run_coroutine_threadsafe(readers.run(over.wait), loop)
        assert common.http("GET", "/healthz", token="").body == {"status": "ok"}
    finally:
        over.set()


# It comes last of those that share a server, as it gives every route its series to parse.
def test_a_monitor_gets_no_more_than_a_stranger_from_any_other_route(common):
    for method, path, *_ in app_of(common).endpoints:
        target = re.sub(r"\{.*?\}+", "x", template(path.replace("{.format}", "")))
        if target != "/metrics":
            body = None if method == "GET" else "{}"
            given = [
                status_of(common, token, method, target, body) for token in ("", common.monitor)
            ]
            assert given[1] in (403, given[0]), (method, target)


def status_of(cloud, token, method, path, body):
    connection = HTTPConnection(urlsplit(cloud.api.url).netloc, timeout=60)
    with closing(connection):
        connection.request(method, path, body, {"X-Auth-Token": token})
        return connection.getresponse().status


def test_the_servers_log_names_requests_and_no_secret(tmp_path):
    password = "correct horse battery"
    config = f"[server]\nlog_level = debug\nlisteners = blabber\n[blabber]\npassword = {password}"
    with ServerProcess(tmp_path, config + CONFIG) as server:
        token = server.api.create("token", role="member", project_id="red")["secret"]
        key = server.api.create("webhook", url="http://127.0.0.1:9/in?key=in-the-query")["secret"]
        made = call(server.url, token, "POST", "/v2.0/networks", {"network": {}})
        for mistake in (f"/v2.0/tokens/{token}", f"/v2.0/webhooks/{key}", f"/v2.0/ports?x={token}"):
            call(server.url, token, "DELETE", mistake)
        call(server.url, token, "GET", "/v2.0/ports/a%0Aforged")
        wait_for(lambda: "Cannot sign in" in server.log.read_text())
        found = Scrape(server.url, server.token)
        assert found("listener_behind", listener="blabber") > 0
        wait_for(lambda: Scrape(server.url, server.token)("listener_failing") == 1)
    log = server.log.read_text()
    assert f"INFO {made.headers['x-openstack-request-id']} POST '/v2.0/networks' 201 " in log
    assert "Cannot sign in with *** at https://quantum:***@switch.example" in log
    assert f"/v2.0/tokens/{token[:-48]}***" in log, "its id is left, to revoke it by"
    for secret in (token[-48:], server.token[-48:], key[6:], password, "in-the-query", "\nforged"):
        assert secret not in log + found.text
