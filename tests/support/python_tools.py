"""Other people's Python programs, each in an environment of its own."""

import os
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def installed(*packages):
    """The folder of their programs. tests/compat has the pins, under the first one's name."""
    pins = _ROOT / f"tests/compat/{packages[0]}.constraints.txt"
    command = [_ROOT / "scripts/get-python-tools.sh", pins, *packages]
    env = {**os.environ, "VENV": sys.prefix}
    return Path(subprocess.check_output(command, env=env, text=True).strip())
