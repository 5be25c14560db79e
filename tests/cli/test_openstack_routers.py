"""The stock openstacksdk, on routers and floating IPs."""

import openstack
import pytest

from tests.support.routing import HA, Pretender, public
from tests.support.servers import Cloud


@pytest.mark.filterwarnings("ignore::openstack.warnings.RemovedInSDK60Warning")
def test_the_sdk(tmp_path):
    with Cloud(tmp_path) as cloud:
        hosts = [Pretender(cloud, f"net{n}", network_host=True) for n in (1, 2)]
        outside, web = public(cloud), cloud.network("10.0.0.0/24")
        port, (subnet_id,) = cloud.port(web), web["subnets"]
        auth = {"endpoint": cloud.api.url, "token": cloud.admin_token}
        unconfigured = {"load_yaml_config": False, "load_envvars": False}
        sdk = openstack.connect(auth_type="admin_token", auth=auth, **unconfigured).network

        gateway = {"network_id": outside["id"]}
        router = sdk.create_router(name="r", external_gateway_info=gateway, **HA)
        sdk.add_interface_to_router(router, subnet=subnet_id)
        sdk.set_tags(router, ["a"])
        body = {"router": {"routes": [{"destination": "10.9.0.0/16", "nexthop": "10.0.0.9"}]}}
        sdk.add_extra_routes_to_router(router, body)
        found = sdk.find_router("r")
        assert (found.is_ha, found.tags, found.routes) == (True, ["a"], body["router"]["routes"])

        floating = sdk.create_ip(floating_network_id=outside["id"])
        sdk.update_ip(floating, port_id=port["id"])
        hosts[0].says(), hosts[1].says("standby")
        found = sdk.find_ip(floating.floating_ip_address)
        assert (found.status, found.port_details["mac_address"]) == ("ACTIVE", port["mac_address"])
        hosts.append(Pretender(cloud, "net3", network_host=True))
        sdk.add_router_to_agent(hosts[2].agent_id, router)
        states = {agent.host: agent.ha_state for agent in sdk.routers_hosting_l3_agents(router)}
        assert states == {"net1": "active", "net3": "unknown"}
        sdk.remove_router_from_agent(hosts[2].agent_id, router)
        assert [each.id for each in sdk.agent_hosted_routers(hosts[1].agent_id)] == [router.id]

        sdk.update_ip(floating, port_id=None)
        assert sdk.find_available_ip().id == floating.id
        sdk.delete_ip(floating)
        sdk.remove_extra_routes_from_router(router, body)
        sdk.remove_interface_from_router(router, subnet=subnet_id)
        sdk.delete_router(router)
        assert [*sdk.routers(), *sdk.ips()] == []
