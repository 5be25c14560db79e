"""What the server tells a guest, with the agent's part played by hand."""

import base64
import json
import logging
import ssl
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantum.api import nova as forwarding
from quantum.config import Config
from quantum.core.metadata.settings import MetadataSettings
from quantum.errors import ConfigError
from tests.support.nova import SECRET, Nova
from tests.support.protocol import orders, report, watch
from tests.support.servers import Cloud, addresses, quantum
from tests.support.waiting import wait_for

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIBlueBlueBlueBlueBlueBlueBlueBlueBlueBlueBlu me@home"
OTHER_KEY = "ssh-rsa AAAAB3NzaC1yc2E"
DATA = b"\x1f\x8b\0top secret"
META = "/openstack/latest/meta_data.json"
USER_DATA = "/openstack/latest/user_data"


def encoded(data):
    return base64.b64encode(data).decode()


class Site:
    """A host of a test's own, and a network."""

    def __init__(self, cloud):
        self.cloud, self.name = cloud, f"host-{uuid.uuid4().hex[:8]}"
        self.host = cloud.host(self.name)
        self.token = cloud.token(role="agent", hosts=[self.name])
        self.network = cloud.network("10.0.0.0/24", project_id="blue", shared=True)

    def port(self, **fields):
        return self.cloud.port(self.network, self.name, **{"project_id": "blue", **fields})

    def post(self, **fields):
        on = {} if "port_id" in fields else {"network_id": self.network["id"]}
        vif = {"instance": "web", "host": self.name, **on, **fields}
        return self.cloud.http("POST", "/v2.0/vifs", {"vif": vif})

    def plug(self, **fields):
        return self._obeying(lambda: self.post(**fields)).body["vif"]

    def unplug(self, vif):
        self._obeying(lambda: self.cloud.http("DELETE", f"/v2.0/vifs/{vif['id']}"))

    def relay(self, nic, path, token=None, **more):
        """`nic` is a port or a VIF."""
        asker = {"port_id": nic.get("port_id", nic["id"]), "mac_address": nic["mac_address"]}
        body = {**asker, "ip_address": addresses(nic)[0], "path": path, **more}
        route = f"/v2.0/hosts/{self.name}/metadata"
        return self.cloud.http("POST", route, body, token=token or self.token)

    def read(self, nic, path, **more):
        answer = self.relay(nic, path, **more)
        assert answer.status == 200, answer.body
        return answer.body["status"], base64.b64decode(answer.body["body"])

    def meta(self, nic):
        return json.loads(self.read(nic, META)[1])

    def _obeying(self, request):
        with ThreadPoolExecutor() as pool:
            sent = pool.submit(request)
            wait_for(lambda: self.host.sync() or sent.done())
        assert sent.result().status < 300, sent.result().body
        return sent.result()


@pytest.fixture
def site(common):
    return Site(common)


@pytest.fixture(scope="module")
def nova_cloud(tmp_path_factory, new_store):
    with Nova() as nova:
        config = f"{new_store()}[metadata]\nurl = {nova.url}/under/\nshared_secret = {SECRET}"
        with Cloud(tmp_path_factory.mktemp("nova"), config) as cloud:
            yield nova, cloud


@pytest.fixture
def referred(nova_cloud):
    nova, cloud = nova_cloud
    nova.seen.clear()
    return nova, Site(cloud)


def test_a_plugged_guest_reads_its_keys_and_user_data_in_both_trees(site):
    vif = site.plug(instance="My Web_1", ssh_keys=[f" {KEY}\n"], user_data=encoded(DATA))
    meta = site.meta(vif)
    assert (meta["uuid"], meta["hostname"]) == ("My Web_1", "my-web-1.internal")
    assert (meta["project_id"], [*meta["public_keys"].values()]) == ("blue", [KEY])
    assert b"2018-08-27" in site.read(vif, "/openstack")[1].split()
    for path, expected in {
        "/openstack/2012-08-10/user_data": DATA,
        "/openstack/latest/vendor_data.json": b"{}",
        "/2009-04-04/user-data": DATA,
        "/2009-04-04/meta-data/instance-id": b"i-My Web_1",
        "/latest/meta-data/local-ipv4?x=y": addresses(vif)[0].encode(),
        "/latest//meta-data/public-keys/": b"0=key0",
        "/latest/meta-data/public-keys/0/openssh-key": KEY.encode(),
    }.items():
        assert site.read(vif, path) == (200, expected)
    (link,) = json.loads(site.read(vif, "/openstack/latest/network_data.json")[1])["links"]
    assert link["ethernet_mac_address"] == vif["mac_address"]
    for path, status in {
        "/openstack/2099-01-01/meta_data.json": 404,
        f"{META}/more": 404,
        "/latest/meta-data/instance-id/more": 404,
        "/openstack/%2e%2e/latest": 400,
        "/caf\xe9": 400,
        "/" * 3000: 400,
        "": 400,
    }.items():
        assert site.read(vif, path)[0] == status, path
    assert site.read(vif, META, method="POST")[0] == 405


