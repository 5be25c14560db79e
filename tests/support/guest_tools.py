"""Runs the real ifupdown, netplan and cloud-init, where they can change nothing of this machine."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

_SCRIPT = Path(__file__).parents[2] / "scripts/get-guest-tools.sh"
_CLOUD_INIT = Path(__file__).with_name("run_cloud_init.py")
_CONFINE = """
mount -n -t tmpfs none /run
mount -n --bind "$0" "$0"
for place in / /etc /var /var/lib /var/log; do
    ! mountpoint -q $place || mount -n -o remount,bind,ro $place
done
cd "$0"
exec "$@"
"""


@cache
def _root():
    linked = Path(sys.prefix, "guest-tools")
    if linked.exists():
        return linked.resolve()
    return Path(subprocess.check_output([_SCRIPT], text=True).strip())


def _find(*patterns):
    return next(path for pattern in patterns for path in _root().glob(pattern))


class GuestTools:
    """They can write only in `folder`. Their network is a lab guest's, or an empty one."""

    def __init__(self, folder, guest=None):
        self.folder = folder
        self._guest = guest

    def ifup(self, text, *options):
        """Gives the commands that it runs."""
        (self.folder / "interfaces").write_text(text)
        own = ["-i", "interfaces", "--state-dir", self.folder, "--no-scripts"]
        done = self._run(_find("sbin/ifup", "usr/sbin/ifup"), "-a", "-v", *own, *options)
        return [" ".join(line.split()) for line in (done.stdout + done.stderr).splitlines()]

    def netplan(self, text):
        """Gives the lines that it writes for systemd-networkd, by interface."""
        file = self.folder / "etc/netplan/50-guest.yaml"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o600)
        done = self._run(_find("usr/libexec/netplan/generate"), "--root-dir", self.folder)
        assert "WARNING" not in done.stderr
        return {
            path.stem.rpartition("-")[2]: path.read_text().splitlines()
            for path in self.folder.glob("run/systemd/network/*.network")
        }

    def cloud_init(self, action, argument):
        """run_cloud_init.py has the actions."""
        return json.loads(self._run("/usr/bin/python3", "-B", _CLOUD_INIT, action, argument).stdout)

    def _run(self, *command):
        settings = {
            "PATH": f"{os.defpath}:/usr/sbin:/sbin",
            "PYTHONPATH": _root() / "usr/lib/python3/dist-packages",
            "LD_LIBRARY_PATH": ":".join(map(str, _root().glob("usr/lib/*-linux-*"))),
            "HOME": self.folder,
            "TMPDIR": self.folder,
        }
        clean = ["env", "-i", *(f"{name}={value}" for name, value in settings.items())]
        confined = ["--mount", "sh", "-ec", _CONFINE, self.folder, *command]
        if self._guest:
            return self._guest.run(*clean, "unshare", *confined)
        line = [*clean, "unshare", "--net", *confined]
        done = subprocess.run(line, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        return done
