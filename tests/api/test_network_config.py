"""Injected network config: who gets it, and what the real parsers make of it."""

import json
from urllib.parse import urlencode

import pytest
import yaml

from tests.support.guest_tools import GuestTools
from tests.support.servers import Cloud, addresses, quantum


def ask(cloud, token=None, **query):
    return cloud.http("GET", f"/v2.0/network-config?{urlencode(query, doseq=True)}", token=token)


def content(cloud, format, **query):
    answer = ask(cloud, format=format, **query)
    assert answer.status == 200, answer.body
    return answer.body["network_config"]["content"]


def subnet(cloud, network, cidr, **fields):
    version = 6 if ":" in cidr else 4
    fields |= {"network_id": network["id"], "cidr": cidr, "ip_version": version}
    return cloud.api.create("subnet", fields)["id"]


def routes(lines):
    """Of a networkd file: each destination's next hop, metric, and on-link flag."""
    found = {}
    for section in "\n".join(lines).split("[Route]")[1:]:
        keys = dict(line.split("=") for line in section.split("\n[")[0].split())
        near = keys.get("GatewayOnLink") or keys.get("GatewayOnlink")
        found[keys["Destination"]] = keys.get("Gateway"), keys.get("Metric"), bool(near)
    return found


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    """A server with the instance `vm`, whose NICs have everything between them."""
    config = "[metadata]\naddress = 198.19.255.254"
    with Cloud(tmp_path_factory.mktemp("guest"), config) as cloud:
        fixed = cloud.network(mtu=1400)
        four = subnet(
            cloud,
            fixed,
            "10.1.0.0/24",
            enable_dhcp=False,
            dns_nameservers=["10.1.0.53"],
            host_routes=[
                {"destination": "10.8.0.0/16", "nexthop": "10.1.0.9"},
                {"destination": "10.7.0.0/16", "nexthop": "0.0.0.0"},
            ],
        )
        six = subnet(cloud, fixed, "fd00:1::/64", enable_dhcp=False, gateway_ip="fe80::1")
        wishes = [(four, "10.1.0.5"), (four, "10.1.0.6"), (six, "fd00:1::5")]
        wanted = [{"subnet_id": id, "ip_address": address} for id, address in wishes]
        odd = "x\n    up touch /owned # {a: [b"
        cloud.port(fixed, device_id="vm", fixed_ips=wanted, name=odd, description=odd)

        outside = {"enable_dhcp": False, "gateway_ip": "10.9.9.1"}
        far = cloud.network("10.2.0.0/24", subnet=outside, name=odd)
        cloud.port(far, device_id="vm", preferred_gateway=True)

        for number, mode in enumerate(["slaac", "dhcpv6-stateless", "dhcpv6-stateful"], 3):
            leased = cloud.network(f"10.{number}.0.0/24", mtu=1450)
            subnet(cloud, leased, f"fd00:{number}::/64", ipv6_ra_mode=mode, ipv6_address_mode=mode)
            cloud.port(leased, device_id="vm")
        cloud.port(cloud.network(), device_id="vm")
        yield cloud


def test_ifupdown_takes_the_interfaces_file(guest, tmp_path):
    text = content(guest, "interfaces", instance="vm")
    commands = GuestTools(tmp_path).ifup(text, "--no-act")
    for words in [
        "ip link set dev eth0 mtu 1400",
        "ip addr add 10.1.0.5/255.255.255.0",
        "ip addr add 10.1.0.6/255.255.255.0",
        "ip -6 addr add fd00:1::5/64",
        "default via 10.1.0.1 metric 200 dev eth0",
        "default via fe80::1 metric 200 dev eth0",
        "10.8.0.0/16 via 10.1.0.9 dev eth0 metric 200",
        "10.7.0.0/16 dev eth0 metric 200",
        "default via 10.9.9.1 metric 50 dev eth1 onlink",
        "ip link set dev eth2 mtu 1450",
        "net.ipv6.conf.eth2.autoconf=1",
        "ip link set dev eth5 up",
    ]:
        assert any(words in command for command in commands), (words, commands)
    assert sum("default via 10.1.0.1" in command for command in commands) == 1
    assert "iface eth2 inet dhcp\n    metric 300\n" in text
    assert "iface eth3 inet6 auto\n    dhcp 1\n" in text
    assert "iface eth4 inet6 dhcp\n" in text
    assert "dns-nameservers 10.1.0.53\n    dns-search internal\n" in text


