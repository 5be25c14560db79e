"""Guests: places on a host, whose NIC is made as a compute service would have it made."""

import shutil
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from quantum.client import Client
from quantum.errors import PortNotFound
from quantum.files import write_atomically
from quantum.lab.errors import LabError
from quantum.lab.machines import Host
from quantum.lab.places import Place
from quantum.lab.processes import wait_until
from quantum.vif import Vif, load_driver

_RECORD = "guest.json"
WIRING_SECONDS = 20  # It takes milliseconds, or a few seconds on an emulated machine.

_driver = cache(load_driver)  # Finding one reads every installed package's metadata.


class GuestRecord(msgspec.Struct, frozen=True, kw_only=True):
    vif: Vif
    """Kept so that a guest can start and stop while the server is away."""
    owns_port: bool

    @classmethod
    def read(cls, folder: Path) -> "GuestRecord":
        return msgspec.json.decode((folder / _RECORD).read_bytes(), type=cls)

    def write(self, folder: Path) -> None:
        write_atomically(folder / _RECORD, msgspec.json.encode(self))


class Guest(Place):
    """On its host, `ip netns` and the VIF driver know it by its name."""

    def __init__(self, folder: Path, host: Host, record: GuestRecord, api: Client) -> None:
        super().__init__(folder, host)
        self.host = host
        self.vif = record.vif
        self.port_id = record.vif.port_id
        self.mac = record.vif.mac_address
        self.device = record.vif.device
        self.addresses = [address.ip_address for address in record.vif.addresses]
        self._owns_port = record.owns_port
        self._api = api

    @property
    def address(self) -> str:
        """The first of its addresses."""
        if not self.addresses:
            raise LabError(f"{self.name} has no address, as its network had no subnet.")
        return self.addresses[0]

    def start(self, *, wait: bool = True, seconds: float = WIRING_SECONDS) -> None:
        """Make its namespaces and plug its NIC. With `wait`, return once its port is ACTIVE."""
        with ExitStack() as undo:
            if not self.running:
                self._forget_name()
                undo.callback(self.stop)
                self.open()
                self.host.run("ip", "netns", "attach", self.name, str(self.holder.pid))
            self.host.call(_driver(self.vif.driver).plug, self.vif, self.name)
            if wait:
                wait_for_port(self._api, self.port_id, "ACTIVE", seconds)
            undo.pop_all()

    def stop(self) -> None:
        """Switch it off. It keeps its port."""
        self.close()
        if self.host.running:
            self.host.call(_driver(self.vif.driver).unplug, self.vif, self.name)
            self._forget_name()

    def remove(self) -> None:
        """Switch it off for good. Its port is deleted too, unless the guest was given one."""
        if self._owns_port:
            with suppress(PortNotFound):
                self._api.delete("port", self.port_id)
        self.stop()
        shutil.rmtree(self.folder)

    def _forget_name(self) -> None:
        if self.host.call(Path("/run/netns", self.name).exists):
            self.host.run("ip", "netns", "del", self.name)


def wait_for_port(
    api: Client, port_id: str, status: str, seconds: float = WIRING_SECONDS
) -> dict[str, Any]:
    port: dict[str, Any] = {}

    def reached() -> bool:
        port.update(api.get("port", port_id))
        return bool(port["status"] == status)

    if not wait_until(reached, seconds):
        reason = port["status_reason"] or "its host has given no reason"
        raise LabError(f"Port {port_id} is {port['status']}, not {status}: {reason.rstrip('.')}.")
    return port
