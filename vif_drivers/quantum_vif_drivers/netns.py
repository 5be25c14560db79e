"""The VIF driver for guests that are network namespaces. A NIC is a veth pair."""

import ctypes
import errno
import fcntl
import hashlib
import ipaddress
import itertools
import os
import shlex
import socket
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute
from pyroute2.netlink.exceptions import NetlinkError

from quantum.errors import PlugError
from quantum.vif import Vif, VifDriver

_CLONE_NEWNET = 0x40000000
_IFA_F_NODAD = 0x02
_RTNH_F_ONLINK = 0x04
_SIOCETHTOOL = 0x8946
_SIOCGSKNS = 0x894C
_ETHTOOL_STXCSUM = 0x17
_SERVICES = "quantum-"
_FIRST_METRIC = 100  # Of eth0's routes. Each later NIC adds one, so the first is preferred.

Link = Any  # A pyroute2 link message.


class NetnsDriver(VifDriver):
    """A veth pair into a network namespace.

    An instance is a name from `ip netns list`, or the absolute path of a network namespace.
    Call it in the host's namespace. The host's end is left down and on no bridge, for the agent.
    """

    def plug(self, vif: Vif, instance: str) -> bool:
        with (
            _explained(f"plug port {vif.port_id} into {instance!r}"),
            _locked(instance) as namespace,
            _own_namespace() as host,
        ):
            if namespace is None:
                raise PlugError(
                    f"There is no network namespace {instance!r} on this host. "
                    "Name the host that has it, or make it with `ip netns add`."
                )
            if os.path.sameopenfile(namespace, host):
                raise PlugError(
                    f"{instance!r} is this host's own network, which would get the port's "
                    "addresses and routes. Give the guest a network namespace of its own."
                )
            if index := _earlier(vif, instance, namespace):
                _inside(namespace, _configure, vif, index)
            else:
                _inside(namespace, _create, vif, _mark(vif, instance), host)
        return True

    def unplug(self, vif: Vif, instance: str) -> None:
        with (
            _explained(f"unplug port {vif.port_id} from {instance!r}"),
            _locked(instance),
            IPRoute() as host,
        ):
            if (end := _find(host, vif.device)) and _is_ours(end, vif, instance):
                _remove(host, end["index"])

    def describe(self, vif: Vif) -> str:
        """The command that makes the pair. Add `netns NAME` to it."""
        host_end = ["ip", "link", "add", "name", vif.device, "mtu", str(vif.mtu), "type", "veth"]
        guest_end = ["peer", "name", "eth0", "address", vif.mac_address, "mtu", str(vif.mtu)]
        return shlex.join(host_end + guest_end)


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except (NetlinkError, OSError, ValueError) as error:
        reason = error.args[-1] if error.args else error
        denied = error.args[:1] in ((errno.EPERM,), (errno.EACCES,)) and os.geteuid() != 0
        mend = " Run it as root." if denied else ""
        raise PlugError(f"Cannot {action}: {reason}.{mend}") from error


def _path(instance: str) -> Path:
    if not instance.startswith("/") and ("/" in instance or instance in ("", ".", "..")):
        raise PlugError(f"{instance!r} is neither a namespace's name nor an absolute path.")
    path = Path("/run/netns", instance)
    if any(name.startswith(_SERVICES) for name in (path.name, Path(os.path.realpath(path)).name)):
        raise PlugError(
            f"{instance!r} cannot be an instance: names that start with {_SERVICES!r} are kept "
            "for the agent's DHCP servers and routers. Give the namespace another name."
        )
    return path


