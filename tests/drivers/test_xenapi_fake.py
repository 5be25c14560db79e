"""The driver's tests are worth only as much as the fake pool is strict."""

import ssl
import xmlrpc.client

import pytest
import XenAPI

from tests.support.xen_wire import PASSWORD, USERNAME
from tests.support.xen_xapi import NULL


def connect(xen, host="xen1"):
    context = ssl.create_default_context(cafile=xen.ca_certificate)
    return XenAPI.Session(xen.url(host), xmlrpc.client.SafeTransport(context=context))


@pytest.fixture
def api(xen):
    session = connect(xen)
    session.login_with_password(USERNAME, PASSWORD)
    return session.xenapi


def refusal(call, *arguments):
    with pytest.raises(XenAPI.Failure) as raised:
        call(*arguments)
    return raised.value.details[0]


def test_it_refuses_malformed_calls(xen, api):
    network, (trunk, _) = xen.add_network("new"), xen.xapi.where("PIF", device="eth1")
    assert refusal(api.VLAN.make) == "MESSAGE_METHOD_UNKNOWN"
    assert refusal(api.VLAN.create, trunk, "5") == "MESSAGE_PARAMETER_COUNT_MISMATCH"
    assert refusal(api.VLAN.create, trunk, 5, network) == "FIELD_TYPE_ERROR"
    assert refusal(api.VLAN.create, trunk, network, "5") == "FIELD_TYPE_ERROR"
    assert refusal(api.VLAN.create, network, "5", network) == "HANDLE_INVALID"
    assert refusal(api.VLAN.destroy, NULL) == "HANDLE_INVALID"
    assert refusal(api.network.create, {}) == "FIELD_TYPE_ERROR"
    for wrong in ({"mtu": "1500"}, {"MTU": 1500}, {"other_config": {"a": True}}):
        assert refusal(api.network.create, {"other_config": {}} | wrong) == "FIELD_TYPE_ERROR"


def test_it_refuses_impossible_vlans(xen, api):
    used, new = xen.add_network("used", 5), xen.add_network("new")
    trunk, vlan, slave = (
        xen.xapi.where("PIF", device=device, VLAN=tag)[0]
        for device, tag in [("eth1", "-1"), ("eth1", "5"), ("eth2", "-1")]
    )
    assert refusal(api.VLAN.create, trunk, "5", new) == "PIF_VLAN_EXISTS"
    assert refusal(api.VLAN.create, trunk, "6", used) == "NETWORK_ALREADY_CONNECTED"
    assert refusal(api.VLAN.create, trunk, "4095", new) == "VLAN_TAG_INVALID"
    assert refusal(api.VLAN.create, vlan, "6", new) == "PIF_IS_VLAN"
    assert refusal(api.VLAN.create, slave, "6", new) == "CANNOT_ADD_VLAN_TO_BOND_SLAVE"
    assert refusal(api.network.destroy, used) == "NETWORK_CONTAINS_PIF"
    xen.add_guest("web").add_mac("02:00:00:00:00:01", 5)
    assert refusal(api.network.destroy, used) == "NETWORK_CONTAINS_VIF"
    assert refusal(api.VLAN.destroy, api.PIF.get_record(vlan)["VLAN_master_of"]) == "VIF_IN_USE"


def test_it_minds_power_states(xen, api):
    web, network = xen.add_guest("web"), xen.add_network("private")
    vif = api.VIF.get_by_uuid(web.add_mac("02:00:00:00:00:01", network=network)["uuid"])
    assert refusal(api.VIF.plug, vif) == "DEVICE_ALREADY_ATTACHED"
    assert refusal(api.VIF.destroy, vif) == "OPERATION_NOT_ALLOWED"
    for state in ("Paused", "Suspended", "Halted"):
        web.set_state(state)
        assert {refusal(api.VIF.plug, vif), refusal(api.VIF.unplug, vif)} == {"VM_BAD_POWER_STATE"}
    api.network.destroy(network)
    assert web.macs() == []


def test_it_minds_who_calls_and_where(xen):
    master, slave = connect(xen), connect(xen, "xen2")
    assert refusal(master.login_with_password, USERNAME, "x") == "SESSION_AUTHENTICATION_FAILED"
    assert refusal(slave.login_with_password, USERNAME, PASSWORD) == "HOST_IS_SLAVE"
    master.login_with_password(USERNAME, PASSWORD)
    session = master.handle
    assert slave.VM.get_all_records(session)["ErrorDescription"] == ["HOST_IS_SLAVE", "127.0.0.1"]
    master.logout()
    assert master.VM.get_all_records(session)["ErrorDescription"] == ["SESSION_INVALID", session]
