"""A guest's NIC, and how it comes by its addresses: from real DHCP clients, or set by the lab."""

import os
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from signal import SIGKILL, SIGUSR1, SIGUSR2

import msgspec
from msgspec.structs import replace

from quantum.client import Client
from quantum.lab import kernel, linux
from quantum.lab.errors import LabError
from quantum.lab.places import Part, Place
from quantum.lab.processes import wait_until
from quantum.vif import Vif

_SCRIPT = Path("/run/dhcp-event")  # The lab's own folder may be mounted noexec.
_DHCLIENT_CONF = Path("/run/dhclient.conf")
_ROUTER_SOLICITATION = bytes([133]) + bytes(7)
_SYSCTLS = {
    "ipv4/conf/all/rp_filter": 0,  # Either of two NICs may be the way back.
    "ipv4/conf/default/rp_filter": 0,
    "ipv6/conf/default/accept_dad": 0,  # It would withhold each address for a second.
}


class Nic(msgspec.Struct, frozen=True, kw_only=True):
    vif: Vif
    """Kept so that a guest can start and stop while the server is away."""
    owns_port: bool = False
    dynamic: dict[str, str] = {}
    """The addresses that the guest must ask for, by method: `dhcp`, or an IPv6 mode."""

    @classmethod
    def of(cls, api: Client, port_id: str, *, owns_port: bool, static: bool) -> "Nic":
        dynamic: dict[str, str] = {}
        for fixed in [] if static else api.get("port", port_id)["fixed_ips"]:
            subnet = api.get("subnet", fixed["subnet_id"])
            mode = subnet["ipv6_address_mode"] or subnet["ipv6_ra_mode"]
            method = "dhcp" if subnet["ip_version"] == 4 else mode
            if method and subnet["enable_dhcp"]:
                dynamic.setdefault(method, fixed["ip_address"])
        return cls(vif=api.vif(port_id), owns_port=owns_port, dynamic=dynamic)

    @property
    def for_driver(self) -> Vif:
        """The VIF, less what the guest is to find out for itself."""
        static = (one for one in self.vif.addresses if one.ip_address not in self.dynamic.values())
        return replace(self.vif, addresses=tuple(static))


