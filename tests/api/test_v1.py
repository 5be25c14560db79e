"""The v1 API. tests/compat has its real client, and tests/agent its packets."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pytest

from tests.support.protocol import report, said, watch
from tests.support.v1 import Tenant, id_of

TAKEN = (409, "AlreadyAttached")
VERSIONS = pytest.mark.parametrize("version", ["v1.0", "v1.1"])


def new_id():
    return str(uuid.uuid4())


@pytest.fixture
def version():
    return "v1.1"


@pytest.fixture
def red(common, version):
    return Tenant.member(common.api, f"red.{new_id()}", version)


@pytest.fixture
def blue(common):
    return Tenant.member(common.api, f"blue-{new_id()}")


@pytest.fixture
def host(common):
    return common.host(f"host-{new_id()}").name


def as_admin(common, tenant):
    return Tenant(common.api.url, common.admin_token, tenant.name)


def appears(common, host, interface_id="", device="vnet0"):
    stray = {"device": device, "mac_address": "", "reason": "", "interface_id": interface_id}
    report(common, host, strays=[stray])


def host_of(common, port):
    return common.api.get("port", id_of(port))["binding:host_id"]


@VERSIONS
def test_every_route_answers_as_essex_did(common, red, version):
    new = version == "v1.1"
    up, down = ({"op-status": status} if new else {} for status in ("UP", "DOWN"))
    status, body = red("POST", "/networks.json", {"network": {"name": "web"}})
    net = {"id": body["network"]["id"]}
    assert (status, body) == (202 if new else 200, {"network": net})
    network = f"/networks/{net['id']}"
    status, body = red("POST", f"{network}/ports")
    one = {"id": body["port"]["id"]}
    assert (status, body) == (202 if new else 200, {"port": one})
    port = f"{network}/ports/{one['id']}"
    assert red("GET", port).body == {"port": {**one, "state": "DOWN", **down}}
    assert red("GET", f"{port}/attachment").body == {"attachment": {}}

    assert red("PUT", network, {"network": {"name": "db", **net}}).status == 204
    change = {"port": {"state": "ACTIVE", **one}, "network_id": net["id"]}
    assert red("PUT", port, change).status == 204
    assert red.plug(port, f"Vif {version}").status == 204
    whole_net, whole_port = {**net, "name": "db", **up}, {**one, "state": "ACTIVE", **down}
    plugged = {"attachment": {"id": f"Vif {version}"}}
    for path, expected in {
        "/networks": {"networks": [net]},
        "/networks/detail.json?": {"networks": [whole_net]},
        network: {"network": whole_net},
        f"{network}/detail": {"network": {**whole_net, "ports": [whole_port | plugged]}},
        f"{network}/ports.json": {"ports": [one]},
        f"{network}/ports/detail": {"ports": [whole_port]},
        f"{port}.json": {"port": whole_port},
        f"{port}/detail": {"port": whole_port | plugged},
        f"{port}/attachment": plugged,
    }.items():
        assert red("GET", path) == (200, expected)
    assert common.api.get("network", net["id"])["project_id"] == red.name
    assert common.api.get("port", one["id"])["admin_state_up"] is True
    assert common.http("GET", f"/{version}/extensions").body == {"extensions": []}

    assert red("PUT", port, {"port": {}}).status == 204
    assert red("GET", port).body["port"]["state"] == "DOWN"
    red.unplug(port)
    red.unplug(port)
    assert red("DELETE", port).status == 204
    red.port(network)
    assert red("DELETE", network).status == 204
    assert common.api.list("port", project_id=red.name) == []
    assert red("GET", "/networks").body == {"networks": []}


@VERSIONS
def test_each_version_has_its_own_faults(red, version):
    network, interface = red.network(), new_id()
    port, empty = red.port(network), red.port(network)
    red.plug(port, interface)
    bad, denied = (400, "Bad Request", 400, "QuantumServiceFault"), (401, "Unauthorized")
    stranger = Tenant(red.url, red.token, "other", version)
    nobody = Tenant(red.url, "wrong", red.name, version)
    in_use = 432, "portInUse", 409, "PortInUse"
    for answer, expected in [
        (red("GET", "/networks/x/ports"), (420, "networkNotFound", 404, "NetworkNotFound")),
        (red("DELETE", network), (421, "networkInUse", 409, "NetworkInUse")),
        (
            red("GET", f"{red.network()}/ports/{id_of(port)}"),
            (430, "portNotFound", 404, "PortNotFound"),
        ),
        (
            red("PUT", port, {"port": {"state": "active"}}),
            (431, "requestedStateInvalid", 400, "RequestedStateInvalid"),
        ),
        (red("DELETE", port), in_use),
        (red.plug(port, new_id()), in_use),
        (red.plug(port, interface), (440, "alreadyAttached", *TAKEN)),
        (red.plug(empty, interface.upper()), (440, "alreadyAttached", *TAKEN)),
        (red.plug(empty, ""), bad),
        (red.plug(empty, ["a"]), bad),
        (red.plug(empty, "a\0"), bad),
        (red("POST", "/networks", {"network": {}}), bad),
        (red("POST", "/networks", {"net": {"name": "a"}}), bad),
        (red("POST", "/networks", {"network": {"name": "a", "shared": True}}), bad),
        (red("PUT", network, {"network": {"name": "a", "id": "other"}}), bad),
        (red("GET", "/networks?nmae=a"), bad),
        (red("POST", "/networks"), (400, "Error") * 2),
        (red("POST", "/networks", "{"), (400, "Error") * 2),
        (red("POST", "/networks", "[" * 16000), (400, "Error") * 2),
        (red("POST", "/networks", " " * 16385), (400, "Error") * 2),
        (stranger("GET", "/networks"), (*denied, 403, "QuantumServiceFault")),
        (nobody("POST", "/networks", "{"), (*denied, 401, "QuantumServiceFault")),
    ]:
        assert answer.fault == (expected[:2] if version == "v1.0" else expected[2:]), answer
    assert len(red("GET", f"{network}/ports").body["ports"]) == 2


def test_xml_has_attributes_and_no_whitespace(common, red):
    ns = 'xmlns="http://openstack.org/quantum/api/v1.1"'
    made = red("POST", "/networks.xml", f'<?xml version="1.0"?>\r\n<network {ns} name="a"/>')
    net = ElementTree.fromstring(made.body).get("id")
    network, xml = f"/networks/{net}", {"Content-Type": "application/xml; charset=utf-8"}
    renaming = "\ufeff<network>\n <!-- c --> <name>é &lt;&amp;</name>\n</network>"
    assert red("PUT", network, renaming.encode(), **xml).status == 204
    port = red.port(network)
    plugging = '<attachment id="x&quot;"/>'.encode("utf-16")
    assert red("PUT", f"{port}/attachment.xml", plugging).status == 204
    assert red("GET", f"{network}/detail", Accept="application/xml").body == (
        f'<network id="{net}" name="é &lt;&amp;" op-status="UP" {ns}><ports>'
        f'<port id="{id_of(port)}" state="ACTIVE" op-status="DOWN">'
        '<attachment id="x&quot;" /></port></ports></network>'
    )
    assert red("GET", f"{network}.json", **xml).body["network"]["id"] == net

    common.api.update("network", net, name="a\x01\n")
    assert ElementTree.fromstring(red("GET", f"{network}.xml").body).get("name") == "a\ufffd\n"
    red.version = "v1.0"
    fault = ElementTree.fromstring(red("POST", "/networks.xml", "<network/>").body)
    assert (fault.attrib, len(fault)) == ({"code": "400"}, 2)


def test_xml_expands_no_entity_and_reads_no_file(red, tmp_path):
    (secret := tmp_path / "secret").write_text("hidden")
    (dtd := tmp_path / "dtd").write_text('<!ENTITY e "hidden">')
    laughs = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))
    named = "<network><name>&e;</name></network>"
    for body, why in [
        (f'<!DOCTYPE network [<!ENTITY e "hidden">]>{named}', "DOCTYPE"),
        (f'<!DOCTYPE network [<!ENTITY e "hidden">]>{named}'.encode("utf-16"), "DOCTYPE"),
        (f'<!DOCTYPE network [<!ENTITY e SYSTEM "{secret.as_uri()}">]>{named}', "DOCTYPE"),
        (f'<!DOCTYPE network SYSTEM "{dtd.as_uri()}">{named}', "DOCTYPE"),
        (f'<!DOCTYPE network [<!ENTITY e0 "a">{laughs}]><network name="&e12;"/>', "DOCTYPE"),
        (named, "undefined entity"),
        ("<a>" * 5000, "only text"),
        ('<network name="a"><name>b</name></network>', "twice"),
        ("<network>web</network>", "no field"),
        ('<?xml version="1.0" encoding="nonesuch"?><network name="a"/>', "encoding"),
    ]:
        answer = red("POST", "/networks.xml", body)
        assert (answer.status, why in answer.body, "hidden" in answer.body) == (400, True, False)
    assert red("GET", "/networks").body == {"networks": []}


def test_filters_match_exactly_and_combine(common, red, host):
    web, db, bare = red.network("web"), red.network("db"), red.network("web")
    wired, idle, off = red.port(web), red.port(web, "DOWN"), red.port(db, "DOWN")
    red.plug(wired, interface := new_id())
    appears(common, host, interface)
    report(common, host, ports=said(watch(common, host).ports[0], True))
    for path, expected in {
        "/networks?name=web": [web, bare],
        "/networks?name=we": [],
        "/networks?op-status=DOWN": [],
        "/networks/detail?name=web&has-attachment=no": [bare],
        "/networks?has-attachment=TRUE": [web],
        f"/networks?port={id_of(off)}": [db],
        "/networks?port-state=DOWN": [web, db],
        "/networks?port-op-status=UP&port-state=DOWN": [web],
        f"/networks?attachment={interface}": [web],
        f"{web}/ports?state=DOWN": [idle],
        f"{web}/ports/detail?op-status=UP": [wired],
        f"{web}/ports?has-attachment=false": [idle],
        f"{web}/ports?attachment={interface}&state=DOWN": [],
        f"{web}/ports?attachment=": [],
    }.items():
        (found,) = red("GET", path).body.values()
        assert {each["id"] for each in found} == set(map(id_of, expected)), path


def test_a_tenant_has_only_its_own_and_roles_hold(common, red, blue):
    network = red.network()
    port = red.port(network)
    common.api.update("network", id_of(network), shared=True)
    for method, path in [("GET", port), ("DELETE", network), ("POST", f"{network}/ports")]:
        for other in (blue, as_admin(common, blue)):
            assert other(method, path).fault == (404, "NetworkNotFound")
    assert blue("GET", "/networks").body == {"networks": []}
    guest = common.client(blue.name).create("port", network_id=id_of(network))
    assert red("GET", f"{network}/ports/{guest['id']}").fault == (404, "PortNotFound")
    assert red("DELETE", network).fault == (409, "NetworkInUse")
    assert red("GET", port).status == 200

    reader = Tenant.member(common.api, red.name, role="reader")
    assert reader("GET", port).status == 200
    assert reader.plug(port, new_id()).status == 403
    assert reader("DELETE", f"{port}/attachment").status == 403
    compute = common.token(role="compute", hosts=["host1"])
    assert Tenant(red.url, compute, red.name)("GET", "/networks").status == 403


def test_what_v2_has_given_to_a_guest_or_a_service_is_left_alone(common, red, host):
    made = common.network("10.0.0.0/24", project_id=red.name)
    network, bound = f"/networks/{made['id']}", common.port(made, host, project_id=red.name)
    port = f"{network}/ports/{bound['id']}"
    assert red("GET", f"{network}/ports").body == {"ports": [{"id": bound["id"]}]}
    assert red.plug(port, new_id()).fault == red("DELETE", port).fault == (409, "PortInUse")
    assert red("DELETE", network).fault == (409, "NetworkInUse")
    red.unplug(port)
    assert host_of(common, port) == host
    assert common.api.get("port", id_of(red.port(network)))["port_security_enabled"] is True


def test_a_port_is_bound_where_its_interface_is(common, red, host):
    port, interface, other = red.port(red.network()), new_id(), common.host(new_id()).name
    red.plug(port, interface.upper())
    appears(common, host, new_id())
    assert host_of(common, port) == ""
    appears(common, host, device="tap" + interface[:11])
    (bound,) = watch(common, host).ports
    assert (bound.id, bound.interface_id) == (id_of(port), interface)

    report(common, host, ports=said(bound, True), strays=[])
    appears(common, other, interface)
    assert host_of(common, port) == host
    report(common, host, ports=said(bound, False, "No device.", ready=True))
    report(common, other)
    assert host_of(common, port) == other

    red.unplug(port)
    report(common, other)
    assert watch(common, other).ports == ()
    again = red.port(red.network())
    red.plug(again, interface)
    assert host_of(common, again) == other


def test_a_member_cannot_take_an_interface_that_may_be_anothers(common, red, blue, host):
    own, trap, interface = red.port(red.network()), blue.port(blue.network()), new_id()
    red.plug(own, interface)
    assert id_of(own) not in json.dumps(blue.plug(trap, interface).body)
    red.unplug(own)
    running, by_name = new_id(), new_id()
    appears(common, host, running, "tap" + by_name[:11])
    for theirs in (interface, id_of(own)):
        for id in (theirs, theirs.upper(), theirs[:11] + new_id()[11:]):
            assert blue.plug(trap, id).fault == TAKEN
    assert blue.plug(trap, running).fault == blue.plug(trap, by_name).fault == TAKEN

    guessable = f"{red.name}-eth0"
    assert blue.plug(trap, guessable).status == 204
    appears(common, host, guessable)
    assert host_of(common, trap) == ""
    assert "admin" in common.api.get("port", id_of(trap))["status_reason"]
    blue.unplug(trap)

    assert as_admin(common, red).plug(own, guessable).status == 204
    red.unplug(own)
    assert blue.plug(trap, guessable).fault == TAKEN
    assert red.plug(own, guessable).status == 204
    assert host_of(common, own) == host
    common.api.delete("port", id_of(own))
    assert blue.plug(trap, guessable).fault == TAKEN
    assert as_admin(common, blue).plug(trap, guessable).status == 204
    assert host_of(common, trap) == host


def test_of_simultaneous_plugs_one_wins(red, blue):
    interface = new_id()
    ports = [(tenant, tenant.port(tenant.network())) for tenant in (red, blue) * 2]
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda each: each[0].plug(each[1], interface).status, ports)
        assert sorted(answers) == [204, 409, 409, 409]
        port = red.port(red.network())
        answers = pool.map(lambda _: red.plug(port, new_id()).status, range(4))
        assert sorted(answers) == [204, 409, 409, 409]
