"""`quantum agent` for a Xen pool or a vCenter, as a process of its own."""

import subprocess
import sys

from tests.support.servers import environment
from tests.support.waiting import wait_for


class RemoteAgent:
    """A context manager. `section` is the driver's, and `more` has further lines of `[agent]`."""

    def __init__(self, folder, api, hypervisor, hosts, section, more=""):
        folder.mkdir(parents=True, exist_ok=True)
        self.api, self.hosts, self.section = api, hosts, section
        self.config, self.log = folder / "agent.conf", folder / "log"
        token = api.create("token", role="agent", hosts=hosts)["secret"]
        self.head = (
            f"[agent]\nserver = {api.url}\ntoken = {token}\n"
            f"hypervisor = {hypervisor}\nstate_dir = state\n{more}\n"
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self, section=None, greeting="ready"):
        self.config.write_text(self.head + (section or self.section))
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "quantum", "agent", "--config", self.config],
                env=environment(),
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.greeting = self.process.stdout.readline().strip()
        assert greeting in self.greeting, self.log.read_text()

    def kill(self):
        with self.process:
            self.process.kill()

    def entry(self, host):
        return wait_for(lambda: self.api.list("agent", host=host), f"{host} to register")[0]
