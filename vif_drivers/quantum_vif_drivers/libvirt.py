"""The VIF driver for libvirt's guests.

Processes share no lock. libvirt makes one change to a domain at a time, and refuses a second
device with the same alias, so the loser of a race is refused and then finds its work done.
"""

import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from msgspec import Struct

from quantum import model
from quantum.errors import LoadError, PlugError, PlugUncertain
from quantum.vif import Vif, VifDriver

try:
    import libvirt
except ImportError:
    libvirt = None

T = TypeVar("T")
Connection = Any
Domain = Any

_VIF_TYPES = ("bridge", "ovs", "tap")
_OFFLOADS = ("csum", "gso", "tso4", "tso6", "ecn", "ufo")
_LIVE, _CONFIG = 1, 2  # VIR_DOMAIN_AFFECT_LIVE and VIR_DOMAIN_AFFECT_CONFIG.
_POLL_SECONDS = 0.05
_ASK_AGAIN_SECONDS = 2  # A guest that is still booting misses a request to give up a NIC.
_GRACE_SECONDS = 1  # For a call that has run out of time to say why.


class LibvirtDriver(VifDriver):
    """NICs for libvirt's guests.

    An instance is a domain's name or UUID. A NIC's alias marks it as a port's.
    """

    class Settings(model.Settings, frozen=True):
        uri: str = "qemu:///system"
        interface: Literal["auto", "tap", "bridge", "ready_tap"] = "auto"
        timeout: float = 30

        def __post_init__(self) -> None:
            if not 0 < self.timeout < math.inf:
                raise ValueError("timeout must be a number of seconds above 0")
            if urlsplit(self.uri).password is not None:
                raise ValueError("uri must hold no password. Put it in libvirt's auth.conf")

    settings: Settings

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._turns = _Turns()

    def check(self) -> None:
        if libvirt is None:
            raise LoadError(
                "The libvirt driver needs libvirt-python: pip install 'quantum-net[libvirt]'"
            )

    def plug(self, vif: Vif, instance: str) -> bool:
        xml = self.describe(vif)
        return self._call(
            f"plug port {vif.port_id} into {instance!r}",
            vif,
            lambda connection, deadline: _plug(connection, vif, instance, xml, deadline),
        )

    def unplug(self, vif: Vif, instance: str) -> None:
        self._call(
            f"unplug port {vif.port_id} from {instance!r}",
            vif,
            lambda connection, deadline: _unplug(connection, vif, instance, deadline),
        )

    def describe(self, vif: Vif) -> str:
        """The `<interface>` element. With no `vif.bridge`, one that works on any host."""
        nic = _interface(vif, self.settings.interface)
        ElementTree.indent(nic)
        return ElementTree.tostring(nic, encoding="unicode")

    def _call(self, action: str, vif: Vif, work: Callable[[Connection, float], T]) -> T:
        """libvirt's calls have no time limit, so they get a thread and a connection to hang."""
        self.check()
        deadline = time.monotonic() + self.settings.timeout
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                with (
                    self._turns.take(vif.port_id, deadline),
                    closing(_connect(self.settings.uri)) as connection,
                ):
                    result = work(connection, deadline)
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(result)

        threading.Thread(target=run, name="libvirt", daemon=True).start()
        try:
            return outcome.result(self.settings.timeout + _GRACE_SECONDS)
        except TimeoutError:
            raise PlugUncertain(
                f"Cannot {action}: libvirt did not finish in {self.settings.timeout:g} s, and "
                "still may. Check libvirtd, and then plug or unplug the port again."
            ) from None
        except (libvirt.libvirtError, PlugError) as error:
            kind = PlugUncertain if isinstance(error, PlugUncertain) else PlugError
            raise kind(f"Cannot {action}: {str(error).rstrip('.')}.") from error