def test_a_port_that_was_not_plugged_has_an_id_a_name_and_network_data(site):
    instance = str(uuid.uuid4())
    first, second = site.port(device_id=instance, name="db"), site.port(device_id=instance)
    meta = site.meta(second)
    assert (meta["uuid"], meta["hostname"], meta["public_keys"]) == (instance, "db.internal", {})
    links = json.loads(site.read(second, "/openstack/latest/network_data.json")[1])["links"]
    assert [link["vif_id"] for link in links] == [first["id"], second["id"]]
    assert site.read(first, USER_DATA)[0] == 404
    bare = site.port(name="\N{SNOWMAN}")
    assert site.meta(bare)["uuid"] == site.meta(bare)["hostname"].split(".")[0] == bare["id"]


def test_keys_and_user_data_are_shown_to_nobody_else(common, site, caplog):
    caplog.set_level(logging.DEBUG, "quantum")
    vif = site.plug(ssh_keys=[KEY], user_data=encoded(DATA))
    shown = str([vif, common.api.list("vif"), common.api.list("port"), watch(common, site.name)])
    shown += str(common.api.list("vif", fields="user_data")) + caplog.text
    assert not any(secret in shown for secret in ("BlueBlue", "top secret", encoded(DATA)))
    assert common.http("GET", "/v2.0/vifs?user_data=x").status == 400

    posing = [site.port(project_id="red", device_id="web")]
    for project in ("red", "blue"):
        port = site.port(project_id=project)
        posing.append(common.client(project).update("port", port["id"], device_id="web"))
    for port in posing:
        assert (site.read(port, USER_DATA)[0], site.meta(port)["public_keys"]) == (404, {})
    assert [site.meta(port)["uuid"] for port in posing[1:]] == [port["id"] for port in posing[1:]]
    assert len(json.loads(site.read(vif, "/openstack/latest/network_data.json")[1])["links"]) == 1

    elsewhere = Site(common)
    assert elsewhere.read(elsewhere.plug(), USER_DATA)[0] == 404
    common.client("blue").update("port", vif["port_id"], device_id="other")
    assert site.read(vif, USER_DATA)[0] == 404


def test_they_last_until_the_instances_last_nic_goes(common, site):
    first = site.plug(ssh_keys=[KEY], user_data=encoded(DATA))
    second, third = site.plug(), site.plug(ssh_keys=[OTHER_KEY])
    with ThreadPoolExecutor() as pool:
        failing = pool.submit(site.post, user_data=encoded(b"never"))
        (order,) = orders(common, site.name, "plug")
        report(common, site.name, outcomes=[{"order_id": order.id, "error": "No slot."}])
    assert failing.result().status == 409
    for vif in (third, first, second):
        assert site.read(second, USER_DATA) == (200, DATA)
        assert [*site.meta(second)["public_keys"].values()] == [OTHER_KEY]
        site.unplug(vif)
    again = site.plug()
    assert (site.read(again, USER_DATA)[0], site.meta(again)["public_keys"]) == (404, {})


