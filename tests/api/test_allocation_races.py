"""A project's first calls all race, through real server processes, and one network is built."""

import json
import select
import sqlite3
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection, HTTPException

import pytest

from quantum.db.transaction import lock_key
from tests.support.protocol import linux_host
from tests.support.servers import Cloud, ServerProcess, call
from tests.support.waiting import wait_for

CALLERS = 32
ONE_OF_EACH = {(kind, "created"): 1 for kind in ("network", "subnet", "router")}
EVENTS = "SELECT event FROM changes WHERE event IS NOT NULL"


def make_public(api):
    public = api.create("network", {"router:external": True}, is_default=True)
    api.create("subnet", network_id=public["id"], cidr="203.0.113.0/24", ip_version=4)


def ask(url, token, project, neutron=False):
    """The id of the project's network, by either call."""
    if neutron:
        answer = call(url, token, "GET", f"/v2.0/auto-allocated-topology/{project}")
        assert answer.status == 200, answer.body
        return answer.body["auto_allocated_topology"]["id"]
    body = {"retrieve_networks": {"project_id": project, "flags": ["ALLOCATE"]}}
    answer = call(url, token, "POST", "/v2.0/retrieve-networks", body)
    assert answer.status == 200, answer.body
    (network,) = answer.body["networks"]
    return network["id"]


def race(urls, token, projects):
    barrier = threading.Barrier(CALLERS)

    def one(n):
        barrier.wait(60)
        return ask(urls[n % len(urls)], token, projects[n % len(projects)], neutron=n % 5 == 0)

    with ThreadPoolExecutor(CALLERS) as pool:
        return set(pool.map(one, range(CALLERS)))


def history(database, project):
    """How many of the project's networks, subnets and routers were ever made or deleted."""
    events = [json.loads(text) for (text,) in database.execute(EVENTS).fetchall()]
    return Counter(
        (kind, event["action"])
        for event in events
        for kind in ("network", "subnet", "router")
        if (event.get(kind) or {}).get("project_id") == project and event["action"] != "updated"
    )


def test_one_server_on_sqlite_builds_one(tmp_path):
    with Cloud(tmp_path) as cloud, closing(sqlite3.connect(tmp_path / "quantum.db")) as database:
        make_public(cloud.api)
        listed = set()
        with ThreadPoolExecutor(1) as pool:
            racing = pool.submit(race, [cloud.api.url], cloud.admin_token, ["blue"])
            while not racing.done():
                listed |= {each["id"] for each in cloud.api.list("network", project_id="blue")}
        (built,) = racing.result()
        assert listed <= {built}
        assert history(database, "blue") == ONE_OF_EACH
        vlans = [each["provider:segmentation_id"] for each in cloud.api.list("network")]
        assert sorted([*vlans, cloud.network()["provider:segmentation_id"]]) == [100, 101, 102]


class Three:
    def __init__(self, servers, connect):
        self.servers, self.connect = servers, connect
        self.urls = [server.url for server in servers]
        self.token = servers[0].token
        self.database = connect()

    def locks(self, name, granted):
        """How many sessions hold a lock, or wait for it."""
        query = """SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND granted = %s
            AND (classid::bigint << 32 | objid::bigint) = %s"""
        return self.database.execute(query, [granted, lock_key(name)]).fetchone()[0]

    @contextmanager
    def holding(self, name):
        with self.connect() as holder:
            holder.execute("SELECT pg_advisory_lock(%s)", [lock_key(name)])
            yield

    def send(self, method, path, body=None, key=None):
        """To the first server. `status` waits for the answer."""
        connection = HTTPConnection(self.urls[0].removeprefix("http://"), timeout=60)
        headers = {"X-Auth-Token": self.token} | ({"Idempotency-Key": key} if key else {})
        connection.request(method, path, body and json.dumps(body), headers)
        return connection


def status(connection):
    with closing(connection), connection.getresponse() as response:
        return response.status


@pytest.fixture(scope="module")
def started(tmp_path_factory, postgres):
    url, folder = postgres.new_database(), tmp_path_factory.mktemp("three")
    servers = [ServerProcess(folder / str(n), f"[server]\ndatabase = {url}\n") for n in range(3)]
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            list(pool.map(stack.enter_context, servers))
        make_public(servers[0].api)
        found = Three(servers, lambda: postgres.connect(url.split("/")[3].split("?")[0]))
        with found.database:
            yield found


@pytest.fixture
def three(started):
    """A server that was killed starts again only for a test that needs it."""
    if started.servers[0].process.poll() is not None:
        started.urls[0] = started.servers[0].__enter__().url
    return started


def test_three_servers_build_one(three):
    assert len(race(three.urls, three.token, ["blue"])) == 1
    assert history(three.database, "blue") == ONE_OF_EACH


