"""What the switches of a Linux host have in common: guests' devices, and uplinks."""

import re
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantum.errors import ConfigError
from quantum.model import Segment
from quantum.model.hoststate import HostNetwork
from quantum_agents.placement import PORT_TAP
from quantum_agents.service import LEG_NAME
from quantum_agents.switch import Device, Wiring
from quantum_agents.switches import programs
from quantum_agents.switches.frames import Ears
from quantum_agents.switches.links import Link, LinkError, Links
from quantum_agents.switches.shield import BRIDGE_GROUP, PORT_GROUP, disable_ip, hush

_ALIAS = "quantum:"
_CLAIM = "quantum-agent"
_HEARSAY = ":heard"
_RANDOM = "1"  # NET_ADDR_RANDOM: the kernel made the MAC up.
_GUEST_KINDS = ("tun", "veth")
_CAP_NET_ADMIN = 12
_OWN_NAME = re.compile(r"q[bvxop][0-9a-f]{12}")
_NAMEABLE = re.compile(r"[\w.+@=~#-]+", re.ASCII)


def lack_of_rights() -> str:
    status = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    able = not status or int(status[1], 16) >> _CAP_NET_ADMIN & 1
    return "" if able else "The agent changes network devices. Run it as root."


def is_claimed() -> bool:
    """Whether an agent runs on this host. Trying for its claim could keep one from starting."""
    return f" @{_CLAIM}\n".encode() in Path("/proc/thread-self/net/unix").read_bytes()


def is_own(link: Link, group: int) -> bool:
    """Whether the agent made this device. The group is set by the same call that makes it."""
    return link.group == group and bool(_OWN_NAME.fullmatch(link.name))


def own_name(prefix: str, segment: Segment) -> str:
    return prefix + segment.bridge[2:]


def bridge_name(own: Link) -> str:
    """`Segment.bridge` of the segment that one of the agent's devices was made for."""
    return "qb" + own.name[2:]


def is_nameable(name: str) -> bool:
    """Whether a device's name is only a name when it is put in a rule."""
    return bool(_NAMEABLE.fullmatch(name))


def metadata_addresses(networks: Mapping[str, HostNetwork]) -> set[str]:
    return {network.metadata_address for network in networks.values()} - {""}


def _is_anonymous(link: Link) -> bool:
    """A tap whose maker did not say whose it is, and which has never been a port's."""
    if link.kind != "tun" or link.alias.startswith(_ALIAS) or PORT_TAP.fullmatch(link.name):
        return False
    if not link.mac_address.startswith("fe"):
        return True
    try:  # One random MAC in 64 looks like libvirt's.
        return Path("/sys/class/net", link.name, "addr_assign_type").read_text().strip() == _RANDOM
    except OSError:
        return False


