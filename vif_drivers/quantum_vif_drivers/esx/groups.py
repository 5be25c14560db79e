"""Makes and removes a segment's port group.

vSphere has no lock to hold, and lets a standard group go while a stopped guest is on it. So each
side looks again after it has acted: a plug for the group once its NIC exists, and a removal for
NICs once the group has gone. Whichever comes second sees the other's work, and remakes the group.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from quantum.errors import PlugError
from quantum.model import Segment
from quantum_vif_drivers.esx.inventory import (
    Card,
    DistributedSwitch,
    Host,
    Site,
    guests_on,
    only,
    plain,
)
from quantum_vif_drivers.esx.session import Ref, Session, follow, reason, vim, vmodl

MARK = "Made by Quantum, which removes it when no guest is on it."
_DEFAULT_MTU = 1500
_FIRST_PORTS = 8  # A distributed group grows by itself.
_TRIES = 10  # Some 3 s in all. vCenter may show a group late, or a racing removal take it away.


@dataclass(frozen=True)
class Wanted:
    """The port group that a segment needs."""

    name: str
    switch: str
    vlan: int
    """0 for untagged frames."""

    @classmethod
    def of(cls, segment: Segment, switches: Mapping[str, str]) -> "Wanted":
        kind, network, tag = segment.network_type, segment.physical_network, segment.segmentation_id
        if kind not in ("vlan", "flat"):
            raise PlugError(f"vSphere's switches carry vlan and flat networks, not {kind!r}.")
        if network is None or network not in switches:
            raise PlugError(
                f"No switch leads to the physical network {network!r}. Add it to [esx] switches."
            )
        if kind == "flat":
            return cls(f"quantum-{network}-flat", switches[network], 0)
        if tag is None or not 1 <= tag <= 4094:  # 4095 would give the guest every VLAN.
            raise PlugError(f"A VLAN id must be from 1 to 4094, not {tag}.")
        return cls(f"quantum-{network}-{tag}", switches[network], tag)


@dataclass(frozen=True)
class Link:
    """Where a NIC is attached: a standard group's name, or a distributed group's key."""

    group: str
    switch_uuid: str | None = None

    @classmethod
    def of(cls, card: Card) -> "Link | None":
        kinds, backing = vim.vm.device.VirtualEthernetCard, card.backing
        if isinstance(backing, kinds.NetworkBackingInfo):
            return cls(backing.deviceName)
        if isinstance(backing, kinds.DistributedVirtualPortBackingInfo):
            return cls(backing.port.portgroupKey, backing.port.switchUuid)
        return None

    def backing(self) -> Any:
        kinds = vim.vm.device.VirtualEthernetCard
        if self.switch_uuid is None:
            return kinds.NetworkBackingInfo(deviceName=self.group)
        port = vim.dvs.PortConnection(switchUuid=self.switch_uuid, portgroupKey=self.group)
        return kinds.DistributedVirtualPortBackingInfo(port=port)


@dataclass(frozen=True)
class _Existing:
    """A group that has the wanted name."""

    owner: Host | DistributedSwitch
    ref: Ref | None
    link: Link
    switch: str
    vlan: int | None
    ours: bool
    """A standard group has nowhere to keep a mark, so its name has to do."""


@dataclass
class _Survey:
    groups: list[_Existing] = field(default_factory=list)
    mtus: dict[Ref, int] = field(default_factory=dict)
    """Of the standard switch with the wanted name, on each host that has one."""


class PortGroup:
    """One segment's group around one host, for the length of one call."""

    def __init__(self, session: Session, site: Site, wanted: Wanted) -> None:
        self._session = session
        self._site = site
        self._wanted = wanted
        self._made: list[Host | DistributedSwitch] = []

    @property
    def name(self) -> str:
        return self._wanted.name

    def link(self, mtu: int) -> Link:
        """What a NIC must name. A distributed group has no key until it exists, so it is made."""
        if any(switch.name == self._wanted.switch for switch in self._site.switches):
            return self.ensure(mtu)
        survey = self._survey()
        self._refuse_others(survey, self._owners(survey, mtu))
        return Link(self.name)

    def ensure(self, mtu: int) -> Link:
        """Make the group wherever it is missing. Returns once it has been read back everywhere."""
        clash = ""
        for _ in islice(self._session.attempts(), _TRIES):
            survey = self._survey()
            owners = self._owners(survey, mtu)
            self._refuse_others(survey, owners)
            have = [group.owner for group in survey.groups]
            missing = [owner for owner in owners if owner not in have]
            if not missing:
                return survey.groups[0].link
            for owner in missing:
                clash = self._add(owner) or clash
        raise PlugError(
            f"The port group {self._wanted.name} did not appear on {missing[0].name!r}. {clash}"
            "Look for another network of that name in the datacenter."
        )

    def undo(self) -> None:
        """Remove what `ensure` made, unless a guest has joined it since."""
        if self._made:
            self._remove([group for group in self._removable() if group.owner in self._made])

    def release(self) -> list[str]:
        """Remove the group if it is ours and unused. Returns what is still on it at this host."""
        return self._remove(self._removable())

    def _survey(self) -> _Survey:
        site, wanted, survey = self._site, self._wanted, _Survey()
        found = self._session.read(
            [*(host.network_system for host in site.cluster), *(s.ref for s in site.switches)],
            {
                vim.host.NetworkSystem: ["networkInfo.vswitch", "networkInfo.portgroup"],
                vim.dvs.DistributedVirtualPortgroup: ["name", "config.distributedVirtualSwitch"],
            },
            follow(vim.DistributedVirtualSwitch, "portgroup"),
        )
        for host in site.cluster:
            info = found.get(host.network_system, {})
            for switch in info.get("networkInfo.vswitch", ()):
                if switch.name == wanted.switch:
                    survey.mtus[host.ref] = switch.mtu or _DEFAULT_MTU
            survey.groups += [
                _Existing(host, None, Link(spec.name), spec.vswitchName, spec.vlanId, ours=True)
                for group in info.get("networkInfo.portgroup", ())
                if (spec := group.spec).name == wanted.name
            ]
        switches = {switch.ref: switch for switch in site.switches}
        for ref, values in only(vim.dvs.DistributedVirtualPortgroup, found).items():
            paths = "key", "config.defaultPortConfig", "config.description"
            if plain(values["name"]) == wanted.name and (
                more := self._session.read_one(ref, *paths)
            ):
                owner = switches[values["config.distributedVirtualSwitch"]]
                link, vlan = Link(more["key"], owner.uuid), distributed_vlan(more)
                ours = more.get("config.description") == MARK
                survey.groups.append(_Existing(owner, ref, link, owner.name, vlan, ours))
        return survey

    def _owners(self, survey: _Survey, mtu: int) -> Sequence[Host | DistributedSwitch]:
        """Where the group belongs, once their switches are seen to be fit for it."""
        site, name = self._site, self._wanted.switch
        switches = [switch for switch in site.switches if switch.name == name]
        if len(switches) + (site.host.ref in survey.mtus) > 1:
            raise PlugError(f"The host {site.host.name!r} has two switches {name!r}. Rename one.")
        if switches:
            config = (self._session.read_one(switches[0].ref, "config") or {}).get("config")
            _check_mtu(repr(name), getattr(config, "maxMtu", None) or _DEFAULT_MTU, mtu)
            return switches
        for host in site.cluster:
            if host.ref not in survey.mtus:
                raise PlugError(
                    f"The host {host.name!r} has no switch {name!r}, and every host of a cluster "
                    "needs it. Add it there, or correct [esx] switches."
                )
            _check_mtu(f"{name!r} on {host.name!r}", survey.mtus[host.ref], mtu)
        return site.cluster

    def _refuse_others(self, survey: _Survey, owners: Sequence[Host | DistributedSwitch]) -> None:
        wanted = self._wanted
        for group in survey.groups:
            if group.owner in owners and (group.switch, group.vlan) == (wanted.switch, wanted.vlan):
                continue
            place = f"of the host {group.owner.name!r}" if group.ref is None else "(distributed)"
            vlan = "no single VLAN" if group.vlan is None else f"VLAN {group.vlan}"
            raise PlugError(
                f"The port group {wanted.name} {place} has {vlan} on the switch {group.switch!r}, "
                f"but this network needs VLAN {wanted.vlan} on {wanted.switch!r}. "
                "Remove or rename that group."
            )

    def _add(self, owner: Host | DistributedSwitch) -> str | None:
        """Returns vSphere's words if the name is taken, most likely by a racing call."""
        self._made.append(owner)  # Beforehand, as it may be made though the reply is lost.
        try:
            if isinstance(owner, Host):
                self._session.call(owner.network_system, "AddPortGroup", _standard(self._wanted))
            else:
                self._session.run(owner.ref, "AddDVPortgroup_Task", [_distributed(self._wanted)])
        except (vim.fault.AlreadyExists, vim.fault.DuplicateName) as fault:
            self._made.pop()
            return f"{reason(fault)} "
        except vmodl.MethodFault as fault:
            self._made.pop()
            raise PlugError(
                f"The port group {self._wanted.name} could not be made on {owner.name!r}. "
                + reason(fault)
            ) from fault
        return None

    def _removable(self) -> list[_Existing]:
        same = self._wanted.switch, self._wanted.vlan
        return [g for g in self._survey().groups if g.ours and (g.switch, g.vlan) == same]

    def _remove(self, groups: Sequence[_Existing]) -> list[str]:
        users = self._users(groups)
        if users or not groups:
            return [name for host, name in users if host == self._site.host.ref]
        gone = []
        try:
            for group in groups:
                gone.append(group)  # Beforehand, as it may go though the reply is lost.
                with suppress(vim.fault.NotFound, vmodl.fault.ManagedObjectNotFound):
                    if isinstance(group.owner, Host):
                        system = group.owner.network_system
                        self._session.call(system, "RemovePortGroup", self._wanted.name)
                    else:
                        self._session.run(group.ref, "Destroy_Task")
        except vim.fault.ResourceInUse as fault:
            owner = gone.pop().owner
            elsewhere = isinstance(owner, Host) and owner != self._site.host
            users = [(None if elsewhere else self._site.host.ref, f"something ({reason(fault)})")]
        finally:
            # vSphere itself keeps a distributed group that any guest is on.
            standard = [group for group in gone if group.ref is None]
            if users := users or self._users(standard):
                for group in standard:
                    self._add(group.owner)
        return [name for host, name in users if host == self._site.host.ref]

    def _users(self, groups: Sequence[_Existing]) -> list[tuple[Ref, str]]:
        """The host and name of each guest that is on one of these, running or not."""
        hosts: set[Ref] = set()
        for group in groups:
            if isinstance(group.owner, Host):
                hosts.update(host.ref for host in self._site.cluster)
            else:
                hosts.update(group.owner.members)
        links = {group.link for group in groups}
        return [
            (guest.host, repr(guest.name))
            for guest in guests_on(self._session, list(hosts))
            if any(Link.of(card) in links for card in guest.cards)
        ]


