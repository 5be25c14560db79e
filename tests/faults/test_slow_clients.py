"""Clients that are slow, silent or many, against servers of the tests' own on loopback."""

import json
import resource
import select
import socket
import ssl
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import pytest
from sqlalchemy import make_url

from quantum import certificates
from quantum.client import Client
from quantum.core import answers, attachments
from quantum.db.transaction import lock_key
from quantum.server import connections
from tests.support.protocol import linux_host, parked, watch
from tests.support.servers import Cloud, ServerProcess
from tests.support.v1 import Tenant
from tests.support.waiting import wait_for

POST = b"POST /v2.0/networks HTTP/1.1\r\nContent-Length: 3000000\r\n\r\n"
HEALTH = b"GET /healthz HTTP/1.1\r\n\r\n"
STALLS = {
    "nothing": b"",
    "half a request line": b"GET /v2.0/netw",
    "half the headers": b"GET / HTTP/1.1\r\nAccept: ",
    "no body": POST,
    "half a body": POST + b'{"network": ',
    "half of a second request": HEALTH + b"GET /hea",
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Cloud(tmp_path_factory.mktemp("served")) as cloud:
        yield cloud


@pytest.fixture
def connect():
    with ExitStack() as lines:

        def opened(url, sent=b"", tls=None):
            line = lines.enter_context(socket.socket())
            line.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            line.settimeout(60)
            line.connect(("127.0.0.1", urlsplit(url).port))
            if tls:
                line = lines.enter_context(tls.wrap_socket(line, server_hostname="127.0.0.1"))
            with suppress(ConnectionError):
                line.sendall(sent)
            return line

        yield opened


def is_cut(line):
    """Without reading from it."""
    watcher = select.poll()
    watcher.register(line, select.POLLRDHUP)
    return bool(watcher.poll(0))


def open_at(cloud):
    return {each.client for each in list(cloud._serving._server.server_state.connections)}


def test_more_stalled_clients_than_the_server_has_files_starve_nobody(tmp_path, connect):
    (state := tmp_path / "state").mkdir()
    certificate, key = certificates.create(["127.0.0.1"], 1)
    (state / "server.crt").write_bytes(certificate)
    (state / "server.key").write_bytes(key)
    tls = ssl.create_default_context(cadata=certificate.decode())
    with ServerProcess(tmp_path) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (256, 256))
        lines = [connect(server.url, sent, tls) for sent in [*STALLS.values()] * 25]
        lines += [connect(server.url, sent) for sent in [b"", b"\x16\x03\x01\x02\x00\x01"] * 150]
        with Client(server.url, server.token, ca=state / "server.crt") as newcomer:
            assert [newcomer.create("network")] == newcomer.list("network")
        wait_for(lambda: sum(not is_cut(line) for line in lines) <= 128, "the oldest to be cut")
        wait_for(lambda: "raise LimitNOFILE" in server.log.read_text(), "the warning")
    assert "Traceback" not in server.log.read_text()


def test_a_client_that_stalls_is_cut_off_and_one_that_waits_is_not(served, connect, monkeypatch):
    url = served.api.url
    linux_host(served, "host1")
    with ThreadPoolExecutor() as threads:
        watching = threads.submit(watch, served, "host1", watch(served, "host1").cursor, 25)
        wait_for(lambda: parked(served), "the watch")
        lines = [connect(url, sent) for sent in STALLS.values()]
        trickle = connect(url, POST)
        # Their replies come to more than the kernel will hold.
        deaf = connect(url, b"GET /v2.0/openapi.json HTTP/1.1\r\n\r\n" * 30)
        assert deaf.recv(12) == b"HTTP/1.1 200"
        network = served.network()

        def trickled_in_vain():
            with suppress(ConnectionError):
                trickle.send(b" ")
            return is_cut(trickle)

        with monkeypatch.context() as impatient:
            impatient.setattr(connections, "PATIENCE_SECONDS", 0.2)
            wait_for(trickled_in_vain, "the trickle to be cut")
            wait_for(lambda: all(map(is_cut, lines)), "the silent to be cut")
            wait_for(lambda: deaf.getsockname() not in open_at(served), "the deaf to be cut")
        served.port(network, "host1")
        watching.result()  # It raises if it was cut.


