"""The OpenAPI document is valid, and schemathesis finds no reply that it does not describe.

QUANTUM_FUZZ=N makes the run a long one: both databases, every phase, and N examples an operation.
QUANTUM_FUZZ_SEED chooses other examples, and QUANTUM_FUZZ_PHASES other phases.
"""

import json
import logging
import os
import re
import subprocess
import threading
from collections import defaultdict
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from quantum.errors import ApiError
from quantum.model.hoststate import HostUpdate
from tests.support import routing
from tests.support.python_tools import installed
from tests.support.receivers import Receiver
from tests.support.servers import Cloud

ROOT = Path(__file__).parents[2]
LONG = int(os.environ.get("QUANTUM_FUZZ", "0"))
PHASES = os.environ.get("QUANTUM_FUZZ_PHASES", "coverage,fuzzing" if LONG else "fuzzing")
SEED = int(os.environ.get("QUANTUM_FUZZ_SEED", "1"))
PROJECT = "blue"
HOSTS = ["host1", "host2"]
OTHER_TAGS = "^/v2.0/(?!ports/).*/tags"  # Every resource's tags have the same handlers.

# The hooks aim every webhook at the test's receiver. Should they miss one, the server refuses any
# other port, before it looks a name up.
SERVER = """
plugins = basic_vlan, flat, vxlan, cluster
agent_down_seconds = 3600

[flat]
physical_networks = public

[webhooks]
allowed_addresses = 127.0.0.1
allowed_ports = {port}
max_per_project = 4
"""
SCHEMATHESIS = """
seed = {seed}
hooks = "{hooks}"
suppress-health-check = ["all"]
warnings = false
max-redirects = 0
request-timeout = 60
continue-on-failure = true
headers = {{ X-Auth-Token = "{token}" }}

[generation]
max-examples = {examples}
no-shrink = true
database = "none"
with-security-parameters = false

[checks]
enabled = false
# No VLAN is free, or a host is slow: the document describes both.
not_a_server_error = {{ enabled = true, expected-statuses = ["2xx", "4xx", "503", "504"] }}
status_code_conformance.enabled = true
content_type_conformance.enabled = true
response_headers_conformance.enabled = true
response_schema_conformance.enabled = true

[phases.coverage]
unexpected-methods = []
"""


@pytest.fixture(scope="module")
def tools():
    return installed("schemathesis", "openapi-spec-validator")


@pytest.fixture
def receiver():
    with closing(Receiver().listen()) as receiver:
        yield receiver


@pytest.fixture(params=["sqlite", "postgresql"] if LONG else ["sqlite"])
def site(request, tmp_path, receiver):
    config = "[server]\n"
    if request.param == "postgresql":
        config += f"database = {request.getfixturevalue('postgres').new_database()}\n"
    with Cloud(tmp_path / "state", config + SERVER.format(port=receiver.port)) as cloud:
        yield cloud


def test_the_document_is_valid(tools, site, tmp_path):
    (tmp_path / "openapi.json").write_text(json.dumps(site.http("GET", "/v2.0/openapi.json").body))
    succeeds(tools / "openapi-spec-validator", "openapi.json", cwd=tmp_path)