class Local:
    def __init__(self, uplinks: Mapping[str, str]) -> None:
        self.links = Links()
        self.ears = Ears()
        self.uplinks = uplinks

    def start(self) -> None:
        if fault := lack_of_rights():
            raise ConfigError(fault)
        programs.require("nft")
        # Each network namespace has its own abstract names, and this one goes with the process.
        self._claim = socket.socket(socket.AF_UNIX)
        try:
            self._claim.bind(f"\0{_CLAIM}")
        except OSError:
            raise ConfigError(
                "Another agent is running on this host, and each would undo the other's work. "
                "Stop it first."
            ) from None
        self.links.open()
        self.ears.open()

    def newly_heard(self) -> set[str]:
        """The devices whose guests have sent their first frame since the last call."""
        present = self.links.by_index
        return {present[index].name for index in self.ears.catch_up(present)}

    def concerns_fabric(self, link: Link) -> bool:
        own = _OWN_NAME.fullmatch(link.name)
        return bool(own or link.name in self.uplinks.values() or link.kind in ("vlan", "bridge"))

    def own_devices(self) -> list[Link]:
        """All that the agent has made for segments, with the bridges last."""
        trunks = self.links.of_kind("vlan") + self.links.of_kind("vxlan")
        return [
            *(link for link in trunks if is_own(link, PORT_GROUP)),
            *(link for link in self.links.of_kind("bridge") if is_own(link, BRIDGE_GROUP)),
        ]

    def device(self, link: Link, *, attached: bool, owner: str | None) -> Device | None:
        """A link as a possible guest's NIC. `owner` names a bridge of someone else that has it."""
        named = link.name.startswith("tap") or LEG_NAME.fullmatch(link.name)
        if not (attached or named or link.alias.startswith(_ALIAS)):
            return None
        barred = f"belongs to {owner}, so the agent leaves it alone" if owner else self.bar(link)
        mark = link.alias.removeprefix(_ALIAS) if link.alias.startswith(_ALIAS) else ""
        return Device(
            name=link.name,
            mac_address=link.mac_address,
            last_port=mark.removesuffix(_HEARSAY),
            hearsay=mark.endswith(_HEARSAY),
            heard_mac=self.ears.heard.get(link.index, ""),
            attached=attached,
            barred=barred,
        )

    def bar(self, link: Link) -> str:
        """Why a device cannot be a guest's. Users choose MACs, so a match alone proves little."""
        if link.name in self.uplinks.values():
            return "is an uplink"
        if link.kind not in _GUEST_KINDS:
            return "is neither a tap nor a veth"
        if link.addressed:
            return "has an address of the host's. Remove that if it is a guest's device"
        return ""

    def prepare(self, link: Link, wiring: Wiring, mtu: int = 0) -> bool:
        """Ready a device for its port, short of attaching it. True if it already was."""
        self.ears.ignore(link.index)
        alias = _ALIAS + wiring.port_id + _HEARSAY * wiring.hearsay
        more = {} if link.alias == alias else {"ifalias": alias}
        return self.hush(link, PORT_GROUP, mtu or wiring.mtu, **more)

    def quarantine(self, link: Link, iface_id: str = "") -> None:
        if not self.bar(link):
            if not iface_id and _is_anonymous(link):
                self.ears.listen(link)
            self.hush(link, PORT_GROUP, link.mtu)

    def quarantine_loose(self, link: Link) -> None:
        """On no bridge, a guest's tap would be one of the host's own interfaces."""
        if PORT_TAP.fullmatch(link.name) and not link.master:
            self.quarantine(link)

    def hush(self, link: Link, group: int, mtu: int, **more: Any) -> bool:
        """Put a device behind the shield. True if there was nothing to do."""
        if not (changes := hush(link, group, mtu) | more):
            return True
        disable_ip(link)  # First, as the changes are the only record that this was done.
        self.links.change(link, **changes)
        if "mtu" in changes:
            disable_ip(link)
        return False

    def raise_uplinks(self, objections: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
        """Why each physical network cannot be used, and the problems to report."""
        refusals, warnings = self.judge_uplinks(objections)
        for physical_network, name in self.uplinks.items():
            if physical_network not in refusals and not (link := self.links.by_name[name]).up:
                try:
                    self.links.change(link, state="up")
                except LinkError:
                    subject = f"The uplink {name} for {physical_network}"
                    refusals[physical_network] = f"{subject} is down, and cannot be raised."
        return refusals, [*refusals.values(), *warnings]

    def judge_uplinks(self, objections: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
        """Why each physical network cannot be used, and other faults. It changes nothing.

        `objections` holds the switch's own reasons to refuse a device, by its name.
        """
        refusals, warnings = {}, []
        for physical_network, name in self.uplinks.items():
            link = self.links.by_name.get(name)
            subject = f"The uplink {name} for {physical_network}"
            if link is None:
                refusals[physical_network] = f"{subject} does not exist. Check [agent] uplinks."
            elif name in objections:
                refusals[physical_network] = f"{subject} {objections[name]}."
            elif link.up and not link.carrier:
                warnings.append(f"{subject} has no carrier. Check its cable and its switch port.")
        return refusals, warnings

    def uplink_bridges(self) -> dict[str, str]:
        """The uplinks that are Linux bridges, by physical network."""
        uplinks = self.uplinks.items()
        return {
            key: name for key, name in uplinks if Path("/sys/class/net", name, "bridge").exists()
        }

    def enslaved(self, link: Link) -> str:
        master = self.links.by_index.get(link.master)
        name = master.name if master else "its master"
        return f"is a part of {name}. Take it out, or name {name} in [agent] uplinks instead"

    def host_vlans(self) -> dict[tuple[int, int], Link]:
        """The VLAN devices that the agent did not make, by parent and tag."""
        vlans = self.links.of_kind("vlan")
        return {link.vlan: link for link in vlans if link.vlan and not is_own(link, PORT_GROUP)}

    def trunk(
        self,
        network: HostNetwork,
        refusals: Mapping[str, str],
        host_vlans: Mapping[tuple[int, int], Link],
    ) -> tuple[Link | None, str]:
        """The uplink that is to carry a network, if any may, and what is wrong, if anything."""
        physical_network = network.segment.physical_network or ""
        vlan = network.segment.segmentation_id or 0
        if made := network.host_bridge:
            if made.interface in self.uplinks.values():
                return None, (
                    f"{made.interface} is to be a part of {made.name}, so it cannot be an uplink "
                    f"too. Name {made.name} in [agent] uplinks instead."
                )
            uplink = self.links.by_name.get(made.name)
            if uplink is None or uplink.kind != "bridge":
                return None, f"The bridge {made.name} has not been made on this host yet."
        elif physical_network not in self.uplinks:
            return (
                None,
                f"This host has no uplink for {physical_network}. Add one to [agent] uplinks.",
            )
        else:
            uplink = self.links.by_name.get(self.uplinks[physical_network])
            if physical_network in refusals or uplink is None:
                return None, refusals.get(physical_network, "The uplink has just gone.")
        if vlan and (taken := host_vlans.get((uplink.index, vlan))):
            return None, (
                f"VLAN {vlan} on {uplink.name} is the host's own, by the device {taken.name}. "
                "Give the network another VLAN, or delete that device."
            )
        if network.mtu > uplink.mtu:
            return uplink, (
                f"The network's MTU, {network.mtu}, is above the {uplink.mtu} of its uplink "
                f"{uplink.name}. Raise the uplink's, or lower the network's."
            )
        # A bridge may have no carrier only because it has no guest yet.
        if not uplink.carrier and uplink.kind != "bridge":
            return uplink, f"The uplink {uplink.name} has no carrier."
        return uplink, ""
