"""Keeps a listener in each namespace that the other services offer, and a list of who may ask."""

import errno
import fcntl
import logging
import socket
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from quantum.model.hoststate import HostPort, HostState, Peer
from quantum_agents.metadata import senders
from quantum_agents.metadata.proxy import Proxy
from quantum_agents.service import Delta, Service, Surroundings
from quantum_agents.spaces import Space, SpaceError

log = logging.getLogger(__name__)

_LABEL = "lo:metadata"
_SIOCGIFADDR = 0x8915
_BACKLOG = 4096
_PINS = Path("/run/quantum-metadata")  # They last as long as the namespaces do.

Claim = tuple[str, str, str]
"""A network's id, a MAC and an address."""


class _Post(NamedTuple):
    """What has been done in one namespace."""

    identity: int | None
    address: str
    listener: socket.socket | None


class Metadata(Service):
    def __init__(self, around: Surroundings, hosts: Sequence[Service]) -> None:
        super().__init__(around)
        self._hosts = hosts
        self._pins = senders.Pins(_PINS)
        self._proxy = Proxy(around.client, around.host, self._port_of, self._pins)
        self._state = HostState()
        self._own: dict[Claim, str] = {}
        self._peers: dict[Claim, str] = {}
        self._offered: dict[str, frozenset[str]] = {}
        self._posts: dict[str, _Post] = {}
        self._dirty: set[str] = set()
        self._faults: dict[str, str] = {}

    def start(self) -> None:
        self._proxy.start()

    def want(self, state: HostState, delta: Delta) -> None:
        _update(self._own, delta.ports, delta.before.ports, state.ports)
        _update(self._peers, delta.peers, delta.before.peers, state.peers)
        self._state = state
        if delta.networks:
            self._dirty.update(site for site, ids in self._offered.items() if ids & delta.networks)

    def step(self) -> bool:
        offered = {site: ids for host in self._hosts for site, ids in host.sites.items()}
        if offered != self._offered:
            self._dirty.update(site for site, _ in offered.items() ^ self._offered.items())
            self._offered = offered
        while self._dirty:
            site = self._dirty.pop()
            try:
                worked = self._settle(site)
            except (OSError, SpaceError) as error:
                self._faults[site] = f"Cannot serve metadata in {site}. {error}"
                return True
            self._faults.pop(site, None)
            if worked:
                return True
        return False

    def audit(self) -> None:
        self._dirty.update(self._offered, self._faults)

    @property
    def problems(self) -> tuple[str, ...]:
        return tuple(self._faults.values())

    def _settle(self, site: str) -> bool:
        space, post = Space(site), self._posts.get(site)
        identity = space.identity if site in self._offered else None
        networks = map(self._state.networks.get, self._offered.get(site, ()))
        address = next((network.metadata_address for network in networks if network), "")
        if post and (post.identity, post.address) == (identity, address):
            if post.listener is None or _held(post.listener) == address:
                return False
            log.warning("The metadata address had gone from %s, and is put back.", site)
            _hold(space, post.listener, address)
            return True
        if post and self._posts.pop(site) and post.listener:
            self._proxy.close(post.listener)
        if identity is not None:
            self._posts[site] = _Post(identity, address, self._open(space, address))
        return True

    def _open(self, space: Space, address: str) -> socket.socket | None:
        with ExitStack() as undo:
            listener = undo.enter_context(space.call(socket.socket))
            self._pins.clear(space.name, listener)
            _hold(space, listener, address)
            if not address:
                return None
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            senders.note_senders(listener)
            listener.bind((address, 80))
            listener.listen(_BACKLOG)
            self._proxy.serve(space.name, listener)
            undo.pop_all()
        return listener

    def _port_of(self, site: str, mac: str, address: str) -> str | None:
        """The proxy's thread calls it. The server checks the answer again."""
        for network in map(self._state.networks.get, self._offered.get(site, ())):
            claim = (network.network_id if network else "", mac, address)
            if port_id := self._own.get(claim) or self._peers.get(claim):
                return port_id
        return None


def _update(
    index: dict[Claim, str],
    ids: set[str],
    before: Mapping[str, HostPort | Peer],
    after: Mapping[str, HostPort | Peer],
) -> None:
    given = {claim: id for id in ids for claim in _claims(after.get(id))}
    index.update(given)
    for claim in {claim for id in ids for claim in _claims(before.get(id))} - given.keys():
        index.pop(claim, None)


def _claims(port: HostPort | Peer | None) -> Iterator[Claim]:
    if port and (not port.service if isinstance(port, Peer) else port.role == "guest"):
        for fixed in port.fixed_ips:
            yield port.network_id, port.mac_address, fixed.ip_address


def _held(inside: socket.socket) -> str:
    try:
        found = fcntl.ioctl(inside, _SIOCGIFADDR, struct.pack("40s", _LABEL.encode()))
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL:
            raise
        return ""
    return socket.inet_ntoa(found[20:24])


def _hold(space: Space, inside: socket.socket, address: str) -> None:
    if (held := _held(inside)) != address:
        space.ip(
            *[f"address del {held}/32 dev lo"] * bool(held),
            *[f"address replace {address}/32 dev lo label {_LABEL}"] * bool(address),
        )