def test_netplan_takes_its_file(guest, tmp_path):
    files = GuestTools(tmp_path).netplan(content(guest, "netplan", instance="vm"))
    assert {
        *("MTUBytes=1400", "Address=10.1.0.5/24", "Address=10.1.0.6/24", "Address=fd00:1::5/64"),
        *("DNS=10.1.0.53", "Domains=internal", "IPv6AcceptRA=no"),
    } < {*files["eth0"]}
    assert routes(files["eth0"]) == {
        "0.0.0.0/0": ("10.1.0.1", "200", False),
        "10.8.0.0/16": ("10.1.0.9", "200", False),
        "10.7.0.0/16": (None, "200", False),
        "::/0": ("fe80::1", "200", False),
    }
    assert routes(files["eth1"]) == {"0.0.0.0/0": ("10.9.9.1", "50", True)}
    assert {"DHCP=ipv4", "RouteMetric=300", "IPv6AcceptRA=yes"} < {*files["eth2"]}
    assert routes(files["eth2"])["::/0"][1] == "300"
    assert {"DHCP=yes", "RouteMetric=500"} < {*files["eth4"]}
    assert not any(line.startswith(("Address", "DHCP")) for line in files["eth5"])


@pytest.mark.parametrize(
    ("format", "action"), [("cloud-init", "config"), ("network-data", "network-data")]
)
def test_cloud_init_takes_its_own_format_and_openstacks(guest, tmp_path, format, action):
    tools = GuestTools(tmp_path)

    def applied(**query):
        return tools.netplan(tools.cloud_init(action, content(guest, format, **query)))

    files = applied(instance="vm", static=True)
    assert {
        *("MTUBytes=1400", "Address=10.1.0.5/24", "Address=10.1.0.6/24", "Address=fd00:1::5/64"),
        *("DNS=10.1.0.53", "Domains=internal"),
    } < {*files["eth0"]}
    first, second = routes(files["eth0"]), routes(files["eth1"])
    assert first["0.0.0.0/0"][:2] == ("10.1.0.1", "200")
    assert first["10.8.0.0/16"][:2] == ("10.1.0.9", "200")
    assert first["::/0"][:2] == ("fe80::1", "200")
    assert list(second) == ["10.9.9.1/32", "0.0.0.0/0"]
    assert second["0.0.0.0/0"][:2] == ("10.9.9.1", "50")

    files = applied(instance="vm")
    assert "DHCP=yes" in files["eth4"]
    assert ("RouteMetric=500" in files["eth4"]) == (format == "cloud-init")
    assert not any(line.startswith("Address") for line in files["eth2"])
    ids = ask(guest, instance="vm").body["network_config"]["port_ids"]
    assert "DHCP=yes" in applied(port_id=ids[4])["eth0"]


def test_static_writes_out_what_dhcp_and_slaac_would_give(guest):
    port = guest.api.list("port", device_id="vm", fixed_ips="ip_address_substr=10.3.")[0]
    text = content(guest, "netplan", port_id=port["id"], static=True)
    (nic,) = yaml.safe_load(text)["network"]["ethernets"].values()
    assert nic["addresses"] == [f"{addresses(port)[0]}/24", f"{addresses(port)[1]}/64"]
    assert (nic["dhcp4"], nic["dhcp6"], nic["accept-ra"]) == (False, False, False)
    assert nic["routes"][0] == {"to": "0.0.0.0/0", "via": "10.3.0.1"}
    assert nic["match"] == {"macaddress": port["mac_address"]}


def test_a_static_guest_is_told_of_the_hosts_name_server_and_metadata(guest):
    host = {"name": "linux", "hypervisor": "x", "switch": "x", "vif_type": "tap"}
    host |= {"uplinks": {"physnet1": "eth1"}, "runs_services": True}
    guest.http("PUT", "/v2.0/hosts/linux", host)
    port = guest.port(guest.network("10.0.0.0/24"), "linux")
    (server,) = addresses(*guest.api.list("port", device_id=port["network_id"]))
    text = content(guest, "interfaces", port_id=port["id"], static=True)
    assert f"198.19.255.254/32 via {server} dev eth0\n" in text
    assert f"dns-nameservers {server}\n" in text


def test_no_name_reaches_a_file(guest):
    for format in ("interfaces", "netplan", "cloud-init", "network-data"):
        assert "owned" not in content(guest, format, instance="vm")


