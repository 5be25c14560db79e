"""Every mistake gets Neutron's status and type, names the field, and changes nothing."""

import json
import socket
from urllib.parse import quote, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantum.core.service import RESOURCES

MISSING = "00000000-0000-4000-8000-000000000000"
BAD, INVALID = (400, "HTTPBadRequest"), (400, "InvalidInput")
V6 = {"cidr": "fd00:2::/64", "ip_version": 6}


def pool(start, end):
    return {"start": f"10.2.0.{start}", "end": f"10.2.0.{end}"}


def routes(count):
    return [{"destination": f"10.{n}.0.0/16", "nexthop": "10.2.0.9"} for n in range(count)]


CREATES = [
    ("network", {"colour": 1}, BAD, "'colour'"),
    ("network", {"nmae": "x"}, BAD, "Did you mean 'name'"),
    ("network", {"id": MISSING}, BAD, "'id' not allowed"),
    ("network", {"admin_state_up": "maybe"}, INVALID, "admin_state_up"),
    ("network", {"name": "x" * 256}, BAD, "maximum length of 255"),
    ("network", {"name": "a\0b"}, BAD, "NUL"),
    ("network", {"name": 5}, BAD, "name"),
    ("network", {"mtu": 67}, INVALID, "mtu"),
    ("network", {"mtu": True}, INVALID, "mtu"),
    ("network", {"project_id": "a", "tenant_id": "b"}, BAD, "do not match"),
    ("network", {"provider:segmentation_id": 0}, INVALID, "1 through 4094"),
    ("network", {"provider:segmentation_id": 4095}, INVALID, "1 through 4094"),
    ("network", {"provider:segmentation_id": 100}, (409, "VlanIdInUse"), "VLAN 100"),
    ("network", {"provider:physical_network": "nope"}, INVALID, "physnet1"),
    ("network", {"provider:network_type": "gre"}, INVALID, "provider:network_type"),
    ("network", {"provider:plugin": "basic-vlan"}, INVALID, "Did you mean 'basic_vlan'"),
    ("subnet", {"cidr": "10.0.0.0/33"}, INVALID, "cidr"),
    ("subnet", {"cidr": "10.2.0.0"}, INVALID, "cidr"),
    ("subnet", {"cidr": "0.0.0.0/0"}, INVALID, "cidr"),
    ("subnet", {"cidr": "224.0.0.0/24"}, INVALID, "cidr"),
    ("subnet", {"cidr": "10.2.0.0/31"}, INVALID, "enable_dhcp"),
    ("subnet", {"cidr": "10.0.0.0/25"}, INVALID, "overlaps"),
    ("subnet", {"cidr": "fd00::/64"}, INVALID, "ip_version"),
    ("subnet", {"ip_version": 5}, BAD, "ip_version"),
    ("subnet", {"network_id": MISSING}, (404, "NetworkNotFound"), MISSING),
    ("subnet", {"gateway_ip": "10.2.0.0"}, INVALID, "gateway_ip"),
    ("subnet", {"gateway_ip": "10.2.0.255"}, INVALID, "gateway_ip"),
    ("subnet", {"gateway_ip": "fe80::1"}, INVALID, "gateway_ip"),
    ("subnet", {"gateway_ip": "10.2.0.01"}, BAD, "gateway_ip"),
    ("subnet", {**V6, "gateway_ip": "fe80::1%eth0"}, BAD, "gateway_ip"),
    ("subnet", {"allocation_pools": [pool(2, 255)]}, (400, "OutOfBoundsAllocationPool"), "within"),
    ("subnet", {"allocation_pools": [pool(9, 2)]}, (400, "InvalidAllocationPool"), "Swap"),
    ("subnet", {"allocation_pools": [{"start": "10.2.0.2"}]}, BAD, "start and end"),
    (
        "subnet",
        {"allocation_pools": [pool(9, 20), pool(2, 9)]},
        (409, "OverlappingAllocationPools"),
        "10.2.0.2-10.2.0.9",
    ),
    (
        "subnet",
        {"gateway_ip": "10.2.0.50", "allocation_pools": [pool(10, 100)]},
        (409, "GatewayConflictWithAllocationPools"),
        "gateway_ip",
    ),
    ("subnet", {"dns_nameservers": ["a\nb"]}, BAD, "dns_nameservers"),
    ("subnet", {"dns_nameservers": ["9.9.9.9"] * 2}, BAD, "duplicate"),
    (
        "subnet",
        {"dns_nameservers": [f"9.9.9.{n}" for n in range(6)]},
        (400, "DNSNameServersExhausted"),
        "at most 5",
    ),
    ("subnet", {"host_routes": routes(21)}, (400, "HostRoutesExhausted"), "at most 20"),
    ("subnet", {**V6, "host_routes": routes(1)}, INVALID, "host_routes"),
    ("subnet", {"ipv6_ra_mode": "slaac"}, INVALID, "ipv6_ra_mode"),
    ("subnet", {**V6, "ipv6_ra_mode": "slaac", "enable_dhcp": False}, INVALID, "enable_dhcp"),
    ("subnet", {**V6, "ipv6_ra_mode": "slaac", "cidr": "fd00:2::/80"}, INVALID, "/64"),
    (
        "subnet",
        {**V6, "ipv6_ra_mode": "slaac", "ipv6_address_mode": "dhcpv6-stateful"},
        INVALID,
        "differ",
    ),
    ("port", {"network_id": "net1"}, BAD, "not a valid UUID"),
    ("port", {"network_id": MISSING}, (404, "NetworkNotFound"), MISSING),
    ("port", {"mac_address": "01:00:5e:00:00:01"}, BAD, "unicast"),
    ("port", {"mac_address": "fa:16:3e:00:00:01\n"}, BAD, "mac_address"),
    ("port", {"mac_address": "fa:16:3e:00:00:01"}, (409, "MacAddressInUse"), "mac_address"),
    ("port", {"fixed_ips": [{"ip_address": "10.0.0.2"}]}, (409, "IpAddressAlreadyAllocated"), ".2"),
    ("port", {"fixed_ips": [{"ip_address": "10.99.0.1"}]}, (400, "InvalidIpForNetwork"), "10.99"),
    ("port", {"fixed_ips": [{"ip_address": "10.0.0.255"}]}, (400, "InvalidIpForNetwork"), ".255"),
    ("port", {"fixed_ips": [{"ip_address": "10.0.0.9"}] * 2}, INVALID, "twice"),
    ("port", {"fixed_ips": [{"subnet_id": MISSING}]}, (404, "SubnetNotFound"), MISSING),
    ("port", {"fixed_ips": [{}]}, BAD, "subnet_id or ip_address"),
    ("port", {"fixed_ips": [{"ip": "10.0.0.9"}]}, BAD, "ip_address"),
    ("port", {"binding:vnic_type": "direct"}, BAD, "normal"),
    ("port", {"binding:profile": {"a": "x" * 4096}}, BAD, "binding:profile"),
    ("port", {"status": "ACTIVE"}, BAD, "status"),
    ("vif", {"instance": ""}, BAD, "instance"),
    ("vif", {"host": "nowhere"}, (404, "HostNotFound"), "'nowhere'"),
    ("vif", {"timeout": -1}, BAD, "timeout"),
    ("vif", {"network_ids": []}, INVALID, "network_ids"),
    ("token", {"role": "member"}, INVALID, "project_id"),
    ("token", {"role": "agent", "hosts": ["a b"]}, BAD, "hosts"),
    ("token", {"role": "member", "project_id": "p", "hosts": ["h"]}, INVALID, "no hosts"),
]

