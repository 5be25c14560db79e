"""Empties the userspace datapath's cache of verdicts, on releases that may leave a wrong one in it.

When two cached flows overlap, they can give one the new actions of the other. The old verdict then
lasts for as long as packets keep meeting it. The mend upstream is "dpif-netdev: Fix
dpif_netdev_flow_put", which Debian 12's 3.1.0 lacks.
"""

import logging
import re
from pathlib import Path

from quantum_agents.switches import programs
from quantum_agents.switches.ovs.prerequisites import control_socket

log = logging.getLogger(__name__)

_SOUND_FROM = 3, 3


class Cache:
    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir
        self._warned = False

    def refresh(self) -> bool:
        """False if it must be tried again. Connections last, and their packets fill it anew."""
        if (control := control_socket(self._run_dir)) is None:
            if not self._warned:
                log.warning(
                    "ovs-vswitchd has no control socket in %s, so its cache cannot be emptied. "
                    "Start it without --unixctl.",
                    self._run_dir,
                )
            self._warned = True
            return False
        self._warned = False
        appctl = "ovs-appctl", f"--target={control}"
        if not is_sound(programs.run(*appctl, "version")):
            # It flushes with the revalidators stopped. In these releases `revalidator/purge` races
            # with them, and `dpctl/del-flows` leaves them believing in flows that have gone.
            programs.run(*appctl, "upcall/enable-megaflows")
        return True


def is_sound(version: str) -> bool:
    found = re.search(r"(\d+)\.(\d+)", version)
    return found is not None and (int(found[1]), int(found[2])) >= _SOUND_FROM
