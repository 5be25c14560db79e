"""A user at a shell, and what can be seen of a lab from outside."""

import os
import re
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

from tests.support.labs import PATIENCE

QUANTUM = Path(sys.executable).with_name("quantum")


class User:
    def __init__(self, folder, lab_options):
        self.folder = folder
        self.env = {**os.environ, "QUANTUM_LAB": str(folder), "COLUMNS": "200"}
        self.env["LAB_USER"] = uuid.uuid4().hex
        self.env.pop("SUDO_USER", None)
        self.options = [f"--{key}={value}" for key, value in lab_options.items() if value]

    def popen(self, *words, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        options = {"env": self.env, "text": True, **pipes, **options}
        # A test run in the background ignores Ctrl-C, and its children would too.
        return subprocess.Popen(["env", "--default-signal=INT", QUANTUM, "lab", *words], **options)

    def attempt(self, *words, input="", **options):
        with self.popen(*words, **options) as process:
            try:
                output, errors = process.communicate(input, PATIENCE)
            finally:
                process.kill()
        return subprocess.CompletedProcess(words, process.returncode, output, errors)

    def run(self, *words, **options):
        result = self.attempt(*words, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def refused(self, *words, **options):
        result = self.attempt(*words, **options)
        assert result.returncode in (1, 2), result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result.stderr

    def up(self, *words):
        return self.run("up", *self.options, *words)

    def shell(self, script, **options):
        env = {**self.env, "PATH": f"{QUANTUM.parent}:{self.env['PATH']}"}
        options = {"env": env, "text": True, "capture_output": True, **options}
        result = subprocess.run(["sh", "-ec", script], timeout=PATIENCE, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def processes(self):
        """The ids of all that this user's commands started, which inherit its environment."""
        mark = f"LAB_USER={self.env['LAB_USER']}".encode()
        found = set()
        for environ in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if mark in environ.read_bytes().split(b"\0"):
                    found.add(int(environ.parent.name))
        return found


def guest_ports(lab):
    return [port for port in lab.api.list("port") if port["device_owner"] != "network:dhcp"]


def machine_state():
    """The parts of this machine that a lab must leave as they are."""
    commands = ["ip -o link", "ip route show table all", "ip netns", "nft -s list ruleset"]
    outputs = (subprocess.check_output(command.split(), text=True) for command in commands)
    return [
        *(re.sub(r"expires \S+", "", output) for output in outputs),
        Path("/proc/self/mounts").read_text(),
        Path("/etc/resolv.conf").read_text() if Path("/etc/resolv.conf").exists() else "",
        os.uname().nodename,
    ]
