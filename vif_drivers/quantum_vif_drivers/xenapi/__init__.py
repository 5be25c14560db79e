"""The VIF driver for XCP-ng and XenServer pools."""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from quantum.errors import PlugError, PlugUncertain
from quantum.model import Segment
from quantum.vif import Nic, RemoteDriver, Vif
from quantum_vif_drivers.xenapi import networks, nics
from quantum_vif_drivers.xenapi.locks import VlanLocks
from quantum_vif_drivers.xenapi.networks import Vlan
from quantum_vif_drivers.xenapi.pool import Pool
from quantum_vif_drivers.xenapi.session import Refused, Session, Sessions
from quantum_vif_drivers.xenapi.settings import XenApiSettings

__all__ = ["XenApiDriver"]

T = TypeVar("T")

# Each means that the pool changed between a read and a write, so a fresh look may succeed.
_RACES = {
    "DEVICE_ALREADY_ATTACHED",
    "DEVICE_ALREADY_DETACHED",
    "DEVICE_ALREADY_EXISTS",
    "HANDLE_INVALID",
    "MAP_DUPLICATE_KEY",
    "NETWORK_ALREADY_CONNECTED",
    "NETWORK_CONTAINS_PIF",
    "NETWORK_CONTAINS_VIF",
    "OTHER_OPERATION_IN_PROGRESS",
    "PIF_VLAN_EXISTS",
    "VM_BAD_POWER_STATE",
}


class XenApiDriver(RemoteDriver):
    """VIFs and VLAN networks in an XCP-ng or XenServer pool.

    A host is named by its UUID, name-label or hostname, and a NIC by its VIF's UUID.
    """

    Settings = XenApiSettings
    settings: XenApiSettings
    can_lock = True

    def __init__(self, settings: XenApiSettings) -> None:
        super().__init__(settings)
        self._sessions = Sessions(settings)
        self._locks = VlanLocks(settings.timeout)

    def uplinks(self) -> Mapping[str, str]:
        return dict(self.settings.devices)

    def plug(self, vif: Vif, instance: str) -> bool:
        def attempt(pool: Pool, undo: ExitStack) -> bool:
            host = pool.host(vif.host)
            if not (guest := pool.guest(instance)):
                raise pool.no_such_guest(instance)
            nics.check_host(pool, guest, host)
            network = networks.ensure(pool, host, vlan, vif.mtu, undo)
            return nics.add(pool, vif, guest, network, undo)

        with self._session(f"plug port {vif.port_id} into {instance!r}") as session:
            vlan = Vlan.of(vif.segment, self.settings.devices)
            with self._locks.held(session, vlan.tag):
                return _attempted(session, attempt)

    def unplug(self, vif: Vif, instance: str) -> None:
        def attempt(pool: Pool, undo: ExitStack) -> None:
            renamed = (other for other in pool.guests if nics.ours(pool, vif, other))
            guest = pool.guest(instance) or next(renamed, None)
            if guest and nics.ours(pool, vif, guest):
                if vif.host:
                    nics.check_host(pool, guest, pool.host(vif.host))
                nics.remove(session, vif, guest)

        with (
            self._session(f"unplug port {vif.port_id} from {instance!r}") as session,
            self._locks.held(session, vif.segment.segmentation_id),
        ):
            _attempted(session, attempt)
            with session.tidying():  # The NIC has gone, whether or not the network can.
                networks.release(session, vif.segment)

    def describe(self, vif: Vif) -> str:
        """JSON: the record for `VIF.create`, and its network, whose UUID is null until prepared."""
        with self._session(f"describe port {vif.port_id}") as session:
            vlan = Vlan.of(vif.segment, self.settings.devices)
            pool = Pool(session)
            found = pool.networks.get(networks.find(pool, vlan) or "", {})
        network = {
            "uuid": found.get("uuid"),
            "name_label": found.get("name_label", vlan.name),
            "device": vlan.device,
            "VLAN": str(vlan.tag),
        }
        return json.dumps({"VIF": nics.record(vif), "network": network}, indent=2)

    def prepare(self, host: str, segment: Segment, mtu: int) -> None:
        def attempt(pool: Pool, undo: ExitStack) -> None:
            networks.ensure(pool, pool.host(host), vlan, mtu, undo)

        with self._session(f"prepare a network on {host!r}") as session:
            vlan = Vlan.of(segment, self.settings.devices)
            with self._locks.held(session, vlan.tag):
                _attempted(session, attempt)

    def release(self, host: str, segment: Segment) -> None:
        def attempt(pool: Pool, undo: ExitStack) -> None:
            networks.refuse_if_used(pool, pool.host(host), segment, self.settings.devices)
            networks.release(session, segment)

        with (
            self._session(f"release VLAN {segment.segmentation_id} on {host!r}") as session,
            self._locks.held(session, segment.segmentation_id),
        ):
            _attempted(session, attempt)

    def nics(self, host: str) -> Sequence[Nic]:
        with self._session(f"list the NICs on {host!r}") as session:
            pool = Pool(session)
            return nics.listed(pool, pool.host(host), self.settings.devices)

    def connect(self, nic: Nic, connected: bool) -> None:
        verb = "connect" if connected else "disconnect"
        with self._session(f"{verb} the NIC {nic.mac_address} of {nic.instance}") as session:
            _attempted(session, lambda pool, undo: nics.connect(pool, nic.device, connected))

    def lock(self, nic: Nic, addresses: Sequence[str] | None) -> None:
        with self._session(f"lock the NIC {nic.mac_address} of {nic.instance}") as session:
            _attempted(session, lambda pool, undo: nics.lock(pool, nic.device, addresses))

    def close(self) -> None:
        self._sessions.close()

    @contextmanager
    def _session(self, action: str) -> Iterator[Session]:
        try:
            with self._sessions.borrow() as session:
                yield session
        except PlugError as error:
            kind = PlugUncertain if isinstance(error, PlugUncertain) else PlugError
            raise kind(f"Cannot {action}: {error}") from None


def _attempted(session: Session, attempt: Callable[[Pool, ExitStack], T]) -> T:
    """Run an attempt, undo it if it fails, and repeat it if it only lost a race."""
    pause, left_behind = 0.02, False
    while True:
        undo = ExitStack()
        try:
            return attempt(Pool(session), undo)
        except BaseException as error:
            undone = False
            with session.tidying():
                undo.close()
                undone = True
            left_behind |= not undone
            raced = isinstance(error, Refused) and error.code in _RACES
            # Stop early enough to give xapi's reason, not a time-out.
            if not raced or session.seconds_left < 2 * pause + 0.5:
                if left_behind and isinstance(error, PlugError):
                    raise PlugUncertain(
                        f"{error} Undoing it failed too, so unplug the port or release the "
                        "network later."
                    ) from None
                raise
        time.sleep(pause)
        pause *= 2
