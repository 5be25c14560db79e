"""What callers of the API send."""

import io
import json
import re
import socket
import sys
from contextlib import suppress
from functools import cache
from urllib.parse import quote, urlsplit

import pytest
from hypothesis import strategies as st

from quantum.api.v1 import formats
from quantum.core.access import Who
from quantum.core.kinds import Kind
from quantum.core.service import RESOURCES
from quantum.errors import ApiError
from quantum.model import DhcpOption, dhcp
from tests.support.fuzzing import fuzz, mutated, only
from tests.support.protocol import linux_host, watch
from tests.support.servers import Cloud

UUID = "0a1b2c3d-0000-4000-8000-00000000000a"
TEXTS = mutated(
    *("1", "true", "asc", "name", "tcp", "web-1", UUID, "10.0.0.5", "fd00::/64", "a,b"),
    *("fa:16:3e:00:00:01", "2030-01-02T03:04:05+01:00", "0001-01-01", "ip_address=10.0.0.5"),
    *("https://example.org:8443/hook?a", "ssh-ed25519 AAAAC3 me@home", "aGVsbG8=", "22:80"),
)
KEYS = st.sampled_from(
    ["opt_name", "opt_value", "ip_version", "network_id", "subnet_id", "ip_address", "start", "end"]
)
VALUES = st.recursive(
    TEXTS | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)
