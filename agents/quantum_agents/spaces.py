"""The network namespaces that services live in. They have names, and so outlive the agent."""

import ctypes
import errno
import fcntl
import os
import socket
import struct
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from quantum_agents import survey
from quantum_agents.layouts import (
    Device,
    Found,
    Layout,
    Table,
    device_commands,
    route_commands,
    rule_commands,
    table_commands,
)
from quantum_agents.switch import SwitchUnavailable
from quantum_agents.switches import programs, ruleset

T = TypeVar("T")

_FOLDER = Path("/run/netns")
_PREFIX = "quantum-"
_CLONE_NEWNET = 0x4000_0000
_SIOCETHTOOL, _ETHTOOL_STXCSUM = 0x8946, 0x17
# A veth whose ends have the same index gets its carrier a second late. No host counts this high.
_FIRST_INDEX = 1 << 30

# A new namespace copies much from the host, which may be set up in any way.
_SYSCTLS = {
    "ipv4/ip_forward": "0",
    **{
        f"{family}/conf/{devices}/{name}": value
        for devices in ("all", "default")
        for family, name, value in (
            ("ipv4", "rp_filter", "0"),
            ("ipv4", "arp_ignore", "1"),
            ("ipv4", "arp_announce", "2"),
            ("ipv4", "proxy_arp", "0"),
            ("ipv4", "send_redirects", "0"),
            ("ipv4", "promote_secondaries", "1"),
            ("ipv6", "disable_ipv6", "0"),
            ("ipv6", "accept_ra", "0"),
            ("ipv6", "accept_dad", "0"),
        )
    },
    "ipv4/conf/default/accept_redirects": "0",
    "ipv6/conf/default/accept_redirects": "0",
    "ipv6/conf/default/addr_gen_mode": "1",
    **{f"bridge/bridge-nf-call-{kind}tables": "0" for kind in ("ip", "ip6", "arp")},
}

_libc = ctypes.CDLL(None, use_errno=True)


class SpaceError(Exception):
    """Something could not be done in a namespace. Its text is a whole sentence."""


def require() -> None:
    programs.require("ip")
    programs.require("nft")


def names(prefix: str) -> list[str]:
    """The namespaces whose names start so, whichever run of the agent made them."""
    return sorted(path.name for path in _FOLDER.glob(f"{prefix}*"))


