"""The same requests, timed against any server that speaks Neutron's v2.0 API."""

import http.client
import json
import math
import threading
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from benchmarks.measuring import BenchError, Timing, cpu_seconds
from benchmarks.servers import Server
from quantum.client import Json

CLIENTS = 8
BULK_SIZE, LISTED = 100, 1000
TIMEOUT_SECONDS = 300  # Neutron takes tens of seconds over one bulk on a busy machine.
CREATE, SHOW, GET_A_NETWORK = "Create a port", "Show a port", "Get me a network"
CONTENDED = f"Create a port, {CLIENTS} clients"
BULK, LIST = f"Create {BULK_SIZE} ports at once", f"List {LISTED:,} ports"


class Result(NamedTuple):
    timing: Timing
    per_second: float
    cpu_ms: float  # For each request, the database's included.


class Request(NamedTuple):
    method: str
    path: str
    body: Json | None = None


class Reply(NamedTuple):
    raw: bytes
    seconds: float


class ApiBench:
    """One run against one empty server. Any refusal or wrong answer raises `BenchError`."""

    def __init__(self, server: Server) -> None:
        self._server = server
        # Named in every body, as Neutron without Keystone needs.
        self._project = uuid.uuid4().hex
        self._results: dict[str, Result] = {}

    def run(self, count: int, bulks: int) -> dict[str, Result]:
        """Each step's result, by its name."""
        self._warm_up()
        self._networks_and_subnets(count)
        self._port_life_cycle(count)
        self._contended_ports(count)
        if bulks:
            self._bulk_and_list(bulks, lists=max(3, count // 5))
        self._first_networks(max(3, count // 2))
        return self._results

    def _warm_up(self) -> None:
        """Let every worker fill its caches before anything is timed."""
        networks = [self._network_with_subnet() for _ in range(4)]
        self._send([self._post("port", network_id=each) for each in networks * 4], CLIENTS)
        self._send([Request("GET", f"/ports?network_id={each}") for each in networks * 2], CLIENTS)

    def _networks_and_subnets(self, count: int) -> None:
        made = self._measure("Create a network", [self._post("network")] * count)
        self._measure(
            "Create a subnet", [self._post_subnet(body["network"]["id"]) for body in made]
        )

    def _port_life_cycle(self, count: int) -> None:
        create = self._post("port", network_id=self._network_with_subnet())
        ports = [body["port"] for body in self._measure(CREATE, [create] * count)]
        _check_addresses(ports, count)
        paths = [f"/ports/{port['id']}" for port in ports]
        self._measure(SHOW, [Request("GET", path) for path in paths])
        rename = {"port": {"name": "renamed"}}
        self._measure("Update a port", [Request("PUT", path, rename) for path in paths])
        self._measure("Delete a port", [Request("DELETE", path) for path in paths])

    def _contended_ports(self, count: int) -> None:
        create = self._post("port", network_id=self._network_with_subnet())
        requests = [create] * (math.ceil(2 * count / CLIENTS) * CLIENTS)
        made = self._measure(CONTENDED, requests, CLIENTS)
        _check_addresses([body["port"] for body in made], len(requests))

    def _bulk_and_list(self, bulks: int, lists: int) -> None:
        network, total = self._network_with_subnet(), bulks * BULK_SIZE
        port = {"project_id": self._project, "network_id": network}
        bulk = Request("POST", "/ports", {"ports": [port] * BULK_SIZE})
        made = self._measure(BULK, [bulk] * bulks)
        _check_addresses([port for body in made for port in body["ports"]], total)
        # Neutron makes the rest over twice as fast this way as in bulks.
        self._send([Request("POST", "/ports", {"port": port})] * (LISTED - total), CLIENTS)
        listing = Request("GET", f"/ports?network_id={network}")
        for page in self._measure(LIST, [listing] * lists):
            _check_addresses(page["ports"], LISTED)

    def _first_networks(self, count: int) -> None:
        """Each is a new project's, with a subnet from the default pool, and a router."""
        fields = {"router:external": True, "is_default": True}
        (reply,) = self._send([self._post("network", **fields)])
        outer = {"network_id": json.loads(reply.raw)["network"]["id"], "cidr": "198.18.0.0/16"}
        pool = {"prefixes": ["10.128.0.0/9"], "default_prefixlen": 24, "is_default": True}
        *_, extensions = self._send(
            [
                self._post("subnet", **outer, ip_version=4, enable_dhcp=False),
                self._post("subnetpool", **pool, name="default", shared=True),
                Request("GET", "/extensions"),
            ]
        )
        if b'"auto-allocation-defaults"' in extensions.raw:  # A fixed CIDR would be less work.
            body = {"auto_allocation_defaults": {"cidr": None}}
            self._send([Request("PUT", "/auto-allocation-defaults", body)])

        def new_projects(n: int) -> list[Request]:
            return [
                Request("GET", f"/auto-allocated-topology/{uuid.uuid4().hex}") for _ in range(n)
            ]

        self._send(new_projects(12))
        made = self._measure(GET_A_NETWORK, new_projects(count))
        if len({body["auto_allocated_topology"]["id"] for body in made}) != count:
            raise BenchError(f"Expected a network for each of {count} projects, but got {made}.")

    def _network_with_subnet(self) -> str:
        (reply,) = self._send([self._post("network")])
        network: str = json.loads(reply.raw)["network"]["id"]
        self._send([self._post_subnet(network)])
        return network

    def _post(self, kind: str, **fields: Any) -> Request:
        return Request("POST", f"/{kind}s", {kind: {"project_id": self._project, **fields}})

    def _post_subnet(self, network: str) -> Request:
        return self._post("subnet", network_id=network, cidr="10.0.0.0/16", ip_version=4)

    def _measure(self, name: str, requests: Sequence[Request], clients: int = 1) -> list[Json]:
        """Record one result, and return the replies' bodies."""
        cpu_before = cpu_seconds(self._server.pids)
        began = time.perf_counter()
        replies = self._send(requests, clients)
        elapsed = time.perf_counter() - began
        cpu = cpu_seconds(self._server.pids) - cpu_before
        timing = Timing.of(reply.seconds for reply in replies)
        self._results[name] = Result(timing, len(replies) / elapsed, cpu * 1000 / len(replies))
        return [json.loads(reply.raw) for reply in replies if reply.raw]

    def _send(self, requests: Sequence[Request], clients: int = 1) -> list[Reply]:
        """Share the requests among clients that all start at the same moment."""
        barrier = threading.Barrier(clients)
        address = urlsplit(self._server.url).netloc

        def work(index: int) -> list[Reply]:
            with closing(http.client.HTTPConnection(address, timeout=TIMEOUT_SECONDS)) as link:
                barrier.wait(TIMEOUT_SECONDS)
                return [self._exchange(link, request) for request in requests[index::clients]]

        with ThreadPoolExecutor(clients) as pool:
            return [reply for share in pool.map(work, range(clients)) for reply in share]

    def _exchange(self, link: http.client.HTTPConnection, request: Request) -> Reply:
        """Time one request, leaving out JSON's encoding and decoding. Never retries."""
        body = None if request.body is None else json.dumps(request.body).encode()
        headers = {"Content-Type": "application/json", **self._server.headers}
        what = f"{request.method} {request.path}"
        began = time.perf_counter()
        try:
            link.request(request.method, f"/v2.0{request.path}", body, headers)
            response = link.getresponse()
            raw = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise BenchError(f"{what} got no answer: {error!r}") from None
        seconds = time.perf_counter() - began
        if response.status >= 300:
            raise BenchError(f"{what} gave {response.status}: {raw[:300]!r}")
        return Reply(raw, seconds)


def _check_addresses(ports: Sequence[Json], expected: int) -> None:
    addresses = {port["fixed_ips"][0]["ip_address"] for port in ports if port["fixed_ips"]}
    if not len(ports) == len(addresses) == expected:
        raise BenchError(
            f"Expected {expected} ports, each with an address of its own, "
            f"but got {len(ports)} with {len(addresses)} addresses."
        )
