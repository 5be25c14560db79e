"""One segment's namespace, dnsmasq and files."""

import os
import shutil
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from signal import SIGHUP
from typing import NamedTuple

from quantum.model.hoststate import Endpoint
from quantum_agents import spaces
from quantum_agents.anycast import Anycast
from quantum_agents.daemons import Daemon, account
from quantum_agents.dhcp.book import Book, Held, Owner, put
from quantum_agents.dhcp.releases import release
from quantum_agents.dhcp.scope import DEVICE, HOSTS, MAC, NAMES, OPTIONS, Entry, Scope
from quantum_agents.dhcp.solicits import Solicits
from quantum_agents.layouts import Layout, Route
from quantum_agents.service import leg_name
from quantum_agents.spaces import Space

# Not the agent's state folder, which dnsmasq cannot enter once it has given up root. These files
# last as long as the namespaces do.
FOLDER = Path("/run/quantum-dhcp")
_PREFIX = "quantum-dhcp-"
_CONFIG = "dnsmasq.conf"


class Duty(NamedTuple):
    """Whom this host serves on a segment."""

    scope: Scope
    local: Sequence[Endpoint]
    expected: Sequence[Endpoint]
    """They are about to move here, or have just left. Another host answers them."""
    distant: Sequence[Endpoint]
    named: Sequence[Endpoint]


def leg_of(segment_id: str) -> str:
    return leg_name("dhcp", segment_id)


def left_over() -> set[str]:
    """The segments of which an earlier run has left anything."""
    names = {name.removeprefix(_PREFIX) for name in spaces.names(_PREFIX)}
    return names | {path.name for path in FOLDER.glob("*")}


