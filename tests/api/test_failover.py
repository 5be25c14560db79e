"""One client, and several servers on one database."""

import base64
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from quantum import certificates
from quantum.client import Client
from quantum.config import Config
from quantum.errors import PortTimedOut, ServiceUnavailable, Unreachable
from quantum_agents.settings import AgentSettings
from tests.support.protocol import orders, report, said, watch
from tests.support.receivers import Receiver
from tests.support.servers import Cloud, ServerProcess, call, quantum
from tests.support.waiting import wait_for

BUSY = b'{"NeutronError": {"type": "%s", "message": "not now"}}'


def keyed(cloud, key, method, path, body=None, token=None):
    return cloud.http(method, path, body, token=token, headers={"Idempotency-Key": key})


@pytest.fixture
def refusing():
    """The URL of a port that nothing listens on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@contextmanager
def go_between(cloud, *script):
    """A server that takes each (pass it on?, status, body) in turn, and then just passes all on."""
    steps = list(script)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            passes, status, text = steps.pop(0) if steps else (True, 201, b'{"network": {}}')
            if passes:
                assert (
                    call(cloud.api.url, "", "POST", self.path, body, dict(self.headers))[0] == 201
                )
            if status:
                self.wfile.write(b"HTTP/1.0 %d X\r\n\r\n%s" % (status, text))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
    assert not steps


def test_racing_repeats_make_one_thing_and_all_get_its_answer(common):
    body = {"network": {"name": "raced"}}
    with ThreadPoolExecutor(8) as pool:
        answers = [
            *pool.map(lambda _: keyed(common, "a", "POST", "/v2.0/networks", body), range(8))
        ]
    (network,) = common.api.list("network", name="raced")
    assert [each[:2] for each in answers] == [(201, {"network": network})] * 8

    path = f"/v2.0/networks/{network['id']}"
    assert [keyed(common, "b", "DELETE", path).status for _ in range(2)] == [204, 204]
    assert keyed(common, "a", "POST", "/v2.0/networks", body).status == 201
    assert common.api.list("network", name="raced") == []


def test_a_key_is_for_one_callers_one_request(common):
    def make(key, name, token=None):
        return keyed(common, key, "POST", "/v2.0/networks", {"network": {"name": name}}, token)

    first = make("c", "mine").body
    assert make("c", "other").error == (400, "IdempotencyKeyReused")
    assert make("c", "mine", common.token("blue")).body["network"]["id"] != first["network"]["id"]
    assert {make(key, "bad").status for key in ("", "a b", "é", "x" * 256)} == {400}


def test_what_was_refused_is_not_made_by_a_late_repeat(common):
    fields = {"provider:segmentation_id": 150}
    holder = common.network(**fields)
    first = keyed(common, "d", "POST", "/v2.0/networks", {"network": fields})
    assert first.error == (409, "VlanIdInUse")
    common.api.delete("network", holder["id"])
    assert keyed(common, "d", "POST", "/v2.0/networks", {"network": fields})[:2] == first[:2]
    assert common.api.list("network", fields) == []


def test_a_new_token_is_given_again_but_not_stored(common):
    body = {"token": {"role": "reader", "project_id": "sealed"}}
    first, second = (keyed(common, "e", "POST", "/v2.0/tokens", body).body for _ in range(2))
    assert first == second
    stored = [base64.b64decode(text) for (text,) in common.sql("SELECT sealed FROM answers")]
    assert stored
    assert first["token"]["secret"][-48:].encode() not in b"".join(stored)


def test_a_repeated_plug_gives_one_nic(common):
    common.host("plugs")
    body = {"vif": {"instance": "web", "host": "plugs", "network_id": common.network()["id"]}}
    with ThreadPoolExecutor() as pool:
        both = [pool.submit(keyed, common, "f", "POST", "/v2.0/vifs", body) for _ in range(2)]
        (order,) = orders(common, "plugs", "plug")
        (port,) = watch(common, "plugs").ports
        report(common, "plugs", outcomes=[{"order_id": order.id}], ports=said(port, True))
    (vif,) = common.api.list("vif")
    assert [each.result().body["vif"]["id"] for each in both] == [vif["id"]] * 2


@pytest.mark.parametrize(
    "step",
    [(True, 0, b""), (True, 502, b"<html>"), (False, 503, BUSY % b"ServiceUnavailable")],
    ids=["answer lost", "proxy's error", "unavailable"],
)
def test_a_create_goes_on_to_the_next_server_and_is_made_once(common, refusing, step):
    name = str(step)
    with (
        go_between(common, step) as flaky,
        Client(f"{refusing}, {flaky},{common.api.url}/v2.0", common.admin_token) as client,
    ):
        assert [client.create("network", name=name)] == client.list("network", name=name)
        assert client.url == common.api.url


def test_with_no_server_left_it_persists_only_over_a_write_in_doubt(common, refusing):
    away, unsure = BUSY % b"ServiceUnavailable", BUSY % b"OutcomeUnknown"
    script = (False, 503, away), (True, 503, unsure), (False, 503, away)
    with go_between(common, *script) as url, Client([refusing, url], common.admin_token) as api:
        with pytest.raises(ServiceUnavailable, match="not now"):
            api.create("network", name="doubted")
        api.create("network", name="doubted")
    assert len(common.api.list("network", name="doubted")) == 1
    with Client([refusing, f"{refusing}/other"], "t") as api, pytest.raises(Unreachable) as caught:
        api.create("network")
    assert "/other" in str(caught.value)
    assert "may not" not in str(caught.value)


def test_a_server_that_is_only_slow_is_not_left(common, refusing):
    port = common.port(common.network())
    with Client([common.api.url, refusing], common.admin_token, patience=0.05) as client:
        with pytest.raises(PortTimedOut):
            client.wait_for(port["id"], "active", timeout=0.3)
        assert client.url == common.api.url


def test_commands_take_several_urls_and_hand_them_to_a_new_host(tmp_path, refusing):
    with Cloud(tmp_path) as cloud:
        urls = f"{refusing},{cloud.api.url}"
        made = quantum("host", "config", "h", QUANTUM_URL=urls, QUANTUM_TOKEN=cloud.admin_token)
    assert Config(made.stdout).section("agent", AgentSettings).server == tuple(urls.split(","))


def test_a_frozen_server_is_left_and_does_nothing_twice_when_it_thaws(tmp_path, postgres):
    config = (
        f"[server]\ndatabase = {postgres.new_database()}\nlog_level = debug\n"
        "[webhooks]\nallowed_addresses = 127.0.0.1"
    )
    state = tmp_path / "first/state"
    state.mkdir(parents=True)
    certificate, key = certificates.create(["127.0.0.1"], 1)
    (state / "server.crt").write_bytes(certificate), (state / "server.key").write_bytes(key)
    shutil.copytree(state, tmp_path / "second/state")
    with ExitStack() as stack:
        stack.callback((receiver := Receiver().listen()).close)
        first = stack.enter_context(ServerProcess(tmp_path / "first", config))
        hook = first.api.create("webhook", url=receiver.url, events=["network.created"])
        first.api.create("network", name="before")
        receiver.until("network.created", "before")
        second = stack.enter_context(ServerProcess(tmp_path / "second", config))
        urls, trust = [first.url, second.url], certificate.decode()
        connected, fresh = (
            stack.enter_context(Client(urls, first.token, ca=trust, patience=1)) for _ in range(2)
        )
        connected.get("webhook", hook["id"])

        first.process.send_signal(signal.SIGSTOP)
        made = connected.create("network", name="frozen")
        assert fresh.list("network", name="frozen") == [made]
        assert connected.url == fresh.url == second.url
        receiver.until("network.created", "frozen")

        first.process.send_signal(signal.SIGCONT)
        wait_for(
            lambda: first.log.read_text().count("POST '/v2.0/networks' 201") == 2, "the repeat"
        )
        first.api.create("network", name="after")
        names = ["before", "frozen", "after"]
        # It may have frozen between sending the first and noting that it had.
        heard = [name for _, name in receiver.until("network.created", "after")]
        assert heard in (names, ["before", *names])
        assert sorted(each["name"] for each in first.api.list("network")) == sorted(names)