def test_unfinished_bodies_cannot_fill_the_memory(served, connect, monkeypatch):
    monkeypatch.setattr(connections, "MAX_HELD_BYTES", 2_500_000)
    monkeypatch.setattr(connections, "PATIENCE_SECONDS", 3600)
    lines = [connect(served.api.url, POST + bytes(1_000_000)) for _ in range(6)]
    wait_for(lambda: sum(map(is_cut, lines)) == 4, "all but two to be cut")


@pytest.mark.parametrize(
    "endless",
    [b"GET /" + b"x" * 2**20, b"GET / HTTP/1.1\r\n" + b"a:\r\n" * 5000, HEALTH * 200],
    ids=["a URL", "headers", "a pipeline"],
)
def test_what_has_no_end_is_refused(served, connect, endless):
    line = connect(served.api.url, endless)
    assert line.recv(12) == b"HTTP/1.1 400"


@pytest.mark.parametrize("kind", ["network", "host"])
def test_a_crowd_at_one_lock_holds_up_no_other_writer(tmp_path, postgres, connect, kind):
    url = postgres.new_database()
    with Cloud(tmp_path, f"[server]\ndatabase = {url}") as cloud:
        linux_host(cloud, "host1")
        wanted, other = cloud.network("10.0.0.0/24"), cloud.network("10.0.0.0/24")
        body = json.dumps({"port": {"network_id": wanted["id"], "binding:host_id": "host1"}})
        head = f"POST /v2.0/ports HTTP/1.1\r\nX-Auth-Token: {cloud.admin_token}\r\n"
        request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
        name = f"network:{wanted['id']}" if kind == "network" else "host:host1"
        with postgres.connect(database := make_url(url).database) as holder:
            holder.execute("SELECT pg_advisory_lock(%s)", [lock_key(name)])
            crowd = [connect(cloud.api.url, request) for _ in range(20)]
            waiting = (
                "SELECT 1 FROM pg_stat_activity WHERE datname = %s AND wait_event = 'advisory'"
            )
            wait_for(lambda: holder.execute(waiting, [database]).rowcount, "the crowd")
            assert cloud.http("GET", "/healthz").status == 200  # It is let in after them all.
            assert cloud.port(other)
            assert not select.select(crowd, [], [], 0)[0]
        assert {line.recv(12) for line in crowd} == {b"HTTP/1.1 201"}
        assert len(cloud.api.list("port", **{"binding:host_id": "host1"})) == len(crowd)


def test_a_project_keeps_only_its_latest_refusals_and_unplugged_ids(common, monkeypatch):
    monkeypatch.setattr(answers, "KEPT_REFUSALS", 2)
    monkeypatch.setattr(attachments, "KEPT_IDS", 2)
    red, blue = (Tenant.member(common.api, name) for name in ("red", "blue"))

    def send(tenant, key, name):
        body, headers = {"network": {"name": name}}, {"Idempotency-Key": key}
        return common.http("POST", "/v2.0/networks", body, token=tenant.token, headers=headers)

    assert send(red, "made", "web").status == 201
    for tenant, key in [(blue, "a"), *((red, key) for key in "abcd")]:
        assert send(tenant, key, 5).status == 400
    for tenant, key in [(blue, "a"), (red, "made"), (red, "c"), (red, "d")]:
        assert send(tenant, key, "other").error == (400, "IdempotencyKeyReused")
    assert [send(red, key, "other").status for key in "ab"] == [201, 201]

    network, theirs = red.network(), blue.port(blue.network())
    port, (lasting, *ids) = red.port(network), (str(uuid.uuid4()) for _ in range(5))
    assert red.plug(red.port(network), lasting).status == 204
    for id in ids:
        red.unplug(port)
        assert red.plug(port, id).status == 204
    assert [blue.plug(theirs, id).status for id in (lasting, *ids[::-1])] == [409] * 4 + [204]
