"""Gives each network a VLAN id of its own on a physical network."""

import re
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple, Self

from quantum import model
from quantum.errors import InvalidInput, NoNetworkAvailable
from quantum.model import Network, Segment
from quantum.plugin import IdRange, Plugin, SegmentRequest, Transaction

LOWEST_VLAN, HIGHEST_VLAN = 1, 4094
_IDS = re.compile(r"^\d+$|\d\W+\d|=")


class VlanRange(NamedTuple):
    """With no ids, it only names a physical network on which an admin may choose them."""

    physical_network: str
    ids: range

    @classmethod
    def parse(cls, text: str) -> Self:
        name, *bounds = (part.strip() for part in text.split(":"))
        # A name alone must not be a range with the wrong punctuation.
        one_word = len(name.split()) == 1 and bool(bounds or not _IDS.search(name))
        if not one_word or len(bounds) not in (0, 2) or not all(map(str.isdecimal, bounds)):
            raise ValueError(f"{text!r} must be written like physnet1:100:199")
        if not bounds:
            return cls(name, range(0))
        low, high = map(int, bounds)
        if not LOWEST_VLAN <= low <= high <= HIGHEST_VLAN:
            raise ValueError(f"{text!r} must give the lower id first, and both within 1 to 4094")
        return cls(name, range(low, high + 1))

    def __str__(self) -> str:
        bounds = f":{self.ids[0]}:{self.ids[-1]}" if self.ids else ""
        return self.physical_network + bounds


def as_id_ranges(ranges: Sequence[VlanRange]) -> list[IdRange]:
    return [
        IdRange(network_type="vlan", physical_network=name, low=ids[0], high=ids[-1])
        for name, ids in ranges
        if ids
    ]


class BasicVlan(Plugin):
    """A VLAN id for each network, from the operator's ranges.

    It keeps no table: the free ids are the ranges less the stored segments, so an edit to the
    ranges can strand nothing.
    """

    class Settings(model.Settings, frozen=True):
        vlan_ranges: tuple[VlanRange, ...] = (VlanRange("physnet1", range(100, HIGHEST_VLAN + 1)),)
        mtu: int = 1500

        def __post_init__(self) -> None:
            if not self.vlan_ranges:
                raise ValueError("vlan_ranges is empty. Write it like physnet1:100:199")
            for one, other in combinations(self.vlan_ranges, 2):
                if one.physical_network == other.physical_network and {*one.ids} & {*other.ids}:
                    raise ValueError(f"in vlan_ranges, {one} overlaps {other}. Join them")
            if not 68 <= self.mtu <= 65535:
                raise ValueError("mtu must be from 68 to 65535")

    settings: Settings
    network_types = frozenset({"vlan"})
    section = "basic_vlan"

    def id_ranges(self) -> Sequence[IdRange]:
        return as_id_ranges(self.settings.vlan_ranges)

    def default_mtu(self) -> int:
        return self.settings.mtu

    def allocate(
        self, tx: Transaction, network: Network, wanted: SegmentRequest
    ) -> Sequence[Segment]:
        ranges = self._ranges_on(wanted.physical_network)
        if wanted.segmentation_id is not None:
            return [self._chosen(ranges, wanted.segmentation_id)]
        for physical_network, ids in ranges:
            if ids and (free := tx.lowest_free_id("vlan", physical_network, ids[0], ids[-1])):
                return [_vlan(physical_network, free)]
        if not any(each.ids for each in ranges):
            raise NoNetworkAvailable(
                f"Unable to create the network. [{self.section}] vlan_ranges gives no ids to "
                "choose from. Have an admin set provider:segmentation_id, or add a range."
            )
        raise NoNetworkAvailable(
            "Unable to create the network. No VLAN id is free. Delete a network, or have the "
            f"operator widen [{self.section}] vlan_ranges. A deleted network's id comes back once "
            "every host that carried it has confirmed its removal, or has been evicted."
        )

    def _ranges_on(self, physical_network: str | None) -> list[VlanRange]:
        ranges = self.settings.vlan_ranges
        if matching := [r for r in ranges if physical_network in (None, r.physical_network)]:
            return matching
        known = ", ".join(sorted({each.physical_network for each in ranges}))
        raise InvalidInput.because(
            f"physical_network {physical_network!r} unknown for VLAN provider network. "
            f"Set provider:physical_network to one of: {known}"
        )

    def _chosen(self, ranges: list[VlanRange], vlan: int) -> Segment:
        """An admin may choose an id outside the ranges, as in Neutron."""
        if not LOWEST_VLAN <= vlan <= HIGHEST_VLAN:
            raise InvalidInput.because("provider:segmentation_id out of range (1 through 4094)")
        names = sorted({each.physical_network for each in ranges})
        if len(names) > 1:
            raise InvalidInput.because(
                "provider:segmentation_id needs a provider:physical_network. "
                f"Set it to one of: {', '.join(names)}"
            )
        return _vlan(names[0], vlan)


def _vlan(physical_network: str, vlan: int) -> Segment:
    return Segment(network_type="vlan", physical_network=physical_network, segmentation_id=vlan)