def distributed_vlan(values: Mapping[str, Any]) -> int | None:
    """A distributed group's VLAN id. None if it is a trunk or a private VLAN."""
    vlan = getattr(values.get("config.defaultPortConfig"), "vlan", None)
    single = isinstance(vlan, vim.dvs.VmwareDistributedVirtualSwitch.VlanIdSpec)
    return int(vlan.vlanId) if vlan and single else None


def _check_mtu(switch: str, has: int, needed: int) -> None:
    if has < needed:
        raise PlugError(
            f"The switch {switch} has MTU {has}, and the network has {needed}. "
            "Raise the switch's or lower the network's."
        )


def _standard(wanted: Wanted) -> Any:
    return vim.host.PortGroup.Specification(
        name=wanted.name,
        vlanId=wanted.vlan,
        vswitchName=wanted.switch,
        policy=vim.host.NetworkPolicy(),
    )


def _distributed(wanted: Wanted) -> Any:
    kinds = vim.dvs.VmwareDistributedVirtualSwitch
    vlan = kinds.VlanIdSpec(vlanId=wanted.vlan, inherited=False)
    return vim.dvs.DistributedVirtualPortgroup.ConfigSpec(
        name=wanted.name,
        description=MARK,
        type="earlyBinding",
        numPorts=_FIRST_PORTS,
        autoExpand=True,
        defaultPortConfig=kinds.VmwarePortConfigPolicy(vlan=vlan),
    )
