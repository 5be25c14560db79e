"""The remote agent's decisions, where a hypervisor cannot be made to pose the question."""

from types import SimpleNamespace

from msgspec.structs import replace

from quantum.model import Segment
from quantum.model.hoststate import HostNetwork, HostPort, HostState
from quantum.vif import Nic
from quantum_agents.remote import reconciler
from quantum_agents.remote.cables import Cables
from quantum_agents.remote.plan import MAX_STRAYS, Cable, plan

MAC = "fa:16:3e:00:00:01"
SEGMENT = Segment(network_type="vlan", physical_network="physnet1", segmentation_id=100)
NETWORK = HostNetwork(id="n", network_id="n", segment=SEGMENT, mtu=1500, admin_state_up=True)
PORT = HostPort(
    id="p", binding_id="b", network_id="n", segment_id="n", mac_address=MAC, admin_state_up=True
)
NIC = Nic(
    instance="web", device="0", mac_address=MAC, live=True, physical_network="physnet1", vlan=100
)
IDLE = replace(NIC, live=False)


def decide(port=PORT, pulled=(), first_seen=None, unready=None, **nics):
    """The port is bound to `old`."""
    states = {"old": HostState(networks={"n": NETWORK}, ports={"p": port}), "new": HostState()}
    return plan(states, nics, unready=unready or {}, pulled=pulled, first_seen=first_seen or {})


def moves(**nics):
    return [stray.moved_from for stray in decide(**nics)["new"].strays]


def test_a_move_needs_the_nic_live_here_and_seen_to_be_gone_there():
    assert moves(old=[], new=[NIC]) == ["old"]
    assert moves(old=[IDLE], new=[IDLE]) == []
    assert moves(old=[IDLE], new=[NIC]) == [""]
    assert moves(new=[NIC]) == [""]
    assert moves(old=[], new=[replace(NIC, vlan=101)]) == [""]


def test_a_host_that_was_not_read_has_no_plan():
    assert decide(new=[]).keys() == {"new"}


def test_a_cable_is_kept_wherever_its_guest_goes():
    down = replace(PORT, admin_state_up=False)
    assert decide(down, old=[], new=[NIC])["new"].pull == [NIC]
    assert decide(down, old=[], new=[replace(NIC, vlan=101)])["new"].pull == []
    assert decide(pulled={Cable.of(NIC)}, old=[], new=[IDLE])["new"].put_back == [IDLE]
    assert decide(old=[], new=[IDLE])["new"].put_back == []


def test_two_live_nics_with_one_mac_are_named():
    (report,) = decide(old=[NIC, replace(NIC, instance="clone")])["old"].ports
    assert not report.wired
    assert "clone, web" in report.reason


def test_a_network_that_cannot_be_made_takes_down_no_live_nic():
    unready = {("old", "n"): "No room."}
    assert decide(unready=unready, old=[NIC])["old"].ports[0].wired
    (report,) = decide(unready=unready, old=[])["old"].ports
    assert (report.ready, report.reason) == (False, "No room.")


def test_the_likeliest_strays_are_the_ones_reported():
    crowd = [replace(NIC, mac_address=f"02:00:00:00:00:{n:02x}") for n in range(250)]
    ours = replace(NIC, mac_address="fa:16:3e:00:00:00")
    elsewhere = replace(NIC, mac_address="fa:16:3e:00:00:02", physical_network=None)
    found = decide(first_seen={Cable.of(crowd[-1]): 1}, old=[], new=[*crowd, elsewhere, ours, NIC])
    macs = [stray.mac_address for stray in found["new"].strays]
    assert macs[:3] == [MAC, ours.mac_address, crowd[-1].mac_address]
    assert len(macs) == MAX_STRAYS


def test_a_pulled_cable_is_forgotten_only_once_every_host_has_been_read(tmp_path, monkeypatch):
    monkeypatch.setattr(reconciler, "_FORGET_SECONDS", -1)
    cables = Cables(tmp_path)
    cables.save({Cable.of(NIC)})
    driver = SimpleNamespace(nics=lambda host: [], can_lock=False)
    agent = reconciler.Reconciler(driver, cables, lambda host, report: None)
    for host in ("old", "new"):
        agent.serve(host)
    for host in ("old", "new"):
        agent.step()
        assert cables.pulled
        agent.want(host, HostState(), complete=True)
    agent.step()
    assert not cables.pulled
