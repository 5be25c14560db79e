"""Three servers on PostgreSQL, with real agents and guests, while each part fails in turn."""

import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count

import pytest

from quantum.client import Client
from quantum.errors import ServiceUnavailable
from quantum.lab import machines
from quantum.lab.places import Part
from quantum.lab.probes import Stream, ping
from quantum.model.hoststate import HostState, HostUpdate
from quantum_agents.store import Store
from tests.support.postgres import Postgres
from tests.support.waiting import wait_for

ADDRESS = machines.management_address(machines.SERVER_NUMBER)
PORTS = [machines.SERVER_PORT + n for n in range(3)]
URLS = ", ".join(f"http://{ADDRESS}:{port}" for port in PORTS)


@pytest.fixture
def database():
    with Postgres() as postgres:
        yield postgres


def another_server(lab, port):
    own = ["--listen", f"{ADDRESS}:{port}", "--state-dir", str(lab.server.inside / str(port))]
    return Part(lab.server, f"server{port}", [*lab.server.daemon.command, *own], "is listening")


def start_all(servers):
    with ThreadPoolExecutor() as pool:
        list(pool.map(Part.start, servers))


@contextmanager
def making_ports(lab, network):
    """Gives the ports that were acknowledged, in a list that grows."""
    made, enough = [], threading.Event()

    def make():
        with Client(URLS, lab.token, patience=0.5) as client:
            for n in count():
                if enough.wait(0.1):
                    return
                bound = {"binding:host_id": lab.hosts[n % 2].name, "name": f"made {n}"}
                with suppress(ServiceUnavailable):
                    made.append(client.create("port", bound, network_id=network["id"]))

    def progress():
        goal = len(made) + 4
        wait_for(lambda: len(made) >= goal or (writer.done() and writer.result()), "more ports", 90)

    with ThreadPoolExecutor() as pool:
        writer = pool.submit(lab.server.call, make)
        try:
            yield made, progress
        finally:
            enough.set()
        writer.result()


def in_step(lab, host):
    """Whether the agent has what the server would give a new one, and has reported on it all."""
    update = lab.api.request("GET", f"/hosts/{host}/state", reply=HostUpdate)
    file = host.state_dir / "state.jsonl"
    switch = json.loads(file.read_text().partition("\n")[0])["switch"]
    saved, wanted = Store(host.state_dir, host.name, switch).read(), HostState().updated(update)
    same = all(
        getattr(saved, part) == getattr(wanted, part)
        for part in ("networks", "ports", "peers", "routers", "groups", "releases")
    )
    ports = lab.api.list("port", {"binding:host_id": host.name})
    return same and all(port["binding:host_ready"] for port in ports)


def test_no_packet_or_write_is_lost_whatever_is_killed_and_agents_follow_a_restore(
    database, new_lab
):
    url = database.new_database()
    lab = new_lab(
        network_hosts=["host1", "host2"],
        server_config={"server": {"database": url}, "quotas": {"port": -1}},
        agent_config={"agent": {"server": URLS}},
    )
    servers = [lab.server.daemon, *(another_server(lab, port) for port in PORTS[1:])]
    start_all(servers)
    network = lab.network("10.0.0.0/20")
    near, far = (lab.guest(network, host) for host in lab.hosts)

    def settle():
        for host in lab.hosts:
            wait_for(lambda host=host: in_step(lab, host), f"{host} to be in step", 90)

    with Stream(near, far.address) as stream:
        with making_ports(lab, network) as (made, progress):
            for server in servers:
                progress()
                server.stop(signal.SIGKILL)
                progress()
                server.start()
            database.stop()
            with pytest.raises(ServiceUnavailable):
                lab.api.list("port")
            stream.wait()
            database.start()
            progress()
        settle()
    assert stream.lost == 0
    stored = [port for port in lab.api.list("port") if port["name"].startswith("made")]
    assert sorted((p["name"], p["id"], str(p["fixed_ips"])) for p in stored) == sorted(
        (p["name"], p["id"], str(p["fixed_ips"])) for p in made
    )

    # The backup has a router that no host has reported on yet.
    for host in lab.hosts:
        host.agent.signal(signal.SIGSTOP)
    router = lab.router(network, distributed=False)
    backup = database.dump(url)
    for host in lab.hosts:
        host.agent.signal(signal.SIGCONT)

    def routing():
        return lab.api.get("router", router["id"])["status"] == "ACTIVE"

    wait_for(routing, "the router")
    undone = lab.guest(network, lab.hosts[0])
    assert ping(undone, far.address)
    with Stream(near, far.address) as stream:
        for server in servers:
            server.stop(signal.SIGKILL)
        database.restore(url, backup)
        servers[0].start()
        settle()
        wait_for(routing, "the router's host to report again")
    assert stream.lost == 0
    wait_for(lambda: not ping(undone, far.address, seconds=1), "the undone port to be cut off")
