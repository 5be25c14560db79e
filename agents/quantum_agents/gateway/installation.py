"""One namespace, a router's or an edge's, with all that runs in it."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from quantum.errors import ConfigError
from quantum.files import decoded
from quantum_agents.announcements import announce
from quantum_agents.daemons import Daemon, DaemonFailed, account
from quantum_agents.gateway.attachments import Claim
from quantum_agents.gateway.failover import Failover
from quantum_agents.gateway.plans import ROUTER, Plan
from quantum_agents.gateway.rules import OUT
from quantum_agents.service import Surroundings
from quantum_agents.spaces import Space, SpaceError
from quantum_agents.switches import programs

FAILURES = (SpaceError, DaemonFailed, ConfigError, OSError)

# A claim is repeated at these audits, and then once a minute. The first may be lost, or be undone
# by the address's last host, which may hear late that it has moved.
_EARLY_AUDITS, _LATER_AUDITS = (1, 2, 4), 12
_RANGES = {"slaac": "ra-only", "dhcpv6-stateless": "ra-stateless", "dhcpv6-stateful": "static"}


class _Settled(Struct, frozen=True, kw_only=True):
    """What the namespace's connections and daemon were last brought into line with."""

    number: int = -1
    source: str = ""
    floating: dict[str, str] = {}
    advertised: tuple[tuple[str, str], ...] = ()


class Installation:
    """Its methods raise `FAILURES`."""

    def __init__(self, name: str, folder: Path, around: Surroundings) -> None:
        self.space = Space(name)
        self.fault: str | None = None
        """None until it has been tried."""
        self.outdated = False
        """Whether the agent itself has disturbed it since it was applied."""
        self._folder = folder
        self._around = around
        self._advertiser = Daemon("dnsmasq", folder / "dnsmasq.pid")
        self.failover = Failover(
            self.space,
            folder / "failover",
            around.wake,
            router_id=name.removeprefix(ROUTER),
            host=around.host,
        )
        self._elected = False
        self.active = False
        """Whether it is on the wire, as last seen."""
        self._claims: dict[Claim, int] = {}
        """How many audits each has seen."""
        self._due: set[Claim] = set()
        self._settled = _Settled()
        with suppress(OSError, ValueError):
            saved = (folder / "settled.json").read_bytes()
            self._settled = decoded(saved, _Settled)
        self.number = self._settled.number
        """That of a distributed router's link to the edge, or -1."""

    @property
    def link(self) -> tuple[int | None, int]:
        """It changes whenever the device that leads outside is made again."""
        identity = self.space.identity
        device = self.space.survey().devices.get(OUT) if identity else None
        return identity, device.peer_index if device else 0

    def apply(self, plan: Plan, *, elected: bool = False, quietly: bool = False) -> bool:
        """True if the namespace is new. With `quietly`, new claims wait for the next audit."""
        self._elected, self.outdated = elected, False
        self._folder.mkdir(parents=True, exist_ok=True)
        if self.space.identity is None:
            self._settled = _Settled(source=plan.source, floating=dict(plan.floating))
        if elected:
            programs.require("keepalived")
            new = self.failover.apply(plan.layout, plan.inner)
        else:
            self.failover.stop()
            new = self.space.apply(plan.layout)
        self._end_connections(plan)
        self._advertise(plan.advertised, afresh=plan.advertised != self._settled.advertised)
        settled = _Settled(
            number=self.number,
            source=plan.source,
            floating=dict(plan.floating),
            advertised=plan.advertised,
        )
        if new or settled != self._settled:
            (draft := self._folder / "settled.new").write_bytes(msgspec.json.encode(settled))
            draft.replace(self._folder / "settled.json")
            self._settled = settled
        arrived = set() if quietly else plan.claims - self._claims.keys()
        self._due = (self._due | arrived) & plan.claims
        self._claims = {claim: self._claims.get(claim, 0) for claim in plan.claims}
        return new

    def see_if_active(self) -> None:
        was, self.active = self.active, not self._elected or self.failover.state == "active"
        if self._elected and self.active and not was:
            self.claim_afresh()
            self._advertise(self._settled.advertised, afresh=True)  # None was heard until now.

    def claim_afresh(self, concerned: Callable[[Claim], bool] = lambda _: True) -> None:
        for claim in filter(concerned, self._claims):
            self._claims[claim] = 0
            self._due.add(claim)

    def announce(self) -> None:
        """Make the claims that are due. One that cannot be sent is repeated in any case."""
        due = {claim for claim in self._due if self._around.leg_fault(claim.leg) == ""}
        self._due -= due
        with suppress(SpaceError):
            for claim in due if due and self.active else ():
                announce(self.space, claim.device, claim.mac_address, [claim.address])

    def repeat_claims(self) -> None:
        """Call it at each audit."""
        for claim, age in self._claims.items():
            self._claims[claim] = age = age + 1
            if age in _EARLY_AUDITS or age % _LATER_AUDITS == 0:
                self._due.add(claim)
        self.announce()

    def damage(self) -> str:
        if self.outdated or self.fault != "":
            return ""
        damage = self.failover.damage() if self._elected else self.space.damage()
        if not damage and self._settled.advertised and not self._advertiser.running:
            return "its dnsmasq has ended"
        return damage

    def remove(self) -> None:
        self.failover.stop()
        self._advertiser.stop()
        self.space.remove()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._settled, self._claims, self._due = _Settled(), {}, set()

    def _end_connections(self, plan: Plan) -> None:
        """A connection keeps the translation that it began with, whatever becomes of the rules."""
        before = self._settled
        if plan.source != before.source:
            self._conntrack("--flush")
            return
        for address in {address for address, _ in before.floating.items() ^ plan.floating.items()}:
            self._conntrack("--delete", "--orig-dst", address)
            if address in before.floating:
                self._conntrack("--delete", "--reply-dst", address)

    def _conntrack(self, *arguments: str) -> None:
        programs.require("conntrack")
        try:
            self.space.run("conntrack", *arguments)
        except SpaceError as error:
            if " 0 flow entries" not in str(error):  # Its exit status calls that a failure.
                raise

    def _advertise(self, prefixes: tuple[tuple[str, str], ...], *, afresh: bool) -> None:
        if not prefixes:
            self._advertiser.stop()
        elif afresh or not self._advertiser.running:
            programs.require("dnsmasq")
            ranges = [
                f"--dhcp-range={prefix},{_RANGES[mode]},{length}"
                for cidr, mode in prefixes
                for prefix, length in [cidr.split("/")]
            ]
            self._advertiser.start(
                self.space.name,
                *("--conf-file=/dev/null", "--port=0", "--leasefile-ro", "--quiet-ra"),
                *("--enable-ra", f"--pid-file={self._advertiser.pid_file}", *ranges),
                *account().arguments,
            )