def test_the_command_takes_an_instance_or_ports(guest):
    def run(*arguments):
        return quantum("port", "config", *arguments, "--state-dir", guest.folder)

    assert run("vm").stdout == content(guest, "interfaces", instance="vm")
    ids = ask(guest, instance="vm").body["network_config"]["port_ids"]
    links = json.loads(run(ids[1], ids[0], "--format", "network-data").stdout)["links"]
    assert [link["vif_id"] for link in links] == [ids[1], ids[0]]
    assert "No port has the name or id 'vn'" in run("vn").stderr


def test_the_first_nic_has_the_best_route_unless_another_is_preferred(common):
    network = common.network("10.0.0.0/24", subnet={"enable_dhcp": False})
    body = {"ports": [{"network_id": network["id"], "device_id": "four"}] * 4}
    ports = common.http("POST", "/v2.0/ports", body).body["ports"]

    def metrics():
        networks = json.loads(content(common, "network-data", instance="four"))["networks"]
        assert [each["ip_address"] for each in networks] == [addresses(p)[0] for p in ports]
        return [each["routes"][0]["metric"] for each in networks]

    assert metrics() == [50, 200, 300, 400]
    common.api.update("port", ports[2]["id"], preferred_gateway=True)
    assert metrics() == [200, 300, 50, 400]


def test_dhcp_gives_one_address_and_the_others_are_written_out(common):
    network = common.network("10.0.0.0/24")
    port = common.port(network, fixed_ips=[{"subnet_id": network["subnets"][0]}] * 2)
    text = content(common, "netplan", port_id=port["id"])
    nic = yaml.safe_load(text)["network"]["ethernets"]["eth0"]
    assert (nic["dhcp4"], nic["addresses"]) == (True, [f"{addresses(port)[1]}/24"])
    assert "routes" not in nic


def test_a_deferred_port_asks_dhcp_or_must_be_bound_first(common):
    common.host("late")
    leased = common.port(common.network("10.0.0.0/24"), ip_allocation="deferred")
    assert "inet dhcp" in content(common, "interfaces", port_id=leased["id"])
    assert ask(common, port_id=leased["id"], static=True).status == 409

    network = common.network("10.0.0.0/24", subnet={"enable_dhcp": False})
    port = common.port(network, ip_allocation="deferred")
    assert "binding:host_id" in ask(common, port_id=port["id"]).message
    port = common.api.update("port", port["id"], {"binding:host_id": "late"})
    assert f"address {addresses(port)[0]}/24" in content(common, "interfaces", port_id=port["id"])


def test_a_project_gets_its_own_ports_and_no_others(common):
    network = common.network("10.0.0.0/24", shared=True)
    red, blue = common.token("red"), common.token("blue")
    reds = common.port(network, project_id="red", device_id="web")["id"]
    blues = common.client("blue").create("port", network_id=network["id"], device_id="web")["id"]

    def port_ids(token, **query):
        return ask(common, token, **query).body["network_config"]["port_ids"]

    assert port_ids(red, instance="web") == port_ids(None, instance="web") == [reds]
    assert port_ids(blue, instance="web") == [blues]
    assert port_ids(None, instance="web", project_id="blue") == [blues]
    assert ask(common, blue, instance="web", project_id="red").error == (404, "InstanceNotFound")
    assert ask(common, blue, port_id=[blues, reds]).error == (404, "PortNotFound")
    assert ask(common, blue, instance="web", host="host1").status == 403
    assert ask(common, common.token(role="agent", hosts=["host1"]), instance="web").status == 403
    assert ask(common, "", instance="web").status == 401

    common.port(network, project_id="green", device_id="web")
    assert "Several projects" in ask(common, instance="web").message


def test_guests_on_two_hosts_may_share_a_name(common):
    network = common.network("10.0.0.0/24")
    _, second = (common.port(network, host, device_id="twin") for host in ("one", "two"))
    assert "Several hosts" in ask(common, instance="twin").message
    found = ask(common, instance="twin", host="two").body["network_config"]
    assert found["port_ids"] == [second["id"]]


def test_bad_queries_are_refused(common):
    id = common.port(common.network())["id"]
    for query, words in [
        ({}, "Name an instance"),
        ({"instance": ""}, "empty"),
        ({"instance": "vm", "port_id": id}, "Name an instance"),
        ({"port_id": "web"}, "not a valid UUID"),
        ({"port_id": [id, id]}, "duplicate"),
        ({"port_id": [id] * 65}, "at most 64"),
        ({"port_id": id, "format": "yaml"}, "netplan"),
        ({"port_id": id, "static": "perhaps"}, "boolean"),
        ({"port_id": id, "formats": "netplan"}, "Did you mean 'format'"),
    ]:
        answer = ask(common, **query)
        assert (answer.status, words in answer.message) == (400, True), answer.body
