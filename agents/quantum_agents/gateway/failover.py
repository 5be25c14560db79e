"""A hot standby for a router, elected by keepalived.

Each of the router's hosts has all of its addresses, routes and rules. A gate on each leg is open
only while that host's keepalived is sending advertisements. So no change to the router concerns
keepalived, a standby is silent, and one that is killed or hangs takes its host off the wire, with
no help from the agent.

keepalived speaks on a veth of its own. Rules copy its frames to and from the router's legs.
"""

import hashlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from ipaddress import IPv6Address
from pathlib import Path
from signal import SIGKILL, SIGTERM
from typing import Literal

from msgspec.structs import replace

from quantum_agents.daemons import Daemon, DaemonFailed
from quantum_agents.layouts import Device, Layout, Table
from quantum_agents.spaces import Space
from quantum_agents.switch import HEARTBEAT_PREFIX

_BEAT, _WIRE = "beat", "beatw"
_ADVERTISEMENT = "ether type ip6 ip6 nexthdr vrrp"
_RESIGNS = "@nh,336,8 0"  # Its priority is 0.
_RESIGN_SECONDS = 0.5
_GATE_MS = 700  # Just over the 0.56 s of silence after which the standby takes over.

# Hosts have the same priority, less their faulty legs, so a sound one is never pre-empted. The
# delay lets a host that has just come back hear the active one. The later announcements win the
# switches back from a deposed host that spoke last. With no router_id, it would first ask DNS for
# one, from inside the router.
_CONFIG = """\
global_defs {{
    router_id quantum
    vrrp_notify_fifo "${{_PWD}}/news"
    vrrp_startup_delay 1
    vrrp_priority -20
    max_auto_priority -1
}}
track_file faults {{
    file "${{_PWD}}/faults"
    weight -1
}}
vrrp_instance router {{
    version 3
    interface {device}
    mcast_src_ip {source}
    virtual_router_id 1
    state BACKUP
    priority 100
    track_file {{
        faults
    }}
    accept
    advert_int 0.1
    down_timer_adverts 5
    higher_prio_send_advert
    garp_master_repeat 2
    garp_master_delay 1
    garp_lower_prio_delay 1
    garp_master_refresh 10
    virtual_ipaddress {{
        {token}
    }}
}}
"""