@pytest.mark.timeout(7200 if LONG else 600)
@pytest.mark.parametrize("role", ["admin", "member", "compute"] if LONG else ["admin", "member"])
def test_every_reply_is_described(tools, site, receiver, role, tmp_path, caplog):
    document = site.http("GET", "/v2.0/openapi.json").body
    (tmp_path / "openapi.json").write_text(json.dumps(closed(document)))
    settings = SCHEMATHESIS.format(
        seed=SEED,
        hooks=ROOT / "tests/support/schemathesis_hooks.py",
        token=site.token(None, role, hosts=HOSTS)
        if role == "compute"
        else site.token(PROJECT, role),
        examples=LONG or 3,
    )
    (tmp_path / "schemathesis.toml").write_text(settings)
    with working_host(site, "host1"):
        known = {**populate(site, receiver), "receiver": receiver.url, "seed": SEED}
        (tmp_path / "known.json").write_text(json.dumps(known))
        run = ["run", "openapi.json", "--url", site.api.url, "--phases", PHASES]
        run += ["--exclude-path-regex", OTHER_TAGS]
        succeeds(tools / "schemathesis", "--config-file", "schemathesis.toml", *run, cwd=tmp_path)

    assert not [each.getMessage() for each in caplog.records if each.levelno >= logging.ERROR]
    statuses = defaultdict(list)
    for line in (tmp_path / "sent.jsonl").read_text().splitlines():
        operation, status = json.loads(line)
        statuses[operation].append(status)
    allowed = {
        f"{method.upper()} {path}"
        for path, methods in document["paths"].items()
        for method, operation in methods.items()
        if role in operation.get("description", role) and not re.search(OTHER_TAGS, path)
    }
    reached = {operation for operation, seen in statuses.items() if min(seen) < 300}
    print(f"{sum(map(len, statuses.values()))} requests; {len(reached)} of {len(allowed)} reached")
    print("Never succeeded:", sorted(allowed - reached))
    assert allowed <= statuses.keys()
    assert reached <= allowed, "the document says that this role cannot call these"
    assert len(reached) > 0.7 * len(allowed), "too many operations only ever refused"