class _Turns:
    """Keeps a port's calls in order, so that one which timed out cannot undo a later one."""

    def __init__(self) -> None:
        self._busy: set[str] = set()
        self._changed = threading.Condition()

    @contextmanager
    def take(self, port_id: str, deadline: float) -> Iterator[None]:
        with self._changed:
            left = deadline - time.monotonic()
            if not self._changed.wait_for(lambda: port_id not in self._busy, left):
                raise TimeoutError
            self._busy.add(port_id)
        try:
            yield
        finally:
            with self._changed:
                self._busy.remove(port_id)
                self._changed.notify_all()


def _alias(vif: Vif) -> str:
    # libvirt drops an alias with any other character, and the NIC could never be found again.
    if not re.fullmatch(r"[A-Za-z0-9_-]+", vif.port_id):
        raise PlugError(f"{vif.port_id!r} is not a port's id.")
    return f"ua-quantum-{vif.port_id}"


def _interface(vif: Vif, kind: str) -> Element:
    if vif.bridge and vif.vif_type not in _VIF_TYPES:
        raise PlugError(
            f"Port {vif.port_id} is bound with the vif_type {vif.vif_type!r}. "
            f"The libvirt driver knows: {', '.join(_VIF_TYPES)}."
        )
    # A segment's Linux bridge is missing after a reboot until the agent has made it again, and
    # libvirt would not start a guest that named it. Open vSwitch remembers its bridge.
    bridged = vif.bridge and (kind == "bridge" or (kind == "auto" and vif.vif_type != "tap"))
    nic = Element("interface", type="bridge" if bridged else "ethernet")
    SubElement(nic, "mac", address=vif.mac_address)
    if bridged:
        SubElement(nic, "source", bridge=vif.bridge)
    if bridged and vif.vif_type == "ovs":
        port = SubElement(nic, "virtualport", type="openvswitch")
        SubElement(port, "parameters", interfaceid=vif.port_id)
    SubElement(nic, "target", {"managed": "no"} if kind == "ready_tap" else {}, dev=vif.device)
    SubElement(nic, "model", type="virtio")
    # OVS's userspace datapath would not finish checksums, and an unbound port may end up on it.
    if vif.details.get("datapath_type") == "netdev" or not vif.bridge:
        SubElement(SubElement(nic, "driver"), "host", dict.fromkeys(_OFFLOADS, "off"))
    SubElement(nic, "mtu", size=str(vif.mtu))
    SubElement(nic, "alias", name=_alias(vif))
    return nic


class _Nic(Struct, frozen=True):
    alias: str
    mac_address: str
    mtu: str


Nics = dict[int, list[_Nic]]
"""A domain's NICs: under `_LIVE` if it runs, and under `_CONFIG` if it is persistent."""


def _nics(domain: Domain) -> Nics:
    """Empty if the domain has gone."""

    def value(nic: Element, tag: str, attribute: str) -> str:
        child = nic.find(tag)
        return "" if child is None else child.get(attribute, "")

    try:
        now = ElementTree.fromstring(domain.XMLDesc())
        documents = {_LIVE if "id" in now.attrib else _CONFIG: now}
        if _LIVE in documents and domain.isPersistent():
            inactive = domain.XMLDesc(libvirt.VIR_DOMAIN_XML_INACTIVE)
            documents[_CONFIG] = ElementTree.fromstring(inactive)
    except libvirt.libvirtError as error:
        if error.get_error_code() != libvirt.VIR_ERR_NO_DOMAIN:
            raise
        return {}
    return {
        where: [
            _Nic(value(n, "alias", "name"), value(n, "mac", "address"), value(n, "mtu", "size"))
            for n in document.iterfind("devices/interface")
        ]
        for where, document in documents.items()
    }


def _places(nics: Nics, vif: Vif) -> set[int]:
    """Where the port's NIC is."""
    alias = _alias(vif)
    return {where for where in nics if any(nic.alias == alias for nic in nics[where])}


def _connect(uri: str) -> Connection:
    try:
        return libvirt.open(uri)
    except libvirt.libvirtError as error:
        raise PlugError(
            f"{error}. Check that libvirtd runs at {uri}, and that this user may manage it."
        ) from error


