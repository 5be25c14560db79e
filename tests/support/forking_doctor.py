"""Runs `quantum doctor` for each line of its input, in a fork, so that it is imported only once."""

import json
import os
import shutil
import sys

from click.testing import CliRunner

import quantum_agents.doctor.checks
import quantum_agents.switches.linuxbridge.switch
import quantum_agents.switches.ovs.switch  # noqa: F401
from quantum.cli.main import main
from quantum.lab import linux

for line in sys.stdin:
    words, hidden = json.loads(line)
    if os.fork() == 0:
        linux.unshare(linux.CLONE_NEWNS)
        for name in hidden:
            if name.startswith("import "):
                sys.modules[name.split()[1]] = None
            else:
                linux.mount("/dev/null", shutil.which(name), flags=linux.MS_BIND)
        result = CliRunner().invoke(main, ["doctor", *words], catch_exceptions=False)
        print(json.dumps([result.output, result.exit_code]), flush=True)
        os._exit(0)
    if os.wait()[1]:
        sys.exit(1)
