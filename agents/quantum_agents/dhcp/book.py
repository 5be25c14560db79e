"""Follows dnsmasq's lease file, and so learns who has asked, renewed or released.

The file has a bounded size whatever guests do, and is kept up while the agent is stopped.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from quantum.files import decoded
from quantum.model.hoststate import Lease
from quantum_agents.dhcp.scope import LEASES
from quantum_agents.dhcp.solicits import Solicit

# dnsmasq empties the file and writes it again, so a lease that is missing may only seem to be.
_SETTLED_SECONDS = 0.2


class Owner(Struct, frozen=True, array_like=True):
    port_id: str
    mac_address: str


class Held(Struct, frozen=True, array_like=True):
    """A line of the lease file, and what is known of it."""

    address: str
    expires: int
    holder: str
    """A MAC, or for IPv6 the id of the client's interface."""
    duid: str
    owner: Owner | None = None
    """The port whose address it was when the lease was given."""
    asked: float = 0
    released: bool = False

    @property
    def terms(self) -> tuple[int, str, str]:
        return self.expires, self.holder, self.duid


class _Saved(Struct):
    owners: Mapping[str, Owner] = {}
    held: dict[str, Held] = {}


class Book:
    def __init__(self, folder: Path, lease_seconds: int) -> None:
        self.path = folder / LEASES
        self._copy = folder / "book.json"
        self._lease_seconds = lease_seconds
        self._saved = _Saved()
        self._read: tuple[int, int] | None = None
        self._watching = False
        self._news: set[Owner] = set()

    @property
    def stirred(self) -> bool:
        """Whether there is more to read. Any thread may ask."""
        with suppress(OSError):
            now = self.path.stat()
            return (now.st_mtime_ns, now.st_size) != self._read
        return False

    @property
    def stale(self) -> list[Held]:
        """Leases that dnsmasq still honours, though the address is no longer that port's."""
        return [each for each in self._saved.held.values() if not self._is_rightful(each)]

    def read(self) -> None:
        if not self._watching:
            with suppress(OSError, ValueError):
                self._saved = decoded(self._copy.read_bytes(), _Saved)
            # The server may not have heard the last of the agent's previous run.
            self._news.update(each.owner for each in self._saved.held.values() if each.owner)
        if self.stirred:
            self._take(self.path.read_text(errors="replace"))
        self._watching = True

    def assign(self, owners: Mapping[str, Owner]) -> None:
        """Say whose each address is from now on."""
        if owners != self._saved.owners:
            self._saved.owners = owners
            self._keep(each for each in self._all if self._is_rightful(each) or not each.released)

    def supersede(self, solicits: Iterable[Solicit]) -> None:
        """The IPv6 leases of a guest that now asks as another client become stale."""
        asking = {each.mac_address: each.clients for each in solicits if each.clients}
        outlived = [
            replace(each, owner=None)
            for each in (self._all if asking else ())
            if each.owner and ":" in each.address and not each.released
            if (clients := asking.get(each.owner.mac_address))
            if (each.holder, each.duid) not in clients
        ]
        if outlived:
            self._keep([*self._all, *outlived])

    def rebuilt(self, duid: bytes) -> str:
        """A lease file for a new dnsmasq, with no stale lease."""
        self._keep(filter(self._is_rightful, self._all))
        lines = {False: [], True: [f"duid {duid.hex(':')}\n"]}
        for each in self._all:
            if not each.released:
                line = f"{each.expires} {each.holder} {each.address} * {each.duid}\n"
                lines[":" in each.address].append(line)
        return "".join([*lines[False], *lines[True]])

    def news(self) -> Iterator[Lease]:
        """A port with several addresses has released only when it holds none."""
        owners, self._news = self._news, set()
        records = defaultdict(list)
        for each in self._all if owners else ():
            if each.owner in owners and self._is_rightful(each):
                records[each.owner].append(each)
        now = time.time()
        for owner, held in records.items():
            last = max(held, key=lambda e: (not e.released and e.expires > now, e.asked))
            yield Lease(
                port_id=owner.port_id,
                mac_address=owner.mac_address,
                ip_address=last.address,
                seconds_ago=max(0, now - last.asked),
                lifetime=0 if last.released else max(1, last.expires - last.asked),
            )

    @property
    def _all(self) -> Iterable[Held]:
        return self._saved.held.values()

    def _is_rightful(self, held: Held) -> bool:
        return held.owner is not None and held.owner == self._saved.owners.get(held.address)

    def _take(self, text: str) -> None:
        stat, now = self.path.stat(), time.time()
        settled = abs(now - stat.st_mtime) > _SETTLED_SECONDS and stat.st_size == len(text)
        self._read = (stat.st_mtime_ns, stat.st_size) if settled else None
        before, after = self._saved.held, {}
        for found in _parsed(text):
            old = before.get(found.address)
            if old and not old.released and old.terms == found.terms:
                after[found.address] = old
                continue
            owner = self._saved.owners.get(found.address)
            if owner and ":" not in found.address and owner.mac_address != found.holder:
                owner = None
            asked = stat.st_mtime
            if not self._watching:  # That was the last change of perhaps many.
                asked = min(
                    asked, max(found.expires - self._lease_seconds, old.asked if old else 0)
                )
            after[found.address] = replace(found, owner=owner, asked=asked)
        for address in before.keys() - after.keys():
            old = before[address]
            if old.released or not settled:
                after[address] = old
            elif self._is_rightful(old) and old.expires > stat.st_mtime:
                after[address] = replace(old, released=True, asked=stat.st_mtime)
        changed = [each for each in after.values() if each is not before.get(each.address)]
        if changed or len(after) != len(before):
            self._news.update(each.owner for each in changed if each.owner)
            self._keep(after.values())

    def _keep(self, held: Iterable[Held]) -> None:
        self._saved.held = {each.address: each for each in held}
        put(self._copy, msgspec.json.encode(self._saved))


def put(path: Path, content: bytes) -> None:
    """Replace a file in one step. It is in memory, so there is no disk to wait for."""
    draft = path.with_name(f".{path.name}")
    draft.write_bytes(content)
    draft.chmod(0o644)
    draft.replace(path)


def _parsed(text: str) -> Iterator[Held]:
    for line in text.split("\n")[:-1]:
        match line.split(" "):
            case [expires, holder, address, _, duid] if expires.isdecimal() and len(expires) < 19:
                yield Held(address, int(expires), holder, duid)
