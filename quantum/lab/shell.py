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


def lab() -> str:
    """How the person who ran this command runs `quantum lab`."""
    return f"{program(sudo=os.getenv('SUDO_USER', 'root') != 'root')} lab"


def next_steps(*, hosts: int, up: str | None = None) -> list[str]:
    """A first session in a lab. `up` holds the options to start one with, if none is running."""
    command = lab()
    return [
        *([] if up is None else [f"{command} up {up}".strip()]),
        f"{command} boot web --host host1",
        f"{command} boot db --host host{min(hosts, 2)}",
        f"{command} exec db -- ping -c 3 web",
        f"{command} allow icmp",
        f'{command} exec outside -- ping -c 3 "$({command} expose web)"',
        f"{command} status",
        f"{command} down",
    ]
