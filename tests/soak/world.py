"""What the soak has asked for. The checks judge by this, and never by the server's own account."""

import uuid
from dataclasses import dataclass, field
from itertools import count

from quantum.client import Client
from quantum.errors import Unreachable
from quantum.lab.guests import Guest

PROJECTS = ("red", "blue")
SERVICES = (7001, 7002)
"""The UDP ports that rules open."""
ANYONE = "0.0.0.0/0"


@dataclass(eq=False)
class Router:
    name: str
    project: str
    id: str
    mode: str


@dataclass(eq=False)
class Network:
    name: str
    project: str
    id: str
    number: int
    """It gives the subnets their CIDRs. Each project counts from 0, so they overlap."""
    subnets: list[str]
    router: Router | None = None


@dataclass(eq=False)
class Instance:
    guest: Guest
    network: Network
    groups: tuple[str, ...]
    """With none, it has no port security."""
    floating: dict | None = None

    def __repr__(self):
        return self.guest.name

    @property
    def project(self):
        return self.network.project


class Insistent(Client):
    """Sends a call again, under the same key, if the server died before it answered."""

    def __init__(self, url, token, revive):
        """`revive` starts the server, and says whether the soak had killed it."""
        super().__init__(url, token, timeout=300)
        self._revive = revive

    def request(self, method, path, body=None, **options):
        if method != "GET":
            options["headers"] = {"Idempotency-Key": str(uuid.uuid4())}
        try:
            return super().request(method, path, body, **options)
        except Unreachable:
            if not self._revive():
                raise
        self.close()  # Its other idle connections are to the dead server too.
        return super().request(method, path, body, **options)


@dataclass
class World:
    public: dict
    routers: list[Router] = field(default_factory=list)
    networks: list[Network] = field(default_factory=list)
    instances: list[Instance] = field(default_factory=list)
    orphans: list[Instance] = field(default_factory=list)
    """Their ports are deleted, but they still run, and send."""
    groups: dict[tuple[str, str], str] = field(default_factory=dict)
    """Ids, by project and name."""
    rules: dict[tuple[str, str, int, str], str] = field(default_factory=dict)
    """The ids of ingress rules, by project, group, service, and `ANYONE` or a remote group."""
    _numbers: count = field(default_factory=lambda: count(1))

    def name(self, project, noun):
        return f"{project}-{noun}{next(self._numbers)}"

    def admits(self, target, service, sender=None, version=4):
        """`sender` is the instance whose fixed address the packet has, if any."""
        remotes = [*(sender.groups if sender else ()), *([ANYONE] if version == 4 else [])]
        return (
            not target.groups
            or ("default" in target.groups and "default" in remotes)
            or any(
                version == 4 and (target.project, group, service, remote) in self.rules
                for group in target.groups
                for remote in remotes
            )
        )
