"""Gives each network a VXLAN id of its own, for hosts that have no trunk between them."""

from collections.abc import Sequence
from ipaddress import ip_address
from itertools import pairwise
from typing import NamedTuple, Self

from quantum import model
from quantum.errors import BindingFailed, InvalidInput, NoNetworkAvailable
from quantum.model import Binding, Host, Network, Port, Segment
from quantum.plugin import IdRange, Plugin, SegmentRequest, Transaction

LOWEST_VNI, HIGHEST_VNI = 1, 2**24 - 1
_OVERHEAD = {4: 50, 6: 70}  # The guest's Ethernet header, VXLAN, UDP and the outer IP header.


class VniRange(NamedTuple):
    low: int
    high: int

    @classmethod
    def parse(cls, text: str) -> Self:
        bounds = [part.strip() for part in text.split(":")]
        if len(bounds) != 2 or not all(map(str.isdecimal, bounds)):
            raise ValueError(f"{text!r} must be written like 1000:1999")
        low, high = map(int, bounds)
        if not LOWEST_VNI <= low <= high <= HIGHEST_VNI:
            raise ValueError(
                f"{text!r} must give the lower id first, and both within 1 to {HIGHEST_VNI}"
            )
        return cls(low, high)

    def __str__(self) -> str:
        return f"{self.low}:{self.high}"


class Vxlan(Plugin):
    """A VXLAN id for each network, carried in tunnels between the hosts that have its ports."""

    class Settings(model.Settings, frozen=True):
        vni_ranges: tuple[VniRange, ...] = (VniRange(1000, HIGHEST_VNI),)
        underlay_mtu: int = 1500
        ip_version: int = 4

        def __post_init__(self) -> None:
            if not self.vni_ranges:
                raise ValueError("vni_ranges is empty. Write it like 1000:1999")
            for one, other in pairwise(sorted(self.vni_ranges)):
                if other.low <= one.high:
                    raise ValueError(f"in vni_ranges, {one} overlaps {other}. Join them")
            if self.ip_version not in _OVERHEAD:
                raise ValueError("ip_version must be 4 or 6")
            if not 576 <= self.underlay_mtu <= 65535:
                raise ValueError("underlay_mtu must be from 576 to 65535")

    settings: Settings
    network_types = frozenset({"vxlan"})

    def id_ranges(self) -> Sequence[IdRange]:
        return [
            IdRange(network_type="vxlan", physical_network=None, low=low, high=high)
            for low, high in self.settings.vni_ranges
        ]

    def default_mtu(self) -> int:
        return self.settings.underlay_mtu - _OVERHEAD[self.settings.ip_version]

    def max_mtu(self, segment: Segment) -> int:
        return self.default_mtu()

    def allocate(
        self, tx: Transaction, network: Network, wanted: SegmentRequest
    ) -> Sequence[Segment]:
        if wanted.physical_network is not None:
            raise InvalidInput.because(
                "provider:physical_network specified for vxlan network. Leave it out"
            )
        if (vni := wanted.segmentation_id) is None:
            vni = self._free(tx)
        elif not LOWEST_VNI <= vni <= HIGHEST_VNI:
            raise InvalidInput.because(
                f"provider:segmentation_id out of range (1 through {HIGHEST_VNI})"
            )
        return [Segment(network_type="vxlan", segmentation_id=vni)]

    def bind(self, tx: Transaction, port: Port, network: Network, host: Host) -> Binding:
        version = self.settings.ip_version
        if host.tunnel_address and ip_address(host.tunnel_address).version != version:
            raise BindingFailed(
                f"Host {host.name} ends its tunnels at {host.tunnel_address}, but they run over "
                f"IPv{version}. Change its [agent] tunnel_address, or [vxlan] ip_version."
            )
        return super().bind(tx, port, network, host)

    def _free(self, tx: Transaction) -> int:
        for low, high in self.settings.vni_ranges:
            if free := tx.lowest_free_id("vxlan", None, low, high):
                return free
        raise NoNetworkAvailable(
            "Unable to create the network. No VXLAN id is free. Delete a network, or have the "
            "operator widen [vxlan] vni_ranges. A deleted network's id comes back once every "
            "host that carried it has confirmed its removal, or has been evicted."
        )
