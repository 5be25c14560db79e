"""Finds, makes and removes the network that carries a VLAN across the pool."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

from quantum.errors import PlugError
from quantum.model import Segment
from quantum_vif_drivers.xenapi.pool import NULL, Pool, Record
from quantum_vif_drivers.xenapi.session import Refused, Session

_MARK = "quantum-network"
_HOST_DOWN = ("HOST_OFFLINE", "CANNOT_CONTACT_HOST")


class Vlan(NamedTuple):
    name: str
    device: str
    tag: int

    @classmethod
    def of(cls, segment: Segment, devices: Mapping[str, str]) -> "Vlan":
        physical, tag = segment.physical_network, segment.segmentation_id
        if segment.network_type != "vlan":
            raise PlugError(f"the xenapi driver serves vlan networks, not {segment.network_type}.")
        if physical is None or physical not in devices:
            raise PlugError(
                f"no device leads to the physical network {physical!r}. "
                "Add it to devices under [xenapi]."
            )
        if tag is None or not 1 <= tag <= 4094:
            raise PlugError(f"a VLAN id must be from 1 to 4094, not {tag}.")
        return cls(_name(segment), devices[physical], tag)

    def pifs(self, pool: Pool) -> list[Record]:
        return [pif for pif in pool.vlans_on(self.device) if int(pif["VLAN"]) == self.tag]


def find(pool: Pool, vlan: Vlan) -> str | None:
    """The network that has the VLAN, or that we made for it. Refuses one unfit for guests."""
    pifs = vlan.pifs(pool)
    found = sorted({pif["network"] for pif in pifs})
    if len(found) > 1:
        raise PlugError(
            f"VLAN {vlan.tag} on {vlan.device} is split between the networks "
            f"{' and '.join(_shown(pool, network) for network in found)}. Keep one of them."
        )
    found = found or _marked(pool, vlan.name)
    found = found or [ref for ref, each in pool.networks.items() if each["name_label"] == vlan.name]
    if not found:
        return None
    network = found[0]
    strays = [pif for pif in pool.pifs_on(network) if pif not in pifs]
    if strays or not (pifs or network in _marked(pool, vlan.name)):
        has = _link(strays[0]) if strays else "no VLAN on any device"
        raise PlugError(
            f"the network {_shown(pool, network)} has {has}, not VLAN {vlan.tag} on "
            f"{vlan.device}. Rename it or remove it."
        )
    if any(map(_serves_its_host, pifs)):
        raise PlugError(
            f"VLAN {vlan.tag} on {vlan.device} is {_shown(pool, network)}, a management or storage "
            "network on which the hosts have addresses. Leave it out of Quantum's VLAN ranges."
        )
    return network


def ensure(pool: Pool, host: str, vlan: Vlan, mtu: int, undo: ExitStack) -> str:
    """The VLAN's network, on `host` and on each other live host that has the device."""
    session = pool.session
    trunks = _trunks(pool, host, vlan.device, mtu)
    network = find(pool, vlan)
    if network and (has := int(session.call("network.get_MTU", network))) < mtu:
        # A new MTU would not take effect until each PIF was unplugged, under running guests.
        if network in remove_unused(session, vlan.name):
            return ensure(Pool(session), host, vlan, mtu, undo)
        raise PlugError(
            f"the network {_shown(pool, network)} has MTU {has}, "
            f"below {mtu}. Raise it in the pool, or lower the Quantum network's mtu."
        )
    if not network:
        undo.callback(remove_unused, session, vlan.name)  # First, as the answer may be lost.
        record = {
            "name_label": vlan.name,
            "name_description": "Made by Quantum, which removes it when no guest is on it.",
            "MTU": str(mtu),
            # XenCenter would otherwise offer the network to every new guest.
            "other_config": {_MARK: vlan.name, "automatic": "false"},
        }
        network = str(session.call("network.create", record))
    # Host by host, since pool.create_VLAN_from_PIF fails if any host has the VLAN already.
    done = {pif["host"] for pif in vlan.pifs(pool)}
    for ref, trunk in pool.pifs.items():
        if trunk in trunks and trunk["host"] not in done:
            try:
                made = session.call("VLAN.create", ref, str(vlan.tag), network)
                undo.callback(session.call, "VLAN.destroy", made)
            except Refused as error:
                if error.code not in _HOST_DOWN or trunk["host"] == host:
                    raise
    return network


