from tests.support.protocol import linux_host
from tests.support.servers import Cloud

PATH = "/v2.0/network-ip-availabilities"


def test_an_address_outside_the_pools_is_counted_apart(common):
    network = common.network("10.0.0.0/30", name="small")
    common.port(network, fixed_ips=[{"ip_address": "10.0.0.1"}]), common.port(network)
    counts = {
        "total_ips": 1,
        "used_ips": 2,
        "free_ips": 0,
        "ip_availability_details": {
            "total_ips_in_subnet": 2,
            "total_ips_in_allocation_pool": 1,
            "used_ips_in_subnet": 2,
            "used_ips_in_allocation_pool": 1,
        },
    }
    subnet = {"subnet_id": network["subnets"][0], "subnet_name": "", "segment_id": None}
    assert common.http("GET", f"{PATH}/{network['id']}").body["network_ip_availability"] == {
        "network_id": network["id"],
        "network_name": "small",
        "project_id": "admin",
        "tenant_id": "admin",
        "waiting_ports": 0,
        "subnet_ip_availability": [{**subnet, "cidr": "10.0.0.0/30", "ip_version": 4, **counts}],
        **counts,
    }
    assert common.http("GET", f"{PATH}/small").error == (404, "NetworkNotFound")


def test_filters_choose_what_is_listed_and_counted(common):
    both = common.network("10.0.0.0/24", "fd00:1::/48", name="both", project_id="blue")
    slaac = {"ipv6_address_mode": "slaac"}
    six = common.network("fd00:2::/64", subnet=slaac, name="six", project_id="blue")
    common.network(name="bare", project_id="blue")
    common.port(both), common.port(six)

    def listed(query):
        answer = common.http("GET", f"{PATH}?project_id=blue&{query}")
        found = answer.body["network_ip_availabilities"]
        return {n["network_name"]: (n["total_ips"], n["used_ips"], n["free_ips"]) for n in found}

    assert listed("ip_version=4") == {"both": (253, 1, 252)}
    assert listed("ip_version=6") == {
        "both": (2**80 - 1, 1, 2**80 - 2),
        "six": (2**64 - 1, 1, 2**64 - 2),
    }
    assert listed(f"network_id={both['id']}") == {"both": (2**80 + 252, 2, 2**80 + 250)}
    assert listed("network_name=bare") == {"bare": (0, 0, 0)}
    assert [*listed("limit=2&sort_key=network_name&sort_dir=desc")] == ["six", "both"]
    for bad in ("ip_version=5", "colour=red"):
        assert common.http("GET", f"{PATH}?{bad}").status == 400


def test_a_host_has_room_if_its_agent_makes_the_uplink(tmp_path):
    settings = "[flat_dhcp]\nflat_interface = eth1\nfixed_range = 10.0.0.0/24\n"
    with Cloud(tmp_path, f"[server]\nplugins = flat_dhcp\n{settings}") as cloud:
        linux_host(cloud, "linux"), cloud.host("esx")
        (network,) = cloud.api.list("network", shared=True)
        found = cloud.http("GET", f"/v2.0/networks/{network['id']}/hosts").body["hosts"]
    assert [each["host"] for each in found] == ["linux"]
