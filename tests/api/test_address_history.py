"""Who held an address, and when."""

import json
import time

import pytest
from click.testing import CliRunner

from quantum.cli.main import main
from quantum.db.transaction import timestamp
from tests.support.routing import SINGLE, new_floating, new_router, public
from tests.support.servers import Cloud, addresses
from tests.support.statements import statements
from tests.support.waiting import wait_for

DAY = 86400


@pytest.fixture(scope="module")
def common(tmp_path_factory, new_store):
    config = new_store() + "keep_changes_seconds = 1\nkeep_history_days = 30\n"
    with Cloud(tmp_path_factory.mktemp("common"), config) as cloud:
        yield cloud


def tenures(client, address, **query):
    found = client.request("GET", f"/address-history/{address}", query=query, reply=dict)
    return found["address_history"]["tenures"]


def holders(client, address, *fields, **query):
    """The earliest first, each with whether it has ended."""
    found = reversed(tenures(client, address, **query))
    return [(*(each[name] for name in fields), each["until"] is not None) for each in found]


def at(*wanted):
    return {"fixed_ips": [{"ip_address": address} for address in wanted]}


def age(cloud, days, address):
    """Move all that has happened to an address into the past."""
    where, seconds = f"WHERE ip_address = '{address}'", days * DAY
    cloud.sql(f"UPDATE tenures SET since = since - {seconds}, until = until - {seconds} {where}")
    cloud.sql(f"UPDATE addresses SET since = since - {seconds} {where}")


def test_it_outlasts_the_port_the_network_and_the_change_log(common):
    api, network = common.api, common.network("10.1.0.0/24", "fd00:1::/64")
    first = common.port(network, name="a", device_id="vm-a", **at("10.1.0.9", "fd00:1::9"))
    api.delete("port", first["id"])
    second = common.port(network, name="b", **at("10.1.0.9"))
    assert holders(api, "10.1.0.9", "port_id") == [(first["id"], True), (second["id"], False)]
    api.delete("port", second["id"])
    api.delete("network", network["id"])
    wait_for(lambda: common.sql("SELECT count(*) FROM changes") == [(1,)], "the log's pruning")
    assert holders(api, "10.1.0.9", "port_name") == [("a", True), ("b", True)]
    (found,) = tenures(api, "FD00:1:0::0009")
    assert first["created_at"] == found.pop("since") <= found.pop("until") <= second["created_at"]
    assert found == {
        **{name: first[name] for name in ("network_id", "project_id", "mac_address")},
        **first["fixed_ips"][1],
        "port_id": first["id"],
        "port_name": "a",
        "device_id": "vm-a",
        "device_owner": "",
        "floatingip_id": None,
        "fixed_ip_address": None,
    }


def test_only_a_new_holder_or_a_lost_address_ends_a_tenure(common):
    api, network = common.api, common.network("10.2.0.0/24")
    port = common.port(network, device_id="one", **at("10.2.0.8", "10.2.0.9"))
    age(common, 1, "10.2.0.9")
    kept = tenures(api, "10.2.0.9")
    api.update("port", port["id"], description="x", **at("10.2.0.9", "10.2.0.10"))
    assert common.http("PUT", f"/v2.0/ports/{port['id']}", {"port": at("10.9.9.9")}).status == 400
    assert tenures(api, "10.2.0.9") == kept
    api.update("port", port["id"], device_id="two")
    assert holders(api, "10.2.0.8", "device_id") == [("one", True)]
    for address in ("10.2.0.9", "10.2.0.10"):
        assert holders(api, address, "device_id") == [("one", True), ("two", False)]
    later, earlier = tenures(api, "10.2.0.9")
    assert kept[0]["since"] == earlier["since"] < earlier["until"] == later["since"]


def test_a_floating_ip_names_each_guest_that_it_led_to(common):
    red, outside = common.client("red"), public(common)
    network = common.network("10.3.0.0/24", client=red)
    router = new_router(red, outside, network, **SINGLE)
    a, b = (red.create("port", network_id=network["id"], device_id=name) for name in "ab")
    floating = new_floating(red, outside)
    for port in (a, b):
        red.update("floatingip", floating["id"], port_id=port["id"])
    red.update("floatingip", floating["id"], description="no change of holder")
    red.update("port", b["id"], device_id="c")
    red.delete("port", b["id"])
    red.delete("floatingip", floating["id"])
    address, (first,), (second,) = floating["floating_ip_address"], addresses(a), addresses(b)
    assert holders(red, address, "device_id", "fixed_ip_address") == [
        (None, None, True),
        ("a", first, True),
        ("b", second, True),
        ("c", second, True),
        (None, None, True),
    ]
    owners = holders(common.api, address, "project_id", "floatingip_id")
    assert owners == [("red", floating["id"], True)] * 5

    source = router["external_gateway_info"]["external_fixed_ips"][0]["ip_address"]
    assert holders(red, source, "device_id") == [(router["id"], False)]
    red.update("router", router["id"], external_gateway_info=None)
    assert holders(red, source, "device_id") == [(router["id"], True)]
    last = new_floating(red, outside)
    common.api.delete("network", outside["id"])
    assert holders(red, last["floating_ip_address"], "floatingip_id") == [(last["id"], True)]