def _find(domains: list[Domain], instance: str) -> Domain | None:
    found = [d for d in domains if d.name() == instance or d.UUIDString() == instance.lower()]
    if len(found) > 1:
        raise PlugError("that is one domain's name and another's UUID. Rename the first.")
    return found[0] if found else None


def _plug(connection: Connection, vif: Vif, instance: str, xml: str, deadline: float) -> bool:
    domains = connection.listAllDomains()
    if (domain := _find(domains, instance)) is None:
        raise PlugError("libvirt has no domain with that name or UUID. See `virsh list --all`.")
    for other in domains:
        if other is not domain and _places(_nics(other), vif):
            raise PlugError(f"the domain {other.name()!r} has that port. Unplug it there first.")
    tried = False
    try:
        while nics := _nics(domain):
            _check_room(nics, vif)
            if not (missing := nics.keys() - _places(nics, vif)):
                return _LIVE in nics
            _check_not_saved(domain, nics)
            if time.monotonic() > deadline:
                raise TimeoutError
            tried = True
            # One call changes both the running guest and its definition, or neither.
            with _unless_overtaken(domain, nics):
                domain.attachDeviceFlags(xml, sum(missing))
    except libvirt.libvirtError as error:
        if tried and _may_have(domain, vif):
            raise PlugUncertain(f"{error}. The guest may have the NIC: unplug it") from error
        raise
    raise PlugError("the domain has just gone.")


def _may_have(domain: Domain, vif: Vif) -> bool:
    try:
        return bool(_places(_nics(domain), vif))
    except libvirt.libvirtError:
        return True


def _unplug(connection: Connection, vif: Vif, instance: str, deadline: float) -> None:
    domains = connection.listAllDomains()
    renamed = (other for other in domains if _places(_nics(other), vif))
    if (domain := _find(domains, instance) or next(renamed, None)) is None:
        return
    asked = -math.inf
    while places := _places(nics := _nics(domain), vif):
        _check_not_saved(domain, nics)
        if (now := time.monotonic()) > deadline:
            if _CONFIG in places or asked == -math.inf:
                raise TimeoutError
            raise PlugError(
                "the guest has not let go of the NIC. It may be paused, or lack ACPI hot plug. "
                "The NIC goes when it does, or when it is shut down."
            )
        if _CONFIG in places:
            with _unless_overtaken(domain, nics):
                domain.detachDeviceAlias(_alias(vif), _CONFIG)
        elif now > asked + _ASK_AGAIN_SECONDS:
            asked = now
            try:
                with _unless_overtaken(domain, nics):
                    domain.detachDeviceAlias(_alias(vif), _LIVE)
            except libvirt.libvirtError as error:
                # QEMU has no code for this, nor libvirt for a device that is half removed.
                if not re.search("already in the process of unplug|not found", str(error)):
                    raise
        else:
            time.sleep(_POLL_SECONDS)


@contextmanager
def _unless_overtaken(domain: Domain, before: Nics) -> Iterator[None]:
    """A refusal counts only if the domain is as it was. Otherwise the caller looks again."""
    try:
        yield
    except libvirt.libvirtError:
        if _nics(domain) == before:
            raise


def _check_room(nics: Nics, vif: Vif) -> None:
    wanted = _Nic(_alias(vif), vif.mac_address.lower(), str(vif.mtu))
    for nic in (nic for some in nics.values() for nic in some if nic != wanted):
        if nic.alias == wanted.alias:
            raise PlugError(
                f"it has the port's NIC with MAC {nic.mac_address} and MTU {nic.mtu or 'unset'}, "
                f"not {wanted.mac_address} and {wanted.mtu}. Unplug it, and plug it again."
            )
        if nic.mac_address == wanted.mac_address:
            raise PlugError(
                f"it has a NIC with the MAC {nic.mac_address} that was not made for this port. "
                "Remove that with `virsh detach-interface`, or give the port another MAC."
            )


def _check_not_saved(domain: Domain, nics: Nics) -> None:
    if _LIVE not in nics and domain.hasManagedSaveImage():
        raise PlugError(
            "it is saved, and would wake with the NICs that it had. "
            "Start it first, or run `virsh managedsave-remove`."
        )
