"""Guests: places on a host, whose NIC is made as a compute service would have it made."""

import shutil
import subprocess
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec

from quantum.client import Client
from quantum.errors import PortNotFound, QuantumError
from quantum.files import write_atomically
from quantum.lab.errors import LabError
from quantum.lab.machines import Host
from quantum.lab.places import Place
from quantum.lab.processes import Process, wait_until
from quantum.vif import Vif, load_driver

_RECORD = "guest.json"
_STDIN = "/proc/self/fd/0"
WIRING_SECONDS = 20  # It takes milliseconds, or a few seconds on an emulated machine.

_driver = cache(load_driver)  # Finding one reads every installed package's metadata.


class GuestRecord(msgspec.Struct, frozen=True, kw_only=True):
    vif: Vif
    """Kept so that a guest can start and stop while the server is away."""
    owns_port: bool
    booted_on: str = ""
    """The host that holds its processes, if it has moved away while running."""

    @classmethod
    def read(cls, folder: Path) -> "GuestRecord":
        return msgspec.json.decode((folder / _RECORD).read_bytes(), type=cls)

    def write(self, folder: Path) -> None:
        write_atomically(folder / _RECORD, msgspec.json.encode(self))


class Guest(Place):
    """On its host, `ip netns` and the VIF driver know it by its name."""

    def __init__(
        self, folder: Path, host: Host, booted_on: Host, record: GuestRecord, api: Client
    ) -> None:
        super().__init__(folder, booted_on)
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
                self._forget_name(self.host)
                undo.callback(self.stop)
                self._within = self.host
                self.holder = Process(self.holder.record, self.host.holder)
                self._save()
                self.open()
            if not self.host.call(Path("/run/netns", self.name).exists):
                self._name_on(self.host)
            self.host.call(_driver(self.vif.driver).plug, self.vif, self.name)
            if wait:
                wait_for_port(self._api, self.port_id, "ACTIVE", seconds)
            undo.pop_all()

    def stop(self) -> None:
        """Switch it off. It keeps its port."""
        self.close()
        if self.host.running:
            self.host.call(_driver(self.vif.driver).unplug, self.vif, self.name)
            self._forget_name(self.host)

    def move(self, target: Host, seconds: float = WIRING_SECONDS) -> None:
        """Move it while it runs, as a compute service would. A failure leaves it where it was."""
        source, api, bindings = self.host, self._api, f"/ports/{self.port_id}/bindings"
        if target == source:
            raise LabError(f"{self} is on {target} already.")
        for place in (source, self, target):
            if not place.running:
                raise LabError(f"{place} is off. Run `quantum lab start {place}`.")
        if self._plugged():
            raise LabError(f"{self} has NICs from `quantum plug`. Unplug those first.")

        def unbind(host: Host) -> None:
            api.request("DELETE", f"{bindings}/{host}", reply=type(None))

        with ExitStack() as undo:
            api.request("POST", bindings, {"binding": {"host": target.name}}, reply=dict)
            undo.callback(if_possible, unbind, target)
            api.wait_for(self.port_id, "ready", target.name, seconds)
            vif = api.vif(self.port_id, target.name)
            self._carry(source, target)
            undo.callback(if_possible, self._carry, target, source)
            api.wait_for(self.port_id, "active", target.name, seconds)
            api.request("PUT", f"{bindings}/{target}/activate", reply=dict)
            undo.pop_all()
        self.host, self.vif = target, vif
        self._save()
        unbind(source)

    def remove(self) -> None:
        """Switch it off for good. Its port is deleted too, unless the guest was given one."""
        with suppress(QuantumError):  # With its agent away, a VIF goes when that returns.
            for vif in self._plugged():
                path, wait = f"/vifs/{vif['id']}", {"timeout": 5}
                if_possible(partial(self._api.request, "DELETE", path, query=wait, reply=object))
        if self._owns_port:
            with suppress(PortNotFound):
                self._api.delete("port", self.port_id)
        self.stop()
        shutil.rmtree(self.folder)

    def _plugged(self) -> list[dict[str, Any]]:
        return self._api.list("vif", instance=self.name, host=self.host.name)

    def _save(self) -> None:
        booted_on = self._within.name if self._within and self._within != self.host else ""
        GuestRecord(vif=self.vif, owns_port=self._owns_port, booted_on=booted_on).write(self.folder)

    def _carry(self, source: Host, target: Host) -> None:
        """Only the NIC's host end moves, so the guest keeps its sockets."""
        self._forget_name(target)
        self._name_on(target)
        # Without the source agent's mark, the target's takes it for the new device that it is.
        link = ["ip", "link", "set", "dev", self.device, "alias", "", "netns", _STDIN]
        _run_with_network_of(target, source, *link)
        self._forget_name(source)

    def _name_on(self, host: Host) -> None:
        # The guest's own process may be another host's, so a shell stands in for it.
        attach = ["sh", "-c", 'ip netns attach "$0" $$', self.name]
        _run_with_network_of(self, host, "nsenter", f"--net={_STDIN}", *attach)

    def _forget_name(self, host: Host) -> None:
        if host.call(Path("/run/netns", self.name).exists):
            host.run("ip", "netns", "del", self.name)


def _run_with_network_of(place: Place, host: Host, *command: str) -> None:
    """Run a command on a host, with the place's network namespace as its standard input."""
    with (place.holder.proc / "ns/net").open("rb") as namespace:
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        child = host.popen(*command, stdin=namespace, text=True, **output)
    if complaint := child.communicate()[0].strip():
        raise LabError(f"`{command[0]}` failed in {host}: {complaint}")


def if_possible(undo: Callable[..., object], *arguments: object) -> None:
    """An undoing that fails must not hide the error that called for it."""
    with suppress(QuantumError):
        undo(*arguments)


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
