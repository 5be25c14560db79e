"""Small disks in memory, which only the test that fills them can see."""

import errno
import os
from contextlib import contextmanager

import pytest

from quantum.lab import linux

MOST_MIB = 32
_MS_RDONLY, _MS_REMOUNT = 1, 32


def on_a_small_disk(folder, work, mib=8):
    """Call `work` on a thread whose mounts are its own. Its threads and children share them."""

    def mount_and_work():
        linux.unshare(linux.CLONE_NEWNS)
        linux.mount("none", "/", flags=linux.MS_REC | linux.MS_PRIVATE)
        linux.mount("tmpfs", str(folder), "tmpfs", options=f"size={mib}m,mode=700")
        work()

    assert os.geteuid() == 0, "tests that mount a disk need root"
    linux.on_own_thread(mount_and_work)


@contextmanager
def full(disk):
    size = os.statvfs(disk)
    assert size.f_blocks * size.f_frsize <= MOST_MIB << 20, f"{disk} is a real disk"
    try:
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            (disk / "filler").write_bytes(bytes((MOST_MIB + 1) << 20))
        yield
    finally:
        (disk / "filler").unlink()


@contextmanager
def read_only(disk):
    linux.mount("none", str(disk), flags=_MS_REMOUNT | _MS_RDONLY)
    try:
        yield
    finally:
        linux.mount("none", str(disk), flags=_MS_REMOUNT)