def test_a_member_sees_only_their_own(common):
    network = common.network("10.4.0.0/24", shared=True)
    for project in ("red", "blue"):
        common.api.delete("port", common.port(network, project_id=project, **at("10.4.0.9"))["id"])
    common.port(network, project_id="green", **at("10.4.0.9"))
    everyone = [("red", True), ("blue", True), ("green", False)]
    assert holders(common.api, "10.4.0.9", "project_id") == everyone
    for own in everyone:
        assert holders(common.client(own[0], role="reader"), "10.4.0.9", "project_id") == [own]
    path = "/v2.0/address-history/10.4.0.9?limit=1"
    assert not common.http("GET", path, token=common.token("red")).body["address_history"]["more"]
    for role in ("agent", "compute"):
        assert common.http("GET", path, token=common.token(role=role, hosts=["h"])).status == 403


def test_it_is_searched_by_time_and_forgotten_when_due(common):
    api, network = common.api, common.network("10.5.0.0/24")
    for name in ("old", "recent", "present"):
        port = common.port(network, name=name, **at("10.5.0.9"))
        age(common, 10, "10.5.0.9")
        if name != "present":
            api.delete("port", port["id"])
    for days, expected in {35: [], 25: ["old"], 15: ["recent"], 5: ["present"]}.items():
        found = tenures(api, "10.5.0.9", at=timestamp(time.time() - days * DAY))
        assert [each["port_name"] for each in found] == expected
    on_that_day = tenures(api, "10.5.0.9", at=tenures(api, "10.5.0.9")[0]["since"][:10])
    assert "present" in [each["port_name"] for each in on_that_day]
    assert tenures(api, "10.5.0.9", network_id=common.network()["id"]) == []
    age(common, 15, "10.5.0.9")
    assert holders(api, "10.5.0.9", "port_name") == [("recent", True), ("present", False)]
    stored = "SELECT port_name FROM tenures WHERE ip_address = '10.5.0.9'"
    wait_for(lambda: common.sql(stored) == [("recent",)], "the oldest to be removed")


def test_making_a_port_writes_no_history(common):
    network = common.network("10.6.0.0/24")
    with statements() as run:
        common.port(network)
    assert sum("INTO addresses" in each for each in run) == 1
    assert not [each for each in run if "INTO tenures" in each or "UPDATE addresses" in each]


def test_the_command(common):
    def run(*words, status=0):
        result = CliRunner().invoke(main, ["history", *words, f"--state-dir={common.folder}"])
        assert result.exit_code == status, result.output
        return result.output

    network = common.network("10.7.0.0/24", name="seven")
    common.api.delete("port", common.port(network, name="[red]a\x1b[2J", **at("10.7.0.9"))["id"])
    port = common.port(network, name="b", **at("10.7.0.9"))
    _, present, past = run("10.7.0.9", "--network=seven").splitlines()
    place = ["now", "admin", network["id"], "fixed"]
    assert present.split() == [
        port["created_at"],
        *place,
        port["id"],
        "b",
        port["mac_address"],
        "-",
    ]
    assert "[red]a [2J" in past
    assert "There are earlier ones" in run("10.7.0.9", "--limit=1", f"--network={network['id']}")
    assert json.loads(run("10.7.0.9", "--json"))["tenures"] == tenures(common.api, "10.7.0.9")
    assert "kept for 30 days" in run("10.7.0.9", "--at=0001-01-01")
    assert "not a valid IP address" in run("10.7.0", status=1)
    assert "no prefix length" in run("10.7.0.9/24", status=2)
    assert "not a time" in run("10.7.0.9", "--at=yesterday", status=1)
    for query in ("when=1", "limit=0", "limit=10001", "limit=1&limit=2", "network_id=x"):
        assert common.http("GET", f"/v2.0/address-history/10.7.0.9?{query}").status == 400
