"""Guests: places whose NICs are made as a compute service would have them made."""

import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from quantum.client import Client
from quantum.errors import PortNotFound, QuantumError
from quantum.files import write_atomically
from quantum.lab import linux, nics, sshd, tagger
from quantum.lab.errors import LabError
from quantum.lab.machines import PYTHON, Host, Switch
from quantum.lab.nics import Interface, Nic
from quantum.lab.places import Part, Place
from quantum.lab.processes import Process, wait_until
from quantum.vif import load_driver

_RECORD = "guest.json"
_STDIN = "/proc/self/fd/0"
WIRING_SECONDS = 20  # It takes milliseconds, or a few seconds on an emulated machine.

_MASQUERADE = """table ip nat {
    chain out { type nat hook postrouting priority srcnat; oifname eth1 masquerade; }
}
"""

_driver = cache(load_driver)  # Finding one reads every installed package's metadata.


class GuestRecord(msgspec.Struct, frozen=True, kw_only=True):
    nics: tuple[Nic, ...]
    booted_on: str = ""
    """The host that holds its processes, if it has moved away while running."""
    routes: bool = False
    """It is a hardware gateway, with NAT out of eth1."""

    @classmethod
    def read(cls, folder: Path) -> "GuestRecord":
        return msgspec.json.decode((folder / _RECORD).read_bytes(), type=cls)

    def write(self, folder: Path) -> None:
        write_atomically(folder / _RECORD, msgspec.json.encode(self))


class AnyGuest(Place, ABC):
    """What is said of its NIC is said of the first. `interfaces` has them all."""

    def __init__(self, folder: Path, within: Place, record: GuestRecord, api: Client) -> None:
        super().__init__(folder, within)
        self._api = api
        self._take(record.nics)

    def _take(self, its_nics: tuple[Nic, ...]) -> None:
        self._nics = its_nics
        self.interfaces = [Interface(self, f"eth{n}", nic) for n, nic in enumerate(its_nics)]
        self.eth0 = first = self.interfaces[0]
        self.port_id, self.mac, self.addresses = first.port_id, first.mac, first.addresses
        self.vif = first.nic.vif
        self.device = self.vif.device

    @property
    def address(self) -> str:
        """The first of its addresses."""
        if not self.addresses:
            raise LabError(f"{self.name} has no address, as its network had no subnet.")
        return self.addresses[0]

    def start(self, *, wait: bool = True, seconds: float = WIRING_SECONDS) -> None:
        """Make its namespaces and plug its NICs. With `wait`, return once they are ready to use."""
        with ExitStack() as undo:
            if not self.running:
                undo.callback(self.stop)
                self._switch_on()
                nics.prepare(self, self._nics)
            for nic in self._nics:
                self._plug(nic)
            for interface in self.interfaces:
                if wait and interface.nic.vif.host:
                    wait_for_port(self._api, interface.port_id, "ACTIVE", seconds)
                interface.ask()
            for interface in self.interfaces if wait else ():
                interface.wait(seconds)
            sshd.start(self)
            undo.pop_all()

    def stop(self) -> None:
        """Switch it off. It keeps its ports."""
        self.close()
        for nic in self._nics:
            if (place := self._end_of(nic)).running:
                place.call(_driver(nic.vif.driver or "netns").unplug, nic.vif, self.name)
                self._forget_name(place)

    def remove(self) -> None:
        """Switch it off for good. Its ports are deleted too, but for any that it was given."""
        for nic in self._nics:
            if nic.owns_port:
                with suppress(PortNotFound):
                    self._api.delete("port", nic.vif.port_id)
        self.stop()
        shutil.rmtree(self.folder)

    @abstractmethod
    def _end_of(self, nic: Nic) -> Place:
        """Where the NIC's other end is. There, `ip netns` knows the guest by its name."""

    def _switch_on(self) -> None:
        for place in {self._end_of(nic) for nic in self._nics}:
            self._forget_name(place)
        self.open()

    def _plug(self, nic: Nic) -> None:
        place = self._end_of(nic)
        if not place.call(Path("/run/netns", self.name).exists):
            self._name_on(place)
        place.call(_driver(nic.vif.driver or "netns").plug, nic.for_driver, self.name)

    def _name_on(self, place: Place) -> None:
        # The guest's own process may be another host's, so a shell stands in for it.
        attach = ["sh", "-c", 'ip netns attach "$0" $$', self.name]
        _run_with_network_of(self, place, "nsenter", f"--net={_STDIN}", *attach)

    def _forget_name(self, place: Place) -> None:
        if place.call(Path("/run/netns", self.name).exists):
            place.run("ip", "netns", "del", self.name)


