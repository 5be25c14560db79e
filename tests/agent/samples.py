"""Records for the tests that need no host."""

from quantum.model import Segment
from quantum.model.hoststate import HostNetwork, HostPort, HostUpdate


def uuid(number):
    return f"{number:08x}-{number:04x}-4000-8000-{number:012x}"


def network(number=1, *, up=True, kind="vlan", vlan=100, segment_id=None):
    segment = Segment(
        id=uuid(number) if segment_id is None else segment_id,
        network_type=kind,
        physical_network="physnet1",
        segmentation_id=vlan,
    )
    return HostNetwork(
        id=f"net{number}", network_id=f"net{number}", segment=segment, mtu=1400, admin_state_up=up
    )


def port(number, *, id=None, mac=None, network_id="net1", up=True):
    return HostPort(
        id=id or uuid(number),
        binding_id=f"binding{number}",
        network_id=network_id,
        segment_id=network_id,
        mac_address=mac or f"fa:16:3e:00:00:{number:02x}",
        admin_state_up=up,
    )


def update(*, complete=False, networks=(), ports=(), removed_ports=()):
    return HostUpdate(
        cursor="1",
        complete=complete,
        networks=tuple(networks),
        ports=tuple(ports),
        renewed=tuple(each.network_id for each in networks),
        peers=(),
        routers=(),
        removed_peers=(),
        removed_routers=(),
        removed_ports=tuple(removed_ports),
        releases=(),
    )
