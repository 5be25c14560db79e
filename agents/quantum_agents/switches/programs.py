"""Running the switches' own tools."""

import os
import shutil
import subprocess
from collections.abc import Container
from functools import cache

from quantum.errors import ConfigError
from quantum_agents.switch import SwitchUnavailable

PATIENCE_SECONDS = 20
# A tenth of what the tools manage. Were a large load given up, every later try would be too.
_LINES_A_SECOND = 1000
_PACKAGES = {
    "dnsmasq": "dnsmasq-base",
    "ip": "iproute2",
    "nft": "nftables",
    "ovs-appctl": "Open vSwitch",
    "ovs-ofctl": "Open vSwitch",
}


def lack(program: str) -> str:
    """Empty if it is installed."""
    package = _PACKAGES.get(program, program)
    return "" if _find(program) else f"The agent needs the program `{program}`. Install {package}."


def require(program: str) -> None:
    if fault := lack(program):
        raise ConfigError(fault)


def run(
    program: str, *arguments: str, text: str = "", fine: Container[int] = (0,), lines: int = 0
) -> str:
    """What the program prints, in about so many `lines`, when it is given `text` to read."""
    try:
        done = subprocess.run(
            [path(program), *arguments],
            input=text,
            capture_output=True,
            errors="replace",
            timeout=PATIENCE_SECONDS + (lines + text.count("\n")) // _LINES_A_SECOND,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SwitchUnavailable(f"`{program}` did not finish: {error}.") from None
    if done.returncode not in fine:
        raise SwitchUnavailable(f"`{program}` failed: {' '.join(done.stderr.split())[:500]}")
    return done.stdout


def path(program: str) -> str:
    return _find(program) or program


@cache
def _find(program: str) -> str | None:
    return shutil.which(program, path=f"{os.getenv('PATH', os.defpath)}:/usr/sbin:/sbin")
