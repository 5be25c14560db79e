"""What the benchmarks that build a lab share. A lab needs root, so each runs in a process apart."""

import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from benchmarks.measuring import CHECKOUT, ON_DISK
from quantum.lab.cloud import Lab

AS_ROOT = ("scripts/as-root.sh",)
SWITCHES: dict[str, Sequence[str]] = {"ovs": AS_ROOT, "linuxbridge": AS_ROOT}


class OnSwitch(msgspec.Struct, frozen=True):
    """Where something was measured."""

    switch: str
    datapath: str | None
    kernel: str

    @property
    def label(self) -> str:
        datapath = {"netdev": ", userspace datapath", "system": ", kernel datapath", None: ""}
        guest = "" if self.kernel == platform.release() else f", in user-mode Linux {self.kernel}"
        return f"{self.switch}{datapath[self.datapath]}{guest}"


T = TypeVar("T", bound=OnSwitch)


def on_each_switch(
    kind: type[T], doing: str, *arguments: object, launchers: Mapping[str, Sequence[str]] = SWITCHES
) -> list[T]:
    """Run the module that defines `kind` with each switch's name. It prints one as JSON."""
    runs = []
    for switch, launcher in launchers.items():
        click.echo(f"{doing} on {switch}...", err=True)
        command = [*launcher, sys.executable, "-m", kind.__module__, switch, *map(str, arguments)]
        runs.append(msgspec.json.decode(subprocess.check_output(command, cwd=CHECKOUT), type=kind))
    return runs


@contextmanager
def temporary_lab(switch: str, hosts: int = 2, **more: Any) -> Iterator[Lab]:
    with (
        tempfile.TemporaryDirectory(prefix="quantum-bench-", dir=ON_DISK) as folder,
        Lab.up(Path(folder) / "lab", hosts=hosts, switch=switch, **more) as lab,
    ):
        yield lab
