"""An admin sees who serves a network's DHCP, and moves its network host."""

from tests.support.routing import Pretender


def test_the_lists_and_moves_match_what_hosts_are_told(cloud):
    def serving(network):
        found = cloud.http("GET", f"/v2.0/networks/{network['id']}/dhcp-agents").body["agents"]
        return [agent["host"] for agent in found]

    def path(host):
        return f"/v2.0/agents/{host.agent_id}/dhcp-networks"

    def is_told(host):
        return any(
            p.role == "dhcp" and p.network_id == web["id"] for p in host.state.ports.values()
        )

    plain, one = Pretender(cloud, "host1"), Pretender(cloud, "net1", network_host=True)
    web = cloud.network("10.0.0.0/24")
    central = cloud.network("10.0.0.0/24", subnet={"distributed": False})
    without = cloud.network("10.0.0.0/24", subnet={"enable_dhcp": False})
    for network in (web, central, without):
        cloud.port(network, "host1")
    assert [*map(serving, (web, central, without))] == [["host1", "net1"], ["net1"], []]
    assert cloud.http("GET", f"{path(plain)}?fields=id").body == {"networks": [{"id": web["id"]}]}

    naming, off = {"network_id": web["id"]}, f"/{web['id']}"
    assert cloud.http("DELETE", path(one) + off).error == (409, "HostUnavailable")
    assert cloud.http("DELETE", path(plain) + off).error == (409, "NetworkNotHostedByDhcpAgent")
    assert cloud.http("POST", path(plain), naming).error == (409, "HostUnavailable")
    assert cloud.http("POST", path(one), {"network_id": without["id"]}).status == 409

    two = Pretender(cloud, "net2", network_host=True)
    for _ in range(2):
        assert cloud.http("POST", path(two), naming).status == 201
        assert (serving(web), is_told(one), is_told(two)) == (["host1", "net2"], False, True)
    assert cloud.http("DELETE", path(two) + off).status == 204
    assert (serving(web), is_told(one), is_told(two)) == (["host1", "net1"], True, False)

    member = cloud.token("admin")
    for call in (
        ("GET", f"/v2.0/networks/{web['id']}/dhcp-agents"),
        ("GET", path(one)),
        ("POST", path(two), naming),
        ("DELETE", path(one) + off),
    ):
        assert cloud.http(*call, token=member).status == 403