REQUESTS = [
    ("POST", "/v2.0/ports", {"port": {}}, BAD, "Required attribute 'network_id'"),
    ("POST", "/v2.0/networks", b"{", BAD, "Body contains invalid data"),
    ("POST", "/v2.0/networks", b'{"network": {"name": "\xff"}}', BAD, "UTF-8"),
    ("POST", "/v2.0/networks", b'{"network": {"name": "\\ud800"}}', BAD, "invalid data"),
    ("POST", "/v2.0/networks", b'{"network": {"mtu": 1e999}}', BAD, "invalid data"),
    ("POST", "/v2.0/networks", b'{"network": {"mtu": %s}}' % (b"9" * 5000), BAD, "invalid data"),
    ("POST", "/v2.0/networks", b"", BAD, "Unable to find 'network'"),
    ("POST", "/v2.0/networks", {"name": "x"}, BAD, "Unable to find 'network'"),
    ("POST", "/v2.0/networks", {"network": {}, "name": "x"}, BAD, "outside"),
    ("POST", "/v2.0/networks", {"network": []}, BAD, "JSON object"),
    ("POST", "/v2.0/networks", {"networks": {}}, BAD, "list"),
    ("POST", "/v2.0/networks", {"networks": []}, BAD, "1 to 1000"),
    ("POST", "/v2.0/networks", {"networks": [{}] * 1001}, BAD, "1 to 1000"),
    ("POST", "/v2.0/networks", b"[" * 21 + b"]" * 21, BAD, "nested"),
    ("POST", "/v2.0/networks", b"[" * 1_000_000, BAD, "nested"),
    ("POST", "/v2.0/networks", b" " * (4 * 2**20 + 1), (413, "HTTPRequestEntityTooLarge"), "4 MiB"),
    (
        "PUT",
        "/v2.0/subnets/SUBNET",
        {"subnet": {"cidr": "10.5.0.0/24"}},
        BAD,
        "read-only attribute cidr",
    ),
    ("PUT", f"/v2.0/ports/{MISSING}", {"port": {}}, (404, "PortNotFound"), MISSING),
    ("DELETE", f"/v2.0/subnets/{MISSING}", None, (404, "SubnetNotFound"), MISSING),
    ("DELETE", f"/v2.0/agents/{MISSING}", None, (404, "AgentNotFound"), MISSING),
    ("GET", "/v2.0/networks/net1", None, (404, "NetworkNotFound"), "net1"),
    ("GET", "/v2.0/networks/%ff%00", None, (404, "HTTPNotFound"), "could not be found"),
    ("GET", "/v2.0/nothing", None, (404, "HTTPNotFound"), "could not be found"),
    ("GET", "/v2.0/v2.0/networks", None, (404, "HTTPNotFound"), "/v2.0 twice"),
    ("GET", "/networks", None, (404, "HTTPNotFound"), "start with /v2.0"),
    ("GET", "/v1.1/networks", None, (404, "HTTPNotFound"), "/tenants/PROJECT"),
    ("GET", "/v2.0/extensions/nope", None, (404, "HTTPNotFound"), "nope"),
    ("PATCH", "/v2.0/networks", None, (405, "HTTPMethodNotAllowed"), "GET, POST"),
    ("POST", "/v2.0/agents", {"agent": {}}, (405, "HTTPMethodNotAllowed"), "GET"),
    ("GET", "/v2.0/networks?colour=red", None, BAD, "['colour'] is invalid attribute"),
    ("GET", "/v2.0/networks?shared=maybe", None, INVALID, "shared"),
    ("GET", "/v2.0/networks?mtu=99999999999999999999", None, INVALID, "mtu"),
    ("GET", "/v2.0/networks?name=%00", None, BAD, "NUL"),
    ("GET", "/v2.0/networks?name=%ff", None, BAD, "UTF-8"),
    ("GET", "/v2.0/networks?" + "id=1&" * 2001, None, BAD, "2000"),
    ("GET", "/v2.0/networks?sort_key=name", None, BAD, "must be same"),
    ("GET", "/v2.0/networks?sort_key=tags&sort_dir=asc", None, BAD, "sort_keys"),
    ("GET", "/v2.0/networks?sort_key=name&sort_dir=up", None, BAD, "asc, desc"),
    ("GET", "/v2.0/networks?limit=-1", None, INVALID, "limit"),
    ("GET", "/v2.0/networks?changed_since=today", None, BAD, "changed_since"),
    ("GET", f"/v2.0/networks?limit=1&marker={MISSING}", None, (404, "NetworkNotFound"), MISSING),
    ("GET", "/v2.0/ports?fixed_ips=10.0.0.2", None, BAD, "ip_address="),
    ("GET", "/v2.0/hosts/h/state?wait=nan", None, BAD, "wait"),
    ("PUT", "/v2.0/hosts/h", {"name": "h"}, BAD, "hypervisor"),
]


