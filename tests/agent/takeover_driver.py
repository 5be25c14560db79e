"""Runs inside a lab's host: one takeover of eth0, with a mishap after a chosen step.

Each line of input is a case, and is run in a child process, which saves starting Python for each.
"""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

from quantum.model import HostBridge
from quantum_agents.takeover import keeper as pace
from quantum_agents.takeover import steps
from quantum_agents.takeover.keeper import Keeper


def answers():
    try:
        socket.create_connection((sys.argv[2], int(sys.argv[3])), 0.5).close()
    except OSError:
        return False
    return True


def watchdog():
    return int(Path(f"/proc/self/task/{os.getpid()}/children").read_text())


def fail(journal):
    raise OSError("forced")


def kill(journal):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_both(journal):
    os.kill(watchdog(), signal.SIGKILL)
    kill(journal)


def kill_as_systemd_does(journal):
    os.kill(watchdog(), signal.SIGTERM)
    kill(journal)


def freeze(journal):
    os.waitid(os.P_PID, watchdog(), os.WEXITED | os.WNOWAIT)


def run(mishap="", after="0", interface="eth0"):
    keeper = Keeper(
        Path(sys.argv[1]), answers, seconds=0.5 if mishap in ("freeze", "hurry") else 15
    )
    if mishap == "recover":
        return keeper.recover() or ""
    if mishap in globals():
        steps.STEPS = (*steps.STEPS[: int(after)], globals()[mishap], *steps.STEPS[int(after) :])
    wanted = HostBridge(name="br100", interface=interface)
    for _ in range(3 if mishap == "meddled" else 0):
        assert keeper.settle(wanted) == ""
        subprocess.run(["ip", "address", "add", "10.97.0.1/24", "dev", "eth0"], check=True)
    return keeper.settle(wanted)


pace._SETTLE_SECONDS = 0  # No switch is here to wait for.
for line in sys.stdin:
    if (child := os.fork()) == 0:
        print(run(*line.split()), flush=True)
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        print("killed", flush=True)
