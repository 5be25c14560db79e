"""Command lines for a user to paste."""

import os
import shlex
import shutil
import sys
from pathlib import Path


def program(*, sudo: bool) -> str:
    """How to run the `quantum` that is running now. sudo has a PATH and environment of its own."""
    script = Path(sys.argv[0]).absolute()
    if script.name != "quantum":
        words = [sys.executable, "-m", "quantum"]
    elif not sudo and shutil.which("quantum") == str(script):
        words = ["quantum"]
    elif script.parent.is_relative_to(Path.cwd()) and script.parent != Path.cwd():
        words = [str(script.relative_to(Path.cwd()))]
    else:
        words = [str(script)]
    if sudo and (folder := os.getenv("QUANTUM_LAB")):
        words.insert(0, f"QUANTUM_LAB={folder}")
    return shlex.join(["sudo", *words] if sudo else words)


def under_sudo() -> bool:
    return os.getenv("SUDO_USER", "root") != "root"


def next_steps(*, hosts: int, up: str | None = None) -> list[str]:
    """A first session in a lab. `up` holds the options to start one with, if none is running."""
    lab = f"{program(sudo=under_sudo())} lab"
    return [
        *([] if up is None else [f"{lab} up {up}".strip()]),
        f"{lab} network red 10.0.0.0/24",
        f"{lab} boot web --host host1 --network red",
        f"{lab} boot db --host host{min(hosts, 2)} --network red",
        f"{lab} exec db -- ping -c 3 10.0.0.2",
        f"{lab} status",
        f"{lab} down",
    ]
