"""Running the switches' own tools."""

import os
import shutil
import subprocess
from collections.abc import Container
from functools import cache
from subprocess import PIPE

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


class Started:
    """A program that waits for its input. If the agent ends first, it is given none."""

    def __init__(self, program: str, *arguments: str) -> None:
        self._program = program
        try:
            self._process = subprocess.Popen(
                [path(program), *arguments], stdin=PIPE, stdout=PIPE, stderr=PIPE, errors="replace"
            )
        except OSError as error:
            raise SwitchUnavailable(f"`{program}` did not start: {error}.") from None

    def waits(self) -> bool:
        return self._process.poll() is None

    def finish(self, text: str = "", fine: Container[int] = (0,), lines: int = 0) -> str:
        """What it prints, in about so many `lines`, when it is given `text` to read."""
        seconds = PATIENCE_SECONDS + (lines + text.count("\n")) // _LINES_A_SECOND
        with self._process as process:
            try:
                output, errors = process.communicate(text, seconds)
            except (OSError, subprocess.TimeoutExpired) as error:
                raise SwitchUnavailable(f"`{self._program}` did not finish: {error}.") from None
            finally:
                process.kill()
        if process.returncode not in fine:
            raise SwitchUnavailable(f"`{self._program}` failed: {' '.join(errors.split())[:500]}")
        return output


def run(
    program: str, *arguments: str, text: str = "", fine: Container[int] = (0,), lines: int = 0
) -> str:
    return Started(program, *arguments).finish(text, fine, lines)


def path(program: str) -> str:
    return _find(program) or program


@cache
def _find(program: str) -> str | None:
    return shutil.which(program, path=f"{os.getenv('PATH', os.defpath)}:/usr/sbin:/sbin")