def succeeds(*command, cwd):
    env = {"KNOWN": "known.json", "PYTHONHASHSEED": "0", "NO_COLOR": "1", "COLUMNS": "200"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def closed(node):
    """The document, allowing no key in a reply that it does not name."""
    if isinstance(node, list):
        return [closed(each) for each in node]
    if not isinstance(node, dict):
        return node
    shut = {"additionalProperties": False} if node.get("type") == "object" else {}
    return (shut if "properties" in node else {}) | {k: closed(v) for k, v in node.items()}


@contextmanager
def working_host(cloud, name):
    """A pretend host that carries out its orders, so that a plug can succeed."""
    host, done = cloud.host(name, physical_networks=["physnet1", "public"]), threading.Event()

    def work():
        query = {"cursor": "", "wait": 1}
        while not done.wait(0.05):
            with suppress(ApiError):
                update = cloud.api.request(
                    "GET", f"/hosts/{name}/state", query=query, reply=HostUpdate
                )
                query["cursor"] = update.cursor
                if update.orders or update.ports or update.releases:
                    host.sync()

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def populate(cloud, receiver):
    """Two of everything: one to work on, and a spare one to delete."""
    admin, member = cloud.api, cloud.client(PROJECT)
    limits = admin.request("GET", f"/quotas/{PROJECT}", reply=dict)["quota"]
    admin.update("quota", PROJECT, dict.fromkeys(limits, -1))
    outside = routing.public(cloud, is_default=True)
    network = cloud.network("10.0.0.0/24", "fd00::/64", client=member)
    apart = cloud.network("10.0.1.0/24", "10.0.2.0/24", client=member)
    for name in ("host2", "host3"):
        routing.Pretender(cloud, name)
    router = routing.new_router(member, outside, network)
    port = cloud.port(network, "host1", project_id=PROJECT)
    cloud.http("POST", f"/v2.0/ports/{port['id']}/bindings", {"binding": {"host": "host2"}})
    group = member.create("security_group")

    def some(n):
        rule = {"security_group_id": group["id"], "direction": "ingress", "protocol": 50 + n}
        vif = {"instance": f"vm{n}", "host": "host1", "network_id": network["id"]}
        segment = {"network_id": cloud.network()["id"], "network_type": "vlan"}
        return {
            "networks": member.create("network"),
            "subnets": member.get("subnet", apart["subnets"][n]),
            "segments": admin.create("segment", segment),
            "ports": member.create("port", network_id=network["id"]),
            "subnetpools": member.create("subnetpool", prefixes=[f"10.{n + 1}.0.0/16"]),
            "routers": member.create("router"),
            "floatingips": routing.new_floating(member, outside, None if n else port),
            "security-groups": member.create("security_group"),
            "security-group-rules": member.create("security_group_rule", rule),
            "webhooks": member.create("webhook", url=receiver.url, events=["router.deleted"]),
            "agents": admin.list("agent", host=f"host{n + 2}")[0],
            "vifs": admin.create("vif", vif, project_id=PROJECT),
            "tokens": admin.create("token", role="reader", project_id=PROJECT),
            "clusters": admin.update("cluster", f"cluster{n}", hosts=[]),
        }

    kept, spare = ({name: [each["id"]] for name, each in some(n).items()} for n in (0, 1))
    spare["quotas"] = ["green"]
    kept |= {
        "networks": [network["id"]],
        "ports": [port["id"]],
        "routers": [router["id"]],
        "security-groups": [group["id"]],
        "network-ip-availabilities": [network["id"]],
        "extensions": ["router"],
        "hosts": ["host2"],
        "quotas": ["green"],
    }
    networks = [network["id"], apart["id"], outside["id"]]
    values = {
        "network_id": networks,
        "network_ids": networks,
        "floating_network_id": [outside["id"]],
        "subnet_id": [*network["subnets"], *kept["subnets"]],
        "subnetpool_id": kept["subnetpools"],
        "segment_id": kept["segments"],
        "port_id": [port["id"], member.create("port", network_id=apart["id"])["id"]],
        "router_id": kept["routers"],
        **dict.fromkeys(
            ("security_group_id", "security_groups", "remote_group_id"), (group["id"],)
        ),
        **dict.fromkeys(("project_id", "tenant_id"), (PROJECT,)),
        **dict.fromkeys(("host", "binding:host_id"), HOSTS),
        **dict.fromkeys(("network_type", "provider:network_type"), ("vlan", "vxlan", "flat")),
        **dict.fromkeys(("physical_network", "provider:physical_network"), ("physnet1", "public")),
        "provider:plugin": ["basic_vlan", "vxlan", "cluster"],
        "instance": ["vm0"],
        **dict.fromkeys(("target", "source"), (port["id"], "vm0", "outside")),
        "hypervisor": ["pretend"],
        "tag": ["red"],
    }
    # Each # becomes a new number.
    within = {"network_id": network["id"]}
    bodies = {
        "POST /v2.0/subnets": {"subnet": {**within, "ip_version": 4, "cidr": "10.9.#.0/24"}},
        "POST /v2.0/ports": {"port": within},
        "POST /v2.0/segments": {"segment": {**within, "network_type": "vlan"}},
        "POST /v2.0/subnetpools": {"subnetpool": {"prefixes": ["10.#.0.0/16"]}},
        "POST /v2.0/floatingips": {"floatingip": {"floating_network_id": outside["id"]}},
        "POST /v2.0/security-group-rules": {
            "security_group_rule": {
                "security_group_id": group["id"],
                "direction": "egress",
                "protocol": "#",
            }
        },
        "POST /v2.0/diagnoses": {"diagnosis": {"target": port["id"], "timeout": 1}},
        "POST /v2.0/webhooks": {"webhook": {"url": receiver.url}},
        "POST /v2.0/tokens": {"token": {"role": "reader", "project_id": PROJECT}},
        "POST /v2.0/vifs": {"vif": {**within, "instance": "vm#", "host": "host1"}},
        "PUT /v2.0/hosts/{host}": {
            "name": "host2",
            "hypervisor": "kvm",
            "switch": "ovs",
            "vif_type": "ovs",
            "uplinks": {"physnet1": "eth1"},
        },
    }
    return {"kept": kept, "spare": spare, "values": values, "bodies": bodies}