def test_bad_keys_and_user_data_are_refused_and_never_repeated(common, site):
    for fields in [
        {"ssh_keys": "hunter2"},
        {"ssh_keys": ["-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2"]},
        {"ssh_keys": [f"{KEY}\n{KEY}"]},
        {"ssh_keys": [None]},
        {"ssh_keys": [KEY + "x" * 8192]},
        {"ssh_keys": [KEY] * 33},
        {"user_data": "#!hunter2"},
        {"user_data": "caf\xe9"},
        {"user_data": 7},
        {"user_data": encoded(bytes(65537))},
    ]:
        answer = site.post(**fields)
        assert (answer.status, "hunter2" in answer.message) == (400, False), answer.body
    assert common.api.list("vif", host=site.name) == []
    largest = {"id": str(uuid.uuid4()), "user_data": encoded(bytes(65536))}
    assert site.plug(**largest) == site.plug(**largest)
    assert site.post(**largest | {"user_data": ""}).error == (409, "VifExists")


def test_only_the_host_that_serves_a_port_may_ask_for_it(common, site):
    port, neighbour = site.port(device_id="vm"), site.port()
    other = Site(common)
    for token in (
        other.token,
        common.token("blue"),
        common.token(role="compute", hosts=[site.name]),
    ):
        assert site.relay(port, META, token).status == 403
    assert other.relay(port, META).error == (404, "PortNotFound")
    for claim in (
        {"mac_address": neighbour["mac_address"]},
        {"ip_address": addresses(neighbour)[0]},
        {"port_id": "\0"},
    ):
        assert site.relay(port, META, **claim).error == (404, "PortNotFound")
    assert site.relay(port, META, method="PUT").status == 400
    common.api.update("port", port["id"], admin_state_up=False)
    assert site.relay(port, META).status == 404


def test_a_network_host_may_ask_for_the_guests_that_no_host_of_their_own_serves(cloud):
    keeper, linux = Site(cloud), Site(cloud)
    for site in (keeper, linux):
        host = {"name": site.name, "hypervisor": "x", "switch": "x", "vif_type": "tap"}
        host |= {"uplinks": {"physnet1": "eth1"}, "runs_services": True}
        cloud.http("PUT", f"/v2.0/hosts/{site.name}", host | {"network_host": site is keeper})
    network = linux.network
    own, distant = linux.port(), cloud.port(network)
    assert (keeper.relay(distant, META).status, linux.relay(distant, META).status) == (200, 404)
    assert (keeper.relay(own, META).status, linux.relay(own, META).status) == (404, 200)
    (dhcp,) = cloud.api.list("port", network_id=network["id"], device_owner="network:dhcp")
    assert keeper.relay(dhcp, META).status == 404
    cloud.api.update("subnet", network["subnets"][0], distributed=False)
    assert keeper.relay(own, META).status == 200

    for distributed, status in [(True, 404), (False, 200)]:
        routed = cloud.network("10.0.0.0/24", subnet={"enable_dhcp": False})
        router = cloud.api.create("router", distributed=distributed)
        path = f"/v2.0/routers/{router['id']}/add_router_interface"
        cloud.http("PUT", path, {"subnet_id": routed["subnets"][0]})
        assert keeper.relay(cloud.port(routed), META).status == 200
        assert keeper.relay(cloud.port(routed, linux.name), META).status == status


def test_nova_gets_the_headers_that_it_expects(referred):
    nova, site = referred
    port = site.port(device_id="instance-1")
    assert site.meta(port) == {"uuid": "instance-1"}
    site.read(port, "/openstack/latest/password", method="POST", body=encoded(b"sealed"))
    read, written = nova.seen
    assert (read["line"], written["body"]) == (f"GET /under{META}", "sealed")
    assert read["headers"]["X-Tenant-ID"] == "blue"
    assert read["headers"]["X-Forwarded-For"] == addresses(port)[0]
    told = str([watch(site.cloud, site.name), site.relay(port, META).body])
    assert "s3cret" not in told
    assert read["headers"]["X-Instance-ID-Signature"] not in told
    assert "Leave them out" in site.post(ssh_keys=[KEY]).message