class Failover:
    """One router's, on one host. It raises `SpaceError` or `DaemonFailed`."""

    def __init__(
        self, space: Space, folder: Path, wake: Callable[[], None], *, router_id: str, host: str
    ) -> None:
        self.changed = False
        """Whether `state` may have a new answer."""
        self._space = space
        self._folder = folder.absolute()
        self._wake = wake
        self._daemon = Daemon("keepalived", folder / "keepalived.pid")
        self._child = Daemon("keepalived", folder / "vrrp.pid")
        self._paths: set[str] = set()
        self._standing = False
        self._news: int | None = None
        # Routers that share a network are told apart by these addresses, so VRRP's 255 ids play no
        # part. The active host has the token.
        routers, own = b"\xfe\x80" + bytes(6) + _digest(router_id), _digest(router_id, host)
        self._peers = f"{IPv6Address(routers + bytes(4))}/96"
        self._token = f"{IPv6Address(routers + bytes(4))}/64"
        self._source = IPv6Address(routers + own)
        self._mac = f"{HEARTBEAT_PREFIX}:{own[:3].hex(':')}"

    @property
    def state(self) -> Literal["active", "standby"]:
        self.changed = False
        return "active" if self._is_active() else "standby"

    def apply(self, layout: Layout, inner: Collection[str]) -> bool:
        """In place of `Space.apply`. Advertisements go by the `inner` legs, or by all if none is.

        An external network is spared them, as there every router would hear every other.
        """
        legs = [device for device in layout.devices if device.peer and not device.peer_space]
        paths = {leg.name for leg in legs if leg.up and leg.name in inner}
        self._paths = paths or {leg.name for leg in legs}
        before = self._indexes()
        if not self._is_running() or _BEAT not in before:
            self._end()
        own = (
            Device(name=_WIRE),
            Device(
                name=_BEAT,
                peer=_WIRE,
                peer_space=self._space.name,
                mac_address=self._mac,
                addresses=frozenset({f"{self._source}/64"}),
                tolerated=frozenset({self._token}),
            ),
        )

        def gated(indexes: dict[str, int]) -> Layout:
            """Rules can name only a device that exists, so a new leg stays down at first."""
            ready = [leg for leg in legs if leg.name in indexes and _WIRE in indexes]
            devices = (
                replace(device, up=False) if device in legs and device not in ready else device
                for device in layout.devices
            )
            gate = (self._gate(ready, indexes),) if _WIRE in indexes else ()
            return replace(layout, devices=(*devices, *own), tables=(*layout.tables, *gate))

        new = self._space.apply(gated(before))
        if (after := self._indexes()) != before:
            self._space.apply(gated(after))
        return new

    def stand(self, *, faulty: Collection[str]) -> None:
        """Take part in the election, given the devices that do not work. The host with fewest wins.

        One that could hear no other withdraws at once, as it would take itself for the winner.
        """
        self._standing = not (self._paths and self._paths <= set(faulty))
        if not self._standing:
            if self._daemon.running:
                self._end()
                self.changed = True
            return
        config = _CONFIG.format(device=_BEAT, source=self._source, token=self._token)
        path, child = self._folder / "keepalived.conf", self._child.pid_file
        try:
            self._listen()
            _write(self._folder / "faults", f"{min(len(faulty), 99)}\n")
            if self._is_running() and path.exists() and path.read_text() == config:
                return
            self._end()
            path.write_text(config)
        except OSError as error:
            raise DaemonFailed(f"keepalived's files cannot be written: {error}.") from None
        self.changed = True
        # One that was killed has left it.
        self._space.run("ip", "address", "del", self._token, "dev", _BEAT, fine=(0, 2))
        self._daemon.start(
            self._space.name,
            *("--vrrp", "--dont-fork", "--no-syslog", "--log-console"),
            *(f"--use-file={path}", f"--pid={self._daemon.pid_file}", f"--vrrp_pid={child}"),
        )

    def damage(self) -> str:
        if self._standing and not self._daemon.running:
            return "its keepalived has ended"
        return self._space.damage()

    def stop(self) -> None:
        self._standing = False
        self._end()
        if _BEAT in self._indexes():
            self._space.ip(f"link del {_BEAT}")
        if self._news is not None:
            os.write(self._news, b"\0")
            self._news = None
        shutil.rmtree(self._folder, ignore_errors=True)

    def _end(self) -> None:
        """keepalived would linger for a second after it has resigned, and hold up the agent."""
        if self._is_active() and self._daemon.signal(SIGTERM):
            deadline = time.monotonic() + _RESIGN_SECONDS
            while self._is_active() and time.monotonic() < deadline:
                time.sleep(0.005)
        for process in (self._daemon, self._child):
            process.signal(SIGKILL)
        self._daemon.stop()
        self._child.pid_file.unlink(missing_ok=True)  # The next one would trust it.

    def _gate(self, legs: Sequence[Device], indexes: dict[str, int]) -> Table:
        """The set `open` has an element while the gate is. Any key that never varies would do."""
        key = "meta iiftype"
        copies = " ".join(f'dup to "{leg.name}"' for leg in legs if leg.name in self._paths)
        # keepalived announces the token. Each leg sends that on from its own MAC, as a frame that
        # no guest will read, which is all that a switch needs: the MACs are the same on each host.
        lessons = " ".join(f'ether saddr set {leg.mac_address} dup to "{leg.name}"' for leg in legs)
        # Broadcasts get past switches that snoop on multicast.
        broadcast = "ether daddr set ff:ff:ff:ff:ff:ff"
        heard = f"ether saddr & ff:ff:ff:0:0:0 == {HEARTBEAT_PREFIX}:0:0:0 {_ADVERTISEMENT}"
        body = f"""
            set open {{
                typeof {key}; flags dynamic, timeout; timeout {_GATE_MS}ms; size 8
                {"elements = { ether }" if self._is_active() else ""}
            }}
            chain spoken {{
                type filter hook ingress device "{_WIRE}" priority 0
                {_ADVERTISEMENT} update @open {{ {key} }} {broadcast} {copies}
                {_ADVERTISEMENT} {_RESIGNS} delete @open {{ {key} }}
                icmpv6 type nd-neighbor-advert {broadcast} @ll,96,16 set 0x9000 {lessons}
                drop
            }}
        """
        for leg in legs:
            body += f"""
                chain in_{indexes[leg.name]} {{
                    type filter hook ingress device "{leg.name}" priority 0
                    {heard} ip6 saddr {self._peers} ip6 saddr != {self._source} \
                        delete @open {{ {key} }} fwd to "{_WIRE}"
                    {key} != @open drop
                }}
                chain out_{indexes[leg.name]} {{
                    type filter hook egress device "{leg.name}" priority 0
                    ether saddr {self._mac} accept
                    meta oiftype != @open drop
                }}
            """
        return Table(family="netdev", name="quantum_failover", body=body)

    def _indexes(self) -> dict[str, int]:
        if self._space.identity is None:
            return {}
        return {name: device.index for name, device in self._space.survey().devices.items()}

    def _is_running(self) -> bool:
        """In this namespace, and not in an earlier one of the same name."""
        with suppress(OSError):
            return Path(f"/proc/{self._daemon.pid}/ns/net").stat().st_ino == self._space.identity
        return False

    def _is_active(self) -> bool:
        beat = self._space.survey().devices.get(_BEAT) if self._is_running() else None
        return beat is not None and self._token in beat.addresses

    def _listen(self) -> None:
        if self._news is not None:
            return
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            os.mkfifo(self._folder / "news", 0o600)
        self._news = news = os.open(self._folder / "news", os.O_RDWR)

        def pass_on() -> None:
            while b"\0" not in os.read(news, 1 << 16):
                self.changed = True
                self._wake()
            os.close(news)

        threading.Thread(target=pass_on, name="failover", daemon=True).start()


def _write(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        (draft := path.with_suffix(".new")).write_text(text)
        draft.replace(path)


def _digest(*words: str) -> bytes:
    return hashlib.blake2b(" ".join(words).encode(), digest_size=4).digest()