class Interface:
    """A NIC, seen from inside its guest."""

    def __init__(self, guest: Place, name: str, nic: Nic) -> None:
        self.name = name
        self.nic = nic
        self.port_id = nic.vif.port_id
        self.mac = nic.vif.mac_address
        self.addresses = [address.ip_address for address in nic.vif.addresses]
        self._guest = guest
        self.clients: dict[int, Part] = {}
        """By IP version."""
        if "dhcp" in nic.dynamic:
            asked = ["-O", "mtu", "-O", "staticroutes", "-O", "search"]
            udhcpc = ["busybox", "udhcpc", "-f", "-T", "1", "-A", "1", "-s", str(_SCRIPT), *asked]
            self.clients[4] = Part(guest, f"udhcpc-{name}", [*udhcpc, "-i", name])
        if {"dhcpv6-stateful", "dhcpv6-stateless"} & nic.dynamic.keys():
            stateless = [] if "dhcpv6-stateful" in nic.dynamic else ["-S"]
            own = ["-sf", _SCRIPT, "-cf", _DHCLIENT_CONF, "-lf", f"/run/{name}.leases", "--no-pid"]
            dhclient = ["dhclient", "-6", "-d", *stateless, *map(str, own), name]
            self.clients[6] = Part(guest, f"dhclient-{name}", dhclient)

    def ask(self) -> None:
        """Start whichever of its DHCP clients are not running."""
        for version, client in self.clients.items():
            if not client.running:
                kernel.require(client.command[0])
                self._lease_file(version).unlink(missing_ok=True)
                client.start()

    def wait(self, seconds: float) -> None:
        """Return once it has all that it must ask for."""

        def lacking() -> list[str]:
            unleased = [f"a DHCPv{v} answer" for v in self.clients if not self.lease(v)]
            ipv6 = [address for address in self.nic.dynamic.values() if ":" in address]
            if absent := [address for address in ipv6 if not self._has(address)]:
                self._solicit()
            return absent + unleased

        if not wait_until(lambda: not lacking(), seconds):
            raise LabError(
                f"{self.name} of {self._guest} still lacks {' and '.join(lacking())} after "
                f"{seconds:g} s. `quantum lab logs HOST` shows what its server's agent did."
            )
        if (given := self.lease().get("ip")) != (own := self.nic.dynamic.get("dhcp")):
            raise LabError(f"DHCP gave {self._guest} {given}, but its port has {own}.")

    def lease(self, version: int = 4) -> dict[str, str]:
        """The server's last answer, in the client's own words. Empty while it has no lease."""
        try:
            return dict(re.findall(r"(?m)^(\w+)=(.*)$", self._lease_file(version).read_text()))
        except FileNotFoundError:
            return {}

    def renew(self, version: int = 4, seconds: float = 10) -> bool:
        """Ask again now. Whether an answer came in time."""
        client = self.clients[version]
        self._lease_file(version).unlink(missing_ok=True)
        if version == 4:
            client.signal(SIGUSR1)
        else:  # dhclient takes no orders, and would only confirm a lease that it remembered.
            client.stop(SIGKILL)
            self._guest.call(Path(f"/run/{self.name}.leases").write_text, "")
            client.start()
        return wait_until(lambda: self.lease(version), seconds)

    def release(self, version: int = 4) -> None:
        """Give the address back. `renew` asks for it again."""
        client = self.clients[version]
        if version == 4:
            client.signal(SIGUSR2)
        else:
            client.stop(SIGKILL)
            self._guest.run(*client.command, "-r")
        if not wait_until(lambda: not self.lease(version), 30):
            raise client.failure("kept its lease")

    def _lease_file(self, version: int) -> Path:
        return self._guest.folder / f"{self.name}.lease{version}"

    def _has(self, address: str) -> bool:
        packed = socket.inet_pton(socket.AF_INET6, address).hex()
        return packed in (self._guest.holder.proc / "net/if_inet6").read_text()

    def _solicit(self) -> None:
        """The kernel asked as the link came up, before it was wired, and now waits for 4 s."""
        with self._guest.socket(socket.AF_INET6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as raw:
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, self.name.encode())
            raw.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_MULTICAST_HOPS, 255)
            with suppress(OSError):  # Until it has a link-local address.
                raw.sendto(_ROUTER_SOLICITATION, ("ff02::2", 0))


def prepare(guest: Place, nics: Iterable[Nic]) -> None:
    """Give a guest that has just been switched on a resolv.conf of its own, and its DHCP script."""
    servers = [
        f"nameserver {server}\n"
        for nic in nics
        for address in nic.for_driver.addresses
        for server in address.dns_nameservers
    ]
    for stale in guest.folder.glob("*.resolv"):
        stale.unlink()
    for name in ("static.resolv", "resolv.conf"):
        (guest.folder / name).write_text("".join(servers))
    script = files(__package__).joinpath("dhcp-event.sh").read_text()

    def inside() -> None:
        linux.sysctl(_SYSCTLS)
        _SCRIPT.write_text(script)
        _SCRIPT.chmod(0o755)
        _DHCLIENT_CONF.write_text("also request dhcp6.info-refresh-time;\n")
        Path("/run/guest").symlink_to(guest.inside)
        target = Path(os.path.realpath("/etc/resolv.conf"))
        if target.is_relative_to("/run"):  # Which is the guest's own, and empty.
            target.parent.mkdir(parents=True, exist_ok=True)
            target.touch()
        if target.exists():
            linux.mount(str(guest.inside / "resolv.conf"), str(target), flags=linux.MS_BIND)

    guest.call(inside)
