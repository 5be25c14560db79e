"""Every way from one place to another, whether the world allows it, and what packets say."""

import selectors
import socket
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple

from quantum.lab.places import Place
from tests.soak.world import SERVICES

_SALVOS, _SALVO_SECONDS = 3, 0.1


class Path(NamedTuple):
    source: Place
    target: Place
    address: str
    service: int

    def __repr__(self):
        return f"{self.source} to {self.target} at {self.address} port {self.service}"


def expected(world, outside):
    """Whether each path is allowed."""
    paths = {}
    for service in SERVICES:
        for target in world.instances:
            public = target.floating and target.floating["floating_ip_address"]
            if public:
                paths[Path(outside, target.guest, public, service)] = world.admits(target, service)
            way_out = Path(target.guest, outside, outside.beyond, service)
            paths[way_out] = bool(target.network.router)
            for sender in world.instances:
                router = sender.network.router
                if public:
                    allowed = bool(router) and world.admits(target, service)
                    paths[Path(sender.guest, target.guest, public, service)] = allowed
                joined = sender.network is target.network or (
                    bool(router) and router is target.network.router
                )
                for address in target.guest.addresses if sender is not target else ():
                    version = 6 if ":" in address else 4
                    speaks = version == 4 or len(sender.guest.addresses) > 1
                    allowed = joined and speaks and world.admits(target, service, sender, version)
                    paths[Path(sender.guest, target.guest, address, service)] = allowed
    return paths


def wrong(paths, seconds):
    """Try them all. It returns once each allowed one has answered, or a forbidden one arrives."""
    numbered = list(paths)
    silent, leaks = {path for path in paths if paths[path]}, set()
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())

        def listen(place, port):
            line = stack.enter_context(place.socket(socket.AF_INET6, socket.SOCK_DGRAM))
            line.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            line.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
            line.setblocking(False)
            line.bind(("::", port))
            selector.register(line, selectors.EVENT_READ, (place, port))
            return line

        for end in {(path.target, path.service) for path in paths}:
            listen(*end)
        senders = {source: listen(source, 0) for source in {path.source for path in paths}}
        trial = str(time.monotonic_ns())

        def hear(line, place, port):
            message, addressed_to, _, sender = line.recvmsg(2048, 64)
            word, _, number = message.decode(errors="replace").partition(" ")
            if word != trial:
                return
            path = numbered[int(number)]
            if not port:
                silent.discard(path)
            elif place == path.target and paths[path]:
                line.sendmsg([message], addressed_to, 0, sender)
            elif place == path.target:
                leaks.add(path)

        # The salvos go on for a while after the last answer, as a leak may be the slower way.
        deadline, salvos_left = time.monotonic() + seconds, _SALVOS
        while salvos_left and not leaks and (not silent or time.monotonic() < deadline):
            salvos_left -= not silent
            for number, path in enumerate(numbered):
                address = path.address if ":" in path.address else f"::ffff:{path.address}"
                if path in silent or not paths[path]:
                    with suppress(OSError):
                        message = f"{trial} {number}".encode()
                        senders[path.source].sendto(message, (address, path.service))
            pause = time.monotonic() + _SALVO_SECONDS
            while (left := pause - time.monotonic()) > 0:
                for key, _ in selector.select(left):
                    with suppress(OSError):
                        hear(key.fileobj, *key.data)
    if leaks:
        return sorted(f"{path} is open" for path in leaks)
    return sorted(f"{path} is shut" for path in silent)