class Site:
    def __init__(self, segment_id: str, host: str, lease_seconds: int) -> None:
        self.space = Space(_PREFIX + segment_id)
        self.leg = leg_of(segment_id)
        self._host = host
        self._folder = FOLDER / segment_id
        self._dnsmasq = Daemon("dnsmasq", self._folder / "dnsmasq.pid")
        self.book = Book(self._folder, lease_seconds)
        self._solicits = Solicits()
        self._scope: Scope | None = None
        self._anycast: Anycast | None = None
        self._layout: Layout | None = None
        self._parts: dict[str, tuple[Endpoint, Entry]] = {}
        self._names: dict[str, tuple[Endpoint, str]] = {}
        self._written: dict[str, str] = {}
        self._must_restart = False
        self._announced = False
        self._released: set[Held] = set()
        self._overdue: set[Held] = set()

    @property
    def stirred(self) -> bool:
        """Whether `tend` has work. Any thread may ask."""
        return self.book.stirred or self._solicits.waiting

    def fault_of(self, port_id: str) -> str:
        return self._parts[port_id][1].fault if port_id in self._parts else ""

    def settle(self, duty: Duty) -> None:
        """Change what differs. dnsmasq starts again only if the subnets have changed."""
        scope = duty.scope
        if scope is not self._scope:
            self._scope, self._parts, self._names = scope, {}, {}
        self._parts = {
            port.id: was if was and was[0] is port else (port, scope.entry(port))
            for port in (*duty.local, *duty.expected, *duty.distant)
            for was in [self._parts.get(port.id)]
        }
        self._names = {
            port.id: was if was and was[0] is port else (port, scope.names(port))
            for port in duty.named
            for was in [self._names.get(port.id)]
        }
        self._make_folder()
        self.book.read()  # While the addresses are still known as their former owners'.
        self.book.assign(
            {
                address: Owner(port.id, port.mac_address)
                for port, entry in self._parts.values()
                for address in entry.addresses
            }
        )
        entries = [entry for _, entry in self._parts.values()]
        changed = self._write(
            {
                HOSTS: "".join(entry.host for entry in entries),
                OPTIONS: scope.options() + "".join(entry.options for entry in entries),
                NAMES: "".join(text for _, text in self._names.values()),
            }
        )
        # A running dnsmasq learns of a guest before the leg lets it hear that guest.
        if changed:
            self._dnsmasq.signal(SIGHUP)
        self._lay_out(duty)
        self._run(scope)
        if scope.leases_ipv6 and not self._solicits.listening:
            self.space.call(self._solicits.listen)

    def tend(self) -> None:
        """Read the leases, and end those that stand in a new owner's way."""
        self.book.read()
        self.book.supersede(self._solicits.take())
        stale = set(self.book.stale)
        if self._scope and (fresh := stale - self._released):
            with self.space.entered():
                for held in fresh:
                    with suppress(OSError, ValueError):  # `damage` will find that it remains.
                        release(held, self._scope)
        self._released = stale

    def announce(self) -> None:
        """Draw distant guests from the network host that served them before. The leg is wired."""
        if self._anycast:
            if self._anycast.distant and not self._announced:
                self._anycast.announce(self.space)
            self._announced = bool(self._anycast.distant)

    def damage(self) -> str:
        """What is amiss, if anything. The next `settle` mends it."""
        overdue, self._overdue = self._overdue & self._released, self._released
        if damage := self.space.damage():
            self._layout, self._announced = None, False
        elif not self._dnsmasq.running:
            damage = "its dnsmasq has ended"
        elif overdue:
            damage = f"its dnsmasq keeps a stale lease on {overdue.pop().address}"
        elif not all(path.exists() for path in (self.book.path, *self._paths)):
            damage = "a file of its dnsmasq was deleted"
        if damage:
            self._must_restart, self._written = True, {}
        return damage

    def distrust(self) -> None:
        """The next `settle` takes nothing for done."""
        self._layout, self._announced, self._written = None, False, {}

    def remove(self) -> None:
        self._dnsmasq.stop()
        self._solicits.close()
        self.space.remove()
        with suppress(FileNotFoundError):
            shutil.rmtree(self._folder)

    @property
    def _paths(self) -> list[Path]:
        return [self._folder / name for name in self._written]

    def _make_folder(self) -> None:
        if not self._folder.exists():
            self._written = {}
            self._folder.mkdir(parents=True)
            FOLDER.chmod(0o755)
            self._folder.chmod(0o750)
            os.chown(self._folder, -1, account().group_id)

    def _write(self, texts: Mapping[str, str]) -> bool:
        changed = {name: text for name, text in texts.items() if self._written.get(name) != text}
        for name, text in changed.items():
            put(self._folder / name, text.encode())
        self._written.update(changed)
        return bool(changed)

    def _lay_out(self, duty: Duty) -> None:
        def heard(ports: Sequence[Endpoint]) -> frozenset[str]:
            macs = (mac for port in ports for mac in port.mac_addresses)
            return frozenset(filter(MAC.fullmatch, macs))

        self._anycast = anycast = Anycast(
            name=DEVICE,
            leg=self.leg,
            host=self._host,
            mac_address=duty.scope.service.mac_address,
            mtu=duty.scope.network.mtu,
            addresses=duty.scope.addresses,
            local=heard(duty.local),
            distant=heard(duty.distant),
        )
        layout = Layout(
            devices=anycast.devices,
            tables=(anycast.table,),
            routes=tuple(Route(destination=cidr, device=DEVICE) for cidr in duty.scope.foreign),
        )
        if layout != self._layout:
            self._layout = None
            self._must_restart |= self.space.apply(layout)
            self._layout = layout

    def _run(self, scope: Scope) -> None:
        index = self.space.call(socket.if_nametoindex, DEVICE)
        # Its sockets are tied to the namespace and the device, so it must start again with them.
        config = f"# For device {index} of {self.space.identity}.\n{scope.config(self._folder)}"
        path = self._folder / _CONFIG
        with suppress(FileNotFoundError):
            if not self._must_restart and self._dnsmasq.running and path.read_text() == config:
                return
        self._dnsmasq.stop()
        self._solicits.close()
        self.book.read()
        put(self.book.path, self.book.rebuilt(scope.duid).encode())
        put(path, config.encode())
        self._dnsmasq.start(
            self.space.name,
            f"--conf-file={path}",
            f"--pid-file={self._dnsmasq.pid_file}",
            *account().arguments,
        )
        self._must_restart = False
