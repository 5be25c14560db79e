"""One network, with a segment and subnets for each cluster of hosts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from quantum import model
from quantum.errors import InvalidInput, NoNetworkAvailable
from quantum.model import Network, Segment
from quantum.plugin import Extension, IdRange, Plugin, SegmentRequest, Transaction
from quantum_plugins.basic_vlan import HIGHEST_VLAN, LOWEST_VLAN, BasicVlan, VlanRange, as_id_ranges
from quantum_plugins.cluster import members

_HIGHEST_VNI = 2**24 - 1
_VXLAN_HEADERS = 50


class Cluster(Plugin):
    """A segment serves the cluster that it is named for. One with no name serves the other hosts.

    It claims no `network_types`, so it takes no request from a plugin that is enabled beside it.
    """

    class Settings(model.Settings, frozen=True):
        vlan_ranges: tuple[VlanRange, ...] = BasicVlan.Settings().vlan_ranges
        mtu: int = 1500

        def __post_init__(self) -> None:
            BasicVlan.Settings(vlan_ranges=self.vlan_ranges, mtu=self.mtu)  # It has the same rules.

    settings: Settings
    routed = True
    migrations = Path(__file__).with_name("migrations")

    def id_ranges(self) -> Sequence[IdRange]:
        return as_id_ranges(self.settings.vlan_ranges)

    def default_mtu(self) -> int:
        return self.settings.mtu

    def max_mtu(self, segment: Segment) -> int | None:
        return self.settings.mtu - _VXLAN_HEADERS if segment.network_type == "vxlan" else None

    def allocate(
        self, tx: Transaction, network: Network, wanted: SegmentRequest
    ) -> Sequence[Segment]:
        match wanted.network_type:
            case None | "vlan":
                return [self._vlan(tx, wanted.physical_network, wanted.segmentation_id)]
            case "vxlan":
                return [self._vxlan(tx, wanted.segmentation_id)]
            case "flat" if wanted.physical_network:
                return [Segment(network_type="flat", physical_network=wanted.physical_network)]
            case "flat":
                raise InvalidInput.because("a flat segment needs a physical_network. Name one")
        raise InvalidInput.because(
            f"network_type {wanted.network_type!r} not supported by the cluster plugin. "
            "Use vlan, flat or vxlan"
        )

    def segments_for(
        self, tx: Transaction, network: Network, hosts: Sequence[str]
    ) -> Mapping[str, Sequence[Segment]]:
        named = defaultdict(list)
        for segment in network.segments:
            named[segment.name].append(segment)
        clusters = members.clusters_of(tx, hosts)
        return {host: named.get(clusters.get(host, "")) or named[""] for host in hosts}

    def extensions(self) -> Sequence[Extension]:
        return [Extension("clusters", "Clusters", "Puts hosts in clusters.", routes=members.ROUTES)]

    def _vlan(self, tx: Transaction, physical: str | None, vlan: int | None) -> Segment:
        """Each cluster may have a physical network of its own, so an admin may name any."""
        ranges = [r for r in self.settings.vlan_ranges if physical in (None, r.physical_network)]
        if vlan is not None:
            names = {physical} if physical else {each.physical_network for each in ranges}
            if not LOWEST_VLAN <= vlan <= HIGHEST_VLAN:
                raise InvalidInput.because("segmentation_id out of range (1 through 4094)")
            if len(names) > 1:
                raise InvalidInput.because("segmentation_id needs a physical_network. Name one")
            return Segment(network_type="vlan", physical_network=names.pop(), segmentation_id=vlan)
        if not ranges:
            raise InvalidInput.because(
                f"physical_network {physical!r} is not in [cluster] vlan_ranges. Add it there, or "
                "choose a segmentation_id"
            )
        for name, ids in ranges:
            if ids and (free := tx.lowest_free_id("vlan", name, ids[0], ids[-1])):
                return Segment(network_type="vlan", physical_network=name, segmentation_id=free)
        raise NoNetworkAvailable(
            "No VLAN id is free. Delete a network or a segment, or have the operator widen "
            "[cluster] vlan_ranges."
        )

    def _vxlan(self, tx: Transaction, vni: int | None) -> Segment:
        if vni is None:
            vni = tx.lowest_free_id("vxlan", None, 1, _HIGHEST_VNI)
        if vni is None or not 1 <= vni <= _HIGHEST_VNI:
            raise InvalidInput.because(f"segmentation_id out of range (1 through {_HIGHEST_VNI})")
        return Segment(network_type="vxlan", segmentation_id=vni)
