"""The system calls that Python, or some of its versions and builds, has no function for."""

import ctypes
import fcntl
import os
import socket
import struct
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

CLONE_FS = 0x00000200
CLONE_NEWNS = 0x00020000
CLONE_NEWUTS = 0x04000000
CLONE_NEWIPC = 0x08000000
CLONE_NEWNET = 0x40000000
MS_BIND = 0x01000
MS_REC = 0x04000
MS_PRIVATE = 0x40000
_IFF_UP = 1
_SIOCSIFFLAGS = 0x8914
_SIOCETHTOOL = 0x8946
_ETHTOOL_STXCSUM = 0x17
_PR_SET_PDEATHSIG = 1
_SYS_PIDFD_SEND_SIGNAL = 424

_libc = ctypes.CDLL(None, use_errno=True)


def setns(namespace: int) -> None:
    _check(_libc.setns(namespace, 0))


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags))


def mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = (source.encode(), target.encode(), kind.encode())
    _check(_libc.mount(*names, ctypes.c_ulong(flags), options.encode()), target)


def raise_loopback() -> None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def finish_checksums(device: str) -> None:
    """`ethtool -K DEVICE tx off`. A switch in userspace would not finish the sums."""
    command = ctypes.create_string_buffer(struct.pack("II", _ETHTOOL_STXCSUM, 0))
    request = struct.pack("16sP", device.encode(), ctypes.addressof(command)).ljust(40, b"\0")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCETHTOOL, request)


def sysctl(values: Mapping[str, int]) -> None:
    """Set keys below /proc/sys/net, in this thread's network namespace."""
    for key, value in values.items():
        Path("/proc/sys/net", key).write_text(str(value))


def send_signal(process: int, number: int) -> None:
    """Signal the process whose /proc folder is open as `process`, whoever has its id by now."""
    _check(_libc.syscall(_SYS_PIDFD_SEND_SIGNAL, process, number, None, 0))


def signal_when_parent_dies(number: int) -> None:
    _check(_libc.prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0))


def on_own_thread(function: Callable[[], T]) -> T:
    """Namespaces belong to threads, so one that is thrown away may move between them freely."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def _check(result: int, *path: str) -> None:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), *path)
