"""The fields by which users shape DHCP and DNS."""

import pytest


def option(name, value, version=4):
    return {"opt_name": name, "opt_value": value, "ip_version": version}


@pytest.fixture(scope="module")
def network(common):
    return common.network("10.0.0.0/16")


def refusal(common, path, body, method="POST"):
    answer = common.http(method, f"/v2.0/{path}", body)
    assert answer.error == (400, "HTTPBadRequest")
    return answer.message


def test_names_are_kept_in_lower_case_and_can_be_searched_for(common, network):
    port = common.port(network, name="My VM?\n", dns_name="Web-1")
    assert (port["name"], port["dns_name"]) == ("My VM?\n", "web-1")
    assert common.api.list("port", dns_name="web-1") == [port]
    assert common.api.update("port", port["id"], dns_name=None)["dns_name"] == ""
    named = common.network(dns_domain="Example.ORG.")
    assert named["dns_domain"] == "example.org."
    assert common.api.update("network", named["id"], dns_domain="")["dns_domain"] == ""


def test_a_port_shows_the_names_that_resolve_to_it(common):
    network = common.network("10.0.0.0/24")
    port, nameless = common.port(network, dns_name="web"), common.port(network)
    assigned = {"ip_address": "10.0.0.2", "hostname": "web", "fqdn": "web.internal."}
    assert port["dns_assignment"] == [assigned]
    assert nameless["dns_assignment"][0]["fqdn"] == "host-10-0-0-3.internal."
    common.api.update("network", network["id"], dns_domain="shop.test.")
    assert common.api.get("port", port["id"])["dns_assignment"][0]["fqdn"] == "web.shop.test."
    named = common.api.update("port", nameless["id"], dns_name="db")
    assert named["dns_assignment"][0]["fqdn"] == "db.shop.test."
    # Without this, the stock client reports no other error of a request that has a name.
    assert common.http("GET", "/v2.0/extensions/dns-integration").status == 200


def test_a_name_that_dns_cannot_hold_is_refused(common, network):
    for name in ["my vm", "a?", "_x", "a,b", "a" * 70, "é", "\u212a", "a\nb", "a\n", "-a", 5]:
        port = {"network_id": network["id"], "dns_name": name}
        assert "dns_name" in refusal(common, "ports", {"port": port})
        domain = f"{name}." if isinstance(name, str) else name
        assert "dns_domain" in refusal(common, "networks", {"network": {"dns_domain": domain}})
    port = {"network_id": network["id"], "dns_name": "web.example.org."}
    assert "without the network's domain" in refusal(common, "ports", {"port": port})
    assert "End it with a dot" in refusal(common, "networks", {"network": {"dns_domain": "a.b"}})


def test_an_update_changes_only_the_options_that_it_names(common, network):
    boot, server = option("bootfile-name", "pxelinux.0"), option("tftp-server", "10.0.0.9")
    names = option("dns-server", "fd10::53", 6)
    given = [{"opt_name": "bootfile-name", "opt_value": "pxelinux.0"}, server, option("mtu", None)]
    port = common.port(network, extra_dhcp_opts=given)
    assert port["extra_dhcp_opts"] == [boot, server]

    def update(options):
        changed = common.api.update("port", port["id"], extra_dhcp_opts=options)
        assert common.api.get("port", port["id"]) == changed
        return changed["extra_dhcp_opts"]

    assert update([]) == update(None) == [boot, server]
    assert update([names, option("67", "ipxe.efi")]) == [option("67", "ipxe.efi"), server, names]
    gone = [option("bootfile-name", None), option("dns-server", None)]
    assert update([*gone, option("router", "")]) == [server, names, option("router", "")]


def test_an_ipv6_boot_server_needs_a_file_and_no_other_url(common, network):
    boot = [option("server-ip-address", "fd10::66"), option("bootfile-name", "ipxe.efi")]
    port = common.port(network, extra_dhcp_opts=boot)
    assert port["extra_dhcp_opts"] == boot
    for change in (option("bootfile-name", None), option("bootfile-url", "tftp://a/b", 6)):
        body = {"port": {"extra_dhcp_opts": [change]}}
        assert "the URL alone" in refusal(common, f"ports/{port['id']}", body, "PUT")


def test_an_option_that_would_not_be_served_as_given_is_refused(common, network):
    port = common.port(network, extra_dhcp_opts=[option(f"{n}", "x") for n in range(200, 232)])
    for options, words in [
        ([option("bootfile", "x")], "bootfile-name"),
        ([option("tag:!ipxe,67", "x")], "cannot depend on dnsmasq's tags"),
        ([option("bootfile-url", "x")], "set ip_version to 6"),
        ([option("51", "60")], "not an IPv4 option"),
        ([option("router", "fd10::1", 6)], "not an IPv6 option"),
        ([option("router", "10.0.0.1", 5)], "4, 6"),
        ([option("bootfile-name", "a\nb")], "one line"),
        ([option("bootfile-name", "")], "null to remove"),
        ([option("bootfile-name", "x" * 256)], "255"),
        ([option("dns-server", "fd10::1")], "IPv4 addresses"),
        ([option("dns-server", "fe80::1%a,b", 6)], "IPv6 addresses"),
        ([option("dns-server", "0.0.0.0")], "IPv4 addresses"),
        ([option("mtu", "70000")], "68 to 65535"),
        ([option("mtu", 1400)], "not a valid string"),
        ([option("121", "10.1.0.0/16")], "pairs"),
        ([option("67", "a"), option("bootfile-name", "b")], "twice"),
        ([{"opt_name": "mtu"}], "Give opt_name and opt_value"),
        (["mtu"], "not a dictionary"),
        ([option("mtu", "1400")], "Keep to 32"),
    ]:
        body = {"port": {"extra_dhcp_opts": options}}
        assert words in refusal(common, f"ports/{port['id']}", body, "PUT")
    assert common.api.get("port", port["id"]) == port
