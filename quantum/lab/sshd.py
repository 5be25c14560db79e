"""An ssh server in a guest, as a cloud image would have: Dropbear, for root, by key alone."""

from collections.abc import Sequence
from pathlib import Path

from quantum.lab import kernel
from quantum.lab.places import Part, Place

_KEYS = "home/.ssh/authorized_keys"
# A guest shares this machine's files. So the server gets a view of its own, in which root's home is
# the guest's, and logins are not recorded as the machine's.
_SERVE = """
[ -e host.key ] || dropbearkey -t ed25519 -f host.key >/dev/null
{ echo "root:x:0:0::$PWD/home:/bin/sh"; grep -v ^root: /etc/passwd; } >passwd
mount -n --bind passwd /etc/passwd
mount -n -t tmpfs tmpfs /var/log
exec dropbear -F -E -s -r "$PWD/host.key" -P /run/dropbear.pid
"""


def authorize(guest_folder: Path, keys: Sequence[str]) -> None:
    """From now on, the guest runs a server that lets in whoever holds one of these public keys."""
    kernel.require("dropbear")
    file = guest_folder / _KEYS
    for folder in (file.parent.parent, file.parent):
        folder.mkdir(mode=0o700)
    file.touch(mode=0o600)
    file.write_text("".join(f"{key}\n" for key in keys))


def start(guest: Place) -> None:
    if (guest.folder / _KEYS).exists():
        command = ["unshare", "--mount", "sh", "-ec", _SERVE]
        Part(guest, "sshd", command, ready="Not backgrounding").start()