@contextmanager
def _locked(instance: str) -> Iterator[int | None]:
    """The namespace, or None if there is none. Other callers, in any process, wait their turn."""
    try:
        namespace = os.open(_path(instance), os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        yield None
        return
    try:
        fcntl.flock(namespace, fcntl.LOCK_EX)
        yield namespace
    finally:
        fcntl.flock(namespace, fcntl.LOCK_UN)  # Closing would not, if the caller has forked.
        os.close(namespace)


def _inside(namespace: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in the namespace, on a thread of its own so that the caller stays put."""

    def enter_and_call() -> Any:
        if ctypes.CDLL(None, use_errno=True).setns(namespace, _CLONE_NEWNET):
            code = ctypes.get_errno()
            wrong_kind = code == errno.EINVAL
            raise OSError(code, "not a network namespace" if wrong_kind else os.strerror(code))
        with IPRoute() as guest:
            return function(guest, *arguments)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter_and_call).result()


def _mark(vif: Vif, instance: str) -> str:
    """The host end's MAC, by which the driver knows its own.

    Unlike an alias it is set as the device is made, so a crash cannot leave an unmarked one.
    """
    digest = hashlib.sha256(os.fsencode(f"{vif.port_id} {_path(instance)}")).digest()
    return "fe:" + digest[:5].hex(":")


def _is_ours(end: Link, vif: Vif, instance: str) -> bool:
    return bool(end.get("address") == _mark(vif, instance))


def _find(links: IPRoute, name: str) -> Link | None:
    try:
        return links.link("get", ifname=name)[0]
    except NetlinkError as error:
        if error.code != errno.ENODEV:
            raise
        return None


def _remove(links: IPRoute, index: int) -> None:
    try:
        links.link("del", index=index)
    except NetlinkError as error:
        if error.code != errno.ENODEV:  # A dying namespace takes its pair with it.
            raise


def _earlier(vif: Vif, instance: str, namespace: int) -> int | None:
    """The index in the namespace of the NIC that an earlier plug made, if there is one."""
    try:
        socket.if_nametoindex(vif.device)  # Most often there is none, and this is the quick way.
    except OSError:
        return None
    with IPRoute() as host:
        if not (end := _find(host, vif.device)):
            return None
        if not _is_ours(end, vif, instance):
            raise PlugError(
                f"This host already has a device {vif.device} that is not a NIC of "
                f"{instance!r}. Unplug port {vif.port_id} where it is, or remove the device."
            )
        if end.get("link_netnsid") != host.get_netnsid(fd=namespace)["nsid"]:
            _remove(host, end["index"])  # It leads to an earlier namespace of the same name.
            return None
        return int(end.get("link"))


@contextmanager
def _own_namespace() -> Iterator[int]:
    """This thread's. It takes no /proc, which may be another process namespace's."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        namespace = fcntl.ioctl(handle, _SIOCGSKNS)
    try:
        yield namespace
    finally:
        os.close(namespace)


def _create(guest: IPRoute, vif: Vif, mark: str, host: int) -> None:
    name = _free_name(guest, vif)
    peer = {"ifname": vif.device, "address": mark, "mtu": vif.mtu, "net_ns_fd": host}
    guest.link("add", kind="veth", ifname=name, address=vif.mac_address, mtu=vif.mtu, peer=peer)
    index = socket.if_nametoindex(name)
    with ExitStack() as undo:
        undo.callback(_remove, guest, index)
        _configure(guest, vif, index)
        undo.pop_all()


def _free_name(guest: IPRoute, vif: Vif) -> str:
    taken = {link.get("ifname"): link.get("address") for link in guest.get_links()}
    if vif.mac_address.lower() in taken.values():
        raise PlugError(
            f"The namespace has a NIC with the MAC {vif.mac_address} that was not made for port "
            f"{vif.port_id}. Remove it, or give the port another MAC."
        )
    return next(name for n in itertools.count() if (name := f"eth{n}") not in taken)


def _configure(guest: IPRoute, vif: Vif, index: int) -> None:
    """Each step can be repeated, so a plug also finishes one that was killed half-way."""
    name = socket.if_indextoname(index)
    if vif.details.get("datapath_type") == "netdev":
        _finish_checksums(name)
    guest.link("set", index=index, mtu=vif.mtu, state="up")
    for address in vif.addresses:
        # The server has made the address unique, and detection would withhold it for a second.
        flags = _IFA_F_NODAD if ":" in address.ip_address else 0
        guest.addr(
            "replace",
            index=index,
            address=address.ip_address,
            prefixlen=address.prefix_length,
            flags=flags,
        )
    number = name.removeprefix("eth")
    metric = _FIRST_METRIC + (int(number) if number.isdecimal() else 0)
    for destination, via in _routes(vif).items():
        guest.route("replace", dst=destination, oif=index, priority=metric, **via)


def _routes(vif: Vif) -> dict[str, dict[str, Any]]:
    """How to reach each destination. A host route beats a gateway, and an address later ones."""
    hops: dict[str, str] = {}
    for address in vif.addresses:
        for route in address.host_routes:
            hops.setdefault(route.destination, route.nexthop)
    for address in vif.addresses:
        if address.gateway_ip:
            hops.setdefault(
                "::/0" if ":" in address.gateway_ip else "0.0.0.0/0", address.gateway_ip
            )
    own = {address.ip_address for address in vif.addresses}
    routes: dict[str, dict[str, Any]] = {}
    for destination, hop in hops.items():
        family = socket.AF_INET6 if ":" in destination else socket.AF_INET
        if ipaddress.ip_address(hop).is_unspecified:
            routes[destination] = {"family": family, "scope": "link"}
        elif hop not in own:
            # A subnet's gateway need not lie inside it.
            routes[destination] = {"family": family, "gateway": hop, "flags": _RTNH_F_ONLINK}
    return routes


def _finish_checksums(device: str) -> None:
    """`ethtool -K DEVICE tx off`. OVS's userspace datapath would not finish the sums."""
    command = ctypes.create_string_buffer(struct.pack("II", _ETHTOOL_STXCSUM, 0))
    request = struct.pack("16sP", device.encode(), ctypes.addressof(command)).ljust(40, b"\0")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCETHTOOL, request)