def test_racing_projects_each_get_one(three):
    projects = [f"p{n}" for n in range(8)]
    assert len(race(three.urls, three.token, projects)) == len(projects)
    assert all(history(three.database, project) == ONE_OF_EACH for project in projects)


def test_a_projects_lock_holds_up_its_own_callers_and_no_others(three):
    url, body = three.urls[0], {"retrieve_networks": {"project_id": "slow", "flags": ["ALLOCATE"]}}
    with three.holding("allocation:slow"):
        slow = [three.send("GET", "/v2.0/auto-allocated-topology/slow") for _ in range(16)]
        slow += [three.send("POST", "/v2.0/retrieve-networks", body) for _ in range(16)]
        wait_for(lambda: three.locks("allocation:slow", granted=False), "the callers to wait")
        assert ask(url, three.token, "quick") != ask(url, three.token, "quicker", neutron=True)
        assert not select.select([each.sock for each in slow], [], [], 0)[0]
    assert {status(each) for each in slow} == {200}
    assert history(three.database, "slow") == ONE_OF_EACH


def test_a_write_that_has_queued_is_still_known_by_its_key(three):
    request = "DELETE", "/v2.0/auto-allocated-topology/keyed", None, "k"
    with three.holding("allocation:keyed"):
        first = three.send(*request)
        wait_for(lambda: three.locks("allocation:keyed", granted=False), "the caller to wait")
    assert status(first) == 204
    built = ask(three.urls[1], three.token, "keyed")
    assert status(three.send(*request)) == 204
    assert ask(three.urls[1], three.token, "keyed") == built


def test_builds_that_wait_for_the_external_network_hold_up_no_reader(three):
    api = three.servers[0].api
    (public,) = api.list("network", is_default=True)
    with three.holding(name := f"network:{public['id']}"):
        builds = [three.send("GET", f"/v2.0/auto-allocated-topology/w{n}") for n in range(4)]
        wait_for(lambda: three.locks(name, granted=False) == 4, "the builds to wait")
        assert api.get("network", public["id"]) == public
    assert {status(each) for each in builds} == {200}


def test_first_plugs_that_wait_for_a_build_hold_up_no_other_writer(three):
    server = three.servers[0]
    (public,) = server.api.list("network", is_default=True)
    linux_host(server, "host1")
    body = {"vif": {"instance": "web", "host": "host1", "project_id": "plugged"}}
    with three.holding(name := f"network:{public['id']}"):
        plugs = [three.send("POST", "/v2.0/vifs?timeout=0", body) for _ in range(10)]
        wait_for(lambda: three.locks(name, granted=False), "the build to wait")
        assert server.api.create("network", project_id="other")
    assert {status(each) for each in plugs} == {504}  # No agent answers.
    assert history(three.database, "plugged") == ONE_OF_EACH


def test_every_server_sees_new_defaults_at_once(three):
    for name, server in zip("abc", three.servers, strict=True):
        body = {"auto_allocation_defaults": {"network_name": name}}
        call(three.urls[0], three.token, "PUT", "/v2.0/auto-allocation-defaults", body)
        assert server.api.get("network", ask(server.url, three.token, name))["name"] == name


def test_one_is_built_though_the_locks_holder_is_killed_half_way(three):
    """The holder has stored its network and subnet, and is kept from storing its router."""
    doomed, *others = three.urls
    stuck = "SELECT pid FROM pg_locks WHERE relation = 'routers'::regclass AND NOT granted"
    wrote = """SELECT 1 FROM pg_locks
        WHERE pid = %s AND relation = 'subnets'::regclass AND mode = 'RowExclusiveLock'"""

    def one(n):
        """A caller whose server dies asks another."""
        try:
            return ask(three.urls[n % 3], three.token, "red", neutron=n % 5 == 1)
        except (OSError, HTTPException):
            assert three.urls[n % 3] == doomed
            return ask(others[n % 2], three.token, "red")

    with ThreadPoolExecutor(CALLERS) as pool:
        with three.connect() as gate, gate.transaction():
            gate.execute("LOCK TABLE routers IN SHARE MODE")
            calls = [pool.submit(one, 0)]
            holder = wait_for(lambda: three.database.execute(stuck).fetchone(), "the build")
            assert three.database.execute(wrote, holder).fetchone()
            calls += [pool.submit(one, n) for n in range(1, CALLERS)]
            wait_for(lambda: three.locks("allocation:red", False) >= 3, "each server to wait")
            assert three.servers[1].api.list("network", project_id="red") == []
            three.servers[0].__exit__()
        found = {each.result() for each in calls}
    assert [*found] == [n["id"] for n in three.servers[1].api.list("network", project_id="red")]
    assert history(three.database, "red") == ONE_OF_EACH