XML = (
    b'<?xml version="1.0" encoding="UTF-8"?><network xmlns="q" id="1"><name>a&amp;</name></network>'
)
HEADERS = {
    "If-Match": 'revision_number=1, "revision_number=2"',
    "Idempotency-Key": UUID,
    "X-Auth-Token": f"qt_{'a' * 32}_{'b' * 48}",
    "X-Subject-Token": "qt_",
    "Authorization": "Bearer qt_",
    "Quantum-Agent-Protocol": "2",
    "Content-Type": "application/xml; charset=utf-8",
    "Accept": "application/json;q=0.9",
    "Host": "[::1]:9696",
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Cloud(tmp_path_factory.mktemp("fuzz")) as cloud:
        linux_host(cloud, "host1")
        cloud.web = cloud.network("10.0.0.0/24")
        cloud.nic = cloud.port(cloud.web, "host1")
        cloud.described = cloud.http("GET", "/v2.0/openapi.json").body["paths"]
        yield cloud


def ask(cloud, method, path, query="", headers=(), body=b""):
    """Straight to the application, which must not blame itself."""
    environ = {
        "REQUEST_METHOD": method,
        "PATH_INFO": path.encode().decode("latin-1"),
        "QUERY_STRING": query,
        "SERVER_NAME": "127.0.0.1",
        "SERVER_PORT": "9696",
        "CONTENT_LENGTH": str(len(body)),
        "HTTP_X_AUTH_TOKEN": cloud.admin_token,
        "wsgi.url_scheme": "http",
        "wsgi.input": io.BytesIO(body),
        "quantum.park": lambda wait: None,
    }
    for name, value in dict(headers).items():
        key = f"HTTP_{name.upper().replace('-', '_')}".replace("HTTP_CONTENT", "CONTENT")
        environ[key] = value.decode("latin-1")
    statuses = []
    with only():
        reply = cloud._serving._server.config.app._app(environ, lambda s, _: statuses.append(s))
    assert int(statuses[0][:3]) < 500 or b"ServerOutdated" in reply[0], reply
    return int(statuses[0][:3])


@cache
def kinds():
    """Those of every field that can be set, and those that a module keeps for a body of its own."""
    modules = [each for name, each in sys.modules.copy().items() if name.startswith("quantum.")]
    found = [each for module in modules for each in vars(module).values() if isinstance(each, Kind)]
    fields = (field for resource in RESOURCES for field in resource.fields)
    found += [field.kind for field in fields if {field.create, field.update} != {Who.NOBODY}]
    assert len(found) > 50
    return list({repr(each): each for each in found}.values())


@fuzz(value=VALUES)
def test_every_kind_of_field(value):
    with only():
        for kind in kinds():
            with suppress(ApiError):
                kind.check("field", value)


@fuzz(mutated("10.0.0.0/8,10.0.0.1", "[fd00::1],[fd00::2]", "a.org,b.org", "1500", "01:02"))
def test_every_dhcp_option(value):
    with only():
        for version, codes in dhcp._CODES.items():
            for name in (name for name in codes if not name.isdecimal() or name == "224"):
                with suppress(ValueError):
                    dhcp.values_of([DhcpOption(opt_name=name, opt_value=value, ip_version=version)])


@fuzz(mutated(XML, b'<!DOCTYPE a [<!ENTITY e "e">]><a>&e;</a>', b'{"port": {"state": "DOWN"}}'))
def test_a_body_of_v1s(raw):
    for media in (formats.XML, formats.JSON):
        with only(formats.Unreadable):
            formats.decode(raw, media)


@fuzz(TEXTS)
def test_v1_writes_xml_that_can_be_read(name):
    written = formats.encode({"network": {"name": name[:500]}}, formats.XML, "v1.1")
    assert formats.decode(written.content, formats.XML).keys() == {"network"}


@fuzz(data=st.data(), examples=100)
def test_a_query(served, data):
    reads = {path: verbs["get"] for path, verbs in served.described.items() if "get" in verbs}
    path = data.draw(st.sampled_from(sorted(reads)))
    own = [each["name"] for each in reads[path].get("parameters", ()) if each.get("in") == "query"]
    names = st.sampled_from([*own, "limit", "marker", "sort_key", "sort_dir", "fields", "tags"])
    pairs = data.draw(st.lists(st.tuples(names, TEXTS), max_size=3))
    real = st.sampled_from(["host1", "10.0.0.2", served.web["id"], served.nic["id"]])
    filled = re.sub(r"\{\w+\}", lambda _: data.draw(real | TEXTS), path)
    ask(served, "GET", filled, "&".join(f"{name}={quote(text)}" for name, text in pairs))


@fuzz(raw=mutated(b"limit=1&sort_key=name&sort_dir=desc&page_reverse=true&fixed_ips=subnet_id%3Da"))
def test_a_raw_query(served, raw):
    assert ask(served, "GET", "/v2.0/ports", raw.decode("latin-1")) in (200, 400, 404)


@fuzz(data=st.data(), examples=30)
def test_an_agents_cursor(served, data):
    issued_to = watch(served, "host1").cursor.rsplit(".", 2)[0]
    place = data.draw(mutated("1.1", f"{'9' * 19}.{'9' * 18}", "0.0"))
    assert ask(served, "GET", "/v2.0/hosts/host1/state", f"cursor={issued_to}.{quote(place)}") < 401


@fuzz(data=st.data(), name=st.sampled_from(sorted(HEADERS)), examples=25)
def test_a_header(served, data, name):
    headers = {name: data.draw(mutated(HEADERS[name].encode()))}
    ask(served, "PUT", f"/v2.0/networks/{served.web['id']}", "", headers, b'{"network": {}}')
    for path in ("/", "/v2.0/hosts/host1/state", "/identity/v3/auth/tokens", "/metrics"):
        ask(served, "GET", path, "", headers)
    ask(served, "GET", "/v2.0/networks", "limit=1", headers)
    ask(served, "GET", "/v1.1/tenants/admin/networks", "", headers)


@fuzz(data=st.data())
def test_a_body(served, data):
    nic, (fixed,) = served.nic, served.nic["fixed_ips"]
    asker = {"port_id": nic["id"], "mac_address": nic["mac_address"], **fixed, "method": "GET"}
    said = {"port_id": nic["id"], "binding_id": UUID, "wired": False, "reason": "none"}
    bodies = {
        "/identity/v3/auth/tokens": {"auth": {"identity": {"methods": ["token"], "token": {}}}},
        "/v2.0/networks": {"network": {"name": "web", "tags": ["a"], "mtu": 0}},
        "/v2.0/hosts/host1/reports": {"number": 1, "ports": [said], "problems": ["none"]},
        "/v2.0/hosts/host1/metadata": {**asker, "path": "/openstack/latest/meta_data.json"},
    }
    path = data.draw(st.sampled_from(sorted(bodies)))
    ask(served, "POST", path, body=data.draw(mutated(json.dumps(bodies[path]).encode())))


@fuzz(
    raw=mutated(
        b"GET /v2.0/networks?a=b HTTP/1.1\r\nHost: q\r\nContent-Length: 0\r\n\r\n",
        b"POST /identity/v3/auth/tokens HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
        b"2\r\n{}\r\n0\r\nA: b\r\n\r\n",
    )
)
def test_http_itself(served, raw):
    address = "127.0.0.1", urlsplit(served.api.url).port
    with socket.create_connection(address, 60) as line, suppress(ConnectionError):
        line.sendall(raw + b"\r\n\r\nGET /healthz HTTP/1.1\r\nConnection: close\r\n\r\n")
        line.shutdown(socket.SHUT_WR)
        assert b"HTTP/1.1 5" not in b"".join(iter(lambda: line.recv(1 << 16), b""))
    assert served.http("GET", "/healthz").status == 200
