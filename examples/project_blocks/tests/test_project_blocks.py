import pytest

from quantum.errors import Conflict, Forbidden, NoNetworkAvailable, NotFound
from quantum.testing import PluginContract


def assign(client, project, first, last):
    body = {"vlan_block": {"first": first, "last": last}}
    return client.request("PUT", f"/vlan-blocks/{project}", body, reply=dict)


class TestProjectBlocks(PluginContract):
    name = "project_blocks"
    settings = "physical_network = trunk"
    physical_networks = ("trunk",)

    def prepare(self, sandbox):
        assign(sandbox.api, "admin", 100, 104)

    def test_a_project_gets_ids_from_its_own_block_alone(self, sandbox):
        blue = sandbox.client("blue")
        with pytest.raises(NoNetworkAvailable, match="no VLAN block"):
            blue.create("network")
        assign(sandbox.api, "blue", 200, 200)
        network = blue.create("network")
        assert sandbox.api.get("network", network["id"])["provider:segmentation_id"] == 200
        with pytest.raises(NoNetworkAvailable, match="full"):
            blue.create("network")

    def test_a_refused_block_leaves_the_old_one(self, sandbox):
        kept = assign(sandbox.api, "blue", 200, 209)
        with pytest.raises(Conflict, match="admin has 100-104"):
            assign(sandbox.api, "blue", 104, 110)
        assert sandbox.client("blue").request("GET", "/vlan-blocks/blue", reply=dict) == kept

    def test_a_member_neither_sets_a_block_nor_sees_anothers(self, sandbox):
        blue = sandbox.client("blue")
        with pytest.raises(Forbidden):
            assign(blue, "blue", 200, 209)
        with pytest.raises(NotFound):
            blue.request("GET", "/vlan-blocks/admin", reply=dict)