@contextmanager
def nameless() -> Iterator[str]:
    """Put this thread in a new namespace. Gives a path by which programs can name the old one."""
    with Path("/proc/thread-self/ns/net").open("rb") as home:
        if _libc.unshare(_CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        try:
            yield f"/proc/{os.getpid()}/fd/{home.fileno()}"
        finally:
            _setns(home.fileno())


class Space:
    """Its owner keeps one, which remembers what was applied. Any other only enters."""

    def __init__(self, name: str) -> None:
        if not name.startswith(_PREFIX):
            raise ValueError(f"{name} is not a name for one of Quantum's namespaces.")
        self.name = name
        self.path = _FOLDER / name
        self._layout: Layout | None = None
        self._identity: int | None = None
        self._tables: tuple[Table, ...] = ()
        self._generation: int | None = None

    @property
    def identity(self) -> int | None:
        """None if it does not exist. Two that exist, or that a socket keeps alive, differ."""
        try:
            found = self.path.stat()
        except FileNotFoundError:
            return None
        mounted = found.st_dev == Path("/proc/thread-self/ns/net").stat().st_dev
        return found.st_ino if mounted else None

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Sockets that this thread opens meanwhile, and programs that it starts, stay inside."""
        try:
            with Path("/proc/thread-self/ns/net").open("rb") as home, self.path.open("rb") as there:
                _setns(there.fileno())
                try:
                    yield
                finally:
                    _setns(home.fileno())
        except OSError as error:
            raise SpaceError(f"In the namespace {self.name}: {error}.") from error

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        with self.entered():
            return function(*arguments)

    def run(
        self, program: str, *arguments: str, text: str = "", fine: Container[int] = (0,)
    ) -> str:
        with self.entered():
            return self._run(program, *arguments, text=text, fine=fine)

    def ip(self, *lines: str) -> None:
        if lines:
            self.run("ip", "-batch", "-", text="\n".join([*lines, ""]))

    def nft(self, *lines: str) -> None:
        if lines:
            with self.entered(), self._blamed():
                ruleset.load("\n".join([*lines, ""]))

    def survey(self) -> Found:
        return self.call(survey.survey)

    def apply(self, layout: Layout) -> bool:
        """Make it, if need be, and change only what is not as laid out. True if it is new."""
        self._layout = None
        if new := self.identity is None:
            self._forget_name()
            self._run("ip", "netns", "add", self.name)
        if new or self._identity != self.identity:
            self._identity, self._generation = self.identity, None
        self._set_sysctls(layout.sysctls)
        self._load(layout.tables)  # First, so that no device is ever without its rules.
        found = self.survey()
        if self._make_devices(layout, found):
            self._set_sysctls(layout.sysctls)
            found = self.survey()
        with self.entered():
            _compute_checksums(device.name for device in layout.devices if device.peer)
        if commands := list(device_commands(layout, found)):
            self.ip(*commands)
            found = self.survey()
        self.ip(*route_commands(layout, found))
        for version in (4, 6):
            if commands := list(rule_commands(layout, found, version)):
                self.run("ip", f"-{version}", "-batch", "-", text="\n".join([*commands, ""]))
        self._layout = layout
        return new

    def damage(self) -> str:
        """What has become of it since `apply` worked, in a few words. It runs no program."""
        layout = self._layout
        if layout is None:
            return ""
        if self.identity != self._identity:
            return "it was deleted"
        try:
            with self.entered():
                if survey.rules_generation() != self._generation:
                    return "its nftables rules were changed"
                found = survey.survey()
                wrong = _wrong_sysctls(layout.sysctls)
        except SpaceError as error:
            return str(error)
        own = [device.name for device in layout.devices if device.peer or device.kind != "veth"]
        if lost := [name for name in own if name not in found.devices]:
            return f"its device {lost[0]} was deleted"
        rules = [*rule_commands(layout, found, 4), *rule_commands(layout, found, 6)]
        if needed := [*device_commands(layout, found), *route_commands(layout, found), *rules]:
            return f"it needs `ip {needed[0]}`"
        return f"{next(iter(wrong))} was changed" if wrong else ""

    def remove(self) -> None:
        """Its legs go at once, even if a process or a socket keeps the rest alive."""
        self._layout = None
        if self.identity is not None:
            found = self.survey().devices
            self.ip(*(f"link del {name}" for name in found if found[name].kind == "veth"))
        self._forget_name()

    def _forget_name(self) -> None:
        if self.path.exists():
            self._run("ip", "netns", "del", self.name)

    def _set_sysctls(self, wanted: Mapping[str, str]) -> None:
        with self.entered():
            for path, value in _wrong_sysctls(wanted).items():
                Path(path).write_text(value)

    def _load(self, tables: tuple[Table, ...]) -> None:
        with self.entered():
            if (before := survey.rules_generation()) != self._generation:
                self._tables = tuple(
                    Table(family=family, name=name, body="")
                    for family, name in survey.table_names()
                    if name.startswith("quantum_")
                )
            self._generation = None
            commands = list(table_commands(tables, self._tables))
            self.nft(*commands)
            # The generation is worked out, not read again, which could hide someone else's change.
            self._tables, self._generation = tables, before + bool(commands)

    def _make_devices(self, layout: Layout, found: Found) -> bool:
        wanted = {device.name: device for device in layout.devices}
        stale = [
            name
            for name, now in found.devices.items()
            if now.kind in ("veth", "bridge")
            and (
                (device := wanted.get(name)) is None
                or device.kind != now.kind
                or (device.peer and _peer_index(device) != now.peer_index)
            )
        ]
        self.ip(*(f"link del {name}" for name in stale))
        index = max(_FIRST_INDEX, *(device.index for device in found.devices.values()))
        commands = []
        for device in layout.devices:
            if device.name in found.devices and device.name not in stale:
                continue
            index += 1
            start = f"link add {device.name} index {index} netns {self.name} mtu {device.mtu}"
            if device.kind == "bridge":
                commands.append(f"{start} type bridge mcast_snooping 0")
            elif device.peer:
                commands.append(f"{start} type veth peer {self._clear_way_for_peer(device)}")
        if commands:
            self._run("ip", "-batch", "-", text="\n".join([*commands, ""]))
        return bool(stale or commands)

    def _clear_way_for_peer(self, device: Device) -> str:
        """Its name may be held for a namespace that was deleted, and that lingers."""
        if _peer_index(device):
            run = Space(device.peer_space).run if device.peer_space else self._run
            run("ip", "link", "del", device.peer, fine=(0, 1, 2))
        if device.peer_space:
            return f"name {device.peer} mtu {device.mtu} netns {device.peer_space}"
        # A bridge takes the lowest MAC among its ports, and the host's own must not change.
        return f"name {device.peer} mtu {device.mtu} address fe:{os.urandom(5).hex(':')}"

    def _run(
        self, program: str, *arguments: str, text: str = "", fine: Container[int] = (0,)
    ) -> str:
        with self._blamed():
            return programs.run(program, *arguments, text=text, fine=fine)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except SwitchUnavailable as error:
            raise SpaceError(f"In the namespace {self.name}, {str(error).rstrip('.')}.") from None


def _setns(namespace: int) -> None:
    if _libc.setns(namespace, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _peer_index(device: Device) -> int:
    with ExitStack() as stack:
        if device.peer_space:
            stack.enter_context(Space(device.peer_space).entered())
        with suppress(OSError):
            return socket.if_nametoindex(device.peer)
    return 0


def _wrong_sysctls(wanted: Mapping[str, str]) -> dict[str, str]:
    wrong = {}
    for name, value in {**_SYSCTLS, **wanted}.items():
        with suppress(FileNotFoundError):
            setting = os.open(path := f"/proc/sys/net/{name}", os.O_RDONLY)
            try:
                if os.read(setting, 64).decode().strip() != value:
                    wrong[path] = value
            finally:
                os.close(setting)
    return wrong


def _compute_checksums(devices: Iterable[str]) -> None:
    """A veth leaves them undone, which DHCP clients and userspace Open vSwitch cannot bear."""
    setting = ctypes.create_string_buffer(struct.pack("II", _ETHTOOL_STXCSUM, 0))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as line:
        for name in devices:
            request = struct.pack("16sP16x", name.encode(), ctypes.addressof(setting))
            try:
                fcntl.ioctl(line, _SIOCETHTOOL, request)
            except OSError as error:
                if error.errno != errno.ENODEV:  # The next audit will find that it has gone.
                    raise