def refuse_if_used(pool: Pool, host: str, segment: Segment, devices: Mapping[str, str]) -> None:
    networks = set(_marked(pool, _name(segment)))
    if segment.network_type == "vlan" and (device := devices.get(segment.physical_network or "")):
        tag = str(segment.segmentation_id)
        networks |= {pif["network"] for pif in pool.vlans_on(device) if pif["VLAN"] == tag}
    users = {vif["VM"] for vif in pool.vifs_of(host) if vif["network"] in networks}
    if users:
        names = ", ".join(sorted(repr(pool.guests[vm]["name_label"]) for vm in users))
        raise PlugError(f"it is still in use by {names}. Remove each guest's NIC from it.")


def release(session: Session, segment: Segment) -> None:
    remove_unused(session, _name(segment))


def remove_unused(session: Session, name: str) -> list[str]:
    """Remove our networks of this name that nothing uses, not even a snapshot, and list them."""
    pool = Pool(session)
    removed = []
    for network in _marked(pool, name):
        pifs = pool.pifs_on(network)
        altered = any(_serves_its_host(pif) or not name.endswith(f"-{pif['VLAN']}") for pif in pifs)
        if altered or session.call("network.get_VIFs", network):
            continue
        for pif in pifs:
            session.call("VLAN.destroy", pif["VLAN_master_of"])
        # Other tools do not take our lock, and xapi would destroy a halted guest's new NIC.
        if session.call("network.get_VIFs", network):
            _restore(pool, pifs)
        else:
            session.call("network.destroy", network)
            removed.append(network)
    return removed


def _restore(before: Pool, pifs: list[Record]) -> None:
    for pif in pifs:
        for ref, trunk in before.pifs.items():
            if pif["VLAN_master_of"] in trunk["VLAN_slave_of"]:
                before.session.call("VLAN.create", ref, pif["VLAN"], pif["network"])


def _trunks(pool: Pool, host: str, device: str, mtu: int) -> list[Record]:
    trunks = pool.trunks(device)
    if not any(trunk["host"] == host for trunk in trunks):
        present = sorted({pif["device"] for pif in pool.pifs.values() if pif["host"] == host})
        raise PlugError(
            f"the host {pool.host_name(host)} has no device {device}, only {', '.join(present)}. "
            "Correct devices under [xenapi]."
        )
    if len({trunk["network"] for trunk in trunks}) > 1:
        raise PlugError(
            f"{device} is on different networks on different hosts. Put them on one network."
        )
    for trunk in trunks:
        where = f"{trunk['device']} on {pool.host_name(trunk['host'])}"
        if (bond := trunk["bond_slave_of"]) != NULL:
            masters = (pif["device"] for pif in pool.pifs.values() if bond in pif["bond_master_of"])
            raise PlugError(
                f"{where} is part of {next(masters, 'a bond')}. "
                "Name the bond in devices under [xenapi]."
            )
        if int(trunk["MTU"]) < mtu:
            raise PlugError(
                f"{where} has MTU {trunk['MTU']}, below {mtu}. "
                "Raise it, or lower the Quantum network's mtu."
            )
    return trunks


def _name(segment: Segment) -> str:
    return f"quantum-{segment.physical_network}-{segment.segmentation_id}"


def _marked(pool: Pool, name: str) -> list[str]:
    networks = pool.networks.items()
    return sorted(ref for ref, each in networks if each["other_config"].get(_MARK) == name)


def _serves_its_host(pif: Record) -> bool:
    modes = {pif["ip_configuration_mode"], pif["ipv6_configuration_mode"]}
    return bool(pif["management"]) or modes != {"None"}


def _link(pif: Record) -> str:
    return f"{'no VLAN' if pif['VLAN'] == '-1' else 'VLAN ' + pif['VLAN']} on {pif['device']}"


def _shown(pool: Pool, network: str) -> str:
    record = pool.networks.get(network)
    return f"{record['name_label']!r} ({record['uuid']})" if record else network