def test_only_an_id_that_an_admin_or_a_compute_service_set_is_signed(referred):
    nova, site = referred
    member = site.cloud.client("blue")

    def signed(port):
        before = len(nova.seen)
        status, body = site.read(port, META)
        assert len(nova.seen) == before + (status == 200)
        return status == 200 and json.loads(body)["uuid"]

    port = member.create("port", network_id=site.network["id"], device_id="victim")
    site.cloud.api.update("port", port["id"], {"binding:host_id": site.name})
    assert not signed(port)
    vif = site.plug(instance="victim", port_id=port["id"])
    assert signed(port) == "victim"
    site.unplug(vif)
    assert not signed(port)

    port = site.port(device_id="mine")
    site.unplug(site.plug(instance="mine", port_id=port["id"]))
    member.update("port", port["id"], name="renamed", device_id="mine")
    assert signed(port) == "mine"
    member.update("port", port["id"], device_id="victim")
    assert not signed(port)

    assert signed(site.plug(instance="new")) == "new"
    assert not signed(site.port())
    assert not signed(site.port(device_id="a\r\nX-Tenant-ID: admin"))


def test_novas_failures_are_the_operators_to_read(referred, caplog, monkeypatch):
    nova, site = referred
    port = site.port(device_id="vm")
    for path, status in {
        "/404": 404,
        "/500": 502,
        "/302": 502,
        "/huge": 502,
        "/short": 502,
    }.items():
        assert site.read(port, path)[0] == status, path
    assert len(nova.seen) == 5
    monkeypatch.setattr(nova, "secret", "another")
    assert site.read(port, META)[0] == 502
    assert "Check [metadata] shared_secret" in caplog.text
    assert "s3cret" not in caplog.text
    monkeypatch.setattr(forwarding, "SECONDS", 0.2)
    nova.go_on.clear()
    assert site.read(port, "/slow")[0] in (502, 504)
    nova.go_on.set()


def test_a_slow_nova_holds_up_nothing_else(referred):
    nova, site = referred
    port, most = site.port(device_id="vm"), forwarding.MAX_AT_ONCE
    nova.go_on.clear()
    with ThreadPoolExecutor(most) as pool:
        waiting = [pool.submit(site.read, port, "/slow") for _ in range(most)]
        wait_for(lambda: len(nova.seen) == most)
        site.host.sync()
        site.port()
        assert site.read(port, META)[0] == 503
        assert not any(request.done() for request in waiting)
        nova.go_on.set()
    assert {request.result()[0] for request in waiting} == {200}


def test_novas_certificate_is_checked(tmp_path):
    assert quantum("cert", "create", "127.0.0.1", "--state-dir", tmp_path).returncode == 0
    nova, tls = Nova(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")
    nova.socket = tls.wrap_socket(nova.socket, server_side=True)
    config = f"[metadata]\nurl = {nova.url.replace('http', 'https')}\nshared_secret = {SECRET}\n"
    with nova, Cloud(tmp_path / "state", config) as cloud:
        site = Site(cloud)
        port = site.port(device_id="vm")
        assert site.read(port, META)[0] == 502
        cloud.config += f"ca_certificate = {tmp_path / 'server.crt'}"
        cloud.restart()
        assert site.meta(port) == {"uuid": "vm"}


def test_the_service_can_be_turned_off(tmp_path):
    with Cloud(tmp_path, "[metadata]\naddress = Off") as cloud:
        site = Site(cloud)
        assert site.read(site.port(), META)[0] == 404
        assert [network.metadata_address for network in watch(cloud, site.name).networks] == [""]
        assert site.post(user_data=encoded(DATA)).status == 400


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("address = metadata", "no IPv4 address"),
        ("address = fd00::1", "no IPv4 address"),
        ("address = 127.0.0.1", "unicast"),
        ("address = 224.0.0.1", "unicast"),
        ("url = nova:8775", "must look like"),
        ("url = http://nova:port", "must look like"),
        ("url = http://me:hunter2@nova", "must look like"),
        ("url = http://nova", "go together"),
        ("shared_secret = hunter2", "go together"),
        ("url = http://nova\nshared_secret = hunter2\naddress = off", "is off"),
        ("url = http://nova\nshared_secret = hunter2\nca_certificate = a.pem", "https"),
        ("url = https://nova\nshared_secret = hunter2\nca_certificate = a.pem", "cannot be loaded"),
    ],
)
def test_settings_that_cannot_work_stop_start_up(lines, words):
    with pytest.raises(ConfigError, match=f"line .*{words}") as refusal:
        Config(f"[metadata]\n{lines}").section("metadata", MetadataSettings)
    assert "hunter2" not in str(refusal.value)
