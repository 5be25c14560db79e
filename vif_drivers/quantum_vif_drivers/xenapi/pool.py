"""What a pool holds. Each table is read once, in one call, and searched here, never by a query."""

from functools import cached_property
from typing import Any

from quantum.errors import PlugError
from quantum_vif_drivers.xenapi.session import Session

NULL = "OpaqueRef:NULL"

Record = dict[str, Any]
Table = dict[str, Record]


class Pool:
    def __init__(self, session: Session) -> None:
        self.session = session

    @cached_property
    def hosts(self) -> Table:
        return self._read("host")

    @cached_property
    def pifs(self) -> Table:
        return self._read("PIF")

    @cached_property
    def networks(self) -> Table:
        return self._read("network")

    @cached_property
    def vifs(self) -> Table:
        return self._read("VIF")

    @cached_property
    def vms(self) -> Table:
        return self._read("VM")

    def host(self, name: str) -> str:
        if found := _named(self.hosts, name, "hosts", "name_label", "hostname"):
            return found
        known = ", ".join(sorted(self.host_name(host) for host in self.hosts))
        raise PlugError(f"the pool has no host {name!r}. It has {known}.")

    def host_name(self, host: str) -> str:
        return repr(self.hosts[host]["name_label"]) if host in self.hosts else host

    @cached_property
    def guests(self) -> Table:
        return {ref: vm for ref, vm in self.vms.items() if not _other_kind(vm)}

    def guest(self, name: str) -> str | None:
        return _named(self.guests, name, "guests", "name_label")

    def no_such_guest(self, name: str) -> PlugError:
        for vm in self.vms.values():
            if name.lower() == vm["uuid"] or name == vm["name_label"]:
                return PlugError(f"{name!r} is {_other_kind(vm)}, not a guest.")
        return PlugError(f"the pool has no guest {name!r}. Give its UUID or its name-label.")

    def vifs_of(self, host: str) -> list[Record]:
        """The NICs of a host's guests. A guest that is on no host may start on any."""
        return [
            vif
            for vif in self.vifs.values()
            if vif["VM"] in self.guests and self.guests[vif["VM"]]["resident_on"] in (host, NULL)
        ]

    def trunks(self, device: str) -> list[Record]:
        """A NIC or bond on every host. They are matched by network, as a bond's name may vary."""
        # VLANs and SR-IOV's logical PIFs repeat the name of the device beneath them.
        bases = [pif for pif in self.pifs.values() if pif["physical"] or pif["bond_master_of"]]
        networks = {pif["network"] for pif in bases if pif["device"] == device}
        return [pif for pif in bases if pif["network"] in networks]

    def vlans_on(self, device: str) -> list[Record]:
        vlans = {vlan for trunk in self.trunks(device) for vlan in trunk["VLAN_slave_of"]}
        return [pif for pif in self.pifs.values() if pif["VLAN_master_of"] in vlans]

    def pifs_on(self, network: str) -> list[Record]:
        return [pif for pif in self.pifs.values() if pif["network"] == network]

    def _read(self, kind: str) -> Table:
        table: Table = self.session.call(f"{kind}.get_all_records")
        return table


def _named(table: Table, name: str, plural: str, *fields: str) -> str | None:
    found = [ref for ref, record in table.items() if record["uuid"] == name.lower()] or [
        ref for ref, record in table.items() if any(record[field] == name for field in fields)
    ]
    if len(found) > 1:
        uuids = ", ".join(sorted(table[ref]["uuid"] for ref in found))
        raise PlugError(f"{len(found)} {plural} are named {name!r}. Give a UUID: {uuids}.")
    return found[0] if found else None


def _other_kind(vm: Record) -> str | None:
    if vm["is_a_snapshot"]:
        return "a snapshot"
    if vm["is_a_template"]:
        return "a template"
    return "a control domain" if vm["is_control_domain"] else None
