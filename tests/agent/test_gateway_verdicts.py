"""When a guest's port may be called ACTIVE. Real legs are wired too fast to show it."""

from unittest.mock import MagicMock, patch

import pytest

from quantum.model.hoststate import HostState
from quantum_agents.gateway import Gateways
from quantum_agents.service import Surroundings, delta
from tests.support.routing import Pretender, new_router, public


def installation(name, *_):
    made = MagicMock(
        number=0, fault=None, **{"damage.return_value": "", "apply.return_value": False}
    )
    made.space.name = name
    return made


@pytest.mark.parametrize("outcome", ["", "eth2 has no carrier", None], ids=str)
def test_a_guest_waits_for_its_routers_legs_but_not_for_ever(cloud, tmp_path, outcome):
    host, web = Pretender(cloud, "host1"), cloud.network("10.0.0.0/24")
    new_router(cloud.api, public(cloud), web)
    id, state = cloud.port(web, host.name)["id"], host.state
    guest, faults = state.ports[id], {}
    unused = dict.fromkeys(("client", "tell", "in_touch", "wake"), MagicMock())
    gateways = Gateways(Surroundings(host.name, tmp_path, leg_fault=faults.get, **unused))

    def settle():
        gateways.reconsidered.clear()
        gateways.legs_changed(faults)
        with patch("quantum_agents.gateway.service.Installation", installation):
            assert not all(gateways.step() for _ in range(20))

    gateways.want(state, delta(HostState(), state))
    inner, outer = sorted(gateways.legs, key=lambda name: not gateways.legs[name].pinned_mac)
    faults[inner] = ""
    settle()
    gateways.audit()
    assert gateways.verdict(guest) is None

    faults[outer] = outcome
    settle()
    if outcome is None:
        assert gateways.verdict(guest) is None
        gateways.audit()
    assert id in gateways.reconsidered
    assert gateways.verdict(guest) == ""