class TrunkGuest(AnyGuest):
    """Cabled straight to the hardware switches, as one on ESX is. No agent knows of its NICs."""

    def __init__(
        self, folder: Path, switches: Mapping[str, Switch], record: GuestRecord, api: Client
    ) -> None:
        """`switches` are by physical network."""
        self._switches = switches
        self._routes = record.routes
        super().__init__(folder, self._end_of(record.nics[0]), record, api)

    def _end_of(self, nic: Nic) -> Place:
        if (name := nic.vif.segment.physical_network or "") not in self._switches:
            raise LabError(f"No hardware switch carries the network {nic.vif.network_id}.")
        return self._switches[name]

    def _switch_on(self) -> None:
        super()._switch_on()
        if self._routes:
            self.call(linux.sysctl, {"ipv4/ip_forward": 1, "ipv6/conf/all/forwarding": 1})
            self.run("nft", "-f", "-", input=_MASQUERADE)

    def _plug(self, nic: Nic) -> None:
        # Neither the tagger nor a switch in userspace would finish its checksums.
        super()._plug(replace(nic, vif=replace(nic.vif, details={"datapath_type": "netdev"})))
        switch, link = self._end_of(nic), f"link set {nic.vif.device}"
        if vlan := nic.vif.segment.segmentation_id:
            switch.ip(f"{link} addrgenmode none", f"{link} arp off up")
            command = [*PYTHON, tagger.__name__, nic.vif.device, str(vlan), switch.name]
            Part(switch, nic.vif.device, command, tagger.READY).start()
        else:
            switch.ip(f"{link} addrgenmode none", f"{link} master {switch.name} up")

    def stop(self) -> None:
        super().stop()
        for nic in self._nics:
            Part(self._end_of(nic), nic.vif.device, []).stop()


class Guest(AnyGuest):
    """A guest on a host."""

    def __init__(
        self, folder: Path, host: Host, booted_on: Host, record: GuestRecord, api: Client
    ) -> None:
        super().__init__(folder, booted_on, record, api)
        self.host = host

    def move(self, target: Host, seconds: float = WIRING_SECONDS) -> None:
        """Move it while it runs, as a compute service would. A failure leaves it where it was."""
        source, api = self.host, self._api
        ports = [nic.vif.port_id for nic in self._nics]
        if target == source:
            raise LabError(f"{self} is on {target} already.")
        for place in (source, self, target):
            if not place.running:
                raise LabError(f"{place} is off. Run `quantum lab start {place}`.")
        if self._plugged():
            raise LabError(f"{self} has NICs from `quantum plug`. Unplug those first.")

        def unbind(port: str, host: Host) -> None:
            api.request("DELETE", f"/ports/{port}/bindings/{host}", reply=type(None))

        def activate(port: str, host: Host) -> None:
            api.request("PUT", f"/ports/{port}/bindings/{host}/activate", reply=dict)

        with ExitStack() as undo:
            for port in ports:
                binding = {"binding": {"host": target.name}}
                api.request("POST", f"/ports/{port}/bindings", binding, reply=dict)
                undo.callback(if_possible, unbind, port, target)
                api.wait_for(port, "ready", host=target.name, timeout=seconds)
            moved = [
                replace(nic, vif=api.vif(nic.vif.port_id, host=target.name)) for nic in self._nics
            ]
            self._carry(source, target)
            undo.callback(if_possible, self._carry, target, source)
            for port in ports:
                api.wait_for(port, "active", host=target.name, timeout=seconds)
                activate(port, target)
                undo.callback(if_possible, activate, port, source)
            undo.pop_all()
        self.host = target
        self._take(tuple(moved))
        self._save()
        for port in ports:
            unbind(port, source)

    def remove(self) -> None:
        with suppress(QuantumError):  # With its agent away, a VIF goes when that returns.
            for vif in self._plugged():
                path, wait = f"/vifs/{vif['id']}", {"timeout": 5}
                if_possible(partial(self._api.request, "DELETE", path, query=wait, reply=object))
        super().remove()

    def _end_of(self, nic: Nic) -> Place:
        return self.host

    def _switch_on(self) -> None:
        self._within = self.host
        self.holder = Process(self.holder.record, self.host.holder)
        self._take(self._nics)  # Its clients are found through the holder.
        self._save()
        super()._switch_on()

    def _plugged(self) -> list[dict[str, Any]]:
        return self._api.list("vif", instance=self.name, host=self.host.name)

    def _save(self) -> None:
        booted_on = self._within.name if self._within and self._within != self.host else ""
        GuestRecord(nics=self._nics, booted_on=booted_on).write(self.folder)

    def _carry(self, source: Host, target: Host) -> None:
        """Only the NICs' host ends move, so the guest keeps its sockets."""
        self._forget_name(target)
        self._name_on(target)
        for nic in self._nics:
            # Without the source agent's mark, the target's takes it for the new device that it is.
            link = ["ip", "link", "set", "dev", nic.vif.device, "alias", "", "netns", _STDIN]
            _run_with_network_of(target, source, *link)
        self._forget_name(source)


def _run_with_network_of(place: Place, host: Place, *command: str) -> None:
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
