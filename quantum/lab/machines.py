"""The lab's physical side: three switches, and the server and hosts that are cabled to them."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from quantum.files import write_atomically
from quantum.hints import nearest, shown
from quantum.lab import linux
from quantum.lab.errors import LabError
from quantum.lab.places import Part, Place

Sections = Mapping[str, Mapping[str, object]]
"""A config file: for each section, its keys."""

MAX_HOSTS = 200
SERVER_NUMBER = 201
RELAY_NUMBER = 254
SERVER_PORT = 9696
METADATA_ADDRESS = "198.19.255.254"
"""Not the usual one: this machine may itself be a cloud's guest, with a real service there."""

PYTHON = (sys.executable, "-P", "-m")  # -P keeps the working folder off the import path.


def management_address(number: int) -> str:
    """From the range set aside for test equipment (RFC 2544), to stay clear of guests' subnets."""
    return f"198.18.0.{number}"


class Switch(Place):
    """A hardware switch that passes every VLAN: a bridge with a port named after each machine."""

    def start(self, lifeline: int | None = None) -> None:
        self.open(lifeline)
        self.ip(
            f"link add {self.name} address 02:00:00:00:00:fe type bridge mcast_snooping 0",
            f"link set {self.name} addrgenmode none",
            f"link set {self.name} up",
        )


class Machine(Place):
    """A computer with one of Quantum's programs. Its folder is its disk, and outlasts a `stop`."""

    def __init__(
        self, folder: Path, number: int, switches: Sequence[Switch], program: str, ready: str
    ) -> None:
        """`switches` are those that eth0, eth1... lead to. The first is the management network."""
        super().__init__(folder, switches[0])
        self.address = management_address(number)
        self.config = folder / f"{program}.conf"
        self.state_dir = folder / "state"
        self._number = number
        self._switches = switches
        config = str(self.inside / self.config.name)
        self.daemon = Part(self, program, [*PYTHON, "quantum", program, "--config", config], ready)
        self.parts = [self.daemon]
        """In the order in which they start."""

    def part(self, name: str) -> Part:
        parts = {part.name: part for part in self.parts}
        if name not in parts:
            raise LabError(f"{self.name} runs no {shown(name)}. {nearest(name, parts)}")
        return parts[name]

    def configure(self, own: Sections, more: Sections) -> None:
        lines = []
        for section in {**own, **more}:
            keys = {**own.get(section, {}), **more.get(section, {})}
            lines += [f"[{section}]", *(f"{key} = {value}" for key, value in keys.items()), ""]
        self.folder.mkdir(exist_ok=True)
        write_atomically(self.config, "\n".join(lines))

    def power_on(self) -> None:
        """Bring up the machine itself, and none of its parts."""
        if self.running:
            return
        if self.holder.record.exists():
            self._uncable()
        self.open()
        try:
            self._cable()
        except BaseException:
            self.close()
            raise

    def start(self) -> None:
        """Start the machine and its parts, or whichever of them are not running."""
        self.power_on()
        for part in self.parts:
            part.start()

    def stop(self) -> None:
        """Cut the power: processes, devices and guests go at once."""
        self.close()
        self._uncable()

    def reboot(self) -> None:
        self.stop()
        self.start()

    def _cable(self) -> None:
        # The pairs are made in the management network, which can see every place's processes. Its
        # own comes last, as the name must be free there. The indexes are chosen because the kernel
        # is up to a second late with the carrier of a veth whose peer has the same one.
        for n, switch in reversed(list(enumerate(self._switches))):
            self._switches[0].ip(
                f"link add {self.name} index {1000 * (n + 1) + self._number} mtu 9000 "
                f"netns {switch.holder.pid if n else 1} "
                f"type veth peer name eth{n} mtu 1500 netns {self.holder.pid}"
            )
            switch.ip(
                f"link set {self.name} addrgenmode none",
                f"link set {self.name} master {switch.name} up",
            )
        # Or a router on a flat network would give the host itself an address there.
        self.call(
            linux.sysctl, {f"ipv6/conf/eth{n}/accept_ra": 0 for n in range(1, len(self._switches))}
        )
        # A new MAC after a reboot would be out of reach until its neighbours' caches expired.
        self.ip(
            f"link set eth0 address 02:00:00:00:00:{self._number:02x} up",
            f"address add {self.address}/24 dev eth0",
        )

    def _uncable(self) -> None:
        """A dead namespace's devices linger for as long as anything holds a socket of it."""
        for switch in self._switches:
            switch.run("ip", "link", "del", self.name, check=False)


class Host(Machine):
    """A machine that runs guests."""

    def __init__(self, folder: Path, number: int, switches: Sequence[Switch], ovs: bool) -> None:
        super().__init__(folder, number, switches, "agent", ready="agent is ready")
        self.agent = self.daemon
        if ovs:
            self.parts[:0] = [
                Part(self, name, ["sh", "-c", script], ready=f"|{name} (Open vSwitch)")
                for name, script in _OVS.items()
            ]


_OVS_OPTIONS = "--pidfile --no-chdir -vsyslog:off -vconsole:info"
_OVS = {
    "ovsdb-server": "{ [ -e conf.db ] || ovsdb-tool create conf.db; } && exec ovsdb-server "
    f"conf.db --remote=punix:/run/openvswitch/db.sock {_OVS_OPTIONS}",
    "ovs-vswitchd": f"ovs-vsctl --no-wait init && exec ovs-vswitchd {_OVS_OPTIONS}",
}