@pytest.fixture(scope="module")
def network(common):
    network = common.network("10.0.0.0/24")
    common.port(network, mac_address="fa:16:3e:00:00:01")
    return network


def valid(kind, network):
    return {
        "subnet": {"network_id": network["id"], "cidr": "10.2.0.0/24", "ip_version": 4},
        "port": {"network_id": network["id"]},
        "vif": {"network_id": network["id"], "instance": "vm", "host": "nowhere"},
    }.get(kind, {})


def assert_refused(cloud, request, error, words):
    before = [cloud.api.list(resource.name) for resource in RESOURCES]
    answer = cloud.http(*request)
    assert answer.error == error, answer.message
    assert words in answer.message
    assert len(answer.message) < 500
    assert answer.headers["x-openstack-request-id"].startswith("req-")
    assert [cloud.api.list(resource.name) for resource in RESOURCES] == before


@pytest.mark.parametrize(("kind", "fields", "error", "words"), CREATES, ids=lambda v: str(v)[:30])
def test_a_bad_field(common, network, kind, fields, error, words):
    body = {kind: valid(kind, network) | fields}
    assert_refused(common, ("POST", f"/v2.0/{kind}s", body), error, words)


@pytest.mark.parametrize(
    ("method", "path", "body", "error", "words"), REQUESTS, ids=lambda v: ascii(v)[:30]
)
def test_a_bad_request(common, network, method, path, body, error, words):
    request = (method, path.replace("SUBNET", network["subnets"][0]), body)
    assert_refused(common, request, error, words)


