"""Makes a whole physical network, untagged, into one network."""

import re
from collections.abc import Sequence

from quantum import model
from quantum.errors import InvalidInput, NoNetworkAvailable
from quantum.model import Host, Network, Segment
from quantum.plugin import Plugin, SegmentRequest, Transaction

_NAME = re.compile(r"[^\s:=*]{1,64}")


class Flat(Plugin):
    """One network for each physical network, with no tag.

    A network that an admin has not placed would put a project on the operator's own LAN, so a
    request must name its physical network, which only an admin's may.
    """

    class Settings(model.Settings, frozen=True):
        physical_networks: tuple[str, ...] = ("public",)
        mtu: int = 1500

        def __post_init__(self) -> None:
            if not self.physical_networks or not all(map(_NAME.fullmatch, self.physical_networks)):
                raise ValueError("physical_networks must be a list of names, like public, storage")
            if not 68 <= self.mtu <= 65535:
                raise ValueError("mtu must be from 68 to 65535")

    settings: Settings
    network_types = frozenset({"flat"})

    def default_mtu(self) -> int:
        return self.settings.mtu

    def choose_networks(self, tx: Transaction, project_id: str, host: Host) -> Sequence[Network]:
        """A LAN that an admin gave the project; or else a shared one, external as a last resort."""
        lans = [each for each in tx.networks(project_id) if each.segments[0].network_type == "flat"]
        inner = [each for each in lans if not each.external]
        own = [each for each in inner if each.project_id == project_id]
        return own or inner or [each for each in lans if each.shared]

    def allocate(
        self, tx: Transaction, network: Network, wanted: SegmentRequest
    ) -> Sequence[Segment]:
        names = sorted(set(self.settings.physical_networks))
        mend = f"provider:physical_network to one of: {', '.join(names)}"
        if wanted.segmentation_id is not None:
            raise InvalidInput.because(
                "provider:segmentation_id prohibited for flat provider network. Leave it out"
            )
        if wanted == SegmentRequest():
            raise NoNetworkAvailable(
                "Unable to create the network. A flat network is the operator's own LAN. Use a "
                f"shared network, or have an admin set {mend}."
            )
        if wanted.physical_network is None and len(names) > 1:
            raise InvalidInput.because(
                f"physical_network required for flat provider network. Set {mend}"
            )
        name = wanted.physical_network or names[0]
        if name not in names:
            raise InvalidInput.because(
                f"physical_network {name!r} unknown for flat provider network. Set {mend}"
            )
        return [Segment(network_type="flat", physical_network=name)]
