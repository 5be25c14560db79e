"""Hosts, switches and guests, read in few requests."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quantum.errors import PlugError
from quantum_vif_drivers.esx.session import Found, Ref, Session, follow, vim

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_ESCAPE = re.compile(r"%(25|2f|5c)", re.IGNORECASE)

GUEST_PATHS = (
    "name",
    "config.changeVersion",
    "config.hardware.device",
    "config.instanceUuid",
    "config.template",
    "config.uuid",
    "runtime.host",
    "runtime.powerState",
)

Card = Any  # A vim.vm.device.VirtualEthernetCard.


@dataclass(frozen=True)
class Host:
    ref: Ref
    name: str
    cluster: Ref
    """A lone host has one to itself."""
    network_system: Ref | None
    """None while vCenter cannot reach the host."""


@dataclass(frozen=True)
class DistributedSwitch:
    ref: Ref
    name: str
    uuid: str
    members: Sequence[Ref]


@dataclass(frozen=True)
class Site:
    """A host, and what is around it."""

    host: Host
    cluster: Sequence[Host]
    """The hosts that its guests can move to now, itself first."""
    switches: Sequence[DistributedSwitch]
    """The distributed switches that it has joined."""


@dataclass(frozen=True)
class Guest:
    ref: Ref
    name: str
    uuid: str
    host: Ref | None
    running: bool
    template: bool
    version: str | None
    cards: Sequence[Card]


class UnknownHost(PlugError):
    pass


def plain(name: str) -> str:
    """A name as people see it. The API escapes three signs."""
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), name)


def find_site(session: Session, name: str) -> Site:
    found = session.read_all(
        {
            vim.HostSystem: [
                "name",
                "parent",
                "runtime.connectionState",
                "configManager.networkSystem",
            ],
            vim.DistributedVirtualSwitch: ["name", "uuid", "summary.hostMember"],
        }
    )
    hosts = [_host(ref, values) for ref, values in only(vim.HostSystem, found).items()]
    named = [host for host in hosts if host.name == name]
    if not named:
        known = ", ".join(sorted(host.name for host in hosts)[:10]) or "none that this user sees"
        raise UnknownHost(f"vSphere has no host named {name!r}. Its hosts include: {known}.")
    if len(named) > 1:
        raise PlugError(f"vSphere has {len(named)} hosts named {name!r}. Rename all but one.")
    (host,) = named
    if not host.network_system:
        raise PlugError(f"vCenter is not connected to the host {name!r}. Reconnect it.")
    peers = [h for h in hosts if h.cluster == host.cluster and h.network_system and h is not host]
    switches = [
        DistributedSwitch(ref, plain(values["name"]), values["uuid"], values["summary.hostMember"])
        for ref, values in only(vim.DistributedVirtualSwitch, found).items()
        if host.ref in values.get("summary.hostMember", ())
    ]
    return Site(host, [host, *sorted(peers, key=lambda peer: peer.name)], switches)


def find_guest(session: Session, instance: str) -> Guest | None:
    """By its instance UUID, or else by its BIOS UUID or name, neither of which need be unique."""
    uuid = instance.lower()
    if _UUID.fullmatch(uuid) and (ref := session.find_guest(uuid)):
        return read_guest(session, ref)
    matches = [
        ref
        for ref, values in session.read_all({vim.VirtualMachine: ["name", "config.uuid"]}).items()
        if plain(values["name"]) == instance or values.get("config.uuid") == uuid
    ]
    if len(matches) > 1:
        raise PlugError(
            f"{len(matches)} guests answer to {instance!r}. Name one by its instance UUID."
        )
    return read_guest(session, matches[0]) if matches else None


def read_guest(session: Session, ref: Ref) -> Guest | None:
    values = session.read_one(ref, *GUEST_PATHS)
    if values and "config.hardware.device" not in values:
        raise PlugError(
            f"vSphere cannot read the configuration of {plain(values['name'])!r}. "
            "Check its host and its datastore."
        )
    return _guest(ref, values) if values else None


def guests_on(session: Session, hosts: Sequence[Ref]) -> list[Guest]:
    paths = {vim.VirtualMachine: GUEST_PATHS}
    return guests_in(session.read(hosts, paths, follow(vim.HostSystem, "vm")))


def guests_in(found: Found) -> list[Guest]:
    return [_guest(ref, values) for ref, values in only(vim.VirtualMachine, found).items()]


def only(kind: Any, found: Found) -> Found:
    return {ref: values for ref, values in found.items() if isinstance(ref, kind)}


def _host(ref: Ref, values: dict[str, Any]) -> Host:
    connected = values["runtime.connectionState"] == "connected"
    network_system = values.get("configManager.networkSystem") if connected else None
    return Host(ref, plain(values["name"]), values["parent"], network_system)


def _guest(ref: Ref, values: dict[str, Any]) -> Guest:
    devices = values.get("config.hardware.device", ())
    return Guest(
        ref=ref,
        name=plain(values["name"]),
        uuid=values.get("config.instanceUuid") or values.get("config.uuid", ""),
        host=values.get("runtime.host"),
        running=values["runtime.powerState"] == "poweredOn",
        template=values.get("config.template", False),
        version=values.get("config.changeVersion"),
        cards=[card for card in devices if isinstance(card, vim.vm.device.VirtualEthernetCard)],
    )