def test_an_address_must_fit_the_subnet_named_with_it(common, network):
    wish = {"subnet_id": network["subnets"][0], "ip_address": "10.99.0.1"}
    body = {"port": {"network_id": network["id"], "fixed_ips": [wish]}}
    assert_refused(common, ("POST", "/v2.0/ports", body), (400, "InvalidIpForSubnet"), "10.99.0.1")


def test_a_body_that_is_too_long_is_refused_before_it_is_sent(common):
    address = urlsplit(common.api.url)
    with socket.create_connection((address.hostname, address.port), timeout=30) as connection:
        connection.sendall(
            b"POST /v2.0/ports HTTP/1.1\r\nHost: x\r\nContent-Length: 9999999999\r\n\r\n"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_a_chunked_body_is_read_and_held_to_the_same_limit(common):
    chunks = [b"\xef\xbb\xbf", b'{"network":', b"{}}"]
    assert common.http("POST", "/v2.0/networks", iter(chunks)).status == 201
    assert common.http("POST", "/v2.0/networks", iter([*chunks, *[b" " * 2**20] * 4])).status == 413


TEXTS = st.text(max_size=8) | st.sampled_from(
    [
        "10.2.0.9",
        "10.2.0.0/30",
        "::",
        "::/0",
        "::ffff:1.2.3.4",
        "255.255.255.255/32",
        "fd00::/128",
        MISSING,
    ]
)
KEYS = st.sampled_from(["start", "end", "destination", "nexthop", "subnet_id", "ip_address", "\0"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=5,
)
FIELDS = [(r.name, f.name) for r in RESOURCES for f in r.fields]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(field=st.sampled_from(FIELDS), value=JUNK)
def test_no_value_in_any_field_gives_a_500(common, network, field, value):
    kind, name = field
    text = quote(value if isinstance(value, str) else json.dumps(value))
    answers = [
        common.http("GET", f"/v2.0/{kind}s?{name}={text}"),
        common.http("GET", f"/v2.0/{kind}s?sort_key={name}&sort_dir=asc&marker={text}"),
        common.http("GET", f"/v2.0/{kind}s/{text}"),
        common.http("POST", f"/v2.0/{kind}s", {kind: valid(kind, network) | {name: value}}),
    ]
    made = common.http("POST", f"/v2.0/{kind}s", {kind: valid(kind, network)})
    for answer in (answers[-1], made):
        if answer.status == 201:
            path = f"/v2.0/{kind}s/{answer.body[kind]['id']}"
            answers.append(common.http("PUT", path, {kind: {name: value}}))
            assert common.http("DELETE", path).status == 204
    assert [answer.body for answer in answers if answer.status >= 500] == []
